"""Shapes and ranges of shapes, such as `1..4096,7168,2048`, as users write them; and how near two shapes are."""

import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.records import Dim, RangeWinner, Shape, decode_dim, encode_dim

LONGEST_NUMBER = 40  # characters
_TENSOR = re.compile(r"(.+)\.([0-9M+]+(?:x[0-9M+]+)+)")  # in a captured call's shape, such as bfloat16.Mx7168
_FLAGS = {"true": True, "false": False}
_BOUNDS = re.compile(r"(?<![\w.])([+-]?[0-9]+)\s*(?:\.\.\.?|…)\s*([+-]?[0-9]+)|(?<=[0-9][xX])([0-9]+)\.\.\.?([0-9]+)")


def parse_shape(given: Any, dims: Sequence[str], optional: Iterable[str] = ()) -> Shape:
    """Read `64,7168,2048`, `64x7168x2048`, `(64, 7168, 2048)`, `m=64,n=7168,k=2048`, a sequence or a mapping.

    Dims in `optional` may be left out, and are then absent from the result.
    """
    required = [dim for dim in dims if dim not in optional]
    read = read_dim if isinstance(given, str) else (lambda value: value) if isinstance(given, Shape) else _as_dim
    if isinstance(given, Mapping):
        parts = [(str(dim), value) for dim, value in given.items()]
    elif isinstance(given, str):
        parts = [(dim, value) for dim, _, value in (part.rpartition("=") for part in _split(given, len(dims)))]
    else:
        parts = [("", value) for value in (given if isinstance(given, Sequence) else [given])]
    try:
        values = _by_dim(parts, dims, required, read)
    except ValueError as error:
        raise InputError(f"shape {_shown(given)}{error}") from None
    return Shape({dim: values[dim] for dim in dims if dim in values})


def _by_dim(
    parts: Sequence[tuple[str, Any]], dims: Sequence[str], required: Sequence[str], read: Callable[[Any], Dim]
) -> dict[str, Dim]:
    if not len(required) <= len(parts) <= len(dims):
        raise ValueError(f" has {len(parts)} part(s), but needs {len(dims)}: {','.join(dims)}")
    by_lower_case = {dim.lower(): dim for dim in dims}
    values = {}
    for positional, (name, value) in zip(dims, parts, strict=False):
        dim = name if name in dims else by_lower_case.get(name.lower()) if name else positional
        if dim is None:
            raise ValueError(f" names {_shown(name)}, but the dims are {','.join(dims)}")
        if dim in values:
            raise ValueError(f" gives {dim} twice")
        try:
            values[dim] = read(value)
        except ValueError as error:
            raise ValueError(f": {dim} {error}") from None
    if missing := [dim for dim in required if dim not in values]:
        raise ValueError(f" lacks {', '.join(missing)}")
    return values


def _shown(given: Any) -> str:
    try:
        text = repr(given)
    except ValueError:  # Python refuses to print a number of thousands of digits
        return "(too long to show)"
    return text if len(text) <= 200 else f"{text[:60]}..."


def _split(text: str, expected: int) -> list[str]:
    text = " ".join(re.sub(r"""[()\[\]{}"']""", " ", text).split())
    text = re.sub(r"\s*[=:]\s*", "=", text).strip(" \t,;")
    parts = re.split(r"\s*[,;]\s*|\s+", text) if text else []
    # A word such as fp4x2 holds an x too, so x separates only where nothing else gives the right count.
    if len(parts) == expected and not any(re.match(r"[0-9]+[xX×*]|[xX×*]$", part) for part in parts):
        return parts
    return re.split(r"(?<=[0-9])\s*[xX×*]\s*|\s*[,;]\s*|\s+", text) if text else []


def read_dim(text: str) -> Dim:
    """A dim as it is typed on a command line or in a table's cell. Raises ValueError."""
    value = _FLAGS.get(text.lower(), _as_dim(text))
    if isinstance(value, str) and encode_dim(value) != text.removeprefix("torch."):
        raise ValueError(f"must be a whole number, a float, True, False, None or a word, not {_shown(text)}")
    return value


def _as_dim(value: Any) -> Dim:
    """A dim from a program. Text is read as a number or a constant where it spells one."""
    if type(value).__name__ in ("bool", "bool_"):  # NumPy's too
        return bool(value)
    if hasattr(value, "__index__"):
        if abs(number := operator.index(value)) < 10**LONGEST_NUMBER:
            return number
    elif isinstance(value, numbers.Real):
        return float(value)
    elif isinstance(value, str) or encode_dim(str(value)) == str(value) or value is None:  # or a dtype
        text = str(value).removeprefix("torch.")
        if len(text) <= LONGEST_NUMBER or not text.lstrip("+-").isdecimal():
            return decode_dim(text)
    else:
        raise ValueError(f"must be a whole number, a float, True, False, None or text, not {_shown(value)}")
    raise ValueError(f"is too large: a number may have {LONGEST_NUMBER} digits")


