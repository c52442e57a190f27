"""`autotune exec`."""

import os
import signal
import sys
from pathlib import Path

import click

from autotune.cli import options
from autotune.db.location import reading, store_path
from autotune.errors import StoreError, StoreLockedError
from autotune.libraries.runtimes.serving import tasks_in
from autotune.serve.calls.server import packages_in
from autotune.serve.reading import LOCK_WAIT_S, LOCKED_VARIABLE, locked_warning
from autotune.serve.startup import environment_calling

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # as a shell reports them


@click.command(
    "exec",
    epilog="Example: autotune exec -- python train.py",
    context_settings={"allow_interspersed_args": False},
)
@options.db
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...], db: Path | None) -> None:
    """Run a program with the stored winners of its Triton kernels, functions and layers."""
    environment = environment_calling("autotune.serve.install:install")
    store = store_path(db)
    try:
        with reading(store, LOCK_WAIT_S):
            packages, runtimes = packages_in(store), {task.partition("_")[0] for task in tasks_in(store)}
        environment = environment_calling("autotune.serve.calls.server:serve_calls", environment, packages)
        environment = environment_calling("autotune.libraries.runtimes.serving:serve_layers", environment, runtimes)
    except StoreLockedError:
        options.warn([locked_warning(store)])
        environment[LOCKED_VARIABLE] = str(store)
    except StoreError:
        pass  # the program warns of it
    if db or os.environ.get("AUTOTUNE_DB"):
        environment["AUTOTUNE_DB"] = str(store)  # absolute, since the program may change its folder
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        # The program takes this process's place, so its status, signals and streams are its own.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        click.echo(f"Error: can't run {command[0]!r}: {getattr(error, 'strerror', error)}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)
