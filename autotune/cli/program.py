"""`autotune run` for a program: as it runs, from its kept capture, or from the log of its misses."""

import math
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import click

from autotune.capture.folder import Wanted
from autotune.capture.kept import KeptCapture, holds_text
from autotune.capture.tune_program import ProgramResult, capture_program, tune_program
from autotune.cli import options
from autotune.cli.layers import run_layers
from autotune.errors import InputError
from autotune.libraries.runtimes.layers import Layer
from autotune.records import Winner
from autotune.report.layout import console
from autotune.report.program import print_captured, print_program, program_data
from autotune.report.runs import ProgressBar
from autotune.serve.log import read_log
from autotune.tasks.load import LAYER_TASKS, load_task
from autotune.tuning.jobs import Settings

_where_and_how = itemgetter("device", "cluster", "db", "as_json")
_OTHER_CODE = "For a function that looks its config up, give --function."


def open_capture(path: Path) -> KeptCapture:
    kept = KeptCapture(path)
    click.echo(f"{holds_text(path)}.", err=True)
    return kept


def run_program(
    source: Sequence[str] | KeptCapture, wanted: Wanted, settings: Settings, given: Mapping[str, Any],
    only: Sequence[Winner] | None = None,
) -> tuple[bool, dict[str, Any]]:  # fmt: skip
    """Whether it succeeded, and its JSON. only: the stale winners that are to be renewed."""
    started = time.monotonic()
    device, cluster, db, as_json = _where_and_how(given)
    with closing(ProgressBar(device_was_chosen=True)) as bar:
        result = tune_program(source, wanted, settings, device, cluster, db, bar, as_json, only)
    layers_succeeded, has_kernels, data = True, bool(result.kernels or result.lines), program_data(result)
    if not as_json and (has_kernels or not result.layers):
        print_program(console(), result)
    if result.layers and has_kernels and cluster:
        options.warn(["The program's layers are not tuned, since they can't go to a --cluster."])
        result = replace(result, layers=())
    if result.layers:  # the program and the other workers have gone, so their memory is free
        left = settings.seconds and max(settings.seconds / 2, settings.seconds - (time.monotonic() - started))
        layers, settings = dict.fromkeys(result.layers, (None,)), replace(settings, seconds=left)
        layers_succeeded, found = run_layers(layers, settings, device, cluster, db, as_json, were_looked_up=True)
        data |= found
    if only is not None:
        return layers_succeeded and not any(each.is_failure for each in result.kernels), data
    _say_what_else(result, wanted, "tuned")
    return result.succeeded and layers_succeeded, data


def only_capture(command: Sequence[str], wanted: Wanted, db: Path | None, as_json: bool) -> tuple[bool, dict[str, Any]]:
    result = capture_program(command, wanted, db, as_json)
    if not as_json:
        print_captured(console(), result)
    _say_what_else(result, wanted, "kept")
    return result.succeeded and result.kept_bytes is not None, program_data(result)


def _say_what_else(result: ProgramResult, wanted: Wanted, done: str) -> None:
    if wanted.keep and result.kept_bytes is not None:
        command = shlex.join(["autotune", "run", "--from", str(wanted.keep)])
        size = f"It takes {math.ceil(result.kept_bytes / 1e6):,} MB, and only you can read it"
        click.echo(f"{holds_text(wanted.keep)}. {size}. To tune it: {command}", err=True)
    options.warn(
        f"{each.name} has more keys than are kept: its {each.keys} lightest, with {each.launches} launch(es), were "
        "dropped. --keys keeps more, and `exec --no-benchmark` lends them winners."
        for each in result.dropped
    )
    options.warn(
        f"{name} has calls that are not tuned: {why.removeprefix('skipped: ')}." for name, why in result.unsaved
    )
    options.warn(
        f"The program gives {name} a config of its own, so those calls are left alone. To tune them: --function {name}"
        for name in result.left_alone
    )
    has_any = bool(result.kernels or result.lines or result.layers)
    if failure := result.ending.failure:
        options.warn([f"The program {failure}." + f" What it had launched until then was {done}." * has_any])
    if result.mistakes:
        raise InputError("; ".join(result.mistakes))
    if not (has_any or result.unsaved or result.left_alone):
        which = " that matches --kernel" if wanted.patterns else ""
        hint = "" if wanted.widen else " --widen takes in plain @triton.jit launches too."
        options.warn([f"The program launched no autotuned Triton kernel{which}.{hint} {_OTHER_CODE}"])


def run_misses(log: Path, wanted: Wanted, settings: Settings, given: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """A layer is tuned whole, since a server meets every size in time."""
    layers, others = dict[Layer, Sequence[None]](), dict[str, None]()
    for line in (each for each in read_log(log, options.warn) if each.why and wanted.includes(each.name)):
        if line.name in LAYER_TASKS:
            layers[Layer.of(line.name, load_task(line.name).shape(line.key))] = (None,)
        else:
            others[line.name] = None
    if others:
        how = shlex.join(["autotune", "show", "--log", str(log)])
        message = f"the misses of {', '.join(others)} need the program's tensors; `{how}` prints the command for them"
        if not layers:
            raise InputError(message)
        options.warn([f"Only layers are tuned from a log: {message}."])
    if not layers:
        click.echo(f"{log} has no miss, so there is nothing to tune.", err=True)
        return True, {}
    device, cluster, db, as_json = _where_and_how(given)
    return run_layers(layers, settings, device, cluster, db, as_json, were_looked_up=True)
