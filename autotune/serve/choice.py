"""Which config is served. Every way in comes through `choose`: lookups, exports, `ops`, the decorator and `exec`."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from autotune.launches.compiling import is_misfit
from autotune.launches.kernel import LAUNCH_OPTIONS
from autotune.records import Config, Shape, Winner
from autotune.serve.failures import Verdict
from autotune.serve.staleness import is_our_choice

Match = Literal["exact", "range", "nearest", "default"]
MATCHES: tuple[Match, ...] = ("exact", "range", "nearest", "default")
OUTDATED = "its code has changed"
_ROUND = 16
Result = TypeVar("Result")


@dataclass(frozen=True)
class Choice:
    """A config that could be served, and what `choose` has decided about it.

    config: as it is stored or listed.
    winner: None for a default.
    fitted: the config in the form that the caller runs. None if it is refused.
    reason: why it is refused. Empty if it simply does not suit this shape.
    """

    match: Match
    variant: str
    config: Any
    winner: Winner | None = None
    fitted: Any = None
    reason: str = ""


class Demand:
    """What a config is wanted for: a task's shape, or a kernel's launch. It gives the facts, and `choose` decides."""

    def offers(self, match: Match) -> Iterable[Choice]:
        """The configs that match in this way, best first."""
        raise NotImplementedError

    def fit(self, offer: Choice) -> Any | None:
        """The config for this shape, with its derived parameters; None if it is not legal here."""
        raise NotImplementedError

    def why_unfit(self, offer: Choice) -> str:
        """Where `fit` refuses a config for a reason that the user should hear of."""
        return ""

    def is_outdated(self, winner: Winner) -> bool:
        """Whether its code has changed since it passed."""
        return False

    def is_vouched_for(self, offer: Choice, fitted: Any) -> bool:
        """Whether something says that another size's winner is right here: a rule, a pruner, or `is_bracketed`."""
        return False

    def failure_here(self, offer: Choice, fitted: Any) -> Verdict | None:
        raise NotImplementedError

    def failure_where_it_won(self, winner: Winner) -> Verdict | None:
        raise NotImplementedError

    def was_wrong_elsewhere(self, fitted: Any) -> bool:
        return False


def choose(demand: Demand, matches: Sequence[Match] = MATCHES) -> Iterator[Choice]:
    """Every config in order of preference, the refused ones among them. The first that is `fitted` is the answer.

    The rules: a closer match comes first. A config must be legal for the shape, and not outdated. One that has failed
    at this shape, or at the shape that it won, is never served. A winner of our choosing is lent to another size only
    where something vouches for it. One that was not checked at this shape, and was wrong at another, comes last.
    """
    doubtful = []
    for offer in (offer for match in matches for offer in demand.offers(match)):
        winner = offer.winner
        if winner and demand.is_outdated(winner):
            yield replace(offer, reason=OUTDATED)
        elif (fitted := demand.fit(offer)) is None:
            yield replace(offer, reason=demand.why_unfit(offer))
        elif failure := demand.failure_here(offer, fitted) or (winner and demand.failure_where_it_won(winner)):
            yield replace(offer, reason=str(failure))
        elif offer.match != "exact" and winner and is_our_choice(winner) and not demand.is_vouched_for(offer, fitted):
            yield offer
        elif offer.match in ("nearest", "default") and demand.was_wrong_elsewhere(fitted):
            doubtful.append(replace(offer, fitted=fitted))
        else:
            yield replace(offer, fitted=fitted)
    yield from doubtful


def why_refused(choice: Choice, if_unfit: str) -> str:
    return (
        choice.reason
        if choice.reason == OUTDATED
        else f"its winner is refused: {choice.reason}"
        if choice.reason
        else if_unfit
    )


def is_awkward(size: int, config: Config, asked: int = 1) -> bool:
    """Whether a size is not round, and leaves a part of a tile over wherever the size `asked` does."""
    tiles = (value for name, value in config.items() if name not in LAUNCH_OPTIONS and type(value) is int and value > 1)
    return size % _ROUND != 0 and all(size % tile for tile in tiles if asked % tile)


def is_bracketed(asked: Shape, config: Config, passed: Iterable[Shape]) -> bool:
    """Whether a config has passed at this shape, or at awkward sizes on both sides of it in each dim that differs."""

    def lies_beside(shape: Shape, side: int) -> bool:
        differing = ((shape[dim], size) for dim, size in asked.items() if repr(shape[dim]) != repr(size))
        return shape.keys() == asked.keys() and all(
            type(other) is type(size) is int and side * (other - size) > 0 and is_awkward(other, config, size)
            for other, size in differing
        )

    found = set()
    for shape, side in ((shape, side) for shape in passed for side in (-1, 1) if lies_beside(shape, side)):
        found.add((_dims_apart(shape, asked), side))
        if (_dims_apart(shape, asked), -side) in found:
            return True
    return False


class PassedShapes:
    """Where a config has passed, arranged so that `is_bracketed` need not see them all."""

    def __init__(self, shapes: Iterable[Shape]) -> None:
        # By the dims that can't be awkward, and so must equal those asked for; then by their values.
        self._groups: dict[tuple[str, ...], dict[tuple[Any, ...], list[Shape]]] = {}
        for shape in shapes:
            dims = tuple(dim for dim, size in shape.items() if type(size) is not int or size % _ROUND == 0)
            self._groups.setdefault(dims, {}).setdefault(_texts(shape, dims), []).append(shape)
        self._sorted: dict[tuple[Any, ...], list[Shape]] = {}

    def around(self, asked: Shape) -> Iterator[Shape]:
        """Those that may lie on either side, by turns."""

        def order(shape: Shape) -> tuple[Any, ...]:
            return Shape({dim: shape.get(dim) for dim in asked}).order

        below, above = [], []
        for dims, groups in self._groups.items():
            if (alike := self._sorted.get(place := (*asked, dims, _texts(asked, dims)))) is None:
                alike = self._sorted[place] = sorted(groups.get(place[-1], ()), key=order)
            below += alike[: bisect.bisect_right(alike, asked.order, key=order)]
            above += alike[bisect.bisect_left(alike, asked.order, key=order) :]
        pairs = itertools.zip_longest(reversed(below), above) if below and above else ()
        return (shape for pair in pairs for shape in pair if shape is not None)


def _texts(shape: Shape, dims: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(repr, map(shape.get, dims)))


def _dims_apart(shape: Shape, asked: Shape) -> frozenset[str]:
    return frozenset(dim for dim in asked if shape[dim] != asked[dim])


def first_that_compiles(
    configs: Iterable[Any], run: Callable[[Any], Result], text_of: Callable[[Any], object] = repr
) -> tuple[Any, Result] | None:
    """The first config that Triton does not refuse, with what `run` gave for it. None if there are no configs.

    If Triton refuses them all, its first refusal is raised. No config is tried twice.
    """
    refusals: dict[object, Exception] = {}
    for config in configs:
        if (text := text_of(config)) not in refusals:
            try:
                return config, run(config)
            except Exception as error:
                if not is_misfit(error):
                    raise
                refusals[text] = error
    if refusals:
        raise next(iter(refusals.values()))
    return None
