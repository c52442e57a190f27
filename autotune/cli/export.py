"""`autotune export`."""

from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.cli.importing import dims_option
from autotune.cli.submission import export_into
from autotune.errors import InputError
from autotune.formats.format import LAYOUTS, Exporting
from autotune.leaderboard.formats import leaderboard_formats
from autotune.leaderboard.opening import Request
from autotune.libraries.known import FORMATS

_WRITERS = {form.name: form.write for form in (*FORMATS, *leaderboard_formats(Request())) if form.write}


@click.command(
    epilog="Examples: autotune export --format triton; autotune export --task mxfp4 --format submission -o my.py; "
    "autotune export --into my.py"
)
@options.about_tables
@click.option("--format", "form", type=click.Choice(list(_WRITERS)), help="[default: dict]")
@click.option("--into", type=options.PATH, help="Write the best configs into this submission, and show the diff.")
@click.option(
    "-o", "--output", type=options.PATH, help="A file, or a folder for aiter and vllm.  [default: standard output]"
)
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
    into: Path | None,
    output: Path | None,
    layout: str | None,
    dims: dict[str, Any],
    **wanted: Any,
) -> None:
    """Write out the winners of a task on one device."""
    if into:
        if form or dims or wanted["variant"]:
            raise InputError("--into writes the file's own configs, so it takes no --format, --variant or --dim")
        export_into(into, request, output, wanted["device"], wanted["timing"], wanted["db"])
        return
    exporting = Exporting(request.task, wanted, output, layout, dims=dims)
    try:
        written = _WRITERS[form or "dict"](exporting)
    finally:
        options.warn(dict.fromkeys(exporting.warnings))
    if isinstance(written, str):
        options.deliver(written, output)
        return
    if not written:
        click.echo(f"No change to {output}: its files already give these configs.", err=True)
    for path, text in written.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"can't make the folder {path.parent}: {error.strerror}") from error
        options.deliver(text, path)
