"""`autotune run`."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.capture.folder import DEFAULT_KEEP_GB, DEFAULT_KEYS, Wanted
from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.core.shapes import is_range, parse_range
from autotune.errors import InputError
from autotune.formats.shapes_file import read_shapes_and_ranges
from autotune.leaderboard.request import Request
from autotune.libraries.runtimes.layers import RUNTIMES
from autotune.records import TIMINGS, Shape
from autotune.report.layout import console
from autotune.report.runs import ProgressBar, print_run, run_data
from autotune.tasks.load import FILES, LAYER_TASKS
from autotune.tune import tune
from autotune.tuning.jobs import SAMPLERS, Settings

if TYPE_CHECKING:
    from autotune.cli.layers import Layers

_FOR_ALL = ("command", "device", "cluster", "db", "as_json", *(each.name for each in fields(Settings)))
_WANTED = ("patterns", "widen", "keys", "keep", "keep_gb", "functions", "lookups")
_FOR_MODELS = ("model", "tp", "ep", "runtime")
# By what is run, the options that go with it. All others are a task's.
_OWN_OPTIONS = {
    "a command after --": (*_WANTED, "no_tune", "params"),
    "--from": ("source", "patterns", "widen", "keys", "params"),
    "--model": _FOR_MODELS,
}


@click.command(epilog="Examples: autotune run --task mxfp4 --shape 64,7168,2048; autotune run -- python train.py")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND]")
@click.option(
    "--kernel",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Only COMMAND's kernels of such a name. May be repeated.",
)
@click.option(
    "--widen", is_flag=True, help="Also try other tiles than COMMAND's, and take in plain @triton.jit launches."
)
@click.option(
    "--function",
    "functions",
    multiple=True,
    metavar="MODULE:NAME",
    help="Tune COMMAND's calls of this function, through its --lookup or its config= argument. May be repeated.",
)
@click.option(
    "--lookup",
    "lookups",
    multiple=True,
    metavar="MODULE:NAME",
    help="What a --function calls for its dict of tiles and options. May be repeated.",
)
@click.option(
    "--keep-gb",
    type=click.FloatRange(0),
    default=DEFAULT_KEEP_GB,
    show_default=True,
    help="The most of COMMAND's tensors to keep on disk.",
)
@click.option(
    "--keys", type=click.IntRange(1), help=f"The most keys of each kernel to tune.  [default: {DEFAULT_KEYS}]"
)
@click.option(
    "--keep",
    type=options.PATH,
    metavar="DIR",
    help="Keep the capture in this folder. It will hold COMMAND's tensors, and code that --from executes.",
)
@click.option("--no-tune", is_flag=True, help="With --keep: only capture.")
@click.option(
    "--from",
    "source",
    type=options.PATH,
    metavar="DIR|FILE",
    help="In place of COMMAND: a kept capture, whose code is executed, or the misses in a log of exec.",
)
@click.option("--model", type=options.PATH, help="Tune its layers for vLLM or SGLang: a folder or a config.json.")
@click.option("--tp", type=click.IntRange(1), default=1, show_default=True, help="The GPUs that share the --model.")
@click.option("--ep", is_flag=True, help="Those GPUs each hold whole experts.")
@click.option("--runtime", type=click.Choice(list(RUNTIMES)), help="For --model, where both are installed.")
@options.about_tables
@options.submission
@options.shape_list
@options.shape_sets
@options.variants
@click.option("--trials", type=int, help="Distinct configs for each shape, stored ones included.")
@click.option("--seconds", type=float, help="For the whole command. With no budget, it stops when gains stop.")
@click.option("--sampler", type=click.Choice(SAMPLERS), default="default", show_default=True)
@options.seed
@click.option("--timing", type=click.Choice(TIMINGS), default="cold", show_default=True)
@options.real_devices
@options.cluster
@options.timeout
@click.option("--retry-failed", is_flag=True, help="Try the configs that failed before again.")
@options.lossy
@options.db
@options.as_json
def run(command: Sequence[str], **given: Any) -> None:
    """Search, check and time configs, and store the winners. Repeating a command resumes it.

    It tunes a task, a submission, a --model, or what COMMAND runs: its autotuned Triton kernels, aiter's ops, the
    layers of vLLM and SGLang, and any --function.
    One dim of a shape may be a range, as in --shape 1..4096,7168,2048.
    """
    _require_options_that_apply(command, given)
    (model, tp, ep, runtime), (source, no_tune) = map(given.pop, _FOR_MODELS), map(given.pop, ("source", "no_tune"))
    wanted = {name: given.pop(name) for name in _WANTED}
    if command or source:
        succeeded, data = _run_program(command, source, no_tune, wanted, given)
    elif model:
        from autotune.cli.layers import layers_in_model

        succeeded, data = _run_layers(layers_in_model(model, tp, ep, runtime, given["device"]), given)
    else:
        succeeded, data = _run_task(**given)
    if given["as_json"]:
        options.print_json(data)
    sys.exit(0 if succeeded else 1)


def _require_options_that_apply(command: Sequence[str], given: Mapping[str, Any]) -> None:
    chosen = command, given["source"], given["model"]
    kind = next((kind for kind, is_chosen in zip(_OWN_OPTIONS, chosen, strict=True) if is_chosen), None)
    for option in options.given_options():
        name, owners = option.name or "", [each for each, own in _OWN_OPTIONS.items() if option.name in own]
        if name in _FOR_ALL:
            continue
        if kind and kind not in owners:
            other = f"a command, here {command[0]!r}" if command else kind
            raise InputError(f"{option.opts[0]} does not go with {other}")
        if owners and not kind and name != "params":
            raise InputError(f"{option.opts[0]} needs {owners[0]}")
    if given["no_tune"] and not given["keep"]:
        raise InputError("--no-tune needs --keep, or the capture would be thrown away")


def _settings(given: Mapping[str, Any]) -> Settings:
    return Settings(**{each.name: given[each.name] for each in fields(Settings) if each.name in given})


def _run_layers(layers: "Layers", given: Mapping[str, Any]) -> tuple[bool, Any]:
    from autotune.cli.layers import run_layers

    return run_layers(layers, _settings(given), given["device"], given["cluster"], given["db"], given["as_json"])


def _run_program(
    command: Sequence[str], source: Path | None, no_tune: bool, asked: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[bool, Any]:
    from autotune.cli import program

    wanted, settings = Wanted(**asked, params=given["request"].param_values()), _settings(given)
    if no_tune:
        return program.only_capture(command, wanted, given["db"], given["as_json"])
    if source and source.exists() and not source.is_dir():
        return program.run_misses(source, wanted, settings, given)
    return program.run_program(program.open_capture(source) if source else command, wanted, settings, given)


def _run_task(
    request: Request, submission: Path | None, shape_texts: list[str], shape_sets: list[str], variants: list[str],
    as_json: bool, **settings: Any,
) -> tuple[bool, Any]:  # fmt: skip
    from autotune.workers.process import start_importing

    started = time.monotonic()
    if not settings["cluster"]:  # a task's file imports torch too, and the two imports need not wait for each other
        start_importing(settings["device"] or [None])
    if submission and any(map(is_range, shape_texts)):
        raise InputError("a submission's tables hold single shapes, so it can't be tuned for a range")
    task, opened = task_to_run(request, submission, settings["db"], shape_texts, shape_sets)
    typed = [parse_range(text, task.dims) if is_range(text) else task.shape(text) for text in shape_texts]
    listed = [each for name in shape_sets for each in read_shapes_and_ranges(task, name, options.warn)]
    if not (given := list(dict.fromkeys([*typed, *listed]))):
        raise InputError(f"give --shape {','.join(task.dims)} or --shapes")
    if task.name in LAYER_TASKS and task not in FILES:
        from autotune.cli.layers import layers_at

        return _run_layers(layers_at(task.name, given), settings | {"as_json": as_json})
    shapes = [each for each in given if isinstance(each, Shape)]
    if (settings["seconds"] or 0) > 0:
        settings["seconds"] = max(1e-3, settings["seconds"] - (time.monotonic() - started))
    with closing(ProgressBar(device_was_chosen=bool(settings["device"] or settings["cluster"]))) as bar:
        if opened:
            from autotune.leaderboard.inplace import idle_tables, tune_in_place

            result = tune_in_place(opened, task, shapes, observer=bar, **settings)
            idle = idle_tables(opened, result)
        else:
            result = tune(task, shapes=given, variant=variants, observer=bar, **settings)
            idle = []
    options.warn(idle)
    if not as_json:
        print_run(console(), result)
    return result.succeeded, run_data(result) if as_json else None
