"""Which configs a search tries first, from what the store already knows."""

import math
from collections.abc import Iterable, Mapping, Sequence

from autotune.plan import Job
from autotune.records import Candidate, Config, Series, Shape, Trial, Winner
from autotune.shapes import distance
from autotune.spaces.space import Space

_FROM_OTHER_SHAPES = 8
_FROM_OTHER_SERIES = 12


def adapt(space: Space, config: Config, shape: Shape) -> Config | None:
    """A config from elsewhere, if it suits this shape. Parameters that it lacks take their defaults."""
    default = space.default_config(shape) or {}
    filled = {name: config.get(name, default.get(name, values[0])) for name, values in space.params.items()}
    return space.canonical(filled, shape)


def starting_points(
    spaces: Mapping[str, Space], shape: Shape, winners: Sequence[Winner], trials: Iterable[tuple[Series, Trial]]
) -> list[Candidate]:
    """This shape's winners and imports, its best trials under other conditions, then the neighbours' winners."""
    relevant = [winner for winner in winners if winner.series.variant in spaces]
    relevant.sort(key=lambda winner: (distance(shape, winner.series.shape), winner.rank_us or math.inf))
    here = [(w.series.variant, w.config) for w in relevant if w.series.shape == shape]
    near = [(w.series.variant, w.config) for w in relevant if 0 < distance(shape, w.series.shape) < math.inf]
    promising = [trial for _, trial in trials if trial.variant in spaces and trial.status == "ok"]
    promising.sort(key=lambda trial: trial.time_us or 0)  # an import has no time, and someone chose it
    earlier = [(trial.variant, trial.config) for trial in promising]

    def usable(pairs: list[tuple[str, Config]], most: int) -> list[Candidate]:
        found: dict[Candidate, None] = {}
        for variant, config in pairs:
            if len(found) < most and (adapted := adapt(spaces[variant], config, shape)) is not None:
                found[Candidate(variant, adapted)] = None
        return list(found)

    return usable(here, len(here)) + usable(earlier, _FROM_OTHER_SERIES) + usable(near, _FROM_OTHER_SHAPES)


def seeds_for(job: Job) -> list[Candidate]:
    """The configs that the variants themselves propose."""
    seeded = ((name, seeds) for name in job.spaces if (seeds := job.task.variant(name).seeds))
    adapted = (
        (name, adapt(job.spaces[name], config, job.shape)) for name, seeds in seeded for config in seeds(job.shape)
    )
    return [Candidate(name, config) for name, config in adapted if config is not None]
