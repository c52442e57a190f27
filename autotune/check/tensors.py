"""Tensors of any dtype and layout, as bits, as numbers and as memory."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch

Path = tuple[int | str, ...]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def parts(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a tuple, list, dict or dataclass. None for anything else."""
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    if dataclasses.is_dataclass(type(value)):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """What nested containers hold, each with the keys that lead to it."""
    if (items := parts(value)) is None:
        yield path, value
    for key, item in items or ():
        yield from leaves(item, (*path, key))


def with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """A copy of nested containers, with other tensors in the places of theirs."""
    copies = {id(leaf): leaf for _, leaf in leaves(value)}
    copies.update(zip(map(id, tensors_in(value)), tensors, strict=True))
    return copy.deepcopy(value, copies)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def address(tensor: torch.Tensor) -> int:
    """Equal for views of the same memory."""
    return tensor.untyped_storage().data_ptr()


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory that a tensor is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers, which every device can copy and compare, and in which NaN equals itself."""
    if tensor.is_complex() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def writable_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The bits of a tensor's own elements, each once, in a view that autograd and inference mode know nothing of."""
    size = [min(length, 1) if step == 0 else length for length, step in zip(tensor.shape, tensor.stride(), strict=True)]
    plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return as_bits(plain.set_(tensor.untyped_storage(), tensor.storage_offset(), size, tensor.stride()))


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return as_bits(tensor).clone(memory_format=torch.contiguous_format)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    real = snapshot(tensor).view(tensor.dtype.to_real())
    return torch.view_as_complex(real) if tensor.is_complex() else real


def as_numbers(bits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Real numbers. A complex element gives two along a new last dim, and so does a byte of packed FP4."""
    if dtype == getattr(torch, "float4_e2m1fn_x2", None):
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32, device=bits.device)
        return values[torch.stack([bits & 15, bits >> 4], dim=-1).int()]
    real = bits.view(dtype.to_real())
    return real if real.dtype == torch.float64 else real.float()
