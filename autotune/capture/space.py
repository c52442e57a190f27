"""The configs of a captured launch: its own list, and the steps that lead beyond it. Standard library only."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from autotune.capture.folder import CapturedKernel
from autotune.capture.listed import ListSearch
from autotune.records import Candidate, Config, Shape, Trial, encode_config
from autotune.spaces.space import Space
from autotune.tasks.triton_kernel import VARIANT

# They change how a kernel is compiled, never what it computes.
OPTIONS = ("num_warps", "num_stages", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim")

# What a sampler chooses among, by backend, beside the values in the kernel's list.
_ANYWHERE: dict[str, Sequence[int | None]] = {"num_warps": (1, 2, 4, 8, 16), "num_stages": (1, 2, 3, 4, 5)}
OPTION_VALUES = {
    "cpu": _ANYWHERE,
    "cuda": _ANYWHERE | {"maxnreg": (None, 128, 168)},
    "hip": _ANYWHERE | {"waves_per_eu": (0, 1, 2, 3, 4), "matrix_instr_nonkdim": (16, 32)},
}
_REGISTERS = 65536  # of one NVIDIA multiprocessor
# Each lets one more block of 4 or 8 warps share a multiprocessor. The tight ones often spill, and compile slowly.
_REGISTER_CAPS = (128, 168)
_TIGHT_CAPS = (96, 64)
_MOST_THREADS = 1024
_MOST_STAGES = 6
_REAL_GAIN = 0.985
_NEAR_BEST = 1.15
_STEPS_FOR_ALL_THE_TIME = 64
_STEPS_RANGE = (4, 32)
_STEPS_FOR_A_START = 16
_LEADERS_IN_A_LIST = {False: 3, True: 5}  # by whether the launch is a heavy one
_MORE = 2  # times as many steps where tiles are searched, and again once a step has gained


def plan_key(config: Config, free_options: Iterable[str]) -> str:
    """Equal for configs that have the same grid and constants."""
    return encode_config({name: value for name, value in config.items() if name not in free_options})


def _without_none(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None}


class LaunchSpace(Space):
    """The configs that the program has planned, with any values of the free options. Their names may differ."""

    def __init__(self, captured: CapturedKernel) -> None:
        configs = [*captured.listed, *captured.widened]
        self._captured, free = captured, captured.free_options
        self._planned = {plan_key(config, free) for config in configs}
        self._by_set_values = {plan_key(_without_none(config), free): config for config in configs}
        names = dict.fromkeys(name for config in configs for name in config)
        values = {name: [config.get(name) for config in configs] for name in names}
        for name, more in OPTION_VALUES[captured.device.backend].items():
            if name in free:
                values[name] = [*values.get(name, [None]), *more]
        super().__init__(values)

    def fit(self, config: Config, shape: Shape) -> dict[str, Any] | None:
        return dict(config) if plan_key(config, self._captured.free_options) in self._planned else None

    def canonical(self, config: Config, shape: Shape) -> dict[str, Any] | None:
        """A sampler gives every parameter a value, and None to those that are not set."""
        free, given = self._captured.free_options, _without_none(config)
        if (planned := self._by_set_values.get(plan_key(given, free))) is None:
            return None
        found = {n: v for n, v in planned.items() if n not in free} | {n: v for n, v in given.items() if n in free}
        return None if found in self._captured.barred else found

    def misfit(self, config: Config, shape: Shape) -> str | None:
        return None if self.fit(config, shape) is not None else "its tiles are not in the kernel's list"

    def default_config(self, shape: Shape) -> dict[str, Any]:
        return dict(self._captured.listed[0])

    def configs(self, shape: Shape) -> Iterator[dict[str, Any]]:
        free = {name: values for name, values in self.params.items() if name in self._captured.free_options}
        for planned, values in itertools.product(self._by_set_values.values(), itertools.product(*free.values())):
            if (config := self.canonical({**planned, **dict(zip(free, values, strict=True))}, shape)) is not None:
                yield config

    def sample(self, shape: Shape, rng: random.Random, attempts: int) -> Iterator[dict[str, Any]]:
        configs = list(self.configs(shape))
        return iter(rng.sample(configs, min(attempts, len(configs))))


class Climb:
    """A climb from the best listed configs. It keeps no state: the stored trials say where it has got to.

    share: the launch's part of the program's time, which decides how many steps it gets.
    """

    def __init__(self, captured: CapturedKernel, share: float) -> None:
        self._captured = captured
        self._list = ListSearch(captured.listed)
        self.listed = self._list.ranked
        fewest, most = _STEPS_RANGE
        # In doublings, so that the noise in a share seldom gives a repeated command more to do.
        steps = min(most, max(fewest, 2 ** round(math.log2(max(1, share * _STEPS_FOR_ALL_THE_TIME)))))
        self.most_steps = steps * (_MORE if captured.widened else 1)
        self._leaders = _LEADERS_IN_A_LIST[steps > fewest]

    def next_listed(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        """The search of the list, which comes before the climb."""
        return self._list.next_round(trials, self._leaders)

    def next_round(self, trials: Mapping[Candidate, Trial]) -> list[Candidate]:
        """Untried configs one change from the leaders. Empty once the steps are spent, or gains have stopped."""
        good = sorted((trial for trial in trials.values() if trial.time_us), key=lambda trial: trial.time_us or 0)
        listed = [trial for trial in good if trial.candidate in self.listed]
        if not listed:
            return []
        best_us = listed[0].time_us or 0
        leaders = [good[0]] if (good[0].time_us or 0) < best_us * _REAL_GAIN else []
        left = self.most_steps * (_MORE if leaders else 1) - sum(candidate not in self.listed for candidate in trials)
        # Configs that differ only in their stages have the same neighbours.
        near_best = [trial for trial in listed if (trial.time_us or 0) <= best_us * _NEAR_BEST]
        unlike = {plan_key(trial.config, ["num_stages"]): trial for trial in reversed(near_best)}
        leaders += sorted(unlike.values(), key=listed.index)[: max(1, self.most_steps // _STEPS_FOR_A_START)]
        steps = (Candidate(VARIANT, config) for leader in leaders for config in self._steps_from(leader.config))
        new = [each for each in dict.fromkeys(steps) if each not in trials and each.config not in self._captured.barred]
        return new[: max(0, left)]

    def _steps_from(self, config: Config) -> Iterator[Config]:
        """The likeliest to gain first."""
        free = self._captured.free_options
        options = {name: value for name, value in config.items() if name in free}
        for other in (*self._captured.widened, *self._captured.listed) if self._captured.widened else ():
            tiles = {name: value for name, value in other.items() if name not in free}
            if _is_one_doubling_apart(config, tiles | options):
                yield tiles | options
        for name, value in self._option_steps(config):
            if name in free and value != config.get(name):
                yield {**config, name: value}

    def _option_steps(self, config: Config) -> list[tuple[str, int]]:
        device = self._captured.device
        on_amd = device.backend == "hip"
        warps, stages = config.get("num_warps") or 4, config.get("num_stages") or (2 if on_amd else 3)
        threads = warps * (64 if device.arch.startswith("gfx9") else 32)
        steps: Sequence[tuple[str, int]] = [
            *([("num_warps", warps * 2)] if threads * 2 <= _MOST_THREADS else []),
            *([("num_warps", warps // 2)] if warps > 1 else []),
            *(("num_stages", n) for n in dict.fromkeys((1, stages + 1, stages - 1)) if 1 <= n <= _MOST_STAGES),
        ]
        if on_amd:
            own = [("waves_per_eu", 2), ("matrix_instr_nonkdim", 16), *(("waves_per_eu", n) for n in (4, 1, 3, 0))]
            own.append(("matrix_instr_nonkdim", 32))
        else:
            caps = _REGISTER_CAPS + _TIGHT_CAPS * bool(config.get("maxnreg"))
            own = [("maxnreg", cap) for cap in caps if cap * threads < _REGISTERS and device.backend == "cuda"]
        return [*own[:1], *steps, *own[1:]]


def _is_one_doubling_apart(a: Config, b: Config) -> bool:
    changed = [name for name in {*a, *b} if a.get(name) != b.get(name)]
    sizes = sorted(each[name] for name in changed for each in (a, b) if type(each.get(name)) is int)
    return len(changed) == 1 and len(sizes) == 2 and sizes[1] == 2 * sizes[0]
