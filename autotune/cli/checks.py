"""The commands that check configs without searching: `doctor`, `screen`, `try` and `recheck`."""

import faulthandler
import json
import sys
import traceback
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.core.devices import resolve_device, runnable_device
from autotune.core.files import parse_json
from autotune.core.text import config_text, time_text
from autotune.errors import InputError, summarise
from autotune.leaderboard.opening import Request
from autotune.records import TIMINGS, Candidate, Config, Status, Trial, decode_config
from autotune.report.layout import console
from autotune.report.runs import ProgressBar, print_run, run_data
from autotune.tasks.load import BUILT_IN, load_task
from autotune.tuning.jobs import Settings
from autotune.tuning.trying import complete, try_here


@click.command(epilog="Example: autotune doctor")
@click.option("--task", "tasks", multiple=True, help=f"Only this task: {options.TASK_HELP}")
@click.option("--shape", help="The shape to try, for a task of your own.")
@options.real_device
@options.as_json
def doctor(tasks: list[str], shape: str | None, device: str | None, as_json: bool) -> None:
    """Prove each variant with a checked call on this machine. The output suits a bug report."""
    from autotune.report.diagnostics import health_data, print_health
    from autotune.tuning.doctor import examine

    health = examine([load_task(task) for task in tasks or BUILT_IN], shape, device)
    if as_json:
        options.print_json(health_data(health))
    else:
        print_health(console(), health)
    sys.exit(0 if health.sound else 1)


@click.command(epilog="Example: autotune screen --task mxfp4 --shape 64,7168,2048 --device mi355x")
@options.about_tables
@options.submission
@options.shape_list
@options.shape_sets
@options.variants
@click.option("--device", default="mi355x", show_default=True, help="The GPU to compile for.")
@click.option("--trials", default=64, show_default=True, type=click.IntRange(1), help="Configs for each shape.")
@options.seed
@options.lossy
@options.db
@options.as_json
def screen(
    request: Request,
    submission: Path | None,
    shape_texts: list[str],
    shape_sets: list[str],
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile configs for a GPU that is not here, to see what fits. A later run skips those that don't."""
    from autotune.report.diagnostics import print_screen, screen_data
    from autotune.tuning.screen import screen_shapes

    task, opened = task_to_run(request, submission, settings["db"], shape_texts, shape_sets)
    if opened:
        settings["variants"] = [task.variants[0].name]
    result = screen_shapes(task, options.shapes_of(task, shape_texts, shape_sets), **settings)
    if as_json:
        options.print_json(screen_data(result))
    else:
        print_screen(console(), result)
    sys.exit(0 if result.succeeded else 1)


def _read_config(text: str) -> Config:
    with suppress(json.JSONDecodeError):
        if isinstance(parse_json(text, "--config"), dict):
            return decode_config(text)
    raise InputError(f"""--config must be a JSON object, such as '{{"BLOCK": 64}}', not {text[:80]!r}""")


def _failure(candidate: Candidate, error: Exception) -> Trial:
    from autotune.check.expected import WrongResult
    from autotune.launches.compiling import is_compile_error

    if isinstance(error, WrongResult):
        return Trial(candidate.variant, candidate.config, Status.WRONG_RESULT, error=str(error))
    traceback.print_exception(error)
    status = Status.COMPILE_FAILED if is_compile_error(error) else Status.RUN_FAILED
    return Trial(candidate.variant, candidate.config, status, error=summarise(error))


def _finish(trial: Trial, as_json: bool) -> NoReturn:
    if as_json:
        options.print_json({name: getattr(trial, name) for name in ("variant", "config", "status", "time_us", "error")})
    else:
        click.echo(f"{trial.status}: {trial.error or time_text(trial.time_us)}")
    sys.exit(0 if trial.status == Status.OK else 1)


@click.command("try", epilog="""Example: autotune try --task mla --shape 4,1024 --variant torch_bmm --config '{}'""")
@options.about_tables
@options.submission
@click.option("--shape", "shape_text", required=True, help="Such as 64,7168,2048.")
@click.option("--config", "config_json", default="{}", help="A JSON object. What it leaves out is the default's.")
@options.variant
@options.real_device
@click.option("--timing", type=click.Choice(TIMINGS), default="cold", show_default=True)
@options.db
@options.as_json
def try_config(
    request: Request,
    submission: Path | None,
    shape_text: str,
    config_json: str,
    variant: str | None,
    device: str | None,
    timing: str,
    db: Path | None,
    as_json: bool,
) -> None:
    """Check and time one config in the foreground, to see why it fails. Nothing is stored."""
    given = _read_config(config_json)
    task, opened = task_to_run(request, submission, db, [shape_text], [])
    variant = variant or (task.variants[0].name if opened else None)
    shape, found = task.shape(shape_text), resolve_device(runnable_device(device))
    Settings(timing=timing).require_timing_on(found)
    candidate = complete(task, shape, found, variant, given)
    click.echo(f"{task.name} {shape} on {found}, {candidate.variant}: {config_text(candidate.config)}", err=as_json)
    if sys.__stderr__:
        faulthandler.enable(sys.__stderr__)  # a crash, too, says where it happened
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            trial = try_here(task, shape, found, timing, candidate)
    except Exception as error:
        trial = _failure(candidate, error)
    _finish(trial, as_json)


@click.command(epilog="Examples: autotune recheck; autotune recheck --task my_task.py")
@options.about_tables
@options.submission
@options.shape_list
@options.shape_sets
@options.variants
@click.option("--timing", type=click.Choice(TIMINGS), help="Only this timing mode.")
@options.real_devices
@options.cluster
@options.timeout
@options.db
@options.as_json
def recheck(
    request: Request,
    submission: Path | None,
    shape_texts: list[str],
    shape_sets: list[str],
    variants: list[str],
    as_json: bool,
    **settings: Any,
) -> None:
    """Race the finalists of stale winners again.

    Use it after a kernel edit or an upgrade. With no --task, those of every task that you tuned on this store.
    """
    from autotune.tuning import recheck as rechecking

    missing: list[str] = []
    if request.task or submission:
        tasks = [task_to_run(request, submission, settings["db"], shape_texts, shape_sets)[0]]
    elif shape_texts or shape_sets or variants:
        raise InputError("--shape, --shapes and --variant need --task")
    else:
        tasks, missing = rechecking.stored_tasks(settings["db"])
        options.warn(missing)
    runs = []
    for task in tasks:
        shapes = options.shapes_of(task, shape_texts, shape_sets) if shape_texts or shape_sets else None
        with closing(ProgressBar(device_was_chosen=True)) as bar:
            runs += rechecking.recheck(task, shapes, variant=variants, observer=bar, **settings)
    if as_json:
        options.print_json([run_data(run) for run in runs])
    else:
        for run in runs:
            print_run(console(), run)
        if not runs:
            click.echo(f"No {'other ' * bool(missing)}winner of this device is stale, so nothing was timed.")
    sys.exit(0 if all(run.succeeded for run in runs) else 1)
