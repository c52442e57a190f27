"""Inside the program: which launches of one key are worth saving. Each that is saved is a witness for the winner."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from autotune.capture.draws import holds_indices, places_in_order, sampled_bits, sampled_numbers
from autotune.core.toolchain import knobs
from autotune.launches.launch import Launch
from autotune.serve.evidence import sizes_in

Trait = tuple[object, int]  # what is measured of a launch, and how far it goes in that

_MOST = 32
_ANY_SIZE = 10  # of the first small launches, each with new sizes is saved
_SMALL_BYTES = 16 << 20
# By whether a launch is small:
_SPARE = {True: 20, False: 1}  # launches that are saved though their sizes break no record
_ALL_LOOKED_AT = {True: 128, False: 16}  # of the later launches, ever fewer have their values looked at
_LATE = {True: (3, 64, 1024), False: (64,)}


def tensors_of(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Also those in a tuple or a descriptor."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for place, each in enumerate(value):
            yield from tensors_of(f"{name}[{place}]", each)
    elif hasattr(value, "base") and isinstance(value.base, torch.Tensor):
        yield name, value.base


def all_tensors(launch: Launch) -> dict[str, torch.Tensor]:
    return dict(pair for name, value in launch.arguments.items() for pair in tensors_of(name, value))


def _size_traits(place: object, value: Any) -> Iterator[Trait]:
    """A tile that fails does so at a size that is too large, too small, or not a multiple of it."""
    if isinstance(value, tuple):
        for number, each in enumerate(value):
            yield from _size_traits((place, number), each)
    elif type(value) is int and value > 0:
        yield (place, "large"), (value - 1).bit_length()
        yield (place, "small"), -(value.bit_length() // 2)
        yield (place, "awkward"), -(value & -value)
    else:
        yield (place, value if type(value) is not int else 0), 0


def _value_traits(name: str, tensor: torch.Tensor, is_small: bool) -> Iterator[Trait]:
    if not tensor.numel():
        return
    numbers = sampled_numbers(tensor)
    yield (name, "varied"), int(len(numbers.unique()) > 1)
    yield (name, "finite"), int(numbers.isfinite().all())
    if is_small and tensor.is_floating_point():  # fresh values keep to the sign and range that were seen
        usable = numbers.nan_to_num(0, 0, 0)
        yield (name, "negative"), int(usable.min() < 0)
        yield (name, "positive"), int(usable.max() > 0)
        yield (name, "range"), math.frexp(max(1.0, float(usable.abs().max())))[1] // 3
    if holds_indices(tensor):  # lengths are often kept in such a tensor
        yield (name, "shuffled"), int(places_in_order(name, tensor) is None)
        indices = sampled_bits(tensor).tolist()
        yield (name, "large"), max(indices).bit_length()
        yield (name, "awkward"), max((-(each & -each) for each in indices if each), default=-(1 << 63))


class WitnessChoice:
    """Remembers how far the saved launches of a key go in each way."""

    def __init__(self, most: int = _MOST) -> None:
        self._most = most
        self._records: dict[object, int] = {}
        self._saved = self._spare = self._seen = 0

    def wants(self, launch: Launch | None, tensors: Mapping[str, torch.Tensor], has_new_sizes: bool) -> bool:
        """It must be asked about each launch once. A function's calls, which all have one form, have no `launch`."""
        self._seen += 1
        is_small = sum(each.nbytes for each in tensors.values()) <= _SMALL_BYTES
        has_spare = self._spare < _SPARE[is_small]
        is_due = has_spare and (self._seen <= _ALL_LOOKED_AT[is_small] or self._seen.bit_count() == 1)
        if self._saved >= self._most or not (has_new_sizes or is_due):
            return False
        sizes, values = (
            [*self._sizes(launch)] if launch else [(None, 0)],
            [trait for pair in tensors.items() for trait in _value_traits(*pair, is_small)],
        )
        if not self._breaks_a_record(sizes):
            is_early = has_new_sizes and is_small and self._spare < _ANY_SIZE
            is_news = is_early or self._seen in _LATE[is_small] or self._breaks_a_record(values)
            if not (has_spare and is_news):
                return False
            self._spare += 1
        for what, score in (*sizes, *values):
            self._records[what] = max(score, self._records.get(what, score))
        self._saved += 1
        return True

    @staticmethod
    def _sizes(launch: Launch) -> Iterator[Trait]:
        yield tuple(knobs().items()), 0
        for name, value in launch.arguments.items():
            if name in launch.triton.constexprs:  # each value makes another kernel
                yield (name, sizes_in(value)), 0
            else:
                yield from _size_traits(name, sizes_in(value))

    def _breaks_a_record(self, traits: Iterable[Trait]) -> bool:
        return any(score > self._records.get(what, -math.inf) for what, score in traits)
