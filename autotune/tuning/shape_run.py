"""The loop for one shape: resume, search, race, crown."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from autotune.db.store import Store
from autotune.measure.dispatcher import Dispatcher
from autotune.plan import Observer, ShapeResult
from autotune.records import BASELINE, Candidate, Revised, Trial, Unjudged, Winner
from autotune.search.budget import Budget
from autotune.search.study import Search
from autotune.tuning.jobs import Job, Settings
from autotune.tuning.ledger import Ledger
from autotune.tuning.race import RECHECK_ROUNDS, ROUNDS, choose_finalists, crown, race_seconds, run_race
from autotune.tuning.screen import screened_failures
from autotune.tuning.warm_start import WarmStart, imported_winners, nearby_winners, seeds_for, warm_start
from autotune.workers.device_pool import DevicePool
from autotune.workers.pipeline import PipelineLost
from autotune.workers.transport import Workload

_RACE_SHARE = 0.15  # of a shape's seconds
_LONGEST_UNSTORED_S = 0.03  # for which a finished trial waits while others are proposed


class ShapeRun:
    """is_proposing: False once it is settling or has run out of configs, so that another shape may start."""

    _races = True

    def __init__(self, job: Job, settings: Settings, store: Store, observer: Observer) -> None:
        self._job, self._settings, self._store, self._observer = job, settings, store, observer
        self.is_proposing = True
        self._ledger = Ledger(job, store, settings.retry_failed)
        self._trials = self._ledger.trials
        owed = dict.fromkeys([*self._ledger.retried, *filter(job.admits, job.also)])
        self._owed = [candidate for candidate in owed if candidate not in self._trials]
        self._imported = imported_winners(job, store)
        self._unjudged: dict[Candidate, Trial] = {}
        self._new_trials = 0

    def run(self, devices: DevicePool, workload: Workload, deadline: float) -> ShapeResult:
        job = self._job
        if not job.spaces:
            return ShapeResult(job.shape, [], [], 0, "no legal config")
        for message in self._ledger.unusable_holders():
            self._observer.warned(message)
        with closing(Dispatcher(devices, workload, self._trials.values(), self._races)) as self._dispatcher:
            try:
                ended = self._recheck() if self._settings.recheck else self._search(deadline)
            finally:  # also after Ctrl-C
                self.is_proposing = False
                self._take_all(self._dispatcher.abandon(hurry=deadline < math.inf))
            winners = self._winners(deadline)
        for trial in list(self._unjudged.values())[:1]:
            self._observer.warned(
                f"{len(self._unjudged)} config(s) of {job.shape} got no verdict, and a later run tries them again; "
                f"the first: {trial.error.splitlines()[0]}"
            )
        return ShapeResult(job.shape, winners, list(self._trials.values()), self._new_trials, ended)

    def _winners(self, deadline: float) -> list[Winner]:
        return self._ledger.settled_winners() or self._race(deadline)

    def _recheck(self) -> str:
        self._observer.shape_started(self._job.shape, [], len(self._owed))
        self._try_all(self._owed)
        return "finalists only"

    def _new_search(self, warm: WarmStart) -> Search:
        job, settings = self._job, self._settings
        search = Search(job.spaces, job.shape, settings.sampler, settings.seed, settings.trials)
        search.learn_from(warm.experiences)
        for trial in self._trials.values():
            search.remember(trial)
        if not settings.retry_failed:
            search.rule_out(screened_failures(self._store, job))
        search.try_first([*self._incumbents().values(), *job.defaults, *seeds_for(job), *warm.first])
        return search

    def _search(self, deadline: float) -> str:
        job, dispatcher = self._job, self._dispatcher
        warm = warm_start(job, self._store, nearby_winners(job, self._store), self._ledger.stored)
        on_gpu = job.device.backend != "cpu"
        budget = Budget(self._settings.trials, self._settings.seconds, on_gpu, warm.is_warm, job.is_thorough)
        self._observer.shape_started(job.shape, list(self._trials.values()), budget.most_trials)
        if not self._owed and (ended := budget.ended(self._trials.values(), deadline)):
            return ended
        search, in_flight = self._new_search(warm), len(self._owed)
        spare_s, search_deadline = _RACE_SHARE * (deadline - time.monotonic()), deadline
        for candidate in self._owed:
            dispatcher.submit(search.start(candidate))
        while (
            not (ended := budget.ended(tried := [*self._trials.values(), *self._unjudged.values()], search_deadline))
            or self._owed
        ):
            wanted = 0 if ended else min(dispatcher.capacity, budget.room(tried))
            store_by, is_behind = time.monotonic() + _LONGEST_UNSTORED_S, False
            while in_flight < wanted and not is_behind and (new := search.ask()):
                dispatcher.submit(new)
                in_flight += 1
                is_behind = in_flight < wanted and time.monotonic() > store_by
            self.is_proposing = (is_behind or in_flight >= dispatcher.capacity) and not budget.is_settling(tried)
            if not (in_flight or is_behind):
                break
            left_s = search_deadline - time.monotonic()
            trials = dispatcher.next_trials(0 if is_behind else left_s if left_s > 0 else None)
            self._take_all(trials)
            for trial in (trial for trial in trials if not isinstance(trial, Revised)):
                in_flight -= 1
                search.tell(trial)
            if trials and deadline < math.inf:
                search_deadline = deadline - race_seconds(map(dispatcher.round_seconds, self._finalists()), spare_s)
        if time.monotonic() < search_deadline:  # by now there may be memory for them, or a good config to compare with
            self._try_all(list(self._unjudged))
        return ended or "exhausted"

    def _try_all(self, candidates: Sequence[Candidate], deadline: float = math.inf) -> None:
        self._owed = list(candidates)
        for candidate in candidates:
            self._dispatcher.submit(candidate)
        while self._owed and (time.monotonic() < deadline or not self._trials):
            self.is_proposing = len(self._owed) >= self._dispatcher.capacity
            self._take_all(self._dispatcher.next_trials())

    def _take_all(self, trials: Sequence[Trial]) -> bool:
        if judged := [trial for trial in trials if not isinstance(trial, Revised | Unjudged)]:
            self._ledger.record(*judged)
        for trial in trials:
            if isinstance(trial, Revised):
                self._ledger.disqualify(trial)
            else:
                self._note(trial)
        return bool(trials)

    def _note(self, trial: Trial) -> None:
        if isinstance(trial, Unjudged):
            self._unjudged[trial.candidate] = trial
        else:
            self._unjudged.pop(trial.candidate, None)
            self._new_trials += 1
            self._observer.trial_finished(trial)
        self._owed = [candidate for candidate in self._owed if candidate != trial.candidate]

    def _incumbents(self) -> dict[str, Candidate]:
        """For each variant the config to beat, the overall holder first. With no measured winner, imports hold."""
        imported = {} if self._ledger.holders else {each.variant: each for each in self._imported}
        return imported | {name: each for name, each in self._ledger.incumbents().items() if name not in imported}

    def _finalists(self, contenders: Sequence[Candidate] = ()) -> list[Trial]:
        job = self._job
        also = [*self._incumbents().values(), *self._imported, job.defaults[0], *job.also]
        return choose_finalists(self._trials.values(), also, contenders)

    def _race(self, deadline: float) -> list[Winner]:
        self._observer.race_started()
        while True:
            with suppress(PipelineLost):
                if (winners := self._race_once(deadline)) is not None:
                    return winners

    def _race_once(self, deadline: float) -> list[Winner] | None:
        """None if it must be run again: a failed finalist's place goes to the next in line."""
        dispatcher, is_recheck = self._dispatcher, self._settings.recheck
        self._ledger.refresh()
        contenders = [] if is_recheck else dispatcher.contenders(read_again=time.monotonic() < deadline)
        finalists = self._finalists(contenders)
        has_baseline = finalists and self._job.task.baseline and time.monotonic() < deadline
        baseline_us = dispatcher.measure(BASELINE).time_us if has_baseline else None
        rounds, incumbents = RECHECK_ROUNDS if is_recheck else ROUNDS, self._incumbents()
        entrants = run_race(finalists, dispatcher.measure, deadline, rounds, list(incumbents.values()))
        failures = [entrant.verdict for entrant in entrants if entrant.failure]
        for verdict in failures:
            self._ledger.disqualify(replace(verdict, error=f"in the final race: {verdict.error}"))
        if self._take_all(dispatcher.revisions()) or failures:
            return None
        winners = [replace(w, baseline_us=baseline_us) for w in crown(self._job, entrants, incumbents)]
        return winners if self._ledger.publish(entrants, winners) else None


class ScoutRun(ShapeRun):
    """A search for a range's sake. It has no race, and so the shape gets no winner."""

    _races = False

    def _finalists(self, contenders: Sequence[Candidate] = ()) -> list[Trial]:
        return []

    def _winners(self, deadline: float) -> list[Winner]:
        return []


class ProbeRun(ScoutRun):
    """It only checks and times the configs that its job names."""

    def _search(self, deadline: float) -> str:
        self._try_all(self._owed)
        return "probed"
