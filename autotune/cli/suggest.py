"""`autotune suggest`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from autotune.cli import options
from autotune.cli.submission import say_what_was_found, shapes_asked
from autotune.core.devices import resolve_device
from autotune.formats.document import Document
from autotune.formats.own_files import require_replaceable
from autotune.leaderboard.boards import gpu_of
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request, task_of
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.variant import submission_task
from autotune.report.layout import console, table

if TYPE_CHECKING:
    from autotune.tuning.screen import Screener


@click.command(epilog="Example: autotune suggest --submission my.py --device mi355x -o next.py")
@options.about_tables
@click.option("--submission", required=True, type=options.PATH, help="Your file. It is not changed.")
@options.shape_list
@options.shape_sets
@click.option("--device", help="The leaderboard's GPU.  [default: the file's header, else mi355x]")
@options.output
@options.force
@click.option(
    "--screen/--no-screen",
    default=True,
    help="Compile each config first. Without, a file with a table is not executed.",
)
@click.option("--run/--no-run", default=True, help="Run each config on the CPU, and pass over those that are wrong.")
@options.seed
@options.db
def suggest(
    request: Request, submission: Path, shape_texts: list[str], shape_sets: list[str], device: str | None,
    output: Path | None, force: bool, screen: bool, run: bool, seed: int, db: Path | None,
) -> None:  # fmt: skip
    """Write the next file to submit. It has an untried config for each shape (by default, the timed ones)."""
    from autotune.core.toolchain import package_folder
    from autotune.db.store import Store
    from autotune.leaderboard.evidence import with_siblings
    from autotune.leaderboard.inplace import changes_text
    from autotune.leaderboard.rewrite import proven
    from autotune.leaderboard.suggest import Suggester
    from autotune.leaderboard.vetting import runner_for
    from autotune.tuning.screen import screener_for

    document = Document.read(submission)
    if output and not force:
        require_replaceable(output)
    shapes = shapes_asked(document, request, shape_texts, shape_sets or ([] if shape_texts else ["leaderboard"]))
    gpu = gpu_of(document, task_of(document, request))
    device = device or (None if gpu else "mi355x")  # so that the next commands are told
    target, store = resolve_device(device or gpu), Store(db)
    execute = Execute.ALWAYS if screen else Execute.IF_NEEDED
    with open_submission(document, request, db, shapes, execute=execute, device=target) as opened, ExitStack() as stack:
        task = submission_task(opened)
        say_what_was_found(opened.submission)
        screener = None
        if screen and target.backend != "cpu" and package_folder("triton"):
            screener = stack.enter_context(screener_for(task, target, store, runner_for(document) if run else ()))
        suggester = Suggester(opened, task, target, store, seed, screener)
        suggestions = suggester.suggest(with_siblings(opened.submission, shapes))
        rows = (
            [each.shape, changes_text(opened.submission, each.shape, each.config or {}) or "kept", each.remark]
            for each in suggestions
        )
        console(stderr=not output).print(table(("shape", "changes", "note"), rows))
        for note in [*_found_wrong(opened.submission, screener), *suggester.notes]:
            click.echo(note, err=not output)
        if not suggester.edits:
            export = _command(["export"], "--into", submission, request, device, db)
            click.echo(f"Nothing is left to suggest, so nothing was written. To write the best: {export}", err=True)
            sys.exit(1)
        options.deliver(proven(opened, suggester.edits).text, output, force)
    command = _command(["import", "RESULT"], "--submission", output or "FILE", request, device, db)
    click.echo(
        f"{'Submit it' if output else 'Save it as FILE, submit it'}, save the result as RESULT, then: {command}",
        err=True,
    )


def _found_wrong(submission: Submission, screener: "Screener | None") -> Iterator[str]:
    from autotune.leaderboard.inplace import changes_text

    for shape, candidate, verdict in screener.check.wrong if screener and screener.check else ():
        yield f"Passed over for {shape}: {changes_text(submission, shape, candidate.config)} is {verdict}"


def _command(
    words: list[str], option: str, file: Path | str, request: Request, device: str | None, db: Path | None
) -> str:
    """A command that sees the file as this one does."""
    given = [
        (option, file),
        ("--task", request.task),
        ("--describe", request.describe),
        ("--device", device),
        ("--db", db),
    ]
    given += [*(("--table", text) for text in request.tables), *(("--param", text) for text in request.params)]
    return shlex.join(["autotune", *words, *(str(word) for pair in given if pair[1] for word in pair)])
