"""`autotune screen`."""

import sys
from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.cli.submission import task_to_run
from autotune.leaderboard.opening import Request
from autotune.report.format import console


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
    from autotune.report.screening import print_screen, screen_data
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
