"""`recheck`: racing the finalists of stale winners again, in place of a new search."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.core.files import parse_python, read_text
from autotune.db.location import StorePath, store_path
from autotune.db.rows import read_every_winner
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.plan import Observer, RunResult
from autotune.records import TIMINGS, Candidate, Origin, Shape, Winner
from autotune.serve.staleness import is_stale, source_changed
from autotune.serve.winners import in_force, is_of_another_task
from autotune.tasks.entry import bound_names
from autotune.tasks.load import BUILT_IN, LAYER_TASKS, is_problem_folder, load_task
from autotune.tasks.source import LOADABLE
from autotune.tasks.task import Task
from autotune.tuning.history import may_win
from autotune.tuning.jobs import Job, Settings, as_shapes, make_job
from autotune.tuning.running import is_vouched_for, run_jobs, vouch_for
from autotune.workers.transport import Environment

_RUNNERS_UP = 3


def recheck(
    task: Task | str | os.PathLike[str],
    shapes: Any = None,
    *,
    variant: Sequence[str] = (),
    timing: str | None = None,
    device: Any = None,
    cluster: str | None = None,
    timeout: float | None = None,
    db: StorePath = None,
    observer: Observer | None = None,
) -> list[RunResult]:
    """One result for each timing mode that has stale winners. Fresh winners are left as they are."""
    task, path, observer = load_task(task), store_path(db), observer or Observer()
    wanted = as_shapes(task, shapes) if shapes else None
    names = [task.variant(name).name for name in variant]
    measured = [
        winner
        for winner in read_every_winner(path, task.name)
        if winner.series.origin == Origin.MEASURED
        and not is_of_another_task(winner, task)
        and tuple(winner.series.shape) == tuple(task.dims)
        and (wanted is None or winner.series.shape in wanted)
        and (winner.series.variant in names if names else task.find_variant(winner.series.variant))
    ]
    vouch_for(task, path)
    runs = []
    for mode in [timing] if timing else TIMINGS:
        winners = [winner for winner in measured if winner.series.timing == mode]
        # A cluster's toolchain is not known until its workers answer.
        if any(cluster or is_stale(winner, task) is not False for winner in in_force(winners, task)):
            planner = _Planner(task, winners, Store(path), observer)
            settings = Settings(timing=mode, timeout=timeout, recheck=True)
            runs.append(run_jobs(task, planner, settings, device, cluster, path, observer))
    return [run for run in runs if any(each.shapes for each in [run, *run.others])]


def stored_tasks(db: StorePath) -> tuple[list[Task], list[str]]:
    """The built-in tasks and those that this user has tuned on this store; and a line on each of the others."""
    tasks, missing = [load_task(name) for name in BUILT_IN], []
    by_name: dict[str, list[Winner]] = {}
    for winner in read_every_winner(store_path(db)):
        if winner.series.task in BUILT_IN or (winner.variant_file and not winner.defined_in):
            continue  # a submission is rechecked only when it is named
        if winner.series.origin == Origin.MEASURED and not _has_no_task(winner):
            by_name.setdefault(winner.series.task, []).append(winner)
    for name, winners in sorted(by_name.items()):
        places = sorted({winner.defined_in for winner in winners if winner.defined_in})
        files = {place: place.removesuffix(LOADABLE) for place in places if place.endswith(LOADABLE)}
        reasons, count = [], len(tasks)
        for place, file in files.items():
            if not is_vouched_for(name, place, store_path(db)):
                command = shlex.join(["autotune", "recheck", "--task", file, *(["--db", os.fspath(db)] if db else [])])
                reasons.append(f"you have not tuned its file on this store. If you trust that file, run `{command}`")
                continue
            try:
                tasks.append(_load_again(name, Path(file)))
            except InputError as error:
                reasons.append(f"{error}; name its file with --task")
        if len(tasks) == count:
            missing += [f"Task {name} is not rechecked: {why}." for why in reasons or [_how(places)]]
    return tasks, missing


def _load_again(name: str, path: Path) -> Task:
    """The file may have become a script since it was tuned, so it is executed only if it still defines a `task`."""
    statements = None if is_problem_folder(path) else parse_python(read_text(path), path).body
    if statements is not None and "task" not in (bound for each in statements for bound in bound_names(each)):
        raise InputError(f"{path} no longer defines `task`")
    if (task := load_task(path)).name != name:
        raise InputError(f"{path} now defines the task {task.name}")
    return task


def _has_no_task(winner: Winner) -> bool:
    """Whether it is of a program's own kernel or function, or of a runtime's layer. No file defines their tasks."""
    series = winner.series
    is_captured = any(mark in series.task for mark in ".:") and series.variant in ("triton", "call")
    return series.origin == Origin.MEASURED and (series.task in LAYER_TASKS or (is_captured and not winner.defined_in))


def stale_without_a_task(db: StorePath, timing: str | None = None) -> list[Winner]:
    """Those among them that `show` calls stale."""
    winners = (w for w in read_every_winner(store_path(db)) if _has_no_task(w) and timing in (None, w.series.timing))
    return [winner for winner in in_force(winners, None) if is_stale(winner, None)]


def left_stale(winners: Sequence[Winner], capture: Path | None) -> Iterator[str]:
    """A line for each task, on how to renew its winners."""
    by_task: dict[str, list[Winner]] = {}
    for winner in winners:
        by_task.setdefault(winner.series.task, []).append(winner)
    for name, found in sorted(by_task.items()):
        if name in LAYER_TASKS:
            how = "it is a runtime's layer; repeat the `autotune run` that tuned it"
        elif any(source_changed(winner, None) for winner in found):
            how = "its code has changed; repeat the `autotune run -- COMMAND` that tuned it"
        else:
            where = f"{capture} could not renew them on this device" if capture else "give its capture with --from DIR"
            how = f"{where}{', or' * (not capture) or ';'} repeat the `autotune run -- COMMAND` that tuned it"
        yield f"Task {name} has {len(found)} stale winner(s), which are not rechecked: {how}."


def _how(scripts: Sequence[str]) -> str:
    if scripts:
        return f"a program made it from {scripts[0]}; run that again, or name a file that defines it with --task"
    return "name its file with --task"


class _Planner:
    """Makes a job of each shape that has a stale winner, with its finalists as the only configs."""

    def __init__(self, task: Task, winners: Sequence[Winner], store: Store, observer: Observer) -> None:
        self._task, self._winners, self._store, self._observer = task, winners, store, observer

    def __call__(self, environment: Environment) -> tuple[list[Job], Mapping[str, str]]:
        stale: dict[Shape, list[Winner]] = {}
        left_out = {}
        winners = in_force(self._winners, self._task, environment.toolchain)
        for winner in sorted(winners, key=lambda winner: winner.series.shape.order):
            name = winner.series.variant
            if (
                winner.series.device == environment.device.key
                and is_stale(winner, self._task, environment.toolchain) is not False
            ):
                if name in environment.unavailable:
                    left_out[name] = environment.unavailable[name]
                else:
                    stale.setdefault(winner.series.shape, []).append(winner)
        return [self._job(environment, shape, winners) for shape, winners in stale.items()], left_out

    def _job(self, environment: Environment, shape: Shape, winners: Sequence[Winner]) -> Job:
        task, series = self._task, {winner.series for winner in winners}
        variants = [v for v in task.variants if any(each.variant == v.name for each in series)]
        job = make_job(task, shape, environment.device, variants, winners[0].series.timing, environment.toolchain)
        entered = self._store.finalists(task=task.name, shape=shape.key)
        raced = {t.candidate: t for s, t in entered if s in series and may_win(job, s, t.config)}
        held = [Candidate(w.series.variant, w.config) for w in winners if may_win(job, w.series, w.config)]
        held += [c for c in job.defaults if not any(each.variant == c.variant and job.admits(each) for each in held)]
        others = sorted((c for c in raced if c not in held and job.admits(c)), key=lambda c: raced[c].time_us or 0)
        # The gain shown is over the first available variant's default, which a recheck of other variants leaves out.
        first = next(v.name for v in task.variants if v.name not in environment.unavailable)
        default = [c for c in job.defaults if c.variant == first and c in raced]
        return replace(job, searches=False, also=[*held, *others[:_RUNNERS_UP], *default])
