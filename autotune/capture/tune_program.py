"""`autotune run -- COMMAND`: capture the command's launches, find each one's right answer, and tune each as a task.

The two halves may be far apart: `--no-tune` ends after the first, and `--from` starts with the second.
"""

import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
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
from autotune.capture.folder import CapturedKernel, CaptureFolder, Wanted
from autotune.capture.kept import KeptCapture, keep, prepare_to_keep
from autotune.capture.kernel_jobs import COMPILED_AHEAD, KernelJobs, KernelOutcome
from autotune.capture.keys import Dropped, outcome_of_each_key, why_skipped, with_other_seeds, witnesses_in
from autotune.capture.layers import layers_in
from autotune.capture.program import Ending, capture_folder, handling, started_program
from autotune.capture.task import task_without_reference
from autotune.core.devices import CPU, first_device, runnable_devices
from autotune.db.location import StorePath, store_path
from autotune.libraries.runtimes.layers import Layer
from autotune.plan import Observer
from autotune.records import Shape, Winner
from autotune.serve.staleness import source_changed
from autotune.tasks.load import LAYER_TASKS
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
    dropped: Sequence[Dropped] = ()
    kept_bytes: int | None = None

    @property
    def succeeded(self) -> bool:
        has_any = bool(self.kernels or self.layers) or any(not line.remark for line in self.lines)
        return has_any and not self.ending.failure and not any(each.is_failure for each in self.kernels)


def tune_program(
    source: Sequence[str] | KeptCapture, wanted: Wanted, settings: Settings, device: Any, cluster: str | None,
    db: StorePath, observer: Observer, keep_stdout: bool = False, only: Sequence[Winner] | None = None,
) -> ProgramResult:  # fmt: skip
    """source: a command, or what it has launched before. only: if given, what has none of these winners is left out.

    The program's own time counts against `settings.seconds`, but leaves at least half of them for tuning.
    """
    started, seconds = time.monotonic(), settings.seconds or math.inf
    names, kept_bytes = runnable_devices(device), None
    with (
        closing(Run(settings, store_path(db), observer)) as run,
        _folder_for(source, wanted, run.path) as folder,
        closing(EarlyCompiles(folder, settings.timeout)) as compiles,
    ):
        if cluster:  # a wrong address should not cost the program's whole run
            from autotune.workers.cluster import require_cluster

            require_cluster(cluster, names)
        if isinstance(source, KeptCapture):
            source.restore(folder, first_device(device))
            run.prepare()
            ending = source.ending
        else:
            ending, kept_bytes = _capture(source, folder, keep_stdout, run.prepare, compiles.look)
        result = replace(_found_in(folder, ending, settings.timing, run.path), kept_bytes=kept_bytes)
        result = _cut_down(result, only) if only else result
        deadline = max(started + seconds, time.monotonic() + seconds / 2)
        deadline -= min(_CLOSING_S * len(folder.launch_folders()), seconds / 10)
        waiting = [outcome for outcome in result.kernels if not outcome.remark]
        open_lines = [line for line in result.lines if not line.remark]
        if waiting or open_lines:
            first = waiting[0].witnesses[0] if waiting else open_lines[0].first
            names = [name or ("cpu" if first.captured.device == CPU else None) for name in names]
            compiles.cancel_waiting()
            run.start([task_without_reference(first.folder.path, first.captured)], names, cluster, compiles.pool)
            for outcome in waiting:
                outcome.witnesses += with_other_seeds(outcome.witnesses[0], folder)
            for outcome in waiting[:COMPILED_AHEAD]:  # the heaviest first, while the measuring worker starts
                compiles.voters(outcome.folder, outcome.captured)
            _tune_on_each_kind(waiting, open_lines, folder, run, compiles, deadline, bool(cluster), ending)
        return result


def capture_program(command: Sequence[str], wanted: Wanted, db: StorePath, keep_stdout: bool) -> ProgramResult:
    """Only the capture, which is kept. The store is read for the configs that the program runs with."""
    with _folder_for(command, wanted, store_path(db)) as folder:
        ending, kept_bytes = _capture(command, folder, keep_stdout, lambda: None, lambda: None)
        return replace(_found_in(folder, ending, "", store_path(db)), kept_bytes=kept_bytes)


@contextmanager
def _folder_for(source: Sequence[str] | KeptCapture, wanted: Wanted, store: Path) -> Iterator[CaptureFolder]:
    wanted = source.wanted(wanted) if isinstance(source, KeptCapture) else wanted
    require_well_named(wanted)
    if wanted.keep:
        prepare_to_keep(wanted.keep)
    with (
        handling(signal.SIGTERM, signal.default_int_handler),  # so that the saved tensors are removed
        capture_folder(replace(wanted, store=store)) as folder,
    ):
        yield folder


def _capture(
    command: Sequence[str], folder: CaptureFolder, keep_stdout: bool, first: Callable[[], None],
    again: Callable[[], None],
) -> tuple[Ending, int | None]:  # fmt: skip
    """With the bytes that are kept, if any are. `first` and `again` are what we do while the program runs."""

    def meanwhile() -> None:
        require_none_missing(folder)
        again()

    with started_program(command, folder, keep_stdout) as wait_for_its_end:
        first()
        ending = wait_for_its_end(meanwhile)
    require_none_missing(folder)
    # A program that has launched nothing must not cost an earlier capture.
    has_any = any(each.is_whole() for each in folder.launch_folders()) or layers_in(folder)
    return ending, keep(folder, ending, folder.wanted.keep) if folder.wanted.keep and has_any else None


def _found_in(folder: CaptureFolder, ending: Ending, timing: str, store: Path) -> ProgramResult:
    """All that there is to tune. The tuning fills it in."""
    saved = witnesses_in(folder)
    calls = [each for each in saved if ":" in each.captured.kernel]
    outcomes, dropped = outcome_of_each_key([each for each in saved if ":" not in each.captured.kernel], folder)
    require_known_params(folder.wanted, calls)
    usable = [each for each in calls if not why_skipped(each)]
    tuned = {(each.captured.kernel, each.captured.key) for each in usable}
    unsaved = (
        (each.captured.kernel, why_skipped(each))
        for each in calls
        if (each.captured.kernel, each.captured.key) not in tuned
    )
    return ProgramResult(
        ending,
        timing,
        store,
        outcomes,
        lines_of(usable, folder),
        list(dict.fromkeys(unsaved)),
        left_alone(folder),
        list(mistakes_in(folder, calls)),
        layers_in(folder),
        dropped,
    )


def _cut_down(result: ProgramResult, stale: Sequence[Winner]) -> ProgramResult:
    """To what can renew these winners. A capture of the very code that has since changed can't."""
    by_task: dict[str, list[Winner]] = {}
    for winner in stale:
        by_task.setdefault(winner.series.task, []).append(winner)

    def renewable(captured: CapturedKernel) -> list[Shape]:
        ours = (w for w in by_task.get(captured.kernel, ()) if w.series.device == captured.device.key)
        code = captured.source and captured.source.digest
        return [w.series.shape for w in ours if w.series.source != code or not source_changed(w, None)]

    layers = {Layer.of(task, w.series.shape) for task in LAYER_TASKS for w in by_task.get(task, ())}
    return replace(
        result,
        kernels=[each for each in result.kernels if each.captured.key in renewable(each.captured)],
        lines=[line for line in result.lines if renewable(line.captured)],
        layers=[layer for layer in result.layers if layer in layers],
        dropped=(),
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
