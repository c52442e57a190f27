"""Opening a submission: from its text and the store alone, or by watching it run as well."""

import ast
import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X, Device, named_device
from autotune.db.location import StorePath, store_path
from autotune.db.rows import select
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.boards import BOARDS, BOARDS_WITHOUT_A_TASK, board_of, board_shapes, header, timed_shapes
from autotune.leaderboard.launches import EXTENSION
from autotune.leaderboard.literals import SUBMITTED, VARIANT_PREFIX, LeftOut, is_code_of
from autotune.leaderboard.parameters import built_in_of, shapes_text, value_text
from autotune.leaderboard.probing import UNREAD, Prober, unwatched
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.tables import (
    KNOWN_TABLES,
    as_key,
    described_tables,
    dicts_of_configs,
    is_used,
    key_dims,
    known_tables,
    numeric_keys,
    undescribed_table,
)
from autotune.leaderboard.watching import Watch
from autotune.records import Shape
from autotune.spaces.aiter_files import AITER_CHECKOUT, aiter_folder
from autotune.spaces.space import is_storable
from autotune.tasks.load import load_file, load_task
from autotune.tasks.task import Task

_HISTORY = """SELECT variant, source, shape FROM series WHERE substr(variant, 1, length(?1)) = ?1
              AND origin != 'imported' GROUP BY variant, source, shape ORDER BY min(id)"""
_MOST_LISTED = 8


@dataclass(frozen=True)
class Request:
    """What the user says about a file, as the options of the same names."""

    task: str | None = None
    tables: Sequence[str] = ()  # NAME, or NAME=field,field to describe its tuples
    params: Sequence[str] = ()  # NAME=value,value
    describe: Path | None = None  # a .py file that defines `tables`

    @property
    def table_names(self) -> list[str]:
        return [text.partition("=")[0].strip() for text in self.tables]

    def param_values(self) -> dict[str, list[Any]]:
        values: dict[str, list[Any]] = {}
        for text in self.params:
            name, _, listed = (part.strip() for part in text.partition("="))
            words = [word.strip() for word in listed.strip("[]()").split(",") if word.strip()]
            if not name or not words:
                raise InputError(f"--param {text!r} must read NAME=value,value")
            values.setdefault(name, []).extend(map(_value, words))
        return values

    def descriptions(self) -> list[Table]:
        named = (text.partition("=") for text in self.tables if "=" in text)
        inline = [(name.strip(), re.findall(r"\w+", fields)) for name, _, fields in named]
        tables = [Table(name, fields[0] if len(fields) == 1 else fields) for name, fields in inline]
        if self.describe:
            listed = getattr(load_file(self.describe), "tables", None)
            if not isinstance(listed, list | tuple) or not all(isinstance(table, Table) for table in listed):
                raise InputError(f"{self.describe} must define `tables = [autotune.Table(...)]`")
            tables += listed
        return tables


def _value(word: str) -> Any:
    try:
        value = ast.literal_eval(word)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return {"none": None, "null": None, "true": True, "false": False}.get(word.lower(), word)
    return value if is_storable(value) else word


@dataclass(frozen=True)
class History:
    """What the store has of a file's code. A copy with other configs is the same variant."""

    variant: str
    shapes: Sequence[Shape]
    tuned: Sequence[LeftOut]

    @classmethod
    def of(cls, document: Document, db: StorePath) -> "History":
        rows = list(select(store_path(db), _HISTORY, VARIANT_PREFIX))
        sources = [source for source in dict.fromkeys(row[1] for row in rows) if is_code_of(document, source)]
        ours = [row for row in rows if row[1] in sources]
        return cls(
            ours[0][0] if ours else VARIANT_PREFIX + document.path.stem,
            [*dict.fromkeys(Shape.from_key(row[2]) for row in ours)],
            [left_out for left_out in map(LeftOut.of, sources) if left_out.mark != SUBMITTED],
        )


@dataclass(frozen=True)
class Opened:
    """watch: None if the file was not executed, or could not be."""

    submission: Submission
    variant: str
    watch: Watch | None = None


