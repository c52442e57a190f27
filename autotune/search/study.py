"""One shape's search: an Optuna study in memory, which is asked for configs and told their trials."""

import math
import random
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import optuna
from optuna.trial import TrialState

from autotune.records import Candidate, Config, Shape, Status, Trial
from autotune.search.domain import Branch, Params
from autotune.search.listing import in_turn
from autotune.search.sampler import BRANCH, Exhausted, GuidedSampler, param_name
from autotune.spaces.space import Space

_TPE_ATTEMPTS = 20


def _choice(value: Any) -> Any:
    return repr(value) if isinstance(value, tuple) else value  # Optuna's choices are scalars


class _Variant:
    """A space at one shape, in the terms of both the tuner and Optuna."""

    def __init__(self, name: str, space: Space, shape: Shape) -> None:
        self.space, self._shape = space, shape
        self._values = {key: {_choice(value): value for value in values} for key, values in space.params.items()}
        choices = {key: tuple(values) for key, values in self._values.items()}
        self.branch = Branch(name, choices, self._settle, lambda params: space.identity(self._raw(params), shape))

    def _raw(self, params: Params) -> dict[str, Any]:
        return {key: values[params[key]] for key, values in self._values.items()}

    def config(self, params: Params) -> Config | None:
        return self.space.canonical(self._raw(params), self._shape)

    def _settle(self, params: Params) -> Params | None:
        config = self.config(params)
        return (
            None
            if config is None
            else {
                key: _choice(config[key]) if key in config else values[0] for key, values in self.branch.params.items()
            }
        )

    def params(self, config: Config) -> Params:
        """A value that the space does not list, as an imported config may have, counts as the nearest listed one."""
        return {key: _nearest(_choice(config.get(key)), list(values)) for key, values in self._values.items()}


def _nearest(value: Any, choices: list[Any]) -> Any:
    if value in choices:
        return choices[choices.index(value)]
    numbers = [choice for choice in choices if isinstance(choice, int | float)]
    return min(numbers, key=lambda n: abs(n - value)) if numbers and isinstance(value, int | float) else choices[0]


class Search:
    """Whatever the sampler, `ask` never gives an illegal config, or one that equals a config already given."""

    def __init__(self, spaces: Mapping[str, Space], shape: Shape, sampler: str = "default", seed: int = 0) -> None:
        self._shape = shape
        self._variants = {name: _Variant(name, space, shape) for name, space in spaces.items()}
        self._seeds: deque[Candidate] = deque()
        self._taken: set[tuple[str, str]] = set()
        self._running: dict[Candidate, optuna.Trial] = {}
        self._listed = in_turn(spaces, shape, None if sampler == "grid" else random.Random(seed))
        self._attempts = {"default": _TPE_ATTEMPTS, "tpe": _TPE_ATTEMPTS}.get(sampler, 0)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self._make_sampler(sampler, seed))
        optuna.logging.set_verbosity(verbosity)

    def _make_sampler(self, name: str, seed: int) -> optuna.samplers.BaseSampler:
        if name == "default":
            return GuidedSampler([variant.branch for variant in self._variants.values()], seed)
        if name == "tpe":
            with warnings.catch_warnings(action="ignore"):
                return optuna.samplers.TPESampler(seed=seed, constant_liar=True, multivariate=False)
        return optuna.samplers.RandomSampler(seed)

    def try_first(self, candidates: Iterable[Candidate]) -> None:
        self._seeds.extend(candidates)

    def remember(self, trial: Trial) -> None:
        """Count a trial from an earlier run."""
        self.start(trial.candidate)
        self.tell(trial)

    def rule_out(self, candidates: Iterable[Candidate]) -> None:
        """Configs known not to compile. They steer the search like failed trials, and are never proposed."""
        for candidate in filter(self.is_new, candidates):
            self.remember(Trial(candidate.variant, candidate.config, Status.COMPILE_FAILED))

    def _identity(self, candidate: Candidate) -> tuple[str, str]:
        return candidate.variant, self._variants[candidate.variant].space.identity(candidate.config, self._shape)

    def is_new(self, candidate: Candidate) -> bool:
        return self._identity(candidate) not in self._taken

    def ask(self) -> Candidate | None:
        """None once every legal config has been given."""
        while self._seeds:
            if self.is_new(seed := self._seeds.popleft()):
                return self.start(seed)
        for _ in range(self._attempts):
            trial = self._study.ask()
            try:
                candidate = self._suggest(trial)
            except Exhausted:
                self._study.tell(trial, state=TrialState.FAIL)
                self._attempts = 0
                break  # a config with unlisted values stood in for a listed one, which may still be untried
            if candidate and self.is_new(candidate):
                return self.start(candidate, trial)
            self._study.tell(trial, state=TrialState.PRUNED if candidate is None else TrialState.FAIL)
        listed = next(filter(self.is_new, self._listed), None)
        return listed and self.start(listed)

    def _suggest(self, trial: optuna.Trial) -> Candidate | None:
        if len(self._variants) == 1:
            _ = trial.relative_params  # Optuna does not ask the sampler about a single choice
        variant = self._variants[trial.suggest_categorical(BRANCH, list(self._variants))]
        branch = variant.branch
        params = {key: trial.suggest_categorical(param_name(branch, key), v) for key, v in branch.params.items()}
        config = variant.config(params)
        return None if config is None else Candidate(branch.name, config)

    def start(self, candidate: Candidate, trial: optuna.Trial | None = None) -> Candidate:
        """Count a config as given, though it may not have come from `ask`."""
        if trial is None:
            variant = self._variants[candidate.variant]
            params = {param_name(variant.branch, k): v for k, v in variant.params(candidate.config).items()}
            self._study.enqueue_trial({BRANCH: candidate.variant} | params)
            trial = self._study.ask()
            trial.suggest_categorical(BRANCH, list(self._variants))
            for key, choices in variant.branch.params.items():
                trial.suggest_categorical(param_name(variant.branch, key), choices)
        self._taken.add(self._identity(candidate))
        self._running[candidate] = trial
        return candidate

    def tell(self, trial: Trial) -> None:
        # Optuna's samplers ignore failed trials, but an infinite time steers them away.
        self._study.tell(self._running.pop(trial.candidate), math.inf if trial.time_us is None else trial.time_us)
