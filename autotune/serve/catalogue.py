"""A task's stored winners as answers to lookups, exports and `ops`. Standard library only."""

import heapq
import itertools
import os
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from autotune.core.devices import Device, named_device, resolve_device
from autotune.core.shapes import parse_shape
from autotune.core.text import config_text
from autotune.db.location import StorePath, store_path
from autotune.db.names import full_task_name
from autotune.db.shape_index import ShapeIndex
from autotune.db.task_results import Label, results_of
from autotune.errors import InputError
from autotune.records import TIMINGS, UNTIMED, Config, FrozenDict, Origin, RangeWinner, Shape, Winner
from autotune.serve.choice import MATCHES, OUTDATED, Choice, Demand, Match, choose, is_bracketed
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.staleness import (
    is_our_choice,
    is_outdated,
    is_stale,
    outdated_warning,
    renewal,
    toolchain_differs,
    toolchain_warning,
)
from autotune.serve.winners import (
    best_first,
    code_of,
    covering,
    history_of,
    in_force,
    is_of_another_task,
    namesakes,
    other_file,
    range_tiers,
)
from autotune.spaces.space import Space
from autotune.tasks.entry import Entry
from autotune.tasks.load import find_task
from autotune.tasks.task import Task, Variant, is_wanted

_MOST_LISTED = 200_000  # points of a space

space_of = lru_cache(maxsize=64)(Variant.space_for)

_MOST_REPORTED = 5
_MOST_NEIGHBOURS = 100  # shapes that are asked to lend their winner


