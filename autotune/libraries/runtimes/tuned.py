"""What a store has for the runtimes' layers. Standard library only."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.core.devices import Device
from autotune.db.rows import read_every_winner, read_ranges
from autotune.libraries.runtimes.layers import AS_IS, SIZE, Layer, Stretch
from autotune.libraries.runtimes.lookups import code_of
from autotune.libraries.runtimes.nearest_keys import config_at
from autotune.records import Config, Origin, RangeWinner, Shape, Winner
from autotune.serve.evidence import StoredEvidence
from autotune.serve.winners import best_first
from autotune.tasks.source import Source


@dataclass(frozen=True)
class LayerEvidence(StoredEvidence):
    """own: the runtime's configs when the layer was tuned, each with the lowest size that got it.

    is_last: its bucket stands for all larger sizes too, as the last row of a runtime's file does.
    """

    own: Sequence[tuple[int, Config]]
    is_last: bool


def layer_winners(
    task: str, device: Device, store: Path, timing: str | None = None, layer: Layer | None = None
) -> list[Winner]:
    """This very model of GPU's, best first. A size's own winner comes before that of its bucket."""
    found: list[Winner] = []
    for line in _spellings(layer) if layer else [None]:
        found += [
            *read_every_winner(store, task, device.key, line=line),
            *read_ranges(store, task, device.key, line=line),
        ]
    ours = [w for w in found if w.series.origin == Origin.MEASURED and timing in (None, w.series.timing) and w.evidence]
    singles, ranges = ([w for w in ours if isinstance(w, RangeWinner) == each] for each in (False, True))
    return [*best_first(singles, None, device), *best_first(ranges, None, device)]


def _spellings(layer: Layer) -> list[str | None]:
    """A flag may have been given as a number."""
    as_numbers = Shape({dim: int(value) if type(value) is bool else value for dim, value in layer.dims.items()})
    return list(dict.fromkeys([layer.dims.key, as_numbers.key]))


def of_todays_code(task: str, winners: Sequence[Winner]) -> list[Winner]:
    """Those that were checked with the installed kernel. All of them, where the runtime is absent."""
    code = code_of(task)
    return [winner for winner in winners if not code or Source.parse(winner.series.source).code == code.digest]


def tuned_layers(task: str, device: Device, store: Path, timing: str | None = None) -> dict[Layer, list[Stretch]]:
    """For each layer with a winner, stretches in order that cover every size from 1 up."""
    return stretches_by_layer(of_todays_code(task, layer_winners(task, device, store, timing)))


def stretches_by_layer(winners: Sequence[Winner]) -> dict[Layer, list[Stretch]]:
    by_layer: dict[Layer, list[Winner]] = {}
    for winner in winners:
        by_layer.setdefault(Layer.of(winner.series.task, winner.series.shape), []).append(winner)
    return {layer: list(_merged(_stretches(found))) for layer, found in by_layer.items()}


def spans_of(winners: Sequence[Winner]) -> list[tuple[int, float, Winner]]:
    """The first and last size that each winner of a layer serves. That of the last bucket serves all beyond it."""
    spans = [(w.low if isinstance(w, RangeWinner) else w.series.shape[SIZE], w.series.shape[SIZE], w) for w in winners]
    top = max((high for _, high, _ in spans), default=0)
    last = [(top + 1, math.inf, w) for low, high, w in spans if low < high == top and LayerEvidence.of(w).is_last]
    return [*spans, *last[:1]]


def _stretches(winners: Sequence[Winner]) -> Iterator[Stretch]:
    own, spans = LayerEvidence.of(max(winners, key=lambda winner: winner.created_at)).own, spans_of(winners)
    ends = (int(edge) for low, high, _ in spans for edge in (low, high + 1) if edge < math.inf)
    edges = sorted({1, *(low for low, _ in own), *ends})
    for start, end in itertools.zip_longest(edges, edges[1:]):
        winner = next((winner for low, high, winner in spans if low <= start <= high), None)
        if winner and not winner.config[AS_IS]:
            yield Stretch(start, end and end - 1, {n: v for n, v in winner.config.items() if n != AS_IS}, True)
        else:
            yield Stretch(start, end and end - 1, config_at(own, start), False)


def _merged(stretches: Iterator[Stretch]) -> Iterator[Stretch]:
    for _, alike in itertools.groupby(stretches, key=lambda each: (each.config, each.is_tuned)):
        first, *others = alike
        yield first._replace(high=others[-1].high) if others else first
