"""One trial, inside the measuring worker: a config is checked, then timed."""

import math
import pickle
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from autotune.check.closeness import excess
from autotune.check.expected import WrongResult, copied
from autotune.check.memory import GuardedAllocations
from autotune.check.problems import Problem, Problems
from autotune.core.devices import Device, resolve_device
from autotune.errors import Cause, cause_of
from autotune.launches.compile_cache import seconds_compiling, start_driver
from autotune.launches.compiling import explain, is_compile_error
from autotune.launches.layouts import without_values
from autotune.measure.timer import CpuTimer, GpuTimer, Pace, make_timer
from autotune.records import BASELINE, RACE_SAMPLES, Candidate, Shape, Status, Trial
from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library
from autotune.tasks.task import Task, Variant
from autotune.workers.transport import Environment, Loaded, Workload, unpack

_FIRST_SAMPLES = 3
_SAMPLES = 11
_SAMPLING_BUDGET_S = 0.05
_WARM_UP_CALLS = 8
_WARM_UP_BUDGET_S = 0.25
_SLOW_CALL_S = 0.04  # such calls are too dear to spend untimed
_HOPELESS, _SURELY_HOPELESS = 1.6, 3  # times what is already too slow to win
_DEAR_CALL_US = 1000
_KEPT_ENTRANTS = 16
_CHANGED_INPUTS = "it changed inputs that the task does not list in `mutates` or `scratch`"

Sample = Callable[[int], list[float]]
_CONTEXT_BYTES = 3 << 30  # more than this process holds outside torch's allocator


@dataclass
class _Entrant:
    """A config that is ready to be called, kept from one round of a race to the next."""

    variant: Variant
    call: Callable[..., Any]
    workspaces: GuardedAllocations
    pace: Pace
    time_us: float | None = None  # once it has passed
    has_raced: bool = False

    @property
    def is_slow(self) -> bool:
        return (self.time_us or 0) >= _SLOW_CALL_S * 1e6


def _require_within(guards: GuardedAllocations) -> None:
    if trespass := guards.trespass():
        raise WrongResult(trespass)


