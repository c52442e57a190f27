"""An operand's text as a function that reads it from a wave."""

import re
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.memory import Array
from autotune.emulator.wave import EXEC, FIRST_AGPR, LANES, M0, VCC, Wave

ScalarReader = Callable[[Wave], int]
VectorReader = Callable[[Wave], Array]


class Register(NamedTuple):
    is_vector: bool
    first: int
    size: int  # in dwords


_NAMED = {"m0": Register(False, M0, 1)}
for _name, _first in (("vcc", VCC), ("exec", EXEC)):
    _NAMED[_name] = Register(False, _first, 2)
    _NAMED |= {f"{_name}_lo": Register(False, _first, 1), f"{_name}_hi": Register(False, _first + 1, 1)}


def dtype_of(kind: str) -> np.dtype:
    """From the ISA's name of a type: b32, u16, i64, f32. Values of 24 bits are held in 32."""
    return np.dtype(kind[0].replace("b", "u") + str({"16": 2, "24": 4, "32": 4, "64": 8}[kind[1:]]))


def signed(value: int, bits: int) -> int:
    return (value & ((1 << bits) - 1)) - ((value >> (bits - 1) & 1) << bits)


def find_register(text: str) -> Register | None:
    if match := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+))?\]?", text):
        file, first, last = match[1], int(match[2]), int(match[3] or match[2])
        return Register(file != "s", first + FIRST_AGPR * (file == "a"), last - first + 1)
    return _NAMED.get(text)


def register(text: str) -> Register:
    if found := find_register(text):
        return found
    raise Unsupported(f"{text} as a register")


def _constant(text: str, kind: str) -> int:
    bits = 8 * dtype_of(kind).itemsize
    if re.fullmatch(r"-?\d+\.\d+", text):
        form = "<e" if kind == "f16" else "<d" if bits == 64 else "<f"
        return int.from_bytes(struct.pack(form, float(text)), "little")
    if re.fullmatch(r"-?\d+|-?0x[0-9a-f]+", text):
        return int(text, 0) & ((1 << max(bits, 32)) - 1)
    raise Unsupported(f"the operand {text}")


def scalar(text: str, kind: str = "b32") -> ScalarReader:
    """Its bits, whatever the kind."""
    if found := find_register(text):
        first = found.first
        return (lambda wave: wave.sgprs[first]) if found.size == 1 else lambda wave: wave.pair(first)
    if text == "src_scc":
        return lambda wave: int(wave.scc)
    value = _constant(text, kind)
    return lambda wave: value


@lru_cache(maxsize=1024)
def _in_every_lane(value: int, dtype: type) -> Array:
    lanes: Array = np.full(LANES, value, dtype)
    lanes.flags.writeable = False
    return lanes


def _lane_bits(text: str, kind: str) -> VectorReader:
    found, is_wide = find_register(text), dtype_of(kind).itemsize == 8
    if not (found and found.is_vector):
        read, dtype = scalar(text, kind), np.uint64 if is_wide else np.uint32
        return lambda wave: _in_every_lane(read(wave), dtype)
    first = found.first
    if is_wide:
        return lambda wave: wave.vgprs[first] | wave.vgprs[first + 1].astype(np.uint64) << 32
    return lambda wave: wave.vgprs[first]


def field_of(select: str) -> tuple[int, int]:
    """The first bit and the width of a part of a dword, named as SDWA does: BYTE_2, WORD_1."""
    width = 8 if select.startswith("BYTE") else 16
    return width * int(select[-1]), width


def _selected(read: VectorReader, select: str, sign_extends: bool) -> VectorReader:
    first, width = field_of(select)
    shifting = np.int32 if sign_extends else np.uint32
    return lambda wave: ((read(wave) << (32 - width - first)).view(shifting) >> (32 - width)).view(np.uint32)


def vector(text: str, kind: str = "b32", select: str = "DWORD") -> VectorReader:
    """A value for each lane. The array may be the register itself, so it must be used before anything is written."""
    if match := re.fullmatch(r"neg\((.*)\)|-([|sva].*)", text):
        negated = vector(match[1] or match[2], kind, select)
        return lambda wave: -negated(wave)
    if text.startswith("|"):
        inner = vector(text[1:-1], kind, select)
        return lambda wave: np.abs(inner(wave))
    extended = re.fullmatch(r"sext\((.*)\)", text)
    read, dtype = _lane_bits(extended[1] if extended else text, kind), dtype_of(kind)
    if kind == "f32" and select == "DWORD" and (found := find_register(text)) and found.is_vector:
        first = found.first
        return lambda wave: wave.floats[first]
    if select != "DWORD":
        read = _selected(read, select, bool(extended))
    if dtype.itemsize == 2:
        return lambda wave: read(wave).astype(np.uint16).view(dtype)
    return read if dtype.kind == "u" else lambda wave: read(wave).view(dtype)
