"""`autotune try`."""

import faulthandler
import json
import sys
import traceback
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

import click

from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.core.devices import resolve_device, runnable_device
from autotune.core.files import parse_json
from autotune.core.text import config_text, time_text
from autotune.errors import InputError, summarise
from autotune.leaderboard.opening import Request
from autotune.records import TIMINGS, Candidate, Config, Status, Trial, decode_config
from autotune.tuning.jobs import Settings
from autotune.tuning.trying import complete, try_here


def _read_config(text: str) -> Config:
    with suppress(json.JSONDecodeError):
        if isinstance(parse_json(text, "--config"), dict):
            return decode_config(text)
    raise InputError(f"""--config must be a JSON object, such as '{{"BLOCK": 64}}', not {text[:80]!r}""")


def _failure(candidate: Candidate, error: Exception) -> Trial:
    from autotune.check.expected import WrongResult
    from autotune.workers.compiler import is_compile_error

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
