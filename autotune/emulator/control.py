"""Scalar instructions that steer a wave: branches, barriers, modes and the EXEC mask."""

from collections.abc import Callable

from autotune.emulator.errors import Unsupported
from autotune.emulator.instruction import Function, Instruction
from autotune.emulator.operands import register, scalar, signed
from autotune.emulator.scalar_alu import BITWISE
from autotune.emulator.wave import EXEC, MASK64, VCC, GprIndex, State, Step, Wave

_BRANCHES: dict[str, Callable[[Wave], bool]] = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.pair(VCC) == 0,
    "s_cbranch_vccnz": lambda wave: wave.pair(VCC) != 0,
    "s_cbranch_execz": lambda wave: wave.pair(EXEC) == 0,
    "s_cbranch_execnz": lambda wave: wave.pair(EXEC) != 0,
}
_FP16_OVFL = 1 | 23 << 6  # hwreg(HW_REG_MODE, 23, 1)


def _timing_only(op: Instruction) -> Step:
    """Here each instruction ends before the next begins, and there are no caches."""
    op.modifiers.clear()
    return lambda wave: None


def _stop(op: Instruction) -> Step:
    state = State.ENDED if op.name == "s_endpgm" else State.AT_BARRIER
    return lambda wave: setattr(wave, "state", state)


def _branch(op: Instruction) -> Step:
    is_taken, target = _BRANCHES[op.name], op.next_address + 4 * signed(op.words[0], 16)

    def step(wave: Wave) -> None:
        if is_taken(wave):
            wave.pc = target

    return step


def _s_getpc_b64(op: Instruction) -> Step:
    result = register(op.operands[0]).first
    return lambda wave: wave.set_scalar(result, op.next_address, 2)


def _s_setpc_b64(op: Instruction) -> Step:
    target = scalar(op.operands[0])
    return lambda wave: setattr(wave, "pc", target(wave))


def _saveexec(op: Instruction, operation: str) -> Step:
    saved, source, combine = register(op.operands[0]).first, scalar(op.operands[1], "b64"), BITWISE[operation]

    def step(wave: Wave) -> None:
        old = wave.pair(EXEC)
        new = combine(source(wave), old) & MASK64
        wave.set_scalar(EXEC, new, 2)
        wave.set_scalar(saved, old, 2)
        wave.scc = new != 0

    return step


def _s_setreg_imm32_b32(op: Instruction) -> Step:
    if op.words[0] & 0xFFFF != _FP16_OVFL:
        raise Unsupported("that hardware register")
    return lambda wave: setattr(wave, "saturates", bool(op.words[1] & 1))


def _s_setvskip(op: Instruction) -> Step:
    bits, which = map(scalar, op.operands)
    return lambda wave: setattr(wave, "skips_vector", bool(bits(wave) >> (which(wave) & 31) & 1))


def _s_set_gpr_idx_on(op: Instruction) -> Step:
    offset = scalar(op.operands[0])
    return lambda wave: setattr(wave, "gpr_index", GprIndex(offset(wave) & 255, op.words[0] >> 8 & 15))


def _s_set_gpr_idx_off(op: Instruction) -> Step:
    return lambda wave: setattr(wave, "gpr_index", None)


INSTRUCTIONS: dict[str, Function] = {
    "s_waitcnt|s_nop|v_nop|s_setprio|s_sleep": _timing_only,
    "s_dcache_wb|s_dcache_inv|s_icache_inv|buffer_wbl2|buffer_inv": _timing_only,
    "s_barrier|s_endpgm": _stop,
    "|".join(_BRANCHES): _branch,
    "s_getpc_b64": _s_getpc_b64,
    "s_setpc_b64": _s_setpc_b64,
    f"s_({'|'.join(BITWISE)})_saveexec_b64": _saveexec,
    "s_setreg_imm32_b32": _s_setreg_imm32_b32,
    "s_setvskip": _s_setvskip,
    "s_set_gpr_idx_on": _s_set_gpr_idx_on,
    "s_set_gpr_idx_off": _s_set_gpr_idx_off,
}
