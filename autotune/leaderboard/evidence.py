"""The stored times of a submission's configs, and the best choice among them where shapes share a row or literal."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from autotune.core.devices import Device
from autotune.db.store import Store
from autotune.leaderboard.boards import problem_digest
from autotune.leaderboard.crashes import Crashes
from autotune.leaderboard.file_results import KINDS, FileResult
from autotune.leaderboard.literals import VARIANT_PREFIX, LeftOut, is_code_of
from autotune.leaderboard.submission import Cell, Submission
from autotune.records import FAULTS, Candidate, Config, Origin, Series, Shape, Status, Trial

_MEASURED = "measured"  # the kind of our own times


@dataclass(frozen=True)
class TimedConfig:
    """A config of the file with its time, as measured here or by the leaderboard.

    rank: orders it among the others of its shape, whose times may be of another kind.
    noise: the standard error of its time, as a share of it.
    """

    config: Config
    time_us: float
    origin: Origin
    rank: float
    noise: float = 0.0
    kind: str = _MEASURED


class Evidence:
    """The stored trials that bear on one submission on one device, each translated into a config of the file.

    They are the file's own, whatever its configs were then, and those of the built-in variants that its tables feed.
    """

    def __init__(self, submission: Submission, store: Store, device: Device, timing: str) -> None:
        self._submission, self.device, self.timing = submission, device, timing
        self._labels_left_out = cache(self._find_labels_left_out)
        self.failures, self.times = cache(self._find_failures), cache(self._find_times)
        wanted = {"task": submission.task.name, "device": device.key}
        # A config that is wrong is wrong however it was timed.
        stored = store.trials(**wanted)
        self._stored = [
            (series, trial) for series, trial in stored if series.timing == timing or trial.status in FAULTS
        ]
        self._finalists = store.finalists(**wanted, timing=timing)
        self.winners = [
            w for w in store.winners(submission.task.name) if (w.series.device, w.series.timing) == (device.key, timing)
        ]
        self.trials = [
            (series, trial, config)
            for series, trial in self._stored
            if (config := self._config(series, trial)) is not None
        ]
        scores = (s for s in store.file_scores() if (s.task, s.device) == (submission.task.name, device.key))
        files = map(FileResult.of, sorted(scores, key=lambda score: score.created_at))
        self.files = [found for file in files if (found := self._as_own(file))]

    def _as_own(self, file: FileResult) -> FileResult | None:
        found = {shape: self._own_config(file.source, shape, config) for shape, config in file.configs.items()}
        configs = {shape: config for shape, config in found.items() if config is not None}
        timed = self._submission.timed_shapes
        return replace(file, configs=configs) if timed and configs.keys() >= set(timed) else None

    @cached_property
    def crashes(self) -> Crashes:
        return Crashes(self._submission, self.files)

    @property
    def has_scores(self) -> bool:
        return self.timing == "cold" and any(file.geomean_us for file in self.files)

    @property
    def has_other_code(self) -> bool:
        own = (series for series, _ in self._stored if series.variant == self._submission.own_name)
        return any(self._labels_left_out(series.source) is None for series in own)

    @property
    def shapes(self) -> list[Shape]:
        timed = {series.shape for series, _, _ in self.trials if series.timing == self.timing}
        timed.update(self._submission.timed_shapes if self.has_scores else ())
        return sorted(timed, key=lambda shape: shape.order)

    def _find_labels_left_out(self, source: str) -> set[str] | None:
        """The literals that may have had other values under a source. None if it is of other code."""
        document, left_out = self._submission.document, LeftOut.of(source)
        if not is_code_of(document, source) or left_out.problem != problem_digest(self._submission.task):
            return None
        names, spans = left_out.all_names(document), {literal.span for literal in left_out.literals(document)}
        return {label for label, each in self._submission.literals.items() if each.owner in names or each.span in spans}

    def _config(self, series: Series, trial: Trial) -> Config | None:
        submission = self._submission
        if series.variant.startswith(VARIANT_PREFIX):
            return self._own_config(series.source, series.shape, trial.config)
        for table in submission.keyed:
            if table.feeds == series.variant and submission.reads(table, series.shape):
                row = table.from_built_in(trial.config)
                if row is not None and table.space:
                    row = table.space.fit(row, series.shape)
                return None if row is None else submission.config_of(series.shape, table, row)
        return None

    def _own_config(self, source: str, shape: Shape, config: Config) -> Config | None:
        """None unless every value that the shape uses is known, and all that is not tuned is as in the file."""
        submission, left_out = self._submission, self._labels_left_out(source)
        if left_out is None or any(key in left_out and key not in config for key in submission.labels_used_by(shape)):
            return None
        untuned = (submission.literals.keys() & config.keys()) - set(submission.tuned_labels)
        if any(config[label] != submission.literals[label].value for label in untuned):
            return None
        table, row = submission.table_of(config), submission.row_part(config)
        if row and not (table and row.keys() <= set(submission.fields_of(table))):
            return None
        return submission.config_of(shape, table, row, config)

    def _find_failures(self, shape: Shape) -> list[Config]:
        return [config for series, trial, config in self.trials if series.shape == shape and trial.status != Status.OK]

    def _find_times(self, shape: Shape) -> dict[str, list[TimedConfig]]:
        """The configs that never failed, by the kind of their times: ours first, and then the most telling."""
        found: dict[str, dict[Candidate, TimedConfig]] = {kind: {} for kind in (_MEASURED, *KINDS)}
        for series, trial, config in self.trials:
            if series.shape == shape and trial.time_us and config not in self.failures(shape):
                kind = series.toolchain if series.origin == Origin.LEADERBOARD else _MEASURED
                noise = _standard_error(trial.samples_us) / trial.time_us
                timed = TimedConfig(config, trial.time_us, series.origin, trial.time_us, noise, kind)
                found.setdefault(kind, {})[Candidate("", config)] = timed
        return {kind: list(times.values()) for kind, times in found.items() if times}

    def may_export(self, shape: Shape, config: Config) -> bool:
        is_unsound = config in self.failures(shape) or self.crashes.suspects(shape, config)
        return not is_unsound and not self._has_idle_row(config, shape)

    def raced(self, shape: Shape, is_shared: bool) -> list[TimedConfig]:
        """Our own times that are fit for export."""
        raced: Iterable[tuple[Series, Trial]] = self._finalists
        if not is_shared:  # the race has already weighed the incumbent against the noise
            won = (w for w in self.winners if w.series.origin == Origin.MEASURED)
            raced = [(w.series, Trial(w.series.variant, w.config, Status.OK, w.time_us)) for w in won]
        latest = {
            Candidate("", config): TimedConfig(config, trial.time_us, series.origin, trial.time_us)
            for series, trial in raced
            if series.shape == shape and trial.time_us
            if (config := self._config(series, trial)) is not None and self.may_export(shape, config)
        }
        return list(latest.values())

    def reported(self, shape: Shape) -> list[list[TimedConfig]]:
        """The leaderboard's times, by kind. First are the kinds that have the file's own config."""
        own, kinds = self._submission.current(shape), self.times(shape).items()
        found = [times for kind, times in kinds if kind != _MEASURED]
        return sorted(found, key=lambda times: not any(each.config == own for each in times))

    def _has_idle_row(self, config: Config, shape: Shape) -> bool:
        """Whether it changes a row that the shape never reads, so that its time differs by noise alone."""
        submission, table = self._submission, self._submission.table_of(config)
        is_idle = table is not None and not submission.reads(table, shape)
        return is_idle and submission.row_part(config) != submission.row_part(submission.current(shape))


def _standard_error(samples: Sequence[float]) -> float:
    """A leaderboard's result is kept as three samples."""
    return statistics.stdev(samples) / math.sqrt(max(1, len(samples) // 3)) if len(samples) > 1 else 0.0


def comparable(kinds: Sequence[Sequence[TimedConfig]]) -> list[TimedConfig]:
    """The configs of the first kind of time, and those of others that can be ranked with them.

    Times of two kinds are never compared. A config is ranked by its ratio to one that has a time of its kind and a rank
    already. Of several such, the least flattering counts, so that it never comes before one that it has lost to.
    """
    ranked = {Candidate("", each.config): each for times in kinds[:1] for each in times}
    for times in [*kinds[1:]] * 2:  # one kind may be the way to another
        by_config = {Candidate("", each.config): each for each in times}
        scales = [ranked[key].rank / each.time_us for key, each in by_config.items() if key in ranked]
        for key, each in by_config.items() if scales else ():
            ranked.setdefault(key, replace(each, rank=each.time_us * max(scales)))
    return list(ranked.values())


Options = Mapping[Shape, Sequence[TimedConfig]]
_INCUMBENT_EDGE = math.log(1.01)  # for each shape: a shared value changes only for more than noise


def cells_of(submission: Submission, shape: Shape) -> set[Cell]:
    """The rows, constants and literals that decide what runs for a shape."""
    cells = {(label, ()) for label in submission.labels_used_by(shape)}
    tables = (table for table in submission.tables if not table.key or submission.reads(table, shape))
    return cells | {(table.name, table.key_of(shape)) for table in tables}


def shared_cells(submission: Submission, shapes: Sequence[Shape]) -> set[Cell]:
    users = Counter(cell for shape in shapes for cell in cells_of(submission, shape))
    return {cell for cell, count in users.items() if count > 1}


def groups_of(submission: Submission, shapes: Sequence[Shape], besides: Set[Cell] = frozenset()) -> list[list[Shape]]:
    """The shapes in groups, such that no two groups share a cell other than `besides`."""
    groups: list[tuple[set[Cell], list[Shape]]] = []
    for shape in shapes:
        cells = cells_of(submission, shape) - besides
        joined = [group for group in groups if group[0] & cells]
        groups = [group for group in groups if not group[0] & cells]
        groups.append(
            (cells.union(*(group[0] for group in joined)), [*(s for group in joined for s in group[1]), shape])
        )
    return [sorted(members, key=shapes.index) for _, members in groups]


def with_siblings(submission: Submission, shapes: Sequence[Shape]) -> list[Shape]:
    """These shapes, and the board's that share a cell with one. A cell that all of them share brings in none."""
    timed = submission.timed_shapes
    universal = set.intersection(*(cells_of(submission, shape) for shape in timed)) if timed else set()
    groups = (group for group in groups_of(submission, timed, universal) if set(group) & set(shapes))
    return list(dict.fromkeys([*shapes, *(shape for group in groups for shape in group)]))


def best_together(submission: Submission, options: Options) -> dict[Shape, TimedConfig] | None:
    """A config for each shape, with the least geometric mean of times among those that agree on shared cells."""
    shapes = list(options)
    shared = shared_cells(submission, shapes)

    def shared_values(config: Config, shape: Shape) -> dict[Cell, Any]:
        edits = submission.edits(config, shape)
        return {cell: _frozen(edits.get(cell)) for cell in cells_of(submission, shape) & shared}

    # For each set of values that later shapes must agree with, the best choice so far.
    best: dict[frozenset[tuple[Cell, Any]], tuple[float, dict[Shape, TimedConfig]]] = {frozenset(): (0.0, {})}
    for index, shape in enumerate(shapes):
        later = set().union(*(cells_of(submission, other) for other in shapes[index + 1 :]))
        own, earlier, best = shared_values(submission.current(shape), shape), best, {}
        for timed in options[shape]:
            values = shared_values(timed.config, shape)
            is_incumbent = timed.origin == Origin.MEASURED and bool(values) and values == own
            cost = math.log(timed.rank) - _INCUMBENT_EDGE * is_incumbent
            for agreed, (total, chosen) in earlier.items():
                if all(values.get(cell, value) == value for cell, value in agreed):
                    key = frozenset(item for item in (*agreed, *values.items()) if item[0] in later)
                    if key not in best or total + cost < best[key][0]:
                        best[key] = (total + cost, {**chosen, shape: timed})
    return best[frozenset()][1] if best else None


def _frozen(value: Any) -> str:
    return repr(sorted(value.items()) if isinstance(value, dict) else value)
