"""What the plain vector instructions compute in each lane."""

import operator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from autotune.emulator.floats import fma, from_bf16, to_bf16, to_f16
from autotune.emulator.instruction import Function, by_name
from autotune.emulator.memory import Array
from autotune.emulator.wave import LANE, LANES, MASK32

SMALLEST_NORMAL = 2.0**-126


class Typed(NamedTuple):
    result: str
    sources: str  # a type for each, separated by spaces
    compute: Function


def _same(a: Array) -> Array:
    return a


def _low24(a: Array) -> Array:
    return a << 8 >> 8


def _high_half(a: Array, b: Array) -> Array:
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def _bit_field(a: Array, first: Array, width: Array) -> Array:
    width = (width & 31).astype(np.int64)
    field = a.astype(np.int64) >> (first & 31) & ((1 << width) - 1)
    return field - (field >> np.maximum(width - 1, 0) << width) if a.dtype.kind == "i" else field


@lru_cache(maxsize=64)
def _picked_bytes(selectors: bytes) -> tuple[Array, bool]:
    """Their places among the words that `_permute_bytes` lays out, and whether any is a sign."""
    picked = np.minimum(np.frombuffer(selectors, np.uint8), 13)
    word, byte = np.divmod(np.array([0, 1, 2, 3, 4, 5, 6, 7, 1, 3, 5, 7, 8, 9])[picked], 4)
    is_sign = (picked >= 8) & (picked < 12)
    return ((word + 3 * is_sign) * LANES + LANE.repeat(4)) * 4 + byte, bool(is_sign.any())


