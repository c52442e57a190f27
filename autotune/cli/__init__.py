"""The command line: it parses, calls the library and prints. Commands import what they need when they run."""

import codecs
import errno
import io
import sys
from typing import Any

import click

from autotune.cli import checks, db, replay, run, show, suggest, transfer
from autotune.cli.exec import exec_
from autotune.core.command_start import INTERRUPTED
from autotune.errors import InputError

_PLAIN = {"µ": "u", "±": "+/-", "×": "x", "…": "..."}
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _in_plain_letters(error: Any) -> tuple[str, int]:
    letter = error.object[error.start]
    return _PLAIN.get(letter) or ascii(letter)[1:-1], error.start + 1


codecs.register_error("autotune", _in_plain_letters)


class _Commands(click.Group):
    """The group of all commands. It turns bad input, a full disk and Ctrl-C into a message and an exit status."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and codecs.lookup(stream.encoding).name != "utf-8":
                stream.reconfigure(errors="autotune")
        try:
            try:
                return super().main(*args, **kwargs)
            finally:
                if sys.stdout:
                    sys.stdout.flush()
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            sys.stdout = None  # what it still holds would fail again as Python exits
            click.echo(f"Error: can't write {error.filename or 'the output'}: {error.strerror}", err=True)
            sys.exit(2)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (KeyError, IndexError):
            raise  # our bugs, not the LookupError of a miss
        except (InputError, LookupError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted. Finished trials are stored; repeat the command to resume.", err=True)
            sys.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpu-kernel-autotune")
def main() -> None:
    """Tune GPU kernels, keep the winners, and put them to use."""


for command in (
    run.run,
    exec_,
    checks.try_config,
    checks.recheck,
    checks.screen,
    checks.doctor,
    show.best,
    show.show,
    show.report,
    transfer.export,
    transfer.import_,
    suggest.suggest,
    replay.record,
    replay.replay,
    db.db,
):
    main.add_command(command)
