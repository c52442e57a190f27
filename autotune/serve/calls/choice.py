"""A function's call as a demand for a config: which stored winners are for its form and its size."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autotune.core.devices import Device
from autotune.db.task_results import StoredResults, results_of
from autotune.records import Config, Origin, RangeWinner, Shape, Winner
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.form import SIZE, size_in, stored_shape, template_in
from autotune.serve.calls.lookups import VARIANT, Question
from autotune.serve.choice import Choice, Demand, Match
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.winners import best_first
from autotune.tasks.fingerprint import Fingerprint

_FIXED_NUMBER = re.compile(r"(?<!M\+)[0-9]+(?![0-9M])")  # in a template, one that does not follow the size


class FunctionResults:
    """What some stores have for one function on one family of devices. Each form reads only its own."""

    def __init__(self, function: str, code: Fingerprint, device: Device, stores: Sequence[Path]) -> None:
        self.code, self._device = code, device
        self._stored = [results_of(store, function)[0] for store in stores]
        self._failures = [KnownFailures(function, device, store) for store in stores]

    def sizes_for(self, form: Shape) -> dict[Shape, int]:
        """The templates that give a form, each with its size. Runs that saw other sizes may have made several."""
        numbers = set(_FIXED_NUMBER.findall(form.key))
        every = (line for stored in self._stored for line in stored.lines(self._device.family))
        lines = (line for line in every if numbers >= set(_FIXED_NUMBER.findall(line)))
        return {
            template: size for template in map(Shape.from_key, lines) if (size := size_in(template, form)) is not None
        }

    def shapes_at(self, template: Shape, size: int) -> list[Shape]:
        """A template with no `M` has the size 0, and may be stored under any."""
        if size:
            return [stored_shape(template, size)]
        keys = (key for stored in self._stored for key in stored.keys_on(self._device.family, template.key))
        return list(map(Shape.from_key, dict.fromkeys(keys)))

    def winners_at(self, template: Shape, size: int) -> list[Winner]:
        """The best of each store first."""
        return [winner for stored in self._stored for winner in self._winners_in(stored, template, size)]

    def _winners_in(self, stored: StoredResults, template: Shape, size: int) -> list[Winner]:
        family = self._device.family
        found = [winner for shape in self.shapes_at(template, size) for winner in stored.at(family, shape.key)]
        ranges = stored.ranges(family, None, template.key)
        found += [winner for winner in ranges if not size or winner.low <= size <= winner.series.shape[SIZE]]
        ours = [w for w in found if (w.series.variant, w.series.origin) == (VARIANT, Origin.MEASURED) and w.evidence]
        return best_first(ours, None, self._device)

    def failures_at(self, shape: Shape) -> list[Verdict]:
        return [verdict for known in self._failures for verdict in known.at(VARIANT, shape, self.code).values()]


class CallDemand(Demand):
    """It reads all that it needs as it is made. question: the call's first lookup."""

    def __init__(self, results: FunctionResults, form: Shape, question: Question) -> None:
        self._results, self._question, self._sizes = results, question, results.sizes_for(form)
        self._winners = [winner for place in self._sizes.items() for winner in results.winners_at(*place)]
        self._here = [shape for place in self._sizes.items() for shape in results.shapes_at(*place)]
        shapes = {*self._here, *(winner.series.shape for winner in self._winners)} if self._winners else ()
        self._failures = {shape: results.failures_at(shape) for shape in shapes}

    def size_for(self, winner: Winner) -> int:
        return self._sizes[template_in(winner.series.shape)] or winner.series.shape[SIZE]

    def offers(self, match: Match) -> Iterator[Choice]:
        matching = (
            winner for winner in self._winners if match == ("range" if isinstance(winner, RangeWinner) else "exact")
        )
        return (Choice(match, VARIANT, winner.config, winner) for winner in matching)

    def is_outdated(self, winner: Winner) -> bool:
        return winner.series.source != self._results.code.digest

    def fit(self, offer: Choice) -> Config | None:
        """The tuned parameters. The library has the say on the others."""
        assert offer.winner
        evidence = CallEvidence.of(offer.winner)
        is_known = {name for name in evidence.tuned if not name[0].isdecimal()} <= self._question.own.keys()
        if not (is_known and evidence.covers(0, self._question, self.size_for(offer.winner))):
            return None
        return {name: offer.config[name] for name in evidence.tuned}

    def is_vouched_for(self, offer: Choice, fitted: Any) -> bool:
        return offer.match == "range"  # an interval is stored only once it has passed at its awkward sizes

    def _failure_among(self, shapes: list[Shape], config: Config) -> Verdict | None:
        verdicts = (each for shape in shapes for each in self._failures[shape])
        return next((each for each in verdicts if config.items() <= each.trial.config.items()), None)

    def failure_here(self, offer: Choice, fitted: Config) -> Verdict | None:
        return self._failure_among(self._here, fitted)

    def failure_where_it_won(self, winner: Winner) -> Verdict | None:
        return self._failure_among([winner.series.shape], winner.config)
