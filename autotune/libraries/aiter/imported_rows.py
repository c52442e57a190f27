"""The rows of aiter's JSON files as imported winners, and back, for the families that no built-in task covers.

A GEMM family is the task `aiter:NAME`, with dims m, n and k. A winner at m stands for the sizes above the one before,
and one past the last bound for all larger sizes. Any other file is a task whose one dim holds the keys of a row.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from autotune.core.devices import MI355X
from autotune.db.location import store_path
from autotune.db.rows import read_every_winner, select
from autotune.formats.format import Exporting, ImportedRow, checked_config
from autotune.libraries.aiter.buckets import STANDARD_BOUNDS, BucketTable, bucket_rows, is_note
from autotune.libraries.aiter.checkout_source import CheckoutSource, folded
from autotune.libraries.aiter.file_names import GLUON, TRITON, ConfigFile
from autotune.libraries.aiter.places import ConfigFolder
from autotune.libraries.aiter.rows import FileRow, GemmRow, Row
from autotune.records import Config, Origin, Shape, Winner

PREFIX = "aiter:"
VARIANT = "aiter_file"
_GEMM_DIMS = ("m", "n", "k")
_ROW_DIM = "row"
_COUNT = re.compile(r"BLOCK(_SIZE)?_[A-Z]|NUM_KSPLIT|num_warps|num_stages|waves_per_eu")


def _task_name(file: ConfigFile) -> str:
    """All the shapes of a task have the same dims, so a suffix other than N and K is a part of its name."""
    stem = replace(file, suffix=file.sizes[0]).stem if file.is_gemm else file.stem
    return PREFIX + f"{GLUON}/" * (file.backend == GLUON) + stem


def rows_in(rows: Mapping[str, Any], path: Path, file: ConfigFile, source: CheckoutSource) -> list[ImportedRow]:
    """The configs among a file's members. Raises ValueError for a bad row."""
    if file.is_gemm:
        file = replace(file, name=_spelled(path, file, source))
    found = _gemm_rows(rows, file, source) if file.is_gemm else _named_rows(rows, ())
    task, device = _task_name(file), MI355X.key if file.arch else None
    return [ImportedRow(task, shape, VARIANT, config, device) for shape, config in found]


def _checked(row: Mapping[str, Any]) -> Config:
    """These families have no space to check a row against, but a tile or a count is a whole number in all of them."""
    config = checked_config(row)
    for name, value in config.items():
        if _COUNT.fullmatch(name) and type(value) is not int:
            raise ValueError(f"{name[:40]} must be a whole number, not {value!r:.40}")
    return config


def _spelled(path: Path, file: ConfigFile, source: CheckoutSource) -> str:
    """A nested default file has only its folder's name, which has lost its case and its hyphens."""
    if path.name != "DEFAULT.json":
        return file.name
    siblings = (ConfigFile.at(each) for each in sorted(path.parent.glob("*=*.json")))
    named = (each.name for each in siblings if each and each.is_of_family(file))
    return source.spellings.get(file.name) or next(named, file.name)


def _gemm_rows(rows: Mapping[str, Any], file: ConfigFile, source: CheckoutSource) -> Iterator[tuple[Shape, Config]]:
    configs = {}
    for key, row in bucket_rows(rows).items():
        try:
            configs[key] = _checked({name: value for name, value in row.items() if not is_note(name)})
        except ValueError as error:
            raise ValueError(f"bad row {key}: {error}") from error
    table = BucketTable(configs, source.bounds(file.name, rows))
    # The standard sizes are always there, so that a later import of this file replaces them all.
    sizes = {*STANDARD_BOUNDS, *table.bounds}
    sizes |= {max(sizes) + 1, *(b - 1 for b in table.bounds if b > 1 and table.key_for(b) == f"M_GEQ_{b}")}
    for m in sorted(sizes):
        if config := table.served(m):
            yield Shape(zip(_GEMM_DIMS, (m, *file.sizes[1:]), strict=True)), config


