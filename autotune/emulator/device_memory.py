"""Loads, stores and atomics on the device's memory, through buffer, global, flat and scratch addresses."""

from collections.abc import Callable

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.floats import from_bf16, to_bf16
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.memory import Array, Memory
from autotune.emulator.operands import register, scalar, vector
from autotune.emulator.transfer import Transfer
from autotune.emulator.wave import LANE, LANES, M0, MASK32, Step, Wave

# The memory, and for each lane the address of each of its dwords and whether that one is accessed.
Addressing = Callable[[Wave], tuple[Memory, Array, Array]]

_ATOMICS: dict[str, Function] = {
    "add": lambda old, new: old.view(np.uint32) + new.view(np.uint32),
    "sub": lambda old, new: old.view(np.uint32) - new.view(np.uint32),
    "smax": lambda old, new: np.maximum(old.view(np.int32), new.view(np.int32)),
    "smin": lambda old, new: np.minimum(old.view(np.int32), new.view(np.int32)),
    "umax": lambda old, new: np.maximum(old.view(np.uint32), new.view(np.uint32)),
    "umin": lambda old, new: np.minimum(old.view(np.uint32), new.view(np.uint32)),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, new: new,
    "cmpswap": lambda old, new: np.where((old == new[:, 4:]).all(axis=1, keepdims=True), new[:, :4], old),
    "add_f32": lambda old, new: old.view(np.float32) + new.view(np.float32),
    "pk_add_bf16": lambda old, new: to_bf16(from_bf16(old.view("u2")) + from_bf16(new.view("u2"))).astype("u2"),
}


def _buffer_addressing(op: Instruction, texts: list[str], within: Array) -> Addressing:
    """A descriptor in four SGPRs holds a base, a stride and a size. Past the size, loads give 0 and stores drop."""
    is_indexed, has_offset = op.take("idxen"), op.take("offen")
    if is_indexed and has_offset:
        raise Unsupported("idxen with offen")
    lane_part = vector(texts[0] if is_indexed or has_offset else "0")
    descriptor, wave_part = register(texts[1]).first, scalar(texts[2])

    def addressing(wave: Wave) -> tuple[Memory, Array, Array]:
        low, high, size, flags = wave.sgprs[descriptor : descriptor + 4]
        if high >> 31 or flags >> 23 & 1:
            raise Unsupported("a swizzled buffer, or one that adds the lane's number")
        given = lane_part(wave).astype(np.int64)[:, None]
        offsets = given * (high >> 16 & 0x3FFF) + within if is_indexed else (given + within) & MASK32
        in_range = (given < size).repeat(len(within), axis=1) if is_indexed else offsets < size
        base = low | (high & 0xFFFF) << 32
        return wave.memory, base + wave_part(wave) + offsets, in_range & wave.active[:, None]

    return addressing


def _pointer_addressing(space: str, texts: list[str], within: Array) -> Addressing:
    """A 64-bit address in each lane, or a base in SGPRs and a 32-bit offset in each lane."""
    lane_text, base_text = ("0" if text == "off" else text for text in [*texts, "off"][:2])
    lane_part = vector(lane_text, "i64" if space != "scratch" and base_text == "0" else "u32")
    base = scalar(base_text)

    def addressing(wave: Wave) -> tuple[Memory, Array, Array]:
        addresses = base(wave) + lane_part(wave).astype(np.int64)[:, None] + within
        accessed = wave.active[:, None].repeat(len(within), axis=1)
        if space == "scratch":
            return wave.scratch, addresses + LANE[:, None] * wave.scratch_bytes, accessed
        return wave.memory, addresses, accessed

    return addressing


def _addressing(op: Instruction, space: str, texts: list[str], size: int) -> Addressing:
    for cache_policy in ("sc0", "sc1", "nt"):
        op.take(cache_policy)
    within = op.take("offset", 0) + np.arange(0, size, 4)
    return _buffer_addressing(op, texts, within) if space == "buffer" else _pointer_addressing(space, texts, within)


