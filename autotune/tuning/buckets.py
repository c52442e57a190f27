"""Tuning sizes in *buckets*, each of which gets one config that is right and no slower than the default throughout.

A few sizes are searched. Each other bucket starts from their best configs. The best of a bucket are then checked and
timed at its other sizes, and those that are *cleared* so race the default.
"""

import itertools
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.core.shapes import ShapeRange
from autotune.db.rows import read_ranges
from autotune.errors import InputError
from autotune.plan import ShapeResult
from autotune.records import Candidate, Config, RangeWinner, Shape, Trial, Winner
from autotune.serve.choice import is_awkward
from autotune.serve.failures import is_fault
from autotune.serve.winners import span_of
from autotune.tasks.triton_kernel import tile_of
from autotune.tuning.jobs import Job, ReadyJob
from autotune.tuning.race import is_twin
from autotune.tuning.ranges import make_way
from autotune.tuning.running import Run

_SMALLEST_TILE = 16  # smaller sizes fill one tile, and so mostly want the same config
_MOST_AT_AN_END = 6
_SEARCHES_APART = 2  # doublings
_SEARCH_SHARE = 0.55  # of the seconds
_FROM_A_SEARCH = 3
_CLEARING_ROUNDS = (2, 4, 8, 16)  # how many configs each tries, in the buckets that have none yet
_ROUNDS_WHEN_LATE = 2
_MOST_SHARED = 6
_GAIN = 0.99  # times the default, where a bucket is timed
_NO_SLOWER = 1.01  # at its other sizes
_CLEAR_GAIN = 0.98


@dataclass(eq=False)
class Bucket:
    """Sizes that share a config.

    calls: by size, how often the program has made one. A bucket between two others may have none.
    checks: its ends and its awkward sizes. Unless all are `usable`, it is served only at the sizes of its calls.
    shared: equal for buckets that must have the same config in their library's files.
    ratios: for each config that was tried throughout, its time over the default's at the sizes where it passed.
    """

    low: int
    high: int
    calls: dict[int, int]
    checks: Sequence[int] = ()
    shared: Hashable | None = None
    timed: int = field(init=False)  # where it is searched and raced
    ratios: dict[Candidate, dict[int, float]] = field(default_factory=dict)
    usable: list[int] = field(default_factory=list)
    winner: Winner | None = None
    ranges: list[RangeWinner] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.timed = max(self.calls, key=lambda size: size * self.calls[size], default=self.high)

    @property
    def is_spanned(self) -> bool:
        return {self.low, self.high, *self.checks} <= {*self.usable}

    def cleared(self, at: Iterable[int]) -> list[Candidate]:
        """At all these sizes, where they are usable. The fastest first."""
        sizes = {self.timed, *at} & {*self.usable}
        found = (candidate for candidate, ratios in self.ratios.items() if sizes <= ratios.keys())
        return sorted(found, key=lambda candidate: self.ratios[candidate][self.timed])


def _checks(low: int, high: int, tiles: Mapping[str, int]) -> list[int]:
    """Both ends, and from each the nearest size that no tile divides."""
    sizes = range(low, high + 1)
    inward = (itertools.islice(order, _MOST_AT_AN_END) for order in (sizes, sizes[::-1]))
    awkward = (next((size for size in order if is_awkward(size, tiles)), low) for order in inward)
    return sorted({low, high, *awkward})


def buckets_of(
    calls: Mapping[int, int], bounds: Sequence[int], low: int, high: int, tiles: Mapping[str, int]
) -> list[Bucket]:
    """From `low` to `high`, cut after each of the bounds. calls: how many the program has made of each size."""
    ends = [*sorted({bound for bound in bounds if low <= bound < high}), high]
    spans = zip([low, *(end + 1 for end in ends)], ends, strict=False)
    return [
        Bucket(first, last, {n: calls[n] for n in calls if first <= n <= last}, _checks(first, last, tiles))
        for first, last in spans
    ]


