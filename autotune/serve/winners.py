"""Which stored winners are in force, and how they rank. Standard library only."""

import itertools
import math
import os
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from autotune.core.devices import Device
from autotune.core.shapes import Piece, ShapeRange
from autotune.db.location import StorePath
from autotune.db.task_results import StoredResults, results_of
from autotune.records import TIMINGS, UNTIMED, Origin, RangeWinner, Series, Shape, Trial, Winner, encode_config
from autotune.serve.choice import PassedShapes
from autotune.serve.failures import is_fault
from autotune.serve.memo import new_memo
from autotune.serve.staleness import is_outdated, source_changed, toolchain_differs
from autotune.tasks.library import ToolchainOf, current_toolchain
from autotune.tasks.source import LOADABLE, Source, defined_in, source_of
from autotune.tasks.task import Task

_histories: dict[Any, "ConfigHistory"] = new_memo()
_ORIGINS = {origin: place for place, origin in enumerate(Origin)}
_TIMINGS = {timing: place for place, timing in enumerate((*TIMINGS, UNTIMED))}


def preference(winner: Winner) -> tuple[Any, ...]:
    """Sorts the winners of one shape, best first. Times are compared only within one origin, mode and store."""
    series = winner.series
    kind = _ORIGINS[series.origin], _TIMINGS[series.timing], winner.shipped
    return *kind, winner.rank_us or math.inf, -winner.created_at, series.variant


def best_first(winners: Iterable[Winner], task: Task | None, device: Device) -> list[Winner]:
    """By `preference`, but within an origin this device's and this toolchain's come before any other's."""

    def order(winner: Winner) -> tuple[Any, ...]:
        origin, *rest = preference(winner)
        return origin, winner.series.device != device.key, bool(toolchain_differs(winner.series, task)), *rest

    return sorted(winners, key=order)


def in_force(
    winners: Iterable[Winner],
    task: Task | None,
    toolchain_of: ToolchainOf = current_toolchain,
    source: str = "",
    per_file: bool = False,
) -> list[Winner]:
    """One for each place: that of today's source, then that of this toolchain, then the newest.

    source: today's, where the task is not at hand.
    per_file: with no task at hand, one for each file that has a task of that name.
    """

    def order(winner: Winner) -> tuple[Any, ...]:
        changed = winner.series.source != source if source else source_changed(winner, task)
        elsewhere = bool(changed and task and other_file(winner, task))
        return (
            bool(changed),
            bool(changed and not source and is_outdated(winner, task)),
            changed is None,
            elsewhere,
            bool(toolchain_differs(winner.series, task, toolchain_of)),
            -winner.created_at,
        )

    places: dict[Any, list[Winner]] = {}
    for winner in winners:
        places.setdefault((winner.series.place, winner.shipped), []).append(winner)
    chosen = []
    for rivals in places.values():
        ranked = sorted(rivals, key=order) if len(rivals) > 1 else rivals
        by_file = {file_of(w): w for w in reversed(ranked)} if per_file and not task and len(rivals) > 1 else {}
        chosen += [ranked[0], *(w for file, w in by_file.items() if file and file_of(ranked[0]) not in ("", file))]
    return chosen


def range_tiers(winners: Iterable[RangeWinner], task: Task | None, device_key: str) -> list[list[RangeWinner]]:
    """Those of this device, source and toolchain come first. Only those of one tier may be ranked together."""
    tiers: dict[tuple[bool, ...], list[RangeWinner]] = {}
    for winner in winners:
        changes = (
            winner.series.device != device_key,
            source_changed(winner, task),
            is_outdated(winner, task),
            toolchain_differs(winner.series, task),
        )
        tiers.setdefault(tuple(map(bool, changes)), []).append(winner)
    return [tiers[key] for key in sorted(tiers)]


def file_of(winner: Winner) -> str:
    """The file that defined its task, if that is still there."""
    path = (winner.defined_in or "").removesuffix(LOADABLE)
    return os.path.realpath(path) if os.path.isfile(path) else ""


def namesakes(winners: Iterable[Winner]) -> list[str]:
    """The files that these winners came from, if they define different tasks of one name."""
    sources = {file: w.series.source for w in sorted(winners, key=lambda w: w.created_at) if (file := file_of(w))}
    return sorted(sources) if len(set(sources.values())) > 1 else []