class BestConfig(FrozenDict):
    """A read-only config, labelled with where it came from.

    match: "exact", "range" (kept for the sizes within `bounds`), "nearest" (tuned for `tuned_shape`, and lent)
        or "default".
    device: the key of the device that it was tuned on.
    borrowed: that is another model of the same family, as an H100 is to an H200.
    time_us: the time at `tuned_shape`; None for a default and for an imported config.
    stale: whether the source or toolchain has changed since; None where that can't be known.
    shipped: it came with the package, not from your store.
    passed_over: why configs that would have come first could not be used, and other warnings.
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
    shipped: bool = False
    passed_over: tuple[str, ...] = ()
    borrowed: bool = False
    bounds: tuple[int, int] | None = None

    __setattr__ = __delattr__ = FrozenDict._refuse

    @classmethod
    def labelled(cls, config: Config, **labels: Any) -> "BestConfig":
        best = cls(config)
        vars(best).update(labels)
        return best

    @classmethod
    def of(cls, winner: Winner, config: Config, shape: Shape, device: Device, stale: bool | None) -> "BestConfig":
        """A winner as the answer for a shape and a device, which need not be its own."""
        series = winner.series
        copied = ("time_us", "spread_us", "lossy", "synchronises", "note", "shipped")
        labels = {name: getattr(winner, name) for name in copied}
        labels["match"] = "exact" if series.shape == shape else "nearest"
        if isinstance(winner, RangeWinner):
            labels |= {"match": "range", "bounds": (winner.low, series.shape[winner.dim])}
        return cls.labelled(
            config,
            variant=series.variant,
            device=series.device,
            borrowed=series.device != device.key,
            stale=stale,
            origin=series.origin.value,
            timing=series.timing or None,
            tuned_shape=series.shape,
            ran=winner.ran if series.shape == shape else None,
            **labels,
        )


def _defaults(variants: Iterable[Variant], device: Device, shape: Shape) -> Iterator[tuple[Variant, Config]]:
    """Each variant's default; then, should those all be known to fail, their other legal configs."""
    offered = []
    for variant in variants:
        space = space_of(variant, device)
        if (config := space.default_config(shape)) is not None:
            yield variant, config
            offered.append((variant, space))
    for variant, space in offered:
        is_small = space.grid_size <= _MOST_LISTED
        configs = space.configs(shape) if is_small else space.sample(shape, random.Random(0), _MOST_LISTED)
        yield from ((variant, config) for config in configs)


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
        self.variant, self._timing, self._lossy, self._only = variant, timing, lossy, only
        self._stores = results_of(db, self.name)[: None if with_shipped else 1]
        self.with_shipped, self.db = with_shipped, db
        self.passed_over: list[str] = []
        self.failures = KnownFailures(self.task or self.name, self.device, db)
        if self.task:
            self.dims = tuple(self.task.dims)
            if (
                variant
                and not self.task.find_variant(variant)
                and not any(s.has_variant(variant) for s in self._stores)
            ):
                self.task.variant(variant)
        elif keys := [key for stored in self._stores if (key := stored.newest_shape_key()) is not None]:
            self.dims = tuple(Shape.from_key(keys[0]))
        else:
            raise LookupError(
                f"unknown task {self.name!r}: it is not built in, and {store_path(db)} has no winner for it; "
                "for your own task, pass the Task or its .py file"
            )

    def _admits(self, name: str, is_lossy: bool, is_opt_in: bool) -> bool:
        is_named = self.variant in (None, name) and (self._only is None or name in self._only)
        return is_named and is_wanted(is_lossy, is_opt_in, name == self.variant, self._lossy)

    def _admits_stored(self, label: Label) -> bool:
        is_timed_so = self._timing is None or label.timing in (self._timing, UNTIMED)
        return is_timed_so and self._admits(label.variant, label.lossy, label.opt_in)

    def _stored_at(self, shape: Shape) -> list[Winner]:
        found = (winner for stored in self._stores for winner in stored.at(self.device.family, shape.key))
        return [winner for winner in found if self._admits_stored(Label.of(winner))]

    def _at(self, shape: Shape) -> list[Winner]:
        return best_first(in_force(self._stored_at(shape), self.task), self.task, self.device)

    @cached_property
    def _indexes(self) -> list[ShapeIndex]:
        return [stored.shapes(self.device.family, self.dims, self._admits_stored) for stored in self._stores]

    @property
    def _tuned(self) -> Iterator[Shape]:
        return (shape for index in self._indexes for shape in index.shapes)

    @property
    def shapes(self) -> list[Shape]:
        return sorted(dict.fromkeys(self._tuned), key=lambda shape: shape.order)

    @property
    def has_float_dims(self) -> bool:
        return any(stored.has_float_dims for stored in self._stores)

    @property
    def winners(self) -> list[Winner]:
        """Those in force, unless they are known to have failed at their shape."""
        found = (winner for shape in self.shapes for winner in self._at(shape))
        return [winner for winner in found if not _ShapeDemand(self, winner.series.shape).failure_where_it_won(winner)]

    def _range_tiers(self, holding: Shape | None = None) -> list[list[RangeWinner]]:
        family = self.device.family
        found = (
            each.ranges(family) if holding is None else each.ranges_holding(family, holding) for each in self._stores
        )
        stored = itertools.chain(*found)
        admitted = (w for w in stored if self._admits_stored(Label.of(w)) and tuple(w.series.shape) == self.dims)
        return range_tiers(admitted, self.task, self.device.key)

    @property
    def ranges(self) -> list[RangeWinner]:
        """Of the first tier, those that are usable at their upper bound. Ask `failures` about the sizes below it."""
        found = next(iter(self._range_tiers()), [])
        return [
            w for w in found if next(self._answers(_ShapeDemand(self, w.series.shape, w), ["range"]), None) is not None
        ]

    def best(self, given: Any, strict: bool = False) -> BestConfig:
        best = next(self.in_order(given))
        if strict and (why := _why_not_strict(best)):
            raise self._miss(f"no strict answer for shape {self._whole_shape(given)} on {self.device.key}: {why}.")
        return best

    def in_order(self, given: Any) -> Iterator[BestConfig]:
        """Every config that may be served for a shape, best first. LookupError if there is none."""
        shape, self.passed_over, has_any = self._whole_shape(given), [], False
        for best in self._answers(_ShapeDemand(self, shape), MATCHES):
            has_any = True
            yield BestConfig.labelled(best, **vars(best) | {"passed_over": tuple(self.passed_over)})
        if not has_any and self.task is None:
            raise self._miss(
                f"task {self.name} has no usable winner for shape {shape} on {self.device.key}; "
                "pass the Task or its .py file, so that a neighbour's config or the default can be checked for it."
            )
        if not has_any:
            which = f"variant {self.variant}" if self.variant else "any variant"
            raise self._miss(
                f"task {self.name} has no usable config of {which} for shape {shape} on {self.device.key}."
            )

    def _answers(self, demand: "_ShapeDemand", matches: Sequence[Match]) -> Iterator[BestConfig]:
        task, shape = self.task, demand.shape
        if task is None and "exact" in matches and (files := namesakes(self._stored_at(shape))):
            self._report(f"Several tasks are called {self.name}; pass the one meant: {', '.join(files)}.")
        has_warned = False
        for choice in choose(demand, matches):
            winner = choice.winner
            stored = winner and f"The stored config of {choice.variant} for {winner.series.shape}"
            if winner and choice.reason == OUTDATED:
                if not has_warned:
                    self._report(outdated_warning(self.name, renewal(winner, task, self.db, self.device)))
                has_warned = True
            elif choice.fitted is None:  # a config with no parameters is an empty dict
                if choice.reason:
                    what = stored or f"The config {config_text(choice.config)} of {choice.variant}"
                    self._report(f"{what} is not used: {choice.reason}.")
            elif winner:
                if task and task.find_variant(choice.variant) and (file := other_file(winner, task)):
                    self._report(f"{stored} is stale: it is of the task {self.name} in {file}.")
                if is_our_choice(winner) and toolchain_differs(winner.series, task):
                    self._report(toolchain_warning(self.name, renewal(winner, task, self.db, self.device)))
                yield BestConfig.of(winner, choice.fitted, shape, self.device, is_stale(winner, task))
            elif task:
                labels = {
                    "variant": choice.variant,
                    "device": self.device.key,
                    "lossy": task.variant(choice.variant).lossy,
                }
                yield BestConfig.labelled(choice.fitted, match="default", **labels)

    def _miss(self, message: str) -> LookupError:
        return LookupError(" ".join([message, *self.passed_over]))

    def _report(self, message: str) -> None:
        if len(self.passed_over) < _MOST_REPORTED and message not in self.passed_over:
            self.passed_over.append(message)

    def _whole_shape(self, given: Any) -> Shape:
        """An omitted dim takes the largest value tuned with the given ones, else the task's assumed value."""
        if self.task is None:
            return parse_shape(given, self._dims_of(given))
        part = parse_shape(given, self.dims, self.task.optional_dims)
        tuned = [shape for shape in self._tuned if part.items() <= shape.items()] if len(part) < len(self.dims) else []
        return self.task.shape(max(tuned, key=lambda s: s.order) if tuned else Shape(self.task.optional_dims, **part))

    def _dims_of(self, given: Any) -> Sequence[str]:
        """A kernel's keys may differ in their dims, as when an argument is a tensor in some launches only."""
        return tuple(given) if isinstance(given, Shape) and self._stored_at(given) else self.dims

    def exact(self, shape: Shape) -> BestConfig | None:
        return next(self._answers(_ShapeDemand(self, shape), ["exact"]), None)

    def takes(self, shape: Shape) -> bool:
        try:
            return bool(self.task is None or self.task.shape(shape))
        except InputError:
            return False

    def default(self, shape: Shape) -> BestConfig | None:
        return next(self._answers(_ShapeDemand(self, shape), ["default"]), None)

    def lends(self, best: BestConfig, shapes: Iterable[Shape]) -> bool:
        """Whether an answer may be used as it is at other shapes, for a file whose reader takes the nearest row."""
        if best.tuned_shape is None:
            return True
        stored = itertools.chain(*self._range_tiers(best.tuned_shape)) if best.bounds else self._at(best.tuned_shape)
        same = (w for w in stored if (w.series.shape, w.series.variant) == (best.tuned_shape, best.variant))
        winner = next((w for w in same if w.config == best and not is_outdated(w, self.task)), None)
        if winner is None or not is_our_choice(winner):
            return winner is not None or best.origin != Origin.MEASURED or best.shipped
        demands = (_ShapeDemand(self, shape, winner) for shape in shapes)
        return all(any(choice.fitted == best for choice in choose(demand, ["nearest"])) for demand in demands)

    def exact_winners(self) -> dict[Shape, BestConfig]:
        return {shape: best for shape in self.shapes if (best := self.exact(shape)) is not None}

    def offers(self, match: Match, shape: Shape) -> Iterator[Choice]:
        if match == "default":
            admitted = (v for v in (self.task.variants if self.task else ()) if self._admits(v.name, v.lossy, v.opt_in))
            variants = (v for v in admitted if v.name == self.variant or not v.why_unavailable(self.device))
            return (Choice(match, variant.name, config) for variant, config in _defaults(variants, self.device, shape))
        winners: Iterable[Winner]
        if match == "range":
            winners = (winner for tier in self._range_tiers(shape) for winner in covering(tier, shape))
        else:
            winners = self._at(shape) if match == "exact" else self._by_nearness(shape) if self.task else ()
        return (Choice(match, winner.series.variant, winner.config, winner) for winner in winners)

    def _by_nearness(self, shape: Shape) -> Iterator[Winner]:
        found = (index.by_nearness(shape) for index in self._indexes)
        distinct = itertools.groupby(heapq.merge(*found, key=lambda pair: (pair[0], pair[1].order)))
        for (distance, other), _ in itertools.islice(distinct, _MOST_NEIGHBOURS):
            yield from self._at(other) if distance else ()


