"""One config of a built-in variant on the emulator, judged as a trial is. Nothing is timed, and no store is opened."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode

from autotune.check.closeness import excess
from autotune.check.expected import Expected, WrongResult
from autotune.check.memory import GuardedAllocations
from autotune.core.devices import MI355X
from autotune.emulator.driver import emulating
from autotune.emulator.errors import Fault
from autotune.emulator.machine import Machine
from autotune.records import Config, Shape
from autotune.tasks.load import load_task
from autotune.tasks.task import Variant
from gfx950.cpp_decode import decode_cpp

_HOST = torch.device("cpu")
_PERSISTENT_CUS = 2  # few, so that on a small shape each program still loops over several tiles


@dataclass(frozen=True)
class Outcome:
    failure: str  # empty if the output is right
    excess: float  # the error as a multiple of the tolerance
    kernels: list[str]
    instructions: set[str]


@dataclass(frozen=True)
class Case:
    """changes: to the variant's default config. It is run as it is, legal or not.

    inputs: which of the task's makers of inputs; the last is the hardest.
    large_tensors: compile as for tensors over 2 GiB, which Triton can't reach with buffer instructions.
    """

    task: str
    variant: str
    size: tuple[int, ...]
    changes: Config = field(default_factory=dict)
    inputs: int = -1
    seed: int = 0
    reverse_waves: bool = False
    large_tensors: bool = False

    def run(self) -> Outcome:
        """For a variant of aiter's, `aiter_ops.mount` must have been called in this process."""
        task = load_task(self.task)
        variant, shape = task.variant(self.variant), task.shape(self.size)
        config = {**(variant.space_for(MI355X).default_config(shape) or {}), **self.changes}
        inputs = [task.make_inputs, *task.check_inputs][self.inputs](shape, _HOST, self.seed)
        answer = (variant.reference or task.reference)(*inputs)
        tolerance: Any = variant.tolerance or task.tolerance
        machine, failure, error = self._machine(variant), "", math.inf
        try:
            with emulating(machine), triton.knobs.amd.scope(), _few_cus(), _CudaIsHost(), GuardedAllocations():
                triton.knobs.amd.use_buffer_ops = not self.large_tensors
                output = _bind(variant, shape, config)(*inputs)
            error = excess(output, answer, tolerance)
            Expected(answer, tolerance).require(output)
        except (Fault, WrongResult) as found:
            failure = str(found)
        return Outcome(failure, error, machine.kernels, machine.executed)

    def _machine(self, variant: Variant) -> Machine:
        machine = Machine(self.reverse_waves)
        if "aiter" in variant.libraries:
            machine.stray_reads = True  # its kernels read past their tensors, and drop what they read there
            if self.task == "mla":
                machine.turn = 1  # its decode reuses LDS with no barrier, and counts on the waves keeping pace
        return machine


def _bind(variant: Variant, shape: Shape, config: Config) -> Callable[..., Any]:
    return partial(decode_cpp, config=config) if variant.name == "cpp" else variant.bind(shape, _HOST, config)


def _few_cus() -> Any:
    return mock.patch("autotune.kernels.mxfp4_triton.compute_units", lambda device: _PERSISTENT_CUS)


class _CudaIsHost(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **kwargs | {"device": _HOST} if kwargs.get("device") == "cuda" else kwargs)
