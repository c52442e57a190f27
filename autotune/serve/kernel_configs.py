"""A decorated kernel's configs, given as a list or as a Space, as the plain rows that are searched and stored."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import triton

from autotune.launches.kernel import CONFIG_FIELDS
from autotune.launches.launch import Launch
from autotune.records import Config, Shape, encode_config
from autotune.spaces.space import Space, is_storable
from autotune.tasks.triton_kernel import dims_of, encode, text_of

_UNSET = "<unset>"  # in place of None, for a constant that a config lacks while another sets it to None
_MOST_LISTED = 256  # of a Space's configs, for those who want a list: `warmup`, `torch.compile` and capture
_ATTEMPTS = 20_000


def _text(row: Config, *left_out: Any) -> str:
    return encode_config({name: value for name, value in row.items() if value not in left_out})


def _as_word(value: Any) -> Any:
    return value if is_storable(value) else getattr(value, "__name__", None) or str(value)


class _ListedSpace(Space):
    """Just the listed configs, which may be a few points of a large grid. Each row has every parameter."""

    def __init__(self, configs: Sequence[Any]) -> None:
        encoded = list(map(encode, configs))
        names = dict.fromkeys(name for each in encoded for name in each)
        padding = {name: _UNSET if any(each.get(name, 0) is None for each in encoded) else None for name in names}
        self.rows = [padding | each for each in encoded]
        super().__init__({name: [row[name] for row in self.rows] for name in names}, default=self.rows[0])
        self._places: dict[str, int] = {}
        # A stored row was padded for the list of its day. One from a file may name an object by a word.
        worded = [{name: _as_word(value) for name, value in each.all_kwargs().items()} for each in configs]
        for rows, left_out in ((encoded, ()), (encoded, (None,)), (worded, (None,))):
            for place, row in enumerate(rows):
                self._places.setdefault(_text(row, *left_out), place)

    def place_of(self, row: Config) -> int | None:
        return self._places.get(_text(row, _UNSET), self._places.get(_text(row, _UNSET, None)))

    def fit(self, config: Config, shape: Shape) -> dict[str, Any] | None:
        return None if (place := self.place_of(config)) is None else dict(self.rows[place])

    def misfit(self, config: Config, shape: Shape) -> str | None:
        return "it is not among its configs any more" if self.place_of(config) is None else None

    def configs(self, shape: Shape) -> Iterator[dict[str, Any]]:
        return map(dict, {encode_config(row): row for row in self.rows}.values())

    def sample(self, shape: Shape, rng: random.Random, attempts: int) -> Iterator[dict[str, Any]]:
        rows = list(self.configs(shape))
        return iter(rng.sample(rows, len(rows)))


class ListedConfigs:
    """A decorated kernel's configs, where they are given as a list."""

    has_rules_for_shapes = False

    def __init__(self, configs: Sequence[Any]) -> None:
        self._configs, self.space = list(configs), _ListedSpace(configs)

    def completed(self, part: Config) -> Config:
        """An imported row may leave out launch options and the hook. The first config that agrees gives them."""
        agreeing = (row for row in self.space.rows if _text({n: row.get(n) for n in part}) == _text(part))
        return part if self.space.place_of(part) is not None else next(agreeing, part)

    def resolve(self, row: Config, launch: Launch) -> Any | None:
        """The `triton.Config` that runs for a row: the listed one, or what the pruner rewrites it to."""
        if (place := self.space.place_of(row)) is None:
            return None
        allowed = set(map(text_of, launch.allowed))
        if text_of(config := self._configs[place]) in allowed:
            return config
        try:
            alone = launch.pruned([config])
        except Exception:  # it counts on the whole list, so it rewrites nothing one by one
            return None
        rewritten = [each for each in alone if text_of(each) in allowed]
        rewritten = [each for each in rewritten if self.space.place_of(encode(each)) is None]
        return rewritten[place % len(rewritten)] if rewritten else None


class SpaceConfigs:
    """The same, given as a Space. At a launch, the shape that its rules get is the scalar arguments and `dtype`."""

    has_rules_for_shapes = True

    def __init__(self, space: Space, defaults: Mapping[str, Any]) -> None:
        self.space, self._defaults = space, defaults
        self._prune: Callable[..., Any] | None = None

    def _has_rules(self) -> bool:
        space = self.space
        return bool(space.legal or space.sensible or space.derived or space.when or callable(space.default))

    @cached_property
    def configs(self) -> list[Any]:
        """Where the Space has rules, just the start of its grid: the pruner then gives each launch its own list."""
        if not self._has_rules():
            return self._listed(Shape())
        points = itertools.islice(itertools.product(*self.space.params.values()), _MOST_LISTED)
        return [_as_triton(dict(zip(self.space.params, point, strict=True))) for point in points]

    def _listed(self, shape: Shape) -> list[Any]:
        space = self.space
        if (default := space.default_config(shape)) is None:
            return []
        is_small = space.grid_size <= _MOST_LISTED
        rows = space.configs(shape) if is_small else space.sample(shape, random.Random(0), _ATTEMPTS)
        distinct = {encode_config(row): row for row in (default, *itertools.islice(rows, _MOST_LISTED))}
        return list(map(_as_triton, distinct.values()))

    def pruner(self, users: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """The `early_config_prune` that applies the Space's rules and then the user's own."""
        self._prune, defaults = users, self._defaults
        if not self._has_rules():
            return users
        import torch

        # Dynamo traces a pruner. It can't trace a Space or take new configs, but it can take their places in the list.
        @torch.compiler.assume_constant_result
        def places_for(dims: dict[str, Any]) -> tuple[int, ...]:
            places = {text_of(config): place for place, config in enumerate(self.configs)}
            return tuple(places.get(text_of(config), -1) for config in self._listed(Shape(dims)))

        def prune(configs: Sequence[Any], named: Mapping[str, Any], /, **kwargs: Any) -> list[Any]:
            dims = dims_of({**defaults, **named, **kwargs})
            if torch.compiler.is_compiling() and -1 not in (places := places_for(dims)):
                listed = [configs[place] for place in places]
            else:
                listed = self._listed(Shape(dims))
            return users(listed, named, **kwargs) if users else listed

        return prune

    def completed(self, part: Config) -> Config:
        return part

    def resolve(self, row: Config, launch: Launch) -> Any | None:
        """`row` must have been fitted to the launch's shape."""
        config = _as_triton(row)
        if not self._prune:
            return config
        kept = self._prune([config], dict(launch.positional), **launch.kwargs)
        return kept[0] if kept else None


def _as_triton(row: Config) -> Any:
    fields = {name: value for name, value in row.items() if name in CONFIG_FIELDS}
    return triton.Config({name: value for name, value in row.items() if name not in fields}, **fields)
