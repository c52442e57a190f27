"""The part of a problem that is computed on the CPU: a few windows along one axis of the output, with both its edges.

Nothing says which program of a launch works on which part. So each starts, and is stopped at its first read of a
large input if that lies far from every window.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

_WINDOW_ROWS = 32  # of an input; but a window is at least one position of the output
_LARGEST_TILE = 256  # rows. A wave's first read may lie so far before the window that it reaches into.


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
    is_kept: bool = False  # the program that is running
    _inputs: list[tuple[range, list[range], int]] = field(
        default_factory=list
    )  # addresses: all, the windows', a tile's

    @classmethod
    def along(cls, axis: int, size: int, inputs: Iterable[Any]) -> "Sample":
        """inputs: contiguous tensors whose rows follow that axis, with the same number for each of its positions."""
        inputs = list(inputs)
        width = max(1, _WINDOW_ROWS * size // max(map(len, inputs)))
        starts = dict.fromkeys((0, size // 2 // width * width, size - width))
        sample = cls(axis, size, [range(start, start + width) for start in starts])
        for tensor in inputs:
            first, step, row = tensor.data_ptr(), tensor.nbytes // size, tensor.nbytes // len(tensor)
            wanted = [range(first + each.start * step, first + each.stop * step) for each in sample.windows]
            sample._inputs.append((range(first, first + tensor.nbytes), wanted, _LARGEST_TILE * row * (width > 1)))
        return sample

    def spans_of(self, tensor: Any) -> list[range]:
        """The addresses of an input that are sure to be read if they matter."""
        whole, step = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes), tensor.nbytes // max(1, self.size)
        if not self.windows:
            return [whole]
        is_cut = any(whole == each for each, _, _ in self._inputs)
        return [whole[each.start * step : each.stop * step] for each in self.windows if is_cut]

    def go_through(self, count: int, is_kept: Callable[[int], bool]) -> None:
        """Run the programs of a launch, but few of those that are stopped.

        Where a window is a whole sequence, as many programs in a row work on each. So a gap is crossed in such steps.
        """
        step = 0 if self.windows and len(self.windows[0]) == 1 else 1  # 0 until the first row has ended
        number = row = 0
        while number < count:
            if is_kept(number):
                row, number = row + 1, number + 1
                continue
            step, row = max(1, min(step or row, row or step)), 0
            while number + step < count and not is_kept(number + step):
                number += step
            row = sum(map(is_kept, range(number + 1, min(number + step, count)))) + 1
            number += step + 1

    def start_program(self) -> None:
        self.is_kept = not self.windows

    def read(self, low: int, high: int, spans_its_tile: bool = False) -> bool:
        """With the lowest and the highest address of a load. True once the program is known to be wanted.

        spans_its_tile: a load in Triton's source does, but not one wave's part of it.
        """
        for whole, wanted, tile in () if self.is_kept else self._inputs:
            if low in whole:
                if not any(low < each.stop and high + tile * (not spans_its_tile) >= each.start for each in wanted):
                    self.skipped += 1
                    raise OutOfSample
                self.is_kept = True
        return self.is_kept
