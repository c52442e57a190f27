"""Opens a submission for any command: finds its task and its parameters."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from autotune.core.devices import MI355X, Device, named_device
from autotune.db.location import StorePath, store_path
from autotune.db.rows import select
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.additions import has_additions
from autotune.leaderboard.boards import board_shapes, gpu_of, timed_shapes
from autotune.leaderboard.literals import SUBMITTED, VARIANT_PREFIX, LeftOut, is_code_of
from autotune.leaderboard.offers import with_offers
from autotune.leaderboard.parameters import (
    FoundParameters,
    Seen,
    built_in_of,
)
from autotune.leaderboard.probing import Prober, assumed_parameters
from autotune.leaderboard.request import Request, task_of
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.tables import (
    added_table,
    described_tables,
    dicts_of_configs,
    is_used,
    key_dims,
    known_tables,
    numeric_keys,
    other_tables,
    undescribed_table,
)
from autotune.leaderboard.watching import Watch
from autotune.records import Shape
from autotune.spaces.aiter_files import AITER_CHECKOUT, aiter_folder

_HISTORY = """SELECT variant, source, shape FROM series WHERE substr(variant, 1, length(?1)) = ?1
              AND origin != 'imported' GROUP BY variant, source, shape ORDER BY min(id)"""


class Execute(Enum):
    """Whether opening a submission may run it on the stand-in GPU."""

    NEVER = auto()
    IF_NEEDED = auto()  # unless its text shows a table or constant to tune
    ALWAYS = auto()


@dataclass(frozen=True)
class Opened:
    """An open submission. Use it in a `with` block if it may have been executed, which ends the watching process.

    variant: the name that its results are stored under. Copies that differ only in configs have the same.
    watch: runs edited versions of the file. None if the parameters come from its text.
    """

    submission: Submission
    variant: str
    request: Request
    watch: Watch | None = None

    def __enter__(self) -> "Opened":
        return self

    def __exit__(self, *error: object) -> None:
        if self.watch:
            self.watch.close()

    def recipe(self) -> Callable[[], "Opened"]:
        """A picklable function that gives a worker the same parameters, without watching the file again."""
        found, document = self.submission, self.submission.document
        own_table = None if found.is_described else next(iter(found.tables), None)
        plain = Document(document.path, document.text)  # without its cached tree
        return partial(_reopen, plain, self.request, self.variant, own_table, found.once_tuned, found.findings)


def open_submission(
    document: Document, request: Request, db: StorePath, shapes: Sequence[Shape] = (), *,
    execute: Execute, device: Device | None = None, every_table: bool = False,
) -> Opened:  # fmt: skip
    """Find a submission's parameters: by watching what it launches, or from its text if it may not or can't run.

    shapes: those that will be tuned, besides the board's and those that the store has results for.
    device: the GPU that the stand-in passes for. By default the one in the file's header, else an MI355X.
    every_table: for an import. The text then gives all the tables that it is sure of, not just those to tune.
    """
    history = _History.of(document, db)
    opener = _Opener(document, request, history, shapes)
    if execute is not Execute.ALWAYS:
        submission = opener.with_every_table() if every_table else opener.from_text()
        if execute is Execute.NEVER or _text_is_enough(submission):
            return Opened(submission, history.variant, request)
    submission, watch = opener.from_watching(device)
    return Opened(submission, history.variant, request, watch)


def _reopen(
    document: Document, request: Request, variant: str,
    own_table: Table | None, once_tuned: Collection[str], findings: FoundParameters,
) -> Opened:  # fmt: skip
    submission = _Opener(document, request, _History(variant)).with_tables(own_table)
    return Opened(replace(submission, once_tuned=once_tuned, findings=findings), variant, request)


def _text_is_enough(submission: Submission) -> bool:
    """Whether the file uses a table or constant that is known to be tuned, and no literal in its code ever was."""
    if has_additions(submission.document) or any(submission.literals[label].number for label in submission.once_tuned):
        return False
    constants = (label for label in submission.tuned_labels if submission.literals[label].number is None)
    return any(is_used(submission.document, name) for name in (*(t.name for t in submission.tables), *constants))


@dataclass(frozen=True)
class _History:
    """What the store holds for a file's code: its variant's name, the shapes with results, and what was tuned."""

    variant: str
    shapes: Sequence[Shape] = ()
    tuned: Sequence[LeftOut] = ()

    @classmethod
    def of(cls, document: Document, db: StorePath) -> "_History":
        rows = list(select(store_path(db), _HISTORY, VARIANT_PREFIX))
        sources = [source for source in dict.fromkeys(row[1] for row in rows) if is_code_of(document, source)]
        ours = [row for row in rows if row[1] in sources]
        return cls(
            ours[0][0] if ours else VARIANT_PREFIX + document.path.stem,
            [*dict.fromkeys(Shape.from_key(row[2]) for row in ours)],
            [left_out for left_out in map(LeftOut.of, sources) if left_out.mark != SUBMITTED],
        )


class _Opener:
    """The steps of `open_submission`, and their inputs: the tables that the user describes, and the built-in ones."""

    def __init__(self, document: Document, request: Request, history: _History, shapes: Sequence[Shape] = ()) -> None:
        self._document, self._request, self._history, self._shapes = document, request, history, shapes
        self._task = task_of(document, request)
        self._described = list(described_tables(document, self._task, request.descriptions()))
        self._known = known_tables(document, self._task)
        self._once_named = {name for left_out in history.tuned for name in left_out.names}

    def from_text(self) -> Submission:
        """Besides the tables, only literals that the user names, are built in or were once tuned are parameters."""
        submission = self._read(will_watch=False)
        given = self._request.param_values().keys() - submission.fields
        named = {*submission.once_tuned, *(table.name for table in self._known), *self._request.table_names}
        literals = submission.literals.values()
        for name in given:
            meant = [each for each in literals if name in (each.label, *submission.spellings(each, each.name))]
            named |= {each.label for each in meant}
            if meant and all(each.is_overridden for each in meant):
                raise InputError(
                    f"--param {name} would change only a default argument on line {meant[0].line} of "
                    f"{submission.path}, and every call there gives its own"
                )
        labels, shapes = (
            [each.label for each in literals if each.label in named],
            [*self._shapes, *self._history.shapes],
        )
        return replace(submission, findings=assumed_parameters(submission, labels, shapes))

    def with_every_table(self) -> Submission:
        added = added_table(self._document, self._task)
        tables = {table.name: table for table in (*self._known, *self._described, added) if table}
        others, warnings = other_tables(self._document, self._task, tables.values())
        found = FoundParameters(warnings=warnings)
        return Submission(self._document, self._task, [*tables.values(), *others], is_described=True, findings=found)

    def from_watching(self, device: Device | None) -> tuple[Submission, Watch | None]:
        """Falls back on the text if the file runs for none of the shapes that are asked for."""
        document, submission = self._document, self._read(will_watch=True)
        if "custom_kernel" not in document.code:
            raise InputError(f"{document.path} defines no custom_kernel")
        if device is None or device.backend == "cpu":
            device = named_device(gpu_of(document, self._task) or "") or MI355X
        wanted = list(dict.fromkeys([*timed_shapes(self._task), *self._shapes, *self._history.shapes]))
        watched = list(dict.fromkeys([*wanted, *board_shapes(self._task)]))
        with contextlib.ExitStack() as stack:
            watch = stack.enter_context(contextlib.closing(Watch(submission, watched, device)))
            seen, again = watch.as_written(document), watch.as_written(document)
            own = {shape: each for shape, each in seen.items() if not each.error and each == again[shape]}
            warnings = _why_not_watched(document, {shape: each for shape, each in seen.items() if shape not in own})
            runs = bool(own.keys() & (self._shapes or wanted))
            found = self._probed(submission, watch, own, wanted) if runs else self.from_text()
            found = replace(found, findings=replace(found.findings, warnings=warnings))
            if runs:
                stack.pop_all()  # the caller closes it
        return found, watch if runs else None

    def _probed(
        self, submission: Submission, watch: Watch, own: Mapping[Shape, Seen], wanted: Sequence[Shape]
    ) -> Submission:
        def probe(each: Submission) -> Submission:
            return replace(each, findings=Prober(each, watch, own, wanted, self._request.param_values()).findings())

        found = probe(submission)
        if corrected := self._corrected(found):
            corrected = probe(self._with_history(corrected))
            if corrected.tables or corrected.tuned_labels or not self._history.shapes:
                found = corrected
        # A shape's config has the row of one table, so a file with a table of its own is given none.
        may_add = not (found.is_described or self._request.tables or found.tables) or has_additions(found.document)
        return probe(offered) if may_add and (offered := with_offers(found, watch, wanted)) else found

    def _corrected(self, found: Submission) -> Submission | None:
        """The file read again, if its launches show that its own table is not what the text suggested."""
        if found.is_described or not found.tables or has_additions(found.document):
            return None
        (table,) = found.tables
        if not any(found.reads(table, shape) for shape in found.findings.own):
            return None if self._request.param_values().keys() & found.fields else self.with_tables(None)
        fed = {built_in_of(launch) for seen in found.findings.base.values() for launch in seen.launches}
        return self.with_tables(Table(table.name, key=table.key)) if table.feeds and table.feeds not in fed else None

    def _read(self, will_watch: bool) -> Submission:
        submission = self._with_history(self.with_tables(self._own_table(will_watch)))
        owners = {each.owner for each in submission.literals.values()} | {table.name for table in submission.tables}
        if unknown := [name for name in self._request.table_names if name not in owners]:
            raise InputError(
                f"{submission.path} has no readable table {unknown[0]}: no such name is given literals at its top level"
            )
        return submission

    def with_tables(self, own_table: Table | None) -> Submission:
        """The file with its described and built-in tables, or, if it has neither, with this one."""
        document, task, names = self._document, self._task, [table.name for table in self._described]
        trusted = [*names, *self._request.table_names]
        if known := [table for table in self._known if table.key and table.name not in names]:
            with contextlib.suppress(InputError):  # another file's table may have the same name
                return Submission(document, task, [*known, *self._described], True, trusted)
        if self._described:
            return Submission(document, task, self._described, True, trusted)
        if own_table:
            with contextlib.suppress(InputError):  # its literals can still be tuned one by one
                return Submission(document, task, [own_table], False, trusted)
        return Submission(document, task)

    def _own_table(self, will_watch: bool) -> Table | None:
        """The file's one dict that is keyed by whole shapes, in which a shape with no row can be given one."""
        document, task, tables = self._document, self._task, []
        if added := added_table(document, task):
            return added
        named = {*self._request.table_names, *self._once_named}
        for name in dicts_of_configs(document):
            dims = key_dims(document, name, task, [*self._shapes, *self._history.shapes])
            if len(numeric_keys(document, name)[0]) == len(task.dims) and (dims or will_watch or name in named):
                tables.append(undescribed_table(document, name, task, dims or tuple(task.dims)))
        tables = [table for table in tables if table.name in named] or tables
        tables = [table for table in tables if is_used(document, table.name)] or tables
        return tables[0] if len(tables) == 1 else None

    def _with_history(self, submission: Submission) -> Submission:
        """What was once tuned stays out of the code's hash, so that a run resumes."""
        spans = {literal.span for left_out in self._history.tuned for literal in left_out.literals(self._document)}
        labels = [
            label
            for label, each in submission.literals.items()
            if each.span in spans or (each.number is None and each.name in self._once_named)
        ]
        return replace(submission, once_tuned=labels)


def _why_not_watched(document: Document, failed: Mapping[Shape, Seen]) -> list[str]:
    shapes_by_error = defaultdict(list)
    for shape, seen in failed.items():
        shapes_by_error[seen.error or "it does something else each time"].append(str(shape))
    lacks_aiter = "aiter" in document.code and not aiter_folder()
    hint = f" aiter is not at hand; {AITER_CHECKOUT} can name a checkout." * lacks_aiter
    return [
        f"{document.path} can't be watched without a GPU for {'; '.join(shapes)} ({error}).{hint}"
        for error, shapes in shapes_by_error.items()
    ]
