"""Records as table rows and back. Standard library only, since lookups use it."""

import json
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from autotune.db.location import reading, shipped_path
from autotune.db.upgrade import upgraded
from autotune.errors import Cause
from autotune.records import (
    Origin,
    RangeWinner,
    Resources,
    Series,
    Shape,
    Status,
    Trial,
    Winner,
    decode_config,
    encode_config,
)

Record = TypeVar("Record")
LINE = "substr(shape, instr(shape || ',', ',') + 1)"  # a shape's key without its first dim, which is often the batch

_ENCODERS: dict[str, Any] = {
    "shape": lambda shape: shape.key,
    "config": encode_config,
    "ran": encode_config,
    "evidence": encode_config,
    "cause": lambda cause: cause.value,
    "samples_us": json.dumps,
    "kernels": lambda kernels: json.dumps([vars(kernel) for kernel in kernels]),
}
_DECODERS: dict[str, Any] = {
    "shape": Shape.from_key,
    "config": decode_config,
    "ran": decode_config,
    "evidence": decode_config,
    "samples_us": lambda text: tuple(json.loads(text)),
    "kernels": lambda text: tuple(Resources(**kernel) for kernel in json.loads(text)),
    "origin": Origin,
    "status": Status,
    "lossy": bool,
    "opt_in": bool,
    "synchronises": bool,
    "throughout": bool,
    "migrated": bool,
    "cause": Cause,
}


def _convert(converters: Mapping[str, Any], name: str, value: Any) -> Any:
    return converters[name](value) if name in converters and value is not None else value


def to_row(record: Any, *omit: str) -> dict[str, Any]:
    names = (field.name for field in fields(record) if field.name not in omit)
    return {name: _convert(_ENCODERS, name, getattr(record, name)) for name in names}


@cache
def _decoders_of(cls: type) -> list[tuple[str, Any]]:
    return [(field.name, _DECODERS.get(field.name)) for field in fields(cls)]


def from_row(cls: type[Record], row: Mapping[Any, Any], **given: Any) -> Record:
    """A field that an older format has no column for takes its default."""
    for name, decode in _decoders_of(cls):  # type: ignore[arg-type]
        if name in row and name not in given:
            value = row[name]
            given[name] = decode(value) if decode and value is not None else value
    return cls(**given)


def decode_row(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _convert(_DECODERS, name, value) for name, value in row.items()}


def select(path: Path, query: str, *values: Any) -> list[sqlite3.Row]:
    with reading(path) as connection:
        if connection is None:
            return []
        cursor = connection.cursor()
        cursor.row_factory = sqlite3.Row
        return cursor.execute(query, values).fetchall()


def as_winner(row: Mapping[Any, Any], shipped: bool = False) -> Winner:
    return from_row(Winner, row, series=from_row(Series, row), shipped=shipped)


def read_winners(
    path: Path, task: str | None = None, device: str | None = None, shape_key: str | None = None
) -> list[Winner]:
    """For each place, the newest winner under each toolchain."""
    return _newest(read_every_winner(path, task, device, shape_key))


def read_every_winner(
    path: Path,
    task: str | None = None,
    device: str | None = None,
    shape_key: str | None = None,
    line: str | None = None,
) -> list[Winner]:
    """Those of earlier sources too. An edit may be undone, and two tasks may have one name."""
    return _winners(path, *_matching("winners", task=task, device=device, shape=shape_key, **{LINE: line}))


def read_winners_at(path: Path, task: str, shapes: Sequence[Shape]) -> list[Winner]:
    query = f"SELECT * FROM winners WHERE task = ? AND shape IN ({','.join('?' * len(shapes))})"
    return _newest(_winners(path, query, task, *(shape.key for shape in shapes)))


def has_ranges(path: Path) -> bool:
    """Formats 0001 and 0002 have no such table."""
    return bool(select(path, "SELECT 1 FROM sqlite_master WHERE name = 'ranges'"))


def placed_tables(path: Path) -> tuple[str, ...]:
    """Those that say which tasks and devices have results."""
    return ("winners", "series", "ranges") if has_ranges(path) else ("winners", "series")


