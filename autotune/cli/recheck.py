"""`autotune recheck`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.errors import InputError
from autotune.leaderboard.opening import Request
from autotune.records import TIMINGS
from autotune.report.format import console
from autotune.report.outcomes import print_run, run_data
from autotune.report.progress import ProgressBar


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

    Use it after a kernel edit or an upgrade. With no --task, those of every task in the store whose file is found.
    """
    from autotune.tuning import recheck as rechecking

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
        click.echo("" if runs else "No winner of this device is stale, so nothing was timed.\n", nl=False)
    sys.exit(0 if all(run.succeeded for run in runs) else 1)
