"""What a checkout's `get_gemm_config` reads, which differs between commits. Its source is parsed, and never run."""

import ast
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.core.files import parse_python, read_text
from autotune.errors import InputError
from autotune.libraries.aiter.buckets import OWN_BOUNDS, STANDARD_BOUNDS, bounds_named_in, is_bounds

_LOOKUP = "get_gemm_config"
_BOUNDS_POSITION = 4  # among its arguments

Bounds = tuple[int, ...]


def folded(name: str) -> str:
    """A family's name as the nested layout spells its folder."""
    return name.lower().replace("-", "_")


@dataclass
class CheckoutSource:
    """Facts about one checkout's lookup. The defaults are for files that come with no source.

    callers: by folded name, the bounds that each call for a family gives; () for none, and None if it computes them.
    spellings: by folded name, the text in the callers' modules that may name a family.
    """

    standard: Bounds | None = None
    parameters: Sequence[str] = ("backend", "B")
    reads_own_bounds: bool = True
    callers: dict[str, list[Bounds | None]] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, package: Path | None) -> "CheckoutSource":
        source = cls()
        for path in sorted((package / "ops" / "triton").rglob("*.py")) if package else ():
            with contextlib.suppress(InputError):  # aiter could not import it either
                if f"{_LOOKUP}(" in (text := read_text(path)):
                    source._learn(text, parse_python(text, path))
        return source

    def _learn(self, text: str, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == _LOOKUP:
                self.parameters = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
                self.reads_own_bounds = f'"{OWN_BOUNDS}"' in text or f"'{OWN_BOUNDS}'" in text
            elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "STANDARD_M_BOUNDS":
                self.standard = _literal_bounds(node.value)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and "-" in node.value:
                self.spellings[folded(node.value)] = node.value
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == _LOOKUP and node.args:
                given = [*node.args[_BOUNDS_POSITION:], *(each.value for each in node.keywords if each.arg == "bounds")]
                if isinstance(name := node.args[0], ast.Constant):
                    bounds = _literal_bounds(given[0]) if given else ()
                    self.callers.setdefault(folded(str(name.value)), []).append(bounds)

    def bounds(self, name: str, rows: Mapping[str, Any], seen: Bounds = ()) -> Bounds:
        """The bounds that are probed in a family's file. `seen` are those of a lookup that ran, in any checkout."""
        own = tuple(rows[OWN_BOUNDS]) if self.reads_own_bounds and is_bounds(rows.get(OWN_BOUNDS)) else None
        usual = own or self.standard
        called = [each or usual for each in self.callers.get(folded(name), ()) if each is not None]
        if known := [each for each in called if each]:
            return seen if seen in known else max(known, key=len)
        is_callers = seen not in ((), STANDARD_BOUNDS, STANDARD_BOUNDS[1:]) or folded(name) in self.callers
        if usual and (own or not is_callers):
            return usual
        return tuple(sorted({*(seen or STANDARD_BOUNDS), *bounds_named_in(rows)}))  # a key is there to be read


def _literal_bounds(node: ast.expr) -> Bounds | None:
    values: list[Any] = [getattr(each, "value", None) for each in getattr(node, "elts", ())]
    return tuple(values) if is_bounds(values) else None
