"""Storing many imported configs at once. A runtime ships tens of thousands, too many for a few statements each."""

import time
from typing import NamedTuple

from autotune.db import schema
from autotune.db.codec import Row, to_row
from autotune.db.contents import delete_rows, insert_rows
from autotune.db.store import Writer
from autotune.records import UNTIMED, Origin, Status, Trial

_SERIES = {"timing": UNTIMED, "origin": Origin.IMPORTED.value, "toolchain": ""}
_TRIAL = to_row(Trial("", {}, Status.OK), "variant") | {"status": Status.OK.value}
_WINNER = {"lossy": False, "synchronises": False}
_OF_A_TASK = "WHERE task = ? AND origin = 'imported' AND timing = ''"


class ImportPlace(NamedTuple):
    """What at most one imported winner is the answer to. The shape is given by its key."""

    task: str
    device: str
    shape: str
    variant: str


class ImportBatch:
    """The imported configs of a store, changed in memory until `save`. Configs are given as their encoded text."""

    def __init__(self, writer: Writer) -> None:
        self._connection = writer.connection
        self._tasks: set[str] = set()
        self._tried: set[tuple[ImportPlace, str, str]] = set()  # each with its source and its config
        self._winners: dict[ImportPlace, Row] = {}  # those that are stored have a `number`
        self._trials: list[Row] = []
        self._ranges: list[Row] = []
        self._replaced: list[int] = []

    def _load(self, task: str) -> None:
        self._tasks.add(task)
        execute, place = self._connection.exec_driver_sql, ", ".join(ImportPlace._fields)
        trials = f"SELECT {place}, source, config FROM series JOIN trials ON id = series_id {_OF_A_TASK}"
        self._tried.update((ImportPlace(*row[:4]), row[4], row[5]) for row in execute(trials, (task,)))
        names = ("number", "source", "config", "note", "created_at")
        for row in execute(f"SELECT {place}, rowid, {', '.join(names[1:])} FROM winners {_OF_A_TASK}", (task,)):
            self._winners[ImportPlace(*row[:4])] = dict(zip(names, row[4:], strict=True))

    def add_trial(self, place: ImportPlace, source: str, config: str) -> bool:
        """False if that source has given this config here before."""
        if place.task not in self._tasks:
            self._load(place.task)
        if (place, source, config) in self._tried:
            return False
        self._tried.add((place, source, config))
        self._trials.append(_row(place, source, config) | {"created_at": time.time()})
        return True

    def winner_at(self, place: ImportPlace) -> Row | None:
        """With its `source`, `config`, `note` and `created_at`. The place must have had its `add_trial`."""
        return self._winners.get(place)

    def put_winner(self, place: ImportPlace, source: str, config: str, labels: Row) -> None:
        if "number" in (earlier := self._winners.get(place, {})):
            self._replaced.append(earlier["number"])
        self._winners[place] = _row(place, source, config) | labels

    def put_range(self, place: ImportPlace, source: str, config: str, labels: Row) -> None:
        """Its labels have `dim` and `low` too."""
        self._ranges.append(_row(place, source, config) | labels)

    def save(self) -> None:
        delete_rows(self._connection, schema.winners, self._replaced)
        insert_rows(self._connection, schema.trials, self._trials, _TRIAL)
        new = [row for row in self._winners.values() if "number" not in row]
        insert_rows(self._connection, schema.winners, new, _WINNER)
        insert_rows(self._connection, schema.ranges, self._ranges, _WINNER | {"behind": 1.0, "throughout": True})


def _row(place: ImportPlace, source: str, config: str) -> Row:
    return dict(zip(place._fields, place, strict=True), source=source, config=config, **_SERIES)
