"""A run from start to end: its workers, its store, and each kind of device in turn."""

import importlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.core.devices import runnable_devices, why_gpu_is_unseen
from autotune.core.shapes import ShapeRange
from autotune.core.user_state import FactsAbout
from autotune.db.location import require_writable
from autotune.plan import Observer, RunResult, ShapeResult
from autotune.serve.memo import reload
from autotune.tasks.source import LOADABLE, defined_in
from autotune.tasks.task import Task
from autotune.tuning.jobs import Job, ReadyJob, Settings, require_room
from autotune.tuning.range_sizes import searched_shapes

if TYPE_CHECKING:
    from autotune.db.store import Store
    from autotune.tuning.history import TrialHistory
    from autotune.workers.compile_pool import CompilePool
    from autotune.workers.device_pool import DevicePool
    from autotune.workers.transport import Environment, PackedTask

# The jobs for one kind of environment, and why each of the variants that are not in them is left out.
Planner = Callable[["Environment"], tuple[Sequence[Job], Mapping[str, str]]]
_TURNS_OF_A_RANGE = 2  # of the seconds, it gets as much as this many shapes beside its searched ones


class Run:
    """The store and the devices that one command's jobs share, whatever their tasks.

    Its methods import what they need, so that `import autotune` stays light and the workers start while Optuna loads.
    """

    def __init__(self, settings: Settings, path: Path, observer: Observer) -> None:
        require_writable(path)
        reload()  # a notebook may have redefined a helper since the sources were last read
        self.settings, self.path, self.observer = settings, path, observer
        self._devices: DevicePool | None = None
        self._packed: dict[Task, PackedTask] = {}

    @property
    def devices(self) -> "DevicePool":
        assert self._devices
        return self._devices

    @cached_property
    def store(self) -> "Store":
        from autotune.db.store import Store

        return Store(self.path)

    def _pack(self, task: Task) -> "PackedTask":
        from autotune.workers.transport import PackedTask

        if task not in self._packed:
            self._packed[task] = PackedTask.of(task)
        return self._packed[task]

    def start(
        self, tasks: Sequence[Task], names: Sequence[str | None], cluster: str | None, pool: "CompilePool | None" = None
    ) -> None:
        """Start the workers, without waiting for them. Each says which variants of the first task it can run."""
        from autotune.workers.device_pool import DevicePool
        from autotune.workers.process import start_importing
        from autotune.workers.transport import RunSpec

        if not cluster:
            start_importing(names)
        libraries = {name for task in tasks for variant in task.variants for name in variant.all_libraries}
        spec = RunSpec(self._pack(tasks[0]), self.settings.timing, self.settings.timeout, sorted(libraries))
        self._devices = DevicePool(spec, names, cluster, pool)

    def prepare(self) -> None:
        """Do the slow imports, while the caller has time to spare."""
        importlib.import_module("autotune.tuning.overlap")
        self.store.prepare()

    def kinds(self) -> Iterator["Environment"]:
        """Each kind of device and toolchain in turn. Until the next, jobs run on the devices of that kind."""
        while self.devices.next_kind():
            self.settings.require_timing_on(self.devices.device)
            yield self.devices.environment

    def history(self, job: Job, retry_failed: bool = False) -> "TrialHistory":
        from autotune.tuning.history import TrialHistory

        return TrialHistory(job, self.store, retry_failed)

    def ready(self, job: Job, share: float) -> ReadyJob:
        """Make its inputs once. InputError if that fails, before anything is stored."""
        from autotune.workers.transport import Workload

        require_room(job.task, job.shape, self.devices.device)
        workload = Workload(self._pack(job.task), job.shape)
        ahead = list(filter(job.admits, job.also)) if job.races else []  # a probe starts at once
        return ReadyJob(job, workload, self.devices.preview(workload, ahead), share)

    def tune(self, jobs: Iterable[ReadyJob], deadline: float) -> list[ShapeResult]:
        from autotune.tuning.overlap import Overlap

        return Overlap(self.devices, self.settings, self.store, self.observer).run(jobs, deadline)

    def probe(self, jobs: Sequence[Job], share: float, deadline: float) -> list[ShapeResult]:
        """For a range's further sizes."""
        return self.tune_quietly((self.ready(job, share) for job in jobs), deadline)

    def tune_quietly(self, jobs: Iterable[ReadyJob], deadline: float, may_retry: bool = False) -> list[ShapeResult]:
        """The observer hears only of warnings, and a search ends with its gains, however much time is left."""
        from autotune.tuning.overlap import Overlap

        settings = replace(self.settings, retry_failed=may_retry and self.settings.retry_failed, seconds=None)
        quiet = Observer()
        quiet.warned = self.observer.warned  # type: ignore[method-assign]
        return Overlap(self.devices, settings, self.store, quiet).run(jobs, deadline)

    def close(self) -> None:
        reload()
        if self._devices:
            with closing(self._devices):
                for message in self._devices.warnings:
                    self.observer.warned(message)


def vouch_for(task: Task, store: Path) -> None:
    """Note that this user has run the task's file on this store, so that a bare `recheck` may run it again."""
    if (place := defined_in(task)).endswith(LOADABLE) and store.exists():
        FactsAbout(store).add(f"{task.name} {place}")


def is_vouched_for(name: str, place: str, store: Path) -> bool:
    return f"{name} {place}" in FactsAbout(store)


def run_jobs(
    task: Task,
    planner: Planner,
    settings: Settings,
    device: Any,
    cluster: str | None,
    path: Path,
    observer: Observer,
    spans: Sequence[ShapeRange] = (),
) -> RunResult:
    """spans: ranges to cover once the jobs, among which are their searched shapes, have run."""
    deadline = time.monotonic() + (settings.seconds or math.inf)
    for_ranges, runs = {shape for span in spans for shape in searched_shapes(task, span)}, []
    with closing(Run(settings, path, observer)) as run, ExitStack() as afterwards:
        afterwards.callback(vouch_for, task, path)
        run.start([task], runnable_devices(device), cluster)
        run.prepare()
        for environment in run.kinds():
            here, later_kinds = environment.device, run.devices.kinds_left()
            if not (device or cluster) and here.backend == "cpu" and (why := why_gpu_is_unseen()):
                observer.warned(f"Tuning on the CPU: {why}.")
            planned, left_out = planner(environment)
            jobs = [replace(job, is_thorough=job.shape in for_ranges) for job in planned]
            turns = (len(jobs) + _TURNS_OF_A_RANGE * len(spans)) * (1 + later_kinds)
            for span in spans:
                require_room(task, span.top, here)
            ready = [run.ready(job, 1 / (turns - done)) for done, job in enumerate(jobs)]
            if jobs:
                observer.run_started(here, left_out)
            results, ranges = run.tune(ready, deadline), []
            for done, span in enumerate(spans):
                from autotune.tuning.ranges import RangeRun

                seconds = (deadline - time.monotonic()) / (len(spans) - done + len(spans) * later_kinds)
                ranges.append(RangeRun(span, jobs, run.store, run.probe, observer).run(time.monotonic() + seconds))
            runs.append(RunResult(task.name, here, settings.timing, path, results, left_out, (), ranges))
    return replace(runs[0], others=runs[1:])
