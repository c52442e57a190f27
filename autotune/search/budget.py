"""When a search ends."""

import math
import time
from collections.abc import Sequence

from autotune.plan import Settings
from autotune.records import Trial

_REAL_GAIN = 0.99
# With no budget given: the most trials, and how many in a row may bring no real gain.
_GPU_LIMITS = (320, 160)
_CPU_LIMITS = (40, 25)


class Budget:
    def __init__(self, settings: Settings, on_gpu: bool, deadline: float) -> None:
        self.deadline = deadline
        self._exact = settings.trials
        most, patience = _GPU_LIMITS if on_gpu else _CPU_LIMITS
        automatic = settings.trials is None and settings.seconds is None
        self.most_trials = most if automatic else settings.trials
        self._patience = patience if automatic else math.inf

    def may_start(self, started: int) -> bool:
        """Only a count that the user gave stops new work early. Otherwise a slow last compile would hold up the end."""
        return self._exact is None or started < self._exact

    def ended(self, trials: Sequence[Trial]) -> str | None:
        if self.most_trials is not None and len(trials) >= self.most_trials:
            return "trial budget reached"
        if _since_last_gain(trials) >= self._patience:
            return "no recent gain"
        # Even with no time left, a shape gets one trial.
        return "time is up" if trials and time.monotonic() >= self.deadline else None


def _since_last_gain(trials: Sequence[Trial]) -> int:
    best, at = math.inf, 0
    for number, trial in enumerate(trials, 1):
        if trial.time_us is not None and trial.time_us < best * _REAL_GAIN:
            best, at = trial.time_us, number
    return len(trials) - at if at else 0