def other_file(winner: Winner, task: Task) -> str:
    """The file of a winner that is of other code, if another file than this task's defined it under the same name."""
    if not (theirs := file_of(winner)) or not source_changed(winner, task):
        return ""
    ours = defined_in(task).removesuffix(LOADABLE)
    return theirs if ours and os.path.realpath(ours) != theirs else ""


def is_of_another_task(winner: Winner, task: Task) -> bool:
    """Another file, other code and another check. With only one of the two changed, it may be an edited copy."""
    variant = task.find_variant(winner.series.variant)
    if not (variant and other_file(winner, task)):
        return False
    ours, theirs = Source.parse(source_of(task, variant)), Source.parse(winner.series.source)
    return ours.code != theirs.code and ours.check != theirs.check


def code_of(winner: Winner) -> str | None:
    """The source whose failures speak against it. An import's source is a hash of its rows, so any does."""
    return None if winner.series.origin == Origin.IMPORTED else winner.series.source or None


class ConfigHistory:
    """What a winner's config has done at every shape, under its own code and check. Each part is read when needed."""

    def __init__(
        self, stored: StoredResults, family: str, variant: str, searched: str, source: tuple[str, str]
    ) -> None:
        self._stored, self._which, self._source = stored, (family, variant, searched), source

    def _is_its_own(self, source: str) -> bool:
        return Source.parse(source).of_trials == self._source

    def _trials(self, has_passed: bool) -> list[tuple[Series, Trial]]:
        return [pair for pair in self._stored.trials_with(*self._which, has_passed) if self._is_its_own(pair[0].source)]

    @cached_property
    def faults(self) -> list[tuple[Series, Trial]]:
        return [(series, trial) for series, trial in self._trials(has_passed=False) if is_fault(trial)]

    @cached_property
    def passes(self) -> list[tuple[Series, Trial]]:
        return self._trials(has_passed=True)

    @cached_property
    def passed_shapes(self) -> PassedShapes:
        found = (keys for source, keys in self._stored.keys_passed_with(*self._which) if self._is_its_own(source))
        return PassedShapes(map(Shape.from_key, itertools.chain(*found)))


def history_of(winner: Winner, db: StorePath, family: str, derived: Collection[str]) -> ConfigHistory:
    """The `derived` parameters may differ from shape to shape."""
    series, source = winner.series, Source.parse(winner.series.source).of_trials
    searched = encode_config({name: value for name, value in winner.config.items() if name not in derived})
    key = results_of(db, series.task)[0], family, series.variant, searched, source
    return _histories.setdefault(key, ConfigHistory(*key))


def span_of(winner: RangeWinner) -> ShapeRange:
    return ShapeRange(winner.series.shape, winner.dim, winner.low)


def _range_preference(winner: RangeWinner) -> tuple[Any, ...]:
    timing = (*TIMINGS, UNTIMED).index(winner.series.timing)
    return timing, winner.shipped, winner.behind, -winner.created_at, winner.series.variant


def covering(winners: Iterable[RangeWinner], shape: Shape) -> list[RangeWinner]:
    """Those whose interval holds the shape, best first."""
    return sorted((winner for winner in winners if shape in span_of(winner)), key=_range_preference)


def pieces(winners: Iterable[RangeWinner]) -> list[Piece]:
    """The first choices among one task's and device's winners, as intervals that do not overlap, in order."""
    found: list[Piece] = []
    for _, group in itertools.groupby(sorted(winners, key=_line), key=_line):
        on_line = list(group)
        spans = [span_of(winner) for winner in on_line]
        edges = sorted({edge for span in spans for edge in (span.low, span.high + 1)})
        for low, end in itertools.pairwise(edges):
            for best in covering(on_line, spans[0].at(low))[:1]:
                continues = found and found[-1].winner is best and found[-1].span.high + 1 == low
                found.append(Piece(spans[0].between(found.pop().span.low if continues else low, end - 1), best))
    return found


def _line(winner: RangeWinner) -> tuple[Any, ...]:
    return span_of(winner).line
