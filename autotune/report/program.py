"""What `autotune run -- COMMAND` prints."""

from collections import Counter
from typing import Any

from rich.console import Console

from autotune.capture.tune_program import KernelOutcome, ProgramResult
from autotune.core.text import config_text, time_text
from autotune.report.layout import gain_text, table
from autotune.report.runs import winner_data


def _kernel_data(kernel: KernelOutcome) -> dict[str, Any]:
    best = kernel.list_best
    return {
        "kernel": kernel.captured.kernel,
        "key": kernel.captured.key,
        "device": kernel.captured.device.key,
        "launches": kernel.counts.launches,
        "share": kernel.share,
        "list_best": best and {"config": best.config, "time_us": best.time_us},
        "winner": kernel.winner and winner_data(kernel.winner),
        "wrong": [{"config": trial.config, "error": trial.error} for trial in kernel.wrong],
        "not_compared": list(kernel.not_compared),
        "trials": kernel.trials,
        "new_trials": kernel.new_trials,
        "remark": kernel.remark,
    }


def program_data(result: ProgramResult) -> dict[str, Any]:
    heading = {"status": result.ending.status, "timing": result.timing, "store": str(result.store)}
    return heading | {"kernels": [_kernel_data(kernel) for kernel in result.kernels]}


def _labels(result: ProgramResult) -> list[str]:
    """A kernel with several keys is listed once for each, with the parts of the key that differ."""
    launches = [kernel.captured for kernel in result.kernels]
    labels = []
    for launch in launches:
        keys = [other.key for other in launches if other.kernel == launch.kernel]
        shared = Counter(repr(item) for key in keys for item in key.items())
        own = [f"{dim}={value}" for dim, value in launch.key.items() if shared[repr((dim, value))] < len(keys)]
        labels.append(" ".join([launch.kernel, *own]))
    return labels


def _row(label: str, kernel: KernelOutcome) -> list[Any]:
    list_us, ours_us = (each.time_us if each else None for each in (kernel.list_best, kernel.winner))
    times = [time_text(time_us) if time_us else "-" for time_us in (list_us, ours_us)]
    counts = (
        [f"{kernel.trials} ({kernel.new_trials} new)", len(kernel.wrong) or "none"] if kernel.trials else ["-", "-"]
    )
    return [label, kernel.counts.launches, f"{kernel.share:.1%}", *times, gain_text(list_us, ours_us), *counts]


def print_program(screen: Console, result: ProgramResult) -> None:
    labelled = list(zip(_labels(result), result.kernels, strict=True))
    headers = ("kernel", "launches", "share", "list's best", "ours", "gain", "trials", "configs found wrong")
    screen.print(table(headers, (_row(*pair) for pair in labelled)))
    for label, kernel in labelled:
        screen.print(f"{label}: {config_text(kernel.winner.config) if kernel.winner else kernel.remark}")
        if kernel.winner and kernel.winner.note:
            screen.print(f"  {kernel.winner.note}")
        if kernel.not_compared:
            screen.print(
                f"  Not compared, since each config leaves something else there: {', '.join(kernel.not_compared)}"
            )
        for trial in kernel.wrong:
            screen.print(
                f"  Wrong, unlike most of its list: {config_text(trial.config)}: {trial.error.splitlines()[0]}"
            )
    if any(kernel.winner for kernel in result.kernels):
        screen.print(f"Stored in {result.store}. To use the winners: autotune exec -- COMMAND")
