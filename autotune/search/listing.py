"""Configs in grid or random order. Optuna's own grid and random samplers know nothing of legality."""

import itertools
import random
from collections.abc import Iterable, Iterator, Mapping

from autotune.records import Candidate, Config, Shape
from autotune.spaces.space import Space

_SHUFFLED_GRID = 50_000
_SAMPLED_POINTS = 3_000_000


def in_turn(spaces: Mapping[str, Space], shape: Shape, rng: random.Random | None) -> Iterator[Candidate]:
    """Every config, from each variant in turn; in grid order without `rng`."""

    def of(name: str, space: Space) -> Iterator[Candidate]:
        configs: Iterable[Config] = space.configs(shape)
        if rng and space.grid_size <= _SHUFFLED_GRID:
            configs = sorted(configs, key=lambda _: rng.random())
        elif rng:
            configs = space.sample(shape, rng, _SAMPLED_POINTS)
        for config in configs:
            yield Candidate(name, config)

    rounds = itertools.zip_longest(*itertools.starmap(of, spaces.items()))
    return (candidate for round_ in rounds for candidate in round_ if candidate)
