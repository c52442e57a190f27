"""Functions named rather than imported, and the source that they reach."""

import ast
import importlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_KERNELS = "autotune.kernels."
_FOLDER = Path(__file__).parents[1] / "kernels"


@dataclass(frozen=True)
class Entry:
    """A function in `autotune.kernels`, imported at its first call so that a lookup never loads torch."""

    module: str
    name: str

    def load(self) -> Any:
        return getattr(importlib.import_module(_KERNELS + self.module), self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)


@dataclass(frozen=True)
class Definition:
    """A top-level statement of a file in `kernels/`."""

    module: str
    node: ast.stmt

    @property
    def text(self) -> str:
        first = min(node.lineno for node in [self.node, *getattr(self.node, "decorator_list", [])])
        return "\n".join(_source(self.module).splitlines()[first - 1 : self.node.end_lineno])


def reached_definitions(*entries: Entry) -> list[Definition]:
    """The top-level statements that the entries need, each after those that it uses. Nothing is imported."""
    visited: set[ast.stmt] = set()
    ordered: list[Definition] = []

    def visit(module: str, name: str) -> None:
        node = _top_level(module).get(name)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(_KERNELS):
            visit(str(node.module).removeprefix(_KERNELS), name)
        elif node is not None and node not in visited:
            visited.add(node)
            for child in ast.walk(node):
                if isinstance(child, ast.Name):
                    visit(module, child.id)
            ordered.append(Definition(module, node))

    for entry in entries:
        visit(entry.module, entry.name)
    return ordered


def bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


@cache
def _source(module: str) -> str:
    return (_FOLDER / f"{module}.py").read_text(encoding="utf-8")


@cache
def _top_level(module: str) -> dict[str, ast.stmt]:
    return {name: node for node in ast.parse(_source(module)).body for name in bound_names(node)}
