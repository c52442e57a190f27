"""`GuidedSampler`, the default search, behind Optuna's interface for samplers."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from optuna import Study, TrialPruned
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.search_space import IntersectionSearchSpace
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from autotune.core.optuna_study import VARIANT_PARAM
from autotune.search.domain import Branch, Params, Point, nearest_choice
from autotune.search.guide import Guide

_MOST_LEVELS = 64


class Exhausted(TrialPruned):
    """Every legal config has been proposed. `study.optimize` stops by itself."""


class GuidedSampler(BaseSampler):
    """A Gaussian process over the legal configs of a discrete space. It never proposes one twice.

    space: each parameter's values, or its distribution. Without it, the space is learned from the first finished
        trial, which is drawn at random and is not checked by `legal`. A range counts as at most 64 even levels.
    legal: `legal(params)` says whether a config may be proposed.

    Failed, pruned and infinite trials teach it where not to look, and running ones spread a batch out.
    """

    def __init__(
        self,
        space: Mapping[str, Sequence[Any] | BaseDistribution] | None = None,
        legal: Callable[[Params], bool] | None = None,
        seed: int | None = None,
    ) -> None:
        self._legal, self._seed = legal, seed
        self._fallback = RandomSampler(seed)
        self._learned = None if space else IntersectionSearchSpace()
        self._distributions = {
            name: values if isinstance(values, BaseDistribution) else CategoricalDistribution(values)
            for name, values in (space or {}).items()
        }
        self._guide: Guide | None = None
        self._points: dict[int, Point] = {}

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        if self._learned and (found := self._learned.calculate(study)) != self._distributions:
            self._distributions, self._guide, self._points = found, None, {}
        return self._distributions

    @property
    def guide(self) -> Guide:
        if self._guide is None:
            self._guide = Guide(self._branches(), self._seed)
        return self._guide

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> Params:
        if not search_space:
            return {}
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        results, pending = [], []
        for other in study.get_trials(deepcopy=False):
            point = self._points.get(other.number) or self._point(other.params)
            if other.number == trial.number or point is None:
                continue
            self._points[other.number] = point
            if other.state.is_finished():
                results.append((point, sign * other.values[0] if other.state == TrialState.COMPLETE else math.inf))
            else:
                pending.append(point)
        chosen = self.guide.propose(results, pending)
        if chosen is None:
            with contextlib.suppress(RuntimeError):  # outside `optimize` there is nothing to stop
                study.stop()
            raise Exhausted("every legal config has been proposed")
        self._points[trial.number] = chosen
        return self._params(chosen)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._fallback.sample_independent(study, trial, param_name, param_distribution)

    def for_variants(self, branches: Sequence[Branch]) -> "VariantSampler":
        """A new sampler with this one's seed and `legal` rule, for a task's variants. It serves one study."""

        def narrowed(branch: Branch) -> Branch:
            return replace(branch, settle=lambda params: branch.settle(params) if self._admits(params) else None)

        return VariantSampler([narrowed(branch) for branch in branches], self._seed)

    def _admits(self, params: Params) -> bool:
        return not self._legal or self._legal(params)

    def _branches(self) -> Sequence[Branch]:
        values = {name: _levels(distribution) for name, distribution in self._distributions.items()}
        return [Branch("", values, lambda params: params if self._admits(params) else None)]

    def _point(self, params: Params) -> Point | None:
        values = self.guide.domain.branches[0].params
        if not values.keys() <= params.keys():
            return None
        return self.guide.domain.encode(0, {name: nearest_choice(params[name], values[name]) for name in values})

    def _params(self, point: Point) -> Params:
        return self.guide.domain.decode(point)


def _levels(distribution: BaseDistribution) -> Sequence[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    levels = (np.geomspace if distribution.log else np.linspace)(low, high, _MOST_LEVELS)
    if step:
        levels = low + np.round((levels - low) / step) * step
    return (
        np.unique(levels.clip(low, high)).astype(int if isinstance(distribution, IntDistribution) else float).tolist()
    )


def param_names(branches: Sequence[Branch]) -> dict[tuple[str, str], str]:
    """Optuna's name for each variant's parameter: its own, unless variants give it different values.

    Optuna wants one set of choices for a name, so then it is VARIANT/NAME.
    """
    choices: dict[str, set[str]] = {VARIANT_PARAM: {""}}
    for branch in branches:
        for key, values in branch.params.items():
            choices.setdefault(key, set()).add(repr(values))
    return {(b.name, key): key if len(choices[key]) == 1 else f"{b.name}/{key}" for b in branches for key in b.params}


class VariantSampler(GuidedSampler):
    """A `GuidedSampler` over several variants. A trial suggests `variant`, and then that variant's parameters."""

    def __init__(self, branches: Sequence[Branch], seed: int | None) -> None:
        self._variants, self._names = branches, param_names(branches)
        choices = {self._names[b.name, key]: values for b in branches for key, values in b.params.items()}
        super().__init__({VARIANT_PARAM: [branch.name for branch in branches], **choices}, seed=seed)

    def _branches(self) -> Sequence[Branch]:
        return self._variants

    def _point(self, params: Params) -> Point | None:
        for number, branch in enumerate(self._variants):
            if params.get(VARIANT_PARAM) == branch.name:
                own = {key: params[self._names[branch.name, key]] for key in branch.params}
                return self.guide.domain.encode(number, own)
        return None

    def _params(self, point: Point) -> Params:
        name, params = self._variants[point[0]].name, self.guide.domain.decode(point)
        return {VARIANT_PARAM: name} | {self._names[name, key]: value for key, value in params.items()}
