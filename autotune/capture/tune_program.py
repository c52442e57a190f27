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

from autotune.capture.calls.line import CallLine
from autotune.capture.calls.tuning import (
    left_alone,
    lines_of,
    mistakes_in,
    require_known_params,
    require_none_missing,
    require_well_named,
    tune_lines,
)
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
from autotune.capture.kernel_jobs import COMPILED_AHEAD, KernelJobs, KernelOutcome
from autotune.capture.layers import layers_in
from autotune.capture.program import Ending, capture_folder, handling, started_program
from autotune.capture.task import task_without_reference
from autotune.core.devices import CPU, runnable_devices
from autotune.core.toolchain import base_versions
from autotune.db.location import StorePath, store_path
from autotune.libraries.runtimes.layers import Layer
from autotune.plan import Observer
from autotune.tuning.jobs import Settings
from autotune.tuning.running import Run
from autotune.workers.process import DEFAULT_TIMEOUT_S

_CLOSING_S = 0.002  # for each saved launch: to report it, and to remove it


@dataclass(frozen=True)
class ProgramResult:
    """What `autotune run -- COMMAND` reports."""

    ending: Ending
    timing: str
    store: Path
    kernels: Sequence[KernelOutcome]
    lines: Sequence[CallLine] = ()
    unsaved: Sequence[tuple[str, str]] = ()  # functions with calls that could not be saved, and why
    left_alone: Sequence[str] = ()  # functions to which the program gave its own config
    mistakes: Sequence[str] = ()  # in the names that the user gave
    layers: Sequence[Layer] = ()  # that it looked up in vLLM or SGLang, which are yet to be tuned

    @property
    def succeeded(self) -> bool:
        has_any = bool(self.kernels or self.layers) or any(not line.remark for line in self.lines)
        return has_any and not self.ending.failure and not any(each.is_failure for each in self.kernels)


def tune_program(
    command: Sequence[str], wanted: Wanted, settings: Settings, device: Any, cluster: str | None, db: StorePath,
    observer: Observer, keep_stdout: bool = False,
) -> ProgramResult:  # fmt: skip
    """The program's own time counts against `settings.seconds`, but leaves at least half of them for tuning."""
    started, seconds = time.monotonic(), settings.seconds or math.inf
    names = runnable_devices(device)
    require_well_named(wanted)
    with (
        closing(Run(settings, store_path(db), observer)) as run,
        handling(signal.SIGTERM, signal.default_int_handler),  # so that the saved tensors are removed
        capture_folder(replace(wanted, store=run.path)) as folder,
        closing(EarlyCompiles(folder, settings.timeout)) as compiles,
    ):
        if cluster:  # a wrong address should not cost the program's whole run
            from autotune.workers.cluster import require_cluster

            require_cluster(cluster, names)

        def meanwhile() -> None:
            require_none_missing(folder)
            compiles.look()

        with started_program(command, folder, keep_stdout) as wait_for_its_end:
            run.prepare()  # while the program does its own imports
            ending = wait_for_its_end(meanwhile)
        require_none_missing(folder)
        deadline = max(started + seconds, time.monotonic() + seconds / 2)
        saved = _witnesses_in(folder, wanted)
        deadline -= min(_CLOSING_S * len(saved), seconds / 10)
        calls = [each for each in saved if ":" in each.captured.kernel]
        skipped = {each.folder: _why_skipped(each.folder, each.captured) for each in calls}
        outcomes = _outcome_of_each_key([each for each in saved if each.folder not in skipped], folder)
        require_known_params(wanted, calls)
        lines = lines_of([each for each in calls if not skipped[each.folder]], folder)
        mistakes = list(mistakes_in(folder, calls))
        waiting = [outcome for outcome in outcomes if not outcome.remark]
        open_lines = [line for line in lines if not line.remark]
        if waiting or open_lines:
            first = waiting[0].witnesses[0] if waiting else open_lines[0].first
            names = [name or ("cpu" if first.captured.device == CPU else None) for name in names]
            compiles.cancel_waiting()
            run.start([task_without_reference(first.folder.path, first.captured)], names, cluster, compiles.pool)
            for outcome in waiting[:COMPILED_AHEAD]:  # the heaviest first, while the measuring worker starts
                compiles.voters(outcome.folder, outcome.captured)
            _tune_on_each_kind(waiting, open_lines, folder, run, compiles, deadline, bool(cluster), ending)
        tuned = {(each.captured.kernel, each.captured.key) for each in calls if not skipped[each.folder]}
        unsaved = (
            (each.captured.kernel, skipped[each.folder])
            for each in calls
            if (each.captured.kernel, each.captured.key) not in tuned
        )
        return ProgramResult(
            ending,
            settings.timing,
            run.path,
            outcomes,
            lines,
            list(dict.fromkeys(unsaved)),
            left_alone(folder),
            mistakes,
            layers_in(folder),
        )


def _tune_on_each_kind(
    outcomes: Sequence[KernelOutcome], lines: Sequence[CallLine], folder: CaptureFolder, run: Run,
    compiles: EarlyCompiles, deadline: float, is_remote: bool, ending: Ending,
) -> None:  # fmt: skip
    devices, timeout_s = [], run.settings.timeout or DEFAULT_TIMEOUT_S
    everything: list[KernelOutcome | CallLine] = [*outcomes, *lines]
    for environment in run.kinds():
        devices.append(device := environment.device)
        kernels = [outcome for outcome in outcomes if outcome.captured.device.key == device.key]
        calls = [line for line in lines if line.captured.device.key == device.key]
        if ours := [each for each in everything if each.captured.device.key == device.key]:
            here = ours[0].captured.device if is_remote else device  # votes are held where the tensors are
            run.observer.run_started(device, {})
            with closing(Election(here, timeout_s, run.devices.require_running)) as election:
                if kernels:
                    until = time.monotonic() + (deadline - time.monotonic()) * len(kernels) / len(ours)
                    KernelJobs(kernels, run, compiles, election, until).tune(bool(ending.failure))
                tune_lines(calls, folder, run, compiles, election, deadline)
    for each in everything:
        if (device := each.captured.device).key not in (each.key for each in devices):
            each.remark = f"skipped: it ran on {device}, and this run measures on {', '.join(map(str, devices))}"


def _witnesses_in(folder: CaptureFolder, wanted: Wanted) -> list[Witness]:
    counts, described = folder.counts(), ((each, each.captured()) for each in folder.launch_folders())
    return [
        Witness(each, captured, counts.get(each.name, LaunchCounts()))
        for each, captured in described
        if captured and wanted.includes(captured.kernel)
    ]


def _outcome_of_each_key(witnesses: Sequence[Witness], folder: CaptureFolder) -> list[KernelOutcome]:
    """The heaviest first. A key is tuned on the witness whose like took the most time."""
    total_us = sum(each.total_us for each in folder.counts().values()) or 1.0
    by_key: dict[object, list[Witness]] = {}
    for witness in witnesses:
        captured = witness.captured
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
