"""Reads and writes of the LDS, the memory that a workgroup shares."""

import numpy as np

from autotune.emulator.floats import nibbles
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.memory import Array
from autotune.emulator.operands import register, vector
from autotune.emulator.transfer import Transfer
from autotune.emulator.wave import LANES, Step, Wave


def _offsets(op: Instruction, pair: str | None, size: int) -> list[int]:
    """In bytes. The forms with two accesses count in elements, or with `st64` in 64 of them."""
    if not pair:
        return [op.take("offset", 0)]
    return [op.take(name, 0) * size * (64 if pair == "2st64" else 1) for name in ("offset0", "offset1")]


def _transposed(rows: Array, bits: int) -> Array:
    """Each 16 lanes have read a matrix 16 elements wide, and each of them gets a column."""
    elements = nibbles(rows) if bits == 4 else rows.view(f"u{bits // 8}")
    columns = np.ascontiguousarray(elements.reshape(4, -1, 16).transpose(0, 2, 1)).reshape(LANES, -1)
    return columns[:, 0::2] | columns[:, 1::2] << 4 if bits == 4 else columns.view(np.uint8)


def _ds_read(op: Instruction, pair: str | None, width: str, transposed_bits: str | None) -> Step:
    result, address, transfer = register(op.operands[0]).first, vector(op.operands[1]), Transfer(width)
    offsets = _offsets(op, pair, transfer.size)

    def step(wave: Wave) -> None:
        addresses = address(wave)[wave.active]
        for index, offset in enumerate(offsets):
            rows = read = wave.lds.read(addresses + offset, transfer.size)
            if not wave.all_active:
                rows = np.zeros((LANES, transfer.size), np.uint8)
                rows[wave.active] = read
            if transposed_bits:
                rows = _transposed(rows, int(transposed_bits))
            transfer.rows_into(wave, result + index * transfer.size // 4, rows)

    return step


def _ds_write(op: Instruction, pair: str | None, width: str) -> Step:
    address, transfer = vector(op.operands[0]), Transfer(width)
    sources = [register(text).first for text in op.operands[1:]]
    parts = list(zip(sources, _offsets(op, pair, transfer.size), strict=True))

    def step(wave: Wave) -> None:
        lanes = slice(None) if wave.all_active else wave.active
        for source, offset in parts:
            wave.lds.write(address(wave)[lanes] + offset, transfer.rows_from(wave, source)[lanes])

    return step


INSTRUCTIONS: dict[str, Function] = {
    r"ds_read(2|2st64)?_(\w+?)(?:_tr_b(4|8|16))?": _ds_read,
    r"ds_write(2|2st64)?_(\w+)": _ds_write,
}
