"""The surrogate models of a search: of a config's speed, of its chance to work, and of related searches."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

from autotune.search.domain import Domain, FeatureEncoder, Point, Points, Results

Array = NDArray[np.floating]
Rows = NDArray[np.intp]

_PRIOR_WIDTH = 0.8  # of each log weight
_NOISE_PRIOR = 0.01
_FIT_STEPS = 8
_MOST_FITTED = 120
_LOG_SHARE = 0.6
_LOG_FLOOR = 0.1
# In the model of failures, how large each kind of term's weight is expected to be.
_SIZE_WIDTH = 12.0
_PAIR_WIDTH = 5.0
_CHOICE_WIDTH = 1.5
_MOST_PAIRED = 10
_NEWTON_STEPS = 6
_MOST_BORROWED = 150  # results of each related search

_HINT_WEIGHT = 0.25
_OPENERS_FROM_EACH = 2
_LEADERS_TRIED = 60
_MOST_MODELLED = 200


def scores_of(values: Array) -> Array:
    """Sorted results on a scale that spreads the best out, and on which very slow ones don't drown the rest.

    Ranks alone would hide how hopeless a region is, so times also count by their ratios.
    """
    ranks = (np.searchsorted(values, values, "left") + np.searchsorted(values, values, "right")) / 2
    scores = special.ndtri(ranks / len(values))
    if 0 < values[0] < values[-1]:
        logs = np.log(np.log(values / values[0]) + _LOG_FLOOR)
        scores = (1 - _LOG_SHARE) * scores + _LOG_SHARE * logs / (logs.std() + 1e-12)
    return scores - scores.mean()


def thinned(count: int, most: int) -> Rows:
    """The indices of at most `most` sorted results: the best ones, and an even spread of the rest."""
    half = most // 2
    return np.arange(count) if count <= most else np.r_[:half, np.linspace(half, count - 1, half).astype(int)]


def _likeness(a: Array, b: Array) -> Array:
    """A Cauchy kernel between rows. Its long tail carries one parameter's effect over to far parts of the space."""
    divisor = a @ (-2 * b.T)
    divisor += 1 + np.einsum("ij,ij->i", a, a)[:, None]
    divisor += np.einsum("ij,ij->i", b, b)
    return np.reciprocal(divisor, out=divisor)


def _solve(matrix: Array, right: Array) -> Array:
    return linalg.cho_solve(linalg.cho_factor(matrix, check_finite=False), right, check_finite=False)


class GaussianProcess:
    """A Gaussian process from a config's features to its score, which learns a weight for each group of features."""

    def __init__(self, groups: NDArray[np.int_], prior_weights: Array) -> None:
        self._groups = groups
        self._prior = np.log(np.append(prior_weights, _NOISE_PRIOR))
        self._log_weights = self._prior.copy()  # one for each group of features, then the noise

    @property
    def noise(self) -> float:
        return float(np.exp(self._log_weights[-1]))

    @property
    def weights(self) -> Array:
        return np.exp(self._log_weights[:-1])

    def scaled(self, features: Array) -> Array:
        return features * np.exp(self._log_weights[self._groups] / 2)

    def fit(self, features: Array, targets: Array) -> None:
        """Learn which parameters matter: the most probable weights, with the signal's variance profiled out."""
        kept = thinned(len(targets), _MOST_FITTED)
        features, targets, count = features[kept], targets[kept], len(kept)

        def loss(log_weights: Array) -> tuple[float, Array]:
            self._log_weights = log_weights
            x = self.scaled(features)
            kernel = _likeness(x, x)
            factor = linalg.cho_factor(kernel + self.noise * np.eye(count), lower=True, check_finite=False)
            inverse = linalg.cho_solve(factor, np.eye(count), check_finite=False)
            alpha = inverse @ targets
            variance = targets @ alpha / count + 1e-12
            by_kernel = (inverse - np.outer(alpha, alpha) / variance) / 2
            by_distance = -by_kernel * kernel * kernel
            by_feature = 2 * (by_distance.sum(1) @ (x * x) - (x * (by_distance @ x)).sum(0))
            gradient = np.append(np.bincount(self._groups, by_feature), self.noise * np.trace(by_kernel))
            surprise = (log_weights - self._prior) / _PRIOR_WIDTH
            value = count / 2 * np.log(variance) + np.log(np.diag(factor[0])).sum() + surprise @ surprise / 2
            return value, gradient + surprise / _PRIOR_WIDTH

        bounds = [(-7, 3)] * len(self._prior)
        options = {"maxfun": _FIT_STEPS}
        self._log_weights = optimize.minimize(loss, self._log_weights, jac=True, bounds=bounds, options=options).x

    def predictor(self, features: Array, targets: Array) -> Callable[[Array], Array]:
        x = self.scaled(features)
        alpha = _solve(_likeness(x, x) + self.noise * np.eye(len(x)), targets)
        return lambda others: _likeness(self.scaled(others), x) @ alpha


