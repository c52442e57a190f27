"""Our default Optuna sampler."""

import math
from collections.abc import Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autotune.search.domain import Branch, Params, Point
from autotune.search.guide import Guide

BRANCH = "variant"


class Exhausted(Exception):
    """Every legal config has been proposed."""


def param_name(branch: Branch, name: str) -> str:
    """Optuna wants one set of choices for a name, and two variants may give a parameter different values."""
    return f"{branch.name}/{name}"


class GuidedSampler(BaseSampler):
    """A Gaussian process over the legal configs of several variants. It never proposes one twice.

    Failed, pruned and infinite trials count as the worst results, and running ones spread a batch out.
    Asking for more configs than there are raises `Exhausted`.
    """

    def __init__(self, branches: Sequence[Branch], seed: int | None = None) -> None:
        self._branches = branches
        self._guide = Guide(branches, seed)
        self._fallback = RandomSampler(seed)
        self._points: dict[int, Point] = {}
        self._distributions: dict[str, BaseDistribution] = {
            BRANCH: CategoricalDistribution([branch.name for branch in branches])
        }
        for branch in branches:
            for name, values in branch.params.items():
                self._distributions[param_name(branch, name)] = CategoricalDistribution(values)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> Params:
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        results, pending = [], []
        for other in study.get_trials(deepcopy=False):
            if other.number == trial.number or (point := self._point(other)) is None:
                continue
            if other.state.is_finished():
                failed = other.state != TrialState.COMPLETE or other.value is None
                results.append((point, math.inf if failed else sign * other.values[0]))
            else:
                pending.append(point)
        chosen = self._guide.propose(results, pending)
        if chosen is None:
            raise Exhausted
        self._points[trial.number] = chosen
        branch = self._branches[chosen[0]]
        params = self._guide.domain.decode(chosen)
        return {BRANCH: branch.name} | {param_name(branch, name): value for name, value in params.items()}

    def _point(self, trial: FrozenTrial) -> Point | None:
        if trial.number not in self._points:
            for number, branch in enumerate(self._branches):
                names = {name: param_name(branch, name) for name in branch.params}
                if trial.params.get(BRANCH) == branch.name and all(key in trial.params for key in names.values()):
                    params = {name: trial.params[key] for name, key in names.items()}
                    self._points[trial.number] = self._guide.domain.encode(number, params)
        return self._points.get(trial.number)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._fallback.sample_independent(study, trial, param_name, param_distribution)
