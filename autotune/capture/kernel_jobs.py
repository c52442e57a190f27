"""The captured kernels of one kind of device, each of which becomes a job once its configs have voted on its answer."""

import math
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

from autotune.capture.compiles import LARGER, EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import CapturedKernel, LaunchCounts, LaunchFolder, Unreplayable, short_name
from autotune.capture.judge import Judge, Witness, has_majority
from autotune.capture.space import Climb
from autotune.capture.task import task_of
from autotune.core.toolchain import with_knobs
from autotune.db.rows import read_every_winner, read_shapes
from autotune.errors import InputError
from autotune.records import Candidate, Shape, Status, Trial, Winner
from autotune.serve.evidence import LaunchEvidence
from autotune.tasks.triton_kernel import VARIANT
from autotune.tuning.jobs import Job, OwnList, ReadyJob, make_job
from autotune.tuning.running import Run

if TYPE_CHECKING:
    from autotune.tuning.history import TrialHistory

COMPILED_AHEAD = 24  # keys
_VOTED_AHEAD = 2  # more would spend a budget on keys that it never reaches
_POLL_S = 0.02
_VOTING_SHARE = 0.25  # of the time that is left


@dataclass(eq=False)
class KernelOutcome:
    """What became of one captured kernel with one key.

    witnesses: the launches that were saved. The first is the one that is timed.
    counts: of all its launches, with the times that they took in the program.
    weight: its part of the time of all the captured launches, with the configs that the program was given.
    remark: why it has no winner. is_failure: whether that counts against the run; a skipped launch does not.
    list_best: the fastest config of the kernel's own list, as it was raced.
    wrong: the configs of that list that gave a wrong result.
    not_compared: arguments that the configs use as working memory.
    """

    witnesses: list[Witness]
    counts: LaunchCounts
    weight: float
    remark: str = ""
    is_failure: bool = False
    winner: Winner | None = None
    list_best: Trial | None = None
    wrong: Sequence[Trial] = ()
    not_compared: Sequence[str] = ()
    trials: int = 0
    new_trials: int = 0
    listed_tried: int = 0
    is_list_unfinished: bool = False

    @property
    def folder(self) -> LaunchFolder:
        return self.witnesses[0].folder

    @property
    def captured(self) -> CapturedKernel:
        return self.witnesses[0].captured

    @property
    def listed(self) -> int:
        return len({Candidate(VARIANT, config) for config in self.captured.listed})

    def total_us(self, best: Trial | Winner | None) -> float:
        """Of all its launches with that config. Other sizes count in proportion to their time in the program."""
        timed = self.witnesses[0].counts
        if not (best and best.time_us):
            return self.counts.total_us
        all_us = sum(witness.counts.total_us for witness in self.witnesses)
        return best.time_us * (timed.launches * all_us / timed.total_us if timed.total_us else self.counts.launches)

    def drop_tensors(self) -> None:
        for witness in self.witnesses:
            witness.folder.drop_storages()


def _own_winner(history: "TrialHistory") -> Winner | None:
    return next((winner for winner in history.holders if winner.series in history.job.series.values()), None)


