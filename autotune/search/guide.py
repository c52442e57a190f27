"""Bayesian optimisation over a domain: the next point is the one that promises most for what it costs to try."""

import math
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from autotune.search.domain import Branch, Domain, FeatureEncoder, Point, Points, Results
from autotune.search.kernels import BuiltKernels
from autotune.search.model import (
    Array,
    FailureModel,
    GaussianProcess,
    Posterior,
    RelatedSearches,
    Rows,
    scores_of,
    thinned,
)

_ROOM = 40  # choices, after which a new shortlist is due
# The points tried are mostly good ones, so an unknown point is expected to be this much worse than their mean.
_PESSIMISM = 0.7
_BEING_BUILT = 0.001  # the worth of a point that waiting would make nearly free
_RANDOM_STARTS = 4
_MOST_SCORED = 3000
_MOST_OBSERVED = 240
_MOST_FAILURES = 100
_LEADERS = 4
_REFIT_GROWTH = 1.2

_thread_pools = cache(ThreadpoolController)


class Acquisition(NamedTuple):
    """The settings of the acquisition function for one proposal. A search cycles through several."""

    bar: float  # the result to beat, as a share of the ranks
    boldness: float  # a factor on the model's doubt
    built: float = 10.0  # how much more a point is worth if its kernel is built
    near: float = 1.0  # how much more if it is one change away from the best


# Against the very best result only wild guesses promise much, while the optimum mostly lies among other good configs.
# So the search looks in turn wide, close, and among the kernels that are built, where a wild guess is cheap.
_TURNS = [Acquisition(0.0, 1.6), Acquisition(0.2, 0.6), Acquisition(0.1, 1.5, built=1e9)]
# After related searches so many kernels are built that they would use up its patience before a new one was tried.
# It also starts among good configs, so it needs more boldness to leave them, and one turn to finish the climb.
_WARM_TURNS = [Acquisition(0.0, 3, built=2), Acquisition(0.05, 1.5, built=1, near=5), Acquisition(0.1, 2, built=1e9)]
# With a count of trials it looks wide first, and close once there are too few left to use what a wide look teaches.
_FIRST_TURNS, _LAST_TURNS = [Acquisition(0.0, 1.7)], [Acquisition(0.0, 1.0), Acquisition(0.0, 1.5)]
_LAST_FROM = 0.6  # of the trials


def turn_for(number: int, trials: int | None, is_warm: bool) -> Acquisition:
    if trials is None:
        turns = _WARM_TURNS if is_warm else _TURNS
    else:
        turns = _FIRST_TURNS if number < _LAST_FROM * trials else _LAST_TURNS
    return turns[number % len(turns)]


@dataclass(frozen=True)
class SearchState:
    """The points that a search has tried or is trying, as rows of its domain, and the times of those that worked."""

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


class KernelGroups:
    """Points grouped by their compiled kernel. Two share one if they differ only in run-time parameters."""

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
    """The points among which the next few proposals are chosen, so that a large domain is not scored each time.

    rows: the domain's rows that are on the list, the `visited` ones first.
    points, features, hints: for every row of the domain.
    """

    def __init__(
        self, rows: Rows, visited: int, points: Points, features: Array, hints: Array, model: GaussianProcess
    ) -> None:
        self._rows, self._points, self._features = rows, points[rows], features[rows]
        self._places = np.full(len(points), -1)
        self._places[rows] = np.arange(len(rows))
        self._is_open = np.arange(len(rows)) >= visited
        self._posterior = Posterior(model, np.hstack([self._features, hints[rows]]), visited, _ROOM)
        self._terms: Array | None = None
        self._kernels: KernelGroups | None = None

    @property
    def is_used_up(self) -> bool:
        return self._posterior.is_full or not self._is_open.any()

    def best_first(
        self, state: SearchState, failures: FailureModel, kernels: BuiltKernels, turn: Acquisition
    ) -> Iterator[int]:
        """Untried rows of the domain, the most promising first. Call `visit` for the one that is taken."""
        good, failed = self._places[state.good], self._places[state.failed]
        good, failed, targets = good[good >= 0], failed[failed >= 0], state.targets[good >= 0]
        bar = float(targets[int(turn.bar * len(targets))])
        promise = self._posterior.expected_gain(good, targets, bar, turn.boldness)
        if len(failed) or failures.seen_elsewhere:
            self._terms = failures.terms(self._features) if self._terms is None else self._terms
            failures.fit(self._terms[good], self._terms[failed])
            promise *= failures.chance(self._terms)
        if kernels.built:
            if not self._kernels or self._kernels.run_time != kernels.run_time:
                self._kernels = KernelGroups(self._points, kernels.run_time)
            is_built = self._kernels.shared_with(np.array(kernels.built))
            will_be = self._kernels.shared_with(self._points[self._places[state.pending]])
            promise *= np.where(is_built, turn.built, np.where(will_be, _BEING_BUILT, 1))
        if turn.near != 1:
            promise *= np.where((self._points != self._points[good[0]]).sum(1) == 1, turn.near, 1)
        while self._is_open.any():
            place = np.where(self._is_open, promise, -1).argmax()
            self._is_open[place] = False
            yield int(self._rows[place])

    def visit(self, row: int) -> None:
        self._posterior.visit(self._places[row])


