"""Learning from results that are sums over shapes, as the logarithm of a geometric mean is."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist

from autotune.records import Config, Shape, encode_config
from autotune.search.model import Array

Choice = Mapping[Shape, Config]  # a config for each of some shapes

NOISE = 0.01  # of a logarithm of time, from one result to the next
_REACH = 8.0  # the distance, in doublings, over which a config says much about another
_OTHER_WORD = 0.4  # as far as this many doublings
# The results choose among these: how much times vary, and how much of that is common to all shapes.
_SPREADS, _SHARES = (0.15, 0.3, 0.6, 1.2), (0.3, 0.6, 0.85)
_ANY_LEVEL = 100.0  # the variance of a shape's level, of which nothing is assumed
_BOLDNESS = 1.4  # standard deviations


@dataclass(frozen=True)
class LogTime:
    """One result: the mean of the logarithms of the times of some shapes. Only those of one kind are comparable."""

    kind: str
    choice: Choice
    value: float
    noise: float = NOISE


class SumModel:
    """A Gaussian process over the logarithm of each shape's time, fitted to results for one shape or for many.

    Part of what a value does is common to all shapes, which is what lets a few sums teach anything. Each kind of result
    has a level of its own for each shape, so it tells only of differences within that kind.

    names: every parameter that a config may have, with the name under which shapes have it in common.
    """

    def __init__(self, shapes: Sequence[Shape], results: Sequence[LogTime], names: Mapping[str, str]) -> None:
        self._names, self._shapes = names, {shape: number for number, shape in enumerate(shapes)}
        self._columns = {name: number for number, name in enumerate(dict.fromkeys(names.values()))}
        self._words: dict[str, int] = {}
        self._rows: dict[tuple[int, str], Array] = {}
        self._points, weights = self._weighed([result.choice for result in results])
        self._weights = weights = weights / weights.sum(1, keepdims=True)
        by_shape = weights @ (self._points[:, :1] == np.arange(len(shapes)))
        kinds = np.array([result.kind for result in results])
        fixed = _ANY_LEVEL * (by_shape @ by_shape.T) * (kinds[:, None] == kinds)
        fixed += np.diag([result.noise**2 for result in results])
        values = np.array([result.value for result in results])
        parts = [weights @ part @ weights.T for part in self._likeness(self._points, self._points)]

        def fitted(spread: float, share: float) -> tuple[float, Array, Array]:
            factor = np.linalg.cholesky(fixed + spread**2 * (share * parts[0] + (1 - share) * parts[1]))
            white = linalg.solve_triangular(factor, values, lower=True, check_finite=False)
            surprise = math.log(spread / 0.5) ** 2 + white @ white / 2 + np.log(np.diag(factor)).sum()
            return surprise, factor, white

        fits = {each: fitted(*each) for each in itertools.product(_SPREADS, _SHARES)}
        (self._spread, self._share), (_, self._factor, self._white) = min(fits.items(), key=lambda fit: fit[1][0])

    def _row(self, shape: Shape, config: Config) -> Array:
        """The shape's number; each parameter as a size; and each as a word."""
        key = self._shapes[shape], encode_config(config)
        if key not in self._rows:
            sizes, words = np.zeros((2, len(self._columns)))
            for name, value in config.items():
                column = self._columns[self._names[name]]
                if isinstance(value, int | float):
                    sizes[column] = math.log2(value) if value > 0 else -1
                else:
                    words[column] = self._words.setdefault(repr(value), len(self._words) + 1)
            self._rows[key] = np.concatenate([key[:1], sizes, words])
        return self._rows[key]

    def _weighed(self, choices: Sequence[Choice]) -> tuple[Array, Array]:
        """The distinct points of some choices, and which of them each choice has."""
        places: dict[tuple[Shape, int], int] = {}
        rows, has = list[Array](), list[tuple[int, int]]()
        for number, choice in enumerate(choices):
            for shape, config in choice.items():
                if (place := places.setdefault((shape, id(config)), len(rows))) == len(rows):
                    rows.append(self._row(shape, config))
                has.append((number, place))
        weights = np.zeros((len(choices), len(rows)))
        weights[tuple(zip(*has, strict=True))] = 1
        return np.array(rows), weights

    def _likeness(self, a: Array, b: Array) -> tuple[Array, Array]:
        """In what all shapes have in common, and in what is each one's own."""
        count = len(self._columns)
        sizes, words = slice(1, 1 + count), slice(1 + count, None)
        distance = cdist(a[:, sizes], b[:, sizes], "cityblock")
        distance += _OTHER_WORD * count * cdist(a[:, words], b[:, words], "hamming")
        common = np.exp(-distance / _REACH)
        return common, common * (a[:, :1] == b[:, 0])

    def _covariance(self, a: Array, b: Array) -> Array:
        common, own = self._likeness(a, b)
        return self._spread**2 * (self._share * common + (1 - self._share) * own)

    def against(self, base: Choice, choices: Sequence[Choice]) -> tuple[Array, Array]:
        """The logarithm of each choice's geometric mean over that of `base`, and its standard deviation."""
        points, weights = self._weighed([base, *choices])
        weights = (weights[1:] - weights[0]) / len(base)
        with_results = self._weights @ self._covariance(self._points, points) @ weights.T
        white = linalg.solve_triangular(self._factor, with_results, lower=True, check_finite=False)
        prior = ((weights @ self._covariance(points, points)) * weights).sum(1)
        return self._white @ white, np.sqrt(np.maximum(prior - (white * white).sum(0), 0))

    def best_of(self, choices: Sequence[Choice]) -> Choice:
        return choices[int(self.against(choices[0], choices)[0].argmin())]

    def by_promise(self, best: Choice, choices: Sequence[Choice]) -> list[Choice]:
        """First the one that could beat `best` by most. So it is either likely to be good, or will teach much."""
        mean, doubt = self.against(best, choices)
        return [choices[index] for index in np.argsort(mean - _BOLDNESS * doubt, kind="stable")]
