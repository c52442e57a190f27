"""A search space in numbers that a model can read.

A *branch* is the grid of one variant. A *point* is one config, written as the index of its branch and of each
parameter's value. A `Domain` holds the legal points, and a `FeatureEncoder` turns them into vectors.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Params = dict[str, Any]
Point = tuple[int, ...]  # the branch's number, then one value number for each column
Points = NDArray[np.int32]
_MOST_ONE_HOT = 24
_NUMERIC_WEIGHT = 0.7
_USUAL_DOUBLINGS = 2.5
_CHOICE_WEIGHT = 0.11

Results = Sequence[tuple[Point, float]]

ABSENT = -1  # the branch has no such parameter
_LISTED_GRID = 20_000
_SCANNED_GRID = 3_000_000
_SAMPLED_POINTS = 1500
_FAR_MOVES = 150
_BATCH, _MOST_BATCHES = 500, 400
_DRY_BATCHES = 10  # in a row with no new point, after which a first sample is taken to be all there is


def nearest_choice(value: Any, choices: Sequence[Any]) -> Any:
    """The value itself if it is among the choices, else the nearest number among them, else the first."""
    if value in choices:
        return choices[choices.index(value)]
    numbers = [choice for choice in choices if isinstance(choice, int | float)]
    return min(numbers, key=lambda n: abs(n - value)) if numbers and isinstance(value, int | float) else choices[0]


def _as_params(names: Iterable[str], rows: Iterable[Iterable[Any]]) -> Iterable[Params]:
    return (dict(zip(names, row, strict=True)) for row in rows)


@dataclass(frozen=True)
class Branch:
    """One variant's grid. Branches that use the same parameter name share what is learned about it.

    settle: the canonical form of some parameters, or None if they are illegal.
    identity: equal for settled parameters that would run the same thing.
    listed: its only points, where they are a few of a large grid.
    """

    name: str
    params: Mapping[str, Sequence[Any]]
    settle: Callable[[Params], Params | None]
    identity: Callable[[Params], Hashable] = repr
    listed: Sequence[Params] | None = None


class Domain:
    """The legal points of all branches, each with a row number.

    Small branches are listed whole. Large ones are sampled, and the sample grows around the points that do well.
    """

    def __init__(self, branches: Sequence[Branch], rng: np.random.Generator) -> None:
        self.branches, self._rng = branches, rng
        self.columns: dict[str, list[Any]] = {}
        for branch in branches:
            for name, values in branch.params.items():
                self.columns[name] = list(dict.fromkeys([*self.columns.get(name, ()), *values]))
        self._numbers = {name: {value: i for i, value in enumerate(values)} for name, values in self.columns.items()}
        self._known: dict[Point, int] = {}  # each one's row
        self._array = np.empty((0, 1 + len(self.columns)), dtype=np.int32)
        self._unlisted = set(range(len(branches)))
        self._expanded: set[Point] = set()
        for number in range(len(branches)):
            self._extend(number, _LISTED_GRID, _DRY_BATCHES)

    @property
    def points(self) -> Points:
        """The legal points known so far. Rows are only ever added."""
        if len(self._array) < len(self._known):
            new = list(itertools.islice(self._known, len(self._array), None))
            self._array = np.vstack([self._array, np.array(new, dtype=np.int32)])
        return self._array

    def point(self, row: int) -> Point:
        return tuple(self.points[row].tolist())

    def row_of(self, point: Point) -> int:
        """A point that is not known yet is added."""
        return self._known.setdefault(point, len(self._known))

    def encode(self, number: int, params: Params) -> Point:
        return (number, *[self._numbers[name][params[name]] if name in params else ABSENT for name in self.columns])

    def decode(self, point: Sequence[int]) -> Params:
        return {name: values[i] for (name, values), i in zip(self.columns.items(), point[1:], strict=True) if i >= 0}

    def settled(self, point: Point) -> Point | None:
        params = self.branches[point[0]].settle(self.decode(point))
        return None if params is None else self.encode(point[0], params)

    def identity(self, point: Sequence[int]) -> Hashable:
        branch, params = self.branches[point[0]], self.decode(point)
        return branch.name, branch.identity(branch.settle(params) or params)

    def _add(self, number: int, grid_points: Iterable[Params]) -> None:
        for params in grid_points:
            if (settled := self.branches[number].settle(params)) is not None:
                self.row_of(self.encode(number, settled))

    def _extend(self, number: int, listed_up_to: int, dry_batches: int = _MOST_BATCHES) -> None:
        params, listed = self.branches[number].params, self.branches[number].listed
        if listed is None and math.prod(map(len, params.values())) > listed_up_to:
            self._sample(number, dry_batches)
            return
        self._add(number, _as_params(params, itertools.product(*params.values())) if listed is None else listed)
        self._unlisted.discard(number)

    def _sample(self, number: int, dry_batches: int) -> None:
        params, sizes = self.branches[number].params, [len(self._known)]
        while len(sizes) <= _MOST_BATCHES and sizes[-1] - sizes[0] < _SAMPLED_POINTS:
            columns = [[row[i] for i in self._rng.integers(len(row), size=_BATCH).tolist()] for row in params.values()]
            self._add(number, _as_params(params, zip(*columns, strict=True)))
            sizes.append(len(self._known))
            if sizes[-1] > sizes[0] and sizes.count(sizes[-1]) > dry_batches:
                return

    def grow(self) -> bool:
        """Look for more points, as hard as is feasible. False if there are none."""
        before = len(self._known)
        for listed_up_to in (0, _SCANNED_GRID):
            for number in sorted(self._unlisted):
                self._extend(number, listed_up_to)
            if len(self._known) > before:
                return True
        return False

    def grow_around(self, point: Point) -> None:
        """Add the points one change away, in every branch, and some that are a few changes away."""
        if point in self._expanded:
            return
        self._expanded.add(point)
        centre = self.decode(point)
        for number in sorted(self._unlisted):
            params = self.branches[number].params
            base = {
                name: centre[name] if centre.get(name, self) in values else values[0] for name, values in params.items()
            }
            changes = [(name, value) for name, values in params.items() for value in values if value != base[name]]
            moves = [[change] for change in changes] + [[]]
            if number == point[0]:
                picks = self._rng.integers(len(changes), size=(_FAR_MOVES, 3)).tolist()
                moves += [[changes[i] for i in pick[n % 2 :]] for n, pick in enumerate(picks)]
            self._add(number, (base | dict(move) for move in moves))


def _is_numeric(values: list[Any]) -> bool:
    return len(values) > 2 and all(isinstance(v, int | float) and not isinstance(v, bool) for v in values)


def _levels(values: list[Any]) -> NDArray[np.float64]:
    """Sizes and counts act by their ratios. Other numbers are only ordered."""
    numbers = np.array(values, dtype=float)
    levels = np.log(numbers) if numbers.min() > 0 else numbers.argsort().argsort().astype(float)
    return (levels - levels.min()) / np.ptp(levels)


def _prior_weight(values: list[Any]) -> float:
    """A size that spans more doublings is expected to matter more."""
    doublings = math.log2(max(values) / min(values)) if min(values) > 0 else _USUAL_DOUBLINGS
    return _NUMERIC_WEIGHT * min(2, max(0.5, doublings / _USUAL_DOUBLINGS)) ** 1.5


class FeatureEncoder:
    """Turns points into feature vectors.

    A numeric parameter is encoded by its position, which makes neighbouring values alike, and one-hot, which lets one
    value stand out. Each encoding is a *group* of columns, for which the model learns one weight.
    """

    def __init__(self, domain: Domain) -> None:
        self._tables: list[tuple[int, NDArray[np.float64]]] = []
        priors, is_size = [], []
        for column, values in enumerate([[branch.name for branch in domain.branches], *domain.columns.values()]):
            if len(values) < 2:
                continue
            numeric = _is_numeric(values)
            tables = [(_levels(values)[:, None], _prior_weight(values))] if numeric else []
            if not numeric or len(values) <= _MOST_ONE_HOT:
                weight = _CHOICE_WEIGHT / 2 if numeric else _CHOICE_WEIGHT if column else _NUMERIC_WEIGHT
                tables.append((np.eye(len(values)) / np.sqrt(2), weight))
            for table, weight in tables:
                self._tables.append((column, np.vstack([table, table.mean(axis=0)])))  # the last row is for ABSENT
                priors.append(weight)
                is_size.append(table.shape[1] == 1)
        self.prior_weights = np.array(priors)
        self.groups = np.repeat(np.arange(len(priors)), [table.shape[1] for _, table in self._tables]).astype(int)
        self.size_columns = np.flatnonzero(np.array(is_size, dtype=bool)[self.groups])

    def of(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        return np.hstack([np.empty((len(points), 0)), *(table[points[:, column]] for column, table in self._tables)])
