"""The loop for one shape: resume, search, race, crown."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from autotune.db.store import Store
from autotune.measure.runner import Runner
from autotune.plan import Job, Observer, Settings, ShapeResult
from autotune.race import Entrant, choose_finalists, crown, is_twin, race_seconds, run_race
from autotune.records import Candidate, Status, Trial, Winner
from autotune.screen import screened_failures
from autotune.search.budget import Budget
from autotune.search.study import Search
from autotune.search.warm import WarmStart, seeds_for, warm_start

_RACE_SHARE = 0.15  # of a shape's seconds


class ShapeRun:
    def __init__(self, job: Job, settings: Settings, store: Store, runner: Runner, observer: Observer) -> None:
        self._job, self._settings, self._store, self._runner, self._observer = job, settings, store, runner, observer
        self._stored = store.trials(task=job.task.name, shape=job.shape.key)
        self._winners = store.winners(job.task.name)
        earlier = [trial for series, trial in self._stored if job.series.get(series.variant) == series]
        earlier = [trial for trial in earlier if self._is_in_space(trial.candidate)]
        retried = [trial for trial in earlier if settings.retry_failed and trial.status != Status.OK]
        self._trials = {trial.candidate: trial for trial in earlier}
        for trial in retried:
            del self._trials[trial.candidate]
        owed = [*(trial.candidate for trial in retried), *filter(self._is_in_space, job.also)]
        self._owed = [candidate for candidate in dict.fromkeys(owed) if candidate not in self._trials]

    def _is_in_space(self, candidate: Candidate) -> bool:
        return self._job.spaces[candidate.variant].fit(candidate.config, self._job.shape) == candidate.config

    def run(self, deadline: float) -> ShapeResult:
        job, earlier = self._job, len(self._trials)
        if not job.spaces:
            return ShapeResult(job.shape, [], [], 0, "no legal config")
        warm = warm_start(job, self._store, self._winners, self._stored)
        budget = Budget(self._settings, job.device.backend != "cpu", is_warm=bool(warm.experiences))
        self._observer.shape_started(job.shape, list(self._trials.values()), budget.most_trials)
        self._runner.load(job.shape, self._trials.values())
        ended = self._search(warm, budget, deadline)
        winners = self._settled_winners() or self._race(deadline)
        return ShapeResult(job.shape, winners, list(self._trials.values()), len(self._trials) - earlier, ended)

    def _new_search(self, warm: WarmStart) -> Search:
        job = self._job
        search = Search(job.spaces, job.shape, self._settings.sampler, self._settings.seed)
        for trial in self._trials.values():
            search.remember(trial)
        if not self._settings.retry_failed:
            search.rule_out(screened_failures(self._store, job))
        search.try_first([*self._incumbents.values(), *job.defaults, *seeds_for(job), *warm.first])
        search.learn_from(warm.experiences)
        return search

    def _search(self, warm: WarmStart, budget: Budget, deadline: float) -> str:
        if not self._owed and (ended := budget.ended(self._trials.values(), deadline)):
            return ended
        search, in_flight = self._new_search(warm), len(self._owed)
        spare_s, search_deadline = _RACE_SHARE * (deadline - time.monotonic()), deadline
        for candidate in self._owed:
            self._runner.submit(search.start(candidate))
        while not (ended := budget.ended(self._trials.values(), search_deadline)) or self._owed:
            # Results are stored before anything else is proposed, so that a kill loses none.
            trial = self._runner.next_trial(0)
            if trial is None:
                has_room = in_flight < self._runner.capacity and budget.may_start(len(self._trials) + in_flight)
                if has_room and not ended and (proposed := search.ask()):
                    self._runner.submit(proposed)
                    in_flight += 1
                    continue
                if not in_flight:
                    break
                left_s = search_deadline - time.monotonic()
                trial = self._runner.next_trial(left_s if 0 < left_s < math.inf else None)
            if trial:
                in_flight -= 1
                self._record(trial)
                search.tell(trial)
                self._observer.trial_finished(trial)
                if deadline < math.inf:
                    search_deadline = deadline - race_seconds(
                        map(self._runner.round_seconds, self._finalists()), spare_s
                    )
        self._runner.abandon()
        return ended or "exhausted"

    def _record(self, trial: Trial) -> None:
        ran = (
            self._job.spaces[trial.variant].what_runs(trial.config, self._job.shape) if trial.ran is None else trial.ran
        )
        trial = replace(trial, ran=None if ran == trial.config else ran)
        with self._store.writing() as writer:
            writer.put_trial(self._job.series[trial.variant], trial)
        self._trials[trial.candidate] = trial
        self._owed = [candidate for candidate in self._owed if candidate != trial.candidate]

    def _holders(self) -> list[Winner]:
        """The stored winners that this run may replace, best first, stale ones too."""
        places = [replace(series, source="", toolchain="") for series in self._job.series.values()]
        here = [w for w in self._winners if replace(w.series, source="", toolchain="") in places]
        return sorted(here, key=lambda w: w.rank_us or 0)

    @cached_property
    def _incumbents(self) -> dict[str, Candidate]:
        held = [Candidate(winner.series.variant, winner.config) for winner in self._holders()]
        incumbents: dict[str, Candidate] = {}
        for candidate in [*filter(self._is_in_space, held), *self._job.defaults]:
            incumbents.setdefault(candidate.variant, candidate)
        return incumbents

    def _settled_winners(self) -> list[Winner]:
        """The stored winners, if they were raced after the last trial; then a repeated command times nothing."""
        winners = [winner for winner in self._holders() if winner.series in self._job.series.values()]
        last_trial = max((trial.created_at for trial in self._trials.values()), default=0)
        raced = {
            winner.series.variant
            for winner in winners
            if winner.created_at >= last_trial and Candidate(winner.series.variant, winner.config) in self._trials
        }
        valid = {trial.variant for trial in self._trials.values() if trial.status == Status.OK}
        is_current = raced == valid == {winner.series.variant for winner in winners}
        return winners if is_current and not self._owes_a_race() else []

    def _owes_a_race(self) -> bool:
        """Whether a good config among the job's `also` has never been a finalist."""
        job = self._job
        waiting = {c for c in job.also if c in self._trials and self._trials[c].time_us}
        entered = self._store.finalists(task=job.task.name, shape=job.shape.key) if waiting else []
        return bool(waiting - {trial.candidate for _, trial in entered})

    def _finalists(self) -> list[Trial]:
        job = self._job
        return choose_finalists(self._trials.values(), [*self._incumbents.values(), job.defaults[0], *job.also])

    def _race(self, deadline: float) -> list[Winner]:
        self._observer.race_started()
        while True:
            entrants = run_race(self._finalists(), self._runner.measure, deadline)
            failed = [entrant for entrant in entrants if entrant.failure]
            for entrant in failed:
                self._disqualify(entrant)
            if not failed:  # otherwise their places go to the next in line
                break
        winners = crown(self._job, entrants, self._incumbents)
        self._publish(entrants, winners)
        return winners

    def _disqualify(self, entrant: Entrant) -> None:
        """Its twins make the same launches, and were never run themselves."""
        verdict = entrant.verdict
        for trial in list(self._trials.values()):
            if is_twin(trial, verdict):
                self._record(replace(verdict, config=trial.config, error=f"in the final race: {verdict.error}"))

    def _publish(self, entrants: Sequence[Entrant], winners: Sequence[Winner]) -> None:
        with self._store.writing() as writer:
            for holder in self._holders():
                trial = self._trials.get(Candidate(holder.series.variant, holder.config))
                if trial and trial.status != Status.OK:
                    writer.withdraw_winner(holder.series)
            for entrant in entrants:
                writer.add_finalists(self._job.series[entrant.trial.variant], [entrant.verdict])
            for winner in winners:
                writer.put_winner(winner)
