"""The commands that move configs into and out of the store: `import` and `export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.cli.into import export_into
from autotune.core.devices import resolve_device
from autotune.core.files import write_atomically
from autotune.core.shapes import read_dim
from autotune.db.location import existing_store
from autotune.errors import InputError
from autotune.formats.format import LAYOUTS, Exporting, Importing
from autotune.formats.native import DICT, JSON, STORE, TRITON
from autotune.leaderboard.formats import leaderboard_formats
from autotune.leaderboard.request import Request
from autotune.libraries.aiter.format import AITER
from autotune.libraries.runtimes.format import SGLANG, VLLM
from autotune.records import Dim

# An import gives a file to the first that recognises it. The leaderboard's formats follow these.
FORMATS = (STORE, DICT, JSON, TRITON, VLLM, SGLANG, AITER)
_MOST_NAMED = 12  # of the files that an export writes
_WRITERS = {form.name: form.write for form in (*FORMATS, *leaderboard_formats(Request())) if form.write}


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


@click.command(
    epilog="Examples: autotune export --format triton; autotune export --task mxfp4 --format submission -o my.py; "
    "autotune export --into my.py"
)
@options.about_tables
@click.option(
    "--format",
    "form",
    type=click.Choice(list(_WRITERS)),
    help="vllm writes the files of vLLM and SGLang, and sglang only SGLang's.  [default: dict]",
)
@click.option("--function", metavar="MODULE:NAME", help="In place of --task: a function that a program has called.")
@click.option(
    "--into",
    type=options.PATH,
    multiple=True,
    help="Write the best configs into this submission, or a library's file or folder, and show the diff. "
    "May be repeated for a library.",
)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    help="A file, or a folder for aiter, vllm and sglang.  [default: standard output]",
)
@options.force
@click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    help="Of the folder; for vllm, flat is vLLM's and nested is SGLang's.  [default: the one that is there, else both]",
)
@dims_option("Only the shapes with this value. For vllm, also a part of the files' names that is no dim of the task.")
@options.variant
@options.device
@options.timing
@options.lossy
@options.db
def export(
    request: Request,
    form: str | None,
    function: str | None,
    into: Sequence[Path],
    output: Path | None,
    force: bool,
    layout: str | None,
    dims: dict[str, Any],
    **wanted: Any,
) -> None:
    """Write out the winners of a task on one device."""
    if wanted["db"]:
        existing_store(wanted["db"])
    if into:
        if form or dims or wanted["variant"]:
            raise InputError("--into writes the file's own configs, so it takes no --format, --variant or --dim")
        export_into(into, request, output, force, wanted["device"], wanted["timing"], wanted["db"])
        return
    exporting = Exporting(function or request.task, wanted, output, layout, force, dims=dims)
    try:
        written = _WRITERS[form or "dict"](exporting)
    finally:
        options.warn(dict.fromkeys(exporting.warnings))
    if isinstance(written, str):
        options.deliver(written, output, force)
        return
    if not written:
        click.echo(
            f"No change to {output}{'' if exporting.warnings else ': its files already give these configs'}.", err=True
        )
    for number, (path, text) in enumerate(written.items()):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"can't make the folder {path.parent}: {error.strerror}") from error
        write_atomically(path, text)  # it is an edit of the file that is there
        if number < _MOST_NAMED:
            click.echo(f"Wrote {path}", err=True)
    if len(written) > _MOST_NAMED:
        click.echo(f"Wrote {len(written) - _MOST_NAMED} more file(s) in {output}", err=True)
    for line in exporting.advice:
        click.echo(line, err=True)
