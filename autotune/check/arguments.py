"""The arguments of a call: putting back those that it may write, and noticing a change to the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from autotune.check.tensors import (
    address,
    as_bits,
    layout,
    leaves,
    storage_bytes,
    tensors_in,
    with_tensors,
    writable_bits,
)

# Four times a prime: no row length divides it, so what is permuted or negated changes some sum, and loads stay aligned.
_SUMS = 4 * 16381


def _copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class Arguments:
    """`mutated` and `scratch` are positions."""

    def __init__(self, values: Sequence[Any], mutated: Sequence[int] = (), scratch: Sequence[int] = ()) -> None:
        self.values, self.mutated_positions = values, mutated
        self._tensors = tensors_in(values)
        self._places = self._find_places()
        self.mutated = tensors_in([values[at] for at in mutated])
        self._written = [
            *map(writable_bits, self.mutated),
            *map(writable_bits, tensors_in([values[at] for at in scratch])),
        ]
        self._saved = [bits.clone() for bits in self._written]
        self._memory = {address(each): storage_bytes(each) for each in self._tensors if each.numel()}
        self.addresses = self._memory.keys()
        self.writable_addresses = set(map(address, self._written))
        self.bytes = sum(map(len, self._memory.values()))
        self._pieces = [piece for data in self._memory.values() for piece in self._split(data)]
        self._checksums = self._add_up()

    def _find_places(self) -> list[tuple[Any, ...]]:
        return [(address(each), layout(each)) for each in tensors_in(self.values)]

    @staticmethod
    def _split(data: torch.Tensor) -> list[torch.Tensor]:
        whole = len(data) // (8 * _SUMS) * (8 * _SUMS)
        return [data[:whole].view(torch.int64).view(-1, _SUMS), data[whole:]] if whole else [data]

    def _add_up(self) -> list[torch.Tensor]:
        """For each device, at most 1 MB of each input: a copy of inputs that take gigabytes would not fit."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for piece in self._pieces:
            by_device.setdefault(piece.device, []).append(piece.sum(0).view(torch.uint8) if piece.ndim == 2 else piece)
        return [torch.cat(sums) for sums in by_device.values()]

    def before(self, index: int) -> torch.Tensor:
        """The bits that a mutated tensor holds before each call."""
        return self._saved[index].expand_as(as_bits(self.mutated[index]))

    def restore(self) -> None:
        _copy_all(self._written, self._saved)

    def intact(self) -> bool:
        """Whether all is as it was made. What a call may write must have been restored."""
        return self._find_places() == self._places and all(map(torch.equal, self._add_up(), self._checksums))

    @cached_property
    def _plan(self) -> list[Any]:
        order = {at: (number, len(data), data.device) for number, (at, data) in enumerate(self._memory.items())}
        return [(order.get(at), arrangement) for at, arrangement in self._places]

    def _has_tensors_of(self, other: "Arguments") -> bool:
        return self._plan == other._plan and all(map(torch.equal, self._checksums, other._checksums))

    def equals(self, other: "Arguments") -> bool:
        plain = (bool, int, float, str, type(None), torch.dtype)
        ours, theirs = (
            [leaf for _, leaf in leaves(each.values) if not torch.is_tensor(leaf)] for each in (self, other)
        )
        return (
            len(ours) == len(theirs)
            and all(a is b or (isinstance(a, plain) and repr(a) == repr(b)) for a, b in zip(ours, theirs, strict=True))
            and self._has_tensors_of(other)
        )

    def can_hold(self, other: "Arguments") -> bool:
        """Whether `holding` would bring other values, and leave nothing of the present ones behind."""
        is_plain = not any(tensor.grad_fn or vars(tensor) for tensor in self._tensors)
        return is_plain and self._plan == other._plan and not self._has_tensors_of(other)

    @contextmanager
    def holding(self, other: "Arguments") -> Iterator[Sequence[Any]]:
        """The values of `other` in the memory of these, as when a program fills its buffers anew."""
        memory = list(self._memory.values())
        own = [data.clone() for data in memory]
        try:
            self._fill(memory, list(other._memory.values()))
            yield with_tensors(other.values, self._tensors)
        finally:
            self._fill(memory, own)

    def _fill(self, memory: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        _copy_all(memory, sources)
        for tensor in self._tensors:  # a cache that asks whether its tensor has changed is honest
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
