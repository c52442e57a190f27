"""Finding a stored task and its key from what a user types, which may be as short as a run printed it."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from autotune.core.shapes import ShapeRange, parse_shape
from autotune.core.text import first_few_text
from autotune.db.rows import read_ranges, read_task_names, select
from autotune.errors import InputError
from autotune.records import Dim, Shape, decode_dim, encode_dim

_CUT = r"…|\.\.\."  # where a table has left out a part of a long text
_MOST_LISTED = 20


def _pattern(typed: str) -> str:
    return ".*".join(map(re.escape, re.split(_CUT, typed, maxsplit=1)))


def match_name(typed: str, names: Collection[str]) -> str | None:
    """The one of `names` that is meant, or None. InputError if it could be several.

    A kernel is `module.function`, perhaps with `#tag`, and a function is `module:name`. The bare name will do.
    """
    if typed in names:
        return typed
    is_meant = re.compile(f"(.*[.:])?{_pattern(typed)}(#.*)?").fullmatch
    found = set(filter(is_meant, names))
    found -= {name for name in found if "#" in name and name.partition("#")[0] in found}  # a run prints the tag
    if len(found) > 1:
        listed = first_few_text(sorted(found), _MOST_LISTED)
        raise InputError(f"{len(found)} tasks are called {typed}; give the full name: {listed}")
    return next(iter(found), None)


def full_task_name(path: Path, typed: str) -> str:
    """As the store has it. A name that it lacks is returned as it is."""
    return match_name(typed, read_task_names(path)) or typed


def stored_task_name(path: Path, typed: str) -> str:
    """The same, but a name that the store lacks is refused."""
    if name := match_name(typed, names := read_task_names(path)):
        return name
    others = f"; it has {first_few_text(names, _MOST_LISTED)}" * bool(names)
    raise InputError(f"{path} has nothing of the task {typed!r}{others}")


def key_text(key: Shape) -> str:
    return key.key or "''"


def _has_part(key: Shape, part: str) -> bool:
    """A run prints text as it is, and the store encodes it."""
    texts = (f"{dim}={text}" for dim, value in key.items() for text in (value, encode_dim(value)))
    return any(text.lower() == part.lower() for text in texts)


def _parts(typed: str) -> list[str]:
    """Each `dim=value`. A value may hold commas and spaces, as a tuple's does."""
    return [part for part in re.split(r"[\s,]+(?=[\w.]+=)", typed.strip(" ,")) if part]


def _is_meant(key: Shape, typed: str) -> bool:
    before, *after = re.split(_CUT, typed, maxsplit=1)
    if not after:
        return all(_has_part(key, part) for part in _parts(typed))
    # The parts on either side of a cut are not whole.
    return all(_has_part(key, part) for part in [*_parts(before)[:-1], *_parts(after[0])[1:]])


def match_key(typed: str | None, keys: Iterable[Shape], task: str) -> Shape:
    """The key that is meant. It is given whole, or by as many `dim=value` parts as tell it from the other `keys`.

    A whole one need not be among them. InputError, which lists them, if there is not just one.
    """
    keys = sorted(set(keys), key=lambda key: (tuple(key), key.order))
    whole = []
    for dims in dict.fromkeys(map(tuple, keys)) if typed is not None else ():
        with suppress(InputError):
            whole.append(parse_shape(typed, dims))
    found = [key for key in whole if key in keys] or [key for key in keys if _is_meant(key, typed or "")] or whole[:1]
    if len(found) == 1:
        return found[0]
    which = f"{len(found) or 'no'} keys" + f" like {typed!r}" * bool(typed)
    listed = first_few_text([key_text(key) for key in found or keys], _MOST_LISTED, "  ")
    raise InputError(f"{task} has {which}; give --shape with one of: {listed}")


def stored_key(path: Path, task: str, typed: str | None, family: str | None = None) -> Shape:
    """`match_key` among a task's stored keys, and the sizes that its ranges hold. Those of a `family` come first."""
    query = "SELECT device, shape FROM winners WHERE task = ?1 UNION SELECT device, shape FROM series WHERE task = ?1"
    found = [(device, Shape.from_key(key)) for device, key in select(path, query, task)]
    named: dict[str, Dim] = {part.partition("=")[0]: decode_dim(part.partition("=")[2]) for part in _parts(typed or "")}
    for winner in read_ranges(path, task):
        span = ShapeRange(winner.series.shape, winner.dim, winner.low)
        size = named.get(span.dim)
        found.append((winner.series.device, span.at(size) if type(size) is int and span.at(size) in span else span.top))
    ours = [key for device, key in found if family and f"{device}-".startswith(f"{family}-")]
    return match_key(typed, ours or [key for _, key in found], task)
