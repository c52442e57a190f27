"""Reading the constants of a Python file without executing it."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.core.files import MOST_NESTING, LimitError, parse_python, read_text

MOST_VALUES = 1_000_000
_BYTE_ORDER_MARK = "\ufeff"
_ID_LINE = re.compile(r"\s*?submission[ \t]+[0-9]+[ \t]*(?=[\r\n]|$)")


@dataclass(frozen=True)
class Document:
    """A Python file, with its exact text, its syntax tree and the literals that it assigns to top-level names."""

    path: Path
    text: str  # exactly as it is on disk

    @classmethod
    def read(cls, path: Path) -> "Document":
        return cls(path, read_text(path, "utf-8"))

    @cached_property
    def preamble(self) -> str:
        """What comes before the Python: a byte-order mark, and the line that the leaderboard's site puts first."""
        body = self.text.removeprefix(_BYTE_ORDER_MARK)
        match = _ID_LINE.match(body)
        return self.text[: len(self.text) - len(body) + (match.end() if match else 0)]

    @cached_property
    def code(self) -> str:
        """The Python, with plain line ends and the same line numbers as the file."""
        return re.sub(r"\r\n?", "\n", re.sub(r"[^\r\n]", "", self.preamble) + self.text[len(self.preamble) :])

    @property
    def warnings(self) -> list[str]:
        line = self.preamble.strip(_BYTE_ORDER_MARK).strip()
        return [f"{self.path} opens with `{line}`, which is not Python. It is kept; remove it to submit."] * bool(line)

    def parse(self) -> ast.Module:
        """A new syntax tree, which the caller may change."""
        return parse_python(self.code, self.path)

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree that all callers share, so none may change it."""
        tree = self.parse()
        _require_modest_constants(tree, self.path)
        return tree

    @cached_property
    def assignments(self) -> dict[str, ast.expr]:
        return _constants(self.tree)

    def evaluate(self, node: ast.expr) -> Any:
        """A literal, which may use `dict(...)`, `**` and the file's earlier constants. ValueError for anything else."""
        match node:
            case ast.Name(id=name) if name in self.assignments and self.assignments[name].lineno < node.lineno:
                if (self.assignments[name].end_lineno or 0) < node.lineno:
                    return self.evaluate(self.assignments[name])
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return (tuple if isinstance(node, ast.Tuple) else list)(map(self.evaluate, items))
            case ast.Dict(keys=keys, values=values):
                return self._merge(zip(keys, values, strict=True))
            case ast.Call(func=ast.Name(id="dict"), args=args, keywords=keywords):
                named = [(ast.Constant(word.arg) if word.arg else None, word.value) for word in keywords]
                return self._merge([*((None, base) for base in args), *named])
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            raise ValueError(f"`{ast.unparse(node)[:60]}` is not a literal") from None

    def _merge(self, items: Iterable[tuple[ast.expr | None, ast.expr]]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        try:
            for key, value in items:
                merged |= self.evaluate(value) if key is None else {self.evaluate(key): self.evaluate(value)}
        except TypeError as error:
            raise ValueError(str(error)) from None
        return merged


def assignments_in(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    """Each top-level statement that assigns to a single name, with that name."""
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
                yield name, statement


def _constants(tree: ast.Module) -> dict[str, ast.expr]:
    return {name: statement.value for name, statement in assignments_in(tree)}


def _parts(node: ast.AST) -> list[ast.expr]:
    """The items of a container that `Document.evaluate` builds; none for any other node."""
    match node:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return items
        case ast.Dict(keys=keys, values=values):
            return [*filter(None, keys), *values]
        case ast.Call(func=ast.Name(id="dict"), args=args, keywords=keywords):
            return [*args, *(word.value for word in keywords)]
    return []


def _require_modest_constants(tree: ast.Module, path: Path) -> None:
    """Refuse constants that would expand beyond any memory, as forty do that are each a pair of the one before."""
    constants = _constants(tree)
    known: dict[str, tuple[int, int]] = {}

    def size_and_depth(node: ast.expr) -> tuple[int, int]:
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            return 1 + len(node.value) // 100, 1
        parts = [known.get(node.id, (0, 0))] if isinstance(node, ast.Name) else list(map(size_and_depth, _parts(node)))
        return 1 + sum(size for size, _ in parts), 1 + max((depth for _, depth in parts), default=0)

    for name, node in sorted(constants.items(), key=lambda item: item[1].lineno):
        size, depth = size_and_depth(node)
        known[name] = min(size, MOST_VALUES + 1), depth
        if depth > MOST_NESTING:
            raise LimitError(path, f"{name} is made of constants more than {MOST_NESTING} levels deep")
    used = [*constants.values(), *(part for node in ast.walk(tree) for part in _parts(node))]
    if sum(size_and_depth(node)[0] for node in used if isinstance(node, ast.Name)) > MOST_VALUES:
        raise LimitError(path, f"its constants, written out where they are used, come to over {MOST_VALUES:,} values")
