"""The columns and keys of the store's tables. Standard library only, since a program may be served from a dump.

A change here needs a migration; a test holds the two equal.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from autotune.db.codec import Row

REVISIONS = ("0001", "0002", "0003", "0004")  # every format, oldest first; each has a migration of that name
PLACE_KEY = ("task", "device", "shape", "variant", "timing", "origin")
SERIES_KEY = (*PLACE_KEY, "source", "toolchain")
RANGE_KEY = (*SERIES_KEY, "dim", "low", "config")
SERIES_OF = itemgetter(*SERIES_KEY)
_MOST_ROWS = 5000  # of one statement, which holds a copy of them

Columns = dict[str, tuple[type, bool]]  # by name: its type, and whether it may be null


def _required(kind: type, *names: str) -> Columns:
    return dict.fromkeys(names, (kind, False))


def _optional(kind: type, *names: str) -> Columns:
    return dict.fromkeys(names, (kind, True))


_SERIES = _required(str, *SERIES_KEY)
_IN_A_SERIES = _required(int, "series_id") | _required(str, "config")
_OUTCOME = {
    **_required(str, "status", "samples_us", "error", "trace"),
    **_required(float, "compile_s", "created_at"),
    **_required(bool, "synchronises"),
    **_optional(float, "time_us"),
    **_optional(str, "ran", "cause"),
}
_WINNER = {
    **_required(str, *SERIES_KEY, "config", "note"),
    **_required(bool, "lossy", "opt_in", "synchronises"),
    **_required(float, "created_at"),
    **_optional(float, "time_us", "spread_us", "rank_us", "default_us", "baseline_us"),
    **_optional(str, "ran", "defined_in", "variant_file", "evidence"),
    **_optional(bool, "migrated"),
}

COLUMNS: dict[str, Columns] = {
    "series": _required(int, "id") | _SERIES,
    # One row for each config tried in a series.
    "trials": _IN_A_SERIES | _OUTCOME | _optional(bool, "migrated"),
    # One row for each entrant of each final race.
    "finalists": _required(int, "id") | _IN_A_SERIES | _OUTCOME,
    # Configs compiled with no device. Their series has no timing mode, and only the compilers as its toolchain.
    "screens": {
        **_IN_A_SERIES,
        **_required(str, "status", "error", "trace", "kernels"),
        **_required(float, "created_at"),
        **_optional(str, "ran"),
    },
    # Leaderboard results that give only a geometric mean, kept against the whole submitted file.
    "file_scores": {
        **_required(str, "task", "device", "file_hash"),
        **_required(float, "geomean_us"),
        **_required(str, "file_name", "tables"),
        **_required(float, "created_at"),
    },
    # One measured winner for each series. A place has only one that is imported, and one from a leaderboard.
    "winners": _WINNER,
    # The configs kept for intervals of one dim. Intervals may overlap.
    "ranges": {
        **_WINNER,
        **_required(str, "dim"),
        **_required(int, "low"),
        **_required(float, "behind"),
        **_required(bool, "throughout"),
    },
    # Rows that lost their key to another in a merge, and winners that were withdrawn. Each is JSON, as in a dump.
    "superseded": _required(str, "table_name", "row"),
}
KEYS = {
    "series": ("id",),
    "trials": ("series_id", "config"),
    "finalists": ("id",),
    "screens": ("series_id", "config"),
    "file_scores": ("task", "device", "file_hash", "geomean_us"),
    "winners": SERIES_KEY,
    "ranges": RANGE_KEY,
    "superseded": ("table_name", "row"),
}


def _own(table: str) -> Columns:
    return {name: column for name, column in COLUMNS[table].items() if name not in ("id", "series_id")}


# What a row has outside a store: its series in place of a number.
SPELT_OUT = {name: (_SERIES if "series_id" in COLUMNS[name] else {}) | _own(name) for name in KEYS if name != "series"}


def put_rows(
    execute: Callable[[str, Any], object], table: str, rows: Sequence[Row], defaults: Row | None = None
) -> None:
    """With any series that they need, and in place of any with their key. `execute` takes many rows at once."""
    names = list(_own(table))
    values, blank = itemgetter(*names), dict.fromkeys(names) | (defaults or {})
    if "series_id" not in COLUMNS[table]:
        in_batches(execute, _insertion(table, names), (values(blank | row) for row in rows))
        return
    in_batches(execute, _insertion("series", SERIES_KEY, "IGNORE"), dict.fromkeys(map(SERIES_OF, rows)))
    found = f"(SELECT id FROM series WHERE {' AND '.join(f'{name} = ?' for name in SERIES_KEY)})"
    statement = _insertion(table, ["series_id", *names]).replace("?", found, 1)
    in_batches(execute, statement, (SERIES_OF(row) + values(blank | row) for row in rows))


def _insertion(table: str, names: Sequence[str], on_conflict: str = "REPLACE") -> str:
    return f"INSERT OR {on_conflict} INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"


def in_batches(execute: Callable[[str, Any], object], statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
    left = iter(rows)
    while some := list(itertools.islice(left, _MOST_ROWS)):
        execute(statement, some)
