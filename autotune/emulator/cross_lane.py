"""Instructions and modifiers that move values between lanes. A row is 16 lanes, and a bank 4 of a row."""

from collections.abc import Callable

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.memory import Array
from autotune.emulator.operands import VectorReader, register, scalar, vector
from autotune.emulator.wave import LANE, LANES, Step, Wave

_IN_ROW, _ROW_START = LANE & 15, LANE & 48
_NO_LANE = -1
# The lane that each lane reads, given the modifier's value.
_DPP_CONTROLS: dict[str, Function] = {
    "quad_perm": lambda order: LANE & 60 | np.array(order)[LANE & 3],
    "row_shr": lambda n: np.where(n <= _IN_ROW, LANE - n, _NO_LANE),
    "row_shl": lambda n: np.where(_IN_ROW + n < 16, LANE + n, _NO_LANE),
    "row_ror": lambda n: _ROW_START | (_IN_ROW - n) & 15,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_newbcast": lambda n: _ROW_START | n,
    "row_bcast": lambda n: _ROW_START - 1 if n == 15 else np.where(LANE >= 32, 31, _NO_LANE),
}


def with_dpp(op: Instruction, read: VectorReader) -> tuple[VectorReader, Callable[[Wave], Array | None]]:
    """The first source as DPP shuffles it, and the lanes that may then write; None for all."""
    control = next((name for name in _DPP_CONTROLS if name in op.modifiers), None)
    if control is None:
        return read, lambda wave: None
    source = _DPP_CONTROLS[control](op.take(control))
    enabled = (op.take("row_mask") >> (LANE // 16) & op.take("bank_mask") >> (_IN_ROW // 4) & 1).astype(bool)
    missing_is_zero = op.take("bound_ctrl") is not None

    def has_source(wave: Wave) -> Array:
        return (source != _NO_LANE) & wave.active[source]

    return (
        lambda wave: np.where(has_source(wave), read(wave)[source], 0),
        lambda wave: enabled if missing_is_zero else enabled & has_source(wave),
    )


def _v_readfirstlane_b32(op: Instruction) -> Step:
    result, source = register(op.operands[0]).first, vector(op.operands[1])
    return lambda wave: wave.set_scalar(result, int(source(wave)[wave.active.argmax()]))


def _v_readlane_b32(op: Instruction) -> Step:
    result, source, lane = register(op.operands[0]).first, vector(op.operands[1]), scalar(op.operands[2])
    return lambda wave: wave.set_scalar(result, int(source(wave)[lane(wave) % LANES]))


def _v_writelane_b32(op: Instruction) -> Step:
    result, source, lane = register(op.operands[0]).first, scalar(op.operands[1]), scalar(op.operands[2])

    def step(wave: Wave) -> None:
        wave.vgprs[result, lane(wave) % LANES] = source(wave)

    return step


def _swap(op: Instruction, span: str | None) -> Step:
    """With a span, the odd groups of that many lanes of the first register change places with the second's even."""
    first, second = (register(text).first for text in op.operands)
    partner = LANE ^ int(span or 0)

    def step(wave: Wave) -> None:
        from_second, from_first = wave.vgprs[second][partner], wave.vgprs[first][partner]
        wave.set_vector(first, from_second, partner <= LANE)
        wave.set_vector(second, from_first, partner >= LANE)

    return step


def _permute(op: Instruction, is_backward: str) -> Step:
    """Each lane names another by a byte address: the one to read from if backward, else the one to write to."""
    result, address, source = register(op.operands[0]).first, vector(op.operands[1]), vector(op.operands[2])
    offset = op.take("offset", 0)

    def step(wave: Wave) -> None:
        named = ((address(wave) + offset) >> 2) % LANES
        if is_backward:
            moved = np.where(wave.active, source(wave), 0)[named]
        else:
            moved = np.zeros(LANES, np.uint32)
            moved[named[wave.active]] = source(wave)[wave.active]
        wave.set_vector(result, moved)

    return step


def _ds_swizzle_b32(op: Instruction) -> Step:
    result, source, pattern = register(op.operands[0]).first, vector(op.operands[1]), op.words[0] & 0xFFFF
    op.take("offset")  # the same pattern, spelled as a macro
    if pattern >= 0xC000:
        raise Unsupported("the rotating and FFT swizzles")
    if pattern >= 0x8000:
        lane = LANE & 60 | pattern >> (2 * (LANE & 3)) & 3
    else:
        and_mask, or_mask, xor_mask = pattern & 31, pattern >> 5 & 31, pattern >> 10 & 31
        lane = LANE & 32 | ((LANE & and_mask | or_mask) ^ xor_mask)
    return lambda wave: wave.set_vector(result, np.where(wave.active, source(wave), 0)[lane])


INSTRUCTIONS: dict[str, Function] = {
    "v_readfirstlane_b32": _v_readfirstlane_b32,
    "v_readlane_b32": _v_readlane_b32,
    "v_writelane_b32": _v_writelane_b32,
    "v_(?:permlane(16|32)_)?swap_b32": _swap,
    "ds_(b?)permute_b32": _permute,
    "ds_swizzle_b32": _ds_swizzle_b32,
}
