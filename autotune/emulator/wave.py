"""The state of one wave."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from autotune.emulator.memory import Array, Memory

LANES = 64
LANE = np.arange(LANES)
MASK32, MASK64 = 2**32 - 1, 2**64 - 1
VCC, M0, EXEC = 106, 124, 126  # their numbers among the SGPRs
FIRST_AGPR = 256  # accumulation registers are kept after the VGPRs
_POISON = 0x7FC0DEAD  # NaN as a float, and far out of range as an index


class State(Enum):
    RUNNING = auto()
    AT_BARRIER = auto()
    ENDED = auto()


class GprIndex(NamedTuple):
    """Set by `s_set_gpr_idx_on`. Bits 0 to 2 of `operands` are the sources that it offsets, and bit 3 the result."""

    offset: int
    operands: int


def to_lanes(bits: int) -> Array:
    return np.unpackbits(np.frombuffer(bits.to_bytes(8, "little"), np.uint8), bitorder="little").view(bool)


def to_bits(lanes: Array) -> int:
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


class Wave:
    def __init__(self, pc: int, sgprs: list[int], memory: Memory, lds: Memory, scratch_bytes: int) -> None:
        self.pc, self.state = pc, State.RUNNING
        self.sgprs = sgprs + [_POISON] * (128 - len(sgprs))
        self.vgprs = np.full((2 * FIRST_AGPR, LANES), _POISON, np.uint32)
        self.floats = self.vgprs.view(np.float32)
        self.scc = False
        self.memory, self.lds = memory, lds
        self.scratch_bytes, self.scratch = scratch_bytes, Memory.unset("the scratch", LANES * scratch_bytes)
        self.saturates = False  # MODE.FP16_OVFL
        self.skips_vector = False  # MODE.VSKIP
        self.gpr_index: GprIndex | None = None
        self.set_scalar(EXEC, MASK64, 2)

    def pair(self, first: int) -> int:
        return self.sgprs[first] | self.sgprs[first + 1] << 32

    def set_scalar(self, first: int, value: int, count: int = 1) -> None:
        for word in range(count):
            self.sgprs[first + word] = value >> (32 * word) & MASK32
        if first + count > EXEC:
            self.active = to_lanes(self.pair(EXEC))
            self.all_active = self.pair(EXEC) == MASK64

    def set_mask(self, first: int, lanes: Array) -> None:
        """A bit for each lane, as a comparison writes them: zero for the lanes that are off."""
        self.set_scalar(first, to_bits(lanes & self.active), 2)

    def set_vector(self, registers: int | slice, values: Array, only: Array | None = None) -> None:
        if only is None and self.all_active:
            self.vgprs[registers] = values
        else:
            where = self.active if only is None else self.active & only
            np.copyto(self.vgprs[registers], values, where=where, casting="unsafe")


Step = Callable[[Wave], None]  # a decoded instruction
