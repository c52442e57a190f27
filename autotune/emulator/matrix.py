"""The matrix instructions, D = A x B + C. Products are summed in float64 and rounded once.

For an n x n result, the 64 lanes are 64 / n groups of n. A lane holds a row of A and a column of B, and each group
holds its own run along K.
"""

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.floats import E8M0, MINIFLOATS, from_bf16, nibbles
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.operands import VectorReader, find_register, register, vector
from autotune.emulator.wave import LANE, LANES, Step, Wave

_F8F6F4_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}  # by cbsz for A, and by blgp for B
_FP4_PAIRS = MINIFLOATS["fp4"].values[nibbles(np.arange(256))]
_FROM_BYTES: dict[str, Function] = {
    "fp4": lambda data: _FP4_PAIRS[data],
    "fp8": lambda data: MINIFLOATS["fp8"].values[data],
    "bf8": lambda data: MINIFLOATS["bf8"].values[data],
    "f16": lambda data: data.view(np.float16),
    "bf16": lambda data: from_bf16(data.view(np.uint16)),
    "f32": lambda data: data.view(np.float32),
}


def _factor(text: str, form: str, n: int, scale: VectorReader | None) -> VectorReader:
    """A, or B transposed, as an n x K matrix."""
    held, groups, widen = register(text), LANES // n, _FROM_BYTES[form]
    runs = 2 if held.size == 8 else 1  # with eight registers, the second four continue K after every group's first

    def read(wave: Wave) -> np.ndarray:
        data = np.ascontiguousarray(wave.vgprs[held.first : held.first + held.size].T).view(np.uint8)
        values = widen(data).astype(np.float64).reshape(groups, n, runs, -1).transpose(1, 2, 0, 3)
        if scale:  # a lane's scale is for its group's block of 32 along K
            values = values.reshape(n, groups, -1) * scale(wave).reshape(groups, n).T[:, :, None]
        return values.reshape(n, -1)

    return read


def _scale(text: str, byte: int) -> VectorReader:
    bits = vector(text)
    return lambda wave: E8M0[bits(wave) >> (8 * byte) & 255]


def _v_mfma(op: Instruction, is_scaled: str | None, size: str, types: str) -> Step:
    if types == "f8f6f4":
        forms = [_F8F6F4_FORMATS.get(op.take(modifier, 0), "6-bit") for modifier in ("cbsz", "blgp")]
    else:
        forms = (types.split("_") * 2)[:2]
    if unknown := set(forms) - set(_FROM_BYTES):
        raise Unsupported(f"{unknown.pop()} operands")
    scales: list[VectorReader | None] = [None, None]
    if is_scaled:
        low_bits, high_bits = op.take("op_sel", [0, 0]), op.take("op_sel_hi", [0, 0])
        scales = [_scale(op.operands[4 + side], low_bits[side] + 2 * high_bits[side]) for side in (0, 1)]
    n, result, addend = int(size), register(op.operands[0]), find_register(op.operands[3])
    a, b = (_factor(op.operands[1 + side], forms[side], n, scales[side]) for side in (0, 1))
    constant = vector(op.operands[3], "f32")
    # A lane holds a column of the result. The groups take turns at its rows, four at a time.
    index = np.arange(result.size)[:, None]
    rows, columns = index // 4 * 4 * (LANES // n) + LANE // n * 4 + index % 4, LANE % n

    def step(wave: Wave) -> None:
        c = wave.vgprs[addend.first : addend.first + result.size].view(np.float32) if addend else constant(wave)
        d = (a(wave) @ b(wave).T)[rows, columns] + c
        wave.vgprs[result.first : result.first + result.size] = d.astype(np.float32).view(np.uint32)  # ignores EXEC

    return step


INSTRUCTIONS: dict[str, Function] = {r"v_mfma_(scale_)?f32_(16|32)x\2x\d+_(\w+)": _v_mfma}
