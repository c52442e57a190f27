"""From a line of the disassembly to a function that executes it."""

import re
from functools import cache, lru_cache

from autotune.emulator import (
    control,
    conversions,
    cross_lane,
    device_memory,
    lds,
    matrix,
    packed,
    scalar_alu,
    vector_alu,
)
from autotune.emulator.errors import Unsupported
from autotune.emulator.instruction import Function, Instruction, Line
from autotune.emulator.wave import GprIndex, Step

# Each has INSTRUCTIONS: patterns of names, each with a function of the instruction and the pattern's groups.
_MODULES = (control, scalar_alu, vector_alu, packed, conversions, cross_lane, matrix, lds, device_memory)


@cache
def _implementation(name: str) -> tuple[Function, tuple[str | None, ...]]:
    for module in _MODULES:
        for pattern, build in module.INSTRUCTIONS.items():
            if match := re.fullmatch(pattern, name):
                return build, match.groups()
    raise Unsupported("that instruction")


@lru_cache(maxsize=8192)  # a kernel may be launched for each window of a sample
def decode(line: Line) -> Step:
    op = Instruction(line)
    build, groups = _implementation(op.name)
    step = build(op, *groups)
    if op.modifiers:
        raise Unsupported(f"the modifier {', '.join(op.modifiers)}")
    return step


@lru_cache(maxsize=4096)
def decode_indexed(line: Line, index: GprIndex) -> Step:
    """While an index is on, it is added to the numbers of some of a vector instruction's VGPRs."""
    name, _, rest = line.text.partition(" ")
    operands = rest.split(", ")
    for position, bit in zip(range(len(operands)), (3, 0, 1, 2), strict=False):
        if index.operands >> bit & 1 and operands[position].startswith("v"):
            operands[position] = f"v{int(operands[position][1:]) + index.offset}"
    return decode(line._replace(text=f"{name} {', '.join(operands)}"))
