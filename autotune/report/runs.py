"""What `run`, `recheck` and `best` print: progress, and then results as tables or as plain data for JSON."""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from autotune.core.devices import Device
from autotune.core.shapes import ShapeRange
from autotune.core.text import config_text, labels_text, time_text
from autotune.plan import Observer, RangeResult, RunResult, ShapeResult
from autotune.records import Origin, Series, Shape, Trial, Winner
from autotune.report.layout import console, failures_text, gain_text, left_out_lines, table
from autotune.serve.catalogue import BestConfig

_MATCHES = {
    "exact": "this shape has a winner",
    "nearest": "this shape has no usable winner; {shape} is the nearest tuned shape that may lend its own",
    "range": "this size lies in a tuned range, whose config for it was timed at {shape}",
    "default": "no winner is known to be right here: that takes a `legal` rule, or a tuned range",
}


def _series_data(series: Series) -> dict[str, Any]:
    return {name: getattr(series, name) for name in ("task", "shape", "device", "variant", "timing", "origin")}


def winner_data(winner: Winner) -> dict[str, Any]:
    names = ("config", "ran", "time_us", "spread_us", "default_us", "baseline_us", "lossy", "synchronises", "note")
    return _series_data(winner.series) | {name: getattr(winner, name) for name in names}


def trial_data(series: Series, trial: Trial) -> dict[str, Any]:
    names = ("config", "ran", "status", "time_us", "samples_us", "synchronises", "error", "compile_s", "created_at")
    mode = {"mode": series.toolchain} if series.origin == Origin.LEADERBOARD else {}  # ranked, benchmark or unknown
    return _series_data(series) | {"source": series.source} | mode | {name: getattr(trial, name) for name in names}


def best_data(best: BestConfig) -> dict[str, Any]:
    return {"config": dict(best)} | {name: getattr(best, name) for name in BestConfig.__annotations__}


def run_data(run: RunResult) -> dict[str, Any]:
    shapes = [
        {
            "shape": result.shape,
            "winner": result.winner and winner_data(result.winner),
            "trials": len(result.trials),
            "new_trials": result.new_trials,
            "failures": result.failures,
            "ended": result.ended,
        }
        for result in run.shapes
    ]
    heading = {"task": run.task, "device": run.device.key, "timing": run.timing, "store": str(run.store)}
    return heading | {
        "unavailable": run.left_out,
        "shapes": shapes,
        "ranges": [range_data(each) for each in run.ranges],
        "others": [run_data(other) for other in run.others],
    }


def _labelled(winner: Winner) -> str:
    labels = labels_text(lossy=winner.lossy, synchronises=winner.synchronises)
    return winner.series.variant + (f" ({labels})" if labels else "")


def _run_row(result: ShapeResult) -> list[Any]:
    search = [f"{len(result.trials)} ({result.new_trials} new)", failures_text(result.failures) or "none", result.ended]
    if not (winner := result.winner):
        return [result.shape, "no valid config", "-", "-", *search]
    gain = gain_text(winner.default_us, winner.time_us)
    return [result.shape, _labelled(winner), time_text(winner.time_us, winner.spread_us), gain, *search]


def print_run(screen: Console, run: RunResult) -> None:
    for each in (run, *run.others):
        _print_device(screen, each)
    screen.print(f"Stored in {run.store}")


def _print_device(screen: Console, run: RunResult) -> None:
    screen.print(f"{run.task} on {run.device}, {run.timing} timing")
    headers = ("shape", "winner", "time", "gain over default", "trials", "failures", "search ended")
    screen.print(table(headers, map(_run_row, run.shapes)))
    for result in run.shapes:
        if result.winner:
            screen.print(f"{result.shape}: {config_text(result.winner.config)}")
            if result.winner.note:
                screen.print(f"{result.shape}: {result.winner.note}")
        elif result.trials:
            screen.print(f"{result.shape}: the first config failed with {result.trials[0].error.splitlines()[0]}")
    for each in run.ranges:
        print_range(screen, each)


def print_best(screen: Console, best: BestConfig) -> None:
    freshness = {None: "not known", True: "yes: the source or toolchain has changed", False: "no"}
    lines = {
        "variant": best.variant + (" (lossy)" if best.lossy else ""),
        "config": config_text(best),
        "ran as": best.ran and config_text(best.ran),
        "match": f"{best.match}: {_MATCHES[best.match].format(shape=best.tuned_shape)}",
        "device": best.device + ", another model of this GPU: borrowed" * best.borrowed,
        "time": best.time_us and f"{time_text(best.time_us, best.spread_us)}, {best.timing}, at {best.tuned_shape}",
        "includes": best.synchronises and "host time, because the call synchronises",
        "origin": best.origin and f"{best.origin} {best.note}".strip() + ", shipped with autotune" * best.shipped,
        "stale": best.origin and freshness[best.stale],
    }
    for name, text in lines.items():
        if text:
            screen.print(f"{name:9}{text}")


