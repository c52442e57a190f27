"""The final race: the best trials and the incumbents are timed again, interleaved, on fresh inputs."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autotune.plan import Job
from autotune.records import Candidate, Status, Trial, Winner

Measure = Callable[[Candidate, int], Trial]

_FINALISTS = 5
_ROUNDS = 8
_FEWEST_ROUNDS = 2
_SMALLEST_REAL_GAP = 0.01
_round_numbers = itertools.count()


@dataclass
class Entrant:
    trial: Trial  # from the search
    rounds: list[Trial] = field(default_factory=list)

    @property
    def failure(self) -> Trial | None:
        return next((result for result in self.rounds if result.status != Status.OK), None)

    @property
    def samples_us(self) -> tuple[float, ...]:
        return tuple(sample for result in self.rounds for sample in result.samples_us)

    @property
    def time_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def spread_us(self) -> float:
        """Half the range of the middle half of the samples."""
        low, _, high = statistics.quantiles(self.samples_us)
        return (high - low) / 2

    @property
    def verdict(self) -> Trial:
        outcome = self.failure or replace(self.rounds[-1], time_us=self.time_us, samples_us=self.samples_us)
        return replace(outcome, ran=self.trial.ran, trace=self.trial.trace, compile_s=self.trial.compile_s)

    def loses_to(self, other: "Entrant") -> bool:
        """By more than the noise. Rounds are compared in pairs, so that a drift of the machine's speed cancels."""
        pairs = zip(self.rounds, other.rounds, strict=True)
        gaps = [math.log((ours.time_us or 1e-3) / (theirs.time_us or 1e-3)) for ours, theirs in pairs]
        gap = statistics.median(gaps)
        scatter = 1.48 * statistics.median(abs(value - gap) for value in gaps)
        return gap > max(_SMALLEST_REAL_GAP, 2.5 * scatter / math.sqrt(len(gaps)))


def is_twin(a: Trial, b: Trial) -> bool:
    return a.candidate == b.candidate or (bool(a.trace) and (a.variant, a.trace) == (b.variant, b.trace))


def race_seconds(round_seconds: Iterable[float], spare_s: float) -> float:
    """The time to keep for a race: all its rounds if they fit in `spare_s`, and never less than the fewest."""
    round_s = sum(round_seconds)
    return min(_ROUNDS * round_s, max(_FEWEST_ROUNDS * round_s, spare_s))


def choose_finalists(trials: Iterable[Trial], also: Iterable[Candidate]) -> list[Trial]:
    """The fastest few that differ in what they run, each variant's fastest, and the good trials among `also`."""
    good = sorted((trial for trial in trials if trial.status == Status.OK), key=lambda trial: trial.time_us or 0)
    wanted = set(also)
    finalists = [trial for trial in good if trial.candidate in wanted]
    places = _FINALISTS
    leaders = {trial.variant: trial for trial in reversed(good)}
    for trial in good:
        if (places > 0 or trial is leaders[trial.variant]) and not any(is_twin(trial, other) for other in finalists):
            finalists.append(trial)
            places -= 1
    return finalists


def run_race(finalists: Sequence[Trial], measure: Measure, deadline: float) -> list[Entrant]:
    entrants = [Entrant(trial) for trial in finalists]
    started = time.monotonic()
    for done in range(_ROUNDS):
        now = time.monotonic()
        if done >= _FEWEST_ROUNDS and now + (now - started) / done / 2 >= deadline:
            break
        number = next(_round_numbers)
        for entrant in entrants[:: -1 if done % 2 else 1]:
            if not entrant.failure:
                entrant.rounds.append(measure(entrant.trial.candidate, number))
    return entrants


def _pick(entrants: Sequence[Entrant], incumbent: Candidate | None) -> Entrant:
    fastest = min(entrants, key=lambda entrant: entrant.time_us)
    holder = next((entrant for entrant in entrants if entrant.trial.candidate == incumbent), None)
    return holder if holder and not holder.loses_to(fastest) else fastest


def crown(job: Job, entrants: Sequence[Entrant], incumbents: Mapping[str, Candidate]) -> list[Winner]:
    """Each variant's winner, best first. `incumbents` has one config for each variant, the overall holder first."""
    sound = [entrant for entrant in entrants if not entrant.failure]
    by_variant = {name: [entrant for entrant in sound if entrant.trial.variant == name] for name in job.spaces}
    picks = [_pick(group, incumbents[name]) for name, group in by_variant.items() if group]
    if not picks:
        return []
    overall = _pick(picks, next(iter(incumbents.values())))
    lowest_us = math.nextafter(min(pick.time_us for pick in picks), 0)
    default_us = next((entrant.time_us for entrant in sound if entrant.trial.candidate == job.defaults[0]), None)
    winners = []
    for pick in picks:
        trial, variant = pick.trial, job.task.variant(pick.trial.variant)
        winners.append(
            Winner(
                job.series[trial.variant],
                trial.config,
                pick.time_us,
                pick.spread_us,
                rank_us=lowest_us if pick is overall else pick.time_us,
                default_us=default_us,
                ran=trial.ran,
                lossy=variant.lossy,
                opt_in=variant.opt_in,
                note=variant.note,
                synchronises=pick.rounds[-1].synchronises,
            )
        )
    return sorted(winners, key=lambda winner: winner.rank_us or 0)
