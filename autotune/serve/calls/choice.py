"""A function's call as a demand for a config: which stored winners are for its form and its size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.core.devices import Device
from autotune.db.task_results import results_of
from autotune.records import Config, Origin, RangeWinner, Shape, Winner
from autotune.serve.calls.evidence import CallEvidence
from autotune.serve.calls.form import SIZE, size_in, stored_shape, template_in
from autotune.serve.calls.lookups import VARIANT, Question
from autotune.serve.choice import Choice, Demand, Match
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.winners import best_first
from autotune.tasks.fingerprint import Fingerprint


class FunctionResults:
    """What a store has for one function on one family of devices."""

    def __init__(self, function: str, code: Fingerprint, device: Device, store: Path) -> None:
        self.code, stored = code, results_of(store, function)[0]
        found = [*stored.at(device.family, None), *stored.ranges(device.family)]
        ours = [w for w in found if (w.series.variant, w.series.origin) == (VARIANT, Origin.MEASURED) and w.evidence]
        self.winners: dict[Shape, list[Winner]] = {}  # by template, best first
        for winner in best_first(ours, None, device):
            self.winners.setdefault(template_in(winner.series.shape), []).append(winner)
        self.failures = KnownFailures(function, device, store).everywhere(VARIANT, code)
        self.failed_templates = set(map(template_in, self.failures))


class CallDemand(Demand):
    """question: the call's first lookup."""

    def __init__(self, results: FunctionResults, form: Shape, question: Question) -> None:
        self._results, self._question = results, question
        # Runs that saw other sizes may have made other templates of one form.
        sizes = {template: size_in(template, form) for template in [*results.winners, *results.failed_templates]}
        self._sizes = {template: size for template, size in sizes.items() if size is not None}

    def size_for(self, winner: Winner) -> int:
        return self._sizes[template_in(winner.series.shape)] or winner.series.shape[SIZE]

    def offers(self, match: Match) -> Iterator[Choice]:
        def matches(winner: Winner) -> bool:
            size, high = self.size_for(winner), winner.series.shape[SIZE]
            if isinstance(winner, RangeWinner):
                return match == "range" and winner.low <= size <= high
            return match == "exact" and size == high

        winners = (winner for template in self._sizes for winner in self._results.winners.get(template, ()))
        return (Choice(match, VARIANT, winner.config, winner) for winner in winners if matches(winner))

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
        verdicts = (each for shape in shapes for each in self._results.failures.get(shape, {}).values())
        return next((each for each in verdicts if config.items() <= each.trial.config.items()), None)

    def failure_here(self, offer: Choice, fitted: Config) -> Verdict | None:
        here = [stored_shape(template, size) for template, size in self._sizes.items() if size]
        here += [shape for shape in self._results.failures if self._sizes.get(template_in(shape)) == 0]
        return self._failure_among(here, fitted)

    def failure_where_it_won(self, winner: Winner) -> Verdict | None:
        return self._failure_among([winner.series.shape], winner.config)
