"""A run from start to end: its workers, its store, and each kind of device in turn."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.devices import runnable_devices, why_gpu_is_unseen
from autotune.core.shapes import ShapeRange
from autotune.db.location import current_revision, require_not_shipped
from autotune.plan import Observer, RunResult
from autotune.serve.memo import reload
from autotune.tasks.task import Task
from autotune.tuning.jobs import Job, Settings, require_room
from autotune.tuning.range_sizes import searched_shapes
from autotune.workers.transport import Environment

# The jobs for one kind of environment, and why each of the variants that are not in them is left out.
Planner = Callable[[Environment], tuple[Sequence[Job], Mapping[str, str]]]
_TURNS_OF_A_RANGE = 2  # of the seconds, it gets as much as this many shapes beside its searched ones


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
    require_not_shipped(path)
    current_revision(path)
    reload()  # a notebook may have redefined a helper since the sources were last read

    # Imported here, and in this order: `import autotune` stays light, and the workers start while Optuna loads.
    from autotune.workers.device_pool import DevicePool
    from autotune.workers.transport import PackedTask, RunSpec, Workload

    packed = PackedTask.of(task)
    for_ranges = {shape for span in spans for shape in searched_shapes(task, span)}
    spec = RunSpec(packed, settings.timing, settings.timeout)
    with closing(DevicePool(spec, runnable_devices(device), cluster)) as devices:
        from autotune.db.store import Store
        from autotune.tuning.overlap import Overlap, ReadyJob
        from autotune.tuning.ranges import RangeRun, run_probes

        store, runs = Store(path), []
        store.prepare()
        try:
            while devices.next_kind():
                settings.require_timing_on(devices.device)
                if not (device or cluster) and devices.device.backend == "cpu" and (why := why_gpu_is_unseen()):
                    observer.warned(f"Tuning on the CPU: {why}.")
                planned, left_out = planner(devices.environment)
                jobs = [replace(job, is_thorough=job.shape in for_ranges) for job in planned]
                ready, turns = [], (len(jobs) + _TURNS_OF_A_RANGE * len(spans)) * (1 + devices.kinds_left())
                for span in spans:
                    require_room(task, span.top, devices.device)
                for done, job in enumerate(jobs):
                    require_room(task, job.shape, devices.device)
                    workload = Workload(packed, job.shape)
                    peak_bytes = devices.preview(workload, [c for c in job.also if job.admits(c)])
                    ready.append(ReadyJob(job, workload, peak_bytes, 1 / (turns - done)))
                if jobs:
                    store.create()
                    observer.run_started(devices.device, left_out)
                results = Overlap(devices, settings, store, observer).run(ready, deadline)
                probe, ranges = partial(run_probes, devices, packed, settings, store, observer), []
                for done, span in enumerate(spans):
                    seconds = (deadline - time.monotonic()) / (len(spans) - done + len(spans) * devices.kinds_left())
                    ranges.append(RangeRun(span, jobs, store, probe, observer).run(time.monotonic() + seconds))
                runs.append(RunResult(task.name, devices.device, settings.timing, path, results, left_out, (), ranges))
        finally:
            reload()
            for message in devices.warnings:
                observer.warned(message)
    return replace(runs[0], others=runs[1:])
