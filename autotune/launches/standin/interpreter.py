"""A launch in Triton's interpreter, made fit to judge by: it rounds as a GPU does, and stays inside its tensors.

Triton's own treats bfloat16 as integers, and that of 3.6 has no `dot_scaled`. Importing this file imports Triton.
"""

import ast
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from autotune.launches.launch import Launch
from autotune.launches.standin.sample import OutOfSample, Sample
from autotune.launches.standin.trace import tensors_in

_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=-1)
_GRAIN = 16  # bytes, in which reads are noted
_PROGRAMS_TO_JUDGE_BY = 4


def _is_narrow(handle: TensorHandle) -> bool:
    return getattr(handle.dtype.scalar, "name", "") in _NARROW and handle.data.dtype != np.bool_


def _numpy_dtype(dtype: Any, find: Any = interpreter._get_np_dtype, known: dict[str, Any] = {}) -> Any:  # noqa: B006
    """Triton builds its table anew at each operation."""
    name = dtype.scalar.name
    return known[name] if name in known else known.setdefault(name, find(dtype))


@cache
def _values_of(name: str) -> np.ndarray:
    return torch.arange(256, dtype=torch.uint8).view(_NARROW[name]).float().numpy()


def _wide(handle: TensorHandle) -> np.ndarray:
    if not _is_narrow(handle):
        return handle.data
    if (name := handle.dtype.scalar.name) == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return _values_of(name).take(handle.data)


def _as(values: np.ndarray, dtype: Any) -> TensorHandle:
    kind = _numpy_dtype(dtype := dtype.scalar)
    if (narrow := _NARROW.get(dtype.name)) is None:
        return TensorHandle(values.astype(kind, copy=False), dtype)
    floats = torch.from_numpy(np.array(values, np.float32, ndmin=1))
    if narrow.itemsize == 1:  # the hardware saturates
        floats = floats.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = floats.to(narrow).view(torch.int16 if narrow.itemsize == 2 else torch.uint8)
    return TensorHandle(bits.numpy().view(kind), dtype)


def _scaled(value: TensorHandle, scale: TensorHandle | None, form: Any, is_k_packed: bool, is_right: bool) -> Any:
    """An operand of `dot_scaled`, with K last."""
    data = np.swapaxes(value.data, -1, -2) if is_right else value.data
    if form.name == "E2M1":
        data = data if is_k_packed else np.swapaxes(data, -1, -2)
        data = _E2M1_PAIRS.take(data.view(np.uint8), axis=0).reshape(*data.shape[:-1], -1)
        data = data if is_k_packed else np.swapaxes(data, -1, -2)
    else:
        data = _wide(TensorHandle(data, value.dtype)).astype(np.float32)
    if scale is None:
        return data
    factors = _wide(scale) if _is_narrow(scale) else np.exp2(scale.data.view(np.uint8) - np.float32(127))
    return (data.reshape(*factors.shape, -1) * factors[..., None]).reshape(data.shape)