def task_of(document: Document, request: Request) -> Task:
    task = find_task(document, request, request.descriptions())
    if task is None:
        raise InputError(f"{document.path} does not say which task it is for; give --task")
    return task


def with_tables(document: Document, task: Task, request: Request, own_table: Table | None = None) -> Submission:
    """Those described by the user or built in; with neither, the file's own if it has one."""
    described = list(described_tables(document, task, request.descriptions()))
    names = [table.name for table in described]
    known = [table for table in known_tables(document, task) if table.key and table.name not in names]
    trusted = [*names, *request.table_names]
    if known:
        with contextlib.suppress(InputError):  # another file's table may have the same name
            return Submission(document, task, [*known, *described], True, trusted)
    if described:
        return Submission(document, task, described, True, trusted)
    if own_table:
        with contextlib.suppress(InputError):  # its literals can still be tuned one by one
            return Submission(document, task, [own_table], False, trusted)
    return Submission(document, task)


def _own_table(
    document: Document, task: Task, shapes: Sequence[Shape], named: Collection[str], will_watch: bool
) -> Table | None:
    """The one dict that has a row for each shape, so that a shape with none can be given one."""
    tables = []
    for name in dicts_of_configs(document):
        dims = key_dims(document, name, task, shapes)
        if len(numeric_keys(document, name)[0]) == len(task.dims) and (dims or will_watch or name in named):
            tables.append(undescribed_table(document, name, task, dims or tuple(task.dims)))
    tables = [table for table in tables if table.name in named] or tables
    tables = [table for table in tables if is_used(document, table.name)] or tables
    return tables[0] if len(tables) == 1 else None


def _with_history(submission: Submission, history: History) -> Submission:
    """What was once tuned stays out of the code's hash, so that a run resumes."""
    spans = {literal.span for left_out in history.tuned for literal in left_out.literals(submission.document)}
    names = {name for left_out in history.tuned for name in left_out.names}
    literals = submission.literals.values()
    labels = [each.label for each in literals if each.span in spans or (each.number is None and each.name in names)]
    return replace(submission, once_tuned=labels)


def _read(
    document: Document, request: Request, history: History, shapes: Sequence[Shape], will_watch: bool
) -> Submission:
    task = task_of(document, request)
    named = {*request.table_names, *(name for left_out in history.tuned for name in left_out.names)}
    own_table = _own_table(document, task, [*shapes, *history.shapes], named, will_watch)
    submission = _with_history(with_tables(document, task, request, own_table), history)
    owners = {literal.owner for literal in submission.literals.values()} | {table.name for table in submission.tables}
    if unknown := [name for name in request.table_names if name not in owners]:
        raise InputError(
            f"{document.path} has no readable table {unknown[0]}: no such name is given literals at its top level"
        )
    return submission


def _by_text(submission: Submission, request: Request, shapes: Sequence[Shape]) -> Submission:
    given = request.param_values().keys() - submission.fields
    known = [table.name for table in known_tables(submission.document, submission.task)]
    labels = [
        label
        for label, literal in submission.literals.items()
        if label in submission.once_tuned or {label, literal.name} & given or label in [*known, *request.table_names]
    ]
    return replace(submission, findings=unwatched(submission, labels, shapes))


def open_unwatched(path: Path, request: Request, db: StorePath, shapes: Sequence[Shape] = ()) -> Opened:
    """Nothing is executed, so the only literals that are parameters are those named, and those once tuned."""
    history = History.of(document := Document.read(path), db)
    submission = _read(document, request, history, shapes, will_watch=False)
    return Opened(_by_text(submission, request, [*shapes, *history.shapes]), history.variant)


def as_submitted(submission: Submission) -> Submission:
    """For storing a result. Which literals are parameters is not known then, so all that may be are in its config."""
    usual = [label for label, each in submission.literals.items() if each.is_usual and not submission.is_described]
    labels = list(dict.fromkeys([*submission.tuned_labels, *usual]))
    return replace(submission, findings=unwatched(submission, labels, ()), mark=SUBMITTED if usual else submission.mark)


