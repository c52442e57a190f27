"""A file of shapes, one to a line, with or without a header that names the dims."""

import contextlib
import re
from pathlib import Path
from typing import Any

from autotune.core.files import COMMENT, as_digits, numbered_rows, read_text
from autotune.core.shapes import ShapeRange, is_range, parse_range, read_dim
from autotune.errors import InputError
from autotune.records import Shape
from autotune.tasks.task import Task


def read_shapes(task: Task, name: str) -> list[Shape]:
    """The shapes of `--shapes NAME`, for a command that takes no ranges."""
    listed = read_shapes_and_ranges(task, name)
    if span := next((each for each in listed if isinstance(each, ShapeRange)), None):
        raise InputError(f"{name} has the range {span}, but only `run` takes ranges")
    return [each for each in listed if isinstance(each, Shape)]


def _shape_or_range(task: Task, given: Any) -> Shape | ShapeRange:
    return parse_range(given, task.dims) if is_range(given) else task.shape(given)


def read_shapes_and_ranges(task: Task, name: str) -> list[Shape | ShapeRange]:
    """What `--shapes NAME` stands for. `name` is one of the task's `shape_sets`, or a path."""
    if name in task.shape_sets:
        return [_shape_or_range(task, shape) for shape in task.shape_sets[name]]
    path = Path(name)
    if not path.exists():
        own = f"one of {', '.join(task.shape_sets)}" if task.shape_sets else f"a list that task {task.name} defines"
        raise InputError(f"shapes {name!r} is neither a file nor {own}")
    rows = [(number, _without_comment(cells)) for number, cells in numbered_rows(read_text(path), path)]
    header = next((i for i, (_, cells) in enumerate(rows) if _columns(task, cells)), None)
    columns = None if header is None else _columns(task, rows[header][1])
    if header is not None:
        rows = rows[header + 1 :]
    elif rows and _is_title(rows[0][1]):
        rows = rows[1:]

    shapes = []
    for number, cells in rows:
        if columns and _columns(task, cells):
            continue
        try:
            shapes.append(_row(task, columns, cells))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    if not shapes:
        raise InputError(f"{path} holds no shapes; write one to a line, as {','.join(task.dims)}")
    return shapes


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


def _is_title(cells: list[str]) -> bool:
    """Whether a first row is a title, and not a shape with a mistake in it."""
    text = " ".join(cells)
    return bool(re.match(r"[^\W\d]", text)) and "=" not in text and not any(cell.isdecimal() for cell in cells)
