"""`tune`: search, check, time and store, for each shape in turn."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune import lookup
from autotune.db.location import StorePath, current_revision, store_path
from autotune.devices import named_device
from autotune.errors import InputError
from autotune.plan import Observer, RunResult, Settings, as_shapes, choose_variants, make_job, require_room
from autotune.records import Candidate, Shape
from autotune.tasks.load import load_task
from autotune.tasks.task import Task


def tune(
    task: Task | str | os.PathLike[str],
    shape: Any = None,
    *,
    shapes: Any = None,
    variant: str | Sequence[str] = (),
    trials: int | None = None,
    seconds: float | None = None,
    sampler: str = "default",
    seed: int = 0,
    timing: str = "cold",
    device: Any = None,
    timeout: float | None = None,
    retry_failed: bool = False,
    lossy: bool | None = None,
    db: StorePath = None,
    also: Mapping[Shape, Sequence[Candidate]] | None = None,
    observer: Observer | None = None,
) -> RunResult:
    """Tune a task and store the winners, as `autotune run` does. Calling it again resumes.

    shape, shapes: one shape, a list of them, or a name such as "leaderboard".
    variant: only these variants. By default, all that are available and not opt-in.
    trials: distinct configs for each shape, stored ones included.
    seconds: for the whole call. With neither, the search ends when it stops finding gains.
    timeout: seconds for one config, imports and one-time builds aside. By default 60, and a compile is also
        given up once it takes many times longer than is usual for its variant.
    lossy: False bars lossy variants; True also admits the opt-in ones.
    also: for each shape, configs that are tried and raced whatever the budget.

    Bad input raises InputError before anything is written.
    """
    started = time.monotonic()
    settings = Settings(trials, seconds, sampler, seed, timing, timeout, retry_failed)
    task = load_task(task)
    wanted = [found for given in (shape, shapes) if given is not None for found in as_shapes(task, given)]
    if not wanted:
        raise InputError(f"give at least one shape of task {task.name}: {','.join(task.dims)}")
    names = [task.variant(name).name for name in ([variant] if isinstance(variant, str) else variant or ())]
    path = store_path(db)
    current_revision(path)
    observer = observer or Observer()

    # Imported here, and in this order: `import autotune` stays light, and the workers start while Optuna loads.
    from autotune.measure.runner import Runner

    with Runner(task, runnable_device(device), timing, timeout) as runner:
        from autotune.db.store import Store
        from autotune.shape_run import ShapeRun

        store = Store(path)
        store.prepare()
        runner.open()
        if timing == "graph" and runner.device.backend == "cpu":
            raise InputError("the timing mode graph needs a GPU; use cold or hot")
        variants, left_out = choose_variants(task, runner.device, names, lossy)
        jobs = [make_job(task, each, runner.device, variants, timing) for each in dict.fromkeys(wanted)]
        jobs = [replace(job, also=(also or {}).get(job.shape, ())) for job in jobs]
        if not any(job.spaces for job in jobs):
            raise InputError(f"task {task.name} has no legal config for shape {jobs[0].shape}: the space is empty")
        for job in reversed(jobs):
            require_room(task, job.shape, runner.device)
            runner.load(job.shape)

        store.create()
        observer.run_started(runner.device, left_out)
        deadline = started + (seconds or math.inf)
        results = []
        try:
            for done, job in enumerate(jobs):
                share = (deadline - time.monotonic()) / (len(jobs) - done)
                results.append(ShapeRun(job, settings, store, runner, observer).run(time.monotonic() + share))
        finally:
            lookup.reload()
    return RunResult(task.name, runner.device, timing, path, results, left_out)


def runnable_device(given: Any) -> str | None:
    """The device's name for the timing worker, which alone may look at the GPU."""
    name = None if given is None else str(given).strip().lower()
    if name and name != "cpu" and named_device(name):
        raise InputError(f"device {given} is not there to run on: it only names a kind of GPU. Use cpu or cuda:N")
    return name
