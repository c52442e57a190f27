"""Records as table rows and back. Standard library only, since lookups use it."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from autotune.db.location import reading
from autotune.records import Origin, Resources, Series, Shape, Status, Winner, decode_config, encode_config

Record = TypeVar("Record")

_ENCODERS: dict[str, Any] = {
    "shape": lambda shape: shape.key,
    "config": encode_config,
    "ran": encode_config,
    "samples_us": json.dumps,
    "kernels": lambda kernels: json.dumps([vars(kernel) for kernel in kernels]),
}
_DECODERS: dict[str, Any] = {
    "shape": Shape.from_key,
    "config": decode_config,
    "ran": decode_config,
    "samples_us": lambda text: tuple(json.loads(text)),
    "kernels": lambda text: tuple(Resources(**kernel) for kernel in json.loads(text)),
    "origin": Origin,
    "status": Status,
    "lossy": bool,
    "opt_in": bool,
    "synchronises": bool,
}


def _convert(converters: Mapping[str, Any], name: str, value: Any) -> Any:
    return converters[name](value) if name in converters and value is not None else value


def to_row(record: Any, *omit: str) -> dict[str, Any]:
    names = (field.name for field in fields(record) if field.name not in omit)
    return {name: _convert(_ENCODERS, name, getattr(record, name)) for name in names}


def from_row(cls: type[Record], row: Mapping[Any, Any], **given: Any) -> Record:
    names = (field.name for field in fields(cls) if field.name not in given)  # type: ignore[arg-type]
    return cls(**{name: _convert(_DECODERS, name, row[name]) for name in names}, **given)


def read_winners(path: Path, task: str | None = None) -> list[Winner]:
    with reading(path) as connection:
        if connection is None:
            return []
        cursor = connection.execute("SELECT * FROM winners WHERE ?1 IS NULL OR task = ?1", (task,))
        columns = [column[0] for column in cursor.description]
        rows = [dict(zip(columns, row, strict=True)) for row in cursor]
    return [from_row(Winner, row, series=from_row(Series, row)) for row in rows]


def read_variant_sources(path: Path, prefix: str) -> list[tuple[str, str]]:
    """Each variant whose name starts so, with each source under which it has results, oldest first."""
    query = """SELECT variant, source FROM series WHERE substr(variant, 1, length(?1)) = ?1 AND origin != 'imported'
               GROUP BY variant, source ORDER BY min(id)"""
    with reading(path) as connection:
        return connection.execute(query, (prefix,)).fetchall() if connection else []
