"""`autotune run`."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.capture.folder import DEFAULT_KEEP_GB, Wanted
from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.core.shapes import is_range, parse_range
from autotune.errors import InputError
from autotune.formats.shapes_file import read_shapes_and_ranges
from autotune.leaderboard.opening import Request
from autotune.libraries.runtimes.layers import RUNTIMES
from autotune.records import TIMINGS, Shape
from autotune.report.layout import console
from autotune.report.runs import ProgressBar, print_run, run_data
from autotune.tasks.load import FILES, LAYER_TASKS
from autotune.tune import tune
from autotune.tuning.jobs import SAMPLERS, Settings

if TYPE_CHECKING:
    from autotune.cli.layers import Layers

_FOR_BOTH = ("command", "device", "cluster", "db", "as_json", "params", *(each.name for each in fields(Settings)))
_FOR_PROGRAMS = ("patterns", "widen", "keep_gb", "functions", "lookups")
_FOR_MODELS = ("model", "tp", "ep", "runtime")
_OTHER_CODE = "For a function that looks its config up, give --function."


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
    _require_options_that_apply(command, bool(given["model"]))
    model, tp, ep, runtime = map(given.pop, _FOR_MODELS)
    wanted = {name: given.pop(name) for name in _FOR_PROGRAMS}
    if command:
        succeeded = _run_program(command, Wanted(**wanted, params=given["request"].param_values()), **given)
    elif model:
        from autotune.cli.layers import layers_in_model

        succeeded = _run_layers(layers_in_model(model, tp, ep, runtime, given["device"]), given)
    else:
        succeeded = _run_task(**given)
    sys.exit(0 if succeeded else 1)


def _require_options_that_apply(command: Sequence[str], has_model: bool) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") == click.core.ParameterSource.COMMANDLINE
        if is_given and option.name not in _FOR_BOTH and (option.name in _FOR_PROGRAMS) != bool(command):
            why = f"does not go with a command, here {command[0]!r}" if command else "needs a command after --"
            raise InputError(f"{option.opts[0]} {why}")
        is_for_both = option.name in _FOR_BOTH and option.name != "params"
        if is_given and not (command or is_for_both) and (option.name in _FOR_MODELS) != has_model:
            raise InputError(f"{option.opts[0]} {'does not go with' if has_model else 'needs'} --model")


def _settings(given: Mapping[str, Any]) -> Settings:
    return Settings(**{each.name: given[each.name] for each in fields(Settings) if each.name in given})


def _run_layers(layers: "Layers", given: Mapping[str, Any], program: dict[str, Any] | None = None) -> bool:
    from autotune.cli.layers import run_layers

    return run_layers(
        layers, _settings(given), given["device"], given["cluster"], given["db"], given["as_json"], program
    )


def _run_program(command: Sequence[str], wanted: Wanted, **given: Any) -> bool:
    from autotune.capture.tune_program import tune_program
    from autotune.report.program import print_program, program_data

    started, settings, as_json = time.monotonic(), _settings(given), given["as_json"]
    with closing(ProgressBar(device_was_chosen=True)) as bar:
        result = tune_program(command, wanted, settings, given["device"], given["cluster"], given["db"], bar, as_json)
    layers_succeeded, has_kernels = True, bool(result.kernels or result.lines)
    if not as_json and (has_kernels or not result.layers):
        print_program(console(), result)
    if result.layers and has_kernels and given["cluster"]:
        options.warn(["The program's layers are not tuned, since they can't go to a --cluster."])
        result = replace(result, layers=())
    if result.layers:  # the program and the other workers have gone, so their memory is free
        left = settings.seconds and max(settings.seconds / 2, settings.seconds - (time.monotonic() - started))
        layers = dict.fromkeys(result.layers, (None,))
        layers_succeeded = _run_layers(layers, given | {"seconds": left}, program_data(result))
    elif as_json:
        options.print_json(program_data(result))
    options.warn(
        f"{name} has calls that are not tuned: {why.removeprefix('skipped: ')}." for name, why in result.unsaved
    )
    options.warn(
        f"The program gives {name} a config of its own, so those calls are left alone. To tune them: --function {name}"
        for name in result.left_alone
    )
    has_any = has_kernels or bool(result.layers)
    if failure := result.ending.failure:
        options.warn([f"The program {failure}." + " What it had launched until then was tuned." * has_any])
    if result.mistakes:
        raise InputError("; ".join(result.mistakes))
    if not (has_any or result.unsaved or result.left_alone):
        which = " that matches --kernel" if wanted.patterns else ""
        hint = "" if wanted.widen else " --widen takes in plain @triton.jit launches too."
        options.warn([f"The program launched no autotuned Triton kernel{which}.{hint} {_OTHER_CODE}"])
    return result.succeeded and layers_succeeded


def _run_task(
    request: Request, submission: Path | None, shape_texts: list[str], shape_sets: list[str], variants: list[str],
    as_json: bool, **settings: Any,
) -> bool:  # fmt: skip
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
    if as_json:
        options.print_json(run_data(result))
    else:
        print_run(console(), result)
    return result.succeeded
