"""Joining stores. The result depends only on the set of all rows ever seen, so order and repeats make no difference."""

import json
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from operator import itemgetter

from autotune.db.codec import Contents, Row, encode
from autotune.db.contents import TABLES, delete_rows, insert_rows, numbered_rows
from autotune.db.store import Writer
from autotune.db.tables import PLACE_KEY, RANGE_KEY, SERIES_KEY, SERIES_OF
from autotune.records import FAULTS, Origin

_ByText = dict[str, dict[str, Row]]  # by table, then the encoded row
_PLACE = itemgetter(*PLACE_KEY)
_CHECKED = itemgetter(*PLACE_KEY, "toolchain", "config")
_IN_ANY_MODE = itemgetter(*(name for name in SERIES_KEY if name != "timing"), "config")
_KEYS: dict[str, Callable[[Row], object]] = {
    "trials": itemgetter(*SERIES_KEY, "config"),
    "screens": itemgetter(*SERIES_KEY, "config"),
    "file_scores": itemgetter("task", "device", "file_hash", "geomean_us"),
    "finalists": encode,
    "winners": lambda row: SERIES_OF(row) if row["origin"] == Origin.MEASURED else _PLACE(row),
    "ranges": itemgetter(*RANGE_KEY),
}


def merge_with(writer: Writer, others: Iterable[Contents]) -> int:
    """Returns how many rows were new. Only those that change are written."""
    stored = {
        name: [(number, encode(row), row) for number, row in numbered_rows(writer.connection, table)]
        for name, table in TABLES.items()
    }
    ours = {name: {text: row for _, text, row in rows} for name, rows in stored.items()}
    theirs = [{name: {encode(row): row for row in rows} for name, rows in each.items()} for each in others]
    known, arrived = _every_row([ours]), _every_row(theirs)
    withdrawn = {text for each in (ours, *theirs) for text in _withdrawn_ranges(each)}
    new = sum(len(arrived[name].keys() - known[name].keys()) for name in _KEYS)
    if new or withdrawn & ours["ranges"].keys():
        for name, settled in _settle({name: known[name] | arrived[name] for name in _KEYS}, withdrawn).items():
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


def _withdrawn_ranges(contents: _ByText) -> set[str]:
    """An interval may have made way for others, or have been unsound at one size. No newer row has its key then."""
    aside = {row["row"] for row in contents["superseded"].values() if row["table_name"] == "ranges"}
    return aside - contents["ranges"].keys()


def _settle(rows: _ByText, withdrawn: Container[str]) -> _ByText:
    """Of the rows with one key, the newest stays, or the best if they are winners. The rest are kept aside."""
    settled: _ByText = {table: {} for table in (*_KEYS, "superseded")}
    for table, key in _KEYS.items():
        groups = defaultdict[object, dict[str, Row]](dict)
        for text, row in sorted(rows[table].items(), key=_by_age):
            groups[key(row)][text] = row
        choose: Callable[[Sequence[Row]], Row | None] = itemgetter(-1)
        if table in ("winners", "ranges") and groups:
            choose = _Evidence(settled).best if table == "winners" else _newest_unless_failed(rows["trials"].values())
        for group in groups.values():
            kept = choose(list(group.values()))
            for text, row in group.items():
                if row is kept and text not in withdrawn:
                    settled[table][text] = row
                else:
                    aside = {"table_name": table, "row": text}
                    settled["superseded"][encode(aside)] = aside
    return settled


def _by_age(item: tuple[str, Row]) -> tuple[float, int, str]:
    """Of a row and its shortened copy from `dump --winners`, the whole one counts as the newer."""
    text, row = item
    return row["created_at"], len(text), text


def _newest_unless_failed(trials: Iterable[Row]) -> Callable[[Sequence[Row]], Row | None]:
    """For intervals. One that is set aside never comes back, so the order would matter if a later pass counted."""
    failures = sorted((row for row in trials if row["status"] != "ok"), key=itemgetter("created_at"))
    failed_at = {_CHECKED(row): row["created_at"] for row in failures}
    return lambda rows: None if failed_at.get(_CHECKED(rows[-1]), 0) > rows[-1]["created_at"] else rows[-1]


class _Evidence:
    """The races and trials of merged stores, which decide between their winners."""

    def __init__(self, settled: _ByText) -> None:
        self._raced_at = {(SERIES_OF(row), row["config"]): row["created_at"] for row in settled["finalists"].values()}
        trials = sorted(settled["trials"].values(), key=itemgetter("created_at"))
        self._last_trial = {_CHECKED(row): row for row in trials}
        self._wrong_at = {_IN_ANY_MODE(row): row["created_at"] for row in trials if row["status"] in FAULTS}

    def best(self, winners: Sequence[Row]) -> Row | None:
        """The fastest of the newest series, unless it has since lost a race, or failed."""
        current = [row for row in winners if SERIES_OF(row) == SERIES_OF(winners[-1])]
        unbeaten = [
            row for row in current if self._raced_at.get((SERIES_OF(row), row["config"]), 0) <= row["created_at"]
        ]
        sound = [row for row in unbeaten or current[-1:] if not self._has_failed(row)]
        return min(reversed(sound), key=self._rank, default=None)

    def _rank(self, winner: Row) -> tuple[bool, float]:
        """A run withdraws a winner that has failed in another timing mode. It must not oust its successor."""
        return self._wrong_at.get(_IN_ANY_MODE(winner), 0) > winner["created_at"], winner.get("time_us") or 0

    def _has_failed(self, winner: Row) -> bool:
        trial = self._last_trial.get(_CHECKED(winner))
        return trial is not None and trial["status"] != "ok" and trial["created_at"] > winner["created_at"]
