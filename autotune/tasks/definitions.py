"""Telling from a task file's text that a winner's code has changed, where the file may not be executed."""

import ast
import copy
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

from autotune.core.files import parse_python, read_text
from autotune.errors import InputError
from autotune.launches.kernel import layers
from autotune.records import Config, Winner
from autotune.tasks.entry import bound_names
from autotune.tasks.fingerprint import Fingerprint, canonical, fingerprint
from autotune.tasks.library import BUILT_IN_LIBRARIES
from autotune.tasks.source import LOADABLE, defined_in
from autotune.tasks.task import Task, Variant

_KEY = "definitions"


def definitions_of(task: Task, variant: Variant) -> Config | None:
    """A winner's `evidence`: digests of the functions and constants of the task's file that a trial reaches by name.

    They are a part of what the fingerprint covers, so `recheck` renews every winner that they condemn.
    """
    if variant.source and not variant.source.code_only:
        return None
    roots = _functions_in(variant.prepare or variant.run, task.make_inputs, variant.reference or task.reference)
    reached = definitions_reached(defined_in(task).removesuffix(LOADABLE), roots)
    return {_KEY: reached} if reached else None


def definitions_reached(path: str, roots: Iterable[Any]) -> dict[str, str]:
    """The digests, by name, of these functions and of what they use in that file."""
    own = [root for root in roots if root.__code__.co_filename == path]
    return _reached(path, [name for root in own for name in (*_names_of(root), inner_kernel(root.__qualname__))])


def _reached(path: str, waiting: list[str]) -> dict[str, str]:
    found = _definitions("".join(linecache.getlines(path)))  # the text that was executed
    reached: dict[str, str] = {}
    while waiting:
        if (name := waiting.pop()) in found and name not in reached:
            reached[name], used = found[name]
            waiting += used
    return reached


def code_of_function(function: Callable[..., Any]) -> Fingerprint:
    """Of a function whose calls are tuned."""
    found = fingerprint(function)
    return replace(found, digest=Fingerprint.of(repr((found.digest, definitions_in_library(function)))).digest)


def definitions_in_library(function: Callable[..., Any]) -> dict[str, dict[str, str]]:
    """By module, what a built-in library's function reaches in it. A fingerprint does not enter such a library."""
    package, reached = function.__module__.partition(".")[0], dict[str, dict[str, str]]()
    waiting = [function] * (package in BUILT_IN_LIBRARIES)
    while waiting:
        *_, inner = layers(inspect.unwrap(waiting.pop()))
        is_its_own = isinstance(inner, FunctionType) and inner.__module__.partition(".")[0] == package
        if is_its_own and inner.__name__ not in (known := reached.setdefault(inner.__module__, {})):
            new = _reached(path := inner.__code__.co_filename, _names_of(inner)).items() - known.items()
            found = _definitions("".join(linecache.getlines(path)))
            waiting += filter(callable, (inner.__globals__.get(used) for name, _ in new for used in found[name][1]))
            known.update(new)
    return {module: dict(sorted(reached[module].items())) for module in sorted(reached)}


def has_definitions(path: Path, definitions: Mapping[str, str]) -> bool:
    return defines(read_text(path) if path.is_file() else "", definitions)


def defines(text: str, definitions: Mapping[str, str]) -> bool:
    found = _definitions(text)
    return all(name in found and found[name][0] == digest for name, digest in definitions.items())


def inner_kernel(qualname: str) -> str:
    """Among definitions, the name of a Triton kernel that is not at the top level, as a factory's is."""
    return f"jit {qualname}"


def functions_under(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """At any depth, each with its `__qualname__`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
            yield from functions_under(child, f"{prefix}{child.name}.<locals>.")
        elif not isinstance(child, ast.expr):
            yield from functions_under(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)


def definitions_changed(winner: Winner) -> bool | None:
    """Never False, since there is more to the code than these. One that is gone may only have moved."""
    evidence = winner.evidence or {}
    then, path = evidence.get(_KEY), Path(evidence.get("file") or (winner.defined_in or "").removesuffix(LOADABLE))
    try:
        now = _definitions(read_text(path)) if isinstance(then, dict) and path.is_file() else {}
    except (InputError, OSError):
        return None
    return any(then and then.get(name, digest) != digest for name, (digest, _) in now.items()) or None


def _functions_in(*callables: Any) -> Iterator[Any]:
    for each in callables:
        if isinstance(each, partial):
            yield from _functions_in(each.func, *each.args)
        elif hasattr(each, "__code__"):
            yield each


def _names_of(function: Any) -> list[str]:
    return [function.__name__] if function.__qualname__.isidentifier() else list(function.__code__.co_names)


@lru_cache(maxsize=64)
def _definitions(text: str) -> dict[str, tuple[str, set[str]]]:
    """By name, its digest and the globals that it uses. Decorators are left out: they hold lists of configs."""
    try:
        tree = parse_python(text, Path("the task's file"))
    except InputError:
        return {}
    found: dict[str, tuple[str, set[str]]] = {}
    for name, function in functions_under(tree):
        if function not in tree.body and any("jit" in ast.unparse(each) for each in function.decorator_list):
            found[inner_kernel(name)] = _definition(function)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)):
            found |= dict.fromkeys(bound_names(node), _definition(node))
    return found


def _definition(node: ast.stmt) -> tuple[str, set[str]]:
    if isinstance(node := copy.copy(node), ast.FunctionDef):
        node.decorator_list = []
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    own |= {each.id for each in names if not isinstance(each.ctx, ast.Load)}
    return Fingerprint.of(canonical(node)).digest, {each.id for each in names} - own
