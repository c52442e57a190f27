"""`autotune run -- COMMAND`: capture the command's launches, find each one's right answer, and tune each as a task."""

import math
import queue
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.capture.election import Election
from autotune.capture.folder import (
    CapturedKernel,
    CaptureFolder,
    LaunchCounts,
    LaunchFolder,
    NoMajority,
    Unreplayable,
    Wanted,
)
from autotune.capture.program import Ending, capture_folder, handling, started_program
from autotune.capture.space import Climb
from autotune.capture.task import task_of, task_without_reference
from autotune.core.devices import CPU, Device, runnable_devices
from autotune.core.toolchain import base_versions
from autotune.db.location import StorePath, store_path
from autotune.plan import Observer
from autotune.records import Candidate, Compiled, Shape, Status, Trial, Winner
from autotune.tasks.triton_kernel import VARIANT
from autotune.tuning.jobs import Job, OwnList, ReadyJob, Settings, make_job
from autotune.tuning.running import Run
from autotune.workers.compile_pool import CompilePool
from autotune.workers.process import DEFAULT_TIMEOUT_S, Crew, needs_triton
from autotune.workers.transport import pack

_POLL_S = 0.02
_VOTING_SHARE = 0.25  # of the time that is left


@dataclass(eq=False)
class KernelOutcome:
    """What became of one captured kernel with one key.

    share: of the time of all the captured launches.
    remark: why it has no winner. is_failure: whether that counts against the run; a skipped launch does not.
    list_best: the fastest config of the kernel's own list, as it was raced.
    wrong: the configs of that list that gave a wrong result.
    not_compared: arguments that the configs use as working memory.
    """

    folder: LaunchFolder
    captured: CapturedKernel
    counts: LaunchCounts
    share: float
    remark: str = ""
    is_failure: bool = False
    winner: Winner | None = None
    list_best: Trial | None = None
    wrong: Sequence[Trial] = ()
    not_compared: Sequence[str] = ()
    trials: int = 0
    new_trials: int = 0


@dataclass(frozen=True)
class ProgramResult:
    """What `autotune run -- COMMAND` reports."""

    ending: Ending
    timing: str
    store: Path
    kernels: Sequence[KernelOutcome]  # the largest share first

    @property
    def succeeded(self) -> bool:
        return bool(self.kernels) and not self.ending.failure and not any(each.is_failure for each in self.kernels)


def tune_program(
    command: Sequence[str], wanted: Wanted, settings: Settings, device: Any, cluster: str | None, db: StorePath,
    observer: Observer, keep_stdout: bool = False,
) -> ProgramResult:  # fmt: skip
    """The program's own time counts against `settings.seconds`, but leaves at least half of them for tuning."""
    started, seconds = time.monotonic(), settings.seconds or math.inf
    names = runnable_devices(device)
    with (
        closing(Run(settings, store_path(db), observer)) as run,
        handling(signal.SIGTERM, signal.default_int_handler),  # so that the saved tensors are removed
        capture_folder(replace(wanted, store=run.path)) as folder,
        closing(_EarlyCompiles(folder, settings.timeout)) as compiles,
    ):
        if cluster:  # a wrong address should not cost the program's whole run
            from autotune.workers.cluster import require_cluster

            require_cluster(cluster, names)
        with started_program(command, folder, keep_stdout) as wait_for_its_end:
            run.prepare()  # while the program does its own imports
            ending = wait_for_its_end(compiles.look)
        deadline = max(started + seconds, time.monotonic() + seconds / 2)
        outcomes = _heaviest_of_each_key(folder, wanted)
        if waiting := [outcome for outcome in outcomes if not outcome.remark]:
            names = [name or ("cpu" if waiting[0].captured.device == CPU else None) for name in names]
            compiles.cancel_waiting()
            run.start(
                [task_without_reference(each.folder.path, each.captured) for each in waiting],
                names,
                cluster,
                compiles.pool,
            )
            for outcome in waiting:  # the heaviest first, while the measuring worker starts
                compiles.add(outcome.folder, outcome.captured)
            _tune_on_each_kind(waiting, run, compiles, deadline, bool(cluster))
    return ProgramResult(ending, settings.timing, run.path, outcomes)


def _tune_on_each_kind(
    outcomes: Sequence[KernelOutcome], run: Run, compiles: "_EarlyCompiles", deadline: float, is_remote: bool
) -> None:
    devices = []
    for environment in run.kinds():
        devices.append(device := environment.device)
        if ours := [outcome for outcome in outcomes if outcome.captured.device.key == device.key]:
            # The vote is held here, where the tensors are.
            _KernelJobs(ours, run, compiles, deadline).tune(ours[0].captured.device if is_remote else device)
    for outcome in outcomes:
        if (device := outcome.captured.device).key not in (each.key for each in devices):
            outcome.remark = f"skipped: it ran on {device}, and this run measures on {', '.join(map(str, devices))}"


