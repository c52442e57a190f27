"""The commands that tend the store: `db dump`, `db merge` and `db forget`."""

import itertools
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import click

from autotune.cli import options
from autotune.core.devices import resolve_device
from autotune.core.files import write_atomically
from autotune.core.shapes import ShapeRange, is_range, parse_range, parse_shape
from autotune.db.codec import Contents
from autotune.db.dump import dump_lines
from autotune.db.for_serving import for_serving, narrowed
from autotune.db.location import existing_store, require_writable, store_path
from autotune.db.names import stored_key, stored_task_name
from autotune.errors import InputError
from autotune.records import Shape
from autotune.serve.failures import is_fault
from autotune.tasks.load import find_task

_TASK_HELP = "its name, its .py file, or a captured kernel or function as the run printed it."
_COUNTED = {"winners": "winner(s)", "ranges": "interval(s)", "trials": "trial(s)"}


def _task_name(store: Path, given: str) -> str:
    task = find_task(given)
    return task.name if task else stored_task_name(store, given)


@click.group(epilog="Example: autotune db dump -o configs.jsonl")
def db() -> None:
    """Dump stores as text, join them, and withdraw results."""


@db.command(epilog="Examples: autotune db dump -o configs.jsonl; autotune db dump --winners -o winners.jsonl")
@click.option("--winners", is_flag=True, help="Only what serving needs: the winners, and what is known to be wrong.")
@click.option("--task", "tasks", multiple=True, help=f"Only this task: {_TASK_HELP} May be repeated.")
@click.option("--device", help="Only this device and its sister models.", shell_complete=options.complete_devices)
@options.output
@options.force
@options.db
def dump(
    winners: bool, tasks: Sequence[str], device: str | None, output: Path | None, force: bool, db: Path | None
) -> None:
    """Write the store as sorted text. Equal contents give equal text.

    Any command that only reads a store takes a dump as its --db.
    """
    from autotune.db.store import Store

    store = existing_store(db)
    if output and output.exists() and output.samefile(store):
        raise InputError(f"{output} is the database that is being read, and is not overwritten")
    names, family = [_task_name(store, task) for task in tasks], resolve_device(device).family if device else None
    contents = narrowed(Store(store).contents(), names, family)
    if winners:
        contents = for_serving(contents)
    if (winners or tasks or device) and not any(contents.values()):
        raise InputError(f"{store} has no such results, so nothing is written")
    options.deliver("".join(dump_lines(contents)), output, force)


@db.command(epilog="Example: autotune db merge night.sqlite team.jsonl")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@options.db
def merge(files: list[Path], db: Path | None) -> None:
    """Add stores or dumps to the store. Their order makes no difference, and they are not changed."""
    from autotune.db.merge import merge_with
    from autotune.db.store import Store
    from autotune.formats.native import read_store_or_dump

    require_writable(store_path(db))
    store, others = Store(db), [read_store_or_dump(path) for path in files]
    with store.writing() as writer:
        new = merge_with(writer, others)
    click.echo(f"Merged {new} new row(s) into {store.path}")


def _shape_of(store: Path, given: str, name: str, typed: str) -> Shape | ShapeRange:
    if task := find_task(given):
        return parse_range(typed, task.dims) if is_range(typed) else parse_shape(typed, task.dims)
    return stored_key(store, name, typed)


def _new_file_beside(store: Path) -> Path:
    stem = f"{store.stem}-forgotten-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (store.with_name(f"{stem}{f'-{number}' * (number > 1)}.jsonl") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _summary(gone: Contents) -> str:
    counts = [f"{len(gone[table])} {noun}" for table, noun in _COUNTED.items() if gone[table]]
    others = sum(len(rows) for table, rows in gone.items() if table not in _COUNTED)
    rows = [row for table, rows in gone.items() if table != "superseded" for row in rows]
    tasks, devices = (", ".join(sorted({row[name] for row in rows})) for name in ("task", "device"))
    return ", ".join(counts + [f"{others} other row(s)"] * bool(others)) + f" of {tasks} on {devices}" * bool(rows)


@db.command(epilog="Examples: autotune db forget --kernel rms_norm; autotune db forget --task mla --shape 4,1024")
@click.option("--task", "--kernel", "task", help=f"Of this task: {_TASK_HELP}", shell_complete=options.complete_tasks)
@click.option("--shape", help="Of this shape, range or key, and the intervals that hold it.")
@click.option("--device", help="Of this device.", shell_complete=options.complete_devices)
@click.option("--variant", help="Of this variant.", shell_complete=options.complete_variants)
@options.db
def forget(task: str | None, shape: str | None, device: str | None, variant: str | None, db: Path | None) -> None:
    """Withdraw some results, so that they are not served and the next run searches anew.

    They are moved to a dump beside the store, which `db merge` puts back. Configs known to be wrong stay barred.
    """
    from autotune.db.forget import Unwanted, take_out
    from autotune.db.store import Store

    if "" in (task, shape, device, variant) or not (task or shape or device or variant):
        raise InputError(
            "say what to forget: give --task or --kernel, --shape, --device or --variant, each with a value"
        )
    if shape and not task:
        raise InputError("--shape needs --task, which says what its parts mean")
    require_writable(store := existing_store(db))
    name = task and _task_name(store, task)
    place = _shape_of(store, task, name, shape) if task and name and shape else None
    unwanted = Unwanted(name, device and resolve_device(device).key, variant, place)
    with Store(store).writing() as writer:
        gone, faults = take_out(writer, unwanted, stays=is_fault)
        kept = f"{faults} wrong result(s) or fault(s) are kept, so those configs stay barred; "
        kept += "`autotune run --retry-failed` tries them again."
        if not any(gone.values()):
            raise InputError(f"{store} has no such results, so nothing is forgotten" + f". {kept}" * bool(faults))
        write_atomically(saved := _new_file_beside(store), "".join(dump_lines(gone)))  # before the commit
    click.echo(f"Withdrew {_summary(gone)}." + f"\n{kept}" * bool(faults))
    click.echo(f"To get them back:\n  {shlex.join(['autotune', 'db', 'merge', str(saved), '--db', str(store)])}")
