"""A submission with its parameters known: reads its config for a shape, and turns another config into edits."""

import ast
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

from autotune.core.shapes import distance
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.additions import added_lines, own_tree
from autotune.leaderboard.boards import problem_digest, timed_shapes
from autotune.leaderboard.literals import (
    TUNED,
    VARIANT_PREFIX,
    LeftOut,
    Literal,
    Span,
    keyed_by_shape,
    literals_in,
    span_of,
)
from autotune.leaderboard.parameters import FoundParameters, kind_of
from autotune.leaderboard.tables import AddedTable, as_key
from autotune.records import Config, Shape
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.task import Task

TABLE = "table"  # the parameter that says which table has the row, in a file with several

Key = tuple[Any, ...]
Cell = tuple[str, Key]  # a table's name and a row's key; or a constant's name or a literal's label, and ()
Edits = Mapping[Cell, Any]  # a new row or value; None removes a row, and for a set it is True or None


@dataclass(frozen=True)
class TableRow:
    """One entry of a table in the file. seed_only: the file never runs it, so it only starts a search."""

    table: Table
    key: Key
    config: Config
    seed_only: bool = False


@dataclass(eq=False)
class Submission:
    """A leaderboard file and its tunable parameters.

    Its config for a shape is made of a row of one table, the described constants, and the literals that the shape uses.
    A *cell* is one place in the file that holds such a value: a row, a constant or a literal.

    is_described: the tables are built in or the user's, and not inferred from the file's text.
    trusted: the tables that are tuned even if no shape is seen to read them.
    once_tuned: the labels of literals that stored results leave out of the code, whether or not they are parameters.
    mark: says in the stored source how the tuned literals were chosen; see `LeftOut`.
    as_read: the file as its user has it, where `document` has been given a table.
    """

    document: Document
    task: Task
    tables: Sequence[Table] = ()
    is_described: bool = False
    trusted: Collection[str] = ()
    once_tuned: Collection[str] = ()
    findings: FoundParameters = field(default_factory=FoundParameters)
    mark: str = TUNED
    as_read: Document | None = None

    def __post_init__(self) -> None:
        self.path, self.timed_shapes = self.document.path, timed_shapes(self.task)
        self.keyed = [table for table in self.tables if table.key]
        self.constants = [table for table in self.tables if not table.key]
        self.sets = {name for t in self.tables for name in t.flags.values() if name in self.document.assignments}
        self.rows = [row for table in self.tables for row in self._read(table)]
        starts = self.findings.starts.items()
        self.rows += [TableRow(t, t.key_of(shape), start, True) for t in self.keyed for shape, start in starts]
        self._by_cell = {(row.table.name, row.key): row for row in self.rows if not row.seed_only}
        self._table_names = {table.name for table in self.tables if not isinstance(table, AddedTable)}
        self._table_names |= keyed_by_shape(self.document) if self.is_described else set()
        self.labels_used_by = cache(self._labels_used_by)  # a search asks for each point of its grid
        self.fields = {name for table in self.tables for name in self.fields_of(table)}

    def fields_of(self, table: Table) -> list[str]:
        if table.space:
            return [*table.space.params, *table.space.derived]
        return list(dict.fromkeys(name for row in self.rows if row.table is table for name in row.config))

    @cached_property
    def literals(self) -> dict[str, Literal]:
        """Every literal that may be a parameter, by its label."""
        found = literals_in(own_tree(self.document), self._table_names, self.fields | {TABLE})
        return {literal.label: literal for literal in found}

    @cached_property
    def tuned_labels(self) -> list[str]:
        found = self.findings.parameters.items()
        return [label for key, parameter in found if key in self.literals for label in (key, *parameter.tied)]

    def display_name(self, key: str) -> str:
        """What a config's key is called for the user: by what it becomes, with its place if a shape has two such."""
        return self._display_names.get(key, key)

    @cached_property
    def _display_names(self) -> dict[str, str]:
        found, spelled = self.findings.parameters, {}
        for key, parameter in found.items():
            spelled[key] = (parameter.name if "." in key and parameter.kind else key, key, key)
            if (literal := self.literals.get(key)) and literal.number is not None:
                becomes = (name for use in parameter.uses.values() for _, name in use.arguments if name.isidentifier())
                is_telling = kind_of(parameter.name, literal.value) or parameter.told
                spelled[key] = self.spellings(literal, parameter.name if is_telling else next(becomes, parameter.name))
        names = {}
        for key, own in spelled.items():
            rivals = [spelled[k] for k in found if k != key and found[k].uses.keys() & found[key].uses.keys()]
            names[key] = next((name for i, name in enumerate(own) if all(name != other[i] for other in rivals)), key)
        return names

    def spellings(self, literal: Literal, name: str) -> tuple[str, str, str]:
        """A name for a literal: alone, with its line, and with its place on that line too."""
        line, before = self.line_of(literal.line), self._on_line[literal.line].index(literal.span)
        return name, f"{name}@{line}", f"{name}@{line}.{before + 1}"

    @cached_property
    def _on_line(self) -> dict[int, list[Span]]:
        return {
            line: [each.span for each in same] for line, same in groupby(self.literals.values(), attrgetter("line"))
        }

    @property
    def original(self) -> Document:
        return self.as_read or self.document

    def line_of(self, line: int) -> int:
        """The number that a line of `document` has in the user's file."""
        after, count = self._added_lines
        return line - count * (line > after)

    @cached_property
    def _added_lines(self) -> tuple[int, int]:
        return (0, 0) if self.original is self.document else added_lines(self.original, self.document)

    def _labels_used_by(self, shape: Shape) -> list[str]:
        found = self.findings.parameters.items()
        return [key for key, each in found if key in self.literals and (each.everywhere or shape in each.uses)]

    def reads(self, table: Table, shape: Shape) -> bool:
        """Whether the table's row for this shape is worth tuning."""
        if shape not in self.findings.own:
            return table.applies(shape)
        unread = self.findings.unread
        if table.name in self.trusted and all((table.name, other) in unread for other in self.findings.own):
            return table.applies(shape)
        return (table.name, shape) not in unread

    @cached_property
    def fingerprint(self) -> Fingerprint:
        left_out = [self.literals[label] for label in {*self.tuned_labels, *self.once_tuned}]
        names = frozenset(self._table_names | {literal.name for literal in left_out if literal.number is None})
        numbers = frozenset(literal.number for literal in left_out if literal.number)
        # With no mark, every dict that is keyed by shapes is left out. That is too much if one of them is not a table.
        others = (self.document.assignments[name] for name in keyed_by_shape(self.document) - names)
        needs_mark = numbers or any(getattr(node, "keys", None) or getattr(node, "elts", None) for node in others)
        mark = self.mark if needs_mark or (left_out and self.mark != TUNED) else ""
        return LeftOut(names, mark, numbers, problem_digest(self.task)).fingerprint(self.document)

    @property
    def own_name(self) -> str:
        return VARIANT_PREFIX + self.path.stem

    def value(self, name: str) -> Any:
        if name in self.literals:
            return self.literals[name].value
        try:
            return self.document.evaluate(node := self.document.assignments[name])
        except ValueError as error:
            raise InputError(f"{self.path}, line {node.lineno}: {name} can't be read: {error}") from error

    def _read(self, table: Table) -> Iterable[TableRow]:
        for name, seed_only in ((table.name, False), (table.seeds, True)):
            node = self.document.assignments.get(name or "")
            if isinstance(node, ast.Dict) and table.key:
                for key, value in zip(node.keys, node.values, strict=True):
                    yield from self._read_row(
                        table, f"{name}[{ast.unparse(key) if key else '**'}]", key, value, seed_only
                    )
            elif node is not None:
                yield from self._read_row(table, table.name, ast.Tuple([]), node, False)

    def _read_row(self, table: Table, label: str, key_node: Any, node: ast.expr, seed_only: bool) -> list[TableRow]:
        try:
            if key_node is None:
                raise ValueError("rows must be written out")
            key, written = as_key(self.document.evaluate(key_node)), self.document.evaluate(node)
            if len(key) != len(table.key or ()):
                raise ValueError(f"its key must be ({', '.join(table.key or ())})")
            if key and written is None:
                return []
            sets = {flag: self.document.assignments.get(name) for flag, name in table.flags.items()}
            flags = {flag: bool(members) and key in self.document.evaluate(members) for flag, members in sets.items()}  # type: ignore[arg-type]
            configs = [
                table.from_row(row) | flags for row in (written if seed_only and type(written) is list else [written])
            ]
            for shape in self.shapes_served(table, key):
                for config in configs:
                    table.check(config, shape)
        except ValueError as error:
            raise InputError(
                f"{self.path}, line {getattr(key_node, 'lineno', node.lineno)}: bad row {label}: {error}"
            ) from error
        return [TableRow(table, key, config, seed_only) for config in configs]

    def shapes_served(self, table: Table, key: Key) -> list[Shape]:
        """A row that leaves dims out stands for the timed shapes that have its key, or else for their other dims."""
        given = dict(zip(table.key or (), key, strict=True))
        having = [shape for shape in self.timed_shapes if table.key_of(shape) == key]
        rests: Sequence[Config] = [{}] if len(given) == len(self.task.dims) else having or self.timed_shapes
        return list(dict.fromkeys(self.task.shape({**rest, **given}) for rest in rests))

    def rows_near(self, shape: Shape, tables: Collection[Table]) -> list[TableRow]:
        def gap(row: TableRow) -> float:
            return distance(shape, Shape({**shape, **dict(zip(row.table.key or (), row.key, strict=True))}))

        rows = (row for row in self.rows if row.table in tables)
        # An added row is for the calls that its own shape makes.
        return sorted(
            (r for r in rows if not isinstance(r.table, AddedTable) or r.key == r.table.key_of(shape)), key=gap
        )

    def table_of(self, config: Config) -> Table | None:
        """The table that a config's row belongs in. None if the config has no row."""
        if len(self.keyed) > 1:
            return next((table for table in self.keyed if table.name == config.get(TABLE)), None)
        return self.keyed[0] if self.keyed and self.row_part(config) else None

    @cached_property
    def _constant_values(self) -> dict[str, Any]:
        return {name: value for table in self.constants for name, value in self._by_cell[table.name, ()].config.items()}

    @cached_property
    def _outside_rows(self) -> set[str]:
        return {*self._constant_values, *self.literals, *[TABLE] * (len(self.keyed) > 1)}

    def row_part(self, config: Config) -> dict[str, Any]:
        return {name: value for name, value in config.items() if name not in self._outside_rows}

    def config_of(self, shape: Shape, table: Table | None, row: Config, rest: Config | None = None) -> dict[str, Any]:
        """A row as a whole config. Constants and literals that `rest` does not give keep the file's values."""
        choice = {TABLE: table.name} if table and len(self.keyed) > 1 else {}
        own = self._constant_values | {label: self.literals[label].value for label in self.labels_used_by(shape)}
        return {**choice, **row, **{name: (rest or {}).get(name, value) for name, value in own.items()}}

    def current(self, shape: Shape, searched: Sequence[Table] = ()) -> dict[str, Any]:
        """The file's own config for a shape, looked up in the tables being searched or those chained to them."""
        names = [name for table in searched or self.keyed for name in table.chain or [table.name]]
        cells = ((name, table.key_of(shape)) for name in names for table in self.keyed if table.name == name)
        row = next((self._by_cell[cell] for cell in cells if cell in self._by_cell), None)
        return self.config_of(shape, row.table, row.config) if row else self.config_of(shape, None, {})

    def edits(self, config: Config, shape: Shape) -> dict[Cell, Any]:
        """Every cell that decides what runs for this shape, with what it must hold for this config."""
        edits: dict[Cell, Any] = {(table.name, ()): table.to_row(config) for table in self.constants}
        for used in self.labels_used_by(shape):
            edits |= {(label, ()): config[used] for label in (used, *self.findings.parameters[used].tied)}
        chosen = self.table_of(config)
        for table in self.keyed:
            if table is chosen or (table.name in chosen.chain if chosen else table.chain or len(self.keyed) == 1):
                key = table.key_of(shape)
                edits[table.name, key] = table.to_row(self.row_part(config)) if table is chosen else None
                for flag, name in table.flags.items():
                    if name in self.sets:
                        edits[name, key] = True if table is chosen and config[flag] else None
        return edits

    def config_after(self, edits: Edits, shape: Shape, config: Config | None = None) -> dict[str, Any]:
        """What becomes of a shape's config, by default the file's own, when edits made for others are made."""
        config = self.current(shape) if config is None else config
        rest, table, row = dict(config), self.table_of(config), self.row_part(config)
        rest |= {label: edits[label, ()] for label in self.labels_used_by(shape) if (label, ()) in edits}
        for each in self.tables:
            key = each.key_of(shape)
            if not key and (each.name, ()) in edits:
                rest |= each.from_row(edits[each.name, ()])
            elif edits.get((each.name, key)) is not None:
                flags = {flag: bool(edits.get((name, key))) for flag, name in each.flags.items()}
                table, row = each, each.from_row(edits[each.name, key]) | flags
            elif each is table and (each.name, key) in edits:
                table, row = None, {}
        return self.config_of(shape, table, row, rest)

    def edited_values(self, edits: Edits) -> dict[str, Any]:
        """The new value of each table, constant and literal that the edits change."""
        values = {name: self.value(name) for name in {name for name, _ in edits}}
        for (name, key), row in edits.items():
            if not key:
                values[name] = row
            elif name in self.sets:
                values[name] = set(values[name]) - {key} | ({key} if row else set())
            elif row is not None:
                values[name][written_key(values[name], key)] = row
            elif (name, key) in self._by_cell:
                del values[name][written_key(values[name], key)]
        return {name: value for name, value in values.items() if not is_same(self.value(name), value)}

    def replacements(self, edits: Edits) -> dict[Span, Any]:
        return {
            self.literals[name].span if name in self.literals else span_of(self.document.assignments[name]): value
            for name, value in self.edited_values(edits).items()
        }


def is_same(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(is_same(value, new[key]) for key, value in old.items())
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return type(old) is type(new) and old == new


def written_key(rows: Iterable[Any], key: Key) -> Any:
    """A key of one dim is a bare value, unless the table writes it as a tuple."""
    return key if len(key) > 1 or any(isinstance(other, tuple) for other in rows) else key[0]
