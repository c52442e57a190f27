"""Choosing among the configs that were kept for ranges of sizes. Standard library only."""

import itertools
from collections.abc import Iterable
from typing import Any

from autotune.core.shapes import Piece, ShapeRange
from autotune.records import TIMINGS, UNTIMED, RangeWinner, Shape


def span_of(winner: RangeWinner) -> ShapeRange:
    return ShapeRange(winner.series.shape, winner.dim, winner.low)


def _preference(winner: RangeWinner) -> tuple[Any, ...]:
    timing = (*TIMINGS, UNTIMED).index(winner.series.timing)
    return timing, winner.shipped, winner.behind, -winner.created_at, winner.series.variant


def covering(winners: Iterable[RangeWinner], shape: Shape) -> list[RangeWinner]:
    """Those whose interval holds the shape, best first."""
    return sorted((winner for winner in winners if shape in span_of(winner)), key=_preference)


def pieces(winners: Iterable[RangeWinner]) -> list[Piece]:
    """The first choices among one task's and device's winners, as intervals that do not overlap, in order."""
    found: list[Piece] = []
    for _, group in itertools.groupby(sorted(winners, key=_line), key=_line):
        on_line = list(group)
        spans = [span_of(winner) for winner in on_line]
        edges = sorted({edge for span in spans for edge in (span.low, span.high + 1)})
        for low, end in itertools.pairwise(edges):
            for best in covering(on_line, spans[0].at(low))[:1]:
                continues = found and found[-1].winner is best and found[-1].span.high + 1 == low
                found.append(Piece(spans[0].between(found.pop().span.low if continues else low, end - 1), best))
    return found


def _line(winner: RangeWinner) -> tuple[Any, ...]:
    return span_of(winner).line
