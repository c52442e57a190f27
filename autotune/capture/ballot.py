"""The answers that a launch's configs leave in one tensor, and which of them has the majority."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from autotune.capture.replay import POISON, as_integers, has_same_bits
from autotune.check.closeness import ExpectedTensor, excess
from autotune.check.tensors import as_bits, as_numbers

Values = torch.Tensor | None  # None: the tensor was left as it was

_MOST_KEPT = 6  # different answers
_FIRST = 5  # votes, from which the noise and the tolerance are taken
_HALF = 0.5 + 1e-9  # weights are fractions
_NOISE_MARGIN = 3
_SPREAD_MARGIN = 16
_MOST_NOISE = 3  # times the tolerance; a tensor that changes more between repeats is unsteady


@dataclass(eq=False)
class Answer:
    """What some configs left in the tensor."""

    values: Values
    voters: list[int] = field(default_factory=list)
    is_open: bool = True  # False once its values have been dropped to save memory


class Ballot:
    """Voters are numbered in the order of their votes.

    tolerance: that of the dtypes. Where distinct tiles agree more closely, it shrinks, but not below `least`.
    """

    def __init__(self, before: torch.Tensor, tolerance: float | None, least: float = math.inf) -> None:
        self._before, self._base, self._least = before, tolerance, least
        self._noise: list[float] = []
        self._first: list[tuple[Values, str | None]] | None = []
        self.answers: list[Answer] = []
        self.unrepeatable: set[int] = set()

    def distance(self, a: Values, b: Values) -> float:
        """As a multiple of the tolerance. NaN is an answer like any other here, since it marks what was not written."""
        if a is None or b is None:
            return 0 if a is b else math.inf
        if has_same_bits(a, b):
            return 0
        if not torch.equal(as_integers(a) == POISON, as_integers(b) == POISON) or not torch.equal(a != a, b != b):
            return math.inf
        return excess(a, b, self._base, self._before)

    @property
    def is_unsteady(self) -> bool:
        return statistics.median_low(self._noise) > _MOST_NOISE

    @property
    def _allowed(self) -> float:
        return max(1, _NOISE_MARGIN * min(statistics.median_low(self._noise), _MOST_NOISE))

    @property
    def tolerance(self) -> float | None:
        return self._base and self._base * self._allowed

    def add(self, voter: int, tile: str | None, values: Values, again: Values) -> None:
        """again: `values` itself, unless a repeat gave other bits. tile: None for a config that has no vote."""
        if again is not values:
            self.unrepeatable.add(voter)
        if self._first is None:
            self._place(voter, values)
            return
        self._noise += [self.distance(values, again)] if tile is not None or not self._noise else []
        self._first.append((values, tile))
        if len(self._first) == _FIRST:
            self.close()

    def close(self) -> None:
        """Settle the tolerance, for which the first votes have been waiting."""
        if self._first is not None:
            first, self._first = self._first, None
            self._tighten(list({tile: values for values, tile in first if tile is not None}.values()))
            for voter, (values, _) in enumerate(first):
                self._place(voter, values)

    def _tighten(self, by_tile: Sequence[Values]) -> None:
        if self._base and self._least < self._base and len(by_tile) > 1:
            # The least distance within which most tiles lie of one of them, so that a wrong one has no say.
            spread = min(sorted(self.distance(a, b) for a in by_tile)[len(by_tile) // 2] for b in by_tile)
            share = min(
                1, max(self._least / self._base, _SPREAD_MARGIN * max(spread, statistics.median_low(self._noise)))
            )
            self._base *= share

    def _place(self, voter: int, values: Values) -> None:
        kept = sorted((answer for answer in self.answers if answer.is_open), key=lambda answer: -len(answer.voters))
        answer = next((answer for answer in kept if self.distance(values, answer.values) <= self._allowed), None)
        if answer is None:
            self.answers.append(answer := Answer(values))
            if len(kept) >= _MOST_KEPT:
                kept[-1].values, kept[-1].is_open = None, False
        answer.voters.append(voter)

    def majority(self, weights: Mapping[int, float]) -> Answer | None:
        """The weights add up to 1."""
        has_one = (each for each in self.answers if sum(weights.get(voter, 0) for voter in each.voters) > _HALF)
        return None if self.is_unsteady else next(has_one, None)

    def _written(self, values: torch.Tensor) -> torch.Tensor:
        return as_integers(values) != as_integers(self._before)

    def is_part_of(self, part: Answer, whole: Answer) -> bool:
        """Whether one leaves some elements as they were, and otherwise agrees with the other."""
        if part.values is None or whole.values is None:
            return part.is_open and whole.values is not None
        filled = torch.where(self._written(part.values), as_integers(part.values), as_integers(whole.values))
        is_fewer = (self._written(whole.values) & ~self._written(part.values)).any()
        return bool(is_fewer) and self.distance(filled.view(whole.values.dtype), whole.values) <= self._allowed

    def is_scratch(self, weights: Mapping[int, float]) -> bool:
        """With no majority: whether it is working memory, and not an output that the configs get wrong."""
        first, *others = (each for each in self.answers if each.is_open and any(v in weights for v in each.voters))
        return self.is_unsteady or all(self._is_rearranged(first.values, other.values) for other in others)

    def _is_rearranged(self, a: Values, b: Values) -> bool:
        """Partial results lie in other places for another tile, or else they add up to the same."""
        if a is None or b is None:
            return True
        in_a, in_b = self._written(a), self._written(b)
        if not torch.equal(in_a, in_b):
            return (
                self.distance(*(as_integers(each).masked_fill(~(in_a & in_b), 0).view(a.dtype) for each in (a, b))) > 1
            )
        return self._have_one_total(a, b)

    def _have_one_total(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        ours, theirs = (as_numbers(as_bits(each)[self._written(each)], each.dtype).double() for each in (a, b))
        rounding = (self._base or 0) * max(ours.norm(), theirs.norm(), ours.sum().abs())
        return bool((ours.sum() - theirs.sum()).abs() <= rounding)

    def off_in_total(self, weights: Mapping[int, float]) -> list[int]:
        """Of working memory: where most tiles' partial sums add up to the same, the voters whose do not."""
        answers = [(each.values, each.voters) for each in self.answers if each.values is not None]
        for values, _ in () if self.is_unsteady else answers:
            totals = [(self._have_one_total(values, other), voters) for other, voters in answers]
            if sum(weights.get(voter, 0) for is_same, voters in totals if is_same for voter in voters) > _HALF:
                return [voter for is_same, voters in totals if not is_same for voter in voters]
        return []

    def mismatch(self, wrong: Answer, right: Answer) -> str:
        if not wrong.is_open or wrong.values is None or right.values is None:
            return (
                "it differs" if not wrong.is_open else "it writes nothing" if right.values is not None else "it writes"
            )
        expected, found = ExpectedTensor(right.values, self.tolerance, self._before), as_bits(wrong.values)[None]
        return expected.mismatch(found) if expected.excess(found) > 1 else "it writes where the others do not"
