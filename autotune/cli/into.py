"""`export --into`: a submission is watched and gets new values; a library is only read, and gets shortlists."""

import ast
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import click

from autotune.cli import options
from autotune.cli.submission import say_what_was_found
from autotune.core.devices import resolve_device
from autotune.core.files import parse_python, read_bytes, write_atomically
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.own_files import write_output
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.request import Request


def export_into(
    paths: Sequence[Path], request: Request, output: Path | None, force: bool, device: str | None, timing: str | None,
    db: Path | None,
) -> None:  # fmt: skip
    if output and (len(paths) > 1 or paths[0].is_dir()):
        raise InputError("-o names one file, so --into must too; to keep a library as it is, export into a copy")
    submissions = list(filter(_is_submission, paths))
    if submissions and len(paths) > 1:
        raise InputError(f"{submissions[0]} is a submission, which must be the only --into")
    if submissions:
        _into_submission(paths[0], request, output, force, device, timing, db)
    elif request.task or request.tables or request.params or request.describe:
        raise InputError(
            f"{paths[0]} defines no custom_kernel, so it is taken for a library, "
            "which takes no --task, --table, --param or --describe"
        )
    else:
        _into_library(paths, output, force, device, timing, db)


def _is_submission(path: Path) -> bool:
    """It would be executed, so a mere mention of the name does not count."""
    if path.is_fifo():  # it can be read only once, and a library is edited in place
        return True
    if path.is_dir() or not re.search(rb"\bcustom_kernel\b", data := read_bytes(path)):
        return False
    try:
        nodes = list(ast.walk(parse_python(data.decode("utf-8-sig", "replace"), "")))
    except InputError:  # the leaderboard's site puts a line first that is not Python
        return True
    bound = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    bound += [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return "custom_kernel" in (*bound, *(node.asname or node.name for node in nodes if isinstance(node, ast.alias)))


def _show_diff(before: str, after: str, path: Path, output: Path | None) -> None:
    for line in difflib.unified_diff(
        before.splitlines(), after.splitlines(), str(path), str(output or path), lineterm=""
    ):
        click.echo(line)


def _into_submission(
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
        before, after = submission.original.text, proven(opened, choice.edits).text
    if output and output.resolve() != path.resolve():
        write_output(output, after, force)
    elif after != before:
        if path.is_file() and Document.read(path).text != before:
            raise InputError(f"{path} was edited while it was being watched, and is left as it is; repeat the command")
        write_atomically(path, after)
    _show_diff(before, after, path, output)
    for line in (*choice.notes, *choice.sharing):
        click.echo(line)
    why = (
        "no config that was timed is known to beat its own"
        if evidence.shapes
        else f"no config of its kernels is timed on {evidence.device}"
    )
    click.echo(f"Wrote {output or path}" if after != before else f"No change to {path}: {why}.")


def _into_library(
    paths: Sequence[Path], output: Path | None, force: bool, device: str | None, timing: str | None, db: Path | None
) -> None:
    from autotune.db.store import Store
    from autotune.formats.library_export import LibraryExport
    from autotune.formats.library_file import LibraryFile

    export = LibraryExport(Store(db), resolve_device(device), timing)
    files: dict[Path, LibraryFile] = {}
    for path in paths:
        found = export.files_in(path, lambda text: options.warn([text])) if path.is_dir() else [LibraryFile(path)]
        for file in found:
            files.setdefault(file.path.resolve(), file)
    edits = export.edits(list(files.values()))  # all are made before any is written
    if not any(edit.notes or edit.untuned or edit.data != edit.file.data for edit in edits):
        raise InputError(f"found no custom_kernel and no autotuned Triton kernel in {', '.join(map(str, paths))}")

    written = []
    for edit in edits:
        file = edit.file
        if output and output.resolve() != file.path.resolve():
            write_output(output, edit.data, force)
            written.append(output)
        elif edit.data != file.data:
            write_atomically(file.path, edit.data)
            written.append(file.path)
        _show_diff(file.text, file.decoded(edit.data), file.path, output)
    unnamed = 0  # a library has hundreds of kernels, of which a program launches a few
    for edit in edits:
        if edit.notes or edit.file.path in paths:
            untuned = (f"{name} is left alone: the store has no winner of it." for name in edit.untuned)
            click.echo("\n  ".join([f"{edit.file.path}:", *edit.notes, *untuned]))
        else:
            unnamed += len(edit.untuned)
    if unnamed:
        click.echo(f"{unnamed} kernel(s) in other files are left alone: the store has no winner of them.")
    click.echo("\n".join(f"Wrote {path}" for path in written) or f"No change to {', '.join(map(str, paths))}.")
