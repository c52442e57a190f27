"""Joining stores. The result depends only on the set of all rows ever seen, so order and repeats make no difference."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

from autotune.db import schema
from autotune.db.contents import Contents, Row, encode, read_contents, replace_contents
from autotune.db.store import Writer
from autotune.records import Origin

_SERIES = itemgetter(*schema.SERIES_KEY)
_PLACE = itemgetter(*schema.PLACE_KEY)
_CHECKED = itemgetter(*schema.PLACE_KEY, "toolchain", "config")
_KEYS: dict[str, Callable[[Row], object]] = {
    "trials": itemgetter(*schema.SERIES_KEY, "config"),
    "screens": itemgetter(*schema.SERIES_KEY, "config"),
    "file_scores": itemgetter("task", "device", "file_hash", "geomean_us"),
    "finalists": encode,
    "winners": lambda row: _SERIES(row) if row["origin"] == Origin.MEASURED else _PLACE(row),
    "ranges": itemgetter(*schema.RANGE_KEY),
}


def merge_with(writer: Writer, others: Iterable[Contents]) -> int:
    """Returns how many rows were new."""
    arrived, known = _every_row(others), _every_row([read_contents(writer.connection)])
    new = sum(len(arrived[table].keys() - known[table].keys()) for table in _KEYS)
    if new:
        replace_contents(writer.connection, _settle({table: known[table] | arrived[table] for table in _KEYS}))
    return new


def _every_row(contents: Iterable[Contents]) -> dict[str, dict[str, Row]]:
    rows: dict[str, dict[str, Row]] = {table: {} for table in _KEYS}
    for each in contents:
        for table in _KEYS:
            rows[table] |= {encode(row): row for row in each[table]}
        for row in each["superseded"]:
            rows[row["table_name"]][row["row"]] = json.loads(row["row"])
    return rows


def _settle(rows: dict[str, dict[str, Row]]) -> Contents:
    """Of the rows with one key, the newest stays, or the best if they are winners. The rest are kept aside."""
    settled: Contents = {table: [] for table in (*_KEYS, "superseded")}
    for table, key in _KEYS.items():
        groups = defaultdict(list)
        for _, row in sorted(rows[table].items(), key=lambda item: (item[1]["created_at"], item[0])):
            groups[key(row)].append(row)
        choose: Callable[[Sequence[Row]], Row | None] = itemgetter(-1)
        if table in ("winners", "ranges") and groups:
            choose = _Evidence(settled).best if table == "winners" else _Evidence(settled).newest
        for group in groups.values():
            kept = choose(group)
            settled[table] += [kept] if kept else []
            settled["superseded"] += [{"table_name": table, "row": encode(row)} for row in group if row is not kept]
    return settled


class _Evidence:
    """The races and trials of merged stores, which decide between their winners."""

    def __init__(self, settled: Contents) -> None:
        self._raced_at = {(_SERIES(row), row["config"]): row["created_at"] for row in settled["finalists"]}
        trials = sorted(settled["trials"], key=itemgetter("created_at"))
        self._last_trial = {_CHECKED(row): row for row in trials}

    def best(self, winners: Sequence[Row]) -> Row | None:
        """The fastest of the newest series, unless it has since lost a race, or failed."""
        current = [row for row in winners if _SERIES(row) == _SERIES(winners[-1])]
        unbeaten = [row for row in current if self._raced_at.get((_SERIES(row), row["config"]), 0) <= row["created_at"]]
        sound = [row for row in unbeaten or current[-1:] if not self._has_failed(row)]
        return min(reversed(sound), key=lambda row: row.get("time_us") or 0, default=None)

    def newest(self, winners: Sequence[Row]) -> Row | None:
        return None if self._has_failed(winners[-1]) else winners[-1]

    def _has_failed(self, winner: Row) -> bool:
        trial = self._last_trial.get(_CHECKED(winner))
        return trial is not None and trial["status"] != "ok" and trial["created_at"] > winner["created_at"]
