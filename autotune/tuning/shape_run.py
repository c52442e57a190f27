"""The course of one job: resume from the store, search, race the best, and store the winners."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from autotune.db.store import Store
from autotune.measure.dispatcher import Dispatcher
from autotune.plan import Observer, ShapeResult
from autotune.records import BASELINE, Candidate, Revised, Status, Trial, Winner
from autotune.search.budget import Budget
from autotune.search.study import Search
from autotune.tuning.history import TrialHistory
from autotune.tuning.jobs import Job, OwnList, Settings
from autotune.tuning.loop import InRounds, SearchLoop
from autotune.tuning.race import RECHECK_ROUNDS, ROUNDS, choose_finalists, crown, race_seconds, run_race
from autotune.tuning.screen import screened_failures
from autotune.tuning.warm_start import WarmStart, imported_winners, nearby_winners, seeds_for, warm_start
from autotune.workers.device_pool import DevicePool
from autotune.workers.pipeline import PipelineLost
from autotune.workers.transport import Workload

_RACE_SHARE = 0.15  # of a shape's seconds
_LISTS_RACE_SHARE = 0.2  # of the time that is left to a command whose jobs have their own lists
_LONGEST_UNSTORED_S = 0.03  # for which a finished trial waits while others are proposed


class ShapeRun:
    """One job, from its stored trials to its winners."""

    def __init__(self, job: Job, settings: Settings, store: Store, observer: Observer) -> None:
        if job.most_trials:
            settings = replace(settings, trials=min(job.most_trials, settings.trials or job.most_trials))
        self._job, self._settings, self._store, self._observer = job, settings, store, observer
        self._history = TrialHistory(job, store, settings.retry_failed)
        if job.times_anew:
            self._history.forget(lambda trial: trial.status == Status.OK)
        self._trials = self._history.trials
        self._imported = imported_winners(job, store)
        self._loop: SearchLoop | None = None
        self._has_searched, self._new_trials = False, 0

    @property
    def is_proposing(self) -> bool:
        """False once its search needs the compile workers no more, so that another job may start."""
        return not self._has_searched and (self._loop is None or self._loop.is_proposing)

    def run(self, devices: DevicePool, workload: Workload, deadline: float) -> ShapeResult:
        job = self._job
        if not job.spaces:
            return ShapeResult(job.shape, [], [], 0, "no legal config")
        for message in self._history.unusable_holders():
            self._observer.warned(message)
        with closing(
            Dispatcher(devices, workload, self._trials.values(), job.races, self._observer.warned)
        ) as self._dispatcher:
            loop = self._loop = SearchLoop(self._dispatcher, self._trials, self._keep, _LONGEST_UNSTORED_S)
            try:
                ended = self._search(loop, deadline)
            finally:  # also after Ctrl-C
                self._has_searched = True
                loop.take(self._dispatcher.abandon(hurry=deadline < math.inf))
            winners = []
            if job.races and self._may_have_a_winner():
                winners = self._history.settled_winners() or self._race(deadline)
        for trial in list(loop.unjudged.values())[:1]:
            self._observer.warned(
                f"{len(loop.unjudged)} config(s) of {job.shape} got no verdict, and a later run tries them again; "
                f"the first: {trial.error.splitlines()[0]}"
            )
        return ShapeResult(job.shape, winners, list(self._trials.values()), self._new_trials, ended)

    def _owed(self) -> list[Candidate]:
        """The configs that are tried whatever the budget."""
        owed = dict.fromkeys([*self._history.retried, *filter(self._job.admits, self._job.also)])
        return [candidate for candidate in owed if candidate not in self._trials]

    def _search(self, loop: SearchLoop, deadline: float) -> str:
        """Returns why it ended."""
        job, settings, label = self._job, self._settings, self._job.label or self._job.shape
        if not job.searches:
            self._observer.shape_started(label, [], len(self._owed()))
            loop.try_all(self._owed())
            return "finalists only"
        if own_list := job.own_list:
            self._observer.shape_started(label, loop.tried, None)
            race_at = time.monotonic() + (own_list.until - time.monotonic()) * (1 - _LISTS_RACE_SHARE)
            self._try_list(loop, own_list, race_at)
            deadline = min(deadline, race_at)
            if not self._may_have_a_winner():
                return "most of its list has failed"
            if settings.sampler == "default":
                return loop.run(
                    InRounds(own_list.next_round, loop.tried), Budget.of_trials(settings.trials), lambda: deadline
                )
        warm = warm_start(job, self._store, nearby_winners(job, self._store), self._history.stored)
        budget = Budget(settings.trials, settings.seconds, job.device.backend != "cpu", warm.is_warm, job.is_thorough)
        if not own_list:
            self._observer.shape_started(label, loop.tried, budget.most_trials)
        owed = [] if own_list else self._owed()
        if not owed and (ended := budget.ended(loop.tried, deadline)):
            return ended
        search_deadline = partial(
            self._less_the_race, deadline, _RACE_SHARE * (deadline - time.monotonic()), self._new_trials
        )
        ended = loop.run(self._new_search(warm), budget, search_deadline, owed)
        if (
            time.monotonic() < search_deadline()
        ):  # by now there may be memory for them, or a good config to compare with
            loop.try_all(list(loop.unjudged))
        return ended

    def _less_the_race(self, deadline: float, spare_s: float, trials_before: int) -> float:
        """When the search must end. How long the race will take is known once a trial has been timed."""
        if deadline == math.inf or self._new_trials == trials_before:
            return deadline
        return deadline - race_seconds(map(self._dispatcher.round_seconds, self._finalists()), spare_s)

    def _try_list(self, loop: SearchLoop, own_list: OwnList, deadline: float) -> None:
        first, owed = self._history.incumbents().values(), self._owed()
        rounds = InRounds(lambda trials: [*first, *own_list.next_listed(trials), *owed], loop.tried)
        loop.run(rounds, Budget.of_trials(self._settings.trials), lambda: deadline)
        if time.monotonic() < deadline:
            loop.try_all(list(loop.unjudged))
        self._beat_the_lists_best(own_list)

    def _beat_the_lists_best(self, own_list: OwnList) -> None:
        """It becomes the default, which a config from beyond the list must beat by more than the noise."""
        timed = [trial for each in own_list.configs if (trial := self._trials.get(each)) and trial.time_us]
        if timed:
            best = min(timed, key=lambda trial: trial.time_us or 0)
            self._job = self._history.job = replace(self._job, defaults=[best.candidate])

    def _may_have_a_winner(self) -> bool:
        """A list's own majority gave the reference. The vote may have been cut short, and a trial looks harder."""
        return not self._job.own_list or self._job.own_list.has_majority(self._trials)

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

    def _keep(self, trials: Sequence[Trial]) -> None:
        if new := [trial for trial in trials if not isinstance(trial, Revised)]:
            self._history.record(*new)
        for trial in trials:
            if isinstance(trial, Revised):
                self._history.disqualify(trial)
            else:
                self._new_trials += 1
                self._observer.trial_finished(trial)

    def _incumbents(self) -> dict[str, Candidate]:
        """For each variant the config to beat, the overall holder first. With no measured winner, imports hold."""
        imported = {} if self._history.holders else {each.variant: each for each in self._imported}
        return imported | {name: each for name, each in self._history.incumbents().items() if name not in imported}

    def _finalists(self, contenders: Sequence[Candidate] = ()) -> list[Trial]:
        job = self._job
        if not job.races:
            return []
        also = [*self._incumbents().values(), *self._imported, job.defaults[0], *job.also]
        admitted = [trial for each, trial in self._trials.items() if job.entrants is None or each in job.entrants]
        return choose_finalists(admitted, [*also, *(job.entrants or ())], contenders)

    def _race(self, deadline: float) -> list[Winner]:
        self._observer.race_started()
        while True:
            with suppress(PipelineLost):
                if (winners := self._race_once(deadline)) is not None:
                    return winners

    def _race_once(self, share_ends: float) -> list[Winner] | None:
        """None if it must be run again: a failed finalist's place goes to the next in line."""
        deadline = self._job.own_list.until if self._job.own_list else share_ends
        dispatcher, is_recheck = self._dispatcher, self._settings.recheck
        self._history.refresh()
        contenders = [] if is_recheck else dispatcher.contenders(read_again=time.monotonic() < deadline)
        finalists = self._finalists(contenders)
        has_baseline = finalists and self._job.task.baseline and time.monotonic() < deadline
        baseline_us = dispatcher.measure(BASELINE).time_us if has_baseline else None
        rounds, incumbents = RECHECK_ROUNDS if is_recheck else ROUNDS, self._incumbents()
        entrants = run_race(finalists, dispatcher.measure, deadline, rounds, list(incumbents.values()), share_ends)
        failures = [entrant.verdict for entrant in entrants if entrant.failure]
        for verdict in failures:
            self._history.disqualify(replace(verdict, error=f"in the final race: {verdict.error}"))
        self._keep(revisions := dispatcher.revisions())
        if revisions or failures:
            return None
        winners = [replace(w, baseline_us=baseline_us) for w in crown(self._job, entrants, incumbents)]
        if self._job.own_list and winners:
            (winner,) = winners
            objections, evidence = self._job.own_list.vouch(
                Candidate(winner.series.variant, winner.config), self._trials
            )
            if objections:
                self._history.record(*objections)
                self._beat_the_lists_best(self._job.own_list)
                return None
            winners = [replace(winner, evidence=evidence)]
        return winners if self._history.publish(entrants, winners) else None
