"""Finds a submission's parameters by experiment: a literal is one if changing it changes what is launched."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from autotune.formats.table import Table
from autotune.leaderboard.additions import has_additions
from autotune.leaderboard.boards import board_shapes
from autotune.leaderboard.literals import Literal
from autotune.leaderboard.parameters import (
    SPLIT,
    TILE,
    Effect,
    FoundParameters,
    NotTuned,
    Parameter,
    Seen,
    Use,
    built_in_of,
    is_about_meaning,
    kind_of,
    paired,
    probe_values,
)
from autotune.leaderboard.submission import Cell, Edits, Submission
from autotune.leaderboard.tables import AddedTable
from autotune.leaderboard.ties import Probed, Ties
from autotune.leaderboard.watching import Watch
from autotune.records import Config, Shape

_LONG_ROW = 4
Given = Mapping[str, Sequence[Any]]


def start_rows(submission: Submission, table: Table, shapes: Sequence[Shape]) -> dict[Shape, Config]:
    """Each shape's row in the table, or else the one that it is offered, or else the nearest."""
    nearest = {shape: [row for row in submission.rows_near(shape, [table]) if not row.seed_only] for shape in shapes}
    return {**submission.findings.starts, **{shape: rows[0].config for shape, rows in nearest.items() if rows}}


def assumed_parameters(submission: Submission, labels: Sequence[str], shapes: Sequence[Shape]) -> FoundParameters:
    """For a file that is not watched: every shape is taken to use these literals, and each undescribed field."""
    shapes, parameters = [*board_shapes(submission.task), *shapes], {}
    for table in (table for table in submission.tables if not table.space):
        rows = start_rows(submission, table, shapes)
        for name in submission.fields_of(table):
            uses = {shape: Use(row[name]) for shape, row in rows.items() if name in row}
            is_count = name == table.name and not is_about_meaning(name) and not kind_of(name, 1)
            parameters[name] = Parameter(name, uses, is_count, everywhere=True)
    for literal in map(submission.literals.__getitem__, labels):
        parameters[literal.label] = Parameter(literal.name, dict.fromkeys(shapes, Use(literal.value)), everywhere=True)
    return FoundParameters(parameters)


def _is_likely(literal: Literal) -> bool:
    return bool(kind_of(literal.name, literal.value) or literal.in_lookup)


def _edit_of(literal: Literal, values: Mapping[Shape, Any]) -> Edits:
    return {(literal.label, ()): next(iter(values.values()))}


