"""Runs a launch: its workgroups one after another, and the waves of each in turns."""

import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from autotune.emulator.code_object import CodeObject
from autotune.emulator.decode import decode, decode_indexed
from autotune.emulator.errors import Fault, Unsupported
from autotune.emulator.memory import Memory
from autotune.emulator.wave import LANE, LANES, State, Step, Wave
from autotune.launches.standin.sample import OutOfSample, Sample

_KERNARG_SLACK = 256  # a scalar load may be wider than the last argument
_LEAST_STEPS = 32  # of each wave, between two looks at the clock and the barrier


@dataclass
class Machine:
    """A right kernel gives the same answer in any order of its waves.

    reverse_waves: the last wave of a workgroup goes first.
    turn: the instructions that a wave runs before the next has a turn, unless it meets a barrier.
    stray_reads: a read outside the launch's tensors or LDS gives NaN bytes rather than a fault.
    most_steps: a workgroup that runs more instructions than this is taken to hang.
    deadline: by `time.monotonic`. After it, a launch raises TimeoutError.
    sample: a workgroup that works on another part of the problem is stopped, and the next one runs.
    """

    reverse_waves: bool = False
    turn: int = 100_000
    stray_reads: bool = False
    most_steps: int = 20_000_000
    deadline: float = math.inf
    sample: Sample | None = None
    kernels: list[str] = field(default_factory=list, init=False)  # the names of those launched, in order
    executed: set[str] = field(default_factory=set, init=False)  # the names of the instructions

    def launch(
        self, code: CodeObject, grid: tuple[int, ...], threads: int, kernarg: bytes, tensors: Iterable[torch.Tensor],
        dynamic_lds_bytes: int = 0, workgroups: Iterable[tuple[int, ...]] | None = None,
    ) -> None:  # fmt: skip
        """`tensors` are all that the kernel may touch. `workgroups` are the only ones to run, whatever the sample."""
        self.kernels.append(code.name)
        segment = torch.frombuffer(bytearray(kernarg + bytes(_KERNARG_SLACK)), dtype=torch.uint8)
        memory = Memory.of_tensors([*tensors, segment], self.stray_reads)
        steps: dict[int, Step] = {}
        for workgroup in itertools.product(*map(range, grid)) if workgroups is None else workgroups:
            if self.sample and workgroups is None:
                self.sample.start_program()
                memory.on_read = self.sample.read
            lds = Memory.unset("the LDS", code.lds_bytes + dynamic_lds_bytes, self.stray_reads)
            sgprs = code.first_sgprs(kernarg, segment.data_ptr(), workgroup)
            waves = [Wave(code.entry, sgprs, memory, lds, code.scratch_bytes) for _ in range(threads // LANES)]
            for index, wave in enumerate(waves):
                wave.vgprs[0] = index * LANES + LANE
            try:
                with np.errstate(all="ignore"):
                    self._run_workgroup(code, steps, waves[::-1] if self.reverse_waves else waves)
            except OutOfSample:
                continue
            except Fault as fault:
                raise Fault(f"{fault}, in workgroup {workgroup} of {code.name}") from None
        self.executed.update(code.lines[address].text.partition(" ")[0] for address in steps)

    def _run_workgroup(self, code: CodeObject, steps: dict[int, Step], waves: list[Wave]) -> None:
        count = 0
        while waves := [wave for wave in waves if wave.state is not State.ENDED]:
            if all(wave.state is State.AT_BARRIER for wave in waves):
                for wave in waves:
                    wave.state = State.RUNNING
            count += self._run_turns(code, steps, [wave for wave in waves if wave.state is State.RUNNING])
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"the emulator ran out of time in {code.name}")
            if count > self.most_steps:
                raise Fault(f"no end after {self.most_steps} instructions")

    def _run_turns(self, code: CodeObject, steps: dict[int, Step], waves: list[Wave]) -> int:
        """Returns how many instructions ran. Each is decoded when it is first reached."""
        count, lines, running, turn = 0, code.lines, State.RUNNING, range(self.turn)
        for wave in waves * max(1, _LEAST_STEPS // self.turn):
            for _ in turn:
                if wave.state is not running:
                    break
                address, count = wave.pc, count + 1
                if (line := lines.get(address)) is None:
                    raise Fault(f"a jump to {address:#x}, where no instruction is")
                wave.pc = line.next_address
                try:
                    step = steps.get(address) or steps.setdefault(address, decode(line))
                    if wave.gpr_index and line.text.startswith("v_"):
                        step = decode_indexed(line, wave.gpr_index)
                    if not wave.skips_vector or line.text.startswith("s_"):
                        step(wave)
                except Fault as fault:
                    raise Fault(f"{fault}, by `{line.text}` at {address:#x}") from None
                except Unsupported as missing:
                    raise Unsupported(f"the emulator lacks {missing}: `{line.text}` in {code.name}") from None
        return count
