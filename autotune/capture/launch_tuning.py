"""Tuning the launches that were saved: each gets its reference by a vote, and then runs as a job."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from autotune.capture.election import Election
from autotune.capture.folder import LaunchFolder
from autotune.capture.head_start import HeadStart
from autotune.capture.kernel_run import KernelRun, is_settled
from autotune.capture.launch import NoMajority, Unreplayable
from autotune.capture.outcome import KernelOutcome
from autotune.capture.task import task_of
from autotune.capture.widening import Widening
from autotune.core.devices import CPU
from autotune.db.store import Store
from autotune.plan import Observer
from autotune.records import Candidate, Status
from autotune.serve.triton_kernel import VARIANT
from autotune.tuning.jobs import Job, Settings, make_job
from autotune.tuning.ledger import Ledger
from autotune.tuning.overlap import Overlap, ReadyJob
from autotune.workers.device_pool import DevicePool
from autotune.workers.process import DEFAULT_TIMEOUT_S
from autotune.workers.transport import PackedTask, RunSpec, Workload

_POLL_S = 0.02
_VOTING_SHARE = 0.25  # of the time that is left


@dataclass(eq=False)
class _Kernel:
    folder: LaunchFolder
    outcome: KernelOutcome
    job: Job
    widening: Widening


class LaunchTuning:
    def __init__(
        self, head_start: HeadStart, settings: Settings, store: Store, observer: Observer, deadline: float
    ) -> None:
        self._head_start, self._settings, self._store = head_start, settings, store
        self._observer, self._deadline = observer, deadline
        self._elected: queue.SimpleQueue[_Kernel | BaseException | None] = queue.SimpleQueue()
        self._started: list[_Kernel] = []

    def run(self, found: Sequence[tuple[LaunchFolder, KernelOutcome]], names: Sequence[str | None]) -> None:
        folder, first = found[0][0], found[0][1].launch
        self._head_start.withdraw()
        spec = RunSpec(
            PackedTask.of(task_of(folder.path, with_consensus=False)), self._settings.timing, self._settings.timeout
        )
        names = [name or ("cpu" if first.device == CPU else None) for name in names]
        with closing(
            DevicePool(spec, names, head_start=self._head_start.hand_over(first.device == CPU))
        ) as self._devices:
            for each, outcome in found:  # the heaviest first, while the measuring worker starts
                self._head_start.compile(each, outcome.launch)
            self._devices.next_kind()
            self._settings.require_timing_on(self._devices.device)
            kernels = [kernel for each, outcome in found if (kernel := self._plan(each, outcome))]
            unsettled = [k for k in kernels if not is_settled(k.job, k.widening, self._store, self._settings)]
            if unsettled:
                self._observer.run_started(self._devices.device, {})
                threading.Thread(target=self._elect_all, args=(unsettled,), daemon=True).start()
                overlap = Overlap(self._devices, self._settings, self._store, self._observer)
                for kernel, result in zip(
                    self._started, overlap.run(self._ready(unsettled), self._deadline), strict=True
                ):
                    kernel.outcome.new_trials = result.new_trials
        for kernel in kernels:
            self._conclude(kernel)

    def _plan(self, folder: LaunchFolder, outcome: KernelOutcome) -> _Kernel | None:
        launch, environment = outcome.launch, self._devices.environment
        if launch.device.key != environment.device.key:
            outcome.remark = f"skipped: it ran on {launch.device}, and this run measures on {environment.device}"
            return None
        task = task_of(folder.path)
        job = make_job(
            task, launch.key, environment.device, task.variants, self._settings.timing, environment.toolchain
        )
        return _Kernel(folder, outcome, job, Widening(launch, outcome.share))

    def _elect_all(self, kernels: Sequence[_Kernel]) -> None:
        """In a thread, so that one kernel's configs vote while another's are timed."""
        waiting, timeout_s = list(kernels), self._settings.timeout or DEFAULT_TIMEOUT_S
        try:
            server, devices = self._head_start.fork_server, self._devices
            with closing(Election(server, devices.device, timeout_s, devices.require_running)) as election:
                while kernel := self._next_compiled(waiting):
                    waiting.remove(kernel)
                    self._elect(election, kernel)
                self._elected.put(None)
        except BaseException as error:
            self._elected.put(error)

    def _next_compiled(self, waiting: Sequence[_Kernel]) -> _Kernel | None:
        """The heaviest whose list is compiled."""
        while waiting and time.monotonic() < self._deadline:
            self._devices.require_running()
            for kernel in waiting:
                if not wait(self._head_start.compiling.get(kernel.folder.name, ()), timeout=0).not_done:
                    return kernel
            time.sleep(_POLL_S)
        return None

    def _elect(self, election: Election, kernel: _Kernel) -> None:
        compiled = [future.result() for future in self._head_start.compiling.get(kernel.folder.name, ())]
        failed = {each.candidate: each.error for each in compiled if each.status not in (None, Status.OK)}
        configs = [candidate.config for candidate in kernel.widening.listed if candidate not in failed]
        hurry_at = time.monotonic() + _VOTING_SHARE * (self._deadline - time.monotonic())
        try:
            if not configs:
                raise Unreplayable(f"none of its configs compiles: {failed.popitem()[1].splitlines()[0]}")
            kernel.folder.settle(election.hold(kernel.folder, configs, hurry_at))
            self._elected.put(kernel)
        except Unreplayable as reason:
            kernel.outcome.remark = f"skipped: {reason}"
        except NoMajority as reason:
            kernel.outcome.remark, kernel.outcome.is_failure = f"{reason}, so nothing is stored", True

    def _ready(self, kernels: Sequence[_Kernel]) -> Iterator[ReadyJob]:
        while (kernel := self._elected.get()) is not None:
            if isinstance(kernel, BaseException):
                raise kernel
            consensus = kernel.folder.consensus()
            assert consensus
            task = task_of(kernel.folder.path)
            workload = Workload(PackedTask.of(task), kernel.job.shape)
            if time.monotonic() >= self._deadline and self._started:
                continue
            peak_bytes = self._devices.preview(workload)
            self._store.create()
            left = sum(k.outcome.share for k in kernels if k not in self._started and not k.outcome.remark)
            self._started.append(kernel)
            kernel.outcome.not_compared = list(dict.fromkeys(consensus.scratch.values()))
            order = [*(Candidate(VARIANT, config) for config in consensus.fastest_first), *kernel.widening.listed]
            job = replace(kernel.job, task=task, defaults=[Candidate(VARIANT, consensus.reference)])
            share = kernel.outcome.share / left if left else 1.0
            yield ReadyJob(
                job,
                workload,
                peak_bytes,
                share or 1.0,
                partial(KernelRun, kernel.folder, kernel.widening, order, self._deadline),
            )

    def _conclude(self, kernel: _Kernel) -> None:
        """From the store, so that a kernel that an earlier run settled is reported in the same way."""
        job, outcome, listed = kernel.job, kernel.outcome, kernel.widening.listed
        ledger = Ledger(job, self._store, retry_failed=False)
        outcome.trials = len(ledger.trials)
        outcome.wrong = [t for c, t in ledger.trials.items() if c in listed and t.status == Status.WRONG_RESULT]
        outcome.winner = next((winner for winner in ledger.holders if winner.series in job.series.values()), None)
        raced = self._store.finalists(task=job.task.name, shape=job.shape.key)
        latest = {trial.candidate: trial for series, trial in raced if series in job.series.values()}
        rivals = [trial for candidate, trial in latest.items() if candidate in listed and trial.time_us]
        won = outcome.winner and Candidate(VARIANT, outcome.winner.config)
        outcome.list_best = min(rivals, key=lambda trial: (trial.candidate != won, trial.time_us), default=None)
        if not outcome.winner and not outcome.remark:
            outcome.is_failure = kernel in self._started and time.monotonic() < self._deadline
            outcome.remark = "most of its configs fail the check" if outcome.is_failure else "time ran out"
