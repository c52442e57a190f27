"""Choosing the next point from the results so far, and from those of related searches."""

import math
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from autotune.search.domain import Branch, Domain, Point, Results
from autotune.search.failures import Failures
from autotune.search.features import Features
from autotune.search.kernels import BuiltKernels
from autotune.search.model import Array, Model, Rows, thinned
from autotune.search.shortlist import Kernels, Progress, Shortlist, turn_for
from autotune.search.transfer import Transfer

_RANDOM_STARTS = 4
_MOST_SCORED = 3000
_MOST_OBSERVED = 240
_MOST_FAILURES = 100
_LEADERS = 4
_REFIT_GROWTH = 1.2

_thread_pools = cache(ThreadpoolController)


class Guide:
    """kernels: told of the trials whose compiles count, it steers the search toward kernels that are built.

    trials: how many points will be asked for in all, where that is known.
    """

    def __init__(self, branches: Sequence[Branch], seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)
        self.domain = Domain(branches, self._rng)
        self.kernels = BuiltKernels()
        self.trials: int | None = None
        self._features = Features(self.domain)
        self._encoded_rows: Array = np.empty((0, len(self._features.groups)))
        self._spent: set[int] = set()  # rows of domain.points that were tried, or equal something tried
        self._identities: set[Hashable] = set()
        self.learn_from([])

    def learn_from(self, related: Sequence[tuple[float, Results]]) -> None:
        """Results of other searches, each with its distance from this one."""
        with _thread_pools().limit(limits=1):
            self._transfer = Transfer(self.domain, self._features, related)
        self._failures = Failures(self._features, related)
        self._openers = self._transfer.openers()
        own, borrowed = self._features.groups, self._transfer.prior_weights
        groups = np.r_[own, len(self._features.prior_weights) + np.arange(len(borrowed))]
        self._model = Model(groups, np.r_[self._features.prior_weights, borrowed])
        self._fitted_at = 0
        self._shortlist: Shortlist | None = None
        self._listed_for = (0, 0)

    def propose(self, results: Results, pending: Sequence[Point]) -> Point | None:
        """A legal point unlike any tried or pending, or None. Lower results are better, and a failure is infinite."""
        progress = self._progress(results, pending)
        for row in {*progress.good.tolist(), *progress.failed.tolist(), *progress.pending.tolist()} - self._spent:
            self._take(row)
            self._shortlist = None
        while self._openers:
            if self._take(self.domain.row_of(opener := self._openers.pop(0))):
                return opener
        for row in progress.good[:_LEADERS]:
            self.domain.grow_around(self.domain.point(row))
        while len(self._spent) < len(self.domain.points) or self.domain.grow():
            with _thread_pools().limit(limits=1):  # the other cores are compiling
                if (chosen := self._choose(progress)) is not None:
                    return self.domain.point(chosen)
        return None

    def _progress(self, results: Results, pending: Sequence[Point]) -> Progress:
        rows = np.array([self.domain.row_of(point) for point, _ in results], dtype=int)
        values = np.array([value for _, value in results])
        good = np.argsort(values, kind="stable")[: np.count_nonzero(values < math.inf)]
        good = good[values[good] > -math.inf]
        waiting = np.array([self.domain.row_of(point) for point in pending], dtype=int)
        return Progress(rows[good], values[good], np.delete(rows, good), waiting)

    def _take(self, row: int) -> bool:
        """False if it equals a point that was taken before."""
        self._spent.add(row)
        count = len(self._identities)
        self._identities.add(self.domain.identity(self.domain.point(row)))
        return len(self._identities) > count

    def _choose(self, progress: Progress) -> int | None:
        values = progress.values
        is_flat = not len(values) or values[0] == values[-1] or not len(self._features.groups)
        if is_flat or len(values) + len(progress.failed) < _RANDOM_STARTS:
            self._shortlist = None
            return next(filter(self._take, self._blind(progress).tolist()), None)
        # A domain that does not fit a shortlist whole is listed anew around each new leader.
        size = len(self.domain.points)
        listing_for = size, progress.good[0] if size > _MOST_SCORED else 0
        is_due = len(values) > self._fitted_at * _REFIT_GROWTH
        if is_due:
            self._fitted_at = len(values)
            known = np.hstack([self._encoded()[progress.good], self._transfer.hints[progress.good]])
            self._model.fit(known, progress.targets)
        if is_due or not self._shortlist or self._shortlist.is_used_up or listing_for != self._listed_for:
            self._shortlist, self._listed_for = self._new_shortlist(progress), listing_for
        turn = turn_for(progress.count, self.trials, is_warm=self._transfer.prior_weights.size > 0)
        rows = self._shortlist.best_first(progress, self._failures, self.kernels, turn)
        row = next(filter(self._take, rows), None)
        if row is not None:
            self._shortlist.visit(row)
        return row

    def _new_shortlist(self, progress: Progress) -> Shortlist:
        points, rows = self.domain.points, self._open_rows()
        if len(rows) > _MOST_SCORED:  # those that are built or nearest to a leader, and a random share of the rest
            open_points = points[rows]
            changes = np.min([(open_points != leader).sum(1) for leader in points[progress.good[:_LEADERS]]], axis=0)
            if self.kernels.built:
                changes -= 2 * Kernels(open_points, self.kernels.run_time).shared_with(np.array(self.kernels.built))
            changes[: _MOST_SCORED // 3] = 0
            rows = rows[np.argsort(changes, kind="stable")[:_MOST_SCORED]]
        good = progress.good[thinned(len(progress.good), _MOST_OBSERVED)]
        visited = np.unique(np.r_[good, progress.failed[-_MOST_FAILURES:], progress.pending])
        return Shortlist(np.r_[visited, rows], len(visited), points, self._encoded(), self._transfer.hints, self._model)

    def _encoded(self) -> Array:
        """The features of each row of the domain's points."""
        if len(new := self.domain.points[len(self._encoded_rows) :]):
            self._encoded_rows = np.vstack([self._encoded_rows, self._features.of(new)])
        return self._encoded_rows

    def _open_rows(self) -> Rows:
        is_open = np.ones(len(self.domain.points), dtype=bool)
        is_open[list(self._spent)] = False
        return self._rng.permutation(np.flatnonzero(is_open))

    def _blind(self, progress: Progress) -> Rows:
        """With no times to learn from yet: what related searches liked, else any point of any branch."""
        rows = self._open_rows()
        if self._transfer.prior_weights.size:
            promise = self._transfer.blend(self._transfer.hints[rows])
            return rows[np.argsort(promise + self._rng.normal(0, 0.3, len(rows)), kind="stable")]
        branches = self.domain.points[rows, 0]
        return rows[branches == self._rng.choice(np.unique(branches))]
