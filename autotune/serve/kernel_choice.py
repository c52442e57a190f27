"""The configs that a decorated kernel may launch with, best first."""

import math
import warnings
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from autotune.core.shapes import serving_distance
from autotune.errors import InputError, UnusableConfigWarning
from autotune.records import Config, Shape, Status, Trial, Winner
from autotune.serve import memo
from autotune.serve.kernel_configs import Listed, dims_of
from autotune.serve.kernel_results import KEY, Results, is_of_other_code, read_results, what_changed
from autotune.serve.ranges import covering
from autotune.serve.triton_kernel import dtype_of
from autotune.serve.triton_launch import Launch
from autotune.serve.triton_stores import Captured, captured, read_each, stores_for, warn_once
from autotune.serve.triton_values import stored_text, text_of


class Chooser:
    """For one kernel, until `reload`."""

    def __init__(self, tuned: Any) -> None:
        self._tuned = tuned
        self._results: dict[tuple[Path, str], list[Results]] = {}

    def candidates(self, launch: Launch) -> Iterator[Any]:
        """Its key's winners; those of a range, then of the nearest keys; then the list. None that is wrong here."""
        # On meta tensors another kernel is being compiled for tuning.
        if any(getattr(each, "is_meta", False) for each in launch.arguments.values()):
            return iter(launch.allowed)
        with memo.lock:
            stores = stores_for(own=self._tuned.db)
            results = [found for store in stores for found in self._read(launch, store)]
            return _Choice(launch, results, [captured(launch, store) for store in stores]).candidates()

    def _read(self, launch: Launch, store: Path) -> list[Results]:
        if (place := (store, launch.device.key)) not in self._results:
            self._results[place] = read_each([store], lambda _: [read_results(launch.kernel, launch.device, store)])
        return self._results[place]


