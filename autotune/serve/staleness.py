"""Whether the source or the toolchain of a winner has changed since it was measured."""

from collections.abc import Callable

from autotune.core.toolchain import libraries_in, toolchain_changed
from autotune.records import Origin, Series, Winner
from autotune.tasks.library import ToolchainOf, current_toolchain, find_library
from autotune.tasks.source import fingerprints_of, has_changed
from autotune.tasks.task import Task

# For winners whose variant is not at hand. Each says whether the source has changed, or None if it can't tell.
SOURCE_JUDGES: list[Callable[[Winner], bool | None]] = []


def is_stale(winner: Winner, task: Task | None, toolchain_of: ToolchainOf = current_toolchain) -> bool | None:
    """None where it can't be known. `toolchain_of` describes the machine; by default, this one."""
    changes = [source_changed(winner, task), toolchain_differs(winner.series, task, toolchain_of)]
    return True if True in changes else None if None in changes else False


def source_changed(winner: Winner, task: Task | None) -> bool | None:
    if winner.series.origin != Origin.MEASURED:
        return None
    if task and (variant := task.find_variant(winner.series.variant)):
        return has_changed(winner.series.source, winner.migrated, fingerprints_of(task, variant))
    return next((changed for judge in SOURCE_JUDGES if (changed := judge(winner)) is not None), None)


def toolchain_differs(series: Series, task: Task | None, toolchain_of: ToolchainOf = current_toolchain) -> bool | None:
    if series.origin != Origin.MEASURED or not series.toolchain:
        return None
    variant, libraries = task and task.find_variant(series.variant), libraries_in(series.toolchain)
    uses_triton = not variant or variant.precompile or any(find_library(name).launches_triton for name in libraries)
    return toolchain_changed(series.toolchain, toolchain_of(libraries), uses_triton)
