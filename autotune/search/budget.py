"""When a search ends."""

import math
import statistics
import time
from collections.abc import Collection

from autotune.records import Trial
from autotune.search.kernels import was_built

# With no budget given, a search ends once it has spent this much since its last gain of each size. The unit is a
# compile. Large gains say that it is still far from the optimum, and small ones may be noise.
_GPU_PATIENCE = {0.10: 140, 0.02: 50}
_CPU_PATIENCE = {0.02: 25}
_MOST_GPU_TRIALS, _MOST_CPU_TRIALS = 480, 40
# A warm search starts near the optimum, so it waits for small gains alone, for a share of the longest patience above.
# The later its last gain came, the less its start is borne out, and the more it waits: by what it took to get there.
_WARM_GAIN = 0.02
_LEAST_WARM_SHARE, _MOST_WARM_SHARE = 1 / 3, 1 / 2
_THOROUGH = 1.25  # a factor on a warm search's patience, if its result will stand for many sizes
_SPARE = 4  # configs in flight beyond those that would end the search, so that a slow compile can't hold up the end
_BUILT_COST = 1 / 3  # of a config whose kernel was built. Compiles run side by side, and timing does not.
_WARM_BUILT_COST = 1 / 2  # a warm search has so many of those that they queue for the device
# A CPU's calls are slow, and the calls are then what a trial costs. So slow ones get fewer trials.
_CPU_CALLS_US = 1.2e6  # one typical call of each trial
_FEWEST_CPU_TRIALS = 12


class Budget:
    """A number of trials, or of seconds. With neither, the search ends once gains have stopped.

    is_warm: it starts from related results. is_thorough: its result will stand for many sizes.
    """

    def __init__(
        self, trials: int | None, seconds: float | None, on_gpu: bool, is_warm: bool, is_thorough: bool = False
    ) -> None:
        self._exact = trials
        most, patience = (_MOST_GPU_TRIALS, _GPU_PATIENCE) if on_gpu else (_MOST_CPU_TRIALS, _CPU_PATIENCE)
        automatic = trials is None and seconds is None
        self.most_trials = most if automatic else trials
        factor = (_THOROUGH if is_warm and is_thorough else 1) if automatic else math.inf
        self._patience = {gain: cost * factor for gain, cost in patience.items()}
        self._is_warm = is_warm
        self._counts_calls = automatic and not on_gpu

    @classmethod
    def of_trials(cls, trials: int | None) -> "Budget":
        """One that does not end for lack of gains."""
        return cls(trials, math.inf, on_gpu=True, is_warm=False)

    def _patience_left(self, trials: Collection[Trial]) -> tuple[float, float]:
        """What is left, and of how much."""
        longest = max(self._patience.values())
        if self._is_warm:
            until, since = _costs_around_last(_WARM_GAIN, trials, _WARM_BUILT_COST)
            patience = min(_LEAST_WARM_SHARE * longest + until, _MOST_WARM_SHARE * longest)
            return patience - since, patience
        left = (cost - _costs_around_last(gain, trials, _BUILT_COST)[1] for gain, cost in self._patience.items())
        return max(left), longest

    def is_settling(self, trials: Collection[Trial]) -> bool:
        """Whether half of its patience has gone. By then it has mostly found its best, and others can learn from it."""
        left, patience = self._patience_left(trials)
        return left < patience / 2

    def room(self, trials: Collection[Trial]) -> float:
        """How many configs are worth having in flight. Near the end, the workers are better spent on the next shape."""
        return self._patience_left(trials)[0] + _SPARE if self._exact is None else self._exact - len(trials)

    def ended(self, trials: Collection[Trial], deadline: float) -> str | None:
        if self.most_trials is not None and len(trials) >= self.most_trials:
            return "trial budget reached"
        if self._counts_calls and _are_slow_enough(trials):
            return "budget for slow calls reached"
        if self._patience_left(trials)[0] <= 0:
            return "no recent gain"
        # Even with no time left, a shape gets one trial.
        return "time is up" if trials and time.monotonic() >= deadline else None


def _are_slow_enough(trials: Collection[Trial]) -> bool:
    """Going by the first good trials, so that a later one can't reopen the search."""
    times_us = [trial.time_us for trial in trials if trial.time_us]
    first_us = times_us[:_FEWEST_CPU_TRIALS]
    return len(first_us) == _FEWEST_CPU_TRIALS and len(times_us) * statistics.median(first_us) >= _CPU_CALLS_US


def _costs_around_last(gain: float, trials: Collection[Trial], built_cost: float) -> tuple[float, float]:
    """What was spent until the last gain of this size, and what since."""
    best, until, since = math.inf, 0.0, 0.0
    for trial in trials:
        since += built_cost if was_built(trial) else 1
        if trial.time_us is not None and trial.time_us < best * (1 - gain):
            best, until, since = trial.time_us, until + since, 0
    return until, since if best < math.inf else 0
