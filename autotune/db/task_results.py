"""One task's results in one store, read only as far as a lookup needs them. Standard library only."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from autotune.db.loaded_dumps import forget_dumps
from autotune.db.location import StorePath, reading, shipped_path, store_path
from autotune.db.rows import (
    LINE,
    has_ranges,
    placed_tables,
    read_disputed,
    read_every_winner,
    read_ranges,
    read_trials_of,
    select,
)
from autotune.db.shape_index import ShapeIndex
from autotune.records import RangeWinner, Series, Shape, Trial, Winner, decode_config, encode_config

_MOST_LISTED = 1000  # keys that are kept, so that a miss needs no query
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Label(NamedTuple):
    """Enough of a winner to say whether a request admits it."""

    variant: str
    timing: str
    lossy: bool
    opt_in: bool

    @classmethod
    def of(cls, winner: Winner) -> "Label":
        return cls(winner.series.variant, winner.series.timing, winner.lossy, winner.opt_in)


def _remembered(method: _Method) -> _Method:
    """On the object, so that `forget_results` frees it."""

    @wraps(method)
    def remembering(self: "StoredResults", *args: Any) -> Any:
        if (key := (method, args)) not in self._known:
            self._known[key] = method(self, *args)
        return self._known[key]

    return cast(_Method, remembering)


class StoredResults:
    """Its methods take a device's `family`, and cover every model of it.

    A *line* is the key of a shape without its first dim.
    """

    def __init__(self, path: Path, task: str) -> None:
        self._path, self._task = path, task
        self._known: dict[Any, Any] = {}
        self._winners: dict[tuple[str, str | None], list[Winner]] = {}

    @_remembered
    def _devices(self, family: str) -> list[str]:
        # A model's key is its family's, a hyphen and a word. Each is found by one step in the index.
        query = "SELECT min(device) FROM {} WHERE task = ? AND device > ? AND device < ?"
        models = set()
        with reading(self._path):  # one connection
            for table in placed_tables(self._path):
                key = f"{family}-"
                while (rows := select(self._path, query.format(table), self._task, key, f"{family}.")) and rows[0][0]:
                    models.add(key := rows[0][0])
        return [family, *sorted(models)]

    def _select(self, family: str, query: str, *values: Any) -> list[Any]:
        """The query's first parameters are the task and the device."""
        return [row for key in self._devices(family) for row in select(self._path, query, self._task, key, *values)]

    def _distinct(self, family: str, what: str, ending: str = "", *values: Any) -> list[str]:
        """Among the shapes that have a winner or a trial."""
        query = f"SELECT DISTINCT {what} FROM {{}} WHERE task = ? AND device = ? {ending}"
        rows = (row for table in ("winners", "series") for row in self._select(family, query.format(table), *values))
        return list(dict.fromkeys(text for (text,) in rows))

    @_remembered
    def keys_if_few(self, family: str) -> set[str] | None:
        keys = self._distinct(family, "shape", f"LIMIT {_MOST_LISTED}")
        return set(keys) if len(keys) < _MOST_LISTED else None

    @_remembered
    def lines(self, family: str) -> list[str]:
        ranges = f"SELECT DISTINCT {LINE} FROM ranges WHERE task = ? AND device = ?"
        of_ranges = (line for (line,) in (self._select(family, ranges) if has_ranges(self._path) else ()))
        return list(dict.fromkeys([*self._distinct(family, LINE), *of_ranges]))

    @_remembered
    def keys_on(self, family: str, line: str) -> list[str]:
        return self._distinct(family, "shape", f"AND {LINE} = ?", line)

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

    @_remembered
    def ranges(self, family: str, shape_key: str | None = None, line: str | None = None, /) -> list[RangeWinner]:
        return [w for key in self._devices(family) for w in read_ranges(self._path, self._task, key, shape_key, line)]

    @_remembered
    def _intervals(self, family: str) -> dict[tuple[str, str], list[tuple[int, int]]]:
        """The high and low ends, by the text of the key before and after the size."""
        query = "SELECT DISTINCT shape, dim, low FROM ranges WHERE task = ? AND device = ?"
        found: dict[tuple[str, str], list[tuple[int, int]]] = {}
        for key, dim, low in self._select(family, query) if has_ranges(self._path) else ():
            before, high, after = _around(key, dim)
            found.setdefault((before, after), []).append((int(high), low))
        return found

    def ranges_holding(self, family: str, shape: Shape) -> list[RangeWinner]:
        tops = set()
        for dim, size in shape.items():
            before, _, after = _around(shape.key, dim)
            intervals = self._intervals(family).get((before, after), ()) if type(size) is int else ()
            tops |= {f"{before}{high}{after}" for high, low in intervals if low <= size <= high}
        return [winner for key in sorted(tops) for winner in self.ranges(family, key)]

    def disputed(self, family: str, shape_key: str | None) -> list[tuple[Series, Trial]]:
        return read_disputed(self._path, self._task, self._devices(family), shape_key)

    @_remembered
    def _series_by_config(self, family: str, variant: str, has_passed: bool) -> list[tuple[str, str]]:
        query = f"""SELECT config, group_concat(id) FROM series CROSS JOIN trials ON id = series_id
                    WHERE task = ? AND device = ? AND variant = ? AND origin = 'measured'
                    AND status IN {"('ok')" if has_passed else "('wrong_result', 'run_failed')"} GROUP BY config"""
        return list(map(tuple, self._select(family, query, variant)))

    def _series_with(self, family: str, variant: str, part: str, has_passed: bool) -> list[tuple[str, str]]:
        """The configs that hold this encoded `part`, each with the series where it has passed, or else faulted."""
        wanted, found = decode_config(part), self._series_by_config(family, variant, has_passed)
        for text in (encode_config({name: value})[1:-1] for name, value in wanted.items()):
            found = [pair for pair in found if text in pair[0]]  # 12 is also found in 128
        return [pair for pair in found if encode_config({n: decode_config(pair[0]).get(n) for n in wanted}) == part]

    def trials_with(self, family: str, variant: str, part: str, has_passed: bool) -> list[tuple[Series, Trial]]:
        found = self._series_with(family, variant, part, has_passed)
        return [each for config, series_ids in found for each in read_trials_of(self._path, config, series_ids)]

    def keys_passed_with(self, family: str, variant: str, part: str) -> list[tuple[str, list[str]]]:
        """For each source, the keys of the shapes."""
        series_ids = ",".join(ids for _, ids in self._series_with(family, variant, part, True))
        query = f"SELECT source, group_concat(shape, ' ') FROM series WHERE id IN ({series_ids}) GROUP BY source"
        return [(source, keys.split(" ")) for source, keys in select(self._path, query)]

    @_remembered
    def _keys_by_label(self, family: str) -> list[tuple[Label, str]]:
        query = """SELECT variant, timing, lossy, opt_in, group_concat(shape, ' ') FROM winners
                   WHERE task = ? AND device = ? GROUP BY 1, 2, 3, 4"""
        return [(Label(*row[:-1]), row[-1]) for row in self._select(family, query)]

    def shapes(self, family: str, dims: Sequence[str], admits: Callable[[Label], bool]) -> ShapeIndex:
        """Those with an admitted winner."""
        return self._index(family, dims, frozenset(label for label, _ in self._keys_by_label(family) if admits(label)))

    @_remembered
    def _index(self, family: str, dims: Sequence[str], labels: frozenset[Label]) -> ShapeIndex:
        keys = (keys.split(" ") for label, keys in self._keys_by_label(family) if label in labels)
        return ShapeIndex(dict.fromkeys(itertools.chain(*keys)), dims)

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


def _around(key: str, dim: str) -> tuple[str, str, str]:
    """A key in three parts, of which the second is the value of `dim`."""
    start = f",{key}".index(f",{dim}=") + len(dim) + 1
    end = f"{key},".index(",", start)
    return key[:start], key[start:end], key[end:]


def results_of(db: StorePath, task: str) -> list[StoredResults]:
    """The user's, then the shipped one."""
    return _stores(os.fspath(db or ""), task)


@cache
def _stores(db: str, task: str) -> list[StoredResults]:
    return [StoredResults(path, task) for path in dict.fromkeys([store_path(db), shipped_path()]) if path]


def forget_results() -> None:
    _stores.cache_clear()
    forget_dumps()
