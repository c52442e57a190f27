"""Conversions to and from the 8-bit and 4-bit floats, with or without a scale."""

import numpy as np

from autotune.emulator.floats import E8M0, MINIFLOATS, from_bf16, to_bf16, to_f16
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.memory import Array
from autotune.emulator.operands import VectorReader, register, vector
from autotune.emulator.wave import LANES, MASK32, Step, Wave


def _scale(op: Instruction, is_scaled: str | None) -> VectorReader:
    """Only the exponent of the last operand counts."""
    if not is_scaled:
        return lambda wave: np.ones(LANES)
    bits = vector(op.operands[-1])
    return lambda wave: E8M0[bits(wave) >> 23 & 255]


def _op_sel(op: Instruction) -> list[int]:
    return [*op.take("op_sel", []), 0, 0, 0, 0]


def _narrow(op: Instruction, is_scaled: str | None, to: str, of: str) -> Step:
    """Two values go into one half or one byte of the result, and the rest of it stays."""
    result, small, scale, op_sel = register(op.operands[0]).first, MINIFLOATS[to], _scale(op, is_scaled), _op_sel(op)
    first_bit = 16 * op_sel[len(op.operands) - 1] if small.bits == 8 else 8 * (op_sel[2] + 2 * op_sel[3])
    kept = MASK32 ^ ((1 << 2 * small.bits) - 1) << first_bit
    sources = [vector(text, "f32") for text in op.operands[1:3]] if of == "f32" else [vector(op.operands[1])]

    def step(wave: Wave) -> None:
        pair = [read(wave) for read in sources]
        if of == "bf16":
            pair = [from_bf16(pair[0]), from_bf16(pair[0] >> 16)]
        elif of == "f16":
            pair = list(pair[0].view(np.float16).reshape(LANES, 2).T)
        low, high = (small.encode(values / scale(wave), wave.saturates) for values in pair)
        wave.set_vector(result, wave.vgprs[result] & kept | (low | high << small.bits) << first_bit)

    return step


def _widen(op: Instruction, is_scaled: str | None, is_packed: str | None, to: str, of: str) -> Step:
    result, small, scale, op_sel = register(op.operands[0]).first, MINIFLOATS[of], _scale(op, is_scaled), _op_sel(op)
    source = vector(op.operands[1], select=op.take("src0_sel", "DWORD"))
    first_bit = 16 * op_sel[0] if is_packed and small.bits == 8 else 8 * (op_sel[0] + 2 * op_sel[1])
    shifts = first_bit + small.bits * np.arange(2 if is_packed else 1)[:, None]

    def step(wave: Wave) -> None:
        values: Array = small.values[source(wave) >> shifts & ((1 << small.bits) - 1)] * scale(wave)
        if to == "f32":
            wave.set_vector(slice(result, result + len(values)), values.astype(np.float32).view(np.uint32))
        else:
            low, high = (to_f16 if to == "f16" else to_bf16)(values)
            wave.set_vector(result, low | high << 16)

    return step


INSTRUCTIONS: dict[str, Function] = {
    "v_cvt_(scalef32_)?pk_(fp8|bf8|fp4)_(f32|f16|bf16)": _narrow,
    "v_cvt_(scalef32_)?(pk_)(f32|f16|bf16)_(fp8|bf8|fp4)": _widen,
    "v_cvt_(scalef32_)?()(f32)_(fp8|bf8)": _widen,
}