class Guide:
    """Proposes the points of one search, from its results so far and from those of related searches.

    kernels: if it is told of trials' compiles, the search prefers configs whose kernel is already built.
    trials: how many points will be asked for in all, where that is known.
    """

    def __init__(self, branches: Sequence[Branch], seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)
        self.domain = Domain(branches, self._rng)
        self.kernels = BuiltKernels()
        self.trials: int | None = None
        self._features = FeatureEncoder(self.domain)
        self._encoded_rows: Array = np.empty((0, len(self._features.groups)))
        self._spent: set[int] = set()  # rows of domain.points that were tried, or equal something tried
        self._identities: set[Hashable] = set()
        self.learn_from([])

    def learn_from(self, related: Sequence[tuple[float, Results]]) -> None:
        """Results of other searches, each with its distance from this one."""
        with _thread_pools().limit(limits=1):
            self._related = RelatedSearches(self.domain, self._features, related)
        self._failures = FailureModel(self._features, related)
        self._openers = self._related.openers()
        own, borrowed = self._features.groups, self._related.prior_weights
        groups = np.r_[own, len(self._features.prior_weights) + np.arange(len(borrowed))]
        self._model = GaussianProcess(groups, np.r_[self._related.feature_weights, borrowed])
        self._fitted_at = 0
        self._shortlist: Shortlist | None = None
        self._listed_for = (0, 0)

    def propose(self, results: Results, pending: Sequence[Point]) -> Point | None:
        """A legal point unlike any tried or pending, or None. Lower results are better, and a failure is infinite."""
        state = self._state(results, pending)
        for row in {*state.good.tolist(), *state.failed.tolist(), *state.pending.tolist()} - self._spent:
            self._take(row)
            self._shortlist = None
        while self._openers:
            if self._take(self.domain.row_of(opener := self._openers.pop(0))):
                return opener
        for row in state.good[:_LEADERS]:
            self.domain.grow_around(self.domain.point(row))
        while len(self._spent) < len(self.domain.points) or self.domain.grow():
            with _thread_pools().limit(limits=1):  # the other cores are compiling
                if (chosen := self._choose(state)) is not None:
                    return self.domain.point(chosen)
        return None

    def _state(self, results: Results, pending: Sequence[Point]) -> SearchState:
        rows = np.array([self.domain.row_of(point) for point, _ in results], dtype=int)
        values = np.array([value for _, value in results])
        good = np.argsort(values, kind="stable")[: np.count_nonzero(values < math.inf)]
        good = good[values[good] > -math.inf]
        waiting = np.array([self.domain.row_of(point) for point in pending], dtype=int)
        return SearchState(rows[good], values[good], np.delete(rows, good), waiting)

    def _take(self, row: int) -> bool:
        """Mark a row as tried. False if it would run the same thing as one that was taken before."""
        self._spent.add(row)
        count = len(self._identities)
        self._identities.add(self.domain.identity(self.domain.point(row)))
        return len(self._identities) > count

    def _choose(self, state: SearchState) -> int | None:
        values = state.values
        is_flat = not len(values) or values[0] == values[-1] or not len(self._features.groups)
        if is_flat or len(values) + len(state.failed) < _RANDOM_STARTS:
            self._shortlist = None
            return next(filter(self._take, self._blind(state).tolist()), None)
        # A domain that does not fit a shortlist whole is listed anew around each new leader.
        size = len(self.domain.points)
        listing_for = size, state.good[0] if size > _MOST_SCORED else 0
        is_due = len(values) > self._fitted_at * _REFIT_GROWTH
        if is_due:
            self._fitted_at = len(values)
            known = np.hstack([self._encoded()[state.good], self._related.hints[state.good]])
            self._model.fit(known, state.targets)
        if is_due or not self._shortlist or self._shortlist.is_used_up or listing_for != self._listed_for:
            self._shortlist, self._listed_for = self._new_shortlist(state), listing_for
        turn = turn_for(state.count, self.trials, is_warm=self._related.prior_weights.size > 0)
        rows = self._shortlist.best_first(state, self._failures, self.kernels, turn)
        row = next(filter(self._take, rows), None)
        if row is not None:
            self._shortlist.visit(row)
        return row

    def _new_shortlist(self, state: SearchState) -> Shortlist:
        points, rows = self.domain.points, self._open_rows()
        if len(rows) > _MOST_SCORED:  # those that are built or nearest to a leader, and a random share of the rest
            open_points = points[rows]
            changes = np.min([(open_points != leader).sum(1) for leader in points[state.good[:_LEADERS]]], axis=0)
            if self.kernels.built:
                changes -= 2 * KernelGroups(open_points, self.kernels.run_time).shared_with(
                    np.array(self.kernels.built)
                )
            changes[: _MOST_SCORED // 3] = 0
            rows = rows[np.argsort(changes, kind="stable")[:_MOST_SCORED]]
        good = state.good[thinned(len(state.good), _MOST_OBSERVED)]
        visited = np.unique(np.r_[good, state.failed[-_MOST_FAILURES:], state.pending])
        return Shortlist(np.r_[visited, rows], len(visited), points, self._encoded(), self._related.hints, self._model)

    def _encoded(self) -> Array:
        """The features of each row of the domain's points."""
        if len(new := self.domain.points[len(self._encoded_rows) :]):
            self._encoded_rows = np.vstack([self._encoded_rows, self._features.of(new)])
        return self._encoded_rows

    def _open_rows(self) -> Rows:
        is_open = np.ones(len(self.domain.points), dtype=bool)
        is_open[list(self._spent)] = False
        return self._rng.permutation(np.flatnonzero(is_open))

    def _blind(self, state: SearchState) -> Rows:
        """With no times to learn from yet: what related searches liked, else any point of any branch."""
        rows = self._open_rows()
        if self._related.prior_weights.size:
            promise = self._related.blend(self._related.hints[rows])
            return rows[np.argsort(promise + self._rng.normal(0, 0.3, len(rows)), kind="stable")]
        branches = self.domain.points[rows, 0]
        return rows[branches == self._rng.choice(np.unique(branches))]
