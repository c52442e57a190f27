"""Searching a kernel's own list of configs, where it is too long to walk. Standard library only."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

from autotune.records import Candidate, Config, Status, Trial
from autotune.tasks.triton_kernel import VARIANT, tile_of, tiles_of

_WALKED = 8  # a list that is no longer is tried whole
_WALKED_IF_PICKED = 64  # with about one config for each tile, a search would skip few, and blindly
_FEWEST_OPENERS, _MOST_OPENERS = 4, 20
_USUAL_WARPS = 4
_NEAR_BEST = 1.3  # a config this close may yet win with other options
_NEAREST = 4  # for a config of a hand-picked list, from which the others differ in several ways


def area_of(config: Config) -> int:
    return math.prod(size for size in tiles_of(config).values() if type(size) is int and size > 0)


def _rank(value: Any) -> tuple[bool, Any]:
    return (True, value) if isinstance(value, int | float) else (False, repr(value))


class ListSearch:
    """It opens with one config of each tile, and then steps from the best few. It keeps no state.

    ranked: the list, with one config of each tile first, and then another of each.
    opening: those that vote on the right answer, and are timed first.
    """

    def __init__(self, listed: Sequence[Config]) -> None:
        candidates = list(dict.fromkeys(Candidate(VARIANT, config) for config in listed))
        self._tiles = {each: tile_of(each.config) for each in candidates}
        by_tile: dict[str, list[Candidate]] = {}
        stages = statistics.median_low(config.get("num_stages") or 0 for config in listed)
        for each in sorted(random.Random(0).sample(candidates, len(candidates)), key=lambda c: _oddness(c, stages)):
            by_tile.setdefault(self._tiles[each], []).append(each)
        # The smallest tile drops no tail, and the largest may hold a whole row. Neighbours would share their faults.
        smallest, *others = sorted(by_tile.values(), key=lambda group: area_of(group[0].config))
        groups = [smallest, *others[-1:], *random.Random(0).sample(others[:-1], len(others[:-1]))]
        self.ranked = [each for turn in zip_longest(*groups) for each in turn if each]
        self._is_walked = len(candidates) <= max(_WALKED, min(_WALKED_IF_PICKED, 2 * len(groups)))
        self.opening = self.ranked[: min(max(len(groups), _FEWEST_OPENERS), _MOST_OPENERS)]

    @cached_property
    def _places(self) -> dict[Candidate, list[int]]:
        """For each config, where each of its values ranks among the list's."""
        names = dict.fromkeys(name for each in self._tiles for name in each.config)
        levels = {name: sorted({_rank(each.config.get(name)) for each in self._tiles}) for name in names}
        return {each: [levels[name].index(_rank(each.config.get(name))) for name in names] for each in self._tiles}

    def _steps(self, centre: Candidate, reach: float) -> list[Candidate]:
        """The configs that differ from it in one value, by at most so many levels; with too few, its nearest too."""
        gaps = {
            each: [abs(a - b) for a, b in zip(place, self._places[centre], strict=True) if a != b]
            for each, place in self._places.items()
            if each != centre
        }
        nearest = sorted(gaps, key=lambda each: (sum(gaps[each]), len(gaps[each])))
        in_line = [each for each in nearest if len(gaps[each]) == 1 and gaps[each][0] <= reach]
        return in_line if len(in_line) >= _NEAREST else list(dict.fromkeys([*in_line, *nearest[:_NEAREST]]))

    def likely(self) -> list[Candidate]:
        """The opening, and then those that the search may well want next."""
        return self.ranked[: len(self.opening) * (1 + _NEAREST)]

    def next_round(self, trials: Mapping[Candidate, Trial], most_leaders: int) -> list[Candidate]:
        """Empty once the leaders have no untried steps."""
        tried = [trials[each] for each in self.ranked if each in trials]
        times = {trial.candidate: trial.time_us for trial in tried if trial.time_us}
        # Where one config is wrong, others may be, and what is known to be wrong is never served.
        is_suspect = any(trial.status == Status.WRONG_RESULT for trial in tried)
        if is_suspect or self._is_walked or (not times and all(each in trials for each in self.opening)):
            return [each for each in self.ranked if each not in trials]
        wanted, passed = list(self.opening), {self._tiles[each] for each in times}
        for each in self.opening:  # the fastest configs often lie just inside a limit
            if each in trials and self._tiles[each] not in passed:
                wanted += [step for step in self._steps(each, reach=1) if self._tiles[step] == self._tiles[each]]
        leaders: dict[object, Candidate] = {}
        for each in sorted(times, key=times.__getitem__):
            if times[each] <= _NEAR_BEST * min(times.values()):
                leaders.setdefault((self._tiles[each], each.config.get("num_warps")), each)
        for place, leader in enumerate(list(leaders.values())[:most_leaders]):
            wanted += self._steps(leader, reach=1 if place else math.inf)
        return [each for each in dict.fromkeys(wanted) if each not in trials]


def _oddness(candidate: Candidate, stages: int) -> float:
    config = candidate.config
    warps = abs(math.log2((config.get("num_warps") or _USUAL_WARPS) / _USUAL_WARPS))
    return warps + 1.1 * abs((config.get("num_stages") or 0) - stages)
