"""One task's results in one store, read only as far as a lookup needs them. Standard library only."""

import os
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from autotune.db.location import StorePath, shipped_path, store_path
from autotune.db.rows import read_disputed, read_every_winner, read_ranges, read_trials_with, select
from autotune.records import RangeWinner, Series, Trial, Winner


class Label(NamedTuple):
    """Enough of a winner to say whether a request admits it."""

    variant: str
    timing: str
    lossy: bool
    opt_in: bool

    @classmethod
    def of(cls, winner: Winner) -> "Label":
        return cls(winner.series.variant, winner.series.timing, winner.lossy, winner.opt_in)


class StoredResults:
    """Its methods take a device's `family`, and cover every model of it."""

    def __init__(self, path: Path, task: str) -> None:
        self._path, self._task = path, task
        self._models: dict[str, list[str]] = {}
        self._shapes: dict[str, list[tuple[Label, list[str]]]] = {}
        self._ranges: dict[str, list[RangeWinner]] = {}
        self._winners: dict[tuple[str, str | None], list[Winner]] = {}
        self._trials: dict[tuple[str, str, str], list[tuple[Series, Trial]]] = {}

    def _devices(self, family: str) -> list[str]:
        if family not in self._models:
            # A model's key is its family's, a hyphen and a word. Unlike LIKE, this range is read from the index.
            where, values = "WHERE task = ? AND device > ? AND device < ?", (self._task, f"{family}-", f"{family}.")
            query = f"SELECT device FROM winners {where} UNION SELECT device FROM series {where}"
            self._models[family] = [family, *(key for (key,) in select(self._path, query, *values, *values))]
        return self._models[family]

    def at(self, family: str, shape_key: str | None) -> list[Winner]:
        """Those of every source and toolchain. With no key, at every shape."""
        found = self._winners.get((family, shape_key)) or [
            winner
            for device in self._devices(family)
            for winner in read_every_winner(self._path, self._task, device, shape_key)
        ]
        if found:  # misses are not kept, since there is no end to them
            self._winners[family, shape_key] = found
        return found

    def ranges(self, family: str) -> list[RangeWinner]:
        if family not in self._ranges:
            self._ranges[family] = [
                w for key in self._devices(family) for w in read_ranges(self._path, self._task, key)
            ]
        return self._ranges[family]

    def disputed(self, family: str, shape_key: str | None) -> list[tuple[Series, Trial]]:
        return read_disputed(self._path, self._task, self._devices(family), shape_key)

    def trials_with(self, family: str, variant: str, part: str) -> list[tuple[Series, Trial]]:
        """At every shape, those of the configs that hold this encoded `part`."""
        if (key := (family, variant, part)) not in self._trials:
            self._trials[key] = read_trials_with(self._path, self._task, self._devices(family), variant, part)
        return self._trials[key]

    def shape_keys(self, family: str) -> list[tuple[Label, list[str]]]:
        if family not in self._shapes:
            query = """SELECT variant, timing, lossy, opt_in, group_concat(shape, ' ') FROM winners
                       WHERE task = ? AND device = ? GROUP BY 1, 2, 3, 4"""
            rows = (row for device in self._devices(family) for row in select(self._path, query, self._task, device))
            self._shapes[family] = [(Label(*row[:-1]), row[-1].split(" ")) for row in rows]
        return self._shapes[family]

    def newest_shape_key(self) -> str | None:
        rows = select(self._path, "SELECT shape, max(created_at) FROM winners WHERE task = ?", self._task)
        key = rows[0][0] if rows else None
        return next((w.series.shape.key for w in read_ranges(self._path, self._task)), None) if key is None else key

    @cached_property
    def has_float_dims(self) -> bool:
        query = "SELECT 1 FROM winners WHERE task = ? AND shape GLOB '*[0-9].[0-9]*' LIMIT 1"
        return bool(select(self._path, query, self._task))

    def has_variant(self, name: str) -> bool:
        return bool(
            select(self._path, "SELECT 1 FROM winners WHERE task = ? AND variant = ? LIMIT 1", self._task, name)
        )


def results_of(db: StorePath, task: str) -> list[StoredResults]:
    """The user's, then the shipped one."""
    return _stores(os.fspath(db or ""), task)


@cache
def _stores(db: str, task: str) -> list[StoredResults]:
    return [StoredResults(path, task) for path in dict.fromkeys([store_path(db), shipped_path()]) if path]


forget_results = _stores.cache_clear
