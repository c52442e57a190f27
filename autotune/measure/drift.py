"""Finding the configs that only looked slow, because the machine was slow when they were timed."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from autotune.records import Candidate, Reading, Trial

_TRIALS_BETWEEN = 4
_CALLS_BETWEEN = 20  # times the yardstick's own time, so that a slow one is read less often
_NEW_YARDSTICK = 0.5  # of the present one's time
_MOST_CONTENDERS = 6
_YOUNG_S = 3.0
_REAL_GAIN = 0.1  # of the best time
_FEW = 4  # this many of the fastest are raced in any case


@dataclass
class _Span:
    """The trials of one device since its last reading."""

    reading_us: float | None = None
    trials: list[Trial] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    is_closing: bool = False


class Drift:
    """Follows each device's speed through a search, by timing one good config, the yardstick, again and again.

    Stored times stay as they were measured. The readings only decide who else deserves a place in the race.
    """

    def __init__(self, earlier: Iterable[Trial]) -> None:
        times = {trial.candidate: trial.time_us for trial in earlier if trial.time_us}
        self.yardstick = min(times, key=times.__getitem__, default=None)
        self._unit_us = min(times.values(), default=0.0)
        # The least and the most that each config may take, in yardsticks.
        self._bounds = {candidate: (us / self._unit_us,) * 2 for candidate, us in times.items()}
        self._spans: dict[object, _Span] = {}

    def add_trial(self, device: object, trial: Trial) -> bool:
        """Whether the device should now read the yardstick."""
        if not (trial.time_us and trial.samples_us):
            return False
        span = self._spans.setdefault(device, _Span())
        if self.yardstick is None:
            self.yardstick, self._unit_us, span.reading_us = trial.candidate, trial.time_us, trial.time_us
        span.trials.append(trial)
        is_due = len(span.trials) >= _TRIALS_BETWEEN or span.reading_us is None
        pause_s = _CALLS_BETWEEN * self._unit_us / 1e6
        if span.is_closing or not is_due or time.monotonic() - span.started < pause_s:
            return False
        span.is_closing = True
        return True

    def add_reading(self, device: object, reading: Trial) -> None:
        span = self._spans.setdefault(device, _Span())
        span.is_closing = False
        if reading.candidate != self.yardstick or not reading.time_us:
            return
        self._bounds |= self._span_bounds(span, reading.time_us)
        self._spans[device], self._unit_us = _Span(reading.time_us), reading.time_us
        leader, (least, most) = min(self._bounds.items(), key=lambda item: item[1][1])
        if most < _NEW_YARDSTICK and least > 0.9 * most:  # a slow config's time may be mostly the host's
            self._bounds = {candidate: (a / most, b / most) for candidate, (a, b) in self._bounds.items()}
            self.yardstick, self._unit_us = leader, self._unit_us * most
            for each in self._spans.values():
                each.reading_us = each.reading_us and each.reading_us * most

    def _span_bounds(self, span: _Span, *readings_us: float) -> dict[Candidate, tuple[float, float]]:
        ends = [us for us in (span.reading_us, *readings_us) if us] or [self._unit_us]
        return {t.candidate: (t.time_us / max(ends), t.time_us / min(ends)) for t in span.trials if t.time_us}

    def has_unread(self, device: object) -> bool:
        return device in self._spans and any(t.candidate != self.yardstick for t in self._spans[device].trials)

    def forget(self, candidate: Candidate) -> None:
        self._bounds.pop(candidate, None)
        for span in self._spans.values():
            span.trials = [trial for trial in span.trials if trial.candidate != candidate]
        if candidate == self.yardstick:
            self.yardstick, self._bounds, self._spans = None, {}, {}

    def contenders(self) -> list[Candidate]:
        """The configs that may be the fastest, had all been timed at one speed."""
        bounds = dict(self._bounds)
        for span in self._spans.values():
            bounds |= self._span_bounds(span)
        best = min((most for _, most in bounds.values()), default=0)
        return sorted((c for c in bounds if bounds[c][0] <= best), key=bounds.__getitem__)[:_MOST_CONTENDERS]


class SlowStarts:
    """A new process may be slow for a while, and not alike for all configs, which no yardstick can correct.

    So its first trials are timed again in their order, for as long as they turn out faster.
    """

    def __init__(self) -> None:
        self._starts: list[list[Candidate]] = []
        self._latest: dict[object, tuple[float, list[Candidate]]] = {}  # by device: its process's age, and its start
        self._times_us: dict[Candidate, float] = {}

    def add(self, device: object, trial: Trial, age_s: float) -> None:
        if not trial.samples_us or isinstance(trial, Reading):
            return
        last_age_s, start = self._latest.get(device, (math.inf, []))
        if age_s <= last_age_s:
            self._starts.append(start := [])
        self._latest[device] = age_s, start
        if age_s < _YOUNG_S:
            start.append(trial.candidate)

    def _all_times_us(self, trials: Mapping[Candidate, Trial]) -> dict[Candidate, float]:
        return {each: self._times_us.get(each, trial.time_us) for each, trial in trials.items() if trial.time_us}

    def time_again(self, trials: Mapping[Candidate, Trial], measure: Callable[[Candidate], Trial]) -> None:
        times_us, steady = self._all_times_us(trials), 0
        # If two processes started at full speed, the others are taken to have.
        while self._starts and len(times_us) > _FEW and steady < 2:
            was_slow = False
            for candidate in filter(times_us.__contains__, self._starts.pop(0)):
                time_us = measure(candidate).time_us or math.inf
                if times_us[candidate] - time_us < _REAL_GAIN * min(times_us.values()):
                    break
                self._times_us[candidate], was_slow = time_us, True
            steady += not was_slow

    def contenders(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        times_us = self._all_times_us(trials)
        return [each for each in sorted(times_us, key=times_us.__getitem__)[:_FEW] if each in self._times_us]
