"""Catching a config's misuse of memory: output that it never wrote, stray writes, and changes to its inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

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

_GUARD_BYTES = 4096  # a multiple of any allocator's alignment, for which kernels are specialised
_PATTERN = 0xA5
_MOST_HELD_BYTES = 64 << 20
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {
    *(form for name in ("zeros", "ones", "full") for form in (name, f"{name}_like", f"new_{name}")),
    *(form for name in ("rand", "randn", "randint") for form in (name, f"{name}_like")),
    *("clone", "contiguous", "to", "cuda", "float", "half", "bfloat16"),
}
# Four times a prime: no row length divides it, so what is permuted or negated changes some sum, and loads stay aligned.
_SUMS = 4 * 16381


def poison(tensor: torch.Tensor) -> None:
    """Set all of a tensor's bits, which is NaN in most float formats and -1 as an index."""
    is_plain = not (tensor.is_inference() or tensor.is_conj() or tensor.is_neg())
    bits = as_bits(tensor) if is_plain else writable_bits(tensor)
    bits.fill_(1 if tensor.dtype == torch.bool else 0x80 if "fnuz" in str(tensor.dtype) else -1)


def _is_new(result: Any, args: Any, kwargs: Any) -> bool:
    if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_meta or result.is_nested:
        return False
    if result.is_quantized or result.grad_fn or not result.numel() or kwargs.get("pin_memory") or "out" in kwargs:
        return False
    # What a graph captures would be timed ever after, and functorch's tensors have no memory of their own.
    if (result.is_cuda and torch.cuda.is_current_stream_capturing()) or torch._C._are_functorch_transforms_active():
        return False
    source = args[0] if args and isinstance(args[0], torch.Tensor) else None
    # A copy to the host may still be under way.
    return source is None or (result is not source and (source.is_cpu or not result.is_cpu))


class GuardedAllocations(TorchFunctionMode):
    """Inside it, new tensors lie between guard bytes, and uninitialised ones start as NaN.

    A tensor's storage is a slice of a larger one. So its size, offset and alignment are what they would have been,
    and Triton finds the kernel that it compiled for them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._guards: list[tuple[str, torch.Tensor]] = []  # of each tensor: the bytes before it, and those after
        self._held: dict[int, StorageWeakRef] = {}  # those guards that still keep a tensor's memory
        self._held_bytes = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if name in ("resize_", "resize_as_") and not (storage := args[0].untyped_storage()).resizable():
            args[0].set_(storage.clone(), args[0].storage_offset(), args[0].shape, args[0].stride())
        result = func(*args, **kwargs)
        if (name in _UNINITIALISED or name in _FILLED) and _is_new(result, args, kwargs):
            self._move(result, keep_values=name in _FILLED)
        return result

    def __enter__(self) -> "GuardedAllocations":
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._let_go(0)

    def _move(self, tensor: torch.Tensor, keep_values: bool) -> None:
        size = tensor.untyped_storage().nbytes()
        self._let_go(size)
        values = storage_bytes(tensor) if keep_values else None
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        with torch.no_grad():
            tensor.set_(tensor.new_empty(0).untyped_storage())  # lest its memory be taken twice
            block = torch.empty(size + 2 * _GUARD_BYTES, dtype=torch.uint8, device=tensor.device)
            storage = block.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size]
            tensor.set_(storage, *place)
        guards = block.as_strided((2, _GUARD_BYTES), (size + _GUARD_BYTES, 1)).fill_(_PATTERN)
        if values is None:
            poison(tensor)
        else:
            block[_GUARD_BYTES:-_GUARD_BYTES] = values
        self._held[len(self._guards)] = StorageWeakRef(storage)
        self._guards.append((f"{tensor.dtype} {list(tensor.shape)}", guards))

    def _let_go(self, wanted_bytes: int) -> None:
        """Copy the guards of dead temporaries, which would otherwise all keep their memory."""
        self._held_bytes += wanted_bytes
        if self._held_bytes > _MOST_HELD_BYTES:
            self._held_bytes = wanted_bytes
            for index in [index for index, storage in self._held.items() if storage.expired()]:
                del self._held[index]
                self._guards[index] = self._guards[index][0], self._guards[index][1].clone()

    def trespass(self) -> str | None:
        """A description of the first write outside a tensor, or None if all guard bytes are intact."""
        for device in {guards.device for _, guards in self._guards}:
            here = [each for each in self._guards if each[1].device == device]
            changed = torch.stack([guards for _, guards in here]) != _PATTERN
            if changed.any():
                index, is_after, _ = changed.nonzero()[0].tolist()
                side = "past the end" if is_after else "before the start"
                return f"it wrote {int(changed[index, is_after].sum())} byte(s) {side} of a {here[index][0]} tensor"
        return None


def _pieces_of(data: torch.Tensor) -> list[torch.Tensor]:
    whole = len(data) // (8 * _SUMS) * (8 * _SUMS)
    return [data[:whole].view(torch.int64).view(-1, _SUMS), data[whole:]] if whole else [data]


def _summed(piece: torch.Tensor) -> torch.Tensor:
    return piece.sum(0).view(torch.uint8) if piece.ndim == 2 else piece


def checksum_of(data: torch.Tensor) -> torch.Tensor:
    """At most 1 MB, which changes with any of these bytes."""
    return torch.cat(list(map(_summed, _pieces_of(data))))


def _copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class Arguments:
    """The arguments of a call. It restores those that the call may write, and notices a change to the others.

    mutated: the positions of the arguments that the call writes results to.
    scratch: the positions of those that it may write anything to.
    """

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
        self._pieces = [piece for data in self._memory.values() for piece in _pieces_of(data)]
        self._checksums = self._add_up()

    def _find_places(self) -> list[tuple[Any, ...]]:
        return [(address(each), layout(each)) for each in tensors_in(self.values)]

    def _add_up(self) -> list[torch.Tensor]:
        """Checksums for each device, at most 1 MB for each input, since a copy of gigabytes would not fit."""
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for piece in self._pieces:
            by_device.setdefault(piece.device, []).append(_summed(piece))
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
        """Put the values of `other` into these tensors for a while, as when a program refills its buffers."""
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
