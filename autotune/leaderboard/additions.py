"""What is added to a submission that leaves a config to aiter or to `triton.autotune`: a table with a row a shape.

With no row, the file does what it did before. So the additions are no part of its code, and the file has the same
results with them and without. Stored results count only while these texts stay as they are.
"""

import ast
import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from autotune.errors import InputError
from autotune.formats.document import Document, assignments_in

ADDED_TABLE, ROW_IN_USE = "TUNED_BY_SHAPE", "_row_in_use"
_TABLE = f"""# Added by autotune. A shape with no row here runs as it would without.
{ADDED_TABLE} = {{
}}
"""
_BY_SHAPE = f"""_row_in_use = {{}}


def _by_shape(call, dims_of):
    def custom_kernel(data):
        key = tuple(dims_of(data).values())
        _row_in_use.clear()
        _row_in_use.update({ADDED_TABLE}.get(key if len(key) > 1 else key[0], {{}}))
        return call(data)

    return custom_kernel
"""
_PINNED = """def _pinned(call, kernel, name):
    while not hasattr(kernel, "configs"):
        kernel = kernel.fn
    every, by_text = kernel.configs, {}
    for each in every:
        values = {**each.kwargs, "num_warps": each.num_warps, "num_stages": each.num_stages}
        by_text[" ".join(f"{key}={value}" for key, value in values.items())] = [each]

    def custom_kernel(data):
        kernel.configs = by_text[_row_in_use[name]["config"]] if name in _row_in_use else every
        return call(data)

    return custom_kernel
"""
WITH_CONFIG, WITH_SPLITS, WITH_KERNEL = "_with_config", "_with_splits", "_with_kernel"
WITH_NAME, WITH_OPTIONS = "_with_kernel_name", "_with_options"
# Each goes around what stands before the brackets of a call.
_WRAPPERS = {
    WITH_CONFIG: """def _with_config(gemm, name):
    def call(*args, config=None, **kwargs):
        return gemm(*args, config=config or dict(_row_in_use[name]), **kwargs)

    return call if name in _row_in_use else gemm
""",
    WITH_SPLITS: """def _with_splits(decode, name):
    def call(*args, num_kv_splits=None, **kwargs):
        return decode(*args, num_kv_splits=num_kv_splits or _row_in_use[name]["num_kv_splits"], **kwargs)

    return call if name in _row_in_use else decode
""",
    WITH_KERNEL: """def _with_kernel(gemm, name):
    def call(A, B, A_scale, B_scale, bias=None, dtype=None, alpha=1.0, beta=0.0, bpreshuffle=True):
        import aiter

        assert bpreshuffle and A.dim() == 2
        out = A.new_empty(((len(A) + 31) // 32 * 32, len(B)), dtype=dtype or aiter.dtypes.bf16)
        kernel = _row_in_use[name]["kernelName"]
        aiter.gemm_a4w4_asm(A, B, A_scale, B_scale, out, kernel, bias, alpha, beta, bpreshuffle, log2_k_split=0)
        return out[: len(A)]

    return call if name in _row_in_use else gemm
""",
    WITH_NAME: """def _with_kernel_name(gemm, name):
    def call(A, B, A_scale, B_scale, out, kernelName, *args, **kwargs):
        return gemm(A, B, A_scale, B_scale, out, _row_in_use[name]["kernelName"], *args, **kwargs)

    return call if name in _row_in_use else gemm
""",
    WITH_OPTIONS: """def _with_options(launch, name):
    def call(*args, **kwargs):
        return launch(*args, **{**kwargs, **_row_in_use[name]})

    return call if name in _row_in_use else launch
""",
}
_HELPERS = {ast.dump(each) for text in (_BY_SHAPE, _PINNED, *_WRAPPERS.values()) for each in ast.parse(text).body}
_LEAVES_PARTS = ("skip_reduce", "atomic_add")  # with these, a count of splits changes what the caller has to do


def added_dims(document: Document) -> tuple[str, ...]:
    """The dims that the added table's keys are. Empty if the file has no such table."""
    for statement in document.tree.body if ADDED_TABLE in document.code else ():
        match statement:
            case ast.Assign(value=ast.Call(func=ast.Name("_by_shape"), args=[_, ast.Lambda(body=ast.Dict(keys))])):
                return tuple(str(getattr(key, "value", "")) for key in keys if ADDED_TABLE in document.assignments)
    return ()


def has_additions(document: Document) -> bool:
    return bool(added_dims(document))


def own_tree(document: Document) -> ast.Module:
    """A new syntax tree of the file without the additions. What remains has its places in the text."""
    tree = document.parse()
    if has_additions(document):
        tables = [statement for name, statement in assignments_in(tree) if name == ADDED_TABLE]
        tree.body = [each for each in tree.body if each not in tables and not _is_added(each)]
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Call(func=ast.Name(id=wrapper), args=[function, _])) if wrapper in _WRAPPERS:
                    node.func = function
    return tree