_ZEROS_THEN_ONES = np.full(LANES, 0xFF00, np.uint32)


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, 8 to 11 the sign of a word, 12 gives zeros, and any higher one gives ones."""
    places, takes_signs = _picked_bytes(selectors.tobytes())
    data = np.concatenate([low, high, _ZEROS_THEN_ONES]).view(np.uint8)
    return (np.concatenate([data, (data >> 7) * 255]) if takes_signs else data).take(places).view(np.uint32)


def _flushed(a: Array) -> Array:
    """The transcendental unit knows no subnormals."""
    return np.where(np.abs(a) < SMALLEST_NORMAL, np.copysign(0, a), a)


def _truncated(lowest: int, highest: int, a: Array) -> Array:
    return np.clip(np.nan_to_num(a.astype(np.float64)), lowest, highest).astype(np.int64)


def _byte(index: int, a: Array) -> Array:
    return a >> (8 * index) & 255


def _shift(direction: Function, count: Array, a: Array) -> Array:
    return direction(a, (count & (8 * a.itemsize - 1)).astype(a.dtype))


def _in_types(stem: str, kinds: str = "u32 i32 f32 u16 i16 f16") -> str:
    return " ".join(f"{stem}_{kind}" for kind in kinds.split())


# The sources and the result all have the type that ends the name.
UNIFORM: dict[str, Function] = by_name(
    {
        "v_mov_b32 v_mov_b64 v_accvgpr_read_b32 v_accvgpr_write_b32 v_accvgpr_mov_b32": _same,
        "v_not_b32": operator.invert,
        "v_and_b32": operator.and_,
        "v_or_b32": operator.or_,
        "v_xor_b32": operator.xor,
        "v_xnor_b32": lambda a, b: ~(a ^ b),
        "v_or3_b32": lambda a, b, c: a | b | c,
        "v_and_or_b32": lambda a, b, c: a & b | c,
        "v_bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
        "v_bfe_u32 v_bfe_i32": _bit_field,
        "v_bfrev_b32": lambda a: np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little").view("u4"),
        "v_perm_b32": _permute_bytes,
        "v_ffbh_u32": lambda a: np.where(a, 32 - np.frexp(a.astype(np.float64))[1], -1),
        "v_ffbh_i32": lambda a: np.where(a ^ a >> 31, 32 - np.frexp((a ^ a >> 31).astype(np.float64))[1], -1),
        "v_alignbit_b32": lambda a, b, bits: (a.astype(np.uint64) << 32 | b) >> (bits & 31),
        "v_alignbyte_b32": lambda a, b, count: (a.astype(np.uint64) << 32 | b) >> (8 * (count & 3)),
        "v_mbcnt_lo_u32_b32": lambda mask, b: np.bitwise_count(mask & ((1 << np.minimum(LANE, 32)) - 1)) + b,
        "v_mbcnt_hi_u32_b32": lambda mask, b: np.bitwise_count(mask & ((1 << np.maximum(LANE - 32, 0)) - 1)) + b,
        _in_types("v_add"): operator.add,
        _in_types("v_sub"): operator.sub,
        _in_types("v_subrev", "u32 f32 u16 f16"): lambda a, b: b - a,
        _in_types("v_min"): np.fmin,
        _in_types("v_max"): np.fmax,
        _in_types("v_min3"): lambda a, b, c: np.fmin(np.fmin(a, b), c),
        _in_types("v_max3"): lambda a, b, c: np.fmax(np.fmax(a, b), c),
        _in_types("v_med3"): lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)),
        "v_minimum3_f32": lambda a, b, c: np.minimum(np.minimum(a, b), c),
        "v_maximum3_f32": lambda a, b, c: np.maximum(np.maximum(a, b), c),
        "v_add3_u32": lambda a, b, c: a + b + c,
        "v_xad_u32": lambda a, b, c: (a ^ b) + c,
        "v_add_lshl_u32": lambda a, b, c: (a + b) << (c & 31),
        "v_lshl_add_u32": lambda a, b, c: (a << (b & 31)) + c,
        "v_lshl_or_b32": lambda a, b, c: a << (b & 31) | c,
        "v_mul_lo_u32 v_mul_lo_u16 v_mul_f32 v_mul_f16": operator.mul,
        "v_mul_hi_u32 v_mul_hi_i32": _high_half,
        "v_mul_u32_u24 v_mul_i32_i24": lambda a, b: _low24(a) * _low24(b),
        "v_mul_hi_u32_u24 v_mul_hi_i32_i24": lambda a, b: _high_half(_low24(a), _low24(b)),
        "v_mad_u32_u24 v_mad_i32_i24": lambda a, b, c: _low24(a) * _low24(b) + c,
        "v_mad_u16 v_mad_legacy_u16": lambda a, b, c: a * b + c,
        "v_fma_f32 v_fmac_f32 v_fmaak_f32 v_fmamk_f32 v_fma_f16": fma,
        "v_rcp_f32 v_rcp_iflag_f32": lambda a: _flushed(1 / _flushed(a)),
        "v_sqrt_f32": lambda a: np.sqrt(_flushed(a)),
        "v_rsq_f32": lambda a: 1 / np.sqrt(_flushed(a)),
        "v_exp_f32": lambda a: _flushed(np.exp2(a.astype(np.float64))),
        "v_log_f32": lambda a: np.log2(_flushed(a).astype(np.float64)),
        "v_floor_f32": np.floor,
        "v_ceil_f32": np.ceil,
        "v_trunc_f32": np.trunc,
        "v_rndne_f32": np.rint,
        # A division is a macro of several steps. The last gives the exact quotient, whatever the others made.
        "v_div_fmas_f32": fma,
        "v_div_fixup_f32": lambda estimate, denominator, numerator: numerator / denominator,
    }
)

MIXED: dict[str, Typed] = {
    **{f"v_lshlrev_{k}": Typed(k, f"b32 {k}", partial(_shift, operator.lshift)) for k in ("b16", "b32", "b64")},
    **{f"v_lshrrev_{k}": Typed(k, f"b32 {k}", partial(_shift, operator.rshift)) for k in ("b16", "b32", "b64")},
    **{f"v_ashrrev_{k}": Typed(k, f"b32 {k}", partial(_shift, operator.rshift)) for k in ("i16", "i32", "i64")},
    "v_lshl_add_u64": Typed("u64", "u64 u32 u64", lambda a, b, c: (a << (b & 7)) + c),
    "v_ldexp_f32": Typed("f32", "f32 i32", np.ldexp),
    "v_cvt_f32_u32": Typed("f32", "u32", _same),
    "v_cvt_f32_i32": Typed("f32", "i32", _same),
    "v_cvt_f32_f16": Typed("f32", "f16", _same),
    "v_cvt_f16_f32": Typed("f16", "f32", _same),
    "v_cvt_f32_bf16": Typed("f32", "b16", from_bf16),
    "v_cvt_u32_f32": Typed("u32", "f32", partial(_truncated, 0, MASK32)),
    "v_cvt_i32_f32": Typed("i32", "f32", partial(_truncated, -(2**31), 2**31 - 1)),
    **{f"v_cvt_f32_ubyte{index}": Typed("f32", "u32", partial(_byte, index)) for index in range(4)},
    "v_cvt_pk_bf16_f32": Typed("b32", "f32 f32", lambda a, b: to_bf16(a) | to_bf16(b) << 16),
    "v_cvt_pk_f16_f32": Typed("b32", "f32 f32", lambda a, b: to_f16(a) | to_f16(b) << 16),
    "v_pack_b32_f16": Typed("b32", "f16 f16", lambda a, b: to_f16(a) | to_f16(b) << 16),
    **dict.fromkeys(
        ("v_dot2_f32_bf16", "v_dot2c_f32_bf16"),
        Typed(
            "f32",
            "b32 b32 f32",
            lambda a, b, c: fma(from_bf16(a), from_bf16(b), fma(from_bf16(a >> 16), from_bf16(b >> 16), c)),
        ),
    ),
}


def typed(name: str, sources: int) -> Typed:
    kind = name.rpartition("_")[2]
    return MIXED.get(name) or Typed(kind, " ".join([kind] * sources), UNIFORM[name])
