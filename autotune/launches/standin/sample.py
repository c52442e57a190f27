"""The part of a problem that is computed on the CPU: a few windows along one axis of the output, with both its edges.

Nothing says which program of a launch works on which part. So each starts, and is stopped at its first read of a
large input if that lies far from every window.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_WINDOW_ROWS = 32  # of an input; but a window is at least one position of the output
_LARGEST_TILE = 256  # rows. A program's first read may lie so far before the window that it reaches into.


class OutOfSample(Exception):
    """The program that is running works on another part of the problem."""


@dataclass
class Sample:
    """windows: positions along the output's `axis`, which has `size`. With none, everything is computed.

    skipped: how many programs have been stopped.
    """

    axis: int = 0
    size: int = 0
    windows: list[range] = field(default_factory=list)
    skipped: int = 0
    _inputs: list[tuple[range, list[range]]] = field(default_factory=list)  # addresses: all, and those that are wanted
    _is_kept: bool = False

    @classmethod
    def along(cls, axis: int, size: int, inputs: Iterable[Any]) -> "Sample":
        """inputs: contiguous tensors whose rows follow that axis, with the same number for each of its positions."""
        inputs = list(inputs)
        width = max(1, _WINDOW_ROWS * size // max(map(len, inputs)))
        starts = dict.fromkeys((0, size // 2 // width * width, size - width))
        sample = cls(axis, size, [range(start, start + width) for start in starts])
        for tensor in inputs:
            first, step, row = tensor.data_ptr(), tensor.nbytes // size, tensor.nbytes // len(tensor)
            margin = _LARGEST_TILE * row if width > 1 else 0
            wanted = [range(first + each.start * step - margin, first + each.stop * step) for each in sample.windows]
            sample._inputs.append((range(first, first + tensor.nbytes), wanted))
        return sample

    def start_program(self) -> None:
        self._is_kept = not self.windows

    def read(self, low: int, high: int) -> bool:
        """With the lowest and the highest address of a load. True once the program is known to be wanted."""
        for whole, wanted in () if self._is_kept else self._inputs:
            if low in whole:
                if not any(low < each.stop and high >= each.start for each in wanted):
                    self.skipped += 1
                    raise OutOfSample
                self._is_kept = True
        return self._is_kept
