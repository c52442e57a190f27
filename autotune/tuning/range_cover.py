"""Covering a range with few configs, from their times at some of its sizes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from autotune.core.shapes import ShapeRange
from autotune.records import FAULTS, Candidate, Config, Status, Trial
from autotune.spaces.space import Space

Among = Callable[[Candidate], bool]

# A loss is the logarithm of a config's time over the best one's, summed over the doublings of the size.
_CHANGE_OF_CONFIG = 0.02
_LARGE_LOSS = 0.05  # beyond it a loss counts by its square, so that no size is left far behind
_NARROWEST = 0.15  # doublings
_NO_CONFIG = 1e9
_WORTH_A_SEARCH = 1.08
_APART = 1.2  # the ratio of two sizes that are searched for this reason


@dataclass(frozen=True)
class Interval:
    """Sizes from `low` to `high`, and the config that serves them."""

    low: int
    high: int
    holder: Candidate


class Timings:
    """What became of configs at the sizes of a range. Here a config is without its derived parameters."""

    def __init__(self, span: ShapeRange, spaces: Mapping[str, Space]) -> None:
        self.span, self.spaces = span, spaces
        self.trials: dict[int, dict[Candidate, Trial]] = defaultdict(dict)
        # A wrong result or a fault at one size may come again at any size that was not tried.
        self.unsound: set[Candidate] = set()
        self._failed_at: dict[Candidate, set[int]] = defaultdict(set)
        self._ranked: dict[int, list[Candidate]] = {}
        self.fitted = cache(self._fitted)

    def _fitted(self, candidate: Candidate, size: int) -> Candidate | None:
        config = self.spaces[candidate.variant].fit(candidate.config, self.span.at(size))
        return None if config is None else Candidate(candidate.variant, config)

    def without_derived(self, variant: str, config: Config) -> Candidate:
        return Candidate(
            variant, {name: value for name, value in config.items() if name in self.spaces[variant].params}
        )

    def add(self, size: int, trial: Trial) -> None:
        candidate = self.without_derived(trial.variant, trial.config)
        self.trials[size][candidate] = trial
        self._ranked.clear()
        if trial.status in FAULTS:
            self.unsound.add(candidate)
        if trial.status != Status.OK:
            self._failed_at[candidate].add(size)

    def late_failures(self) -> list[tuple[int, Candidate]]:
        """Each unsound config that passed at some size, with a size at which it did not."""
        passed = {
            each for trials in self.trials.values() for each in self.unsound & trials.keys() if trials[each].time_us
        }
        return sorted(((min(self._failed_at[each]), each) for each in passed), key=lambda pair: (pair[0], pair[1].key))

    def time_us(self, candidate: Candidate, size: int) -> float:
        trial = None if candidate in self.unsound else self.trials[size].get(candidate)
        return (trial and trial.time_us) or math.inf

    def best_us(self, size: int, among: Among = bool) -> float:
        best = next(filter(among, self._all_ranked(size)), None)
        return self.time_us(best, size) if best else math.inf

    def ranking(self, size: int, among: Among = bool) -> list[Candidate]:
        """The sound configs that were timed at a size, fastest first."""
        return list(filter(among, self._all_ranked(size)))

    def _all_ranked(self, size: int) -> list[Candidate]:
        if size not in self._ranked:
            timed = (each for each in self.trials[size] if self.time_us(each, size) < math.inf)
            self._ranked[size] = sorted(timed, key=lambda each: (self.time_us(each, size), each.variant, each.key))
        return self._ranked[size]

    def cover(self, sizes: Sequence[int], among: Among) -> list[Interval]:
        """The intervals that lose the least, when each change of config has a price.

        The sizes between two of `sizes` go with the larger: a config does no worse there, whereas that of the
        smaller may need one more tile or wave from the very next size.
        """
        # For each holder of the latest size, the least loss of a cover that ends so, and its holders.
        paths: dict[Candidate | None, tuple[float, list[Candidate | None]]] = {None: (0.0, [])}
        lows = [self.span.low, *(size + 1 for size in sizes[:-1])]
        highs = [*sizes[:-1], self.span.high]
        for low, size, high in zip(lows, sizes, highs, strict=False):
            least, holders = min(paths.values(), key=lambda path: path[0])
            changed = least + _CHANGE_OF_CONFIG, holders
            earlier, paths = paths, {}
            for holder, loss in self._losses(low, size, high, among).items():
                so_far, holders = min(earlier.get(holder, changed), changed, key=lambda path: path[0])
                paths[holder] = so_far + loss, [*holders, holder]
        steps = zip(min(paths.values(), key=lambda path: path[0])[1], lows, highs, strict=False)
        runs = ((holder, list(run)) for holder, run in itertools.groupby(steps, key=lambda step: step[0]))
        return [Interval(run[0][1], run[-1][2], holder) for holder, run in runs if holder]

    def _losses(self, low: int, size: int, high: int, among: Among) -> dict[Candidate | None, float]:
        able = [each for each in self.ranking(size, among) if not any(low <= s <= high for s in self._failed_at[each])]
        width = max(_NARROWEST, math.log2((high + 1) / low))
        gaps = {each: math.log(self.time_us(each, size) / self.time_us(able[0], size)) for each in able}
        return {each: width * gap * (1 + gap / _LARGE_LOSS) for each, gap in gaps.items()} or {None: _NO_CONFIG}


def _expected_us(best_us: Mapping[int, float], size: int) -> float:
    """The lowest straight line from a smaller size to a larger one: a fixed cost, and a cost for each unit of size."""
    below, above = ([other for other in best_us if side * (other - size) > 0] for side in (-1, 1))
    lines = (best_us[a] + (best_us[b] - best_us[a]) * (size - a) / (b - a) for a in below for b in above)
    return min(lines, default=math.inf)


def slow_sizes(
    best_us: Mapping[int, float], open_sizes: Collection[int], done: Collection[int], most: int
) -> list[int]:
    """The worst first. None is close to another, or to one that is `done`."""
    behind = {size: best_us[size] / _expected_us(best_us, size) for size in open_sizes if size in best_us}
    chosen: list[int] = []
    for size in sorted(behind, key=behind.__getitem__, reverse=True):
        if behind[size] > _WORTH_A_SEARCH and all(not 1 / _APART < size / other < _APART for other in [*done, *chosen]):
            chosen.append(size)
    return chosen[:most]
