"""Tuning a range: after the searches at a few of its sizes, time their best configs at many, and keep a few."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from autotune.core.shapes import ShapeRange
from autotune.db.rows import read_ranges
from autotune.db.store import Store, Writer
from autotune.plan import Observer, RangeResult, ShapeResult
from autotune.records import Candidate, RangeWinner, Series
from autotune.serve.staleness import PART_OF
from autotune.serve.winners import pieces, span_of
from autotune.tasks.definitions import definitions_of
from autotune.tasks.source import defined_in
from autotune.tuning.history import TrialHistory
from autotune.tuning.jobs import Job
from autotune.tuning.range_cover import Interval, Timings, slow_sizes
from autotune.tuning.range_probes import Group, Probes, Wanted
from autotune.tuning.range_sizes import searched_shapes, task_takes

RunJobs = Callable[[Sequence[Job], float, float], Sequence[ShapeResult]]  # the jobs, the share of each, a deadline

_EXPLORING_ROUNDS = 7
_SCOUTING_ROUNDS = (2, 3)  # after the best configs of the searched sizes have spread
_SCOUTS_IN_A_ROUND = 3
_SCOUTS_SHARE = 0.1  # of the time that is left, for each
_SCOUTED_VARIANT = 1.5  # times the best
_MOST_ROUNDS = 30
_MOST_CONFIRMED = 200_000  # sizes at which a config's legality is asked
_SECOND_CHOICE = 1.001


class RangeRun:
    """Covers one range with a few configs. jobs: those that have run, among them the range's searched shapes."""

    def __init__(self, span: ShapeRange, jobs: Sequence[Job], store: Store, run: RunJobs, observer: Observer) -> None:
        self._span, self._store, self._run, self._observer = span, store, run, observer
        shapes = searched_shapes(jobs[0].task, span)
        self._searched = searched = [job for job in jobs if job.shape in shapes]
        self._job = replace(
            searched[0],
            spaces={name: space for job in searched for name, space in job.spaces.items()},
            series={name: series for job in searched for name, series in job.series.items()},
        )
        self._timings = Timings(span, self._job.spaces)
        self._scouted: list[int] = []
        self._new_trials = 0

    def run(self, deadline: float = math.inf) -> RangeResult:
        """Past the deadline bounds are no longer refined, but every config that is kept is still checked."""
        span, timings = self._span, self._timings
        for job in self._searched:
            for trial in TrialHistory(job, self._store, retry_failed=False).trials.values():
                timings.add(job.shape[span.dim], trial)
        probes = Probes(
            timings, sorted(job.shape[span.dim] for job in self._searched), partial(task_takes, self._job.task, span)
        )
        if not self._is_settled():
            for number in range(_MOST_ROUNDS):
                explores = number < _EXPLORING_ROUNDS and time.monotonic() < deadline
                if explores and number in _SCOUTING_ROUNDS:
                    self._scout(probes, deadline)
                wanted = probes.next_round(number, explores, self._scouted)
                if not wanted and not (explores and number < max(_SCOUTING_ROUNDS)):
                    break
                self._probe(wanted)
                self._observer.range_refined(span, self._new_trials)
            self._publish(self._winners(probes))
        kept = pieces(self._own(self._held()))
        unsound = [(span.at(size), timings.trials[size][each]) for size, each in timings.late_failures()]
        is_covered = all(any(span.at(size) in piece.span for piece in kept) for size in probes.sizes)
        return RangeResult(span, kept, self._new_trials, unsound, is_covered)

    def _series(self, series: Series, size: int) -> Series:
        return replace(series, shape=self._span.at(size))

    def _best_us(self, size: int, rivals: Sequence[Series]) -> float:
        """Of this run's configs, and of those that earlier runs timed for other variants."""
        wanted = {self._series(series, size) for series in rivals}
        stored = self._store.trials(task=self._job.task.name, shape=self._span.at(size).key) if rivals else []
        return min([self._timings.best_us(size), *(t.time_us for s, t in stored if s in wanted and t.time_us)])

    def _held(self) -> list[RangeWinner]:
        """The stored intervals that overlap this range, of this device and timing mode."""
        job, span = self._job, self._span
        timings = {series.timing for series in job.series.values()}
        stored = read_ranges(self._store.path, job.task.name, job.device.key)
        return [winner for winner in stored if winner.series.timing in timings and span.overlaps(span_of(winner))]

    def _own(self, winners: Sequence[RangeWinner]) -> list[RangeWinner]:
        """Those of this run's variants, sources and toolchains."""
        ours = {self._series(series, 1) for series in self._job.series.values()}
        return [winner for winner in winners if self._series(winner.series, 1) in ours]

    def _is_settled(self) -> bool:
        """Whether the range was covered after the last trial of its searches; then a repeated command times nothing."""
        trials = [trial for trials in self._timings.trials.values() for trial in trials.values()]
        last_trial = max((trial.created_at for trial in trials), default=0)
        held = [winner for winner in self._own(self._held()) if winner.created_at >= last_trial]
        has_all = {winner.series.variant for winner in held} >= {trial.variant for trial in trials if trial.time_us}
        return bool(held) and has_all and all(winner.note == self._note(winner.series.variant) for winner in held)

    def _note(self, variant: str) -> str:
        return "; ".join(filter(None, [self._job.task.variant(variant).note, f"{PART_OF}{self._span}"]))

    def _job_at(self, size: int, variants: Collection[str], also: Sequence[Candidate] = ()) -> Job:
        return replace(
            self._job,
            shape=self._span.at(size),
            spaces={name: space for name, space in self._job.spaces.items() if name in variants},
            series={name: self._series(series, size) for name, series in self._job.series.items() if name in variants},
            defaults=(),
            is_thorough=False,
            searches=not also,
            races=False,
            also=[fitted for each in also if (fitted := self._timings.fitted(each, size))],
            follows=list(map(self._span.at, self._scouted)),
        )

    def _probe(self, wanted: Wanted) -> None:
        self._take([self._job_at(size, self._job.spaces, also) for size, also in sorted(wanted.items())], math.inf)

    def _scout(self, probes: Probes, deadline: float) -> None:
        best_us = {size: time_us for size in probes.sizes if (time_us := self._timings.best_us(size)) < math.inf}
        sizes = slow_sizes(best_us, probes.sizes - set(probes.searched), self._scouted, _SCOUTS_IN_A_ROUND)
        self._take([self._job_at(size, probes.variants_within(_SCOUTED_VARIANT, size)) for size in sizes], deadline)
        self._scouted += sizes

    def _take(self, jobs: Sequence[Job], deadline: float) -> None:
        for result in self._run(jobs, _SCOUTS_SHARE, deadline):
            self._new_trials += result.new_trials
            for trial in result.trials:
                self._timings.add(result.shape[self._span.dim], trial)

    def _winners(self, probes: Probes) -> list[RangeWinner]:
        held, now = self._held(), time.time()
        rivals = [winner.series for winner in held if winner.series.variant not in self._job.series]
        best_us = {size: self._best_us(size, rivals) for size in probes.sizes}
        kept: list[tuple[Interval, float]] = []
        for group in probes.groups:
            for interval in probes.cover(group):
                is_checked = all(
                    self._timings.time_us(interval.holder, s) < math.inf for s in probes.awkward_sizes(interval)
                )
                if is_checked and not any(_holds(other, interval) for other, _ in kept):
                    kept.append((interval, self._behind(probes, group, interval, best_us)))
        return [self._winner(interval, behind, now) for interval, behind in kept]

    def _behind(self, probes: Probes, group: Group, interval: Interval, best_us: dict[int, float]) -> float:
        """How a group's best compares with the best of all, in and around the interval."""
        around = [size for size in probes.sizes_of(group) if interval.low / 2 <= size <= interval.high * 2]
        ratios = (self._timings.best_us(size, probes.among(group)) / best_us[size] for size in around)
        behind = statistics.geometric_mean([ratio for ratio in ratios if ratio < math.inf] or [1])
        if group.variant is None:
            return behind
        return max(behind, _SECOND_CHOICE * self._behind(probes, Group(group.legal_at), interval, best_us))

    def _winner(self, interval: Interval, behind: float, now: float) -> RangeWinner:
        holder, span = interval.holder, self._span
        trial, variant = self._timings.trials[interval.high][holder], self._job.task.variant(holder.variant)
        return RangeWinner(
            self._series(self._job.series[variant.name], interval.high),
            trial.config,
            trial.time_us,
            ran=trial.ran,
            lossy=variant.lossy,
            opt_in=variant.opt_in,
            synchronises=trial.synchronises,
            note=self._note(variant.name),
            created_at=now,
            defined_in=defined_in(self._job.task),
            evidence=definitions_of(self._job.task, variant),
            dim=span.dim,
            low=interval.low,
            behind=behind,
            throughout=self._is_the_same_throughout(trial.candidate, interval),
        )

    def _is_the_same_throughout(self, candidate: Candidate, interval: Interval) -> bool:
        space, span = self._job.spaces[candidate.variant], self._span
        if space.legal is None and not space.derived:
            return True
        sizes = range(interval.low, interval.high + 1)
        differing = (size for size in sizes if space.fit(candidate.config, span.at(size)) != candidate.config)
        return len(sizes) <= _MOST_CONFIRMED and not any(task_takes(self._job.task, span, size) for size in differing)

    def _publish(self, winners: Sequence[RangeWinner]) -> None:
        """They take the place of earlier intervals, of which the parts outside this range stay."""
        span, replaced = self._span, self._own(self._held())
        with self._store.writing() as writer:
            for old in replaced:
                is_unsound = self._timings.without_derived(old.series.variant, old.config) in self._timings.unsound
                make_way(writer, old, [span_of(old) if is_unsound else span])
            for winner in winners:
                writer.put_range(winner)


def make_way(writer: Writer, old: RangeWinner, spans: Sequence[ShapeRange]) -> None:
    """Withdraw the parts of a stored interval that lie in these spans, which are in order."""
    whole = span_of(old)
    if not (spans := [span for span in spans if span.overlaps(whole)]):
        return
    writer.withdraw_range(old)
    lows, highs = [old.low, *(span.high + 1 for span in spans)], [*(span.low - 1 for span in spans), whole.high]
    for low, high in zip(lows, highs, strict=True):
        if low <= high:
            lower = replace(old, series=replace(old.series, shape=whole.at(high)), time_us=None, ran=None)
            writer.put_range(replace(old if high == whole.high else lower, low=low))


def _holds(outer: Interval, inner: Interval) -> bool:
    return outer.holder == inner.holder and outer.low <= inner.low and inner.high <= outer.high
