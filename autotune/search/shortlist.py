"""The points among which the next few are chosen, by what each promises for what it costs."""

from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.search.domain import Points
from autotune.search.failures import Failures
from autotune.search.kernels import BuiltKernels
from autotune.search.model import Array, Model, Posterior, Rows, scores_of

_ROOM = 40  # choices, after which a new shortlist is due
# The points tried are mostly good ones, so an unknown point is expected to be this much worse than their mean.
_PESSIMISM = 0.7
_BEING_BUILT = 0.001  # the worth of a point that waiting would make nearly free


class Turn(NamedTuple):
    bar: float  # the result to beat, as a share of the ranks
    boldness: float  # a factor on the model's doubt
    built: float = 10.0  # how much more a point is worth if its kernel is built


# Against the very best result only wild guesses promise much, while the optimum mostly lies among other good configs.
# So the search looks in turn wide, close, and among the kernels that are built, where a wild guess is cheap.
_TURNS = [Turn(0.0, 1.6), Turn(0.2, 0.6), Turn(0.1, 1.5, built=1e9)]
# After related searches so many kernels are built that they would use up its patience before a new one was tried.
_WARM_TURNS = [Turn(0.0, 1.6, built=2), Turn(0.05, 0.8, built=1), Turn(0.1, 1.5, built=1e9)]
# With a count of trials it looks wide first, and close once there are too few left to use what a wide look teaches.
_FIRST_TURNS, _LAST_TURNS = [Turn(0.0, 1.7)], [Turn(0.0, 1.0), Turn(0.0, 1.5)]
_LAST_FROM = 0.6  # of the trials


def turn_for(number: int, trials: int | None, is_warm: bool) -> Turn:
    if trials is None:
        turns = _WARM_TURNS if is_warm else _TURNS
    else:
        turns = _FIRST_TURNS if number < _LAST_FROM * trials else _LAST_TURNS
    return turns[number % len(turns)]


@dataclass(frozen=True)
class Progress:
    """A search so far, as rows of its domain."""

    good: Rows  # best first
    values: Array
    failed: Rows
    pending: Rows

    @property
    def count(self) -> int:
        return len(self.good) + len(self.failed) + len(self.pending)

    @cached_property
    def targets(self) -> Array:
        return scores_of(self.values) - _PESSIMISM


class Kernels:
    """Some points, grouped by their kernels, which are the same where points differ only in run-time columns."""

    def __init__(self, points: Points, run_time: Set[tuple[Hashable, int]]) -> None:
        self.run_time = run_time
        self._mixers = np.random.default_rng(0).integers(1 << 48, size=points.shape[1])
        self._hashes, self._groups = np.unique(self._hashes_of(points), return_inverse=True)

    def _hashes_of(self, points: Points) -> NDArray[np.int64]:
        kept = points.astype(np.int64)
        for branch, column in self.run_time:
            kept[points[:, 0] == branch, column] = 0
        return kept @ self._mixers

    def shared_with(self, others: Points) -> NDArray[np.bool_]:
        """For each point, whether one of the others has its kernel."""
        hashes = self._hashes_of(others)
        places = np.searchsorted(self._hashes[:-1], hashes)
        is_shared = np.zeros(len(self._hashes), dtype=bool)
        is_shared[places[self._hashes[places] == hashes]] = True
        return is_shared[self._groups]


class Shortlist:
    """rows: of the domain, the `visited` ones first. points, features, hints: for each of the domain's rows."""

    def __init__(self, rows: Rows, visited: int, points: Points, features: Array, hints: Array, model: Model) -> None:
        self._rows, self._points, self._features = rows, points[rows], features[rows]
        self._places = np.full(len(points), -1)
        self._places[rows] = np.arange(len(rows))
        self._is_open = np.arange(len(rows)) >= visited
        self._posterior = Posterior(model, np.hstack([self._features, hints[rows]]), visited, _ROOM)
        self._terms: Array | None = None
        self._kernels: Kernels | None = None

    @property
    def is_used_up(self) -> bool:
        return self._posterior.is_full or not self._is_open.any()

    def best_first(self, progress: Progress, failures: Failures, kernels: BuiltKernels, turn: Turn) -> Iterator[int]:
        """Rows of the domain. Call `visit` for the one that is taken."""
        good, failed = self._places[progress.good], self._places[progress.failed]
        good, failed, targets = good[good >= 0], failed[failed >= 0], progress.targets[good >= 0]
        bar = float(targets[int(turn.bar * len(targets))])
        promise = self._posterior.expected_gain(good, targets, bar, turn.boldness)
        if len(failed) or failures.seen_elsewhere:
            self._terms = failures.terms(self._features) if self._terms is None else self._terms
            failures.fit(self._terms[good], self._terms[failed])
            promise *= failures.chance(self._terms)
        if kernels.built:
            if not self._kernels or self._kernels.run_time != kernels.run_time:
                self._kernels = Kernels(self._points, kernels.run_time)
            is_built = self._kernels.shared_with(np.array(kernels.built))
            will_be = self._kernels.shared_with(self._points[self._places[progress.pending]])
            promise *= np.where(is_built, turn.built, np.where(will_be, _BEING_BUILT, 1))
        while self._is_open.any():
            place = np.where(self._is_open, promise, -1).argmax()
            self._is_open[place] = False
            yield int(self._rows[place])

    def visit(self, row: int) -> None:
        self._posterior.visit(self._places[row])
