"""Vector instructions on pairs of values: two dwords, or the two halves of one."""

import numpy as np

from autotune.emulator.errors import Unsupported
from autotune.emulator.floats import fma
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.operands import VectorReader, dtype_of, find_register, register, vector
from autotune.emulator.vector_functions import MIXED, UNIFORM, typed
from autotune.emulator.wave import Step, Wave


def _half(text: str, kind: str, which: int) -> VectorReader:
    if kind.endswith("16"):
        return vector(text, kind, f"WORD_{which}")
    if found := find_register(text):
        return vector(f"{'v' if found.is_vector else 's'}{found.first + which}", kind)
    return vector("0" if which else text, kind)


def _write_pair(op: Instruction, low: VectorReader, high: VectorReader) -> Step:
    result = register(op.operands[0])

    def step(wave: Wave) -> None:
        pair = np.array([low(wave), high(wave)])
        dwords = pair.view(np.uint32) if result.size == 2 else np.ascontiguousarray(pair.T).view(np.uint32).T
        wave.set_vector(slice(result.first, result.first + result.size), dwords)

    return step


def _v_pk_mov_b32(op: Instruction) -> Step:
    op.take("op_sel_hi")  # it has no effect on this one
    low, high = map(_half, op.operands[1:], ["b32"] * 2, op.take("op_sel", [0, 0]))
    return _write_pair(op, low, high)


def _pairwise(op: Instruction, stem: str, kind: str) -> Step:
    texts, name = op.operands[1:], f"v_{stem}_{kind}"
    if name not in UNIFORM and name not in MIXED:
        raise Unsupported("that instruction")
    compute, dtype = typed(name, len(texts)).compute, dtype_of(kind)

    def half(selects: list[int], negations: list[int]) -> VectorReader:
        sources = [(_half(t, kind, s), n) for t, s, n in zip(texts, selects, negations, strict=True)]
        return lambda wave: compute(*[-read(wave) if negated else read(wave) for read, negated in sources]).astype(
            dtype
        )

    zeros, ones = [0] * len(texts), [1] * len(texts)
    low = half(op.take("op_sel", zeros), op.take("neg_lo", zeros))
    return _write_pair(op, low, half(op.take("op_sel_hi", ones), op.take("neg_hi", zeros)))


def _v_fma_mix_f32(op: Instruction) -> Step:
    """op_sel_hi says which sources are f16, and op_sel which half each of those is."""
    result = register(op.operands[0]).first
    choices = zip(op.operands[1:], op.take("op_sel_hi", [0] * 3), op.take("op_sel", [0] * 3), strict=True)
    sources = [_half(text, "f16", which) if is_half else vector(text, "f32") for text, is_half, which in choices]
    return lambda wave: wave.set_vector(result, fma(*[read(wave) for read in sources]).astype("f4").view("u4"))


INSTRUCTIONS: dict[str, Function] = {
    "v_pk_mov_b32": _v_pk_mov_b32,
    r"v_pk_(\w+)_(f32|[uifb]16)": _pairwise,
    "v_fma_mix_f32": _v_fma_mix_f32,
}
