"""Choosing among the stored winners for one request. Standard library only."""

import itertools
import math
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import Any

from autotune.core.devices import Device, named_device, resolve_device
from autotune.core.shapes import parse_shape, serving_distance
from autotune.core.text import config_text
from autotune.db.location import StorePath, store_path
from autotune.db.rows import full_task_name
from autotune.db.shelf import Label, shelves_of
from autotune.errors import InputError
from autotune.records import TIMINGS, UNTIMED, Config, RangeWinner, Shape, Winner
from autotune.serve.answer import BestConfig
from autotune.serve.choice import (
    best_first,
    code_of,
    in_force,
    is_of_another_task,
    namesakes,
    other_file,
    preference,
    range_tiers,
)
from autotune.serve.defaults import defaults, space_of
from autotune.serve.failures import KnownFailures
from autotune.serve.ranges import covering
from autotune.serve.staleness import is_stale
from autotune.spaces.space import Space
from autotune.tasks.load import find_task
from autotune.tasks.task import Task, is_wanted

__all__ = ["BestConfig", "Catalogue", "preference", "why_unusable"]

_MOST_REPORTED = 5


def why_unusable(winner: Winner, task: Task | None, device: Device | None = None) -> str | None:
    """Why a winner no longer fits its variant's space at its own shape."""
    series = winner.series
    variant = task and task.find_variant(series.variant)
    where = device or named_device(series.device)
    if not (task and variant and where) or tuple(series.shape) != tuple(task.dims):
        return None
    return space_of(variant, where).misfit(winner.config, series.shape)


