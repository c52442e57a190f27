"""`get_best_config`: the stored answer at the cost of a dict read. Standard library only."""

import contextlib
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from autotune.db.location import StorePath, store_path
from autotune.db.rows import read_winners
from autotune.devices import Device, local_gpus, named_device, resolve_device
from autotune.errors import InputError
from autotune.records import TIMINGS, UNTIMED, Config, FrozenDict, Origin, Shape, Winner
from autotune.shapes import parse_shape, serving_distance
from autotune.submissions.document import VARIANT_PREFIX, Document
from autotune.tasks.load import find_task
from autotune.tasks.task import Task, is_wanted
from autotune.toolchain import toolchain_changed

Match = Literal["exact", "nearest", "default"]
_MOST_ANSWERS = 100_000


class BestConfig(FrozenDict):
    """A read-only config, labelled with where it came from.

    match: "exact", "nearest" (tuned for `tuned_shape`, and legal here) or "default".
    time_us: the time at `tuned_shape`; None for a default and for an imported config.
    stale: whether the source or toolchain has changed since; None where that can't be known.
    """

    variant: str
    match: Match
    device: str
    time_us: float | None = None
    spread_us: float | None = None
    stale: bool | None = None
    lossy: bool = False
    synchronises: bool = False
    origin: str | None = None
    timing: str | None = None
    tuned_shape: Shape | None = None
    ran: Config | None = None
    note: str = ""

    __setattr__ = __delattr__ = FrozenDict._refuse

    @classmethod
    def labelled(cls, config: Config, **labels: Any) -> "BestConfig":
        best = cls(config)
        vars(best).update(labels)
        return best


_answers: dict[Any, BestConfig] = {}
_plain_answers: dict[
    Any, dict[Any, BestConfig]
] = {}  # by task, then shape: the shortest path, for calls with no options
_stored: dict[tuple[Any, str], list[Winner]] = {}


def get_best_config(
    task: Task | str | os.PathLike[str],
    shape: Any,
    variant: str | None = None,
    device: Any = None,
    timing: str | None = None,
    lossy: bool | None = None,
    db: StorePath = None,
    strict: bool = False,
) -> BestConfig:
    """The winner for this shape; else that of the nearest tuned shape whose config is legal here; else the default.

    variant: only this variant. By default, the best of any.
    device: `cpu`, `cuda:N`, or a name such as `mi355x`. By default, torch's current device.
    timing: only this timing mode. By default `cold`, if there is such a winner.
    lossy: False bars lossy variants; True also admits the opt-in ones.
    strict: raise LookupError unless the match is exact and known to be fresh.

    Answers are remembered until `reload()`. The options are not keyword-only because that would slow every call.
    """
    try:
        if variant is device is timing is lossy is db is None and not strict:
            return _plain_answers[task][shape]
        return _answers[task, shape, variant, device, timing, lossy, db, strict]
    except KeyError:
        pass
    except TypeError:
        if isinstance(shape, list | dict):
            hashable = tuple(shape) if isinstance(shape, list) else FrozenDict(shape)
            return get_best_config(task, hashable, variant, device, timing, lossy, db, strict)
        raise

    best = Catalogue(task, device, variant, timing, lossy, db).best(shape)
    if strict and (best.match != "exact" or best.stale is not False):
        why = f"the match is {best.match}" if best.match != "exact" else "its winner is not known to be fresh"
        raise LookupError(f"no strict answer for shape {shape} on {best.device}: {why}")
    if _is_steady(device):
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
            _plain_answers.clear()
        _answers[task, shape, variant, device, timing, lossy, db, strict] = best
        if variant is device is timing is lossy is db is None:
            _plain_answers.setdefault(task, {})[shape] = best
    return best


def reload() -> None:
    """Forget all answers, so that the next lookup reads the store and the environment again."""
    for memo in (_stored, _answers, _plain_answers):
        memo.clear()


def _is_steady(device: Any) -> bool:
    """False if `device` follows torch's current GPU on a machine with unlike GPUs."""
    if isinstance(device, Device) or named_device(str(device)) or ":" in str(device):
        return True
    return len({gpu.key for gpu in local_gpus()}) <= 1


def is_stale(winner: Winner, task: Task | None) -> bool | None:
    series = winner.series
    if series.origin != Origin.MEASURED:
        return None
    changes = [_source_changed(winner, task), toolchain_changed(series.toolchain)]
    return True if True in changes else None if None in changes else False


def _source_changed(winner: Winner, task: Task | None) -> bool | None:
    series = winner.series
    if task and (variant := task.find_variant(series.variant)):
        return variant.fingerprint.digest != series.source
    if series.variant.startswith(VARIANT_PREFIX):  # its note is the file's path
        with contextlib.suppress(InputError):
            return not Document.read(Path(winner.note)).matches(series.source)
    return None


def preference(winner: Winner) -> tuple[Any, ...]:
    """Sorts the winners of one shape, best first. Times are compared only within one origin and timing mode."""
    series = winner.series
    timing = (*TIMINGS, UNTIMED).index(series.timing)
    return list(Origin).index(series.origin), timing, winner.rank_us or math.inf, -winner.created_at, series.variant


