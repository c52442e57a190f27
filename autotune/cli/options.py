"""Options that several commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from autotune.errors import InputError
from autotune.exchange.shapes_file import read_shapes
from autotune.records import TIMINGS, Shape
from autotune.tasks.load import BUILT_IN
from autotune.tasks.task import Task

PATH = click.Path(path_type=Path)
TASK_HELP = f"{', '.join(BUILT_IN)}, or a .py file that defines `task`."

task = click.option("--task", required=True, help=TASK_HELP)
shape_list = click.option("--shape", "shape_texts", multiple=True, help="Such as 64,7168,2048. May be repeated.")
shape_sets = click.option("--shapes", "shape_sets", multiple=True, help="`leaderboard`, or a file of shapes.")
variants = click.option("--variant", "variants", multiple=True, help="Only this variant. May be repeated.")
variant = click.option("--variant", help="Only this variant.")
device = click.option("--device", help="cpu, cuda:N, or a name such as mi355x.  [default: torch's current device]")
real_device = click.option("--device", help="cpu or cuda:N.  [default: the first GPU, else cpu]")
timing = click.option("--timing", type=click.Choice(TIMINGS), help="Only this timing mode.  [default: cold first]")
lossy = click.option(
    "--lossy/--no-lossy", default=None, help="Admit even opt-in lossy variants, or bar all lossy ones."
)
seed = click.option("--seed", default=0, show_default=True, help="Seeds the search.")
db = click.option("--db", type=PATH, help="The store.  [default: $AUTOTUNE_DB, else in your data folder]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")


def shapes_of(task: Task, shape_texts: Sequence[str], shape_sets: Sequence[str]) -> list[Shape]:
    shapes = [*map(task.shape, shape_texts), *(shape for name in shape_sets for shape in read_shapes(task, name))]
    if not shapes:
        raise InputError(f"give --shape {','.join(task.dims)} or --shapes")
    return list(dict.fromkeys(shapes))


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))