class KernelJobs:
    """Votes in one thread, while the kernels that have voted are timed."""

    def __init__(
        self, outcomes: Sequence[KernelOutcome], run: Run, compiles: EarlyCompiles, election: Election, deadline: float
    ) -> None:
        self._run, self._compiles, self._deadline = run, compiles, deadline
        self._judges = {outcome: Judge(outcome.witnesses, election, compiles) for outcome in outcomes}
        self._voted: queue.Queue[KernelOutcome | BaseException | None] = queue.Queue(_VOTED_AHEAD)
        self._started: list[KernelOutcome] = []
        self._outgrown: set[KernelOutcome] = set()  # their stored times may be of a warm-up
        self._taken: set[KernelOutcome] = set()  # started, or in no need of time

    def _job(self, outcome: KernelOutcome) -> Job:
        captured, consensus, environment = outcome.captured, outcome.folder.consensus(), self._run.devices.environment
        versions = with_knobs(environment.versions, captured.knobs)
        toolchain_of = replace(environment, versions=versions).toolchain
        task, climb = task_of(outcome.folder.path), Climb(captured, outcome.weight)
        job = make_job(task, captured.key, environment.device, task.variants, self._run.settings.timing, toolchain_of)
        fastest = [Candidate(VARIANT, config) for config in consensus.fastest_first] if consensus else []
        listed = list(dict.fromkeys([*fastest, *climb.listed]))
        vouch, settings = self._judges[outcome].vouch, self._run.settings

        def next_listed(trials: Mapping[Candidate, Trial]) -> list[Candidate]:
            more = [] if settings.recheck else climb.next_listed(trials) if settings.sampler == "default" else listed
            return [each for each in (*fastest, *more) if each not in trials]

        next_round = (lambda trials: []) if settings.recheck else climb.next_round
        raced = self._run.store.finalists(task=task.name, shape=job.shape.key) if settings.recheck else ()

        return replace(
            job,
            defaults=[Candidate(VARIANT, consensus.reference)] if consensus else job.defaults,
            also=list(dict.fromkeys(trial.candidate for series, trial in raced if series.device == job.device.key)),
            own_list=OwnList(listed, next_listed, next_round, partial(has_majority, listed), vouch, self._deadline),
            label=Shape(kernel=short_name(captured.kernel)),
        )

    def tune(self, has_program_failed: bool) -> None:
        threading.Thread(target=self._vote_on_all, args=(has_program_failed,), daemon=True).start()
        results = self._run.tune(self._ready(), self._deadline)
        for outcome, result in zip(self._started, results, strict=True):
            outcome.new_trials += result.new_trials
        stored_keys = cache(lambda kernel: set(read_shapes(self._run.path, kernel)))
        for outcome, judge in self._judges.items():
            if outcome in self._taken or judge.dispute or outcome.captured.key in stored_keys(outcome.captured.kernel):
                self._conclude(outcome)
            else:
                outcome.remark = outcome.remark or "time ran out"

    def _vote_on_all(self, has_program_failed: bool) -> None:
        try:
            waiting = self._untainted() if has_program_failed else list(self._judges)
            while outcome := self._next_compiled(waiting):
                waiting.remove(outcome)
                try:
                    self._vote(outcome)
                except Unreplayable as reason:
                    outcome.remark = f"skipped: {reason}"
            self._voted.put(None)
        except BaseException as error:
            self._voted.put(error)

    def _untainted(self) -> list[KernelOutcome]:
        """The program's failure may be a config's doing. All that it launched after such a config had bad inputs."""
        firsts = {each: min(witness.captured.launched_at for witness in each.witnesses) for each in self._judges}
        since, culprit = math.inf, ""
        for outcome in sorted(firsts, key=firsts.__getitem__):
            if firsts[outcome] > since:
                outcome.remark = f"it ran after {culprit} was given a config that may be wrong; repeat the command"
                continue
            history = self._run.history(self._job(outcome), self._run.settings.retry_failed)
            verdicts, at = self._judges[outcome].blame(history.trials)
            self._record(outcome, verdicts)
            since, culprit = min((since, culprit), (at, outcome.captured.kernel))
        return [outcome for outcome, judge in self._judges.items() if not (outcome.remark or judge.dispute)]

    def _record(self, outcome: KernelOutcome, verdicts: Sequence[Trial]) -> None:
        if verdicts:
            self._run.store.create()
            self._run.history(self._job(outcome)).record(*verdicts)

    def _next_compiled(self, waiting: Sequence[KernelOutcome]) -> KernelOutcome | None:
        """The heaviest whose voters are compiled."""
        while waiting and time.monotonic() < self._deadline:
            self._run.devices.require_running()
            ahead = {each: self._compiles.voters(each.folder, each.captured) for each in waiting[:COMPILED_AHEAD]}
            for outcome, voters in ahead.items():
                if not wait(voters, timeout=0).not_done:
                    return outcome
            time.sleep(_POLL_S)
        return None

    def _vote(self, outcome: KernelOutcome) -> None:
        judge, retry_failed, timing = self._judges[outcome], self._run.settings.retry_failed, self._run.settings.timing
        for winner in self._stored_winners(outcome):
            timed_bytes = LaunchEvidence.of(winner).timed_bytes if winner.series.timing == timing else 0
            if 0 < LARGER * timed_bytes < outcome.captured.tensor_bytes:
                self._outgrown.add(outcome)
            self._hear_again(outcome, winner)
        history = self._run.history(self._job(outcome), retry_failed)
        if self._is_settled(history) and outcome not in self._outgrown:
            self._taken.add(outcome)
        elif not judge.dispute:
            hurry_at = time.monotonic() + _VOTING_SHARE * (self._deadline - time.monotonic())
            self._record(outcome, judge.find_reference(history.trials, hurry_at))
            if not judge.dispute:
                self._voted.put(outcome)

    def _stored_winners(self, outcome: KernelOutcome) -> list[Winner]:
        """Of today's code, in any timing mode and toolchain, since any of them may be served."""
        captured = outcome.captured
        stored = read_every_winner(self._run.path, captured.kernel, captured.device.key, captured.key.key)
        return [winner for winner in stored if captured.source and winner.series.source == captured.source.digest]

    def _hear_again(self, outcome: KernelOutcome, winner: Winner) -> None:
        """This run's launches may show what an earlier run's could not."""
        job, judge, candidate = self._job(outcome), self._judges[outcome], Candidate(VARIANT, winner.config)
        while job.admits(candidate) and not judge.dispute:
            trials = self._run.history(job).trials
            if candidate in trials and trials[candidate].status != Status.OK:
                return
            failures, stored = judge.vouch(candidate, trials, has_won=True)
            self._record(outcome, failures)
            if stored and winner.series == job.series[VARIANT]:
                then, now = LaunchEvidence.of(winner), LaunchEvidence(**stored)
                sizes, timed_bytes = sorted({*then.sizes, *now.sizes}), then.timed_bytes or now.timed_bytes
                with self._run.store.writing() as writer:
                    both = replace(now, sizes=sizes, timed_bytes=timed_bytes)
                    writer.put_winner(replace(winner, evidence=both.as_stored()))
            if not failures:
                return

    def _is_settled(self, history: "TrialHistory") -> bool:
        """Whether an earlier run has left nothing to time."""
        job, settings = history.job, self._run.settings
        assert job.own_list
        is_open = bool(job.own_list.next_listed(history.trials)) or settings.sampler != "default"
        is_open = is_open or bool(job.own_list.next_round(history.trials))
        is_spent = settings.trials is not None and len(history.trials) >= settings.trials
        return bool(history.settled_winners()) and not history.retried and (is_spent or not is_open)

    def _ready(self) -> Iterator[ReadyJob]:
        while (outcome := self._voted.get()) is not None:
            if isinstance(outcome, BaseException):
                raise outcome
            if time.monotonic() >= self._deadline and self._started:
                continue
            left = sum(each.weight for each in self._judges if each not in self._taken and not each.remark)
            job = replace(self._job(outcome), times_anew=outcome in self._outgrown)
            try:
                ready = self._run.ready(job, outcome.weight / left if outcome.weight and left else 1.0)
            except InputError as error:
                outcome.remark = f"skipped: {str(error).splitlines()[0]}"
                continue
            self._started.append(outcome)
            self._taken.add(outcome)
            consensus = outcome.folder.consensus()
            outcome.not_compared = list(dict.fromkeys(consensus.scratch.values())) if consensus else []
            # Gigabytes take seconds to remove, so that is done beside the other kernels' work.
            yield ready if self._run.devices.kinds_left() else replace(ready, afterwards=outcome.drop_tensors)

    def _conclude(self, outcome: KernelOutcome) -> None:
        """From the store, so that a kernel that an earlier run settled is reported in the same way."""
        for winner in self._stored_winners(outcome) if self._judges[outcome].dispute else ():
            with self._run.store.writing() as writer:
                writer.withdraw_winner(winner.series, winner.config)
        job = self._job(outcome)
        assert job.own_list
        history, listed = self._run.history(job), job.own_list.configs
        outcome.trials, outcome.listed_tried = len(history.trials), sum(each in history.trials for each in listed)
        outcome.wrong = [t for c, t in history.trials.items() if c in listed and t.status == Status.WRONG_RESULT]
        outcome.is_list_unfinished = bool(job.own_list.next_listed(history.trials))
        outcome.winner = _own_winner(history)
        raced = self._run.store.finalists(task=job.task.name, shape=job.shape.key)
        latest = {trial.candidate: trial for series, trial in raced if series in job.series.values()}
        passed = [each for each in listed if each in history.trials and history.trials[each].time_us]
        rivals = [latest[each] for each in passed if each in latest] or [history.trials[each] for each in passed]
        won = outcome.winner and Candidate(VARIANT, outcome.winner.config)
        outcome.list_best = min(rivals, key=lambda t: (t.candidate != won, t.time_us), default=None)
        doubts = (trial.error for trial in history.trials.values() if trial.is_doubt)
        if not outcome.winner and not outcome.remark:
            if dispute := self._judges[outcome].dispute or next(doubts, ""):
                outcome.remark, outcome.is_failure = f"{dispute}, so it gets no winner", True
            else:
                outcome.is_failure = outcome in self._started and time.monotonic() < self._deadline
                outcome.remark = "most of its configs fail the check" if outcome.is_failure else "time ran out"