class _Choice:
    def __init__(self, launch: Launch, results: list[Results], captures: list[Captured]) -> None:
        self._launch, self._results, self._captures = launch, results, captures
        self._tuned = launch.kernel.launched
        self._choices = self._tuned.choices
        self._gaps = [(self._gap(winner), winner) for found in results for winner in found.winners]

    def candidates(self) -> Iterator[Any]:
        barred, suspect = self._failed()
        found, demoted = False, []
        for config, is_exact in self._in_order():
            if (text := text_of(config)) in barred:
                continue
            found = True
            if is_exact or text not in suspect:
                yield config
            else:
                demoted.append(config)
        if not found:
            reason = next(iter(barred.values()))
            raise LookupError(
                f"every config of {self._tuned.name} has failed for {self._launch.key.key}; one of them with "
                f"{reason.status}: {reason.error}. Mend the kernel, or tune it again with --retry-failed"
            )
        yield from demoted

    def _in_order(self) -> Iterator[tuple[Any, bool]]:
        """Each config, and whether it was checked with this key."""
        launch = self._launch
        exact = [winner for gap, winner in self._gaps if gap == 0]
        fresh = [winner for winner in exact if not is_of_other_code(winner.series, launch.kernel)]
        near = [winner for gap, winner in sorted(self._gaps, key=itemgetter(0)) if 0 < gap < math.inf]
        for config in chain(self._configs(fresh), self._captured(exact=True), self._configs(exact)):
            yield config, True
        for winner in exact[:1]:
            self._warn_if_dropped(winner)
        for config in self._configs(self._covering()):
            yield config, True
        for config in chain(self._configs(near), self._captured(exact=False), launch.allowed):
            yield config, False

    def _gap(self, winner: Winner) -> float:
        stored = (winner.ran or {}).get(KEY)
        if stored:
            defaults = {n: v for n, v in self._launch.kernel.defaults.items() if n in self._tuned.keys}
            return serving_distance(self._launch.key, Shape(defaults | Shape.from_key(stored)))
        return self._gap_by_dims(winner.series.shape)

    def _gap_by_dims(self, shape: Shape) -> float:
        """For a result that does not say its key, such as an import."""
        asked = self._in_dims_of(shape)
        return serving_distance(asked, shape) if asked else math.inf

    def _in_dims_of(self, shape: Shape) -> Shape | None:
        """This launch as a shape of the task. None unless its dims are named after arguments."""
        scalars = dims_of(self._launch.arguments)
        given = {name.lower(): value for name, value in scalars.items()} | scalars
        dims = {dim: given.get(dim, given.get(dim.lower(), value)) for dim, value in shape.items()}
        if shape.get("dtype") in set(map(dtype_of, self._launch.arguments.values())) - {""}:
            dims["dtype"] = shape["dtype"]
        return Shape(dims) if any(dim.lower() in given and dim != "dtype" for dim in shape) else None

    def _covering(self) -> list[Winner]:
        arguments = {name.lower() for name in self._launch.arguments}
        ranges = [winner for found in self._results for winner in found.ranges if winner.dim.lower() in arguments]
        shapes = dict.fromkeys(filter(None, (self._in_dims_of(winner.series.shape) for winner in ranges)))
        return [winner for shape in shapes for winner in covering(ranges, shape)]

    def _captured(self, exact: bool) -> Iterator[Any]:
        launch = self._launch
        winners = (winner for each in self._captures for found in each.winners.values() for winner in found)
        gaps = sorted(((serving_distance(launch.key, w.series.shape), w) for w in winners), key=itemgetter(0))
        wanted = (winner for gap, winner in gaps if (gap == 0 if exact else 0 < gap < math.inf))
        return filter(None, map(launch.captured_config, wanted))

    def _configs(self, winners: list[Winner]) -> Iterator[Any]:
        for winner in winners:
            if (config := self._resolve(winner.config, winner.series.shape, self._gap(winner) == 0)) is not None:
                if changed := what_changed(winner, self._launch.kernel):
                    warn_once(f"A stored config of {self._tuned.name} is stale: {changed} has changed. Tune it again.")
                yield config

    def _resolve(self, row: Config, shape: Shape, is_its_own: bool) -> Any | None:
        if not (is_its_own or isinstance(self._choices, Listed)):
            # A Space's rules must see this launch's sizes, not the neighbour's.
            asked = self._in_dims_of(shape)
            if not asked or not {key.lower() for key in self._tuned.keys} <= {dim.lower() for dim in asked}:
                return None
            shape = asked
        try:
            fitted = self._choices.space.fit(self._choices.completed(row), shape)
        except InputError:  # the rules are for other dims than it was tuned with
            return None
        return None if fitted is None else self._choices.resolve(fitted, self._launch)

    def _warn_if_dropped(self, winner: Winner) -> None:
        if why := self._choices.space.misfit(self._choices.completed(winner.config), winner.series.shape):
            message = f"The stored config of {self._tuned.name} for {winner.series.shape} is not used: {why}."
            warnings.warn(message, UnusableConfigWarning, stacklevel=2)

    def _failed(self) -> tuple[dict[str, Trial], set[str]]:
        """By their text: the configs that have failed with this key, and those that gave a wrong result with any."""
        barred, suspect = {}, set()
        for text, trial, is_here in self._failures():
            if is_here:
                barred[text] = trial
            if trial.status == Status.WRONG_RESULT:
                suspect.add(text)
        return barred, suspect

    def _failures(self) -> Iterator[tuple[str, Trial, bool]]:
        # Several shapes may launch with one key. What is wrong for any of them can't be served for that key.
        gaps = {winner.series.shape: gap for gap, winner in reversed(self._gaps)}
        for shape, trials in (pair for found in self._results for pair in found.failures.items()):
            is_here = (gaps[shape] if shape in gaps else self._gap_by_dims(shape)) == 0
            for trial in trials:
                matters = is_here or trial.status == Status.WRONG_RESULT
                if matters and (config := self._resolve(trial.config, shape, True)):
                    yield text_of(config), trial, is_here
        for key, trials in (pair for each in self._captures for pair in each.failures.items()):
            yield from ((stored_text(trial.config), trial, key == self._launch.key.key) for trial in trials)