def _heaviest_of_each_key(folder: CaptureFolder, wanted: Wanted) -> list[KernelOutcome]:
    """A key may have been saved at several sizes. It is tuned at the one that took the most time."""
    counts = folder.counts()
    total_us = sum(each.total_us for each in counts.values()) or 1.0
    by_key: dict[object, list[tuple[LaunchFolder, CapturedKernel, LaunchCounts]]] = {}
    for each in folder.launch_folders():
        if (captured := each.captured()) and wanted.includes(captured.kernel):
            found = each, captured, counts.get(each.name, LaunchCounts())
            by_key.setdefault((captured.kernel, captured.key, captured.device.key), []).append(found)
    outcomes = []
    for sizes in by_key.values():
        each, captured, _ = max(sizes, key=lambda size: (size[0].is_whole(), size[2].total_us))
        share = sum(used.total_us for _, _, used in sizes) / total_us
        used = sum((used for _, _, used in sizes), LaunchCounts())
        outcomes.append(KernelOutcome(each, captured, used, share, _why_skipped(each, captured)))
    return sorted(outcomes, key=lambda outcome: -outcome.share)


def _why_skipped(folder: LaunchFolder, captured: CapturedKernel) -> str:
    if captured.skipped or not folder.is_whole():
        return f"skipped: {captured.skipped or 'the program ended while it was being saved'}"
    if captured.versions != base_versions():
        return "skipped: the program has another torch or Triton; install autotune beside them, and run it from there"
    return ""


class _EarlyCompiles:
    """Compiles the lists of a program's kernels while the program is still running. It never touches the GPU."""

    def __init__(self, folder: CaptureFolder, timeout_s: float | None) -> None:
        self._folder, self._timeout_s = folder, timeout_s
        self._crew, self._met = Crew(needs_triton([None])), set[str]()
        self.pool: CompilePool | None = None
        self.futures: dict[str, list[Future[Compiled]]] = {}  # by the name of a launch's folder

    def look(self) -> None:
        for folder in self._folder.launch_folders():
            if folder.name not in self._met and (captured := folder.captured()):
                self._met.add(folder.name)
                self.add(folder, captured)

    def add(self, folder: LaunchFolder, captured: CapturedKernel) -> None:
        """Those that are not yet under way, after all that have been asked for."""
        if captured.listed and captured.device != CPU and captured.versions == base_versions():
            payload = pack(task_of(folder.path))
            self.pool = self.pool or CompilePool(self._crew, payload, captured.device, self._timeout_s, spare_cores=1)
            if self.pool.device.key == captured.device.key:
                listed = (Candidate(VARIANT, config) for config in captured.listed)
                self.futures[folder.name] = [
                    self.pool.ahead(captured.key, captured.layouts, c, payload) for c in listed
                ]

    def cancel_waiting(self) -> None:
        """So that they can be asked for again in a better order."""
        for futures in self.futures.values():
            for future in futures:
                future.cancel()

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._crew.close()


