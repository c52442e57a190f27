"""`autotune exec`."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from autotune.cli import options
from autotune.db.location import reading, store_path
from autotune.errors import StoreError, StoreLockedError
from autotune.libraries.runtimes.layers import RUNTIMES
from autotune.libraries.runtimes.serving import tasks_in
from autotune.serve.calls.server import packages_in
from autotune.serve.log import opened_log, without_secrets
from autotune.serve.reading import LOCK_WAIT_S, LOCKED_VARIABLE, locked_warning
from autotune.serve.settings import Serving
from autotune.serve.startup import environment_calling

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # as a shell reports them


@click.command(
    "exec",
    epilog="Example: autotune exec -- python train.py",
    context_settings={"allow_interspersed_args": False},
)
@click.option(
    "--db",
    "stores",
    multiple=True,
    type=options.PATH,
    help="A store or a dump. May be repeated; the first winner counts.  [default: $AUTOTUNE_DB, else your store]",
)
@click.option("--log", type=options.PATH, help="Append a line for each new key: what it got, or why it missed.")
@click.option("--no-benchmark", is_flag=True, help="On a miss, lend a winner or take the first config that fits.")
@click.option("--strict", is_flag=True, help="Make a miss an error.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...], stores: Sequence[Path], log: Path | None, no_benchmark: bool, strict: bool) -> None:
    """Run a program with the stored winners of its Triton kernels, functions and layers."""
    environment = environment_calling("autotune.serve.install:install")
    paths = list(map(store_path, stores)) or [store_path()]  # absolute, since the program may change its folder
    if stores or os.environ.get("AUTOTUNE_DB"):
        environment["AUTOTUNE_DB"] = str(paths[0])
    told = Serving(list(map(str, paths if stores else ())), "", no_benchmark, strict)
    if log:
        told.log, told.command = opened_log(log, paths), without_secrets(command)
    environment |= told.as_variable()
    packages, runtimes = set[str](), set(RUNTIMES if log or strict else ())
    for store in paths:
        try:
            with reading(store, LOCK_WAIT_S):
                packages |= packages_in(store)
                runtimes |= {task.partition("_")[0] for task in tasks_in(store)}
        except StoreLockedError:
            options.warn([locked_warning(store)])
            environment[LOCKED_VARIABLE] = str(store)
        except StoreError:  # the program warns of it
            if strict:
                raise
    environment = environment_calling("autotune.serve.calls.server:serve_calls", environment, packages)
    environment = environment_calling("autotune.libraries.runtimes.serving:serve_layers", environment, runtimes)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        # The program takes this process's place, so its status, signals and streams are its own.
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        click.echo(f"Error: can't run {command[0]!r}: {getattr(error, 'strerror', error)}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)
