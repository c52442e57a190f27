"""A device with its timing worker, which is replaced after a crash, a hang or a fault."""

import math
from dataclasses import replace

from autotune.devices import Device
from autotune.errors import InputError
from autotune.measure.process import BUILD_SECONDS, Template, Worker, WorkerError, WorkerTimeout
from autotune.records import Candidate, Shape, Status, Trial

_TRIALS_PER_WORKER = 400  # kernels keep memory for each config, and only a new process gives it back


class Station:
    def __init__(self, template: Template, payload: bytes, device: str | None, timing: str, timeout_s: float) -> None:
        self._template, self._timeout_s = template, timeout_s
        self._arguments = (payload, device, timing)
        self._shape: Shape | None = None
        self._layouts = b""
        self._last_good: Candidate | None = None
        self.device = self._start()

    def _start(self) -> Device:
        self._trials = 0
        self._built: set[str] = set()
        try:
            self._worker = Worker(self._template, "autotune.measure.bench:Bench", *self._arguments)
            return self._worker.call("open")
        except WorkerError as error:
            raise InputError(str(error).removeprefix("InputError: ")) from error

    def load(self, shape: Shape) -> bytes:
        """Turn to a shape, and return the layouts of its inputs."""
        if not self._worker.alive:
            self._start()
        elif shape == self._shape:
            return self._layouts
        if shape != self._shape:
            self._last_good = None
        self._shape = shape
        self._layouts = self._task_call("load", shape)
        return self._layouts

    def _task_call(self, method: str, *args: object) -> bytes:
        try:
            return self._worker.call(method, *args)
        except WorkerError as error:
            self._worker.close()
            no_memory = any(sign in str(error) for sign in ("out of memory", "allocate", "SIGKILL", "MemoryError"))
            what = f"does not fit {self.device}" if no_memory else "failed in the task's make_inputs or reference"
            raise InputError(f"shape {self._shape} {what}: {str(error).splitlines()[0]}") from error

    def measure(self, candidate: Candidate, race_round: int | None = None, slow_us: float = math.inf) -> Trial:
        """A failure is blamed on the config only if no earlier config can have caused it."""
        if self._trials >= _TRIALS_PER_WORKER and race_round is None:
            self._worker.close()
        had_company = self._worker.alive and self._trials > 0
        trial = self._attempt(candidate, race_round, slow_us)
        if had_company and self._is_suspect(trial):
            self._worker.close()
            trial = self._attempt(candidate, race_round, slow_us)
        if trial.status == Status.OK:
            self._last_good = candidate
        elif trial.status == Status.RUN_FAILED or not had_company:
            self._worker.close()
        return trial

    def _is_suspect(self, trial: Trial) -> bool:
        if trial.status != Status.WRONG_RESULT:
            return trial.status == Status.RUN_FAILED
        # A retry could pass a config that is only sometimes wrong, so the process is tested with a good one instead.
        good = self._last_good
        return good is not None and good != trial.candidate and self._attempt(good, None, 0).status != Status.OK

    def _attempt(self, candidate: Candidate, race_round: int | None, slow_us: float) -> Trial:
        assert self._shape is not None
        for last_try in (False, True):
            if not self._worker.alive:
                self.load(self._shape)
            try:
                self._task_call("set_problem", candidate.variant, race_round)
                break
            except InputError:  # an earlier config may have broken the process
                if last_try:
                    raise
        self._trials += 1
        failed = Trial(candidate.variant, candidate.config, Status.RUN_FAILED)
        first = candidate.variant not in self._built
        try:
            self._worker.call("prepare", candidate, timeout=BUILD_SECONDS if first else self._timeout_s)
            self._built.add(candidate.variant)
            arguments = (candidate, race_round is not None, slow_us)
            return self._worker.call("measure", *arguments, timeout=self._timeout_s, pause_for_builds=True)
        except WorkerError as error:
            status = Status.TIMEOUT if isinstance(error, WorkerTimeout) else Status.RUN_FAILED
            return replace(failed, status=status, error=error.report)