def _why_not_strict(best: BestConfig) -> str | None:
    if best.match != "exact":
        return f"the match is {best.match}"
    if best.stale is not False:
        return "its winner is not known to be fresh"
    return f"its winner is borrowed from {best.device}" if best.borrowed else None


class _ShapeDemand(Demand):
    """One shape of a catalogue's task. With `only`, that winner is all that is offered."""

    def __init__(self, catalogue: Catalogue, shape: Shape, only: Winner | None = None) -> None:
        self._catalogue, self._task, self.shape, self._only = catalogue, catalogue.task, shape, only

    def offers(self, match: Match) -> Iterable[Choice]:
        if self._only:
            return [Choice(match, self._only.series.variant, self._only.config, self._only)]
        return self._catalogue.offers(match, self.shape)

    def _space(self, offer: Choice) -> Space | None:
        variant = self._task and self._task.find_variant(offer.variant)
        return space_of(variant, self._catalogue.device) if variant else None

    def is_outdated(self, winner: Winner) -> bool:
        task = self._task
        if task and not task.find_variant(winner.series.variant) and not self._catalogue.variant:
            return False  # `fit` refuses it, as it does another task's
        return is_outdated(winner, task) and not (task and is_of_another_task(winner, task))

    def is_vouched_for(self, offer: Choice, fitted: Config) -> bool:
        catalogue, space = self._catalogue, self._space(offer)
        if offer.match == "range" or not (offer.winner and self._task and space):
            return offer.match == "range"  # an interval is stored only once it has passed at its awkward sizes
        default = next(catalogue.offers("default", self.shape), None)
        if default and (default.variant, default.config) == (offer.variant, fitted):
            return True
        history = history_of(offer.winner, catalogue.db, catalogue.device.family, space.derived)
        if any(catalogue.failures.why(offer.variant, trial.config, series.shape) for series, trial in history.faults):
            return False  # whatever spoke for it has been proved wrong
        variant = self._task.variant(offer.variant)
        if space.legal or isinstance(variant.prepare or variant.run, Entry):  # a built-in kernel takes every size
            return True
        return is_bracketed(self.shape, fitted, history.passed_shapes.around(self.shape))

    def fit(self, offer: Choice) -> Config | None:
        if not (winner := offer.winner):
            return offer.config
        if self._task and (space := self._space(offer)):
            return None if is_of_another_task(winner, self._task) else space.fit(offer.config, self.shape)
        # With no space at hand only the tuned sizes are safe. A variant that the task has dropped must be named.
        is_safe = winner.series.shape == self.shape or (isinstance(winner, RangeWinner) and winner.throughout)
        return offer.config if is_safe and (self._task is None or self._catalogue.variant) else None

    def why_unfit(self, offer: Choice) -> str:
        assert offer.winner
        if self._task and is_of_another_task(offer.winner, self._task):
            return f"it is of the task {self._task.name} in {other_file(offer.winner, self._task)}"
        return why_unusable(offer.winner, self._task, self._catalogue.device) or ""

    def failure_here(self, offer: Choice, fitted: Config) -> Verdict | None:
        source = code_of(offer.winner) if offer.winner else None
        return self._catalogue.failures.why(offer.variant, fitted, self.shape, source, self._space(offer))

    def failure_where_it_won(self, winner: Winner) -> Verdict | None:
        return self._catalogue.failures.why(winner.series.variant, winner.config, winner.series.shape, code_of(winner))