@contextlib.contextmanager
def open_watched(
    path: Path, request: Request, db: StorePath, shapes: Sequence[Shape] = (), device: Device | None = None
) -> Iterator[Opened]:
    """The file is executed on a stand-in for `device`: for the board's shapes, these, and those in its history."""
    history = History.of(document := Document.read(path), db)
    submission = _read(document, request, history, shapes, will_watch=True)
    if "custom_kernel" not in document.code:
        raise InputError(f"{path} defines no custom_kernel")
    wanted = list(dict.fromkeys([*timed_shapes(submission.task), *shapes, *history.shapes]))
    if device is None or device.backend == "cpu":
        device = named_device(header(document, "gpu") or "") or MI355X
    watched = list(dict.fromkeys([*wanted, *board_shapes(submission.task)]))
    with contextlib.closing(Watch(submission, watched, device)) as watch:
        seen, again = watch.as_written(document), watch.as_written(document)
        errors = {shape: each.error or "it does something else each time" for shape, each in seen.items()}
        own = {shape: each for shape, each in seen.items() if not each.error and each == again[shape]}
        warnings = _why_not_watched(document, {shape: error for shape, error in errors.items() if shape not in own})
        if not own.keys() & (shapes or wanted):
            submission = _by_text(_read(document, request, history, shapes, will_watch=False), request, wanted)
            yield Opened(replace(submission, findings=replace(submission.findings, warnings=warnings)), history.variant)
            return

        def probed(submission: Submission) -> Submission:
            findings = Prober(submission, watch, own, wanted, request.param_values()).findings()
            return replace(submission, findings=replace(findings, warnings=warnings))

        found = probed(submission)
        if corrected := _corrected(found, request):
            corrected = probed(_with_history(corrected, history))
            found = corrected if corrected.tables or corrected.tuned_labels or not history.shapes else found
        yield Opened(found, history.variant, watch)


def _corrected(found: Submission, request: Request) -> Submission | None:
    """Where the launches show that the file's own table is not what its text suggested."""
    if found.is_described or not found.tables:
        return None
    (table,), document = found.tables, found.document
    if not any(found.reads(table, shape) for shape in found.findings.own):
        return None if request.param_values().keys() & found.fields else Submission(document, found.task)
    fed = {built_in_of(launch) for seen in found.findings.base.values() for launch in seen.launches}
    if table.feeds and table.feeds not in fed:
        return with_tables(document, found.task, request, Table(table.name, key=table.key))
    return None


def _why_not_watched(document: Document, errors: dict[Shape, str]) -> list[str]:
    hint = f" aiter is not at hand; {AITER_CHECKOUT} can name a checkout." * (
        "aiter" in document.code and not aiter_folder()
    )
    return [
        f"{document.path} can't be watched without a GPU for {'; '.join(str(s) for s in errors if errors[s] == error)}"
        f" ({error}).{hint}"
        for error in dict.fromkeys(errors.values())
    ]


def find_task(document: Document, request: Request, described: Sequence[Table]) -> Task | None:
    code = document.code
    marked = [known.task for known in BOARDS if any(mark in code for mark in known.marks)]
    board = header(document, "leaderboard")
    by_header = next((known.task for known in BOARDS if known.name == board), None)
    if request.task:
        task = load_task(request.task)
        if by_header and board_of(task.name) and by_header != task.name:
            raise InputError(f"{document.path} is for {board}, not for task {task.name}")
        if by_header or not board or not board_of(task.name):
            return task
    board = board or next((name for name, mark in BOARDS_WITHOUT_A_TASK.items() if mark in code), None)
    if board and not by_header:
        names = " and ".join(known.name for known in BOARDS)
        raise InputError(f"{document.path} is for {board}, which autotune has no task for; it has tasks for {names}")
    in_file = document.assignments
    keyed = [table for table in [*described, *KNOWN_TABLES] if table.name in in_file and table.key != ()]
    lengths = {len(keys[0]) for name in in_file if (keys := numeric_keys(document, name))}
    guesses = [
        by_header,
        *(table.task for table in keyed),
        *marked,
        *(known.task for known in BOARDS if len(load_task(known.task).dims) in lengths),
        *(table.task for table in KNOWN_TABLES if table.name in in_file),
    ]
    return next((load_task(name) for name in guesses if name), None)


