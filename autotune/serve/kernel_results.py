"""What a store knows of a decorated kernel's task. Tasks have bare names, so some of it may be a namesake's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.core.devices import Device
from autotune.db.shelf import shelves_of
from autotune.errors import Cause
from autotune.records import Origin, RangeWinner, Series, Shape, Trial, Winner
from autotune.serve.choice import best_first
from autotune.serve.failures import KnownFailures
from autotune.serve.staleness import toolchain_differs
from autotune.serve.triton_kernel import VARIANT, TritonKernel
from autotune.tasks.source import Source, source_of
from autotune.tasks.task import Task

# In a winner's `ran`: the key that the kernel was given when it was timed, and the kernel's full name.
KEY, KERNEL = "launched_with", "kernel"
PRUNED = "early_config_prune leaves this config out"  # a failure that says nothing of another launch


@dataclass(frozen=True)
class Results:
    winners: Sequence[Winner]  # best first
    ranges: Sequence[RangeWinner]
    failures: dict[Shape, list[Trial]]


def is_of_other_code(series: Series, kernel: TritonKernel) -> bool:
    """False too for an import and for the first release's results, which don't say."""
    digest, is_stated, _ = series.source.partition("-")
    return series.origin == Origin.MEASURED and bool(is_stated) and digest != kernel.source


def what_changed(winner: Winner, kernel: TritonKernel) -> str | None:
    """Why a winner is stale, if it is known to be."""
    series, tasks = winner.series, kernel.launched.tasks
    if is_of_other_code(series, kernel):
        return "the kernel's code"
    if series.origin == Origin.MEASURED and tasks and not any(_is_of(series, task) for task in tasks):
        return "its code or its task"
    return "the version of torch or Triton" if toolchain_differs(winner.series, None) else None


def _is_of(series: Series, task: Task) -> bool:
    """Other configs in the list make no difference to this one."""
    variant = task.variant(VARIANT)
    is_same = Source.parse(series.source).of_trials == Source.parse(source_of(task, variant)).of_trials
    return is_same or "/" not in series.source


def read_results(kernel: TritonKernel, device: Device, store: Path) -> Results:
    tuned = kernel.launched
    shelves = shelves_of(store, tuned.name)

    def is_ours(winner: Winner) -> bool:
        is_same = tuned.is_named or (winner.ran or {}).get(KERNEL) == kernel.name
        return winner.series.variant == VARIANT and (is_same or not is_of_other_code(winner.series, kernel))

    winners = [winner for shelf in shelves for winner in shelf.at(device.family, None) if is_ours(winner)]
    ranges = [winner for shelf in shelves for winner in shelf.ranges(device.family) if is_ours(winner)]

    # The launching function or the check may have changed since. What counts at a shape is what was tried last.
    dated = [(winner.created_at, winner.series) for winner in winners]
    dated += [(trial.created_at, series) for shelf in shelves for series, trial in shelf.disputed(device.family, None)]
    latest = {
        series.shape: series.source
        for _, series in sorted(dated, key=lambda pair: pair[0])
        if series.origin == Origin.MEASURED and not is_of_other_code(series, kernel)
    }
    known = KnownFailures(tuned.name, device, store)
    known.everywhere(VARIANT)  # one query, in place of one for each shape
    failures = {
        shape: [trial for _, trial in known.at(VARIANT, shape, source).values() if trial.cause != Cause.PRUNED]
        for shape, source in latest.items()
    }

    def staleness(winner: Winner) -> tuple[bool, ...]:
        series = winner.series
        is_outdated = series.origin == Origin.MEASURED and series.source != latest.get(series.shape)
        is_twins = (winner.ran or {}).get(KERNEL, kernel.name) != kernel.name
        return is_of_other_code(series, kernel), is_twins, is_outdated

    return Results(sorted(best_first(winners, None, device), key=staleness), ranges, failures)
