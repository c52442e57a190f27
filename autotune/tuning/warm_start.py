"""What the store already knows that can start a search."""

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from autotune.core.shapes import distance
from autotune.db.location import shipped_path
from autotune.db.rows import read_shapes, read_winners, read_winners_at
from autotune.db.store import Store
from autotune.records import Candidate, Config, Origin, Series, Shape, Trial, Winner
from autotune.search.study import Experience
from autotune.spaces.space import Space
from autotune.tuning.history import may_win
from autotune.tuning.jobs import Job

MOST_EXPERIENCES = 4
_IMPORTS_OF_OTHER_SHAPES = 4
_MOST_ADAPTED = 100
_SHAPES_READ = 64
_OTHER_DEVICE = 2.0  # as far as this many doublings of the shape
_OTHER_CONDITIONS = 0.25  # another source, toolchain or timing mode


@dataclass(frozen=True)
class WarmStart:
    """is_warm: the search starts from what another has found."""

    first: list[Candidate]
    experiences: list[Experience]
    is_warm: bool


def adapt(space: Space, config: Config, shape: Shape) -> Config | None:
    """A config from elsewhere, if it suits this shape. Parameters that it lacks take their defaults."""
    default = space.default_config(shape) or {}
    filled = {name: config.get(name, default.get(name, values[0])) for name, values in space.params.items()}
    return space.canonical(filled, shape)


def _adapted(spaces: Mapping[str, Space], shape: Shape, pairs: Iterable[tuple[str, Config]]) -> list[Candidate]:
    found = ((name, adapt(spaces[name], config, shape)) for name, config in pairs if name in spaces)
    return list(dict.fromkeys(Candidate(name, config) for name, config in found if config is not None))


def seeds_for(job: Job) -> list[Candidate]:
    """The configs that the variants themselves propose."""
    seeded = ((name, seeds) for name in job.spaces if (seeds := job.task.variant(name).seeds))
    return _adapted(job.spaces, job.shape, ((name, config) for name, seeds in seeded for config in seeds(job.shape)))


def imported_winners(job: Job, store: Store) -> list[Candidate]:
    """What the user brought along for this very shape and device, and expects to have beaten."""
    stored = store.winners(job.task.name, job.device.key, job.shape.key)
    imported = (w for w in stored if w.series.origin == Origin.IMPORTED and may_win(job, w.series, w.config))
    return _adapted(job.spaces, job.shape, ((winner.series.variant, winner.config) for winner in imported))


def nearby_winners(job: Job, store: Store) -> list[Winner]:
    shapes = heapq.nsmallest(_SHAPES_READ, read_shapes(store.path, job.task.name), key=partial(distance, job.shape))
    return read_winners_at(store.path, job.task.name, shapes)


def _shipped(job: Job) -> list[Winner]:
    path = shipped_path()
    return read_winners(path, job.task.name, job.device.key) if path else []


def _has_trials(winner: Winner) -> bool:
    return winner.time_us is not None and not winner.shipped


def warm_start(job: Job, store: Store, winners: Sequence[Winner], here: Sequence[tuple[Series, Trial]]) -> WarmStart:
    """`here` holds the trials of this shape, under any conditions."""
    winners = [*winners, *_shipped(job)]
    near = [w for w in winners if may_win(job, w.series, w.config) and distance(job.shape, w.series.shape) < math.inf]
    near.sort(key=lambda winner: (distance(job.shape, winner.series.shape), winner.rank_us or math.inf))
    own = [(w.series.variant, w.config) for w in near if w.series.shape == job.shape]
    own += [(trial.variant, trial.config) for series, trial in here if series.origin == Origin.IMPORTED]
    imported = ((w.series.variant, w.config) for w in near if w.series.shape != job.shape and not _has_trials(w))
    first = _adapted(job.spaces, job.shape, own)
    first += _adapted(job.spaces, job.shape, itertools.islice(imported, _MOST_ADAPTED))[:_IMPORTS_OF_OTHER_SHAPES]

    searched = dict.fromkeys([*(w.series.shape for w in near if _has_trials(w)), *job.follows])
    related = [shape for shape in searched if shape != job.shape and distance(job.shape, shape) < math.inf]
    neighbours = heapq.nsmallest(MOST_EXPERIENCES, related, key=partial(distance, job.shape))
    stored = [*here, *(pair for shape in neighbours for pair in store.trials(task=job.task.name, shape=shape.key))]
    experiences = _experiences(job, stored)
    was_searched = any(w.shipped and w.time_us and w.series.shape == job.shape for w in near)
    return WarmStart(first, experiences, bool(experiences) or was_searched)


def _experiences(job: Job, stored: Iterable[tuple[Series, Trial]]) -> list[Experience]:
    """Times are comparable only within one shape, device, timing mode and origin, so each is a search of its own."""
    groups: dict[tuple[Series, float], list[Trial]] = {}
    for series, trial in stored:
        ours = job.series.get(series.variant)
        if ours and series != ours and series.origin != Origin.IMPORTED:
            gap = distance(job.shape, series.shape) + _OTHER_DEVICE * (series.device != ours.device)
            gap += _OTHER_CONDITIONS * (replace(series, shape=job.shape, device=ours.device) != ours)
            groups.setdefault((replace(series, variant="", source="", toolchain=""), gap), []).append(trial)
    return sorted((Experience(gap, trials) for (_, gap), trials in groups.items()), key=lambda e: e.distance)[
        :MOST_EXPERIENCES
    ]
