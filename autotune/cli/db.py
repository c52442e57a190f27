"""The commands that tend the store: `db dump` and `db merge`."""

from pathlib import Path

import click

from autotune.cli import options
from autotune.db.location import existing_store


@click.group(epilog="Example: autotune db dump -o configs.jsonl")
def db() -> None:
    """Dump stores as text, and join them."""


@db.command(epilog="Example: autotune db dump -o configs.jsonl")
@options.output
@options.force
@options.db
def dump(output: Path | None, force: bool, db: Path | None) -> None:
    """Write the whole store as sorted text. Equal contents give equal text."""
    from autotune.db.dump import dump_lines
    from autotune.db.store import Store

    options.deliver("".join(dump_lines(Store(existing_store(db)).contents())), output, force)


@db.command(epilog="Example: autotune db merge night.sqlite team.jsonl")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@options.db
def merge(files: list[Path], db: Path | None) -> None:
    """Add stores or dumps to the store. Their order makes no difference, and they are not changed."""
    from autotune.db.merge import merge_with
    from autotune.db.store import Store
    from autotune.formats.native import read_store_or_dump

    store, others = Store(db), [read_store_or_dump(path) for path in files]
    with store.writing() as writer:
        new = merge_with(writer, others)
    click.echo(f"Merged {new} new row(s) into {store.path}")
