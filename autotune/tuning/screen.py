"""Screening: compiling configs for a GPU that is not here, and running them on the CPU."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, resolve_device
from autotune.core.toolchain import package_folder
from autotune.db.location import StorePath, require_writable
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.records import UNTIMED, Candidate, Compiled, CpuVerdict, Shape, Status
from autotune.search.listing import in_turn
from autotune.tasks.task import Task
from autotune.tuning.cpu_check import FOR_TASKS, CpuCheck
from autotune.tuning.jobs import Job, choose_variants, make_job
from autotune.workers.compile_pool import CompilePool
from autotune.workers.process import Crew
from autotune.workers.transport import pack

_COMPILE_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Screened:
    """One row of `screen`'s table."""

    compiled: Compiled
    duplicate_of: int | None  # the index of an earlier config that runs the same
    verdict: CpuVerdict | None = None  # None if it was not to be run


@dataclass(frozen=True)
class ScreenResult:
    """What `screen` reports."""

    device: Device
    store: Path
    shapes: Mapping[Shape, Sequence[Screened]]
    whole: bool  # no config was left out
    left_out: Mapping[str, str]

    @property
    def succeeded(self) -> bool:
        return all(any(row.compiled.status == Status.OK for row in rows) for rows in self.shapes.values())


def screened_failures(store: Store, job: Job) -> list[Candidate]:
    found = (compiled for name in job.spaces for compiled in store.screened(job.screen_series(name)))
    return [
        compiled.candidate
        for compiled in found
        if compiled.status in (Status.COMPILE_FAILED, Status.WRONG_RESULT)
        and job.spaces[compiled.candidate.variant].fit(compiled.candidate.config, job.shape) is not None
    ]


class Screener:
    """Compiles a task's configs for one GPU, and keeps the verdicts in the store."""

    def __init__(self, pool: CompilePool, store: Store, check: CpuCheck | None) -> None:
        self._pool, self._store, self.check = pool, store, check
        self._layouts: dict[Shape, bytes] = {}

    def load(self, shape: Shape) -> None:
        if shape not in self._layouts:
            self._layouts[shape] = self._pool.describe(shape)

    def compile(self, job: Job, candidates: Sequence[Candidate]) -> Iterator[Compiled]:
        """Each verdict is stored as it comes, and one that is already stored is not made again."""
        self.load(job.shape)
        known = {
            found.candidate: found for name in job.spaces for found in self._store.screened(job.screen_series(name))
        }
        started = {c: self._pool.submit(job.shape, self._layouts[job.shape], c) for c in candidates if c not in known}
        for candidate in candidates:
            compiled = known.get(candidate) or started[candidate].result()
            if candidate in started and compiled.status in (Status.OK, Status.COMPILE_FAILED):
                with self._store.writing() as writer:
                    writer.put_screened(job.screen_series(candidate.variant), compiled)
            yield replace(compiled, candidate=candidate)

    def run(self, job: Job, row: Screened) -> Screened:
        """With its verdict on the CPU. That is kept as the compiled config's remark, so that a repeat goes further."""
        compiled = row.compiled
        if compiled.status in (Status.OK, Status.WRONG_RESULT) and compiled.error:
            return replace(row, verdict=CpuVerdict(compiled.status, compiled.error))
        if not self.check or row.duplicate_of is not None or compiled.status not in (Status.OK, None):
            return row
        verdict = self.check.verdict(job, compiled.candidate)
        if verdict.status and compiled.status:
            compiled = replace(compiled, status=verdict.status, error=verdict.remark)
            with self._store.writing() as writer:
                writer.put_screened(job.screen_series(compiled.candidate.variant), compiled)
        return replace(row, compiled=compiled, verdict=verdict)


@contextmanager
def screener_for(task: Task, device: Device, store: Store, runner: Sequence[Any] = ()) -> Iterator[Screener]:
    """runner: what a `CpuCheck` takes after the store. With none, nothing is run."""
    if device.backend == "cpu":
        raise InputError("screening compiles for a GPU: name one, as in --device mi355x")
    if package_folder("triton") is None:
        raise InputError("screening needs Triton, which is not installed; install this package's `triton` extra")
    payload = pack(task)
    with (
        closing(Crew(with_triton=True)) as crew,
        closing(CompilePool(crew, payload, device, _COMPILE_TIMEOUT_S, spare_cores=0)) as pool,
        closing(CpuCheck(crew, task, device, store, *runner)) if runner else nullcontext() as check,
    ):
        yield Screener(pool, store, check)


def screen_shapes(
    task: Task,
    shapes: Sequence[Shape],
    device: str = "mi355x",
    variants: Sequence[str] = (),
    trials: int = 64,
    seed: int = 0,
    lossy: bool | None = None,
    db: StorePath = None,
    runner: Sequence[Any] = FOR_TASKS,
) -> ScreenResult:
    """Compile each variant's default and then random configs, `trials` in all for each shape. Then run them."""
    target, store = resolve_device(device), Store(db)
    results, whole = {}, True
    require_writable(store.path)
    with screener_for(task, target, store, runner) as screener:
        chosen, left_out = choose_variants(task, target, variants, lossy)
        left_out |= {variant.name: "launches no Triton kernel" for variant in chosen if not variant.precompile}
        jobs = [make_job(task, shape, target, (v for v in chosen if v.precompile), UNTIMED) for shape in shapes]
        for job in jobs:
            if not job.spaces:
                raise InputError(f"no Triton variant of those asked for has a legal config for shape {job.shape}")
            screener.load(job.shape)
        for job in jobs:
            others = (c for c in in_turn(job.spaces, job.shape, random.Random(seed)) if c not in job.defaults)
            candidates = list(itertools.islice(itertools.chain(job.defaults, others), trials + 1))
            whole = whole and len(candidates) <= trials
            results[job.shape] = [
                screener.run(job, row) for row in _with_duplicates(screener, job, candidates[:trials])
            ]
    return ScreenResult(target, store.path, results, whole, left_out)


def _with_duplicates(screener: Screener, job: Job, candidates: Sequence[Candidate]) -> list[Screened]:
    """What the space's own rule merges is not compiled; the rest are compared by their traces."""
    identities = [(c.variant, job.spaces[c.variant].identity(c.config, job.shape)) for c in candidates]
    first: dict[tuple[str, str], int] = {}
    for index, identity in enumerate(identities):
        first.setdefault(identity, index)
    compiled = dict(zip(first.values(), screener.compile(job, [candidates[i] for i in first.values()]), strict=True))
    rows = []
    for index, (candidate, identity) in enumerate(zip(candidates, identities, strict=True)):
        result = compiled[first[identity]]
        original = first.setdefault((candidate.variant, result.trace), index) if result.trace else first[identity]
        ran = result.ran or result.candidate.config
        result = replace(result, candidate=candidate, ran=None if ran == candidate.config else ran)
        rows.append(Screened(result, None if original == index else original))
    return rows
