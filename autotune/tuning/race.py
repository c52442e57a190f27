"""The final race: the best trials and the incumbents are timed again, in interleaved rounds."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from autotune.records import Candidate, Status, Trial, Winner
from autotune.tuning.jobs import Job

_SMALLEST_REAL_GAP = 0.01
_TIE = 0.02
_TOO_NOISY = 0.05
_STANDARD_ERRORS = 3.5
# To stop early takes more, since it is asked after every round, and a few rounds say little about the noise.
_STANDARD_ERRORS_TO_STOP = {2: 12, 3: 7, 4: 5.5}
_STANDARD_ERRORS_TO_STOP_LATER = 4.5
Measure = Callable[[Candidate, int], Trial]

_FINALISTS = 5
ROUNDS = 8
RECHECK_ROUNDS = 2
_FEWEST_ROUNDS = 2
_FEWEST_FOR_A_WINNER = 4  # of a variant that is far behind; it is still served when named
_LONGER_IF_NOISY = 3  # times the rounds
_WORTH_WAITING_S = 10  # with no deadline, noise makes a race no longer than this
_CHEAP_ROUND_S = 0.03  # such rounds go on when the ranking is clear, since each checks the winner on other inputs
_DEAR_ROUND_S = 0.25  # such rounds are not spent on telling close challengers apart
_VERY_NOISY = 0.25
_round_numbers = itertools.count()


def _log(time_us: float | None) -> float:
    return math.log(time_us or 1e-3)


def _scatter(values: Sequence[float]) -> float:
    """A standard deviation that ignores outliers (Shamos's estimator)."""
    return 1.048 * statistics.median([abs(a - b) for a, b in itertools.combinations(values, 2)] or [0])


@lru_cache(maxsize=1024)
def _noise_of_median(samples_us: tuple[float, ...]) -> float:
    return _scatter(list(map(_log, samples_us))) / math.sqrt(len(samples_us))


@dataclass(frozen=True)
class Slowdown:
    """Logarithms of ratios, so 0.01 is about 1%. `noise` is that of one round."""

    size: float
    noise: float
    rounds: int

    @classmethod
    def between(cls, ours: Sequence[Trial], theirs: Sequence[Trial], least_noise: float = 0.0) -> "Slowdown":
        """Rounds are compared in pairs, so that a drift of the machine's speed cancels."""
        pairs = list(zip(ours, theirs, strict=False))
        slowdowns = [_log(a.time_us) - _log(b.time_us) for a, b in pairs]
        within = [math.hypot(_noise_of_median(a.samples_us), _noise_of_median(b.samples_us)) for a, b in pairs]
        return cls(
            statistics.median(slowdowns),
            max(_scatter(slowdowns), statistics.median(within), least_noise),
            len(slowdowns),
        )

    @property
    def doubt(self) -> float:
        return _STANDARD_ERRORS * self.noise / math.sqrt(self.rounds)

    @property
    def is_loss(self) -> bool:
        return self.size > max(_SMALLEST_REAL_GAP, self.doubt)

    @property
    def is_lost_in_noise(self) -> bool:
        return self.doubt > max(_TOO_NOISY, abs(self.size))

    @property
    def _doubt_to_stop(self) -> float:
        errors = _STANDARD_ERRORS_TO_STOP.get(self.rounds, _STANDARD_ERRORS_TO_STOP_LATER)
        return errors * self.noise / math.sqrt(self.rounds)

    @property
    def is_sure_loss(self) -> bool:
        return self.size > _SMALLEST_REAL_GAP + self._doubt_to_stop

    @property
    def is_sure_tie(self) -> bool:
        return abs(self.size) + self._doubt_to_stop < _TIE


@dataclass
class Entrant:
    """A config in the race, with its result in each round."""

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
        low, _, high = statistics.quantiles(self.samples_us, method="inclusive")
        return (high - low) / 2

    @property
    def verdict(self) -> Trial:
        outcome = self.failure or replace(self.rounds[-1], time_us=self.time_us, samples_us=self.samples_us)
        return replace(
            outcome, ran=outcome.ran or self.trial.ran, trace=self.trial.trace, compile_s=self.trial.compile_s
        )

    def slowdown_to(self, other: "Entrant", least_noise: float = 0.0) -> Slowdown:
        return Slowdown.between(self.rounds, other.rounds, least_noise)


def is_twin(a: Trial, b: Trial) -> bool:
    return a.candidate == b.candidate or (bool(a.trace) and (a.variant, a.trace) == (b.variant, b.trace))


def race_seconds(round_seconds: Iterable[float], spare_s: float) -> float:
    """The time to keep for a race: all its rounds if they fit in `spare_s`, and never less than the fewest."""
    round_s = sum(round_seconds)
    return min(ROUNDS * round_s, max(_FEWEST_ROUNDS * round_s, spare_s))


def choose_finalists(
    trials: Iterable[Trial], also: Iterable[Candidate], contenders: Sequence[Candidate] = ()
) -> list[Trial]:
    """The fastest few that differ in what they run, each variant's fastest, and the good trials among the others."""
    good = sorted((trial for trial in trials if trial.status == Status.OK), key=lambda trial: trial.time_us or 0)
    wanted = set(also)
    finalists = [trial for trial in good if trial.candidate in wanted]
    places = _FINALISTS
    leaders = {trial.variant: trial for trial in reversed(good)}
    for trial in good:
        has_place = places > 0 or trial is leaders[trial.variant] or trial.candidate in contenders
        if has_place and not any(is_twin(trial, other) for other in finalists):
            finalists.append(trial)
            places -= 1
    return finalists


def run_race(
    finalists: Sequence[Trial],
    measure: Measure,
    deadline: float,
    rounds: int = ROUNDS,
    incumbents: Collection[Candidate] = (),
    share_ends: float = math.inf,
) -> list[Entrant]:
    """It ends before `rounds` if the ranking is clear, and after them if the noise hides it, until `share_ends`."""
    entrants = [Entrant(trial) for trial in finalists]
    running, round_s = entrants, 0.0
    noisy_deadline = min(deadline, share_ends) if deadline < math.inf else time.monotonic() + _WORTH_WAITING_S
    for done in range(rounds * _LONGER_IF_NOISY):
        running, started = [entrant for entrant in running if not entrant.failure], time.monotonic()
        if done >= _FEWEST_ROUNDS and running:
            round_s /= len(running)
            running = _still_running(running, done)
            round_s *= len(running)
            is_late = started + round_s / 2 >= (deadline if done < rounds else noisy_deadline)
            if is_late or not _needs_more(running, incumbents, done, rounds, round_s):
                break
        number = next(_round_numbers)
        for entrant in running[:: -1 if done % 2 else 1]:
            entrant.rounds.append(measure(entrant.trial.candidate, number))
        round_s = time.monotonic() - started
    return entrants


def _still_running(running: Sequence[Entrant], done: int) -> list[Entrant]:
    # Among many pairs, one will agree for a few rounds by chance, so none is trusted beyond the typical pair.
    noise = statistics.median([a.slowdown_to(b).noise for a, b in itertools.combinations(running, 2)] or [0])

    def is_beaten(entrant: Entrant) -> bool:
        own = [other for other in running if other is not entrant and other.trial.variant == entrant.trial.variant]
        rivals = own if own and done < _FEWEST_FOR_A_WINNER else running
        return any(entrant.slowdown_to(rival, noise).is_sure_loss for rival in rivals)

    return [entrant for entrant in running if not is_beaten(entrant)] or list(running)


def _needs_more(
    running: Sequence[Entrant], incumbents: Collection[Candidate], done: int, rounds: int, round_s: float
) -> bool:
    leader = _fastest(running)
    slowdowns = {entrant.trial.candidate: entrant.slowdown_to(leader) for entrant in running if entrant is not leader}
    if round_s > _DEAR_ROUND_S and done >= _FEWEST_FOR_A_WINNER:
        slowdowns = {
            candidate: slowdown
            for candidate, slowdown in slowdowns.items()
            if not slowdown.is_loss and (candidate in incumbents or slowdown.doubt > _VERY_NOISY)
        }
    if done < rounds:
        return round_s < _CHEAP_ROUND_S or not all(slowdown.is_sure_tie for slowdown in slowdowns.values())
    return any(slowdown.is_lost_in_noise for slowdown in slowdowns.values())


def _fastest(entrants: Sequence[Entrant]) -> Entrant:
    most_rounds = max(len(entrant.rounds) for entrant in entrants)
    stayed = [entrant for entrant in entrants if len(entrant.rounds) == most_rounds]
    return min(stayed, key=lambda entrant: sum(entrant.slowdown_to(other).size for other in stayed))


def _betters(entrant: Entrant, race: Sequence[Entrant]) -> list[Entrant]:
    """Those it lost to, and those they lost to: it may have dropped out before it could lose to the fastest."""
    found = [entrant]
    for loser in found:
        found += [rival for rival in race if rival not in found and loser.slowdown_to(rival).is_loss]
    return found[1:]


def _pick(
    entrants: Sequence[Entrant], incumbent: Candidate | None, rivals: Sequence[Entrant], race: Sequence[Entrant]
) -> Entrant:
    """The incumbent, unless one of `rivals` is among its betters in the whole race."""
    holder = next((entrant for entrant in entrants if entrant.trial.candidate == incumbent), None)
    if holder and not any(better in rivals for better in _betters(holder, race)):
        return holder
    return _fastest(entrants)


def _noise_note(job: Job, winner: Entrant, entrants: Sequence[Entrant], incumbent: Candidate | None) -> str:
    slowdowns = [winner.slowdown_to(other) for other in entrants if other is not winner]
    doubt = max((slowdown.doubt for slowdown in slowdowns if slowdown.is_lost_in_noise), default=0)
    if doubt and winner.trial.candidate == incumbent:
        default = "the list's best" if job.own_list else "the default"
        kept = default if incumbent in job.defaults else "the earlier winner"
        return f"timings were too noisy to rank the configs (±{math.expm1(doubt):.0%}), so {kept} was kept"
    if winner.spread_us > _VERY_NOISY * winner.time_us or doubt > _VERY_NOISY:
        return "timings were noisy, so another config may be as fast"
    return ""


def crown(job: Job, entrants: Sequence[Entrant], incumbents: Mapping[str, Candidate]) -> list[Winner]:
    """Each variant's winner, best first. `incumbents` has one config for each variant, the overall holder first."""
    sound = [entrant for entrant in entrants if not entrant.failure]
    by_variant = {name: [entrant for entrant in sound if entrant.trial.variant == name] for name in job.spaces}
    picks = [_pick(group, incumbents[name], rivals=group, race=sound) for name, group in by_variant.items() if group]
    if not picks:
        return []
    overall = _pick(picks, next(iter(incumbents.values())), rivals=sound, race=sound)
    lowest_us = math.nextafter(min(pick.time_us for pick in picks), 0)
    default_us = next((entrant.time_us for entrant in sound if entrant.trial.candidate == job.defaults[0]), None)
    noise_note = _noise_note(job, overall, sound, next(iter(incumbents.values())))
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
                ran=pick.verdict.ran,
                lossy=variant.lossy,
                opt_in=variant.opt_in,
                note="; ".join(filter(None, [variant.note, noise_note * (pick is overall)])),
                variant_file=variant.file or None,
                synchronises=pick.rounds[-1].synchronises,
            )
        )
    return sorted(winners, key=lambda winner: winner.rank_us or 0)