class Prober:
    """Changes each literal and table field in turn, and compares the launches on the stand-in GPU with the file's own.

    wanted: the shapes that may be tuned. The other watched shapes only have to stay right.
    given: the values that `--param` lists, by name.
    """

    def __init__(
        self, submission: Submission, watch: Watch, own: Mapping[Shape, Seen], wanted: Sequence[Shape], given: Given
    ) -> None:
        self._submission, self._watch, self._given = submission, watch, given
        self._own = self._base = own
        self._wanted = [shape for shape in wanted if shape in own]
        self._base_edits: dict[Cell, Any] = {}
        self._parameters: dict[str, Parameter] = {}
        self._passed_over: dict[str, NotTuned] = {}
        self._probed: dict[str, Probed] = {}
        self._ties = Ties(submission, self._probed, self._parameters, self._passed_over)
        self._closed: frozenset[Shape] = frozenset()
        self._unread: set[tuple[str, Shape]] = set()

    def findings(self) -> FoundParameters:
        for table in self._submission.keyed:
            self._probe_table(table)
        by_name = assumed_parameters(self._submission, [], self._wanted).parameters
        fields = (name for table in self._submission.constants for name in self._submission.fields_of(table))
        self._parameters |= {name: by_name[name] for name in fields if name in by_name}
        self._probe_literals()
        self._ties.among_literals(self._watch, self._base_edits)
        unread, offered = frozenset(self._unread), self._submission.findings
        found = FoundParameters(self._parameters, self._own, self._base, unread, self._closed, self._passed_over)
        becomes = {key: self._probed[key].name for key in self._passed_over if key in self._probed}
        return replace(found, becomes=becomes, starts=offered.starts, lists=offered.lists)

    def _row_edits(self, table: Table, rows: Mapping[Shape, Config]) -> dict[Cell, Any]:
        submission = self._submission
        each = (submission.edits(submission.config_of(shape, table, row), shape) for shape, row in rows.items())
        return {cell: value for edits in each for cell, value in edits.items() if cell[1]}

    def _probe_table(self, table: Table) -> None:
        submission = self._submission
        rows = start_rows(submission, table, self._wanted)
        if not rows and table.space:
            rows = {shape: row for shape in self._wanted if (row := table.space.default_config(shape))}
        doubled = {s: {k: v * 2 + (not v) if type(v) is int else v for k, v in row.items()} for s, row in rows.items()}
        base, other = (self._watch.edited(submission, self._row_edits(table, each)) for each in (rows, doubled))
        read = {shape: row for shape, row in rows.items() if not base[shape] == other[shape] == self._own[shape]}
        if isinstance(table, AddedTable):  # its rows have been seen to act
            read = {shape: row for shape, row in rows.items() if shape in submission.findings.starts}
        if not submission.is_described:  # a row that the file fails with would be no place to start from
            read = {shape: row for shape, row in read.items() if not base[shape].error}
        if not table.space:
            self._start_from(table, read)
            for name in submission.fields_of(table):
                self._probe_field(table, name, {shape: row for shape, row in read.items() if name in row})
            self._ties.among_fields()
            if not isinstance(table, AddedTable) and self._has_untuned_field_that_varies(table):
                self._closed = frozenset(shape for shape in read if not submission.table_of(submission.current(shape)))
        for key, each in self._parameters.items():  # what was seen with a borrowed row no longer holds
            self._parameters[key] = replace(each, uses={s: u for s, u in each.uses.items() if s not in self._closed})
        started = {shape: row for shape, row in read.items() if shape not in self._closed}
        self._start_from(table, {} if submission.is_described and table.space else started)
        self._unread |= {(table.name, shape) for shape in self._own if shape not in read}

    def _start_from(self, table: Table, rows: Mapping[Shape, Config]) -> None:
        if (edits := self._row_edits(table, rows)) != self._base_edits:
            self._base_edits, seen = edits, self._watch.edited(self._submission, edits)
            self._base = {shape: seen[shape] for shape in self._own}

    def _has_untuned_field_that_varies(self, table: Table) -> bool:
        """Such a field may be a count of steps. What a new row should hold there can't be known, so none is added."""
        configs = [row.config for row in self._submission.rows if row.table is table]
        untuned = (name for name in self._submission.fields_of(table) if name not in self._parameters)
        has_share = any(each.share for each in self._parameters.values())
        return has_share or any(len({repr(config.get(name)) for config in configs}) > 1 for name in untuned)

    def _probe_field(self, table: Table, name: str, rows: Mapping[Shape, Config]) -> None:
        def edits(values: Mapping[Shape, Any]) -> Edits:
            return self._row_edits(table, {shape: {**rows[shape], name: value} for shape, value in values.items()})

        starts = {shape: row[name] for shape, row in rows.items()}
        if any((shape, name) in self._submission.findings.lists for shape in rows):
            self._parameters[name] = Parameter(name, {shape: Use(start) for shape, start in starts.items()})
            return
        short = name.rpartition(".")[2]
        effects = self._effects(short, starts, edits)
        if not self._judge(name, short, starts, effects, in_lookup=name == table.name) and rows and not effects:
            self._passed_over[name] = NotTuned.UNREAD

    def _probe_literals(self) -> None:
        rows = defaultdict(list)
        has_list = has_additions(self._submission.document) or any(
            launch.allowed for seen in self._own.values() for launch in seen.launches
        )
        for literal in filter(self._may_be_parameter, self._submission.literals.values()):
            if literal.is_listed and has_list:
                self._passed_over[literal.label] = NotTuned.LISTED
            else:
                rows[literal.row].append(literal)
        for row in rows.values():
            is_unread = len(row) >= _LONG_ROW and self._is_unread(row)
            for literal in row:
                starts = dict.fromkeys(self._own, literal.value)
                effects = {} if is_unread else self._effects(literal.name, starts, partial(_edit_of, literal))
                if not self._judge(literal.label, literal.name, starts, effects, literal.in_lookup) and not effects:
                    self._unused(literal)

    def _may_be_parameter(self, literal: Literal) -> bool:
        submission = self._submission
        if (
            self._given.keys() & {literal.label, *submission.spellings(literal, literal.name)}
            or literal.label in submission.once_tuned
        ):
            return True
        if submission.is_described and self._given.keys() <= submission.fields:
            return False
        has_launches = any(seen.launches for seen in self._base.values())  # whose arguments may name it
        may_change = not is_about_meaning(literal.name) or "split" in literal.name.lower()  # as the share of a split
        return literal.is_usual and may_change and (has_launches or _is_likely(literal))

    def _is_unread(self, row: Sequence[Literal]) -> bool:
        """Changing a whole row at once spares a run for each of its values."""
        edits = {(each.label, ()): each.value * 4 + 1 if type(each.value) is int else each.value for each in row}
        seen = self._watch.edited(self._submission, self._base_edits | edits)
        return all(seen[shape] == base for shape, base in self._base.items())

    def _unused(self, literal: Literal) -> None:
        is_kept = literal.label in self._submission.once_tuned and literal.number is None
        if (literal.label in self._given and not literal.is_overridden) or (is_kept and not _is_likely(literal)):
            uses = dict.fromkeys(self._own, Use(literal.value))
            self._parameters[literal.label] = Parameter(literal.name, uses, everywhere=True)
        elif _is_likely(literal):
            self._passed_over[literal.label] = NotTuned.UNREAD

    def _effects(
        self, name: str, starts: Mapping[Shape, Any], edits: Callable[[Mapping[Shape, Any]], Edits]
    ) -> dict[Shape, Effect]:
        """What changing a value does to each shape that uses it. It is changed as few times as will tell."""
        effects = {shape: Effect(self._base[shape], kind_of(name, start)) for shape, start in starts.items()}
        others = {
            shape: probe_values(start, kind_of(name, start)) or [v for v in self._given.get(name, ()) if v != start][:1]
            for shape, start in starts.items()
        }
        for attempt in range(max(map(len, others.values()), default=0)):
            values = {shape: listed[attempt] for shape, listed in others.items() if attempt < len(listed)}
            seen = self._watch.edited(self._submission, {**self._base_edits, **edits(values)})
            for shape, value in values.items():
                effects[shape].add(starts[shape], value, seen[shape])
            used = [effect for effect in effects.values() if effect.is_use]
            names = [name, *(argument for effect in used for _, argument in effect.arguments)]
            kinds = {kind_of(each, 1) for each in names} & {TILE, SPLIT}
            is_unsure = any(not effect.runs or effect.why_unsafe(kind) for effect in used for kind in kinds or [None])
            may_be_missed = kinds or name in self._given or name in self._submission.once_tuned
            if not is_unsure and (attempt or not may_be_missed):
                break
        return {shape: effect for shape, effect in effects.items() if effect.is_use and others[shape]}

    def _judge(
        self, key: str, name: str, starts: Mapping[Shape, Any], effects: Mapping[Shape, Effect], in_lookup: bool
    ) -> bool:
        """Record a value as a parameter or as passed over, and return whether it is a parameter."""
        if not effects.keys() & self._wanted:
            return False
        names = [name, *dict.fromkeys(argument for effect in effects.values() for _, argument in effect.arguments)]
        start = starts[next(iter(effects))]
        literal = self._submission.literals.get(key)
        spelled = (
            [each for name in names for each in self._submission.spellings(literal, name)[::-1]] if literal else names
        )
        told = next((each for each in [key, *spelled] if each in self._given), None)
        telling = next((each for each in names if kind_of(each, start)), None)
        is_count = in_lookup and not telling and type(start) is int and start > 0
        uses = {shape: Use(starts[shape], tuple(effect.arguments)) for shape, effect in effects.items()}
        parameter = Parameter(telling or name, uses, is_count, told=told)
        self._probed[key] = Probed(telling or next(filter(str.isidentifier, names[1:]), name), uses, effects)
        unsafe = next(filter(None, (effect.why_unsafe(parameter.kind) for effect in effects.values())), None)
        if told or (key in self._submission.once_tuned and not telling):
            self._parameters[key] = parameter
        elif (
            self._submission.is_described
            and key in self._submission.literals
            and key not in self._submission.once_tuned
        ):
            return False
        elif any(map(is_about_meaning, names)) or not (telling or is_count):
            if any(each.isidentifier() for each in names[1:]) and not any(map(is_about_meaning, names)):
                self._passed_over[key] = NotTuned.UNKNOWN
        elif unsafe:
            self._passed_over[key] = unsafe
        else:
            self._parameters[key] = parameter
        return key in self._parameters


