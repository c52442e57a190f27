"""Scalar arithmetic and comparisons, on Python's integers."""

import operator
from functools import partial
from typing import NamedTuple

from autotune.emulator.instruction import Function, Instruction, by_name
from autotune.emulator.operands import ScalarReader, register, scalar, signed
from autotune.emulator.wave import MASK32, MASK64, Step, Wave

BITWISE: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {"lg": operator.ne}


class _Operation(NamedTuple):
    compute: Function
    scc: Function | None = None  # of the exact result and the sources; None leaves SCC alone


def _nonzero32(result: int, *sources: int) -> bool:
    return result & MASK32 != 0


def _nonzero64(result: int, *sources: int) -> bool:
    return result & MASK64 != 0


def _carries(result: int, *sources: int) -> bool:
    return result != result & MASK32


def _overflows(result: int, *sources: int) -> bool:
    return result != signed(result, 32)


def _bit_field(bits: int, is_signed: bool, value: int, control: int) -> int:
    width = control >> 16 & 127
    field = value >> (control & (bits - 1)) & ((1 << width) - 1)
    return signed(field, width) if is_signed and width else field


def _shift_and_add(shift: int, a: int, b: int) -> int:
    return (a << shift) + b


_OPERATIONS = by_name(
    {
        **{f"s_{name}_b32": _Operation(compute, _nonzero32) for name, compute in BITWISE.items()},
        **{f"s_{name}_b64": _Operation(compute, _nonzero64) for name, compute in BITWISE.items()},
        "s_not_b32": _Operation(operator.invert, _nonzero32),
        "s_not_b64": _Operation(operator.invert, _nonzero64),
        "s_mov_b32 s_mov_b64 s_movk_i32": _Operation(int),
        "s_cselect_b32 s_cselect_b64": _Operation(lambda a, b, scc: a if scc else b),
        "s_add_u32": _Operation(operator.add, _carries),
        "s_sub_u32": _Operation(operator.sub, _carries),
        "s_add_i32 s_addk_i32": _Operation(operator.add, _overflows),
        "s_sub_i32": _Operation(operator.sub, _overflows),
        "s_addc_u32": _Operation(lambda a, b, scc: a + b + scc, _carries),
        "s_subb_u32": _Operation(lambda a, b, scc: a - b - scc, _carries),
        "s_mul_i32 s_mulk_i32": _Operation(operator.mul),
        "s_mul_hi_u32 s_mul_hi_i32": _Operation(lambda a, b: a * b >> 32),
        "s_abs_i32": _Operation(abs, _nonzero32),
        "s_min_u32 s_min_i32": _Operation(min, lambda result, a, b: a < b),
        "s_max_u32 s_max_i32": _Operation(max, lambda result, a, b: a >= b),
        "s_lshl_b32": _Operation(lambda a, b: a << (b & 31), _nonzero32),
        "s_lshl_b64": _Operation(lambda a, b: a << (b & 63), _nonzero64),
        "s_lshr_b32 s_ashr_i32": _Operation(lambda a, b: a >> (b & 31), _nonzero32),
        "s_lshr_b64 s_ashr_i64": _Operation(lambda a, b: a >> (b & 63), _nonzero64),
        **{f"s_lshl{n}_add_u32": _Operation(partial(_shift_and_add, n), _carries) for n in range(1, 5)},
        "s_bfe_u32": _Operation(partial(_bit_field, 32, False), _nonzero32),
        "s_bfe_i32": _Operation(partial(_bit_field, 32, True), _nonzero32),
        "s_bfe_u64": _Operation(partial(_bit_field, 64, False), _nonzero64),
        "s_bfe_i64": _Operation(partial(_bit_field, 64, True), _nonzero64),
        "s_bfm_b32": _Operation(lambda width, first: ((1 << (width & 31)) - 1) << (first & 31)),
        "s_brev_b32": _Operation(lambda a: int(f"{a:032b}"[::-1], 2)),
        "s_ff1_i32_b32 s_ff1_i32_b64": _Operation(lambda a: (a & -a).bit_length() - 1),
        "s_bcnt1_i32_b32 s_bcnt1_i32_b64": _Operation(int.bit_count, _nonzero32),
        "s_sext_i32_i8": _Operation(lambda a: signed(a, 8)),
        "s_sext_i32_i16": _Operation(lambda a: signed(a, 16)),
        "s_bitset0_b32": _Operation(lambda a, bit: a & ~(1 << (bit & 31))),
        "s_bitset1_b32": _Operation(lambda a, bit: a | 1 << (bit & 31)),
        "s_pack_ll_b32_b16": _Operation(lambda a, b: a & 0xFFFF | b << 16),
    }
)
_READ_THEIR_RESULT = ("s_addk_i32", "s_mulk_i32", "s_bitset0_b32", "s_bitset1_b32")
_READ_SCC = ("s_cselect_b32", "s_cselect_b64", "s_addc_u32", "s_subb_u32")
_SHORT_IMMEDIATE = ("s_movk_", "s_addk_", "s_mulk_", "s_cmpk_")


def _sources(op: Instruction, texts: list[str]) -> list[ScalarReader]:
    """As numbers of the type that ends the instruction's name."""
    kind = op.name.rpartition("_")[2]
    widths = [64 if kind.endswith("64") else 32] * len(texts)
    if op.name.startswith(_SHORT_IMMEDIATE):
        widths[-1] = 16

    def source(text: str, width: int) -> ScalarReader:
        read = scalar(text, f"b{width}")
        return (lambda wave: signed(read(wave), width)) if kind.startswith("i") else read

    return list(map(source, texts, widths))


def _arithmetic(op: Instruction) -> Step:
    (compute, scc), result = _OPERATIONS[op.name], register(op.operands[0])
    sources = _sources(op, op.operands if op.name in _READ_THEIR_RESULT else op.operands[1:])
    if op.name in _READ_SCC:
        sources.append(scalar("src_scc"))

    def step(wave: Wave) -> None:
        values = [read(wave) for read in sources]
        exact = compute(*values)
        wave.set_scalar(result.first, exact, result.size)
        if scc:
            wave.scc = scc(exact, *values)

    return step


def _compare(op: Instruction, comparison: str) -> Step:
    (a, b), holds = _sources(op, op.operands), _COMPARISONS[comparison]
    return lambda wave: setattr(wave, "scc", holds(a(wave), b(wave)))


def _compare_bit(op: Instruction, wanted: str, bits: str) -> Step:
    value, bit = _sources(op, op.operands)
    return lambda wave: setattr(wave, "scc", value(wave) >> (bit(wave) % int(bits)) & 1 == int(wanted))


INSTRUCTIONS: dict[str, Function] = {
    "|".join(_OPERATIONS): _arithmetic,
    f"s_cmpk?_({'|'.join(_COMPARISONS)})_[iu](?:32|64)": _compare,
    "s_bitcmp([01])_b(32|64)": _compare_bit,
}