class TrialRunner:
    """The trials of one task at one shape."""

    def __init__(self, task: Task, shape: Shape, device: torch.device, timer: CpuTimer | GpuTimer) -> None:
        self._task, self._device, self._timer = task, device, timer
        self._problems = Problems(task, shape, device)
        self._entrants: dict[Candidate, _Entrant] = {}

    def layouts(self) -> bytes:
        """Of the inputs, for the compile workers."""
        return pickle.dumps(without_values(self._problems.next().inputs))

    def set_problem(self, variant_name: str, race_round: int | None) -> None:
        """Make inputs and answers now: they are the task's cost and the task's faults, not a config's."""
        self._problem = self._problems.next(race_round)
        if variant_name != BASELINE.variant:
            for problem in [self._problem, *self._problems.check_only()]:
                problem.expected(self._task.variant(variant_name))

    def _pace(self) -> Pace:
        return Pace(mutates=bool(self._task.mutates or self._task.scratch))

    def prepare(self, candidate: Candidate) -> None:
        if candidate not in self._entrants and candidate != BASELINE:
            variant = self._task.variant(candidate.variant)
            for name in variant.all_libraries:
                find_library(name).preload()
            with GuardedAllocations() as workspaces:
                call = variant.bind(self._problems.shape, self._device, candidate.config)
            self._entrants[candidate] = _Entrant(variant, call, workspaces, self._pace())

    def measure(self, candidate: Candidate, racing: bool, slow_us: float) -> Trial:
        """Errors other than a wrong result or a failed compile are raised, and so is any in preparing it."""
        self.prepare(candidate)
        started, compiled_s = time.monotonic(), seconds_compiling()
        try:
            trial = self._time_baseline() if candidate == BASELINE else self.check_and_time(candidate, racing, slow_us)
            return replace(trial, compile_s=seconds_compiling() - compiled_s)
        except WrongResult as wrong:
            return Trial(candidate.variant, candidate.config, Status.WRONG_RESULT, error=str(wrong))
        except Exception as error:
            if not is_compile_error(error) and cause_of(error) != Cause.REFUSED:
                raise
            traceback.print_exc()
            return Trial(
                candidate.variant, candidate.config, Status.COMPILE_FAILED, error=explain(error), cause=cause_of(error)
            )
        finally:
            self._problems.used_s += time.monotonic() - started

    def check_and_time(self, candidate: Candidate, racing: bool, slow_us: float) -> Trial:
        """One that is slower than `slow_us` gets few samples, and is not kept for the race; with 0, it is kept."""
        entrant, problem = self._entrants.pop(candidate), self._problem
        is_new, is_first_round = entrant.time_us is None, racing and not entrant.has_raced
        others = self._problems.check_only() if is_new or (is_first_round and not entrant.is_slow) else []
        is_thorough = is_first_round or (is_new and problem.is_small)
        with self._guarding([*others, problem]):
            for other in others:
                self._check(entrant, other)
            call_s = _SLOW_CALL_S if entrant.is_slow else self._check(entrant, problem)
            if is_thorough and not problem.arguments.intact():  # a second call may undo what the first did
                raise WrongResult(_CHANGED_INPUTS)
            with problem.expected(entrant.variant).repeating(is_new and bool(self._task.repeatable)):
                samples = self._time(entrant, call_s, racing, slow_us)
            entrant.time_us, entrant.has_raced = statistics.median(samples), entrant.has_raced or racing
            is_contender = racing or slow_us == 0 or min(samples) <= slow_us
            if is_thorough and is_contender and (racing or not entrant.is_slow):
                self._check_refilled(entrant)
            _require_within(entrant.workspaces)
        if is_contender:
            self._entrants[candidate] = entrant
            if len(self._entrants) > _KEPT_ENTRANTS:
                del self._entrants[next(iter(self._entrants))]
        ran = entrant.call.what_ran() if hasattr(entrant.call, "what_ran") else None
        times = entrant.time_us, tuple(samples), entrant.pace.synchronises
        return Trial(candidate.variant, candidate.config, Status.OK, *times, ran=ran)

    @contextmanager
    def _guarding(self, used: Sequence[Problem]) -> Iterator[None]:
        """Inputs that a config has damaged are made anew, whatever else became of it."""
        try:
            yield
        finally:
            for problem in used:
                problem.arguments.restore()
                damage = problem.guards.trespass()
                if damage or not problem.arguments.intact():
                    self._problems.discard()
                    raise WrongResult(damage or _CHANGED_INPUTS)

    def _check(self, entrant: _Entrant, problem: Problem) -> float:
        """One call, under every guard. Returns its seconds."""
        task, started = self._task, time.monotonic()
        with GuardedAllocations() as guards:
            output = entrant.call(*problem.inputs)
        _require_within(guards)
        seconds = time.monotonic() - started
        accept = task.accept if problem is self._problem else None
        shown = accept and copied(problem.answer(task.reference).shown(output, problem.arguments))
        problem.expected(entrant.variant).require(output)
        if accept and not accept(shown, problem.answer(task.reference).right):
            raise WrongResult("the output is outside the task's own acceptance rule")
        return seconds

    def _check_refilled(self, entrant: _Entrant) -> None:
        """Other values at the same addresses, which an answer remembered by address does not follow."""
        ours, other = self._problem.arguments, self._problems.previous()
        if other is None or not ours.can_hold(other.arguments):
            return
        expected = other.expected(entrant.variant)
        try:
            with ours.holding(other.arguments) as inputs:
                expected.require(entrant.call(*inputs), ours)
        except WrongResult as wrong:
            if other.arguments.intact():
                raise WrongResult(f"with new values in the same input tensors, {wrong}") from wrong
            self._problems.discard()  # the inputs hold pointers to each other, so they can't be moved

    def _time(self, entrant: _Entrant, call_s: float, racing: bool, slow_us: float) -> list[float]:
        expected, call = self._problem.expected(entrant.variant), partial(entrant.call, *self._problem.inputs)
        sample = partial(self._timer.sample_us, call, expected.watch, pace=entrant.pace)
        try:
            if entrant.time_us is None:
                samples = self._if_hopeless(sample, entrant.pace, slow_us)
                samples = samples or self._warm_up(lambda: expected.watch(call()), sample, call_s)
            else:
                samples = sample(1) if entrant.is_slow else []
            samples = samples or _take_samples(sample, RACE_SAMPLES if racing else _SAMPLES, slow_us, racing)
            expected.judge()
        finally:
            expected.forget()
        return [round(value, 3) for value in samples]

    def _if_hopeless(self, sample: Sample, pace: Pace, slow_us: float) -> list[float]:
        """A GPU's own clock needs no warm-up to show that a config is far behind. Such calls are the dearest."""
        if isinstance(self._timer, CpuTimer) or not 0 < slow_us < math.inf:
            return []
        samples = sample(1)
        if _HOPELESS * slow_us < samples[0] < max(_DEAR_CALL_US, _SURELY_HOPELESS * slow_us):
            samples += sample(_FIRST_SAMPLES - 1)
        return samples if min(samples) > _HOPELESS * slow_us and not pace.synchronises else []

    def _warm_up(self, call: Callable[[], None], sample: Sample, call_s: float) -> list[float]:
        """Slow first calls must not make a clear loser of the best config, which would depend on when it is tried.

        Calls that stay slow use up the budget. They are timed, and the last few are returned as the samples.
        """
        samples: list[float] = []
        ends_at = time.monotonic() + _WARM_UP_BUDGET_S
        for _ in range(_WARM_UP_CALLS):
            started = time.monotonic()
            if call_s >= _SLOW_CALL_S:
                samples += sample(1)
                call_s = samples[-1] / 1e6
            else:
                call()
                self._timer.wait()
                call_s = time.monotonic() - started
            if call_s < _SLOW_CALL_S:
                samples = []
            if time.monotonic() > ends_at and len(samples) != 1:  # a second call may compile again
                return [each for each in samples[-_FIRST_SAMPLES:] if each < 2 * samples[-1]]
        return []

    def _time_baseline(self) -> Trial:
        assert self._task.baseline
        call, arguments = partial(self._task.baseline, *self._problem.inputs), self._problem.arguments
        sample = partial(self._timer.sample_us, call, lambda output: arguments.restore(), pace=self._pace())
        with self._guarding([self._problem]):
            call()
            arguments.restore()
            samples = _take_samples(sample, 2 * _SAMPLES, float("inf"))
        return Trial(BASELINE.variant, {}, Status.OK, statistics.median(samples), tuple(samples))