def _named_rows(member: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[tuple[Shape, Config]]:
    """Each dict that holds parameters. A list of rules that choose among rows is not a parameter."""
    config: dict[str, Any] = {}
    for name, value in member.items():
        if is_note(name) or (isinstance(value, list) and any(isinstance(each, dict) for each in value)):
            continue
        if isinstance(value, dict):
            yield from _named_rows(value, (*keys, name))
        else:
            config[name] = value
    if config:
        row = ".".join(quote(key, safe="", errors="surrogatepass").replace(".", "%2E") for key in keys)
        try:
            yield Shape({_ROW_DIM: row if keys else None}), _checked(config)
        except ValueError as error:
            raise ValueError(f"bad row {row[:100]}: {error}") from error


def imported_rows(exporting: Exporting, destination: ConfigFolder) -> dict[Row, Config]:
    """Those that the export's options admit. They are for gfx950, whichever device it names."""
    files: dict[tuple[str, tuple[Any, ...]], dict[Any, Winner]] = {}
    for winner in sorted(_stored(exporting), key=lambda winner: winner.created_at):
        first, *others = winner.series.shape.values()
        files.setdefault((folded(winner.series.task), tuple(others)), {})[first] = winner
    rows: dict[Row, Config] = {}
    for (_, n_k), winners in files.items():
        task = max(winners.values(), key=lambda winner: winner.created_at).series.task
        backend, _, stem = task.removeprefix(PREFIX).rpartition("/")
        if not (file := ConfigFile.at(Path(f"{MI355X.arch}-{stem}.json"))):
            exporting.warnings.append(f"{task[:100]!r} is left out, since it is not named for a file of aiter's.")
            continue
        file = replace(file, backend=backend or TRITON, is_gemm=bool(n_k))
        found = _as_gemm_rows(file, n_k, winners, destination) if n_k else _as_file_rows(file, winners, destination)
        rows |= {row: winner.config for row, winner in found if exporting.admits(winner.series.shape)}
    return rows


def _stored(exporting: Exporting) -> Iterator[Winner]:
    if exporting.wanted["variant"] not in (None, VARIANT):
        return
    path = store_path(exporting.wanted["db"])
    for task, device in select(path, "SELECT DISTINCT task, device FROM winners WHERE variant = ?", VARIANT):
        if task.startswith(PREFIX) and exporting.task in (None, task) and device.startswith(f"{MI355X.arch}-"):
            yield from filter(_is_row_of_a_file, read_every_winner(path, task, device))


def _is_row_of_a_file(winner: Winner) -> bool:
    shape = winner.series.shape
    if (winner.series.variant, winner.series.origin) != (VARIANT, Origin.IMPORTED):
        return False
    if tuple(shape) == _GEMM_DIMS:
        return type(shape["m"]) is int and shape["m"] > 0
    return tuple(shape) == (_ROW_DIM,)


def _as_gemm_rows(
    file: ConfigFile, n_k: tuple[Any, ...], winners: Mapping[int, Winner], destination: ConfigFolder
) -> Iterator[tuple[Row, Winner]]:
    if file.name == folded(file.name):
        known = (each.name for each in destination.json_names.values() if each.is_of_family(file))
        file = replace(file, name=next((name for name in known if name != file.name), file.name))
    suffix = "-".join(filter(None, [file.suffix, "" if None in n_k else "N={}-K={}".format(*n_k)]))
    # A size that only an earlier import had is not a bound of the file that replaced it.
    newest = max(winner.created_at for winner in winners.values())
    usual = (*STANDARD_BOUNDS, STANDARD_BOUNDS[-1] + 1)
    sizes = sorted(m for m, winner in winners.items() if m in usual or winner.created_at == newest)
    for m in sizes:
        low = 1 + max(size for size in (0, *sizes, *STANDARD_BOUNDS) if size < m)
        high = None if low == m == sizes[-1] and m > STANDARD_BOUNDS[-1] else m
        yield GemmRow(file.arch, file.name, low, high, (), suffix=suffix or None, backend=file.backend), winners[m]


def _as_file_rows(
    file: ConfigFile, winners: Mapping[Any, Winner], destination: ConfigFolder
) -> Iterator[tuple[Row, Winner]]:
    """The file is sought by its name, since a copy does not say which folder it was in."""
    known = destination.json_names.items()
    same = (path for path, each in known if not each.is_gemm and folded(_task_name(each)) == folded(_task_name(file)))
    name = next(
        (path for path in same if destination.json_names[path].arch == file.arch), f"{file.arch}-{file.stem}.json"
    )
    for row, winner in winners.items():
        keys = () if row is None else tuple(unquote(key, errors="surrogatepass") for key in str(row).split("."))
        yield FileRow(Path(name).as_posix(), keys), winner
