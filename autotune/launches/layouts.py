"""Inputs without their values: all that compiling needs of them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class TensorLayout:
    """A tensor without its values."""

    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    storage_bytes: int  # AMD's cache key depends on it

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorLayout":
        offset, storage = int(tensor.storage_offset()), tensor.untyped_storage()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), offset, storage.nbytes())

    def on_meta(self) -> torch.Tensor:
        storage = torch.empty(self.storage_bytes // self.dtype.itemsize, dtype=self.dtype, device="meta")
        return storage.as_strided(self.size, self.stride, self.offset)


def without_values(inputs: Any) -> Any:
    return tree_map_only(torch.Tensor, TensorLayout.of, inputs)


def on_meta(layouts: Any) -> Any:
    return tree_map_only(TensorLayout, TensorLayout.on_meta, layouts)