def why_not_as_meant(
    submission: Submission, edits: Edits, seen: Mapping[Shape, Seen], earlier: Edits, seen_earlier: Mapping[Shape, Seen]
) -> str | None:
    """What is wrong with edits, if anything: a shape fails, or launches something else though its config stays."""
    for shape in submission.findings.own:
        if seen[shape].error:
            return f"the file would fail for {shape} ({seen[shape].error})"
        stays = submission.config_after(edits, shape) == submission.config_after(earlier, shape)
        if stays and seen[shape] != seen_earlier[shape]:
            return f"the launches for {shape} would change too"
    return None


def not_arriving(submission: Submission, edits: Edits, shape: Shape, seen: Seen) -> list[str]:
    """The changed parameters that no launch has as they are written. A wrapper may round one, or ignore it."""
    if shape not in submission.findings.base:
        return []
    base, config = submission.findings.base[shape], submission.config_after(edits, shape)
    after = {index: launch for index, _, launch in paired(base, seen)}
    uses = {key: each.uses[shape] for key, each in submission.findings.parameters.items() if shape in each.uses}
    missing = [
        key
        for key, use in uses.items()
        if use.arguments and config.get(key, use.start) != use.start
        if not any(index in after and after[index].values.get(name) == config[key] for index, name in use.arguments)
    ]
    table = submission.table_of(config)
    fed = (launch.values for launch in seen.launches if table and table.feeds and built_in_of(launch) == table.feeds)
    return [*missing, *(key for got in fed for key, value in config.items() if got.get(key, value) != value)]