def range_data(result: RangeResult) -> dict[str, Any]:
    intervals = [
        {"low": span.low, "high": span.high, "variant": w.series.variant, "config": w.config, "time_us": w.time_us}
        for span, w in result.pieces
    ]
    unsound = [
        {"shape": shape, "variant": trial.variant, "config": trial.config, "status": trial.status, "error": trial.error}
        for shape, trial in result.unsound
    ]
    heading = {"range": str(result.span), "dim": result.span.dim, "covered": result.is_covered}
    return heading | {"intervals": intervals, "new_trials": result.new_trials, "unsound": unsound}


def print_range(screen: Console, result: RangeResult) -> None:
    rows = []
    for span, winner in result.pieces:
        timed = f"{time_text(winner.time_us)} at {winner.series.shape[span.dim]}" if winner.time_us else "-"
        rows.append([f"{span.low}..{span.high}", _labelled(winner), timed, config_text(winner.config)])
    screen.print(f"The range {result.span}, after {result.new_trials} new trials at other sizes:")
    if rows:
        screen.print(table((result.span.dim, "variant", "time", "config"), rows))
    for shape, trial in result.unsound[:1]:
        screen.print(
            f"{len(result.unsound)} config(s) passed at one size and failed at another, and are left out; "
            f"the first, at {shape}: {trial.error.partition(chr(10))[0]}"
        )
    if not result.is_covered:
        screen.print("No config is sound and legal at some of its sizes, so those have no interval.")


_MOST_ALIKE = 4  # bars that stay with one label: a captured kernel may have a thousand keys


class ProgressBar(Observer):
    """A run's progress on standard error. Only the present shape's bar is redrawn; each is printed as it ends."""

    def __init__(self, device_was_chosen: bool) -> None:
        self._device_was_chosen = device_was_chosen
        self._console, self._printed = console(stderr=True), Counter[str]()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(30),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[best]}{task.fields[stage]}", markup=False),
            console=self._console,
            refresh_per_second=4,
            transient=True,
        )

    def run_started(self, device: Device, left_out: Mapping[str, str]) -> None:
        if device.backend == "cpu" and not self._device_was_chosen:
            self._console.print("No GPU found: tuning on the CPU. The results are stored under the device cpu.")
        else:
            self._console.print(f"Tuning on {device}.")
        for line in left_out_lines(left_out):
            self._console.print(line)
        self._bar.start()

    def shape_started(self, shape: Shape, earlier: Sequence[Trial], most_trials: int | None) -> None:
        self._end_shape()
        self._best_us = math.inf
        self._task = self._bar.add_task(
            str(shape), total=None if most_trials == sys.maxsize else most_trials, best="no valid config yet", stage=""
        )
        for trial in earlier:
            self.trial_finished(trial)

    def trial_finished(self, trial: Trial) -> None:
        self._bar.advance(self._task)
        if trial.time_us is not None and trial.time_us < self._best_us:
            self._best_us = trial.time_us
            self._bar.update(self._task, best=f"best so far {time_text(trial.time_us)} ({trial.variant})")

    def race_started(self) -> None:
        self._bar.update(self._task, stage=", racing the finalists")

    def range_refined(self, span: ShapeRange, new_trials: int) -> None:
        self._end_shape()
        self._console.print(f"{span}: {new_trials} trials at other sizes")

    def buckets_refined(self, stage: str, new_trials: int) -> None:
        self._end_shape()
        self._console.print(f"{stage}: {new_trials} trials")

    def part_started(self, name: str, done: int, count: int, seconds_left: float) -> None:
        self._end_shape()
        left = f"{seconds_left / 60:.0f} min" if seconds_left >= 90 else f"{seconds_left:.0f} s"
        self._console.print(f"{done + 1} of {count}: {name}" + f"; about {left} left" * (seconds_left < math.inf))

    def warned(self, message: str) -> None:
        self._console.print(f"Warning: {message}")

    def _end_shape(self) -> None:
        if self._bar.task_ids:
            self._bar.update(self._task, stage="")
            self._bar.stop_task(self._task)
            self._printed[label := self._bar.tasks[0].description] += 1
            if self._printed[label] <= _MOST_ALIKE:
                self._console.print(self._bar.make_tasks_table(self._bar.tasks))
            self._bar.remove_task(self._task)

    def close(self) -> None:
        self._end_shape()
        if self._bar.live.is_started:
            self._bar.stop()