def _read_rows(wave: Wave, addressing: Addressing, size: int) -> Array:
    memory, addresses, accessed = addressing(wave)
    if accessed.all():
        return memory.read(addresses.ravel(), min(size, 4)).reshape(LANES, size)
    rows = np.zeros((*addresses.shape, min(size, 4)), np.uint8)
    rows[accessed] = memory.read(addresses[accessed], min(size, 4))
    return rows.reshape(LANES, size)


def _load(op: Instruction, space: str, named_lds: str | None, width: str) -> Step:
    transfer = Transfer(width)
    if op.take("lds") or named_lds:
        return _load_to_lds(op, space, transfer.size)
    result, addressing = register(op.operands[0]).first, _addressing(op, space, op.operands[1:], transfer.size)
    return lambda wave: transfer.rows_into(wave, result, _read_rows(wave, addressing, transfer.size))


def _load_to_lds(op: Instruction, space: str, size: int) -> Step:
    """The lanes' data lands side by side from the address in M0, in slots of 4 or 16 bytes."""
    slots = op.modifiers.get("offset", 0) + LANE * (16 if size > 4 else 4)
    addressing = _addressing(op, space, op.operands, size)

    def step(wave: Wave) -> None:
        rows = _read_rows(wave, addressing, size)
        if size < 4:
            rows = np.pad(rows, ((0, 0), (0, 4 - size)))
        wave.lds.write(((wave.sgprs[M0] & 0x3FFFF) + slots)[wave.active], rows[wave.active])

    return step


def _data_and_addressing(op: Instruction, space: str, size: int) -> tuple[int, Addressing]:
    texts = list(op.operands)
    data = register(texts.pop(0 if space == "buffer" else 1)).first
    return data, _addressing(op, space, texts, size)


def _store(op: Instruction, space: str, width: str) -> Step:
    transfer = Transfer(width)
    data, addressing = _data_and_addressing(op, space, transfer.size)

    def step(wave: Wave) -> None:
        memory, addresses, accessed = addressing(wave)
        memory.write(addresses[accessed], transfer.rows_from(wave, data).reshape(*addresses.shape, -1)[accessed])

    return step


def _atomic(op: Instruction, space: str, operation: str) -> Step:
    """With `sc0` it returns the old value: to a register of its own, or a buffer's to that of the data."""
    result = register(op.operands[0] if space == "buffer" else op.operands.pop(0)).first if op.take("sc0") else None
    (data, addressing), combine = _data_and_addressing(op, space, 4), _ATOMICS[operation]
    transfer = Transfer("dwordx2" if operation == "cmpswap" else "dword")

    def step(wave: Wave) -> None:
        memory, addresses, accessed = addressing(wave)
        lanes, rows, old = np.flatnonzero(accessed), transfer.rows_from(wave, data), np.zeros((LANES, 4), np.uint8)
        while len(lanes):  # lanes with the same address take turns
            distinct, first = np.unique(addresses[lanes, 0], return_index=True)
            old[lanes[first]] = found = memory.read(distinct, 4)
            memory.write(distinct, combine(found, rows[lanes[first]]).view(np.uint8))
            lanes = np.delete(lanes, first)
        if result is not None:
            wave.set_vector(result, old.view(np.uint32)[:, 0])

    return step


def _s_load(op: Instruction) -> Step:
    result, base, given = register(op.operands[0]), scalar(op.operands[1]), scalar(op.operands[2], "b64")
    offset = op.take("offset", 0)

    def step(wave: Wave) -> None:
        address = (base(wave) + given(wave) + offset) % 2**64 & ~3
        data = wave.memory.read(np.array([address]), 4 * result.size)
        wave.set_scalar(result.first, int.from_bytes(data.tobytes(), "little"), result.size)

    return step


_SPACES = "(buffer|global|flat|scratch)"
INSTRUCTIONS: dict[str, Function] = {
    rf"{_SPACES}_load_(lds_)?(\w+)": _load,
    rf"{_SPACES}_store_(\w+)": _store,
    f"{_SPACES}_atomic_({'|'.join(_ATOMICS)})": _atomic,
    r"s_load_dword(?:x\d+)?": _s_load,
}
