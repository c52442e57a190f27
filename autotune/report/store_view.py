"""The part of a store that `show` and `report` were asked about."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from autotune.core.devices import named_device, resolve_device
from autotune.core.shapes import Piece, parse_shape
from autotune.db.names import full_task_name, stored_key
from autotune.db.rows import read_doubted, read_every_winner, read_ranges, read_task_names
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.records import RangeWinner, Series, Shape, Status, Trial, Winner
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.winners import code_of, in_force, pieces, preference, range_tiers
from autotune.tasks.load import BUILT_IN, find_task, load_task
from autotune.tasks.source import LOADABLE, Source
from autotune.tasks.task import Task


class Ranking(NamedTuple):
    """The task, device, timing mode and origin that results must share for their times to be ranked together."""

    task: str
    device: str
    timing: str
    origin: str

    @classmethod
    def of(cls, series: Series) -> "Ranking":
        return cls(series.task, series.device, series.timing, series.origin.value)


@dataclass(frozen=True)
class Selection:
    """The options that narrow `show` and `report`. None matches anything."""

    task: str | None = None
    shape: str | None = None
    variant: str | None = None
    device: str | None = None
    timing: str | None = None


@dataclass(frozen=True)
class TunedShape:
    """The winners of one shape within one `Ranking`."""

    group: Ranking
    shape: Shape
    winners: Sequence[Winner]  # one for each variant, best first

    @property
    def best(self) -> Winner:
        """As a lookup chooses: an opt-in variant only if there is no other."""
        return next((winner for winner in self.winners if not winner.opt_in), self.winners[0])


def _conditions(series: Series) -> tuple[Any, ...]:
    return series.place, series.toolchain, Source.parse(series.source).of_trials


def _in_order(winners: Iterable[Winner]) -> list[Winner]:
    return sorted(winners, key=lambda w: (w.series.task, w.series.device, w.series.shape.order, preference(w)))


class StoreView:
    """The winners, ranges and trials of a store that match a `Selection`. Each is read when it is first needed."""

    def __init__(self, store: Store, selection: Selection) -> None:
        self.store, self._selection = store, selection
        self.tasks: dict[str, Task] = {name: load_task(name) for name in BUILT_IN}
        self._known: dict[tuple[str, str], KnownFailures] = {}
        name = selection.task
        if name and (loaded := find_task(name)):
            name, self.tasks[loaded.name] = loaded.name, loaded
        elif name:
            name = full_task_name(store.path, name)
        self.task, self.device = name, selection.device and resolve_device(selection.device).key
        self._all_winners = read_every_winner(store.path, name)
        if name and name not in self.tasks and name not in read_task_names(store.path):
            raise InputError(f"unknown task {name!r}: it is not built in, and {store.path} has nothing of it")
        if selection.shape and not name:
            raise InputError("--shape needs --task, which says what its parts mean")
        shape = self._shape = self._shape_of(name, selection.shape) if name and selection.shape else None
        wanted = vars(selection) | {"task": name, "device": self.device, "shape": shape}
        self._wanted = {column: value for column, value in wanted.items() if value}
        self._query = self._wanted | ({"shape": shape.key} if shape else {})

    def in_store(self, path: Path) -> "StoreView":
        """The same selection from another store."""
        if not path.exists():
            raise InputError(f"there is no store at {path}")
        return StoreView(Store(path), self._selection)

    def _shape_of(self, name: str, typed: str) -> Shape:
        task = self.tasks.get(name)
        return parse_shape(typed, task.dims) if task else stored_key(self.store.path, name, typed)

    def matches(self, series: Series) -> bool:
        return all(getattr(series, column) == value for column, value in self._wanted.items())

    @cached_property
    def counts(self) -> dict[Series, dict[Status, int]]:
        return self.store.trial_counts()

    def tried(self, series: Series) -> Counter[Status]:
        """The count of a series' trials by status, with those it took over when only the space's values changed."""
        return self._counts_by_conditions.get(_conditions(series), Counter())

    @cached_property
    def _counts_by_conditions(self) -> dict[Any, Counter[Status]]:
        found: dict[Any, Counter[Status]] = {}
        for series, counts in self.counts.items():
            found.setdefault(_conditions(series), Counter()).update(counts)
        return found

    def task_option(self, name: str) -> str | None:
        """What `--task` takes for a task, if that is known."""
        if name in BUILT_IN or (name == self.task and str(self._selection.task).endswith(".py")):
            return name if name in BUILT_IN else self._selection.task
        places = (w.defined_in or "" for w in self._all_winners if w.series.task == name)
        return next((place.removesuffix(LOADABLE) for place in places if place.endswith(LOADABLE)), None)

    @cached_property
    def every_winner(self) -> list[Winner]:
        """All matching winners, including those of earlier sources and other toolchains."""
        return _in_order(winner for winner in self._all_winners if self.matches(winner.series))

    @cached_property
    def winners(self) -> list[Winner]:
        """One for each variant and shape, as a lookup on this machine chooses it."""
        by_task = itertools.groupby(self.every_winner, key=lambda winner: winner.series.task)
        return _in_order(w for name, found in by_task for w in in_force(found, self.tasks.get(name), per_file=True))

    @cached_property
    def ranges(self) -> list[Piece]:
        """Each interval's first choice. `--shape` selects the interval that holds it."""
        shape, found = self._shape, []
        by_group: dict[Ranking, list[RangeWinner]] = {}
        for winner in read_ranges(self.store.path, self.task):
            if self.matches(replace(winner.series, shape=shape or winner.series.shape)):
                by_group.setdefault(Ranking.of(winner.series), []).append(winner)
        for group, winners in sorted(by_group.items()):
            found += pieces(range_tiers(winners, self.tasks.get(group.task), group.device)[0])
        return [piece for piece in found if shape is None or shape in piece.span]

    def failure_of(self, winner: Winner) -> Verdict | None:
        """Why no lookup serves it, if it has failed in another timing mode or under this toolchain."""
        series = winner.series
        if (device := named_device(series.device)) is None or (series.task, series.shape) not in self._with_failures:
            return None
        if (key := (series.task, series.device)) not in self._known:
            self._known[key] = KnownFailures(self.tasks.get(series.task, series.task), device, self.store.path)
        return self._known[key].why(series.variant, winner.config, series.shape, code_of(winner))

    @cached_property
    def _with_failures(self) -> set[tuple[str, Shape]]:
        """Those where a winner's config has some failure, which spares a query for each of the others."""
        return read_doubted(self.store.path)

    @cached_property
    def groups(self) -> dict[Ranking, list[TunedShape]]:
        places: dict[Ranking, dict[Shape, list[Winner]]] = {}
        for winner in self.winners:
            places.setdefault(Ranking.of(winner.series), {}).setdefault(winner.series.shape, []).append(winner)
        return {group: [TunedShape(group, *pair) for pair in shapes.items()] for group, shapes in places.items()}

    def tuned(self) -> Iterator[TunedShape]:
        return itertools.chain.from_iterable(self.groups.values())

    def trials(self) -> list[tuple[Series, Trial]]:
        return self.store.trials(**self._query)

    def failures(self) -> list[tuple[Series, Trial]]:
        return self.store.failures(**self._query)

    def finalists(self) -> list[tuple[Series, Trial]]:
        return self.store.finalists(**self._query)

    def search_of(self, tuned: TunedShape) -> list[Trial]:
        """The trials behind a shape's winners, oldest first. After a recheck, those of the last full search."""
        by_series: dict[Series, list[Trial]] = {}
        for series, trial in self.store.trials(**tuned.group._asdict(), shape=tuned.shape.key):
            if self.matches(series):
                by_series.setdefault(series, []).append(trial)
        current = {winner.series for winner in tuned.winners}
        chosen: dict[str, list[Trial]] = {}
        for series, trials in sorted(
            by_series.items(), key=lambda item: len(item[1]) * (4 if item[0] in current else 1)
        ):
            chosen[series.variant] = trials
        return sorted(itertools.chain(*chosen.values()), key=lambda trial: trial.created_at)
