"""The options that several commands share, and their completion in the shell, which never executes a task file."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from autotune.core.devices import DEVICE_NAMES
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.own_files import write_output
from autotune.formats.shapes_file import read_shapes
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.variant import submission_task
from autotune.records import TIMINGS, Shape
from autotune.tasks.load import BUILT_IN, LAYER_TASKS, load_task
from autotune.tasks.task import Task

Offers = list[CompletionItem]
PATH = click.Path(path_type=Path)
TASK_HELP = (
    f"{', '.join(BUILT_IN)}, a runtime's layer such as {LAYER_TASKS[0]}, a .py file that defines `task`, "
    "or a GPU MODE problem's folder."
)


def _words(words: Iterable[str], typed: str) -> Offers:
    return [CompletionItem(word) for word in dict.fromkeys(words) if word.startswith(typed)]


def _files(typed: str) -> Offers:
    return [CompletionItem(typed, type="file")]


def _named_tasks(context: click.Context) -> list[Task]:
    return [load_task(name) for name in BUILT_IN if context.params.get("task") in (None, name)]


def complete_tasks(context: click.Context, parameter: click.Parameter, typed: str) -> Offers:
    return _words(BUILT_IN, typed) or _files(typed)


def complete_variants(context: click.Context, parameter: click.Parameter, typed: str) -> Offers:
    return _words((variant.name for task in _named_tasks(context) for variant in task.variants), typed)


def complete_shape_sets(context: click.Context, parameter: click.Parameter, typed: str) -> Offers:
    return _words((name for task in _named_tasks(context) for name in task.shape_sets), typed) or _files(typed)


def complete_devices(context: click.Context, parameter: click.Parameter, typed: str) -> Offers:
    return _words(DEVICE_NAMES, typed)


task = click.option("--task", required=True, help=TASK_HELP, shell_complete=complete_tasks)
submission = click.option("--submission", type=PATH, help="Use this leaderboard file's own custom_kernel.")
shape_list = click.option("--shape", "shape_texts", multiple=True, help="Such as 64,7168,2048. May be repeated.")
shape_sets = click.option(
    "--shapes",
    "shape_sets",
    multiple=True,
    help="`leaderboard`, or a file of shapes.",
    shell_complete=complete_shape_sets,
)
variants = click.option(
    "--variant",
    "variants",
    multiple=True,
    help="Only this variant. May be repeated.",
    shell_complete=complete_variants,
)
variant = click.option("--variant", help="Only this variant.", shell_complete=complete_variants)
device = click.option(
    "--device",
    help="cpu, cuda:N, or a name such as mi355x.  [default: torch's current device]",
    shell_complete=complete_devices,
)
real_device = click.option("--device", help="cpu or cuda:N.  [default: the first GPU, else cpu]")
real_devices = click.option(
    "--device", multiple=True, help="cpu, cuda:N or all. May be repeated.  [default: the first GPU, else cpu]"
)
cluster = click.option("--cluster", metavar="ADDRESS", help="Measure on the workers of this Dask scheduler.")
timing = click.option("--timing", type=click.Choice(TIMINGS), help="Only this timing mode.  [default: cold first]")
lossy = click.option(
    "--lossy/--no-lossy", default=None, help="Admit even opt-in lossy variants, or bar all lossy ones."
)
timeout = click.option(
    "--timeout", type=float, help="Seconds for one config, one-time builds aside.  [default: 60 at most]"
)
seed = click.option("--seed", default=0, show_default=True, help="Seeds the search.")
db = click.option("--db", type=PATH, help="The store.  [default: $AUTOTUNE_DB, else in your data folder]")
output = click.option("-o", "--output", type=PATH, help="Where to write.  [default: standard output]")
force = click.option("--force", is_flag=True, help="Replace the output even if it is your own work.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")


def shapes_of(task: Task, shape_texts: Sequence[str], shape_sets: Sequence[str]) -> list[Shape]:
    shapes = [*map(task.shape, shape_texts), *(shape for name in shape_sets for shape in read_shapes(task, name, warn))]
    if not shapes:
        raise InputError(f"give --shape {','.join(task.dims)} or --shapes")
    return list(dict.fromkeys(shapes))


def given_options() -> list[click.Parameter]:
    """Those of the running command that are on its command line."""
    context, typed = click.get_current_context(), click.core.ParameterSource.COMMANDLINE
    return [each for each in context.command.params if context.get_parameter_source(each.name or "") == typed]


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def deliver(text: str, output: Path | None, force: bool) -> None:
    """Write a command's result to its `-o` file, or else to standard output."""
    if output:
        write_output(output, text, force)
        click.echo(f"Wrote {output}", err=True)
    else:
        click.echo(text.encode(), nl=False)


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        click.echo(f"Warning: {message}", err=True)


def about_tables(command: Any) -> Any:
    """The options that describe a submission. They reach the command as one `request`, with the task."""

    @click.option(
        "--task", help=f"{TASK_HELP} A submission's header can say it instead.", shell_complete=complete_tasks
    )
    @click.option(
        "--table", "tables", multiple=True, help="Tune only this dict or constant. NAME=BM,BN names its tuples' fields."
    )
    @click.option(
        "--param",
        "params",
        multiple=True,
        help="NAME=v1,v2: values for a literal, a field, or a parameter of a function.",
    )
    @click.option("--describe", type=PATH, help="A .py file of yours that defines `tables`; it is executed.")
    @functools.wraps(command)
    def with_request(task: str | None, tables: Any, params: Any, describe: Path | None, **rest: Any) -> Any:
        return command(request=Request(task, tables, params, describe), **rest)

    return with_request


def task_to_tune(request: Request, path: Path | None, db: Path | None) -> tuple[Task, Submission | None]:
    if path is None:
        if request.tables or request.params or request.describe:
            raise InputError("--table, --param and --describe are about a file; name it with --submission")
        return load_task(required_task(request)), None
    opened = open_submission(Document.read(path), request, db, execute=Execute.NEVER)
    warn(opened.submission.document.warnings)
    return submission_task(opened), opened.submission


def required_task(request: Request) -> str:
    if request.task is None:
        raise InputError(f"give --task: {TASK_HELP}")
    return request.task