def require_numbers(shape: Shape) -> None:
    """A `validate` function for a task whose dims are all positive sizes."""
    for dim, value in shape.items():
        if type(value) is not int:
            raise ValueError(f"{dim} must be a whole number, not {value!r}")
        if value <= 0:
            raise ValueError(f"{dim} must be positive, not {value}")


def distance(asked: Shape, known: Shape, first_weight: float = 1.0) -> float:
    """Doublings between two shapes, summed over the dims; infinite where their words, flags or dims differ."""
    if asked.keys() != known.keys():
        return math.inf
    total = 0.0
    weight = first_weight
    for dim, value in asked.items():
        other = known[dim]
        if value != other or type(value) is not type(other):
            total += _doublings(value, other) * weight
        weight = 1
    return total


def _doublings(one: Any, other: Any) -> float:
    """The distance between two unequal values of a dim."""
    ours, theirs = (_TENSOR.fullmatch(value) if isinstance(value, str) else None for value in (one, other))
    if ours and theirs and re.sub("[0-9]+", "0", ours[2]) == re.sub("[0-9]+", "0", theirs[2]) and ours[1] == theirs[1]:
        pairs = zip(*(map(int, re.findall("[0-9]+", each[2])) for each in (ours, theirs)), strict=True)
        return max((_doublings(a, b) for a, b in pairs if a != b), default=0.0)
    if not all(type(value) is int or (type(value) is float and math.isfinite(value)) for value in (one, other)):
        return 0.0 if repr(one) == repr(other) else math.inf
    if one == other:  # 2 and 2.0
        return 0.5
    small, large = sorted((abs(one), abs(other)))
    if small and (one > 0) == (other > 0):
        return math.log2(large / small)
    return 1 + math.log2(1 + small) + math.log2(1 + large)  # by way of zero


def serving_distance(asked: Shape, known: Shape) -> float:
    """The distance by which a winner is lent to an untuned shape. The first dim, M or the batch, counts double.

    benchmarks/nearest.py compares this rule with others.
    """
    return distance(asked, known, first_weight=2.0)


@dataclass(frozen=True)
class ShapeRange:
    """The shapes that equal `top` but for one dim, which runs from `low` to its size in `top`, both included."""

    top: Shape
    dim: str
    low: int

    @property
    def high(self) -> int:
        return self.top[self.dim]

    @property
    def line(self) -> tuple[Any, ...]:
        """Equal for ranges that differ only in their bounds."""
        return self.dim, self.at(1).order, self.at(1).key

    def at(self, size: int) -> Shape:
        return Shape(self.top | {self.dim: size})

    def between(self, low: int, high: int) -> "ShapeRange":
        return ShapeRange(self.at(high), self.dim, low)

    def __contains__(self, shape: Shape) -> bool:
        size = shape.get(self.dim)
        return type(size) is int and self.low <= size <= self.high and self.at(size) == shape

    def overlaps(self, other: "ShapeRange") -> bool:
        return self.line == other.line and self.low <= other.high and other.low <= self.high

    def __str__(self) -> str:
        parts = (f"{self.low}..{size}" if dim == self.dim else encode_dim(size) for dim, size in self.top.items())
        return ",".join(parts)


class Piece(NamedTuple):
    """An interval of a tuned range, and the winner that serves all its sizes."""

    span: ShapeRange
    winner: RangeWinner


def is_range(given: Any) -> bool:
    """Whether a shape, in any form that `parse_shape` reads, has a part such as `1..64` or `range(1, 65)`."""
    return isinstance(given, ShapeRange) or bool(_bounds_in(given))


def parse_range(given: Any, dims: Sequence[str]) -> ShapeRange:
    if isinstance(given, ShapeRange):
        return given
    (low, high), *others = _bounds_in(given)
    if others:
        raise InputError(f"shape {given!r} has {1 + len(others)} ranges, but only one dim may be a range")
    if not 0 < low <= high:
        raise InputError(f"shape {given!r}: a range runs from a positive size up to a larger one, not {low}..{high}")
    try:
        top, beyond = (parse_shape(_with_size(given, size), dims) for size in (high, high + 1))
    except InputError as error:
        raise InputError(str(error).replace(repr(_with_size(given, high)), repr(given))) from error
    return ShapeRange(top, next(dim for dim in dims if top[dim] != beyond[dim]), low)


def _bounds_in(given: Any) -> list[tuple[int, int]]:
    if isinstance(given, range):
        if given.step != 1:
            raise InputError(f"a range of sizes can't have a step: {given}")
        return [(given.start, given.stop - 1)]
    if isinstance(given, str):
        return [(int(low or low_x), int(high or high_x)) for low, high, low_x, high_x in _BOUNDS.findall(given)]
    parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, Sequence) else ()
    return [bounds for part in parts if isinstance(part, str | range) for bounds in _bounds_in(part)]


def _with_size(given: Any, size: int) -> Any:
    if isinstance(given, range):
        return size
    if isinstance(given, str):
        return _BOUNDS.sub(str(size), given)
    if isinstance(given, Mapping):
        return {dim: _with_size(part, size) for dim, part in given.items()}
    return [_with_size(part, size) for part in given] if isinstance(given, Sequence) else given
