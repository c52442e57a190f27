"""One shape's trials and winners, in memory and in the store, which other tuners may be writing too."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from autotune.db.rows import read_every_winner
from autotune.db.store import Store, Writer
from autotune.errors import Cause
from autotune.records import Candidate, Config, Series, Status, Trial, Winner
from autotune.serve.failures import Verdict, is_fault, standing_failure
from autotune.serve.winners import in_force, is_of_another_task, other_file
from autotune.tasks.definitions import definitions_of
from autotune.tasks.source import Source, defined_in, has_dropped_value
from autotune.tuning.jobs import Job
from autotune.tuning.race import Entrant, is_twin


def _held(winner: Winner) -> Candidate:
    return Candidate(winner.series.variant, winner.config)


def may_win(job: Job, series: Series, config: Config) -> bool:
    """Whether a stored config may enter this job: not with a value that was taken out of the space."""
    name = series.variant
    return name in job.spaces and not has_dropped_value(config, series, job.series[name], job.spaces[name])


class TrialHistory:
    """What is known of one job.

    trials: the verdicts that hold for it, of this run and of earlier ones.
    retried: the configs that were left out of `trials`, so that they are tried again.
    holders: each variant's stored winner, which may be stale.
    """

    def __init__(self, job: Job, store: Store, retry_failed: bool) -> None:
        self.job, self._store = job, store
        self.trials: dict[Candidate, Trial] = {}
        self.retried: list[Candidate] = []
        self.refresh()
        if retry_failed:
            self.forget(lambda trial: trial.status != Status.OK)

    def forget(self, is_void: Callable[[Trial], bool]) -> None:
        """Those configs are tried again, and their new verdicts replace the stored ones."""
        self.retried += [candidate for candidate, trial in self.trials.items() if is_void(trial)]
        self.trials = {candidate: trial for candidate, trial in self.trials.items() if not is_void(trial)}

    def refresh(self) -> None:
        """Take in what the store has now."""
        job = self.job
        self.stored = self._store.trials(task=job.task.name, shape=job.shape.key)  # under any conditions
        self._akin = self._akin_among({series for series, _ in self.stored})
        self._winners = read_every_winner(self._store.path, job.task.name, job.device.key, job.shape.key)
        self.holders = self._holders_among(self._winners)
        verdicts: dict[Candidate, list[Verdict]] = {}
        for series, trial in self.stored:
            if series in self._akin and self._may_resume(series, trial):
                verdicts.setdefault(trial.candidate, []).append(Verdict(series, trial))
        for candidate, found in verdicts.items():
            ours = [trial for series, trial in found if series.timing == job.series[series.variant].timing]
            if fault := standing_failure([v for v in found if is_fault(v.trial) or v.trial.status == Status.OK]):
                self.trials[candidate] = fault.trial  # in whichever timing mode it was seen
            elif ours and (ours[-1].status != Status.OK or candidate not in self.trials):
                self.trials[candidate] = ours[-1]

    def _akin_among(self, stored: set[Series]) -> set[Series]:
        """Those whose verdicts hold for this run: of the same code, check, device and toolchain, in any timing mode."""
        akin = set()
        for ours in self.job.series.values():
            near = [s for s in stored if replace(s, timing=ours.timing).place == ours.place]
            same = {s for s in near if Source.parse(s.source).of_trials == Source.parse(ours.source).of_trials}
            akin |= {s for s in same if s.toolchain == ours.toolchain}
        return akin

    def _may_resume(self, series: Series, trial: Trial) -> bool:
        return self.job.admits(trial.candidate) and (
            trial.status != Status.OK or may_win(self.job, series, trial.config)
        )

    def _rivals_among(self, winners: Iterable[Winner]) -> list[Winner]:
        places = [series.place for series in self.job.series.values()]
        return [w for w in winners if w.series.place in places and not is_of_another_task(w, self.job.task)]

    def _holders_among(self, winners: Iterable[Winner]) -> list[Winner]:
        """Each variant's winner so far, best first: this very series', or else a stale one."""
        job, rivals = self.job, self._rivals_among(winners)
        holders = []
        for ours in job.series.values():
            own = [winner for winner in rivals if winner.series.variant == ours.variant]
            same = [winner for winner in own if winner.series == ours]
            holders += same or in_force(own, job.task, lambda _, toolchain=ours.toolchain: toolchain)  # type: ignore[misc]
        return sorted(holders, key=lambda winner: winner.rank_us or 0)

    def _withdraw_failed(self, writer: Writer, winners: Iterable[Winner], failed: Container[Candidate]) -> None:
        """Another toolchain's winner stays, since it may be right there; so does another file's."""
        for winner in self._rivals_among(winners):
            toolchain = self.job.series[winner.series.variant].toolchain
            is_ours = winner.series.toolchain == toolchain or winner.series in self._akin
            if _held(winner) in failed and is_ours and not other_file(winner, self.job.task):
                writer.withdraw_winner(winner.series, winner.config)

    def incumbents(self) -> dict[str, Candidate]:
        """For each variant the config to beat, the overall holder first."""
        found: dict[str, Candidate] = {}
        held = (_held(winner) for winner in self.holders if may_win(self.job, winner.series, winner.config))
        held = (each for each in held if self.job.entrants is None or each in self.job.entrants)
        for candidate in [*filter(self.job.admits, held), *self.job.defaults]:
            found.setdefault(candidate.variant, candidate)
        return found

    def unusable_holders(self) -> list[str]:
        job = self.job
        found = ((w, job.spaces[w.series.variant].misfit(w.config, job.shape)) for w in self.holders)
        namesakes = sorted({file for winner in self._winners if (file := other_file(winner, job.task))})
        return [
            *(
                f"The stored winner of {w.series.variant} for {job.shape} can't be used: {why}."
                for w, why in found
                if why
            ),
            *(f"The task in {file} is called {job.task.name} too. Each keeps its own results." for file in namesakes),
        ]

    def _as_stored(self, trial: Trial) -> Trial:
        job = self.job
        ran = job.spaces[trial.variant].what_runs(trial.config, job.shape) if trial.ran is None else trial.ran
        cause = Cause.RETRIED if trial.status == Status.OK and trial.candidate in self.retried else trial.cause
        return replace(Trial.of(trial), ran=None if ran == trial.config else ran, cause=cause, migrated=None)

    def record(self, *trials: Trial) -> None:
        """In one commit, which can take longer than a trial on a GPU."""
        stored = [self._as_stored(trial) for trial in trials]
        with self._store.writing() as writer:
            for trial in stored:
                # A pass does not overwrite a failure that another tuner has just seen.
                replacing = trial.status != Status.OK or trial.candidate in self.retried
                writer.put_trial(self.job.series[trial.variant], trial, replacing)
                if trial.status != Status.OK:
                    self._withdraw_failed(writer, self._winners, [trial.candidate])
        self.trials |= {trial.candidate: trial for trial in stored}

    def disqualify(self, verdict: Trial) -> None:
        """Fail a config that had passed. Its twins make the same launches, and were never run themselves."""
        passed = self.trials[verdict.candidate]
        for trial in [trial for trial in self.trials.values() if is_twin(trial, passed)]:
            self.record(replace(verdict, config=trial.config, ran=trial.ran, trace=trial.trace))

    def settled_winners(self) -> list[Winner]:
        """The stored winners, if they were raced after the last trial; then a repeated command times nothing."""
        job = self.job
        winners = [winner for winner in self.holders if winner.series in job.series.values()]
        last_trial = max((trial.created_at for trial in self.trials.values()), default=0)
        passed = {candidate for candidate, trial in self.trials.items() if trial.status == Status.OK}
        admitted = passed if job.entrants is None else passed & {*job.entrants}
        raced = {w.series.variant for w in winners if w.created_at >= last_trial and _held(w) in admitted}
        valid = {candidate.variant for candidate in passed}
        is_current = raced == valid == {winner.series.variant for winner in winners}
        return winners if is_current and not self._owes_a_race() else []

    def _owes_a_race(self) -> bool:
        """Whether a good config among the job's `also` has never been a finalist."""
        job = self.job
        waiting = {c for c in (*job.also, *(job.entrants or ())) if c in self.trials and self.trials[c].time_us}
        entered = self._store.finalists(task=job.task.name, shape=job.shape.key) if waiting else []
        return bool(waiting - {trial.candidate for _, trial in entered})

    def publish(self, entrants: Sequence[Entrant], winners: Sequence[Winner]) -> bool:
        """False, with nothing written, if another tuner has meanwhile crowned a config that was not in this race."""
        job = self.job
        met = {*(entrant.trial.candidate for entrant in entrants), *map(_held, self.holders)}
        with self._store.writing() as writer:
            stored = writer.winners_at(job.task.name, job.device.key, job.shape.key)
            if any(_held(holder) not in met for holder in self._holders_among(stored)):
                return False
            self._withdraw_failed(writer, stored, {c for c, trial in self.trials.items() if trial.status != Status.OK})
            for entrant in entrants:
                writer.add_finalists(job.series[entrant.trial.variant], [entrant.verdict])
            for winner in winners:
                evidence = winner.evidence or definitions_of(job.task, job.task.variant(winner.series.variant))
                writer.put_winner(replace(winner, defined_in=defined_in(job.task), evidence=evidence))
        return True
