"""The steps shared by the commands that execute a submission, and `export --into`."""

import difflib
from collections.abc import Sequence
from pathlib import Path

import click

from autotune.cli import options
from autotune.core.files import write_atomically
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.own_files import write_output
from autotune.leaderboard.opening import (
    Execute,
    Request,
    found_lines,
    open_submission,
    require_parameters,
    task_of,
)
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.variant import submission_task
from autotune.records import Shape
from autotune.tasks.task import Task


def shapes_asked(
    document: Document, request: Request, shape_texts: Sequence[str], shape_sets: Sequence[str]
) -> list[Shape]:
    return options.shapes_of(task_of(document, request), shape_texts, shape_sets) if shape_texts or shape_sets else []


def say_what_was_found(submission: Submission) -> None:
    options.warn(submission.document.warnings)
    require_parameters(submission)
    options.warn(submission.findings.warnings)
    click.echo("\n".join(found_lines(submission)), err=True)


def task_to_run(
    request: Request, path: Path | None, db: Path | None, shape_texts: Sequence[str], shape_sets: Sequence[str]
) -> tuple[Task, Submission | None]:
    """Like `options.task_to_tune`, for a command that executes the file, and so can find its parameters."""
    if path is None:
        return options.task_to_tune(request, path, db)
    document = Document.read(path)
    shapes = shapes_asked(document, request, shape_texts, shape_sets)
    with open_submission(document, request, db, shapes, execute=Execute.ALWAYS) as opened:
        task = submission_task(opened)
        say_what_was_found(opened.submission)
        return task, opened.submission


def export_into(
    path: Path, request: Request, output: Path | None, force: bool, device: str | None, timing: str | None,
    db: Path | None,
) -> None:  # fmt: skip
    from autotune.db.store import Store
    from autotune.leaderboard.inplace import choose_rows, find_evidence
    from autotune.leaderboard.rewrite import proven

    with open_submission(Document.read(path), request, db, execute=Execute.ALWAYS) as opened:
        submission = opened.submission
        say_what_was_found(submission)
        evidence, warnings = find_evidence(submission, Store(db), device, timing)
        options.warn(warnings)
        choice = choose_rows(submission, evidence)
        before, after = submission.document.text, proven(opened, choice.edits).text
    if output and output.resolve() != path.resolve():
        write_output(output, after, force)
    elif after != before:
        if path.is_file() and Document.read(path).text != before:
            raise InputError(f"{path} was edited while it was being watched, and is left as it is; repeat the command")
        write_atomically(path, after)
    diff = difflib.unified_diff(before.splitlines(), after.splitlines(), str(path), str(output or path), lineterm="")
    for line in (*diff, *choice.notes, *choice.sharing):
        click.echo(line)
    why = (
        "its configs are the best that were timed"
        if evidence.shapes
        else f"no config of its kernels is timed on {evidence.device}"
    )
    click.echo(f"Wrote {output or path}" if after != before else f"No change to {path}: {why}.")
