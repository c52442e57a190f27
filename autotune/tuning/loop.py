"""The search loop: it keeps a runner busy with the configs that a search proposes, until the budget ends."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from autotune.errors import Cause
from autotune.records import Candidate, Revised, Trial, Unjudged
from autotune.search.budget import Budget

_MOST_REFUSED = 500


class Runner(Protocol):
    """Turns configs into trials: on real devices, or from a recorded space."""

    @property
    def capacity(self) -> int:
        """How many configs in flight keep it busy."""

    def submit(self, candidate: Candidate) -> None: ...

    def next_trials(self, wait_s: float | None = None) -> list[Trial]:
        """Those that have finished, and revisions of earlier ones. It may be empty."""


class Proposer(Protocol):
    """Chooses configs, and hears what became of them."""

    def ask(self) -> Candidate | None:
        """None if it has nothing to propose until it is told more."""

    def start(self, candidate: Candidate) -> Candidate:
        """Count a config as proposed, though something else chose it."""

    def tell(self, trial: Trial) -> None: ...


class InRounds:
    """Proposes some configs, and once all have been tried, those that `next_round` gives for the trials so far."""

    def __init__(self, next_round: Callable[[Mapping[Candidate, Trial]], Sequence[Candidate]], known: Sequence[Trial]):
        self._next_round, self._trials = next_round, {trial.candidate: trial for trial in known}
        self._waiting: deque[Candidate] = deque()
        self._running: set[Candidate] = set()

    def ask(self) -> Candidate | None:
        if not self._waiting and not self._running:
            self._waiting += (
                each for each in dict.fromkeys(self._next_round(self._trials)) if each not in self._trials
            )
        return self.start(self._waiting.popleft()) if self._waiting else None

    def start(self, candidate: Candidate) -> Candidate:
        self._running.add(candidate)
        return candidate

    def tell(self, trial: Trial) -> None:
        self._running.discard(trial.candidate)
        self._trials[trial.candidate] = trial


class SearchLoop:
    """trials: those that have a verdict. `keep` must add the new ones to it, and revise the revised.

    keep_within_s: how long a finished trial may wait for `keep` while other configs are being proposed.
    is_proposing: False once the search is settling or has run out of configs, so that another may start.
    unjudged: the failures that may not be their configs' own.
    """

    def __init__(
        self,
        runner: Runner,
        trials: Mapping[Candidate, Trial],
        keep: Callable[[Sequence[Trial]], None],
        keep_within_s: float = math.inf,
    ) -> None:
        self._runner, self._trials, self._keep, self._keep_within_s = runner, trials, keep, keep_within_s
        self.is_proposing = True
        self.unjudged: dict[Candidate, Trial] = {}
        self._in_flight = self._refused = 0

    @property
    def tried(self) -> list[Trial]:
        return [*self._trials.values(), *self.unjudged.values()]

    def run(
        self,
        proposer: Proposer,
        budget: Budget,
        deadline: Callable[[], float] = lambda: math.inf,
        owed: Sequence[Candidate] = (),
    ) -> str:
        """Returns why it ended. `owed` are tried whatever the budget. `deadline` is asked again after each trial."""
        runner, waiting_for, ends_at = self._runner, set(owed), deadline()
        for candidate in owed:
            self._submit(proposer.start(candidate))
        while not (ended := budget.ended(tried := self.tried, ends_at)) or waiting_for:
            wanted = 0 if ended or self._refused >= _MOST_REFUSED else min(runner.capacity, budget.room(tried))
            keep_by, is_behind = time.monotonic() + self._keep_within_s, False
            while self._in_flight < wanted and not is_behind and (new := proposer.ask()):
                self._submit(new)
                is_behind = self._in_flight < wanted and time.monotonic() > keep_by
            self.is_proposing = (is_behind or self._in_flight >= runner.capacity) and not budget.is_settling(tried)
            if not (self._in_flight or is_behind):
                break
            left_s = ends_at - time.monotonic()
            trials = runner.next_trials(0 if is_behind else left_s if left_s > 0 else None)
            for trial in self.take(trials):
                waiting_for.discard(trial.candidate)
                proposer.tell(trial)
            ends_at = deadline() if trials else ends_at
        return ended or "exhausted"

    def try_all(self, candidates: Sequence[Candidate]) -> None:
        self.run(InRounds(lambda trials: (), ()), Budget.of_trials(0), owed=candidates)

    def _submit(self, candidate: Candidate) -> None:
        self._runner.submit(candidate)
        self._in_flight += 1

    def take(self, trials: Sequence[Trial]) -> list[Trial]:
        """Keep what a runner has given, and return the trials that are not revisions."""
        self._keep([trial for trial in trials if not isinstance(trial, Unjudged) and trial.cause != Cause.REFUSED])
        self._refused += sum(trial.cause == Cause.REFUSED for trial in trials)
        finished = [trial for trial in trials if not isinstance(trial, Revised)]
        for trial in finished:
            self._in_flight -= 1
            self.unjudged.pop(trial.candidate, None)
            if isinstance(trial, Unjudged):
                self.unjudged[trial.candidate] = trial
        return finished
