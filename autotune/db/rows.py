"""The queries that give records. Standard library only, since lookups use it."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.db.codec import from_row
from autotune.db.location import reading, shipped_path
from autotune.db.upgrade import upgraded
from autotune.records import (
    RangeWinner,
    Series,
    Shape,
    Trial,
    Winner,
)

LINE = "substr(shape, instr(shape || ',', ',') + 1)"  # a shape's key without its first dim, which is often the batch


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
    with reading(path):  # one connection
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