def found_lines(submission: Submission) -> list[str]:
    """Each parameter, its line, and the shapes that use it; then what is left alone, and why."""
    lines = [f"Parameters of {submission.path}:", *_table_lines(submission), *_literal_lines(submission)]
    return [*lines, *(f"Not tuned: {reason}." for reason in _passed_over(submission)), *_caveats(submission)]


def _caveats(submission: Submission) -> list[str]:
    return sorted({caveat for seen in submission.findings.own.values() for caveat in seen.caveats})


def _table_lines(submission: Submission) -> Iterator[str]:
    findings = submission.findings
    for table in submission.tables:
        node = submission.document.assignments[table.name]
        names = list(table.space.params) if table.space else submission.fields_of(table)
        tuned = ", ".join(name for name in names if table.space or name in findings.parameters) or "no known field"
        yield f"  {table.name} (line {node.lineno}): {tuned}" + ", for every shape" * (not table.key)
        keys = node.keys if isinstance(node, ast.Dict) and table.key else ()
        line_of = {as_key(submission.document.evaluate(key)): key.lineno for key in keys if key}
        users = defaultdict(list)
        for shape in (findings.own or submission.timed_shapes) if table.key else ():
            if submission.reads(table, shape) and shape not in findings.closed:
                users[line_of.get(table.key_of(shape))].append(shape)
        for line, shapes in users.items():
            yield f"    {f'line {line}' if line else 'a new row'}: for {shapes_text(shapes)}"


def _literal_lines(submission: Submission) -> Iterator[str]:
    by_users = defaultdict(list)
    for key, parameter in submission.findings.parameters.items():
        if literal := submission.literals.get(key):
            lines = " and ".join(str(submission.literals[label].line) for label in (key, *parameter.tied))
            name = f" as {parameter.name}" * (parameter.name.lower() not in (literal.name.lower(), key.lower()))
            is_for_all = parameter.everywhere or parameter.uses.keys() == submission.findings.own.keys()
            users = "every shape" if is_for_all else shapes_text(parameter.uses)
            by_users[users].append(f"{key}={value_text(literal.value)}{name} (line {lines})")
    for users, parameters in by_users.items():
        yield f"  for {users}:"
        yield f"    {', '.join(parameters)}"


def _passed_over(submission: Submission) -> list[str]:
    """A dict of which nothing is read is named once."""
    tuned_owners = {submission.literals[label].owner for label in submission.tuned_labels}
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for key, reason in submission.findings.passed_over.items():
        literal = submission.literals.get(key)
        if literal and literal.owner and literal.owner not in tuned_owners and reason == UNREAD:
            text = f"{literal.owner} (line {submission.document.assignments[literal.owner].lineno})"
        else:
            text = f"{key} (line {literal.line})" if literal else key
        by_reason[reason][text] = None
    return [f"{_some(list(names))}: {reason}" for reason, names in by_reason.items()]


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)


def require_parameters(submission: Submission) -> None:
    findings = submission.findings
    if submission.tables or findings.parameters:
        return
    advice = "Name a literal with --param NAME=1,2, or the fields of a table of tuples with --table NAME=field,field"
    if not findings.own:
        why = " ".join(findings.warnings) or f"{submission.path} was not executed."
        raise InputError(f"{why} Its text has no table that can be tuned without watching it. {advice}")
    launches = [launch for seen in findings.own.values() for launch in seen.launches]
    reasons = _passed_over(submission)
    if not launches:
        reasons.insert(0, "it launches only torch's operations")
    elif not reasons:
        kernels = _some(list(dict.fromkeys(launch.kernel for launch in launches)))
        reasons.append(f"it launches {kernels}, and gives them no tile, split or option from a literal of its own")
    if any(EXTENSION in launch.values for launch in launches):
        reasons.append("numbers inside C++ text are not tuned")
    remarks = (remark.rstrip(".") for remark in (*_caveats(submission), *findings.warnings))
    raise InputError(f"{submission.path} has nothing tuned: {'; '.join([*reasons, *remarks])}. {advice}")
