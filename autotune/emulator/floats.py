"""The narrow float formats of gfx950. Its 8-bit ones are the OCP encodings."""

from dataclasses import dataclass

import numpy as np

from autotune.emulator.memory import Array


@dataclass(frozen=True)
class MiniFloat:
    bits: int
    values: Array  # by code
    largest: int  # the code of the largest finite value

    def encode(self, x: Array, saturate: bool) -> Array:
        """The nearest code, ties to even. Without saturation, what is too large takes the code after the largest."""
        finite = self.values[: self.largest + 1]
        steps = np.append(finite, 2 * finite[-1] - finite[-2])
        midpoints, size = (steps[1:] + steps[:-1]) / 2, np.abs(x.astype(np.float64))
        codes = np.searchsorted(midpoints, size)
        codes += (codes & 1) & (midpoints[np.minimum(codes, self.largest)] == size)
        sign = 1 << (self.bits - 1)
        if saturate or self.largest == sign - 1:
            codes = np.minimum(codes, self.largest)
        return (np.where(np.isnan(size), sign - 1, codes) + np.signbit(x) * sign).astype(np.uint32)


def _values(exponent_bits: int, mantissa_bits: int) -> Array:
    codes, bias = np.arange(1 << (exponent_bits + mantissa_bits)), (1 << (exponent_bits - 1)) - 1
    exponent, fraction = codes >> mantissa_bits, codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    sizes = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - bias), fraction * 2.0 ** (1 - bias))
    return np.concatenate([sizes, -sizes])


with np.errstate(invalid="ignore"):
    MINIFLOATS = {
        "fp4": MiniFloat(4, _values(2, 1), 7),
        "fp8": MiniFloat(8, np.where(np.arange(256) % 128 == 127, np.nan, _values(4, 3)), 126),
        "bf8": MiniFloat(8, (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float64), 123),
    }
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


def to_bf16(x: Array) -> Array:
    bits = x.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint32)


def from_bf16(bits: Array) -> Array:
    """Of the low 16 bits."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_f16(x: Array) -> Array:
    return x.astype(np.float16).view(np.uint16).astype(np.uint32)


def fma(a: Array, b: Array, c: Array) -> Array:
    return a.astype(np.float64) * b + c


def nibbles(data: Array) -> Array:
    """Bytes as pairs on a new last axis, the low half first."""
    return np.stack([data & 15, data >> 4], axis=-1)
