"""Which configs to time at which sizes of a range, round after round, until its covers stand and are checked."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from autotune.records import Candidate
from autotune.search.kernels import run_time_names
from autotune.serve.choice import is_awkward
from autotune.tuning.range_cover import Among, Interval, Timings
from autotune.tuning.range_sizes import MOST_SCANNED, first, ladder, roundest

Wanted = dict[int, list[Candidate]]

_FROM_A_SEARCH = 4
_FROM_A_NEIGHBOUR = 3
_OTHER_KERNELS = 3
_CONTENDER = 1.25  # times the best
_FOR_A_CHANGE = 1.06  # how much slower a config may be for each parameter in which it is new
_FARTHEST = 4
_WORTH_REFINING = 1.03
_FINEST = 1.03  # the ratio of two sizes
_LEAST_STAKE = math.log(1.1) * math.log(_FINEST)  # a wider gap is worth another size for a smaller loss
_WIDE = 1.3
_MOST_AT_AN_END = 6  # sizes that are checked; a task may take only round ones
_STEEP = 1.2  # the ratio of the best times at two sizes in a row
_MOST_REFINED = 10  # bounds in one round


@dataclass(frozen=True)
class Group:
    """Configs that share one cover: those that are legal at the same sizes, of any variant or of one."""

    legal_at: frozenset[int]
    variant: str | None = None


class Probes:
    """takes: whether the task takes a size."""

    def __init__(self, timings: Timings, searched: Sequence[int], takes: Callable[[int], bool]) -> None:
        self._timings, self.searched, self._takes = timings, searched, cache(takes)
        self._asked: set[tuple[Candidate, int]] = set()
        self._run_time = run_time_names([list(timings.trials[size].values()) for size in searched])
        pool = list(dict.fromkeys(each for size in searched for each in timings.ranking(size)))
        self._suits = cache(lambda size: any(self.is_legal(each, size) for each in pool))
        # A searched size takes no more trials, so the one below it stands in for it.
        below = (first(range(size - 1, timings.span.low - 1, -1), self._suits) for size in searched)
        self.sizes = ladder(timings.span, self._suits) | {*searched, *filter(None, below)}
        self._ladder = frozenset(self.sizes)
        self._varied_us: dict[tuple[Group, int], float] = {}  # the best time when a size's best config was last varied
        odd = (first(range(size + 1, timings.span.high + 1), self._suits) for size in self.sizes)
        samples = {*self.sizes, *filter(None, odd)}
        self._legal_at = cache(lambda each: frozenset(size for size in samples if self.is_legal(each, size)))
        kinds = dict.fromkeys((self._legal_at(each), each.variant) for each in pool)
        self.leading = list(dict.fromkeys(Group(legal_at) for legal_at, _ in kinds))
        # A lookup or an export may admit only some variants, so each has a cover too, from the searched sizes alone.
        self.groups = self.leading + [Group(*kind) for kind in kinds if len(timings.spaces) > 1]

    def is_legal(self, candidate: Candidate, size: int) -> bool:
        return self._takes(size) and self._timings.fitted(candidate, size) is not None

    def among(self, group: Group) -> Among:
        return lambda each: group.variant in (None, each.variant) and self._legal_at(each) == group.legal_at

    def sizes_of(self, group: Group) -> list[int]:
        members = [each for size in self.searched for each in self._timings.ranking(size, self.among(group))[:1]]
        sizes = self.searched if group.variant else self.sizes
        return [size for size in sorted(sizes) if any(self.is_legal(each, size) for each in members)]

    def cover(self, group: Group) -> list[Interval]:
        """Each interval begins and ends at a size where its config is legal."""
        found = []
        for each in self._timings.cover(self.sizes_of(group), self.among(group)):
            is_legal = partial(self.is_legal, each.holder)
            low = first(range(each.low, each.high + 1), is_legal)
            high = first(range(each.high, each.low - 1, -1), is_legal)
            found += [Interval(low, high, each.holder)] if low and high else []
        return found

    def awkward_sizes(self, interval: Interval) -> list[int]:
        """Its ends, of which the lower lies just past a round size, and in a wide one the last size but one.

        Where no rule vouches for the sizes between, also those from each end inward up to one that no tile divides.
        """
        holder, sizes = interval.holder, range(interval.low, interval.high + 1)
        is_legal = partial(self.is_legal, holder)
        inner = [first(sizes[-2:0:-1], is_legal)] if interval.high > interval.low * _WIDE else []
        for inward in () if self._timings.spaces[holder.variant].legal else (sizes, sizes[::-1]):
            for size in itertools.islice(filter(is_legal, inward[:MOST_SCANNED]), _MOST_AT_AN_END):
                inner.append(size)
                if size not in self.searched and is_awkward(size, holder.config):
                    break
        return [interval.low, interval.high, *(size for size in inner if size and size not in self.searched)]

    def variants_within(self, ratio: float, size: int) -> set[str]:
        """Those with a config that suits a size, and is that near the best there or at a searched size beside it."""
        timings = self._timings
        return {
            each.variant
            for at in [size, *_either_side(self.searched, size)]
            for each in timings.ranking(at)
            if timings.time_us(each, at) <= ratio * timings.best_us(at) and self.is_legal(each, size)
        }

    def next_round(self, number: int, explores: bool, scouted: Sequence[int]) -> Wanted:
        """Empty once there is nothing left to learn. `scouted` are sizes that have had a search without a race."""
        wishes = [self._near(group, explores and number > 0) for group in self.leading]
        wishes += [self._spread(group, scouted) for group in self.leading if explores]
        if explores and number > 0:
            for group in self.leading:
                self.sizes |= self._in_doubtful_gaps(group)
        wishes += [self._in_place_of_unsound(group, _FROM_A_SEARCH << number) for group in self.groups]
        return self._new(itertools.chain(*wishes)) or self._new(self._checks())

    def _new(self, wishes: Iterable[tuple[Candidate, int]]) -> Wanted:
        """A searched size takes no more trials: they would make its winner owe another race."""
        wanted: Wanted = defaultdict(list)
        for candidate, size in wishes:
            is_new = candidate not in self._timings.trials[size] and (candidate, size) not in self._asked
            if is_new and size not in self.searched and self.is_legal(candidate, size):
                self._asked.add((candidate, size))
                wanted[size].append(candidate)
        return wanted

    def _checks(self) -> Iterator[tuple[Candidate, int]]:
        for interval in itertools.chain(*map(self.cover, self.groups)):
            yield from ((interval.holder, size) for size in self.awkward_sizes(interval))

    def _near(self, group: Group, explores: bool) -> Iterator[tuple[Candidate, int]]:
        """At each size, what does well at the sizes on either side, and small changes to its own best."""
        sizes, among = self.sizes_of(group), self.among(group)
        sources = [size for size in sizes if self._timings.best_us(size, among) < math.inf]
        for size in (size for size in sizes if size not in self.searched):
            if size not in sources:
                beside = _either_side(sources, size)
                yield from ((each, size) for other in beside for each in self._leaders(other, among, _FROM_A_NEIGHBOUR))
            elif explores:
                beside = _either_side(sizes, size)
                handed_on = (each for other in beside for each in self._leaders(other, among, 1))
                yield from ((each, size) for each in handed_on if not self._has_a_like(each, size))
                best_us = self._timings.best_us(size, among)
                if best_us * _WORTH_REFINING < self._varied_us.get((group, size), math.inf):
                    self._varied_us[group, size] = best_us
                    yield from ((each, size) for each in self._changes(self._timings.ranking(size, among)[0], size))

    def _has_a_like(self, candidate: Candidate, size: int) -> bool:
        """Whether the size has tried it but for its switches, and found that far from the best."""
        timings = self._timings
        return any(
            timings.time_us(each, size) > _CONTENDER * timings.best_us(size) and not self._distance(each, candidate)
            for each in timings.ranking(size)
        )

    def _spread(self, group: Group, scouted: Sequence[int]) -> Iterator[tuple[Candidate, int]]:
        """At each size of the ladder, several configs from the nearest search on either side, and one from the next."""
        searches, among = sorted([*self.searched, *scouted]), self.among(group)
        leaders = {size: self._leaders(size, among, _FROM_A_SEARCH) for size in searches}
        for size in sorted(self._ladder.intersection(self.sizes_of(group))):
            nearest = _either_side(searches, size)
            further = _either_side([other for other in searches if other not in nearest], size)
            yield from ((each, size) for other in nearest for each in leaders[other])
            yield from ((each, size) for other in further for each in leaders[other][:1])

    def _leaders(self, size: int, among: Among, count: int) -> list[Candidate]:
        """Fast configs that are unlike each other, since like ones slow down at the same sizes."""
        timings = self._timings
        most_us = _CONTENDER * timings.best_us(size, among)
        rest = [each for each in timings.ranking(size, among) if timings.time_us(each, size) <= most_us]
        chosen = rest[:1]
        while len(chosen) < count:
            novelty = {each: min(self._distance(each, other) for other in chosen) for each in rest}
            if not (rest := [each for each in rest if novelty[each]]):
                break
            chosen.append(min(rest, key=lambda each: timings.time_us(each, size) / _FOR_A_CHANGE ** novelty[each]))
        return chosen

    def _distance(self, a: Candidate, b: Candidate) -> int:
        """In parameters. Configs that differ only in switches are alike at every size, so those don't count."""
        params = self._timings.spaces[a.variant].params
        changes = sum(a.config[name] != b.config.get(name) for name in params if len(params[name]) > 2)
        return min(_FARTHEST, changes + (a.variant != b.variant))

    def _changes(self, best: Candidate, size: int) -> list[Candidate]:
        """One step in one parameter, where that needs no new kernel."""
        timings, space = self._timings, self._timings.spaces[best.variant]
        free: list[Candidate] = []
        others: list[Candidate] = []
        for name, values in space.params.items():
            place = values.index(best.config[name]) if best.config[name] in values else 0
            is_free = (best.variant, name) in self._run_time
            for value in values[max(0, place - 1 - is_free) : place + 2 + is_free]:
                changed = Candidate(best.variant, {**best.config, name: value})
                if changed != best and space.canonical(changed.config, timings.span.at(size)) is not None:
                    (free if is_free else others).append(changed)

        def behind(each: Candidate) -> float:
            ratios = (timings.time_us(each, at) / timings.best_us(at) for at in _either_side(self.searched, size))
            return min((ratio for ratio in ratios if ratio < math.inf), default=math.inf)

        built = [each for each in sorted(others, key=behind) if behind(each) < math.inf]
        return [each for each in free + built[:_OTHER_KERNELS] if each not in timings.unsound]

    def _in_doubtful_gaps(self, group: Group) -> set[int]:
        """A size in each gap where much may be lost: by a change of config in the wrong place, or a step in time."""
        timings, sizes, stakes = self._timings, self.sizes_of(group), []
        holders = {size: each.holder for each in self.cover(group) for size in sizes if each.low <= size <= each.high}
        for below, above in itertools.pairwise(holders):
            loss = timings.time_us(holders[above], below) / timings.time_us(holders[below], below)
            if (rise := timings.time_us(holders[above], above) / timings.time_us(holders[below], below)) > _STEEP:
                loss = max(loss, math.sqrt(rise))
            quarter, stake = (above - below) / 4, math.log(min(loss, 2)) * math.log(above / below)
            if above > below * _FINEST and loss > _WORTH_REFINING and stake > _LEAST_STAKE:
                middle = roundest(below + quarter, above - quarter, partial(self.is_legal, holders[below]))
                stakes += [(stake, middle)] if middle else []
        return {middle for _, middle in sorted(stakes, reverse=True)[:_MOST_REFINED]}

    def _in_place_of_unsound(self, group: Group, count: int) -> Iterator[tuple[Candidate, int]]:
        """Many of the best configs may share a fault that shows only at some size, so more are tried there."""
        timings, among = self._timings, self.among(group)
        for size in [size for size, fallen in timings.late_failures() if among(fallen)][:1]:
            for ranking in (timings.ranking(searched, among) for searched in self.searched):
                if ranking and ranking[0] not in timings.trials[size]:
                    yield from ((each, size) for each in ranking[:count])


def _either_side(sizes: Sequence[int], size: int) -> list[int]:
    return [*[other for other in sizes if other < size][-1:], *[other for other in sizes if other > size][:1]]