class Posterior:
    """The Gaussian process's predictions for a fixed pool of points, updated as they are visited one by one.

    The first `visited` of the pool are visited already, and there is `room` for more. A visit removes a point's
    uncertainty before its result is known, which spreads a batch out. It does so even if the point fails, which keeps
    the search from returning.
    """

    def __init__(self, model: GaussianProcess, features: Array, visited: int, room: int) -> None:
        self._noise, self._pool = model.noise, model.scaled(features).astype(np.float32)
        self._turns, self._count = np.arange(len(features)), visited  # when each point was visited
        self._kernel, self._white = np.empty((2, visited + room, len(features)), dtype=np.float32)
        self._kernel[:visited] = _likeness(self._pool[:visited], self._pool)
        factor = np.linalg.cholesky(self._kernel[:visited, :visited] + self._noise * np.eye(visited))
        whiten = linalg.solve_triangular(factor, np.eye(visited), lower=True, check_finite=False)
        self._white[:visited] = whiten.astype(np.float32) @ self._kernel[:visited]
        self._doubt = 1 - np.einsum("ij,ij->j", self._white[:visited], self._white[:visited])

    @property
    def is_full(self) -> bool:
        return self._count == len(self._kernel)

    def visit(self, place: int) -> None:
        count, white = self._count, self._white
        self._kernel[count] = _likeness(self._pool[place, None], self._pool)
        white[count] = self._kernel[count] - white[:count, place] @ white[:count]
        white[count] /= np.sqrt(max(self._doubt[place], 0) + self._noise)
        self._doubt -= white[count] ** 2
        self._turns[place] = count
        self._count += 1

    def expected_gain(self, places: Rows, targets: Array, bar: float, boldness: float) -> Array:
        """Each point's expected improvement on `bar`, given the targets at `places`. `boldness` scales uncertainty."""
        turns = self._turns[places]
        alpha = _solve(self._kernel[turns[:, None], places] + self._noise * np.eye(len(places)), targets)
        weights = np.zeros(self._count, dtype=np.float32)
        weights[turns] = alpha
        variance = float(targets @ alpha / len(places) + 1e-12)
        # What the model calls noise is mostly real, if erratic, so a config may win by it.
        deviation = boldness * np.sqrt(variance * (np.maximum(self._doubt, 0) + self._noise))
        z = np.maximum((bar - weights @ self._kernel[: self._count]) / deviation, -9)
        return deviation * (z * special.ndtr(z) + np.exp(-z * z / 2) / (2 * np.pi) ** 0.5)


