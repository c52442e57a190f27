"""Vector instructions that work lane by lane, with the modifiers that they share: SDWA, DPP, op_sel and clamp."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from autotune.emulator.cross_lane import with_dpp
from autotune.emulator.errors import Unsupported
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.memory import Array
from autotune.emulator.operands import VectorReader, dtype_of, field_of, register, scalar, vector
from autotune.emulator.vector_functions import MIXED, SMALLEST_NORMAL, UNIFORM, Typed, typed
from autotune.emulator.wave import MASK32, Step, Wave, to_lanes

_ACCUMULATING = ("v_fmac_f32", "v_dot2c_f32_bf16")
_COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lg": lambda a, b: (a < b) | (a > b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}


def _sources(op: Instruction, texts: Sequence[str], kinds: Sequence[str]) -> list[VectorReader]:
    high_halves = op.take("op_sel", [0] * len(texts))
    selects = [op.take(f"src{i}_sel", "WORD_1" if high_halves[i] else "DWORD") for i in range(len(texts))]
    return [vector(*source) for source in zip(texts, kinds, selects, strict=True)]


def _lane_mask(text: str) -> VectorReader:
    bits = scalar(text, "b64")
    return lambda wave: to_lanes(bits(wave))


def _clamped(compute: Function, dtype: np.dtype) -> Function:
    if dtype.kind == "f":
        return lambda *values: np.clip(np.nan_to_num(compute(*values)), 0, 1)
    limits = np.iinfo(dtype)
    return lambda *values: np.clip(compute(*(value.astype(np.int64) for value in values)), limits.min, limits.max)


def _writer(op: Instruction, dtype: np.dtype, sources: int) -> Callable[[Wave, Array, Array | None], None]:
    first = register(op.operands[0]).first
    select, unused = op.take("dst_sel", "DWORD"), op.take("dst_unused", "UNUSED_PAD")
    if dtype.itemsize == 2 and sources == 3 and "legacy" not in op.name:  # these write one half and keep the other
        select, unused = f"WORD_{op.modifiers.get('op_sel', [0])[-1]}", "UNUSED_PRESERVE"
    if unused == "UNUSED_SEXT":
        raise Unsupported(unused)
    shift, width = (0, 32) if select == "DWORD" else field_of(select)
    field = ((1 << width) - 1) << shift
    kept = MASK32 ^ field if unused == "UNUSED_PRESERVE" else 0

    def write(wave: Wave, values: Array, only: Array | None) -> None:
        if dtype.itemsize == 8:
            return wave.set_vector(slice(first, first + 2), values.view(np.uint32).reshape(-1, 2).T, only)
        bits = values.view(np.uint16).astype(np.uint32) if dtype.itemsize == 2 else values.view(np.uint32)
        wave.set_vector(first, bits if width == 32 else bits << shift & field | wave.vgprs[first] & kept, only)

    return write


def _lanewise(op: Instruction, function: Typed, texts: Sequence[str], *more: VectorReader) -> Step:
    dtype = dtype_of(function.result)
    write = _writer(op, dtype, len(texts))
    sources = [*_sources(op, texts, function.sources.split()), *more]
    compute = _clamped(function.compute, dtype) if op.take("clamp") else function.compute
    sources[0], written = with_dpp(op, sources[0])
    return lambda wave: write(wave, compute(*[read(wave) for read in sources]).astype(dtype), written(wave))


def _plain(op: Instruction) -> Step:
    texts = op.operands[1:] + op.operands[:1] * (op.name in _ACCUMULATING)
    return _lanewise(op, typed(op.name, len(texts)), texts)


def _v_cndmask_b32(op: Instruction) -> Step:
    choose = Typed("f32", "f32 f32", lambda a, b, mask: np.where(mask, b, a))  # as floats, for `-` and `|x|`
    return _lanewise(op, choose, op.operands[1:3], _lane_mask(op.operands[3]))


def _v_bitop3(op: Instruction, kind: str) -> Step:
    truth_table = op.take("bitop3", 0)
    rows = [row for row in range(8) if truth_table >> row & 1]

    def compute(a: Array, b: Array, c: Array) -> Array:
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return reduce(operator.or_, terms, np.zeros_like(a))

    return _lanewise(op, Typed(kind, f"{kind} {kind} {kind}", compute), op.operands[1:])


_WITH_UNUSED_FLAG = {
    "v_mad_u64_u32": Typed("u64", "u32 u32 u64", lambda a, b, c: a.astype(np.uint64) * b + c),
    "v_mad_i64_i32": Typed("i64", "i32 i32 i64", lambda a, b, c: a.astype(np.int64) * b + c),
    "v_div_scale_f32": Typed("f32", "f32 f32 f32", lambda a, denominator, numerator: a),
}


def _with_unused_flag(op: Instruction) -> Step:
    """Their second result is cleared. Compilers drop the multiply's carry, and division here needs no scaling."""
    compute, flag = _lanewise(op, _WITH_UNUSED_FLAG[op.name], op.operands[2:]), register(op.operands[1]).first

    def step(wave: Wave) -> None:
        compute(wave)
        wave.set_scalar(flag, 0, 2)

    return step


def _with_carry(op: Instruction, verb: str, takes_carry: str, is_reversed: str) -> Step:
    result, carry_out = (register(text).first for text in op.operands[:2])
    a, b = _sources(op, op.operands[2:4], ["u32", "u32"])[:: -1 if is_reversed else 1]
    carry_in, combine = _lane_mask(op.operands[4] if takes_carry else "0"), getattr(operator, verb)

    def step(wave: Wave) -> None:
        exact = combine(combine(a(wave).astype(np.int64), b(wave)), carry_in(wave))
        wave.set_vector(result, exact.astype(np.uint32))
        wave.set_mask(carry_out, exact >> 32 != 0)

    return step


def _compare(op: Instruction, negated: str, comparison: str, kind: str) -> Step:
    result, (a, b) = register(op.operands[0]).first, _sources(op, op.operands[1:], [kind, kind])
    holds = _COMPARISONS[comparison]
    return lambda wave: wave.set_mask(result, holds(a(wave), b(wave)) ^ bool(negated))


def _v_cmp_class_f32(op: Instruction) -> Step:
    """Bits 0 and 1 of the mask are the two kinds of NaN, and bits 2 to 9 run from -inf through the zeros to +inf."""
    result, (value, mask) = register(op.operands[0]).first, _sources(op, op.operands[1:], ["f32", "u32"])

    def step(wave: Wave) -> None:
        x = value(wave)
        size = (np.abs(x) > 0).astype(np.int32) + (np.abs(x) >= SMALLEST_NORMAL) + np.isinf(x)
        bit = np.where(np.isnan(x), x.view(np.uint32) >> 22 & 1, np.where(np.signbit(x), 5 - size, 6 + size))
        wave.set_mask(result, (mask(wave) >> bit & 1).astype(bool))

    return step


INSTRUCTIONS: dict[str, Function] = {
    "|".join([*UNIFORM, *MIXED]): _plain,
    "v_cndmask_b32": _v_cndmask_b32,
    "v_bitop3_(b16|b32)": _v_bitop3,
    "|".join(_WITH_UNUSED_FLAG): _with_unused_flag,
    "v_(add|sub)([cb]?)(rev)?_co_u32": _with_carry,
    f"v_cmp_(n?)({'|'.join(_COMPARISONS)})_([uif](?:16|32)|[ui]64)": _compare,
    "v_cmp_class_f32": _v_cmp_class_f32,
}