def _take_samples(sample: Sample, count: int, slow_us: float, racing: bool = False) -> list[float]:
    started = time.monotonic()
    samples = sample(_FIRST_SAMPLES)
    if time.monotonic() - started < _SAMPLING_BUDGET_S * (2 if racing else 1) and min(samples) <= slow_us:
        samples += sample(count - _FIRST_SAMPLES)
    return samples


class Measurer:
    """Holds the inputs of several workloads at once, each under the number that the coordinator gave it."""

    def __init__(self, device_name: str | None, timing: str) -> None:
        self._device_name, self._timing = device_name, timing
        self._tasks: dict[bytes, Task] = {}
        self._runners: dict[int, TrialRunner] = {}
        self._starting = threading.Thread(target=self._start_up)  # beside the first inputs and compiles

    def open(self) -> Device:
        self._described = resolve_device(self._device_name)
        self._device = torch.device(self._described.torch_name)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu:
            torch.cuda.set_device(self._device)
            self._starting.start()
        for name in BUILT_IN_LIBRARIES:
            find_library(name).locate()
        self._timer = make_timer(self._timing, self._device)
        return self._described

    def _start_up(self) -> None:
        """Torch loads a kernel at its first use, and the check uses dozens."""
        start_driver()
        with suppress(RuntimeError):  # the first trial meets the same error, and reports it
            for dtype in (torch.bfloat16, torch.float32):
                values = torch.ones(32, 256, dtype=dtype, device=self._device)
                excess(values, values, before=values)

    def _task(self, payload: bytes) -> Task:
        if payload not in self._tasks:
            self._tasks[payload] = unpack(payload, self._device)
        return self._tasks[payload]

    def survey(self, payload: bytes, libraries: Sequence[str]) -> Environment:
        gpus = torch.cuda.device_count() if self._on_gpu else 0
        return Environment.here(self._task(payload), self._described, libraries, gpus)

    def answer(self, question: Callable[[], Any]) -> Any:
        return question()

    def is_crowded(self) -> bool:
        if not self._on_gpu:
            return False
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved() > _CONTEXT_BYTES

    def load(self, number: int, workload: Workload) -> Loaded:
        task, before = self._task(workload.task.payload), 0
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        runner = self._runners[number] = TrialRunner(task, workload.shape, self._device, self._timer)
        return Loaded(runner.layouts(), torch.cuda.max_memory_allocated() - before if self._on_gpu else 0)

    def release(self, number: int) -> None:
        self._runners.pop(number, None)

    def step(self, number: int, method: str, *args: Any) -> Any:
        """Call a method of a workload's TrialRunner."""
        if self._starting.is_alive():
            self._starting.join()
        return getattr(self._runners[number], method)(*args)
