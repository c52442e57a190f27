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
        data, offsets, inside = self._locate(addresses, size)
        if inside is None:
            return data[offsets]
        if not self._stray_reads:
            raise self._fault("read", data, offsets)
        rows = np.full(offsets.shape, UNSET, np.uint8)
        rows[inside] = data[offsets[inside]]
        return rows

    def write(self, addresses: Array, rows: Array) -> None:
        data, offsets, inside = self._locate(addresses, rows.shape[1])
        if inside is not None:
            raise self._fault("write", data, offsets)
        data[offsets] = rows

    def _locate(self, addresses: Array, size: int) -> tuple[Array, Array, Array | None]:
        """The nearest buffer, each byte's offset in it, and, unless all are inside it, which are."""
        offsets = addresses.astype(np.int64)[:, None] + np.arange(size)
        if not len(addresses):
            return np.empty(0, np.uint8), offsets, None
        low, high = int(addresses.min()), int(addresses.max()) + size
        for start, data in self._buffers.items():
            if start <= low and high <= start + len(data):
                return data, offsets - start, None
        start, data = min(self._buffers.items(), key=lambda item: max(item[0] - low, low + 1 - item[0] - len(item[1])))
        offsets -= start
        return data, offsets, (offsets >= 0) & (offsets < len(data))

    def _fault(self, verb: str, data: Array, offsets: Array) -> Fault:
        return Fault(f"{verb} of bytes {offsets.min()} to {offsets.max()} of {self._name}, which has {len(data)}")