class Catalogue:
    """The winners of one task on one device that a request admits.

    with_shipped: False leaves the shipped winners out.
    only: the variants that may be chosen.
    """

    def __init__(
        self,
        task: Task | str | os.PathLike[str],
        device: Any = None,
        variant: str | None = None,
        timing: str | None = None,
        lossy: bool | None = None,
        db: StorePath = None,
        *,
        with_shipped: bool = True,
        only: Collection[str] | None = None,
    ) -> None:
        if timing not in (None, *TIMINGS):
            raise InputError(f"unknown timing mode {timing!r}: use {', '.join(TIMINGS)}")
        self.task = task if isinstance(task, Task) else find_task(task)
        self.name = self.task.name if self.task else full_task_name(store_path(db), str(task))
        self.device = resolve_device(device)
        self._variant, self._timing, self._lossy, self._only = variant, timing, lossy, only
        self._shelves = shelves_of(db, self.name)[: None if with_shipped else 1]
        self.with_shipped = with_shipped
        self.passed_over: list[str] = []
        self.failures = KnownFailures(self.task or self.name, self.device, db)
        if self.task:
            self.dims = tuple(self.task.dims)
            if (
                variant
                and not self.task.find_variant(variant)
                and not any(s.has_variant(variant) for s in self._shelves)
            ):
                self.task.variant(variant)
        elif keys := [key for shelf in self._shelves if (key := shelf.newest_shape_key()) is not None]:
            self.dims = tuple(Shape.from_key(keys[0]))
        else:
            raise LookupError(
                f"unknown task {self.name!r}: it is not built in, and {store_path(db)} has no winner for it; "
                "for your own task, pass the Task or its .py file"
            )

    def _admits(self, name: str, is_lossy: bool, is_opt_in: bool) -> bool:
        is_named = self._variant in (None, name) and (self._only is None or name in self._only)
        return is_named and is_wanted(is_lossy, is_opt_in, name == self._variant, self._lossy)

    def _admits_stored(self, label: Label) -> bool:
        is_timed_so = self._timing is None or label.timing in (self._timing, UNTIMED)
        return is_timed_so and self._admits(label.variant, label.lossy, label.opt_in)

    def _stored_at(self, shape: Shape) -> list[Winner]:
        found = (winner for shelf in self._shelves for winner in shelf.at(self.device.family, shape.key))
        return [winner for winner in found if self._admits_stored(Label.of(winner))]

    def _at(self, shape: Shape) -> list[Winner]:
        return best_first(in_force(self._stored_at(shape), self.task), self.task, self.device)

    @cached_property
    def _tuned(self) -> list[Shape]:
        listed = (pair for shelf in self._shelves for pair in shelf.shape_keys(self.device.family))
        keys = {key for label, keys in listed if self._admits_stored(label) for key in keys}
        return [shape for shape in map(Shape.from_key, keys) if tuple(shape) == self.dims]

    @property
    def shapes(self) -> list[Shape]:
        return sorted(self._tuned, key=lambda shape: shape.order)

    @property
    def has_float_dims(self) -> bool:
        return any(shelf.has_float_dims for shelf in self._shelves)

    @property
    def winners(self) -> list[Winner]:
        """Those in force, unless they are known to have failed at their shape."""
        found = (winner for shape in self.shapes for winner in self._at(shape))
        return [winner for winner in found if not self._is_barred(winner, winner.config, winner.series.shape)]

    @cached_property
    def _range_tiers(self) -> list[list[RangeWinner]]:
        stored = (winner for shelf in self._shelves for winner in shelf.ranges(self.device.family))
        admitted = (w for w in stored if self._admits_stored(Label.of(w)) and tuple(w.series.shape) == self.dims)
        return range_tiers(admitted, self.task, self.device.key)

    @property
    def ranges(self) -> list[RangeWinner]:
        """Of the first tier, those that are usable at their upper bound. Ask `failures` about the sizes below it."""
        found = next(iter(self._range_tiers), [])
        return [winner for winner in found if self._config_for(winner, winner.series.shape) is not None]

    def best(self, given: Any, strict: bool = False) -> BestConfig:
        shape, self.passed_over = self._whole_shape(given), []
        # A config with no parameters is an empty dict, so it is tested against None.
        for find in (self.exact, self._in_range, self._nearest, self._default):
            if (best := find(shape)) is not None:
                if strict and (why := self._why_not_strict(best, shape)):
                    raise self._miss(f"no strict answer for shape {shape} on {self.device.key}: {why}.")
                return BestConfig.labelled(best, **vars(best) | {"passed_over": tuple(self.passed_over)})
        if self.task is None:
            raise self._miss(
                f"task {self.name} has no usable winner for shape {shape} on {self.device.key}; "
                "pass the Task or its .py file, so that a neighbour's config or the default can be checked for it."
            )
        which = f"variant {self._variant}" if self._variant else "any variant"
        raise self._miss(f"task {self.name} has no usable config of {which} for shape {shape} on {self.device.key}.")

    def _miss(self, message: str) -> LookupError:
        return LookupError(" ".join([message, *self.passed_over]))

    def _why_not_strict(self, best: BestConfig, shape: Shape) -> str | None:
        if best.match != "exact":
            return f"the match is {best.match}"
        if best.stale is not False:
            return "its winner is not known to be fresh"
        if best.borrowed:
            return f"its winner is borrowed from {best.device}"
        return None

    def _report(self, message: str) -> None:
        if len(self.passed_over) < _MOST_REPORTED and message not in self.passed_over:
            self.passed_over.append(message)

    def _whole_shape(self, given: Any) -> Shape:
        """An omitted dim takes the largest value tuned with the given ones, else the task's assumed value."""
        if self.task is None:
            return parse_shape(given, self.dims)
        part = parse_shape(given, self.dims, self.task.optional_dims)
        tuned = [shape for shape in self._tuned if part.items() <= shape.items()] if len(part) < len(self.dims) else []
        return self.task.shape(max(tuned, key=lambda s: s.order) if tuned else Shape(self.task.optional_dims, **part))

    def exact(self, shape: Shape) -> BestConfig | None:
        if self.task is None and (files := namesakes(self._stored_at(shape))):
            self._report(f"Several tasks are called {self.name}; pass the one meant: {', '.join(files)}.")
        return self._first_usable(self._at(shape), shape)

    def exact_winners(self) -> dict[Shape, BestConfig]:
        return {shape: best for shape in self.shapes if (best := self.exact(shape)) is not None}

    def _in_range(self, shape: Shape) -> BestConfig | None:
        return self._first_usable((winner for tier in self._range_tiers for winner in covering(tier, shape)), shape)

    def _nearest(self, shape: Shape) -> BestConfig | None:
        return self._first_usable(self._by_nearness(shape), shape) if self.task else None

    def _by_nearness(self, shape: Shape) -> Iterator[Winner]:
        gaps = sorted(((serving_distance(shape, other), other) for other in self._tuned), key=itemgetter(0))
        for gap, tied in itertools.groupby(gaps, key=itemgetter(0)):
            for other in sorted((other for _, other in tied), key=lambda s: s.order) if 0 < gap < math.inf else ():
                yield from self._at(other)

    def _first_usable(self, winners: Iterable[Winner], shape: Shape) -> BestConfig | None:
        for winner in winners:
            if (config := self._config_for(winner, shape)) is not None:
                return BestConfig.of(winner, config, shape, self.device, is_stale(winner, self.task))
        return None

    def _config_for(self, winner: Winner, shape: Shape) -> Config | None:
        series = winner.series
        variant = self.task.find_variant(series.variant) if self.task else None
        if self.task is None or variant is None:
            # With no space at hand only the tuned sizes are safe. A variant that the task has dropped must be named.
            is_safe = series.shape == shape or (isinstance(winner, RangeWinner) and winner.throughout)
            is_meant = self.task is None or self._variant
            return winner.config if is_safe and is_meant and not self._is_barred(winner, winner.config, shape) else None
        if file := other_file(winner, self.task):
            is_foreign = is_of_another_task(winner, self.task)
            outcome = "is not used" if is_foreign else "is stale"
            self._report(f"The stored config for {series.shape} {outcome}: it is of the task {self.name} in {file}.")
            if is_foreign:
                return None
        space = space_of(variant, self.device)
        if (config := space.fit(winner.config, shape)) is None:
            if len(self.passed_over) < _MOST_REPORTED and (why := why_unusable(winner, self.task, self.device)):
                self._report(f"The stored config of {series.variant} for {series.shape} is not used: {why}.")
            return None
        return None if self._is_barred(winner, config, shape, space) else config

    def _is_barred(self, winner: Winner, config: Config, shape: Shape, space: Space | None = None) -> bool:
        """A config that has failed at the shape that it won is not lent to another, either."""
        series, source = winner.series, code_of(winner)
        failure = self.failures.why(series.variant, config, shape, source, space)
        if failure := failure or self.failures.why(series.variant, winner.config, series.shape, source):
            self._report(f"The stored config of {series.variant} for {series.shape} is not used: {failure}.")
        return bool(failure)

    def _default(self, shape: Shape) -> BestConfig | None:
        variants = (
            variant
            for variant in (self.task.variants if self.task else ())
            if self._admits(variant.name, variant.lossy, variant.opt_in)
            and (variant.name == self._variant or not variant.why_unavailable(self.device))
        )
        for variant, config in defaults(variants, self.device, shape):
            if not (failure := self.failures.why(variant.name, config, shape, space=space_of(variant, self.device))):
                labels = {"variant": variant.name, "device": self.device.key, "lossy": variant.lossy}
                return BestConfig.labelled(config, match="default", **labels)
            self._report(f"The config {config_text(config)} of {variant.name} is not used: {failure}.")
        return None
