"""Which calls of aiter's assembly a torch model answers, and how the others get to the emulator."""

import csv
import math
import struct
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from autotune.emulator.code_object import load_code
from autotune.emulator.errors import Fault, Unsupported
from autotune.emulator.machine import Machine
from autotune.launches.standin.sample import Sample
from autotune.spaces.aiter_files import AITER_CHECKOUT

_THREADS = 256


class AssemblyCalls:
    """Those of one run. A model says what a call is meant to compute, and so vouches only for the original's calls.

    kernels: the folder of aiter's code objects, if it is at hand.
    """

    def __init__(self, kernels: Path | None) -> None:
        self._kernels = kernels
        self.stand_in_plans: dict[int, Hashable] = {}  # the options of each, by its address. A file keeps its plans.
        self.start(Sample(), math.inf, None)
        self.is_on = False

    def start(self, sample: Sample, deadline: float, known: Collection[Hashable] | None) -> None:
        self.sample, self.deadline, self._known = sample, deadline, known
        self.is_on = True  # between runs, a file that is being loaded may warm up, and nothing is computed
        self.calls: set[Hashable] = set()
        self.emulated = False
        self.results: dict[Hashable, list[torch.Tensor]] = {}  # a file that warms up repeats its calls

    def is_new(self, *call: Any) -> bool:
        """Notes the call. A tensor counts by its layout."""
        described = tuple(_described(value) for value in call)
        self.calls.add(described)
        return self.is_on and self._known is not None and described not in self._known

    def table(self, family: str) -> list[dict[str, str]]:
        """A row for each of its kernels. Empty if they are not at hand."""
        return _rows(self._kernels / family) if self._kernels else []

    def require_kernels(self) -> None:
        if not self._kernels:
            raise Unsupported(f"aiter's assembly is not at hand: set {AITER_CHECKOUT} to a checkout of aiter")

    def machine(self, **options: Any) -> Machine:
        """These kernels read past their tensors, and drop what they read there."""
        return Machine(stray_reads=True, deadline=self.deadline, **options)

    def launch(
        self, machine: Machine, file: str, grid: tuple[int, ...], arguments: Sequence[Any],
        pointed_to: Iterable[torch.Tensor] = (), workgroups: Iterable[tuple[int, ...]] | None = None,
    ) -> None:  # fmt: skip
        if not (self._kernels and (path := self._kernels / file).exists()):
            raise Unsupported(f"the aiter at hand lacks {file}")
        tensors = [value for value in (*arguments, *pointed_to) if isinstance(value, torch.Tensor)]
        kernarg = b"".join(map(_slot, arguments))
        self.emulated = True
        machine.launch(load_code(path.read_bytes()), grid, _THREADS, kernarg, tensors, workgroups=workgroups)


def memory_of(tensor: torch.Tensor, name: str, *size: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """As compiled code sees it: packed elements from its address on, whatever its own shape is."""
    dtype = dtype or tensor.dtype
    needed = math.prod(size) * dtype.itemsize
    held = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    if needed > held:
        raise Fault(f"aiter needs {needed} bytes of {name}, which has {held}")
    whole = tensor.as_strided((held // tensor.itemsize,), (1,)).view(torch.uint8)
    return whole[:needed].view(dtype).view(size)


@cache
def _rows(folder: Path) -> list[dict[str, str]]:
    return [row for path in sorted(folder.glob("*.csv")) for row in csv.DictReader(path.read_text().splitlines())]


def _described(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.stride()
    return str(value) if isinstance(value, torch.dtype) else value


def _slot(value: torch.Tensor | float | None) -> bytes:
    """These kernels take each argument in a slot of 16 bytes."""
    if isinstance(value, float):
        return struct.pack("<f12x", value)
    return struct.pack("<Q8x", value.data_ptr() if isinstance(value, torch.Tensor) else value or 0)