class BucketedLine:
    """One variant's shapes that differ in one dim. A job's first default is the config to beat at its size."""

    dim: str
    buckets: Sequence[Bucket] = ()
    most_searched = 4  # sizes
    short_search = 14  # trials, at each of the others

    def __init__(self) -> None:
        self.trials: dict[int, dict[Candidate, Trial]] = {}
        self.new_trials = 0
        self.errors: list[str] = []

    def job_at(self, size: int) -> Job | None:
        """None for a size at which nothing can be checked. It may have to wait."""
        raise NotImplementedError

    def will_try(self, size: int, candidates: Sequence[Candidate]) -> None:
        """So that they can be compiled."""

    def objections(self, size: int, trial: Trial) -> Sequence[Trial]:
        """The failures that further checks find in a config which has passed its trial."""
        return ()

    def earlier(self, bucket: Bucket) -> Sequence[Winner]:
        """The stored winners that are served in it now."""
        return ()

    def evidence(self, bucket: Bucket, cleared: Sequence[Candidate]) -> Config | None:
        """To store with a bucket's winners."""


def searched_sizes(buckets: Sequence[Bucket], most: int = BucketedLine.most_searched) -> list[int]:
    """Of those that the program has used, both ends, and then whichever lies farthest from the others."""
    sizes = sorted(bucket.timed for bucket in buckets if bucket.calls)
    if len(sizes) <= most:
        return sizes
    chosen = {max((size for size in sizes if size <= _SMALLEST_TILE), default=sizes[0]), sizes[-1]}

    def gap(size: int) -> float:
        return min(abs(math.log2(max(size, _SMALLEST_TILE) / max(other, _SMALLEST_TILE))) for other in chosen)

    while len(chosen) < most and gap(farthest := max(sizes, key=gap)) >= _SEARCHES_APART:
        chosen.add(farthest)
    return sorted(chosen)


def carried(config: Config, job: Job) -> Candidate | None:
    """A config of another size, with what is derived or missing taken from this one."""
    default = job.defaults[0]
    space = job.spaces[default.variant]
    fitted = space.fit({name: config.get(name, default.config[name]) for name in space.params}, job.shape)
    return None if fitted is None else Candidate(default.variant, fitted)


_Place = tuple[BucketedLine, Bucket]


