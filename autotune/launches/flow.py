"""What a kernel's arguments have a say in, read from its source."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from types import FunctionType
from typing import Any

from autotune.launches.kernel import definition_of, is_jit, names_in

_WRITES = re.compile("store|atomic_")  # their second argument is the value
_OTHER_ACCESS = re.compile("load|block_ptr|advance|descriptor|gather|scatter|asm|extern|assume|assert|async|tma")


def _feeding(definition: ast.FunctionDef, nodes: Iterable[ast.AST]) -> frozenset[str]:
    """The names in these nodes, and all that go into them by way of assignments."""
    found, assigned = names_in(*nodes), []
    for node in ast.walk(definition):
        match node:
            case ast.Assign(targets=targets, value=value):
                assigned.append((names_in(*targets), names_in(value)))
            case ast.AugAssign(target=target, value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                assigned.append((names_in(target), names_in(value)))
    while more := {name for targets, used in assigned if targets & found for name in used} - found:
        found |= more
    return frozenset(found)


def _loop_bounds(definition: ast.FunctionDef) -> Iterator[ast.AST]:
    for node in ast.walk(definition):
        match node:
            case ast.For(iter=bounds) | ast.While(test=bounds):
                yield bounds


@lru_cache(maxsize=256)
def loops_by(function: FunctionType) -> frozenset[str]:
    """The names that the bounds of its loops depend on."""
    return _feeding(definition_of(function), _loop_bounds(definition_of(function)))


@lru_cache(maxsize=256)
def value_only(function: FunctionType) -> frozenset[str]:
    """The parameters that go into the values it stores, and into no address, mask, loop or branch. A seed is one."""
    definition = definition_of(function)
    return frozenset({each.arg for each in definition.args.args} & names_in(*definition.body) - _steering(function))


def _steering(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> frozenset[str]:
    definition = definition_of(function)
    nodes, parameters = list(_loop_bounds(definition)), {each.arg for each in definition.args.args}
    for node in ast.walk(definition):
        match node:
            case ast.If(test=test) | ast.Assert(test=test):
                nodes.append(test)
            case ast.Compare(left=left, comparators=others):  # a limit, as in `tl.where(at < n, x, 0)`
                nodes += [each for each in (left, *others) if getattr(each, "id", None) in parameters]
            case ast.Call():
                nodes += _steering_in(node, _named(node.func, function), (*callers, function))
    return _feeding(definition, nodes)


def _steering_in(call: ast.Call, callee: Any, callers: tuple[FunctionType, ...]) -> list[ast.AST]:
    name, inner = getattr(call.func, "attr", None) or getattr(callee, "__name__", ""), getattr(callee, "fn", callee)
    is_tritons = str(getattr(inner, "__module__", "")).startswith("triton.")
    is_known_method = callee is None and (name in ("to", "cast") or _WRITES.search(name))
    if is_jit(callee) and not is_tritons and inner not in callers:
        parameters, steering = [each.arg for each in definition_of(inner).args.args], _steering(inner, callers)
        given = [*zip(parameters, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
        is_plain = not any(isinstance(each, ast.Starred) for each in call.args)
        return [value for each, value in given if each in steering or each not in parameters] if is_plain else [call]
    if not (is_tritons or is_known_method) or _OTHER_ACCESS.search(name):
        return [call]
    if _WRITES.search(name):
        named = [each for each in call.keywords if each.arg not in ("value", "val")]
        return [call.func, *call.args[:1], *call.args[2:], *named]
    return []


def _named(node: ast.AST, function: FunctionType) -> Any:
    """What a dotted name stands for among the function's globals. None for any other expression."""
    path: list[str] = []
    while isinstance(node, ast.Attribute):
        path, node = [node.attr, *path], node.value
    start = function.__globals__.get(node.id) if isinstance(node, ast.Name) else None
    return reduce(lambda found, name: found and getattr(found, name, None), path, start)