def _is_added(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(
            value=ast.Call(func=ast.Name(id="_by_shape" | "_pinned"), args=[ast.Name("custom_kernel"), *_])
        ):
            return True
    return ast.dump(statement) in _HELPERS


def with_additions(
    document: Document, wrappers: Mapping[str, str], kernels: Collection[str], dims: Mapping[str, str]
) -> Document | None:
    """The file with an empty table, or None if it can't take one.

    wrappers: for each function or kernel that a row may configure, the wrapper that does so.
    kernels: those that a row may pin.
    dims: for each dim of a row's key, the expression of `data` that gives it.
    """
    newline = next(iter(re.findall(r"\r\n?|\n", document.text)), "\n")
    lines = document.text.encode().splitlines(keepends=True)
    for name, node in sorted(_callees(document.tree, wrappers), key=lambda each: -each[1].col_offset):
        line, start, end = lines[node.lineno - 1], node.col_offset, node.end_col_offset
        lines[node.lineno - 1] = line[:start] + f'{wrappers[name]}({line[start:end].decode()}, "{name}")'.encode()
        lines[node.lineno - 1] += line[end:]
    helpers = [_TABLE + _BY_SHAPE, *[_PINNED] * bool(kernels), *map(_WRAPPERS.get, sorted({*wrappers.values()}))]
    head = "\n" + "\n\n".join(filter(None, helpers)) + "\n"
    tail = [f'custom_kernel = _pinned(custom_kernel, {name}, "{name}")\n' for name in kernels]
    items = ", ".join(f'"{dim}": {code}' for dim, code in dims.items())
    tail.append(f"custom_kernel = _by_shape(custom_kernel, lambda data: {{{items}}})\n")
    lines.insert(_lines_before_code(document), head.replace("\n", newline).encode())
    text = b"".join(lines).decode() + "".join(["\n\n", *tail]).replace("\n", newline)
    with contextlib.suppress(InputError):
        if ast.dump(own_tree(added := Document(document.path, text))) == ast.dump(document.tree):
            return added
    return None


def _lines_before_code(document: Document) -> int:
    """The additions follow the opening imports, since the file may call its functions while it is imported."""

    def is_opening(statement: ast.stmt) -> bool:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        return is_docstring or isinstance(statement, ast.Import | ast.ImportFrom)

    body: list[Any] = document.tree.body
    if opening := list(itertools.takewhile(is_opening, body)):
        return opening[-1].end_lineno or 0
    return min(each.lineno for each in (body[0], *getattr(body[0], "decorator_list", ()))) - 1


def added_lines(as_read: Document, added: Document) -> tuple[int, int]:
    """After which line of the file's own the additions start, and how many lines they take there."""
    return _lines_before_code(as_read), own_tree(added).body[-1].lineno - as_read.tree.body[-1].lineno


def _callees(tree: ast.Module, wrappers: Mapping[str, str]) -> Iterator[tuple[str, ast.expr]]:
    """What stands before the brackets in each call of these functions, under whatever name the file has for them."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    known = {name: name for name, wrapper in wrappers.items() if wrapper != WITH_OPTIONS}

    def meant(node: ast.AST | None) -> str | None:
        match node:
            case ast.Subscript(value=ast.Name(id=name) | ast.Attribute(attr=name)):
                return name if wrappers.get(name) == WITH_OPTIONS else None
            case ast.Name(id=name) if name in own:
                return None
            case ast.Name(id=name) | ast.Attribute(attr=name):
                return known.get(name)
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_]):
                return known.get(name)
        return None

    for node in nodes * 2:  # an alias may be made of one that comes later
        given: list[tuple[Any, Any]] = []
        match node:
            case ast.alias(name=name, asname=str(alias)):
                given = [(alias, ast.Attribute(node, name))]  # type: ignore[arg-type]
            case ast.Assign(targets=[ast.Name(id=alias) | ast.Attribute(attr=alias)], value=value):
                given = [(alias, value)]
            case ast.arguments(args=args, defaults=defaults):
                given = [(arg.arg, value) for arg, value in zip(args[::-1], defaults[::-1], strict=False)]
        known |= {alias: function for alias, value in given if (function := meant(value))}
    for node in nodes:
        if isinstance(node, ast.Call) and (function := meant(node.func)) and node.func.lineno == node.func.end_lineno:
            options = [each.value for each in node.keywords if each.arg in _LEAVES_PARTS]
            if all(getattr(value, "value", True) is False for value in options):
                yield function, node.func
