"""Commands that move configs in and out."""

from pathlib import Path
from typing import Any

import click

from autotune.cli import options
from autotune.exchange.files import write_atomically
from autotune.exchange.literal import as_dict, as_json, exported_winners
from autotune.lookup import Catalogue


@click.command(epilog="Example: autotune export --task mxfp4 --format dict")
@options.task
@click.option("--format", "form", type=click.Choice(["dict", "json"]), default="dict", show_default=True)
@click.option("-o", "--output", type=options.PATH, help="Where to write.  [default: standard output]")
@options.variant
@options.device
@options.timing
@options.lossy
@options.db
def export(form: str, output: Path | None, **request: Any) -> None:
    """Write out the winners of a task on one device."""
    catalogue = Catalogue(**request)
    text = {"dict": as_dict, "json": as_json}[form](catalogue, exported_winners(catalogue))
    if output:
        write_atomically(output, text)
    else:
        click.echo(text, nl=False)
