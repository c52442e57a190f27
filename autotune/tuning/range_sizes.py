"""Which sizes of a range are searched, timed and checked."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from autotune.core.shapes import ShapeRange, is_range, parse_range
from autotune.errors import InputError
from autotune.records import Shape
from autotune.tasks.task import Task
from autotune.tuning.jobs import as_shapes

Suits = Callable[[int], bool]

_MOST_SEARCHED = 5
_SEARCH_STEP = 4  # the ratio of one searched size to the next
_SMALLEST_TILE = 16
MOST_SCANNED = 1024


def as_shapes_and_ranges(task: Task, given: Any) -> list[Shape | ShapeRange]:
    """Like `as_shapes`, where any shape may be a range."""
    parts = list(given) if isinstance(given, list | tuple) else []
    is_list = isinstance(given, list) and len(task.dims) == 1
    if any(map(is_range, parts)) and (is_list or any(map(_is_whole_shape, parts))):
        return [found for part in parts for found in as_shapes_and_ranges(task, part)]
    return [parse_range(given, task.dims)] if is_range(given) else [*as_shapes(task, given)]


def _is_whole_shape(part: Any) -> bool:
    return isinstance(part, ShapeRange | list | tuple | dict) or (isinstance(part, str) and not _is_one_size(part))


def _is_one_size(text: str) -> bool:
    return text.isidentifier() or text.replace(".", "").replace(" ", "").isdecimal()


def task_takes(task: Task, span: ShapeRange, size: int) -> bool:
    try:
        task.shape(span.at(size))
    except InputError:
        return False
    return True


def first(sizes: Iterable[int], suits: Suits) -> int | None:
    return next(filter(suits, itertools.islice(sizes, MOST_SCANNED)), None)


def roundest(low: float, high: float, suits: Suits) -> int | None:
    """The size that the highest power of two divides. Tiles end at such sizes, and so the winner changes there."""
    steps = (1 << power for power in reversed(range(int(high).bit_length())))
    return first((size for step in steps for size in range(int(high) // step * step, math.ceil(low) - 1, -step)), suits)


def searched_shapes(task: Task, span: ShapeRange) -> list[Shape]:
    """Smallest first, since the first search is the longest, and small sizes are the quickest to time."""
    ratio = span.high / span.low
    count = min(_MOST_SEARCHED, max(2, math.ceil(math.log(ratio, _SEARCH_STEP) - 1e-9)))
    step = max(min(_SEARCH_STEP, ratio), ratio ** (1 / (count + 1)))

    def suits(size: int) -> bool:
        return span.low <= size <= span.high and task_takes(task, span, size)

    centres = [span.high / step**place for place in range(1, count)]
    windows = [(span.high * 0.7, span.high), *((centre * 0.7, centre / 0.7) for centre in centres)]
    sizes = {size for window in windows if (size := roundest(*window, suits))}
    sizes = sizes or {roundest(span.low, span.high, suits) or span.high}
    return [task.shape(span.at(size)) for size in sorted(sizes)]


def ladder(span: ShapeRange, suits: Suits) -> set[int]:
    """The range's ends, the powers of two and the sizes halfway between them, each moved up to one that suits.

    Also the sizes just past those, where one more tile or wave may call for another config.
    """
    rungs = [rung for power in range(span.high.bit_length()) for rung in (1 << power, 3 << power >> 1)]
    rungs += [rung + 1 for rung in rungs if rung >= _SMALLEST_TILE]
    sizes = {first(range(max(rung, span.low), span.high + 1), suits) for rung in rungs}
    return {size for size in {*sizes, first(range(span.high, span.low - 1, -1), suits)} if size}
