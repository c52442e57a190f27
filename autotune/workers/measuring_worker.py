"""The coordinator's side of the measuring worker: starting it, limiting its time, and replacing it."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from autotune.errors import Cause, InputError
from autotune.records import Candidate, Shape, Status, Trial
from autotune.workers.device_lock import lock_path, turn
from autotune.workers.process import BUILD_SECONDS, DEFAULT_TIMEOUT_S, Crew, Worker, WorkerError, WorkerTimeout
from autotune.workers.transport import Environment, Loaded, PackedTask, RunSpec, Workload

# Kernels keep memory for each config, and only a new process gives it back.
_MOST_CONFIGS = 1500
_MOST_GROWTH_BYTES = 512 << 20
_SETTLED_AFTER = 10  # attempts, which load libraries
_FIRST_BUILD = 30  # times the timeout


class Abandoned(Exception):
    """The result is no longer wanted."""


class NoMemory(InputError):
    """The task's own inputs did not fit."""


class Assignment(NamedTuple):
    """A config, with what it is to be run on."""

    workload: Workload
    candidate: Candidate

    @property
    def variant(self) -> tuple[PackedTask, str]:
        """Its configs share imports and builds, at any shape."""
        return self.workload.task, self.candidate.variant


class MeasuringWorker:
    """One device's worker. A call that finds its process gone starts a new one, and makes the inputs again."""

    def __init__(self, crew: Crew, spec: RunSpec, device: str | None) -> None:
        self._crew, self._timeout_s = crew, spec.timeout_s or DEFAULT_TIMEOUT_S
        self._arguments = (device, spec.timing)
        self._numbers = itertools.count()
        self._first_call_s: dict[object, float] = {}  # by variant: what a new process spends on imports and builds
        self._waited_for: set[object] = set()
        self.is_wanted: Callable[[], bool] = lambda: True  # asked while a call runs, which is given up if not
        self._start()
        self.environment: Environment = self._task_call(
            "survey", spec.task.payload, spec.libraries, what="the task can't be loaded"
        )
        self._lock_path = lock_path(self.environment.device)

    def _start(self) -> None:
        self._history: list[Assignment] = []
        self._configs_run: set[tuple[PackedTask, Candidate]] = set()
        self._first_attempt_at = self.age_s = 0.0  # from this process's first attempt to the start of its latest
        self._loaded: dict[Workload, tuple[int, Loaded]] = {}
        self._settled_bytes = math.inf
        try:
            self._worker = Worker(self._crew, "autotune.measure.trial:Measurer", *self._arguments)
        except WorkerError as error:
            raise (NoMemory if error.cause == Cause.NO_MEMORY else InputError)(str(error)) from error
        self._task_call("open")

    def _task_call(self, method: str, *args: object, what: str = "", shape: Shape | None = None) -> Any:
        """A call that runs no config, so that a failure is the task's. With `shape`, it makes that shape's inputs."""
        try:
            return self._worker.call(method, *args)
        except WorkerError as error:
            self._worker.close()
            reason, no_memory = str(error), error.cause == Cause.NO_MEMORY
            if shape is not None:
                too_large = f"does not fit {self.environment.device}"
                how = too_large if no_memory else "failed in the task's make_inputs or reference"
                what, reason = f"shape {shape} {how}", reason.splitlines()[0]
            raise (NoMemory if no_memory else InputError)(f"{what}: {reason}" if what else reason) from error

    def require_wanted(self) -> None:
        if not self.is_wanted():
            raise Abandoned

    def _turn(self) -> AbstractContextManager[None]:
        """All work on the device is done in turns, since even making inputs disturbs another tuner."""
        self.require_wanted()
        return turn(self._lock_path, self.require_wanted)

    @property
    def last(self) -> Assignment | None:
        """What this process ran last."""
        return self._history[-1] if self._worker.alive and self._history else None

    def close(self) -> None:
        """The next call starts a new process."""
        self._worker.close()

    def close_if_bloated(self) -> None:
        if len(self._history) >= _SETTLED_AFTER and self._worker.alive:
            now = self._worker.resident_bytes()
            self._settled_bytes = min(self._settled_bytes, now)
            if len(self._configs_run) >= _MOST_CONFIGS or now > self._settled_bytes + _MOST_GROWTH_BYTES:
                self.close()

    def is_crowded(self) -> bool:
        """Whether other programs hold a real share of the device's memory."""
        try:
            return self._worker.alive and self._worker.call("is_crowded")
        except WorkerError:
            return False

    def ask(self, question: Callable[[], Any], failure: str) -> Any:
        if not self._worker.alive:
            self._start()
        return self._task_call("answer", question, what=failure)

    def load(self, workload: Workload) -> Loaded:
        """Make a workload's inputs, which stay until it is released."""
        if workload not in self._loaded or not self._worker.alive:
            with self._turn():
                self._load(workload)
        return self._loaded[workload][1]

    def _load(self, workload: Workload) -> None:
        if not self._worker.alive:
            self._start()
        if workload not in self._loaded:
            number = next(self._numbers)
            self._loaded[workload] = number, self._task_call("load", number, workload, shape=workload.shape)
            self._settled_bytes = math.inf

    def release(self, workload: Workload) -> None:
        if (loaded := self._loaded.pop(workload, None)) and self._worker.alive:
            with suppress(WorkerError):
                self._worker.call("release", loaded[0])

    def _set_problem(self, assignment: Assignment, race_round: int | None) -> None:
        workload, candidate = assignment

        def set_problem() -> None:
            self._load(workload)
            number = self._loaded[workload][0]
            self._task_call("step", number, "set_problem", candidate.variant, race_round, shape=workload.shape)

        if self._worker.alive:
            with suppress(InputError):  # an earlier config may have broken the process, which is now closed
                return set_problem()
        set_problem()

    def _is_first(self, variant: object) -> bool:
        return not self._worker.alive or all(other.variant != variant for other in self._history)

    def may_build(self, assignment: Assignment) -> bool:
        """Whether its variant's next call could take long without being at fault."""
        variant = assignment.variant
        return self._is_first(variant) and self._first_call_s.get(variant, math.inf) > self._timeout_s / 2

    def _limits_s(self, variant: object) -> tuple[float, float]:
        """For `prepare` and for the calls. A build looks like a hang, so one of unknown length is waited for once."""
        if not self._is_first(variant):
            return self._timeout_s, self._timeout_s
        if variant in self._first_call_s or variant in self._waited_for:
            return (self._timeout_s + 2 * self._first_call_s.get(variant, 0),) * 2
        return BUILD_SECONDS, self._timeout_s * _FIRST_BUILD

    def attempt(self, assignment: Assignment, race_round: int | None = None, slow_us: float = math.inf) -> Trial:
        """Check and time a config. Whether a failure is its own is for the caller to find out."""
        (workload, candidate), variant = assignment, assignment.variant
        failed = partial(Trial, candidate.variant, candidate.config)
        with self._turn():
            try:
                self._set_problem(assignment, race_round)
            except NoMemory as error:
                return failed(Status.RUN_FAILED, error=f"out of memory: {error}", cause=Cause.NO_MEMORY)
            is_first, (prepare_s, measure_s) = self._is_first(variant), self._limits_s(variant)
            started = time.monotonic()
            self._first_attempt_at = self._first_attempt_at or started
            self.age_s = started - self._first_attempt_at
            self._history.append(assignment)
            self._configs_run.add((workload.task, candidate))
            try:
                if is_first:  # it may import and build, and so has a limit of its own
                    self._step(workload, prepare_s, "prepare", candidate)
                trial: Trial = self._step(workload, measure_s, "measure", candidate, race_round is not None, slow_us)
            except WorkerTimeout as error:
                self.require_wanted()
                self._waited_for.add(variant)
                return failed(Status.TIMEOUT, error=error.report)
            except WorkerError as error:
                return failed(Status.RUN_FAILED, error=error.report, cause=error.cause)
        if is_first and trial.status != Status.COMPILE_FAILED:
            self._first_call_s[variant] = time.monotonic() - started
        return trial if trial.status == Status.OK else replace(trial, error=self._worker.with_log(trial.error))

    def _step(self, workload: Workload, limit_s: float, method: str, *args: object) -> Any:
        def limit() -> float:
            return limit_s if self.is_wanted() else 0

        return self._worker.call("step", self._loaded[workload][0], method, *args, timeout=limit, pause_for_builds=True)
