"""Joining stores. The result depends only on the set of all rows ever seen, so order and repeats make no difference."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

from autotune.db import schema
from autotune.db.contents import SERIES_OF, TABLES, Contents, Row, delete_rows, encode, insert_rows, numbered_rows
from autotune.db.store import Writer
from autotune.records import Origin

_ByText = dict[str, dict[str, Row]]  # by table, then the encoded row
_PLACE = itemgetter(*schema.PLACE_KEY)
_CHECKED = itemgetter(*schema.PLACE_KEY, "toolchain", "config")
_KEYS: dict[str, Callable[[Row], object]] = {
    "trials": itemgetter(*schema.SERIES_KEY, "config"),
    "screens": itemgetter(*schema.SERIES_KEY, "config"),
    "file_scores": itemgetter("task", "device", "file_hash", "geomean_us"),
    "finalists": encode,
    "winners": lambda row: SERIES_OF(row) if row["origin"] == Origin.MEASURED else _PLACE(row),
    "ranges": itemgetter(*schema.RANGE_KEY),
}


def merge_with(writer: Writer, others: Iterable[Contents]) -> int:
    """Returns how many rows were new. Only those that change are written."""
    stored = {
        name: [(number, encode(row), row) for number, row in numbered_rows(writer.connection, table)]
        for name, table in TABLES.items()
    }
    known = _every_row([{name: {text: row for _, text, row in rows} for name, rows in stored.items()}])
    arrived = _every_row({name: {encode(row): row for row in rows} for name, rows in each.items()} for each in others)
    if new := sum(len(arrived[name].keys() - known[name].keys()) for name in _KEYS):
        for name, settled in _settle({name: known[name] | arrived[name] for name in _KEYS}).items():
            gone = [number for number, text, _ in stored[name] if settled.pop(text, None) is None]
            delete_rows(writer.connection, TABLES[name], gone)
            insert_rows(writer.connection, TABLES[name], list(settled.values()))
    return new


def _every_row(contents: Iterable[_ByText]) -> _ByText:
    rows: _ByText = {table: {} for table in _KEYS}
    for each in contents:
        for table in _KEYS:
            rows[table] |= each[table]
        for row in each["superseded"].values():
            rows[row["table_name"]][row["row"]] = json.loads(row["row"])
    return rows


def _settle(rows: _ByText) -> _ByText:
    """Of the rows with one key, the newest stays, or the best if they are winners. The rest are kept aside."""
    settled: _ByText = {table: {} for table in (*_KEYS, "superseded")}
    for table, key in _KEYS.items():
        groups = defaultdict[object, dict[str, Row]](dict)
        for text, row in sorted(rows[table].items(), key=lambda item: (item[1]["created_at"], item[0])):
            groups[key(row)][text] = row
        choose: Callable[[Sequence[Row]], Row | None] = itemgetter(-1)
        if table in ("winners", "ranges") and groups:
            choose = _Evidence(settled).best if table == "winners" else _Evidence(settled).newest
        for group in groups.values():
            kept = choose(list(group.values()))
            for text, row in group.items():
                if row is kept:
                    settled[table][text] = row
                else:
                    aside = {"table_name": table, "row": text}
                    settled["superseded"][encode(aside)] = aside
    return settled


class _Evidence:
    """The races and trials of merged stores, which decide between their winners."""

    def __init__(self, settled: _ByText) -> None:
        self._raced_at = {(SERIES_OF(row), row["config"]): row["created_at"] for row in settled["finalists"].values()}
        trials = sorted(settled["trials"].values(), key=itemgetter("created_at"))
        self._last_trial = {_CHECKED(row): row for row in trials}

    def best(self, winners: Sequence[Row]) -> Row | None:
        """The fastest of the newest series, unless it has since lost a race, or failed."""
        current = [row for row in winners if SERIES_OF(row) == SERIES_OF(winners[-1])]
        unbeaten = [
            row for row in current if self._raced_at.get((SERIES_OF(row), row["config"]), 0) <= row["created_at"]
        ]
        sound = [row for row in unbeaten or current[-1:] if not self._has_failed(row)]
        return min(reversed(sound), key=lambda row: row.get("time_us") or 0, default=None)

    def newest(self, winners: Sequence[Row]) -> Row | None:
        return None if self._has_failed(winners[-1]) else winners[-1]

    def _has_failed(self, winner: Row) -> bool:
        trial = self._last_trial.get(_CHECKED(winner))
        return trial is not None and trial["status"] != "ok" and trial["created_at"] > winner["created_at"]
