"""Inside a worker: the row of aiter's files that a lookup has answered with, and the rows that are like it."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from autotune.libraries.aiter.checkout_source import folded
from autotune.libraries.aiter.lookups import GEMM_LOOKUP, AiterCopy
from autotune.libraries.aiter.rows import FileRow, GemmRow, Row
from autotune.spaces.aiter_files import CONFIGS_FOLDER

_MOST_SEEDS = 4


def _marked(value: Any, file: str, keys: tuple[str, ...]) -> Any:
    """A lookup may copy its row, and the copy then has the same names."""
    if not isinstance(value, dict):
        return value
    row = {_Name(name): _marked(each, file, (*keys, name)) for name, each in value.items()}
    for name in row:
        name.row = FileRow(file, keys)
    return row


class _Name(str):
    """A key of a JSON file, which knows the dict that it was read in."""

    row: FileRow


@cache
def mark_rows(copy: AiterCopy) -> None:
    """For the rest of this process. aiter caches what it reads, so it must come before the first lookup."""
    configs, load = copy.folder / CONFIGS_FOLDER, json.load

    def marking(file: Any, **options: Any) -> Any:
        path = Path(str(getattr(file, "name", ""))).resolve()
        found = load(file, **options)
        return _marked(found, path.relative_to(configs).as_posix(), ()) if path.is_relative_to(configs) else found

    json.load = marking  # type: ignore[assignment]


def row_of(copy: AiterCopy, lookup: str, arguments: Mapping[str, Any], own: Mapping[Any, Any]) -> Row | None:
    module, _, name = lookup.partition(":")
    if name != GEMM_LOOKUP or not copy.arch:
        return next((each.row for each in own if isinstance(each, _Name)), None)
    bounds, m = tuple(arguments.get("bounds") or sys.modules[module].STANDARD_M_BOUNDS), arguments["M"]
    low, high = 1 + max((b for b in bounds if b < m), default=0), min((b for b in bounds if b >= m), default=None)
    given = map(arguments.get, ("N", "K", "B", "specialized_filename", "backend"))
    return GemmRow(copy.arch, arguments["config_name"], low, high, bounds, *given)


def _rows_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        for each in value.values():
            yield from _rows_in(each)


def _files_beside(copy: AiterCopy, row: Row) -> Iterator[tuple[Path, Any]]:
    configs = copy.folder / CONFIGS_FOLDER
    if isinstance(row, FileRow):
        paths = [configs / row.file]
    else:
        name = re.compile(rf"{row.arch}-{re.escape(row.name)}(-\w+=.*)?\.json")
        nested = configs.glob(f"{row.arch}/{row.backend or 'triton'}/gemm/{folded(row.name)}/*.json")
        paths = sorted([*nested, *(path for path in configs.glob("gemm/*.json") if name.fullmatch(path.name))])
    for path in paths:
        with suppress(OSError, ValueError):
            yield path, json.loads(path.read_bytes())


def rows_beside(copy: AiterCopy, row: Row) -> list[dict[str, Any]]:
    """All in the files of its family."""
    return [each for _, rows in _files_beside(copy, row) for each in _rows_in(rows)]


def seeds_for(copy: AiterCopy, row: Row) -> list[dict[str, Any]]:
    """What aiter has for this bucket at the nearest other N and K."""
    found = []
    for path, rows in _files_beside(copy, row) if isinstance(row, GemmRow) and row.n and row.k else ():
        assert isinstance(row, GemmRow) and row.n and row.k
        if (sizes := re.search(r"N=([1-9]\d*)-K=([1-9]\d*)", path.name)) and (key := f"M_LEQ_{row.high}") in rows:
            found.append((abs(math.log(int(sizes[1]) / row.n)) + abs(math.log(int(sizes[2]) / row.k)), rows[key]))
    return [seed for _, seed in sorted(found, key=lambda pair: pair[0])[:_MOST_SEEDS]]
