"""What a kernel may touch: the tensors of its launch, and its workgroup's LDS. Any other address is a fault."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from autotune.emulator.errors import Fault

Array = NDArray[Any]
UNSET = 0xFF  # in every float format that has a NaN, bytes of this make one


class Memory:
    """Buffers by their first address. With `stray_reads`, a read outside them gives UNSET bytes and is no fault."""

    def __init__(self, name: str, buffers: dict[int, Array], stray_reads: bool) -> None:
        self._name, self._buffers, self._stray_reads = name, buffers, stray_reads
        self._rows: dict[tuple[int, int], Array] = {}
        self.on_read: Callable[[int, int], bool] | None = None  # told the range of each read, until it returns True

    @classmethod
    def of_tensors(cls, tensors: Iterable[torch.Tensor], stray_reads: bool) -> "Memory":
        """The host's addresses serve as the device's."""
        sizes = {(storage := tensor.untyped_storage()).data_ptr(): storage.nbytes() for tensor in tensors}
        views = {at: np.asarray((ctypes.c_uint8 * size).from_address(at)) for at, size in sizes.items()}
        return cls("a tensor", views, stray_reads)

    @classmethod
    def unset(cls, name: str, size: int, stray_reads: bool = False) -> "Memory":
        return cls(name, {0: np.full(size, UNSET, np.uint8)}, stray_reads)

    def read(self, addresses: Array, size: int) -> Array:
        """A row of `size` bytes for each address."""
        if self.on_read and len(addresses) and self.on_read(int(addresses.min()), int(addresses.max())):
            self.on_read = None
        if found := self._rows_at(addresses, size):
            rows, offsets = found
            return rows[offsets].view(np.uint8).reshape(-1, size)
        data, offsets = self._nearest(addresses, size)
        if not self._stray_reads and len(addresses):
            raise self._fault("read", data, offsets)
        rows, inside = np.full(offsets.shape, UNSET, np.uint8), (offsets >= 0) & (offsets < len(data))
        rows[inside] = data[offsets[inside]]
        return rows

    def write(self, addresses: Array, rows: Array) -> None:
        if found := self._rows_at(addresses, rows.shape[1]):
            target, offsets = found
            target[offsets] = np.ascontiguousarray(rows).view(target.dtype)[:, 0]
        elif len(addresses):
            raise self._fault("write", *self._nearest(addresses, rows.shape[1]))

    def _rows_at(self, addresses: Array, size: int) -> tuple[Array, Array] | None:
        """If one buffer holds them all: that buffer with an element of `size` bytes at each byte, and the offsets."""
        if not len(addresses):
            return None
        low, high = int(addresses[addresses.argmin()]), int(addresses[addresses.argmax()]) + size
        for start, data in self._buffers.items():
            if start <= low and high <= start + len(data):
                if (start, size) not in self._rows:
                    self._rows[start, size] = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))
                return self._rows[start, size], addresses - start if start else addresses
        return None

    def _nearest(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """The nearest buffer, and each byte's offset in it."""
        low = int(addresses.min()) if len(addresses) else 0
        start, data = min(self._buffers.items(), key=lambda item: max(item[0] - low, low + 1 - item[0] - len(item[1])))
        return data, addresses.astype(np.int64)[:, None] + np.arange(size) - start

    def _fault(self, verb: str, data: Array, offsets: Array) -> Fault:
        return Fault(f"{verb} of bytes {offsets.min()} to {offsets.max()} of {self._name}, which has {len(data)}")
