"""Whether the source or the toolchain of a winner has changed since it was measured, and how to renew it."""

import shlex
from collections.abc import Callable

from autotune.core.devices import CPU, Device, named_device
from autotune.core.shapes import ShapeRange
from autotune.core.toolchain import libraries_in, toolchain_changed
from autotune.db.location import StorePath, db_option
from autotune.records import TIMINGS, Origin, RangeWinner, Series, Winner
from autotune.tasks.definitions import definitions_changed
from autotune.tasks.library import ToolchainOf, current_toolchain, find_library
from autotune.tasks.load import BUILT_IN, LAYER_TASKS
from autotune.tasks.source import LOADABLE, defined_in, fingerprints_of, has_changed
from autotune.tasks.task import Task

# For winners whose variant is not at hand. Each says whether the source has changed, or None if it can't tell.
SOURCE_JUDGES: list[Callable[[Winner], bool | None]] = [definitions_changed]
PART_OF = "tuned as part of "  # in the note of an interval, before its whole range


def is_our_choice(winner: Winner) -> bool:
    """Imported, shipped and leaderboard configs have other people's word for them."""
    return winner.series.origin == Origin.MEASURED and not winner.shipped


def is_outdated(winner: Winner, task: Task | None) -> bool:
    """Whether it must pass again before it is served. Its pass outlasts an edit of the space that keeps its config."""
    if not (is_our_choice(winner) and winner.series.source and source_changed(winner, task)):
        return False
    series, config = winner.series, winner.config
    if not (task and (variant := task.find_variant(series.variant))):
        return True
    if has_changed(series.source, winner.migrated, fingerprints_of(task, variant), parts=2):
        return True
    if not (device := named_device(series.device)) or tuple(series.shape) != tuple(task.dims):
        return False
    space = variant.space_for(device)
    fitted = space.fit(config, series.shape)
    return fitted is not None and (
        any(fitted[name] != config.get(name) for name in space.derived)
        or any(fitted[name] not in listed for name, listed in space.params.items())
    )


def renewal(winner: Winner, task: Task | None, db: StorePath = None, device: Device | None = None) -> str:
    """What to do so that a winner is checked and timed again, on `device` if that is not its own."""
    if "file" in (winner.evidence or ()):
        return "repeat its `autotune run -- COMMAND`"
    if winner.series.task in LAYER_TASKS:
        return "repeat the `autotune run` that tuned it"
    series, place = winner.series, (task and defined_in(task)) or ""
    files = [each.removesuffix(LOADABLE) for each in (place, winner.defined_in or "") if each.endswith(LOADABLE)]
    named = series.task if series.task in BUILT_IN else next(iter(files), None)
    words = ["--submission", winner.variant_file] if winner.variant_file else ["--task", named or "FILE.py"]
    shape = ""  # `recheck` covers neither ranges nor another model's winners
    if isinstance(winner, RangeWinner):
        shape = winner.note.partition(PART_OF)[2] or str(ShapeRange(series.shape, winner.dim, winner.low))
    elif device and device.key != series.device:
        shape = str(series.shape)
    if shape:
        words += ["--shape", shape, *["--timing", series.timing] * (series.timing != TIMINGS[0])]
        words += ["--variant", series.variant] * winner.opt_in
    words += ["--device", "cpu"] * (series.device == CPU.key) + db_option(db)
    command = f"run `{shlex.join(['autotune', 'run' if shape else 'recheck', *words])}`"
    return command if named or winner.variant_file else f"call `tune` again, or {command} on a file that defines `task`"


def outdated_warning(name: str, how: str) -> str:
    return f"The code of {name} has changed, so its winners are not used until they pass again: {how}."


def toolchain_warning(name: str, how: str) -> str:
    return f"The winners of {name} are still used, but torch, Triton, its knobs or a library has changed since: {how}."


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
