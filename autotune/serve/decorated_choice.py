"""A launch of a kernel with our decorator as a demand for a config: the winners of its own task are offered too."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autotune.core.shapes import serving_distance
from autotune.db.location import store_path
from autotune.errors import InputError
from autotune.launches.launch import Launch, dtype_of
from autotune.records import Config, RangeWinner, Shape, Status, Winner
from autotune.serve import memo
from autotune.serve.choice import Choice, Match, is_bracketed
from autotune.serve.failures import Verdict
from autotune.serve.kernel_choice import LaunchDemand, nearest_first
from autotune.serve.kernel_results import KEY, task_results
from autotune.serve.staleness import is_our_choice
from autotune.serve.winners import covering
from autotune.tasks.source import fingerprints_of, has_changed
from autotune.tasks.triton_kernel import VARIANT, dims_of, encode, text_of


class DecoratedDemand(LaunchDemand):
    """For a kernel with our decorator. It is also offered the winners of its own task, whose shapes are not keys."""

    def __init__(self, launch: Launch, stores: Sequence[Path]) -> None:
        super().__init__(launch, stores, reads_every_key=True)
        self._tuned = launch.launched
        self._choices = self._tuned.choices
        with memo.lock:
            read = [(store, found) for store in stores for found in task_results(launch, store)]
        self._results = [found for _, found in read]
        self._distances = [(self._distance(winner), winner) for found in self._results for winner in found.winners]
        self._of_its_task = {id(winner): store for store, found in read for winner in (*found.winners, *found.ranges)}

    def is_of_its_task(self, winner: Winner | None) -> bool:
        return id(winner) in self._of_its_task

    def store_of(self, winner: Winner) -> Path | None:
        """Of a winner of its task. None for the store that commands use by default."""
        return None if (store := self._of_its_task[id(winner)]) == store_path(None) else store

    def winners(self, match: Match) -> list[Winner]:
        """Without those of earlier code that have since been renewed."""
        found = self._winners(match)
        renewed = {match == "range" or w.series.shape for w in found if not self.is_outdated(w)}
        return [w for w in found if not self.is_outdated(w) or (match == "range" or w.series.shape) not in renewed]

    def _winners(self, match: Match) -> list[Winner]:
        if match == "exact":
            exact = [winner for distance, winner in self._distances if distance == 0]
            return sorted([*exact, *super().winners(match)], key=self.is_outdated)
        if match == "nearest":
            return [*nearest_first(iter(self._distances)), *super().winners(match)]
        arguments = {name.lower() for name in self.launch.arguments}
        ranges = [winner for found in self._results for winner in found.ranges if winner.dim.lower() in arguments]
        shapes = dict.fromkeys(filter(None, (self._in_dims_of(winner.series.shape) for winner in ranges)))
        return [winner for shape in shapes for winner in covering(ranges, shape)]

    def is_outdated(self, winner: Winner) -> bool:
        """The launching function and the check count too, where the program has made the kernel's task."""
        if not self.is_of_its_task(winner):
            return super().is_outdated(winner)
        sources = (fingerprints_of(task, task.variant(VARIANT)) for task in self._tuned.tasks)
        changes = [has_changed(winner.series.source, winner.migrated, today, parts=2) for today in sources]
        return is_our_choice(winner) and (super().is_outdated(winner) or (bool(changes) and all(changes)))

    @property
    def has_pruner(self) -> bool:
        return bool(self._tuned.own_pruner)

    def is_vouched_for(self, offer: Choice, fitted: Any) -> bool:
        winner, space = offer.winner, self._choices.space
        assert winner
        if self.has_pruner or text_of(fitted) == text_of(self.launch.allowed[0]):
            return offer.match != "range" or self._distance(winner) < math.inf
        if offer.match == "range":
            return self._is_in_line_with(winner)
        if space.legal or not self.is_of_its_task(winner):
            return bool(space.legal) or super().is_vouched_for(offer, fitted)
        ran, passes = (
            {each.series.shape: each.ran for _, each in self._distances},
            self.passes_of(winner, space.derived),
        )
        keys = filter(None, (self._key_in(ran.get(series.shape, trial.ran)) for series, trial in passes))
        return is_bracketed(self.key, encode(fitted), keys)

    def _is_in_line_with(self, winner: Winner) -> bool:
        """Whether the key differs from an interval's only by the size. The task's dims may leave a part of it out."""
        assert isinstance(winner, RangeWinner)
        top, asked = winner.series.shape[winner.dim], (self._in_dims_of(winner.series.shape) or Shape()).get(winner.dim)
        if (key := self._key_in(winner.ran)) is None:
            return True
        if self._choices.space.legal:
            return self._distance(winner) < math.inf
        pairs = ((value, self.key.get(name)) for name, value in key.items())
        return all(then == now or (then, now) == (top, asked) for then, now in pairs)

    def _key_in(self, ran: Config | None) -> Shape | None:
        """The key that the kernel was launched with, where a result says so."""
        defaults = {name: value for name, value in self.launch.triton.defaults.items() if name in self._tuned.keys}
        stored = (ran or {}).get(KEY)  # a list, in a trial of an early format
        return Shape(defaults | Shape.from_key(stored)) if stored and isinstance(stored, str) else None

    def _distance(self, winner: Winner) -> float:
        key = self._key_in(winner.ran)
        return serving_distance(self.key, key) if key else self._distance_by_dims(winner.series.shape)

    def _distance_by_dims(self, shape: Shape) -> float:
        """For a result that does not say its key, such as an import."""
        asked = self._in_dims_of(shape)
        return serving_distance(asked, shape) if asked else math.inf

    def _in_dims_of(self, shape: Shape) -> Shape | None:
        """This launch as a shape of the task. None unless its dims are named after arguments."""
        scalars = dims_of(self.launch.arguments)
        given = {name.lower(): value for name, value in scalars.items()} | scalars
        dims = {dim: given.get(dim, given.get(dim.lower(), value)) for dim, value in shape.items()}
        if shape.get("dtype") in set(map(dtype_of, self.launch.arguments.values())) - {""}:
            dims["dtype"] = shape["dtype"]
        return Shape(dims) if any(dim.lower() in given and dim != "dtype" for dim in shape) else None

    def fit(self, offer: Choice) -> Any | None:
        if not (offer.winner and self.is_of_its_task(offer.winner)):
            return super().fit(offer)
        return self._resolve(offer.config, offer.winner.series.shape, self._distance(offer.winner) == 0)

    def why_unfit(self, offer: Choice) -> str:
        if offer.match == "exact" and offer.winner and self.is_of_its_task(offer.winner):
            return self._choices.space.misfit(self._choices.completed(offer.config), offer.winner.series.shape) or ""
        return ""

    def _resolve(self, row: Config, shape: Shape, is_its_own: bool) -> Any | None:
        if not is_its_own and self._choices.has_rules_for_shapes:
            # A Space's rules must see this launch's sizes, not the neighbour's.
            asked = self._in_dims_of(shape)
            if not asked or not {key.lower() for key in self._tuned.keys} <= {dim.lower() for dim in asked}:
                return None
            shape = asked
        try:
            fitted = self._choices.space.fit(self._choices.completed(row), shape)
        except InputError:  # the rules are for other dims than it was tuned with
            return None
        return None if fitted is None else self._choices.resolve(fitted, self.launch)

    def failures(self) -> Iterator[tuple[str, Verdict, bool]]:
        # Several shapes may launch with one key. What is wrong for any of them can't be served for that key.
        distances = {winner.series.shape: distance for distance, winner in reversed(self._distances)}
        for shape, verdicts in (pair for found in self._results for pair in found.failures.items()):
            is_here = (distances[shape] if shape in distances else self._distance_by_dims(shape)) == 0
            for verdict in verdicts:
                matters = is_here or verdict.trial.status == Status.WRONG_RESULT
                if matters and (config := self._resolve(verdict.trial.config, shape, True)):
                    yield text_of(config), verdict, is_here
        yield from super().failures()

    def failure_where_it_won(self, winner: Winner) -> Verdict | None:
        failed = (verdict for found in self._results for verdict in found.failures.get(winner.series.shape, ()))
        own = next((verdict for verdict in failed if verdict.trial.config == winner.config), None)
        return own or super().failure_where_it_won(winner)