class FailureModel:
    """A logistic regression for the chance that a config works, learned apart from its speed.

    The fastest configs often lie just inside a limit, such as that of shared memory. A model of speed that took
    failures for slow results would shun that edge. Such limits bound products of sizes, which are nearly straight lines
    in the logarithms that the features hold, so a few failures are enough to find them.

    related: other searches, each with its distance. They count for less, since limits differ between devices.
    """

    def __init__(self, features: FeatureEncoder, related: Sequence[tuple[float, Results]]) -> None:
        self._sizes = features.size_columns
        self._pairs = np.array([*itertools.combinations(self._sizes[:_MOST_PAIRED], 2)], dtype=int).reshape(-1, 2).T
        widths = np.full(len(features.groups), _CHOICE_WIDTH)
        widths[self._sizes] = _SIZE_WIDTH
        self._widths = np.r_[widths, [_PAIR_WIDTH] * self._pairs.shape[1], _SIZE_WIDTH]
        self._weights = np.zeros(len(self._widths))
        self._borrowed = [
            (
                self.terms(features.of(np.array([point for point, _ in some]))),
                np.array([value < math.inf for _, value in some]),
                np.full(len(some), 1 / (2 + gap)),
            )
            for gap, results in related
            if (some := results[:: 1 + len(results) // _MOST_BORROWED])
        ]
        self.seen_elsewhere = not all(worked.all() for _, worked, _ in self._borrowed)

    def terms(self, features: Array) -> Array:
        """The regression's inputs for some points' features."""
        centred = features.copy()
        centred[:, self._sizes] -= 0.5
        larger = np.abs(centred[:, self._pairs[0]] - centred[:, self._pairs[1]]) / 2  # a sum follows its larger part
        return np.hstack([centred, larger, np.ones((len(features), 1))]) * self._widths

    def fit(self, good: Array, failed: Array) -> None:
        """Fit to the terms of this search's results. It starts from the last fit, so one step is mostly enough."""
        own = (
            np.vstack([good, failed]),
            np.arange(len(good) + len(failed)) < len(good),
            np.ones(len(good) + len(failed)),
        )
        terms, worked, trust = map(np.concatenate, zip(own, *self._borrowed, strict=True))
        for _ in range(_NEWTON_STEPS):
            chance = self.chance(terms)
            slope = terms.T @ (trust * (worked - chance)) - self._weights
            curve = (terms.T * (trust * np.maximum(chance * (1 - chance), 0.01))) @ terms + np.eye(len(slope))
            step = np.linalg.solve(curve, slope)
            self._weights += step / max(1, np.linalg.norm(step))
            if step @ slope < 0.05:
                return

    def chance(self, terms: Array) -> Array:
        return special.expit(terms @ self._weights)


class RelatedSearches:
    """Transfer learning from the searches of other shapes or devices.

    Each gets a Gaussian process of its own. Its predicted score for a point, called a *hint*, becomes one more feature
    of this search's model.

    feature_weights: how much each group of features mattered to them, which holds even if the best values differ.
    """

    def __init__(self, domain: Domain, features: FeatureEncoder, related: Sequence[tuple[float, Results]]) -> None:
        self._domain, self._features = domain, features
        good = [(gap, sorted((r for r in results if r[1] < np.inf), key=lambda r: r[1])) for gap, results in related]
        related = [(gap, results) for gap, results in good if results]
        self._leaders = [[point for point, _ in results[:_LEADERS_TRIED]] for _, results in related]
        self._predictors = []
        trust, weights = [], []
        for gap, results in related if len(features.groups) else ():
            kept = thinned(len(results), _MOST_MODELLED)
            known = features.of(np.array([results[i][0] for i in kept]))
            targets = scores_of(np.array([value for _, value in results]))[kept]
            model = GaussianProcess(features.groups, features.prior_weights)
            model.fit(known, targets)
            self._predictors.append(model.predictor(known, targets))
            weights.append(model.weights)
            trust.append(1 / (1 + gap) ** 2)
        self._trust = np.array(trust) / (sum(trust) or 1)
        self.prior_weights = _HINT_WEIGHT * self._trust
        self.feature_weights = np.exp(self._trust @ np.log(weights)) if weights else features.prior_weights
        self._hints = np.empty((0, len(trust)))

    def openers(self) -> list[Point]:
        """The best points of each related search that are legal here, the nearest search's first."""
        ranked: list[tuple[int, Point]] = []
        for leaders in self._leaders:
            legal = [settled for point in leaders if (settled := self._domain.settled(point))]
            ranked += enumerate(legal[:_OPENERS_FROM_EACH])
            for point in legal:  # in a sampled domain they would be missing, and their kernels may be built
                self._domain.row_of(point)
            for point in legal[:1]:
                self._domain.grow_around(point)
        return [point for _, point in sorted(ranked, key=lambda pair: pair[0])]

    def hints_for(self, points: Points) -> Array:
        features = self._features.of(points) if self._predictors else np.empty(0)
        return np.column_stack([np.empty((len(points), 0)), *(predict(features) for predict in self._predictors)])

    @property
    def hints(self) -> Array:
        """The hints for each row of the domain's points, with a column for each related search."""
        if len(new := self._domain.points[len(self._hints) :]):
            self._hints = np.vstack([self._hints, self.hints_for(new)])
        return self._hints

    def blend(self, hints: Array) -> Array:
        return hints @ self._trust
