"""What related searches say about a point: one predicted score from each, which the model takes as features."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.search.domain import Domain, Point, Results
from autotune.search.features import Features
from autotune.search.model import Array, Model, training_set

_HINT_WEIGHT = 0.15
_OPENERS_FROM_EACH = 2
_LEADERS_TRIED = 20


class Transfer:
    def __init__(self, domain: Domain, features: Features, related: Sequence[tuple[float, Results]]) -> None:
        self._domain, self._features = domain, features
        related = [(gap, sorted(results, key=lambda result: result[1])) for gap, results in related if results]
        self._leaders = [
            [point for point, value in results[:_LEADERS_TRIED] if value < np.inf] for _, results in related
        ]
        self._predictors = []
        trust = []
        for gap, results in related if len(features.groups) else ():
            observed, targets = training_set(results)
            model, known = Model(features.groups, features.prior_weights), features.of(observed)
            model.fit(known, targets)
            self._predictors.append(model.predictor(known, targets))
            trust.append(1 / (1 + gap) ** 2)
        self._trust = np.array(trust) / (sum(trust) or 1)
        self.prior_weights = _HINT_WEIGHT * self._trust
        self._hints = np.empty((0, len(trust)))

    def openers(self) -> list[Point]:
        """The best points of each related search that are legal here, the nearest search's first."""
        ranked: list[tuple[int, Point]] = []
        for leaders in self._leaders:
            legal = [settled for point in leaders if (settled := self._domain.settled(point))]
            ranked += enumerate(legal[:_OPENERS_FROM_EACH])
            for point in legal[:1]:
                self._domain.grow_around(point)
        return [point for _, point in sorted(ranked, key=lambda pair: pair[0])]

    def hints_for(self, points: NDArray[np.int32]) -> Array:
        features = self._features.of(points) if self._predictors else np.empty(0)
        return np.column_stack([np.empty((len(points), 0)), *(predict(features) for predict in self._predictors)])

    @property
    def hints(self) -> Array:
        """For each row of the domain's points."""
        if len(new := self._domain.points[len(self._hints) :]):
            self._hints = np.vstack([self._hints, self.hints_for(new)])
        return self._hints

    def blend(self, hints: Array) -> Array:
        return hints @ self._trust
