"""A worker that runs a config with no GPU, in Triton's interpreter or in the emulator, and checks its answer."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from autotune.check.expected import WrongResult
from autotune.check.problems import Problem
from autotune.check.tensors import as_bits, tensors_in
from autotune.core.devices import MI355X, Device
from autotune.emulator.driver import emulating
from autotune.emulator.errors import Fault, Unsupported
from autotune.emulator.machine import Machine
from autotune.launches.compiling import explain
from autotune.launches.launch import Launch
from autotune.launches.standin.interpreter import Accesses, interpret
from autotune.launches.standin.machine import StandInGpu
from autotune.launches.standin.sample import Sample
from autotune.launches.standin.trace import TRACE
from autotune.records import Candidate, CpuVerdict, Shape, Status
from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library
from autotune.workers.transport import unpack

CPU = torch.device("cpu")
WHOLE_S = 3.0  # if all of the output can be had in this time, no sample is taken
_MOST_BYTES = 1 << 30
_LARGE_BYTES = 1 << 16


class Ran(NamedTuple):
    """One call. launches: as the stand-in records them. is_emulated: some of them ran in the emulator."""

    output: Any
    accesses: Accesses
    launches: Sequence[Launch]
    is_emulated: bool


def sample_for(output: torch.Tensor, inputs: Any) -> Sample:
    """Along the axis that the rows of the largest input follow, if their counts suggest that they follow one."""
    large = [each for each in tensors_in(inputs) if each.nbytes >= _LARGE_BYTES and each.is_contiguous()]
    for tensor in sorted(large, key=lambda each: -each.nbytes):
        axes = [axis for axis, size in enumerate(output.shape) if size > 2 and len(tensor) % size == 0]
        if axes:
            size = output.shape[axis := max(axes, key=lambda each: (output.shape[each] == len(tensor), -each))]
            return Sample.along(axis, size, (each for each in large if len(each) == len(tensor)))
    return Sample()


def rightly(ran: Ran, what: str) -> CpuVerdict:
    where = "in the gfx950 emulator" if ran.is_emulated else "in Triton's interpreter"
    return CpuVerdict(Status.OK, f"{what} {where}" + ", on a sample with its edges" * bool(ran.accesses.sample.windows))


class CpuRunner:
    """For any task. Its reference gives the right answer."""

    def __init__(self, payload: bytes, device: Device) -> None:
        self.gpu = StandInGpu(device)
        self.prepare_libraries(device)
        self.task = unpack(payload)
        self._problem = lru_cache(maxsize=1)(self._new_problem)
        self._is_sampled_well: dict[tuple[Shape, str], bool] = {}

    def prepare_libraries(self, device: Device) -> None:
        for name in BUILT_IN_LIBRARIES:
            find_library(name).stand_in(device)

    def check(self, shape: Shape, candidate: Candidate, seconds: float) -> CpuVerdict:
        try:
            return self.verdict(shape, candidate, time.monotonic() + seconds)
        except (WrongResult, Fault) as error:
            return CpuVerdict(Status.WRONG_RESULT, f"on the CPU, {error}")
        except TimeoutError:
            return CpuVerdict(None, "it takes too long on the CPU")
        except Unsupported as error:
            return CpuVerdict(None, str(error))
        except (Exception, SystemExit) as error:
            return CpuVerdict(None, f"on the CPU it raises {explain(error).splitlines()[0]}")

    def _new_problem(self, shape: Shape) -> Problem:
        if self.task.footprint and self.task.footprint(shape) > _MOST_BYTES:
            raise Unsupported("its inputs are too large for the CPU")
        return Problem(self.task, self.make_inputs, shape, CPU, 0)

    def make_inputs(self, shape: Shape, device: torch.device, seed: int) -> Any:
        with self.gpu.running():
            return self.task.make_inputs(shape, device, seed)

    def verdict(self, shape: Shape, candidate: Candidate, deadline: float) -> CpuVerdict:
        problem, variant = self._problem(shape), self.task.variant(candidate.variant)
        expected, answer = problem.expected(variant), problem.answer(variant.reference or self.task.reference)

        def judged(sample: Sample, until: float) -> CpuVerdict:
            try:
                ran = self.call(self.bound(shape, candidate), problem.inputs, sample, until)
                if ran.accesses.stray_writes:
                    raise WrongResult(f"{min(ran.accesses.stray_writes)} writes outside its tensors")
                if sample.windows:  # the rest is taken from the right answer, so that the task's own check can be used
                    pairs = zip(tensors_in(answer.shown(ran.output, problem.arguments)), tensors_in(answer.right))  # noqa: B905
                    for ours, right in pairs:
                        _fill_around(ours, right, sample)
                expected.require(ran.output, problem.arguments)
                return rightly(ran, "right")
            finally:
                problem.arguments.restore()

        outputs = list(tensors_in(answer.right))
        sample = sample_for(outputs[0], problem.inputs) if len(outputs) == 1 else Sample()
        if sample.windows and self._is_sampled_well.get((shape, variant.name), True):
            with suppress(TimeoutError):
                return judged(Sample(), min(deadline, time.monotonic() + WHOLE_S))
            with suppress(WrongResult):  # it may be the guess at the sample that is wrong
                return judged(sample, deadline)
            self._is_sampled_well[shape, variant.name] = False
            try:
                return judged(Sample(), deadline)
            except WrongResult:
                self._is_sampled_well[shape, variant.name] = True
                raise
        return judged(Sample(), deadline)

    def bound(self, shape: Shape, candidate: Candidate) -> Callable[..., Any]:
        TRACE.forget()
        with self.gpu.running():  # a file may warm all its shapes up as it is loaded
            return self.task.variant(candidate.variant).bind(shape, CPU, candidate.config)

    def call(
        self, function: Callable[..., Any], inputs: Sequence[Any], sample: Sample, deadline: float,
        watched: Sequence[torch.Tensor] = (),
    ) -> Ran:  # fmt: skip
        accesses, machine = Accesses(sample, deadline, watched), Machine(stray_reads=True, deadline=deadline)
        machine.sample, failures = sample, list[Exception]()

        def perform(launch: Launch, grid: Sequence[int], compile_and_run: Callable[[], Any]) -> None:
            with _noting(failures):
                try:
                    interpret(launch, grid, accesses)
                except TimeoutError:
                    raise
                except Exception as error:  # such as for inline assembly
                    if self.gpu.device.arch != MI355X.arch:
                        raise Unsupported(f"Triton's interpreter can't run {launch.kernel}: {error}") from error
                    with emulating(machine):
                        compile_and_run()

        try:
            with self.gpu.running(perform):
                output = function(*inputs)
        finally:  # a file may catch what stopped a launch, and fall back on other code
            failures += self.failures_elsewhere()
            if opaque := next((each.kernel for each in TRACE.launches if each.loops_by is None), None):
                failures.insert(0, Unsupported(f"it calls {opaque}, which can't be run here"))
            if failures:
                raise failures[0]
        return Ran(output, accesses, TRACE.launches, bool(machine.kernels))

    def failures_elsewhere(self) -> list[Exception]:
        return []


@contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)
        raise


def _fill_around(ours: torch.Tensor, right: torch.Tensor, sample: Sample) -> None:
    if ours.shape == right.shape and ours.dtype == right.dtype:
        kept = [at for window in sample.windows for at in window]
        others = torch.ones(sample.size, dtype=torch.bool).index_fill_(0, torch.tensor(kept), False).nonzero()[:, 0]
        as_bits(ours).index_copy_(sample.axis, others, as_bits(right).index_select(sample.axis, others))
