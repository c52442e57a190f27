"""`autotune import`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.core.devices import resolve_device
from autotune.core.shapes import read_dim
from autotune.errors import InputError
from autotune.formats.format import Importing
from autotune.leaderboard.formats import leaderboard_formats
from autotune.leaderboard.opening import Request
from autotune.libraries.known import FORMATS
from autotune.records import Dim


def _read_dims(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, Dim]:
    dims = {}
    for text in (part for each in given for part in each.split(",")):
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name.isidentifier() and value):
            raise InputError(f"--dim {text!r} must read NAME=VALUE")
        try:
            dims[name] = read_dim(value)
        except ValueError as error:
            raise InputError(f"--dim {name} {error}") from error
    return dims


def dims_option(help_text: str) -> Any:
    return click.option("--dim", "dims", multiple=True, metavar="NAME=VALUE", callback=_read_dims, help=help_text)


@click.command("import", epilog="Examples: autotune import my.py; autotune import result.txt --submission next.py")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@options.about_tables
@click.option("--submission", type=options.PATH, help="The file that a leaderboard result is for.")
@click.option("--device", help="For files that do not say, such as mi355x.")
@dims_option("A dim of the task that a MoE config file does not say, such as k=4096. May be repeated.")
@options.db
def import_(
    files: list[Path],
    request: Request,
    submission: Path | None,
    device: str | None,
    dims: dict[str, Dim],
    db: Path | None,
) -> None:
    """Read files into the store, without executing them.

    They may be submissions, leaderboard results, the config files of aiter, vLLM or SGLang, exports or dumps.
    A folder stands for the config files in it.
    """
    from autotune.formats.importer import import_files

    importing = Importing(request.task, resolve_device(device) if device else None, db, dims=dims)
    lines = import_files(files, [*FORMATS, *leaderboard_formats(request, submission)], importing)
    options.warn(dict.fromkeys(importing.warnings))
    for line in lines:
        click.echo(line)
