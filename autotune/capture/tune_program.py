"""`autotune run -- COMMAND`: capture the command's launches, find each one's right answer, and tune each as a task."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.capture.compiles import EarlyCompiles
from autotune.capture.election import Election
from autotune.capture.folder import (
    CapturedKernel,
    CaptureFolder,
    LaunchCounts,
    LaunchFolder,
    Wanted,
)
from autotune.capture.judge import Witness
from autotune.capture.kernel_jobs import KernelJobs, KernelOutcome
from autotune.capture.program import Ending, capture_folder, handling, started_program
from autotune.capture.task import task_without_reference
from autotune.core.devices import CPU, runnable_devices
from autotune.core.toolchain import base_versions
from autotune.db.location import StorePath, store_path
from autotune.plan import Observer
from autotune.tuning.jobs import Settings
from autotune.tuning.running import Run
from autotune.workers.process import DEFAULT_TIMEOUT_S


@dataclass(frozen=True)
class ProgramResult:
    """What `autotune run -- COMMAND` reports."""

    ending: Ending
    timing: str
    store: Path
    kernels: Sequence[KernelOutcome]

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
        closing(EarlyCompiles(folder, settings.timeout)) as compiles,
    ):
        if cluster:  # a wrong address should not cost the program's whole run
            from autotune.workers.cluster import require_cluster

            require_cluster(cluster, names)
        with started_program(command, folder, keep_stdout) as wait_for_its_end:
            run.prepare()  # while the program does its own imports
            ending = wait_for_its_end(compiles.look)
        deadline = max(started + seconds, time.monotonic() + seconds / 2)
        outcomes = _outcome_of_each_key(folder, wanted)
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
                compiles.add_list(outcome.folder, outcome.captured)
            _tune_on_each_kind(waiting, run, compiles, deadline, bool(cluster), ending)
    return ProgramResult(ending, settings.timing, run.path, outcomes)


def _tune_on_each_kind(
    outcomes: Sequence[KernelOutcome],
    run: Run,
    compiles: EarlyCompiles,
    deadline: float,
    is_remote: bool,
    ending: Ending,
) -> None:
    devices, timeout_s = [], run.settings.timeout or DEFAULT_TIMEOUT_S
    for environment in run.kinds():
        devices.append(device := environment.device)
        if ours := [outcome for outcome in outcomes if outcome.captured.device.key == device.key]:
            here = ours[0].captured.device if is_remote else device  # votes are held where the tensors are
            with closing(Election(here, timeout_s, run.devices.require_running)) as election:
                KernelJobs(ours, run, compiles, election, deadline).tune(bool(ending.failure))
    for outcome in outcomes:
        if (device := outcome.captured.device).key not in (each.key for each in devices):
            outcome.remark = f"skipped: it ran on {device}, and this run measures on {', '.join(map(str, devices))}"


def _outcome_of_each_key(folder: CaptureFolder, wanted: Wanted) -> list[KernelOutcome]:
    """The heaviest first. A key is tuned on the witness whose like took the most time."""
    counts = folder.counts()
    total_us = sum(each.total_us for each in counts.values()) or 1.0
    by_key: dict[object, list[Witness]] = {}
    for each in folder.launch_folders():
        if (captured := each.captured()) and wanted.includes(captured.kernel):
            witness = Witness(each, captured, counts.get(each.name, LaunchCounts()))
            by_key.setdefault((captured.kernel, captured.key, captured.device.key), []).append(witness)
    outcomes = []
    for saved in by_key.values():
        saved = sorted(saved, key=partial(_heaviness, saved), reverse=True)
        usable = [witness for witness in saved if not _why_skipped(witness.folder, witness.captured)]
        used = sum((witness.counts for witness in saved), LaunchCounts())
        weight = sum(witness.counts.total_us for witness in saved) / total_us
        remark = "" if usable else _why_skipped(saved[0].folder, saved[0].captured)
        outcomes.append(KernelOutcome(usable or saved, used, weight, remark))
    return sorted(outcomes, key=lambda outcome: -outcome.weight)


def _heaviness(kin: Sequence[Witness], witness: Witness) -> tuple[float, int]:
    """A first launch may be slow to start, so none counts as slower than one with larger tensors."""
    size = witness.captured.tensor_bytes
    timed = [
        each.counts for each in kin if each.counts.timed and (each is witness or each.captured.tensor_bytes > size)
    ]
    return witness.counts.launches * min((each.timed_us / each.timed for each in timed), default=0), size


def _why_skipped(folder: LaunchFolder, captured: CapturedKernel) -> str:
    if captured.skipped or not folder.is_whole():
        return f"skipped: {captured.skipped or 'the program ended while it was being saved'}"
    if captured.versions != base_versions():
        return "skipped: the program has another torch or Triton; install autotune beside them, and run it from there"
    return ""
