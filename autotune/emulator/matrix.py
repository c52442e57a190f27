"""The matrix instructions, D = A x B + C. Products are summed in float64 and rounded once.

For an n x n result, the 64 lanes are 64 / n groups of n. A lane holds a row of A and a column of B, and each group
holds its own run along K.
"""

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.floats import E8M0, MINIFLOATS, from_bf16, nibbles
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.memory import Array
from autotune.emulator.operands import VectorReader, find_register, register, vector
from autotune.emulator.wave import LANE, LANES, Step, Wave

_F8F6F4_FORMATS = {0: "fp8", 1: "bf8", 4: "fp4"}  # by cbsz for A, and by blgp for B
_HALVES = np.arange(1 << 16, dtype=np.uint16)
with np.errstate(invalid="ignore"):
    # The values of each byte, or of each half of a dword.
    _VALUES: dict[str, Array] = {
        "fp4": MINIFLOATS["fp4"].values[nibbles(np.arange(256))],
        "fp8": MINIFLOATS["fp8"].values,
        "bf8": MINIFLOATS["bf8"].values,
        "f16": _HALVES.view(np.float16).astype(np.float64),
        "bf16": from_bf16(_HALVES).astype(np.float64),
    }


def _factor(text: str, form: str, n: int, scale: VectorReader | None) -> VectorReader:
    """A, or B transposed, as an n x K matrix."""
    held, groups, table = register(text), LANES // n, _VALUES.get(form)
    runs = 2 if held.size == 8 else 1  # with eight registers, the second four continue K after every group's first
    element = np.dtype(np.float32 if table is None else np.uint8 if len(table) == 256 else np.uint16)
    in_registers = np.arange(held.size * LANES * 4 // element.itemsize).reshape(held.size, LANES, -1)
    order = in_registers.transpose(1, 0, 2).reshape(groups, n, runs, -1).transpose(1, 2, 0, 3).reshape(n, -1)
    registers = slice(held.first, held.first + held.size)

    def read(wave: Wave) -> Array:
        codes = wave.vgprs[registers].view(element).take(order)
        values = codes.astype(np.float64) if table is None else table.take(codes, axis=0)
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
    if unknown := set(forms) - {*_VALUES, "f32"}:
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
    order = (index // 4 * 4 * (LANES // n) + LANE // n * 4 + index % 4) * n + LANE % n

    def step(wave: Wave) -> None:
        c = wave.floats[addend.first : addend.first + result.size] if addend else constant(wave)
        wave.floats[result.first : result.first + result.size] = a(wave).dot(b(wave).T).take(order) + c  # ignores EXEC

    return step


INSTRUCTIONS: dict[str, Function] = {r"v_mfma_(scale_)?f32_(16|32)x\2x\d+_(\w+)": _v_mfma}
