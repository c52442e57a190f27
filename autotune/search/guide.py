"""Choosing the next point from the results so far."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special
from threadpoolctl import ThreadpoolController

from autotune.search.domain import Branch, Domain, Point
from autotune.search.features import Features
from autotune.search.model import Array, Model

_RANDOM_STARTS = 6
_MOST_OBSERVED = 200
_MOST_SCORED = 3000
_LEADERS = 4


def _normal_scores(values: Array) -> Array:
    """Ranks on a normal scale, so that neither failures nor very slow configs drown the differences near the top."""
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
    scores = special.ndtri(ranks / len(values))
    return scores - scores.mean()


class Guide:
    def __init__(self, branches: Sequence[Branch], seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)
        self.domain = Domain(branches, self._rng)
        self._features = Features(self.domain)
        self._model = Model(self._features.groups, self._features.prior_weights)
        self._fitted_at = 0
        self._identities: dict[Point, Hashable] = {}
        self._spent: set[int] = set()  # rows of domain.points that were tried, or equal something tried
        self._threads = ThreadpoolController()

    def propose(self, results: Sequence[tuple[Point, float]], pending: Sequence[Point]) -> Point | None:
        """A legal point unlike any tried or pending, or None. Lower results are better, and a failure is infinite."""
        taken = {self._identity(point) for point in [*pending, *(point for point, _ in results)]}
        results = sorted(results, key=lambda result: result[1])
        for point, _ in results[:_LEADERS]:
            self.domain.grow_around(point)
        while True:
            is_open = np.ones(len(self.domain.points), dtype=bool)
            is_open[list(self._spent)] = False
            if not is_open.any():
                if not self.domain.grow():
                    return None
                continue
            with self._threads.limit(limits=1):  # the other cores are compiling
                ranked = self._rank(np.flatnonzero(is_open), results, pending)
            for row in ranked.tolist():
                point = tuple(self.domain.points[row].tolist())
                self._spent.add(row)
                if self._identity(point) not in taken:
                    return point

    def _identity(self, point: Point) -> Hashable:
        if point not in self._identities:
            self._identities[point] = self.domain.identity(point)
        return self._identities[point]

    def _rank(
        self, rows: NDArray[np.intp], results: list[tuple[Point, float]], pending: Sequence[Point]
    ) -> NDArray[np.intp]:
        rows = self._rng.permutation(rows)
        points = self.domain.points
        if len(results) < _RANDOM_STARTS or results[0][1] == results[-1][1] or not len(self._features.groups):
            # Each branch gets the same chance, however small its share of the points.
            branches = points[rows, 0]
            return rows[branches == self._rng.choice(np.unique(branches))]

        targets = _normal_scores(np.array([value for _, value in results]))
        observed = np.array([point for point, _ in results], dtype=np.int32)
        if len(results) > _MOST_OBSERVED:  # the best, and an even spread of the rest
            half = _MOST_OBSERVED // 2
            kept = np.r_[:half, np.linspace(half, len(results) - 1, half).astype(int)]
            targets, observed = targets[kept], observed[kept]
        features = self._features.of(observed)
        if len(results) >= self._fitted_at * 1.1:
            self._fitted_at = len(results)
            self._model.fit(features, targets)

        if len(rows) > _MOST_SCORED:  # those nearest to a leader, and a random share of the rest
            changes = np.min([(points[rows] != leader).sum(1) for leader in observed[:_LEADERS]], axis=0)
            changes[: _MOST_SCORED // 3] = 0
            rows = rows[np.argsort(changes, kind="stable")[:_MOST_SCORED]]
        waiting = self._features.of(np.array(pending, dtype=np.int32).reshape(-1, points.shape[1]))
        promise = self._model.expected_improvement(features, targets, waiting, self._features.of(points[rows]))
        return rows[np.argsort(-promise, kind="stable")]
