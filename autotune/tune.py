"""`tune`: search, check, time and store, for each shape in turn."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.core.shapes import ShapeRange
from autotune.db.location import StorePath, store_path
from autotune.errors import InputError
from autotune.plan import Observer, RunResult
from autotune.records import Candidate, Shape
from autotune.tasks.load import load_task
from autotune.tasks.task import Task
from autotune.tuning.jobs import Job, Settings, choose_variants, make_job
from autotune.tuning.range_sizes import as_shapes_and_ranges, searched_shapes
from autotune.tuning.running import run_jobs

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from autotune.workers.transport import Environment


def tune(
    task: Task | str | os.PathLike[str],
    shape: Any = None,
    *,
    shapes: Any = None,
    variant: str | Sequence[str] = (),
    trials: int | None = None,
    seconds: float | None = None,
    sampler: "str | BaseSampler" = "default",
    seed: int = 0,
    timing: str = "cold",
    device: Any = None,
    timeout: float | None = None,
    retry_failed: bool = False,
    lossy: bool | None = None,
    db: StorePath = None,
    also: Mapping[Shape, Sequence[Candidate]] | None = None,
    observer: Observer | None = None,
    cluster: str | None = None,
) -> RunResult:
    """Tune a task and store the winners, as `autotune run` does. Calling it again resumes.

    shape, shapes: one shape, a list of them, or a name such as "leaderboard". One dim of a shape may be a range,
        as in "1..4096,7168,2048" or (range(1, 4097), 7168, 2048).
    variant: only these variants. By default, all that are available and not opt-in.
    trials: distinct configs for each shape, stored ones included.
    seconds: for the whole call. With neither, the search ends when it stops finding gains.
    sampler: "default", "tpe", "random", "grid", or any Optuna sampler.
    device: `cpu`, `cuda:N`, a list of them, or "all". Unlike devices are tuned in turn: see `RunResult.others`.
    cluster: the address of a Dask scheduler, whose workers measure.
    timeout: seconds for one config, imports and one-time builds aside. By default 60, and a compile is also
        given up once it takes many times longer than is usual for its variant.
    lossy: False bars lossy variants; True also admits the opt-in ones.
    also: for each shape, configs that are tried and raced whatever the budget.

    Bad input raises InputError before anything is written.
    """
    settings = Settings(trials, seconds, sampler, seed, timing, timeout, retry_failed)
    task = load_task(task)
    asked = [found for given in (shape, shapes) if given is not None for found in as_shapes_and_ranges(task, given)]
    spans = list(dict.fromkeys(each for each in asked if isinstance(each, ShapeRange)))
    wanted = [s for each in asked for s in (searched_shapes(task, each) if isinstance(each, ShapeRange) else [each])]
    if not wanted:
        raise InputError(f"give at least one shape of task {task.name}: {','.join(task.dims)}")
    names = [task.variant(name).name for name in ([variant] if isinstance(variant, str) else variant or ())]

    def planner(environment: "Environment") -> tuple[list[Job], Mapping[str, str]]:
        variants, left_out = choose_variants(task, environment.device, names, lossy, environment.unavailable)
        jobs = [
            make_job(task, each, environment.device, variants, timing, environment.toolchain)
            for each in dict.fromkeys(wanted)
        ]
        if not any(job.spaces for job in jobs):
            raise InputError(f"task {task.name} has no legal config for shape {jobs[0].shape}: the space is empty")
        return [replace(job, also=(also or {}).get(job.shape, ())) for job in jobs], left_out

    return run_jobs(task, planner, settings, device, cluster, store_path(db), observer or Observer(), spans)
