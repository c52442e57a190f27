"""The commands that check configs without searching: `doctor`, `screen`, `try` and `recheck`."""

import faulthandler
import json
import sys
import traceback
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from autotune.capture.folder import Wanted
from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.core.devices import Device, resolve_device, runnable_device
from autotune.core.files import parse_json
from autotune.core.text import config_text, time_text
from autotune.db.location import store_path
from autotune.db.names import match_name
from autotune.db.rows import read_task_names
from autotune.errors import InputError, summarise
from autotune.leaderboard.request import Request
from autotune.records import TIMINGS, Candidate, Config, Shape, Status, Trial, decode_config
from autotune.report.layout import console
from autotune.report.runs import ProgressBar, print_run, run_data
from autotune.tasks.load import BUILT_IN, LAYER_TASKS, load_task
from autotune.tasks.task import Task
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
@click.option("--run/--no-run", default=True, help="Check their answers on the CPU, for up to a minute a shape.")
@options.seed
@options.lossy
@options.db
@options.as_json
def screen(
    request: Request,
    submission: Path | None,
    shape_texts: list[str],
    shape_sets: list[str],
    run: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile configs for a GPU that is not here, and run them on the CPU. A later run skips those that fail."""
    from autotune.leaderboard.vetting import runner_for
    from autotune.report.diagnostics import print_screen, screen_data
    from autotune.tuning.screen import screen_shapes

    task, opened = task_to_run(request, submission, settings["db"], shape_texts, shape_sets)
    if opened:
        settings["variants"], settings["runner"] = [task.variants[0].name], runner_for(opened.document)
    if not run:
        settings["runner"] = ()
    result = screen_shapes(task, options.shapes_of(task, shape_texts, shape_sets), **settings)
    if as_json:
        options.print_json(screen_data(result))
    else:
        print_screen(console(), result)
    sys.exit(0 if result.succeeded else 1)


_from_capture = click.option(
    "--from",
    "source",
    type=options.PATH,
    metavar="DIR",
    help="A capture that run --keep has kept. Its code is executed.",
)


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
@_from_capture
@click.option("--shape", "shape_text", help="Such as 64,7168,2048, or a captured kernel's key as the run printed it.")
@click.option("--config", "config_json", default="{}", help="A JSON object. What it leaves out is the default's.")
@options.variant
@options.real_device
@click.option("--timing", type=click.Choice(TIMINGS), default="cold", show_default=True)
@options.db
@options.as_json
def try_config(
    request: Request,
    submission: Path | None,
    source: Path | None,
    shape_text: str | None,
    config_json: str,
    variant: str | None,
    device: str | None,
    timing: str,
    db: Path | None,
    as_json: bool,
) -> None:
    """Check and time one config in the foreground, to see why it fails. Nothing is stored.

    With --from, --task is a captured kernel or function, by the name that the run printed.
    """
    given, found = _read_config(config_json), resolve_device(runnable_device(device))
    Settings(timing=timing).require_timing_on(found)
    if source:
        from autotune.capture.trying import captured_task
        from autotune.cli.program import open_capture

        if submission or not request.task:
            raise InputError("--from needs --task with the name of a captured kernel, and no --submission")
        with captured_task(open_capture(source), request.task, shape_text, found, given) as (task, shape):
            _try(task, shape, found, timing, complete(task, shape, found, variant, given), as_json)
    if request.task and not (submission or request.task.endswith(".py") or request.task in (*BUILT_IN, *LAYER_TASKS)):
        name = match_name(request.task, read_task_names(store_path(db)))
        if name and any(mark in name for mark in ".:"):
            raise InputError(f"{name} needs its tensors: give --from DIR, a capture that `run --keep DIR` has kept")
    if shape_text is None:
        raise InputError("give --shape")
    task, opened = task_to_run(request, submission, db, [shape_text], [])
    variant, shape = variant or (task.variants[0].name if opened else None), task.shape(shape_text)
    _try(task, shape, found, timing, complete(task, shape, found, variant, given), as_json)


def _try(task: Task, shape: Shape, found: Device, timing: str, candidate: Candidate, as_json: bool) -> NoReturn:
    click.echo(f"{task.name} {shape} on {found}, {candidate.variant}: {config_text(candidate.config)}", err=as_json)
    if sys.__stderr__:
        faulthandler.enable(sys.__stderr__)  # a crash, too, says where it happened
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            trial = try_here(task, shape, found, timing, candidate)
    except Exception as error:
        trial = _failure(candidate, error)
    _finish(trial, as_json)


@click.command(epilog="Examples: autotune recheck; autotune recheck --task my_task.py; autotune recheck --from DIR")
@options.about_tables
@options.submission
@_from_capture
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
    source: Path | None,
    shape_texts: list[str],
    shape_sets: list[str],
    variants: list[str],
    as_json: bool,
    **settings: Any,
) -> None:
    """Race the finalists of stale winners again.

    Use it after a kernel edit or an upgrade. With no --task, those of every task that you tuned on this store.
    A program's own kernels need their capture, as --from.
    """
    from autotune.tuning import recheck as rechecking

    if source and (request.task or submission or shape_texts or shape_sets or variants):
        raise InputError("--from rechecks all that the capture holds, so it takes no --task, --shape or --variant")
    missing, is_whole_store = list[str](), not (request.task or submission)
    if not is_whole_store:
        tasks = [task_to_run(request, submission, settings["db"], shape_texts, shape_sets)[0]]
    elif shape_texts or shape_sets or variants:
        raise InputError("--shape, --shapes and --variant need --task")
    else:
        tasks, missing = ([], []) if source else rechecking.stored_tasks(settings["db"])
        options.warn(missing)
    runs = []
    for task in tasks:
        shapes = options.shapes_of(task, shape_texts, shape_sets) if shape_texts or shape_sets else None
        with closing(ProgressBar(device_was_chosen=True)) as bar:
            runs += rechecking.recheck(task, shapes, variant=variants, observer=bar, **settings)
    for run in () if as_json else runs:
        print_run(console(), run)
    outcomes = [(run.succeeded, run_data(run)) for run in runs]
    outcomes += _recheck_capture(source, settings | {"as_json": as_json}) if source else []
    left = rechecking.stale_without_a_task(settings["db"], settings["timing"]) if is_whole_store else []
    options.warn(rechecking.left_stale(left, source))
    if as_json:
        options.print_json([data for _, data in outcomes])
    elif left:
        click.echo(f"{len(left)} stale winner(s) could not be rechecked.")
    elif not outcomes:
        click.echo(f"No {'other ' * bool(missing)}winner of this device is stale, so nothing was timed.")
    sys.exit(0 if all(succeeded for succeeded, _ in outcomes) else 1)


def _recheck_capture(source: Path, given: dict[str, Any]) -> list[tuple[bool, Any]]:
    from autotune.cli.program import open_capture, run_program
    from autotune.tuning.recheck import stale_without_a_task

    kept, outcomes = open_capture(source), []
    for mode in [given["timing"]] if given["timing"] else TIMINGS:
        if stale := stale_without_a_task(given["db"], mode):
            settings = Settings(timing=mode, timeout=given["timeout"], recheck=True)
            outcomes.append(run_program(kept, Wanted(), settings, given, stale))
    return outcomes
