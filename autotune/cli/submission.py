"""The steps shared by the commands that execute a submission."""

from collections.abc import Sequence
from pathlib import Path

import click

from autotune.cli import options
from autotune.formats.document import Document
from autotune.leaderboard.listing import found_lines, require_parameters
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request, task_of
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