class Catalogue:
    """The winners of one task on one device that a request admits."""

    def __init__(
        self,
        task: Task | str | os.PathLike[str],
        device: Any = None,
        variant: str | None = None,
        timing: str | None = None,
        lossy: bool | None = None,
        db: StorePath = None,
    ) -> None:
        if timing not in (None, *TIMINGS):
            raise InputError(f"unknown timing mode {timing!r}: use {', '.join(TIMINGS)}")
        self.task = task if isinstance(task, Task) else find_task(task)
        self.name = self.task.name if self.task else str(task)
        self.device = resolve_device(device)
        self._variant, self._lossy = variant, lossy
        stored = _stored.get((db, self.name))
        if stored is None:
            stored = _stored[db, self.name] = read_winners(store_path(db), self.name)
        if self.task is None and not stored:
            raise LookupError(
                f"unknown task {self.name!r}: it is not built in, and {store_path(db)} has no winner for it; "
                "for your own task, pass the Task or its .py file"
            )
        if self.task and variant and not any(winner.series.variant == variant for winner in stored):
            self.task.variant(variant)
        self.dims = tuple(self.task.dims if self.task else max(stored, key=lambda w: w.created_at).series.shape)
        self.winners = [
            winner
            for winner in stored
            if winner.series.device == self.device.key
            and tuple(winner.series.shape) == self.dims
            and (timing is None or winner.series.timing in (timing, UNTIMED))
            and self._admits(winner.series.variant, winner.lossy, winner.opt_in)
        ]

    def _admits(self, name: str, is_lossy: bool, is_opt_in: bool) -> bool:
        return self._variant in (None, name) and is_wanted(is_lossy, is_opt_in, name == self._variant, self._lossy)

    @property
    def shapes(self) -> list[Shape]:
        return sorted({winner.series.shape for winner in self.winners}, key=lambda shape: shape.order)

    def best(self, given: Any) -> BestConfig:
        shape = self._whole_shape(given)
        if best := self.exact(shape) or self._nearest(shape) or self._default(shape):
            return best
        if self.task is None:
            raise LookupError(
                f"task {self.name} has no winner for shape {shape} on {self.device.key}; "
                "pass the Task or its .py file, so that a neighbour's config or the default can be checked for it"
            )
        which = f"variant {self._variant}" if self._variant else "any variant"
        raise LookupError(f"task {self.name} has no usable config of {which} for shape {shape} on {self.device.key}")

    def _whole_shape(self, given: Any) -> Shape:
        """An omitted dim takes the largest value tuned with the given ones, else the task's assumed value."""
        if self.task is None:
            return parse_shape(given, self.dims)
        part = parse_shape(given, self.dims, self.task.optional_dims)
        tuned = [shape for shape in self.shapes if part.items() <= shape.items()] if len(part) < len(self.dims) else []
        return self.task.shape(tuned[-1] if tuned else {**self.task.optional_dims, **part})

    def exact(self, shape: Shape) -> BestConfig | None:
        return self._first_usable(sorted((w for w in self.winners if w.series.shape == shape), key=preference), shape)

    def exact_winners(self) -> dict[Shape, BestConfig]:
        return {shape: best for shape in self.shapes if (best := self.exact(shape)) is not None}

    def _nearest(self, shape: Shape) -> BestConfig | None:
        ranked = [
            (serving_distance(shape, w.series.shape), w.series.shape.order, preference(w), w) for w in self.winners
        ]
        ranked.sort(key=lambda entry: entry[:3])
        return self._first_usable((entry[3] for entry in ranked if entry[0] < math.inf), shape)

    def _first_usable(self, winners: Iterable[Winner], shape: Shape) -> BestConfig | None:
        for winner in winners:
            if (config := self._config_for(winner, shape)) is not None:
                series = winner.series
                return BestConfig.labelled(
                    config,
                    variant=series.variant,
                    match="exact" if series.shape == shape else "nearest",
                    device=series.device,
                    stale=is_stale(winner, self.task),
                    origin=series.origin.value,
                    timing=series.timing or None,
                    tuned_shape=series.shape,
                    ran=winner.ran if series.shape == shape else None,
                    **{
                        name: getattr(winner, name)
                        for name in ("time_us", "spread_us", "lossy", "synchronises", "note")
                    },
                )
        return None

    def _config_for(self, winner: Winner, shape: Shape) -> Config | None:
        exact = winner.series.shape == shape
        variant = self.task.find_variant(winner.series.variant) if self.task else None
        if variant is None:
            # With no space at hand only the tuned shape is safe. A variant that the task has dropped must be named.
            return winner.config if exact and (self.task is None or self._variant) else None
        return variant.space_for(self.device).fit(winner.config, shape)

    def _default(self, shape: Shape) -> BestConfig | None:
        variants: Sequence[Any] = self.task.variants if self.task else ()
        for variant in variants:
            usable = variant.name == self._variant or not variant.why_unavailable(self.device)
            if usable and self._admits(variant.name, variant.lossy, variant.opt_in):
                config = variant.space_for(self.device).default_config(shape)
                if config is not None:
                    labels = {"variant": variant.name, "device": self.device.key, "lossy": variant.lossy}
                    return BestConfig.labelled(config, match="default", **labels)
        return None
