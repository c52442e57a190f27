"""Running configs on the CPU, for a GPU that is not here. It shows whether they are right, and never how fast."""

import time
from collections import defaultdict
from typing import Any

from autotune.core.devices import Device
from autotune.db.store import Store
from autotune.records import Candidate, CpuVerdict, Shape, Status, Trial
from autotune.tasks.task import Task
from autotune.tuning.jobs import Job
from autotune.workers.process import Crew, Worker, WorkerError, WorkerTimeout
from autotune.workers.transport import pack

SHAPE_S = 55.0  # for all the configs of one shape
_LEAST_S = 2.0
_GRACE_S = 4.0  # for code that never looks at the clock
FOR_TASKS = ("autotune.workers.cpu_runner:CpuRunner",)


class CpuCheck:
    """runner: the worker's class, which gets the packed task, the device, and then `more`."""

    def __init__(self, crew: Crew, task: Task, device: Device, store: Store, runner: str, *more: Any) -> None:
        self._store, self._crew = store, crew
        self._runner, self._arguments = runner, (pack(task), device, *more)
        self._worker: Worker | None = None
        self._spent_s: dict[Shape, float] = defaultdict(float)
        self._verdicts: dict[tuple[Shape, Candidate], CpuVerdict] = {}

    @property
    def wrong(self) -> list[tuple[Shape, Candidate, CpuVerdict]]:
        return [(*place, found) for place, found in self._verdicts.items() if found.status == Status.WRONG_RESULT]

    def has_time_for(self, shape: Shape) -> bool:
        return self._spent_s[shape] <= SHAPE_S - _LEAST_S

    def verdict(self, job: Job, candidate: Candidate) -> CpuVerdict:
        """A wrong config is stored as such, and so is never tried, served or exported for that GPU."""
        if (place := (job.shape, candidate)) not in self._verdicts:
            found = self._verdicts[place] = self._run(job.shape, candidate)
            if found.status == Status.WRONG_RESULT:
                trial = Trial(candidate.variant, candidate.config, found.status, error=found.remark)
                with self._store.writing() as writer:
                    writer.put_trial(job.screen_series(candidate.variant), trial)
        return self._verdicts[place]

    def _run(self, shape: Shape, candidate: Candidate) -> CpuVerdict:
        if not self.has_time_for(shape):
            return CpuVerdict(None, "this shape's minute on the CPU is spent")
        started, left_s = time.monotonic(), SHAPE_S - self._spent_s[shape]
        try:
            if not (self._worker and self._worker.alive):
                self._worker = Worker(self._crew, self._runner, *self._arguments)
                started = time.monotonic()
            return self._worker.call("check", shape, candidate, left_s, timeout=left_s + _GRACE_S)
        except WorkerTimeout:
            return CpuVerdict(None, "it takes too long on the CPU")
        except WorkerError as error:
            return CpuVerdict(None, f"on the CPU, {str(error).splitlines()[0]}")
        finally:
            self._spent_s[shape] += time.monotonic() - started

    def close(self) -> None:
        if self._worker:
            self._worker.close()