class Accesses:
    """What the launches of one call have done to memory.

    reads: for each watched tensor by its storage's address, which of its parts were read.
    stray_writes: the kernels that wrote outside their tensors. Those writes were not made.
    """

    def __init__(self, sample: Sample, deadline: float, watched: Sequence[torch.Tensor] = ()) -> None:
        self.sample, self.deadline, self.stray_writes = sample, deadline, set[str]()
        storages = (each.untyped_storage() for each in watched)
        self.reads = {each.data_ptr(): np.zeros(each.nbytes() // _GRAIN + 1, bool) for each in storages}
        self.written: set[int] = set()  # storages, by earlier launches

    def bytes_read(self, tensor: torch.Tensor) -> np.ndarray:
        """For each few bytes of the tensor that the sample covers."""
        start = tensor.untyped_storage().data_ptr()
        spans = self.sample.spans_of(tensor)
        parts = [self.reads[start][-((start - each.start) // _GRAIN) : (each.stop - start) // _GRAIN] for each in spans]
        return np.concatenate(parts) if parts else np.zeros(0, bool)


class _Builder(InterpreterBuilder):
    """Takes the place of Triton's for one launch."""

    def begin(self, kernel: str, tensors: Sequence[torch.Tensor], accesses: Accesses) -> None:
        storages = {each.data_ptr(): each.nbytes() for each in (tensor.untyped_storage() for tensor in tensors)}
        self._kernel, self._accesses, self._storages = kernel, accesses, sorted(storages.items())
        self.written, self.has_read_results = set[int](), False

    def _inside(self, pointers: TensorHandle, mask: TensorHandle) -> tuple[int, np.ndarray, np.ndarray | None]:
        """The storage that they point into, the addresses in use there, and a narrower mask if some lie outside it."""
        if time.monotonic() > self._accesses.deadline:
            raise TimeoutError
        used = pointers.data if mask.data.all() else pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if not used.size:
            return 0, used, None
        low, high = int(used.min()), int(used.max())
        for start, size in self._storages:
            if start <= low and high < start + size:
                return start, used, None
        inside = ((start, (pointers.data >= start) & (pointers.data < start + size)) for start, size in self._storages)
        start, narrower = max(((start, mask.data & each) for start, each in inside), key=lambda pair: pair[1].sum())
        return start, pointers.data[narrower], narrower

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *more: Any, **options: Any) -> Any:
        accesses, (start, used, narrower) = self._accesses, self._inside(pointers, mask)
        if used.size and not accesses.sample.is_kept:
            accesses.sample.read(int(used.min()), int(used.max()), spans_its_tile=True)
        if start in accesses.reads:
            accesses.reads[start][((used - np.uint64(start)) // np.uint64(_GRAIN)).astype(np.intp)] = True
        safe = mask if narrower is None else TensorHandle(narrower, tl.int1)
        loaded = super().create_masked_load(pointers, safe, other, *more, **options)
        if narrower is not None:  # all bits set is NaN, which shows if what lies outside is used
            loaded.data.view(f"i{loaded.data.itemsize}")[mask.data & ~narrower] = -1
        if used.size and start in accesses.written and not (self.has_read_results or accesses.sample.is_kept):
            self.has_read_results = True
            values = _wide(loaded)[np.broadcast_to(mask.data, loaded.data.shape)]
            if accesses.sample.skipped and values.dtype.kind == "f" and np.isnan(values).all():
                raise OutOfSample  # the programs that would have written these were stopped
        return loaded

    def _writable(self, pointers: Any, mask: Any) -> Any:
        start, _, narrower = self._inside(pointers, mask)
        self.written.add(start)
        if narrower is None:
            return mask
        self._accesses.stray_writes.add(self._kernel)
        return TensorHandle(narrower, tl.int1)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *more: Any) -> Any:
        return super().create_masked_store(pointers, value, self._writable(pointers, mask), *more)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *more: Any) -> Any:
        mask = self._writable(pointers, mask)
        if not _is_narrow(value):
            return super().create_atomic_rmw(op, pointers, value, mask, *more)
        memory, data = interpreter._interpreter, np.ascontiguousarray(value.data)
        if op.name != "FADD" or len(np.unique(used := pointers.data[mask.data])) < len(used):
            raise NotImplementedError(f"this atomic operation on {value.dtype}")
        old = TensorHandle(memory.load(pointers.data, mask.data, np.zeros_like(data), data.dtype), value.dtype.scalar)
        memory.store(pointers.data, self.binary_op(old, value, np.add).data, mask.data)
        return old

    def create_assume(self, condition: Any) -> None:
        """It is a hint, and aiter's kernels give false ones."""

    def get_bf16(self, value: float) -> Any:
        return _as(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        is_narrow = _is_narrow(source) or dtype.scalar.name in _NARROW
        return _as(_wide(source), dtype) if is_narrow else super().cast_impl(source, dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        if getattr(rounding, "name", "") == "RTZ":
            return super().create_fp_to_fp(source, dtype, rounding)
        return _as(_wide(source), dtype)

    def _widely(self, op: Callable[..., Any], *operands: Any) -> Any:
        result = op(*map(_wide, operands))
        return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _as(result, operands[-1].dtype)

    def binary_op(self, left: Any, right: Any, op: Any) -> Any:
        return self._widely(op, left, right) if _is_narrow(left) else super().binary_op(left, right, op)

    def unary_op(self, value: Any, op: Any) -> Any:
        return self._widely(op, value) if _is_narrow(value) else super().unary_op(value, op)

    def create_clampf(self, value: Any, low: Any, high: Any, nans: Any) -> Any:
        return self._widely(np.clip, value, low, high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return self._widely(lambda a, b, c: a * b + c, x, y, z)

    def create_dot(self, a: Any, b: Any, total: Any, *more: Any) -> Any:
        kind = np.result_type(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else total.data.dtype
        return _as(_wide(a).astype(kind, copy=False) @ _wide(b).astype(kind, copy=False) + _wide(total), total.dtype)

    def create_dot_scaled(self, *given: Any) -> Any:
        left, right, (_, is_left_packed, is_right_packed, total) = given[:3], given[3:6], given[6:]
        product = _scaled(*left, is_left_packed, False) @ np.swapaxes(_scaled(*right, is_right_packed, True), -1, -2)  # type: ignore[call-arg]
        return TensorHandle(product + total.data, tl.float32)


def _reducing_widely(apply: Callable[..., Any]) -> Callable[..., Any]:
    def apply_impl(self: Any, inputs: Sequence[Any]) -> Any:
        if not _is_narrow(inputs[0].handle):
            return apply(self, inputs)
        found = apply(self, (inputs[0].to(tl.float32), *inputs[1:]))
        first, *others = found if isinstance(found, tuple | list) else [found]
        return (first.to(inputs[0].dtype), *others)

    return apply_impl


@cache
def _remembering(init: Callable[..., None], key_of: Callable[..., Any], own: str = "") -> Callable[..., None]:
    """A third of the time goes to describing the same few types again. own: the attribute of the first argument."""
    known: dict[Any, dict[str, Any]] = {}

    def quick_init(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs or (key := key_of(*args)) not in known:
            init(self, *args, **kwargs)
            known.update({} if kwargs else {key: {n: v for n, v in vars(self).items() if n != own}})
        else:
            vars(self).update(known[key], **{own: args[0]} if own else {})

    return quick_init


def _block_key(element: Any, shape: Any) -> Any:
    return element.name, *(getattr(each, "value", each) for each in shape)


def _tensor_key(handle: Any, kind: Any) -> Any:
    return kind.name


def _logic(op: str, *operands: Callable[[], Any]) -> Any:
    """`not`, `and` and `or` act on each element of a block, as they do when compiled."""
    value = operands[0]()
    is_block = isinstance(value, tl.tensor) and value.type.is_block()
    if op == "Not":
        return value == 0 if is_block else not value
    if len(operands) == 1 or (not is_block and bool(value) == (op == "Or")):
        return value
    rest = _logic(op, *operands[1:])
    return rest if not is_block else (value != 0) & (rest != 0) if op == "And" else (value != 0) | (rest != 0)


class _WithLogic(interpreter.ASTTransformer):
    def _call(self, node: ast.UnaryOp | ast.BoolOp, operands: Sequence[ast.expr]) -> ast.expr:
        later = (ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(each)) for each in operands)
        call = ast.Call(ast.Name("_autotune_logic", ast.Load()), [ast.Constant(type(node.op).__name__), *later], [])
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self._call(node, [node.operand]) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._call(node, node.values)


@cache
def _rewritten(function: FunctionType) -> Any:
    rewriter = interpreter.FunctionRewriter(function)
    rewriter.ast_transformer = _WithLogic()
    function.__globals__["_autotune_logic"] = _logic
    return rewriter.rewrite_ast()


@contextmanager
def _interpreting() -> Iterator[_Builder]:
    """For kernels that were made to be compiled, and may be again afterwards."""
    builder = interpreter.interpreter_builder
    changes = [
        (builder, "__class__", _Builder),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
        (interpreter, "_get_np_dtype", _numpy_dtype),
        (tl.block_type, "__init__", _remembering(tl.block_type.__init__, _block_key)),
        (tl.tensor, "__init__", _remembering(tl.tensor.__init__, _tensor_key, "handle")),
        (interpreter.ReduceOps, "apply_impl", _reducing_widely(interpreter.ReduceOps.apply_impl)),
    ]
    with ExitStack() as stack, np.errstate(all="ignore"):
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(interpreter._patch_lang(FunctionType((lambda: None).__code__, {"a": tl, "b": tl.core})).restore)
        stack.callback(setattr, tl, "dot_scaled", tl.dot_scaled)
        tl.dot_scaled = partial(_with_constexprs, tl.dot_scaled)
        yield builder


def _with_constexprs(builtin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As the compiler passes them, which Triton 3.6 relies on."""

    def wrapped(value: Any) -> Any:
        return tl.constexpr(value) if isinstance(value, str) else value

    return builtin(*map(wrapped, args), **{name: wrapped(value) for name, value in kwargs.items()})


def _argument(value: Any) -> Any:
    if type(value) is float:
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(value)


def interpret(launch: Launch, grid: Sequence[int], accesses: Accesses) -> None:
    """Raises TimeoutError once the deadline has passed, or as soon as it is clear that it will."""
    kernel, sample, started = launch.triton, accesses.sample, time.monotonic()
    x, y, z = (*map(int, grid), 1, 1)[:3]
    tensors = list(tensors_in([getattr(each, "base", each) for each in launch.arguments.values()]))
    with _interpreting() as builder:
        builder.begin(launch.kernel, tensors, accesses)
        builder.set_grid_dim(x, y, z)
        given = {name: v if name in kernel.constexprs else _argument(v) for name, v in launch.arguments.items()}
        function = _rewritten(kernel.function)
        programs = list(itertools.product(range(x), range(y), range(z)))

        def is_kept(number: int) -> bool:
            pace = (time.monotonic() - started) / number if number > _PROGRAMS_TO_JUDGE_BY and not sample.windows else 0
            if pace * len(programs) > 2 * (accesses.deadline - started) > 0:
                raise TimeoutError
            builder.set_grid_idx(*programs[number])
            builder.has_read_results = False
            sample.start_program()
            with suppress(OutOfSample):
                function(**given)
                return True
            return False

        sample.go_through(len(programs), is_kept)
        accesses.written |= builder.written
