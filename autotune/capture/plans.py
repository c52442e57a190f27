"""What each config would launch, worked out inside the program: its grids and heuristics can't be taken elsewhere."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autotune.capture.draws import holds_indices
from autotune.capture.folder import Unreplayable
from autotune.capture.space import OPTIONS, plan_key
from autotune.capture.witnesses import all_tensors
from autotune.errors import summarise
from autotune.launches import hook
from autotune.launches.kernel import LAUNCH_OPTIONS, config_values, config_with
from autotune.launches.launch import Launch
from autotune.records import Config
from autotune.tasks.triton_kernel import encode, text_of

_MOST_WIDENED = 400
_TILE_RANGE = range(1, 1 << 16)
# In a plain launch nothing else tells a tile from a constant that has a meaning, such as a head's size.
_PLAIN_TILE = re.compile(r"block|tile|group_(size_)?m|^b[a-z]$", re.IGNORECASE)


class Plan(NamedTuple):
    """What one config launches with."""

    constants: dict[str, Any]  # the config's values, and what the heuristics make of them
    grid: tuple[int, ...]
    pre_hook: Callable[[dict[str, Any]], Any] | None


class _Watched(dict[str, Any]):
    """A heuristic's arguments, which note the names that it reads."""

    def __init__(self, values: Mapping[str, Any], read: set[str]) -> None:
        super().__init__(values)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)


class Planner:
    """Plans the configs that a launch allows and, with `widen`, some with other tiles."""

    def __init__(self, launch: Launch, widen: bool) -> None:
        self._launch, kernel, configs = launch, launch.triton, launch.allowed
        if kernel.unknown_layer:
            raise Unreplayable(f"a {kernel.unknown_layer} lies between its autotuner and its kernel")
        self._heuristics = {name: rule for rules in kernel.heuristics for name, rule in rules.items()}
        # An option that is also an argument, or that a heuristic reads or sets, is as good as a tile.
        self._held = {*kernel.parameters, *self._heuristics, *(() if kernel.is_plain else launch.kwargs)}
        listed = list(self._planned(configs))
        if not listed:
            try:
                self._plan(configs[0])
            except Exception as error:
                raise Unreplayable(f"its grid or heuristics raised {summarise(error)}") from error
        allowed = set(map(text_of, configs))
        self._fixed = _describing_data(launch)
        widen = widen and hook.may_have_other_tiles(launch) and not kernel.chooses_for_itself  # else none is served
        widened = list(self._planned(self._widened(configs))) if widen else []
        # Triton reuses a key's config at every size without asking the pruner, so those must be checked here too.
        pruned = list(self._planned([each for each in kernel.configs if text_of(each) not in allowed]))
        self.free_options = [name for name in OPTIONS if name not in self._held]
        self.plans = {plan_key(config, self.free_options): plan for config, plan in [*pruned, *widened, *listed]}
        self.listed, self.widened = ([config for config, _ in pairs] for pairs in (listed, widened))
        self.barred = [config for config in map(encode, kernel.configs) if config not in self.listed]

    def _planned(self, configs: Sequence[Any]) -> Iterator[tuple[Config, Plan]]:
        for config in configs:
            with contextlib.suppress(Exception):
                yield encode(config), self._plan(config)

    def _plan(self, config: Any) -> Plan:
        launch, constants = self._launch, config.all_kwargs()
        for name, rule in self._heuristics.items():
            constants[name] = rule(_Watched({**launch.positional, **launch.kwargs, **constants}, self._held))
        grid = launch.grid
        if callable(grid):
            grid = grid(launch.triton.arguments(launch.args, launch.values | constants))
        return Plan(constants, tuple(map(int, grid)), config.pre_hook)

    def _widened(self, configs: Sequence[Any]) -> list[Any]:
        """One and then two halvings or doublings from the list, where the pruner allows them."""
        seen = {repr(config.kwargs): config for config in configs}
        listed = len(seen)
        for _ in range(2):
            for near in [near for config in seen.values() for near in self._neighbours(config)]:
                seen.setdefault(repr(near.kwargs), near)
        widened = list(seen.values())[listed : listed + _MOST_WIDENED]
        try:
            return widened if self._launch.triton.is_plain else self._launch.pruned(widened)
        except Exception:  # a pruner may refuse to return nothing
            return []

    def _neighbours(self, config: Any) -> Iterator[Any]:
        for name, size in config.kwargs.items():
            if name not in (*LAUNCH_OPTIONS, *self._fixed) and _is_power_of_two(size):
                for other in (size // 2, size * 2):
                    if other in _TILE_RANGE:
                        yield config_with(config_values(config) | {name: other}, config)


def _describing_data(launch: Launch) -> set[str]:
    """In a plain launch with a table of indices, a constant that equals a dim of its data may be the size of a page."""
    tensors = all_tensors(launch).values()
    if not launch.triton.is_plain or not any(map(holds_indices, tensors)):
        return set()
    dims = {length for tensor in tensors if not holds_indices(tensor) for length in tensor.shape[1:]}
    return {name for name, size in launch.allowed[0].kwargs.items() if size in dims}


def _is_power_of_two(value: Any) -> bool:
    return type(value) is int and value > 0 and value & (value - 1) == 0


def given_config(launch: Launch) -> Any:
    """The tiles and launch options of a plain launch, as a `triton.Config`."""
    constants = {name: launch.arguments.get(name) for name in launch.triton.constexprs}
    tiles = {name: value for name, value in constants.items() if _PLAIN_TILE.search(name) and _is_power_of_two(value)}
    return config_with(tiles | {name: launch.values[name] for name in OPTIONS if launch.values.get(name) is not None})