def read_ranges(
    path: Path,
    task: str | None = None,
    device: str | None = None,
    shape_key: str | None = None,
    line: str | None = None,
) -> list[RangeWinner]:
    query = _matching("ranges", task=task, device=device, shape=shape_key, **{LINE: line})
    rows, shipped = _dicts("ranges", select(path, *query) if has_ranges(path) else []), path == shipped_path()
    return [from_row(RangeWinner, row, series=from_row(Series, row), shipped=shipped) for row in rows]


def read_disputed(path: Path, task: str, devices: Sequence[str], shape_key: str | None) -> list[tuple[Series, Trial]]:
    """Every verdict, passes too, on the configs that have ever failed at their shape."""
    wanted = [task, *devices] if shape_key is None else [task, *devices, shape_key]
    among = f"""FROM series JOIN trials ON id = series_id WHERE task = ? AND device IN ({",".join("?" * len(devices))})
                {"" if shape_key is None else "AND shape = ?"} AND origin != 'imported' """
    failed = f"SELECT shape, variant, config {among} AND status != 'ok'"
    query = f"SELECT * {among} AND (+shape, +variant, +config) IN ({failed})"  # + keeps the planner on the key
    return _trials(path, query, *wanted, *wanted)


def read_trials_of(path: Path, config: str, series_ids: str) -> list[tuple[Series, Trial]]:
    """Those of an encoded config in some series, whose numbers are joined by commas."""
    query = f"SELECT * FROM series JOIN trials ON id = series_id WHERE id IN ({series_ids}) AND config = ?"
    return _trials(path, query, config)


def read_task_names(path: Path) -> list[str]:
    """Of all that have a result. It steps from name to name in the index, so that their rows cost nothing."""
    query = """WITH RECURSIVE names(name) AS (
                   SELECT min(task) FROM {0} UNION ALL
                   SELECT (SELECT min(task) FROM {0} WHERE task > name) FROM names WHERE name IS NOT NULL
               ) SELECT name FROM names WHERE name IS NOT NULL"""
    return sorted({name for table in placed_tables(path) for (name,) in select(path, query.format(table))})


def _trials(path: Path, query: str, *values: Any) -> list[tuple[Series, Trial]]:
    rows = _dicts("trials", select(path, query, *values))
    series = {number: from_row(Series, row) for number, row in {row["id"]: row for row in rows}.items()}
    return [(series[row["id"]], from_row(Trial, row, samples_us=())) for row in rows]


def read_doubted(path: Path) -> set[tuple[str, Shape]]:
    """The tasks and shapes where some winner's config has failed, under whichever conditions."""
    query = """SELECT DISTINCT task, shape FROM winners CROSS JOIN series USING (task, device, shape, variant)
               CROSS JOIN trials ON id = series_id AND trials.config = winners.config WHERE status != 'ok' """
    return {(task, Shape.from_key(key)) for task, key in select(path, query)}


def _matching(table: str, **wanted: str | None) -> tuple[str, ...]:
    """A query, and then its values."""
    given = {name: value for name, value in wanted.items() if value is not None}
    return " AND ".join([f"SELECT * FROM {table} WHERE 1", *(f"{name} = ?" for name in given)]), *given.values()


def _dicts(table: str, rows: Sequence[sqlite3.Row]) -> list[dict[str, Any]]:
    """In today's format, also from a store that has not been migrated."""
    names = rows[0].keys() if rows else []
    found = [dict(zip(names, row, strict=True)) for row in rows]
    return found if "migrated" in names else [upgraded(table, row) for row in found]


def _winners(path: Path, query: str, *values: Any) -> list[Winner]:
    shipped = path == shipped_path()
    return [as_winner(row, shipped) for row in _dicts("winners", select(path, query, *values))]


def _newest(winners: Iterable[Winner]) -> list[Winner]:
    newest: dict[Any, Winner] = {}
    for winner in winners:
        key = winner.series.place, winner.series.toolchain
        if newest.setdefault(key, winner).created_at < winner.created_at:
            newest[key] = winner
    return list(newest.values())


def read_shapes(path: Path, task: str) -> list[Shape]:
    """Those that have a winner, on any device."""
    return [Shape.from_key(key) for (key,) in select(path, "SELECT DISTINCT shape FROM winners WHERE task = ?", task)]