class _KernelJobs:
    """The captured kernels of one kind of device. Each becomes a job once its configs have voted on its answer."""

    def __init__(self, outcomes: Sequence[KernelOutcome], run: Run, compiles: _EarlyCompiles, deadline: float) -> None:
        self._run, self._compiles, self._deadline = run, compiles, deadline
        self._jobs = {outcome: self._job(outcome) for outcome in outcomes}
        self._voted: queue.SimpleQueue[KernelOutcome | BaseException | None] = queue.SimpleQueue()
        self._started: list[KernelOutcome] = []

    def _job(self, outcome: KernelOutcome) -> Job:
        captured, consensus, environment = outcome.captured, outcome.folder.consensus(), self._run.devices.environment
        task, climb = task_of(outcome.folder.path), Climb(captured, outcome.share)
        job = make_job(
            task, captured.key, environment.device, task.variants, self._run.settings.timing, environment.toolchain
        )
        fastest = [Candidate(VARIANT, config) for config in consensus.fastest_first] if consensus else []
        listed = list(dict.fromkeys([*fastest, *climb.listed]))
        return replace(
            job,
            defaults=[Candidate(VARIANT, consensus.reference)] if consensus else job.defaults,
            own_list=OwnList(listed, climb.next_round, self._deadline, bool(captured.widened)),
            label=Shape(kernel=captured.kernel.partition("#")[0].rpartition(".")[2]),
        )

    def tune(self, voting_device: Device) -> None:
        if unsettled := [outcome for outcome, job in self._jobs.items() if not self._is_settled(job)]:
            self._run.observer.run_started(self._run.devices.device, {})
            threading.Thread(target=self._vote_on_all, args=(unsettled, voting_device), daemon=True).start()
            results = self._run.tune(self._ready(unsettled), self._deadline)
            for outcome, result in zip(self._started, results, strict=True):
                outcome.new_trials += result.new_trials
        for outcome in self._jobs:
            self._conclude(outcome)

    def _is_settled(self, job: Job) -> bool:
        """Whether an earlier run has left nothing to do, so that not even a vote is needed."""
        assert job.own_list
        history, settings = self._run.history(job, self._run.settings.retry_failed), self._run.settings
        is_open = any(each not in history.trials for each in job.own_list.configs) or settings.sampler != "default"
        is_open = is_open or bool(job.own_list.next_round(history.trials))
        is_spent = settings.trials is not None and len(history.trials) >= settings.trials
        return bool(history.settled_winners()) and not history.retried and (is_spent or not is_open)

    def _vote_on_all(self, outcomes: Sequence[KernelOutcome], device: Device) -> None:
        """In a thread, so that one kernel's configs vote while another's are timed."""
        waiting, timeout_s = list(outcomes), self._run.settings.timeout or DEFAULT_TIMEOUT_S
        try:
            with closing(Election(device, timeout_s, self._run.devices.require_running)) as election:
                while outcome := self._next_compiled(waiting):
                    waiting.remove(outcome)
                    self._vote(election, outcome)
                self._voted.put(None)
        except BaseException as error:
            self._voted.put(error)

    def _next_compiled(self, waiting: Sequence[KernelOutcome]) -> KernelOutcome | None:
        """The heaviest whose list is compiled."""
        while waiting and time.monotonic() < self._deadline:
            self._run.devices.require_running()
            for outcome in waiting:
                if not wait(self._compiles.futures.get(outcome.folder.name, ()), timeout=0).not_done:
                    return outcome
            time.sleep(_POLL_S)
        return None

    def _vote(self, election: Election, outcome: KernelOutcome) -> None:
        folder = outcome.folder
        compiled = [future.result() for future in self._compiles.futures.get(folder.name, ())]
        failed = {each.candidate: each.error for each in compiled if each.status not in (None, Status.OK)}
        listed = dict.fromkeys(Candidate(VARIANT, config) for config in outcome.captured.listed)
        configs = [candidate.config for candidate in listed if candidate not in failed]
        hurry_at = time.monotonic() + _VOTING_SHARE * (self._deadline - time.monotonic())
        try:
            if not configs:
                raise Unreplayable(f"none of its configs compiles: {failed.popitem()[1].splitlines()[0]}")
            folder.settle(folder.consensus() or election.hold(folder, configs, hurry_at))
            self._voted.put(outcome)
        except Unreplayable as reason:
            outcome.remark = f"skipped: {reason}"
        except NoMajority as reason:
            outcome.remark, outcome.is_failure = f"{reason}, so nothing is stored", True

    def _ready(self, outcomes: Sequence[KernelOutcome]) -> Iterator[ReadyJob]:
        while (outcome := self._voted.get()) is not None:
            if isinstance(outcome, BaseException):
                raise outcome
            if time.monotonic() >= self._deadline and self._started:
                continue
            left = sum(each.share for each in outcomes if each not in self._started and not each.remark)
            ready = self._run.ready(self._job(outcome), outcome.share / left if outcome.share and left else 1.0)
            self._started.append(outcome)
            consensus = outcome.folder.consensus()
            outcome.not_compared = list(dict.fromkeys(consensus.scratch.values())) if consensus else []
            # Gigabytes take seconds to remove, so that is done beside the other kernels' work.
            yield ready if self._run.devices.kinds_left() else replace(ready, afterwards=outcome.folder.drop_storages)

    def _conclude(self, outcome: KernelOutcome) -> None:
        """From the store, so that a kernel that an earlier run settled is reported in the same way."""
        job = self._jobs[outcome]
        assert job.own_list
        history, listed = self._run.history(job), job.own_list.configs
        outcome.trials = len(history.trials)
        outcome.wrong = [t for c, t in history.trials.items() if c in listed and t.status == Status.WRONG_RESULT]
        outcome.winner = next((winner for winner in history.holders if winner.series in job.series.values()), None)
        raced = self._run.store.finalists(task=job.task.name, shape=job.shape.key)
        latest = {trial.candidate: trial for series, trial in raced if series in job.series.values()}
        rivals = [trial for candidate, trial in latest.items() if candidate in listed and trial.time_us]
        won = outcome.winner and Candidate(VARIANT, outcome.winner.config)
        outcome.list_best = min(rivals, key=lambda trial: (trial.candidate != won, trial.time_us), default=None)
        if not outcome.winner and not outcome.remark:
            outcome.is_failure = outcome in self._started and time.monotonic() < self._deadline
            outcome.remark = "most of its configs fail the check" if outcome.is_failure else "time ran out"
