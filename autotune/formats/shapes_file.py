"""A file of shapes, one to a line, with or without a header that names the dims."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from autotune.core.files import COMMENT, as_digits, numbered_rows, read_text
from autotune.core.shapes import ShapeRange, is_range, parse_range, read_dim
from autotune.errors import InputError
from autotune.records import Shape
from autotune.tasks.task import Task

_TOTAL = re.compile(r"[\W_]*(grand |sub-? ?)?totals?(?![\w=.-])", re.IGNORECASE)
_STATISTIC = re.compile(r"(sum|average|avg|mean|median|count)(?![\w=.-])", re.IGNORECASE)  # or the name of an op
_NUMBERS = re.compile(r"[-+]?[0-9][0-9.]*")

Warn = Callable[[Iterable[str]], None]


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def read_shapes(task: Task, name: str, warn: Warn = _warn) -> list[Shape]:
    """The shapes of `--shapes NAME`, for a command that takes no ranges."""
    listed = read_shapes_and_ranges(task, name, warn)
    if span := next((each for each in listed if isinstance(each, ShapeRange)), None):
        raise InputError(f"{name} has the range {span}, but only `run` takes ranges")
    return [each for each in listed if isinstance(each, Shape)]


def _shape_or_range(task: Task, given: Any) -> Shape | ShapeRange:
    return parse_range(given, task.dims) if is_range(given) else task.shape(given)


def read_shapes_and_ranges(task: Task, name: str, warn: Warn = _warn) -> list[Shape | ShapeRange]:
    """What `--shapes NAME` stands for. `name` is one of the task's `shape_sets`, or a path.

    `warn` is told of each line that is neither a shape, a header nor a comment.
    """
    if name in task.shape_sets:
        return [_shape_or_range(task, shape) for shape in task.shape_sets[name]]
    path = Path(name)
    if not path.exists():
        own = f"one of {', '.join(task.shape_sets)}" if task.shape_sets else f"a list that task {task.name} defines"
        raise InputError(f"shapes {name!r} is neither a file nor {own}")
    rows = [(number, _without_comment(cells)) for number, cells in numbered_rows(read_text(path), path)]
    header_at = next((number for number, cells in rows if _columns(task, cells)), 0)
    columns, lines = None, []
    for number, cells in rows:
        if named := _columns(task, cells):
            columns = named
        else:
            lines.append(_Line(task, number, cells, columns))
    read = [line for line in lines if line.values and not line.is_total and line.number > (header_at or rows[0][0])]
    numeric = [dim for dim in task.dims if all(_is_number(line.values[dim]) for line in read[:-1] or read)]

    shapes, left_out = [], []
    for line in lines:
        is_odd = not line.values or any(isinstance(line.values[dim], str) for dim in numeric if read)
        may_be_title = line.number < header_at or (line.number == rows[0][0] and _is_prose(line.cells))
        if line.is_total or (is_odd and may_be_title) or (line is lines[-1] and line.is_statistic(is_odd)):
            left_out.append(f"{path}, line {line.number} is left out, as no shape: {','.join(line.cells)[:80]}")
        elif isinstance(line.shape, ValueError):
            raise InputError(f"{path}, line {line.number}: {line.shape}") from line.shape
        elif line.number < header_at and list((columns or {}).values()) != sorted((columns or {}).values()):
            raise InputError(f"{path}, line {line.number}: a shape is above the header, which has another order")
        else:
            shapes.append(line.shape)
    warn(left_out)
    if not shapes:
        raise InputError(f"{path} holds no shapes; write one to a line, as {','.join(task.dims)}")
    return shapes


class _Line:
    """A line that is not a header, with its shape or the reason why it has none."""

    def __init__(self, task: Task, number: int, cells: list[str], columns: dict[str, int] | None) -> None:
        self.number, self.cells = number, cells
        self._label = next(filter(None, cells), "")
        self.is_total = any([_TOTAL.match(self._label), *map(_TOTAL.fullmatch, cells)]) and not any(
            map(_TOTAL.match, task.dims)
        )
        self.shape: Shape | ShapeRange | ValueError
        self.values: Mapping[str, Any] = {}
        try:
            self.shape = _row(task, columns, cells)
            self.values = self.shape.top if isinstance(self.shape, ShapeRange) else self.shape
        except ValueError as error:
            self.shape = error

    def is_statistic(self, is_odd: bool) -> bool:
        label = _STATISTIC.match(self._label)
        return bool(label and (is_odd or label[0] not in self.values.values()))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _row(task: Task, columns: dict[str, int] | None, cells: list[str]) -> Shape | ShapeRange:
    """64.0 is how a spreadsheet writes 64, but beside a plain 128 it is a float if the task takes one there."""
    whole = list(map(as_digits, cells))
    if whole != cells and any(cell.isdecimal() for cell in cells):
        with contextlib.suppress(ValueError):
            return _shape_or_range(task, _by_column(columns, cells))
    return _shape_or_range(task, _by_column(columns, whole))


def _by_column(columns: dict[str, int] | None, cells: list[str]) -> Any:
    if not columns or len(cells) == 1:
        return ",".join(cells)
    values = {}
    for dim, cell in ((dim, cells[i]) for dim, i in columns.items() if i < len(cells)):
        try:
            values[dim] = cell if is_range(cell) else read_dim(cell)
        except ValueError as error:
            raise ValueError(f"{dim} {error}") from None
    return values


def _without_comment(cells: list[str]) -> list[str]:
    return COMMENT.sub("", "\0".join(cells)).rstrip(" \0").split("\0")


def _columns(task: Task, cells: list[str]) -> dict[str, int] | None:
    names = [name.lower() for name in (cells if len(cells) > 1 else cells[0].split())]
    if all(dim.lower() in names for dim in task.dims) and (len(cells) > 1 or len(names) == len(task.dims)):
        return {dim: names.index(dim.lower()) for dim in task.dims}
    return None


def _is_prose(cells: list[str]) -> bool:
    """Whether a row reads like a title, and not like a shape with a mistake in it."""
    text = " ".join(cells)
    return bool(re.match(r"[^\W\d]", text)) and "=" not in text and not any(map(_NUMBERS.fullmatch, cells))
