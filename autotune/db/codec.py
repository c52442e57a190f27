"""Records as table rows and back. Standard library only, since lookups use it."""

import json
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

from autotune.errors import Cause
from autotune.records import Origin, Resources, Shape, Status, decode_config, encode_config

Record = TypeVar("Record")
Row = dict[str, Any]
Contents = dict[str, list[Row]]  # by table. Each row spells out its series, so that it means the same in any store.

_ENCODERS: dict[str, Any] = {
    "shape": lambda shape: shape.key,
    "config": encode_config,
    "ran": encode_config,
    "evidence": encode_config,
    "cause": lambda cause: cause.value,
    "samples_us": json.dumps,
    "kernels": lambda kernels: json.dumps([vars(kernel) for kernel in kernels]),
}
_DECODERS: dict[str, Any] = {
    "shape": Shape.from_key,
    "config": decode_config,
    "ran": decode_config,
    "evidence": decode_config,
    "samples_us": lambda text: tuple(json.loads(text)),
    "kernels": lambda text: tuple(Resources(**kernel) for kernel in json.loads(text)),
    "origin": Origin,
    "status": Status,
    "lossy": bool,
    "opt_in": bool,
    "synchronises": bool,
    "throughout": bool,
    "migrated": bool,
    "cause": Cause,
}


def _convert(converters: Mapping[str, Any], name: str, value: Any) -> Any:
    return converters[name](value) if name in converters and value is not None else value


def to_row(record: Any, *omit: str) -> dict[str, Any]:
    names = (field.name for field in fields(record) if field.name not in omit)
    return {name: _convert(_ENCODERS, name, getattr(record, name)) for name in names}


@cache
def _decoders_of(cls: type) -> list[tuple[str, Any]]:
    return [(field.name, _DECODERS.get(field.name)) for field in fields(cls)]


def from_row(cls: type[Record], row: Mapping[Any, Any], **given: Any) -> Record:
    """A field that an older format has no column for takes its default."""
    for name, decode in _decoders_of(cls):  # type: ignore[arg-type]
        if name in row and name not in given:
            value = row[name]
            given[name] = decode(value) if decode and value is not None else value
    return cls(**given)


def decode_row(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _convert(_DECODERS, name, value) for name, value in row.items()}


def encode(row: Row) -> str:
    """Equal rows give equal text, also after a later format has added a column that may be null."""
    return encode_config({name: value for name, value in row.items() if value is not None})


def spelt_out(row: Row) -> Row:
    """For a row of `superseded`, the one that it holds."""
    return json.loads(row["row"]) if "table_name" in row else row