class BucketRun:
    """Takes all its lines through each stage together, so that the compile workers are never idle for long."""

    def __init__(self, run: Run, deadline: float) -> None:
        self._run, self._deadline = run, deadline
        self._lines: list[BucketedLine] = []

    @property
    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def _places(self) -> list[_Place]:
        return [(line, bucket) for line in self._lines for bucket in line.buckets if bucket.timed in line.trials]

    def tune(self, lines: Iterable[BucketedLine], count: int) -> None:
        """The lines are asked for one at a time. Past the deadline, what has been found is still checked and raced."""
        now = time.monotonic()
        self._take(self._searches(lines, count), now + (self._deadline - now) * _SEARCH_SHARE)
        self._take(self._other_buckets(), self._deadline, "The other buckets", may_retry=True)
        for number, wanted in enumerate(_CLEARING_ROUNDS):
            if number < _ROUNDS_WHEN_LATE or not self._is_late:
                due = {place: found for place in self._places if (found := self._next_to_clear(*place, wanted))}
                self._clear(due, "Checks within the buckets", may_retry=not number)
        self._clear(self._shared_configs(), "Checks where buckets share a row", needs_all=True)
        self._race()

    def _take(
        self, jobs: Iterable[tuple[BucketedLine, Job, float]], deadline: float, stage: str = "", may_retry: bool = False
    ) -> list[tuple[BucketedLine, ShapeResult]]:
        """Jobs with their shares of the time. Those of a named stage are not shown one by one."""
        lines = []

        def ready() -> Iterator[ReadyJob]:
            for line, job, share in jobs:
                try:
                    made = self._run.ready(job, share)
                except InputError as error:
                    line.errors.append(str(error).splitlines()[0])
                    continue
                lines.append(line)
                yield made

        run = self._run
        results = run.tune_quietly(ready(), deadline, may_retry) if stage else run.tune(ready(), deadline)
        for line, result in zip(lines, results, strict=True):
            line.trials[result.shape[line.dim]] = {trial.candidate: trial for trial in result.trials}
            line.new_trials += result.new_trials
        if stage and (new_trials := sum(result.new_trials for result in results)):
            run.observer.buckets_refined(stage, new_trials)
        return list(zip(lines, results, strict=True))

    def _searches(self, lines: Iterable[BucketedLine], count: int) -> Iterator[tuple[BucketedLine, Job, float]]:
        searched: list[Job] = []
        for done, line in enumerate(lines):
            if self._is_late and self._lines:
                return
            self._lines.append(line)
            sizes = searched_sizes(line.buckets, line.most_searched)
            for left, size in zip(range(len(sizes), 0, -1), sizes, strict=True):
                if job := line.job_at(size):
                    follows = [each.shape for each in searched if each.task.name == job.task.name]
                    searched.append(job)
                    share = 1 / (left + max(0, count - done - 1) * len(sizes))
                    yield line, replace(job, races=False, follows=follows), share

    def _ranking(self, line: BucketedLine, size: int) -> list[Trial]:
        """The fastest first, without those that make the same launches as a faster one."""
        distinct: dict[object, Trial] = {}
        for trial in sorted(line.trials.get(size, {}).values(), key=lambda trial: trial.time_us or math.inf):
            distinct.setdefault(trial.trace or trial.candidate, trial)
        return [trial for trial in distinct.values() if trial.time_us]

    def _leaders(self, line: BucketedLine, size: int) -> list[Config]:
        """Of unlike tiles, since like ones slow down at the same sizes."""
        by_tile: dict[str, Config] = {}
        for trial in self._ranking(line, size):
            by_tile.setdefault(tile_of(trial.config), trial.config)
        return list(by_tile.values())[:_FROM_A_SEARCH]

    def _other_buckets(self) -> Iterator[tuple[BucketedLine, Job, float]]:
        waiting = [(line, bucket, sorted(line.trials)) for line in self._lines for bucket in line.buckets]
        for done, (line, bucket, searched) in enumerate(waiting):
            if (bucket.calls or not self._is_late) and searched and (job := line.job_at(size := bucket.timed)):
                beside = [
                    *[each for each in searched if each < size][-1:],
                    *[each for each in searched if each > size][:1],
                ]
                configs = [each for other in beside if size not in searched for each in self._leaders(line, other)]
                also = [
                    *job.defaults,
                    *self._earlier(line, bucket),
                    *filter(None, (carried(config, job) for config in configs)),
                ]
                searches = bool(bucket.calls) and size not in searched and not self._is_late
                follows = [Shape(job.shape | {line.dim: each}) for each in beside]
                job = replace(
                    job, also=also, races=False, searches=searches, most_trials=line.short_search, follows=follows
                )
                yield line, job, _SEARCH_SHARE / (len(waiting) - done)

    @staticmethod
    def _earlier(line: BucketedLine, bucket: Bucket) -> list[Candidate]:
        job = line.job_at(bucket.timed)
        return [each for winner in line.earlier(bucket) if job and (each := carried(winner.config, job))]

    def _unsound(self, line: BucketedLine, job: Job) -> list[Config]:
        """A wrong result or a fault at one size may come again at any size that was not tried."""
        (ours,) = job.series.values()
        span = ShapeRange(Shape(job.shape | {line.dim: 1 << 62}), line.dim, 0)
        failures = self._run.store.failures(task=ours.task, device=ours.device)
        alike = (trial for series, trial in failures if series.source == ours.source and series.shape in span)
        return [trial.config for trial in alike if is_fault(trial) and not trial.is_doubt]

    def _next_to_clear(self, line: BucketedLine, bucket: Bucket, count: int) -> list[Candidate]:
        job, trials = line.job_at(bucket.timed), line.trials[bucket.timed]
        assert job
        default = trials.get(job.defaults[0])
        if not (default and default.time_us):
            return []
        unsound = {carried(config, job) for config in self._unsound(line, job)}
        bucket.ratios |= {each: {} for each in bucket.ratios if each in unsound}
        if bucket.cleared(bucket.usable):
            return []
        earlier = map(trials.get, self._earlier(line, bucket))
        faster = [each for each in self._ranking(line, bucket.timed) if (each.time_us or 0) < default.time_us * _GAIN]
        failed_tiles = {tile_of(each.config) for each in (*bucket.ratios, *unsound) if each}
        faster.sort(key=lambda trial: bool(bucket.ratios) and tile_of(trial.config) in failed_tiles)

        def new(found: Iterable[Trial | None]) -> list[Candidate]:
            passed = (each.candidate for each in found if each and each.time_us and not is_twin(each, default))
            return [each for each in passed if each not in bucket.ratios and each not in unsound]

        return list(dict.fromkeys([*new(earlier), *new(faster)[:count]]))

    def _shared_configs(self) -> dict[_Place, list[Candidate]]:
        """Buckets that share a row try each other's best, the heaviest first."""
        groups: dict[Hashable, list[_Place]] = {}
        for line, bucket in self._places:
            groups.setdefault(bucket.shared or bucket, []).append((line, bucket))
        wanted = {}
        for places in (places for places in groups.values() if len(places) > 1 and not self._is_late):
            heaviest = sorted((bucket for _, bucket in places), key=lambda each: -each.timed * sum(each.calls.values()))
            bests = dict.fromkeys(best for bucket in heaviest for best in bucket.cleared(bucket.usable)[:1])
            for line, bucket in places:
                job = line.job_at(bucket.timed)
                fitting = (each for each in list(bests)[:_MOST_SHARED] if job and carried(each.config, job) == each)
                wanted[line, bucket] = [each for each in fitting if each not in bucket.ratios]
        return {place: candidates for place, candidates in wanted.items() if candidates}

    def _clear(
        self, wanted: dict[_Place, list[Candidate]], stage: str, may_retry: bool = False, needs_all: bool = False
    ) -> None:
        probes = []
        for (line, bucket), candidates in wanted.items():
            sizes = dict.fromkeys([bucket.timed, *bucket.calls, *bucket.checks])
            jobs = {size: job for size in sizes if (job := line.job_at(size))}
            bucket.usable = list(jobs)
            for size, job in jobs.items():
                also = [*job.defaults, *filter(None, (carried(each.config, job) for each in candidates))]
                if new := [each for each in also if each not in line.trials.get(size, ())]:
                    line.will_try(size, new)
                    probes.append((line, replace(job, also=also, races=False, searches=False), 1.0))
        self._take(probes, math.inf, stage, may_retry)
        for (line, bucket), candidates in wanted.items():
            timed = {each: self._no_slower(line, bucket, each) for each in candidates}
            served = self._earlier(line, bucket)
            has_one = False
            for each in sorted(timed, key=lambda each: (-len(timed[each]), math.prod(timed[each].values()))):
                if needs_all or not has_one or each in served:  # further checks are dear, and one config will do
                    bucket.ratios[each] = self._unopposed(line, bucket, each, timed[each])
                    has_one = has_one or each in bucket.cleared(bucket.usable)

    @staticmethod
    def _trial_of(line: BucketedLine, size: int, candidate: Candidate | None) -> Trial | None:
        """With no candidate, the default's."""
        job = line.job_at(size)
        assert job
        here = carried(candidate.config, job) if candidate else job.defaults[0]
        return line.trials.get(size, {}).get(here) if here else None

    def _no_slower(self, line: BucketedLine, bucket: Bucket, candidate: Candidate) -> dict[int, float]:
        """Its time over the default's, at the sizes where it has passed its trial and is no slower."""
        found = {}
        for size in bucket.usable:
            ours, default = (self._trial_of(line, size, each) for each in (candidate, None))
            if ours and default and ours.time_us and default.time_us and ours.time_us <= default.time_us * _NO_SLOWER:
                found[size] = ours.time_us / default.time_us
        return found if bucket.timed in found else {}

    def _unopposed(
        self, line: BucketedLine, bucket: Bucket, candidate: Candidate, ratios: dict[int, float]
    ) -> dict[int, float]:
        """Those of the sizes at which it passes the further checks too. None of them, if it is wrong at one."""
        for size in list(ratios):
            job, trial = line.job_at(size), self._trial_of(line, size, candidate)
            assert job and trial
            if objections := line.objections(size, trial):
                self._run.history(job).record(*objections)
                line.trials[size] |= {each.candidate: each for each in objections}
                del ratios[size]
                if size == bucket.timed or not all(each.is_doubt for each in objections):
                    return {}
        return ratios

    def _race(self) -> None:
        places, jobs = {}, []
        for line, bucket in self._places:
            job = line.job_at(bucket.timed)
            assert job
            unsound = {carried(config, job) for config in self._unsound(line, job)}
            bucket.ratios = {each: ratios for each, ratios in bucket.ratios.items() if each not in unsound}
            bucket.usable = bucket.usable or [bucket.timed]
            default = line.trials[bucket.timed].get(job.defaults[0])
            if default and default.time_us:
                entrants = [*job.defaults, *bucket.cleared(bucket.usable)[:2], *bucket.cleared(())[:1]]
                entrants += [each for each in self._earlier(line, bucket) if each in bucket.cleared(())]
                places[line, bucket.timed] = bucket
                jobs.append((line, replace(job, searches=False, entrants=list(dict.fromkeys(entrants))), 1.0))
            else:
                why = default.error.partition("\n")[0] if default else "it gets no verdict"
                line.errors.append(f"the library's own config fails: {why}")
        for line, result in self._take(jobs, self._deadline, "The races"):
            places[line, result.shape[line.dim]].winner = result.winner
        for line in self._lines:
            if won := [bucket for bucket in line.buckets if bucket.winner]:
                for bucket in won:
                    self._conclude(line, bucket)
                self._publish(line, won)

    def _conclude(self, line: BucketedLine, bucket: Bucket) -> None:
        """The winner is served where it was raced. The bucket's other sizes need a config that is cleared there."""
        winner, job = bucket.winner, line.job_at(bucket.timed)
        assert winner and job
        passed = [each for each in bucket.cleared(bucket.usable) if line.trials[bucket.timed][each].time_us]
        won = Candidate(winner.series.variant, winner.config)
        bucket.winner = replace(winner, evidence=line.evidence(bucket, passed))
        if won == job.defaults[0]:
            return
        gaining = [each for each in passed if bucket.ratios[each][bucket.timed] < _CLEAR_GAIN]
        holder = won if won in passed or not gaining else gaining[0]
        is_whole = bucket.is_spanned and holder in passed
        others = [size for size in bucket.calls if size != bucket.timed and size in bucket.ratios[holder]]
        for low, high in [(bucket.low, bucket.high)] if is_whole else [(size, size) for size in others]:
            top, trial = line.job_at(high), self._trial_of(line, high, holder)
            assert top and trial
            labels: dict[str, Any] = {"evidence": bucket.winner.evidence, "ran": trial.ran, "dim": line.dim, "low": low}
            if (low, high) != (bucket.timed, bucket.timed):
                bucket.ranges.append(RangeWinner(top.series[trial.variant], trial.config, trial.time_us, **labels))

    def _publish(self, line: BucketedLine, buckets: Sequence[Bucket]) -> None:
        """In the place of what earlier runs found in these buckets, and of what has now been found wrong in any."""
        job = line.job_at(buckets[0].timed)
        assert job
        (ours,), unsound = job.series.values(), self._unsound(line, job)

        def is_alike(winner: Winner) -> bool:
            return replace(winner.series, shape=Shape(winner.series.shape | {line.dim: job.shape[line.dim]})) == ours

        def is_unsound(winner: Winner) -> bool:
            return carried(winner.config, job) in (carried(config, job) for config in unsound)

        ranges = [each for each in read_ranges(self._run.path, ours.task, ours.device) if is_alike(each)]
        singles = [each for each in self._run.store.winners(ours.task, ours.device) if is_alike(each)]
        with self._run.store.writing() as writer:
            for old in singles:
                size = old.series.shape[line.dim]
                if is_unsound(old) or any(each.low <= size <= each.high and each.ranges for each in buckets):
                    writer.withdraw_winner(old.series, old.config)
            for old in ranges:
                spans = [span_of(old).between(each.low, each.high) for each in buckets]
                make_way(writer, old, [span_of(old)] if is_unsound(old) else spans)
            for bucket in buckets:
                assert bucket.winner
                writer.put_winner(bucket.winner)
                for each in bucket.ranges:
                    writer.put_range(each)
