"""A store as text: a heading, then one line of JSON for each row, sorted, then a last line that shows it is whole.

Standard library only, since a program may be served from a dump.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.core.files import first_bytes, parse_json, read_lines, split_lines
from autotune.core.shapes import LONGEST_NUMBER
from autotune.db import upgrade
from autotune.db.codec import Contents, Row, decode_row, encode
from autotune.db.tables import REVISIONS, SPELT_OUT
from autotune.errors import InputError
from autotune.records import TIMINGS, UNTIMED, Origin, encode_config

_HEADING = "autotune_dump"
_END = {"end": True}
_NESTED = ("config", "ran", "evidence", "samples_us", "kernels", "row")  # the columns that hold JSON
_MOST_BLANK_LINES = 1000  # in a row


def dump_lines(contents: Contents) -> Iterator[str]:
    yield json.dumps({_HEADING: REVISIONS[-1]}) + "\n"
    for table, columns in sorted(SPELT_OUT.items()):
        filled = ({name: row[name] for name in columns if row.get(name) is not None} for row in contents[table])
        yield from sorted(json.dumps({"table": table} | row, separators=(",", ":")) + "\n" for row in filled)
    yield json.dumps(_END) + "\n"


def is_dump(text: str) -> bool:
    """Its start is enough."""
    return f'"{_HEADING}"' in text.lstrip("\ufeff \t\r\n")[:40]


def holds_dump(path: Path) -> bool:
    """One in UTF-16 counts, so that it is refused for its encoding."""
    return is_dump(first_bytes(path).decode(errors="ignore").replace("\0", ""))


def read_dump(path: Path) -> Contents:
    """A line at a time, so that a bad one is met as soon as it is reached."""
    return _read(path, read_lines(path))


def parse_dump(path: Path, text: str) -> Contents:
    """For a pipe that has been read already."""
    return _read(path, enumerate(split_lines(text), 1))


def _read(path: Path, lines: Iterator[tuple[int, str]]) -> Contents:
    contents: Contents = {table: [] for table in SPELT_OUT}
    row, last, is_older = None, 0, False
    for number, line in lines:
        if number - last > _MOST_BLANK_LINES:
            raise InputError(f"{path}, line {number}: more than {_MOST_BLANK_LINES:,} blank lines in a row")
        if not line.strip():
            continue
        if not last and not is_dump(line):
            break
        last, where = number, f"{path}, line {number}"
        try:
            row = parse_json(line, where)
            if _HEADING in row and row[_HEADING] not in REVISIONS:
                newer = f"{row[_HEADING]!s:.20}"
                raise InputError(f"{path} has format {newer}, from a newer autotune; upgrade autotune to read it")
            if _HEADING in row:
                is_older = row[_HEADING] < upgrade.FORMAT
            elif row != _END:
                table = row.pop("table")
                contents[table].append(_checked(table, row, where, is_older))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, json.JSONDecodeError) and not line.endswith(("\n", "\r")):
                raise InputError(f"{path} is cut short, within line {number}") from error
            cause = f"it lacks, or has an unknown, {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{where}: bad row: {cause:.300}") from error
    if not last:
        raise InputError(f"{path} is neither an autotune store nor a dump of one")
    if row != _END:
        raise InputError(f"{path} is cut short: its last line must be {json.dumps(_END)}")
    return contents


def _checked(table: str, row: Row, where: str, is_older: bool) -> Row:
    columns = SPELT_OUT[table]
    if unknown := row.keys() - columns.keys():
        raise ValueError(f"{table} has no column {min(unknown)}")
    checked = {name: _value(name, row.get(name), *column) for name, column in columns.items()}
    nested = {name: parse_json(checked[name], where) for name in _NESTED if checked.get(name) is not None}
    if table == "superseded":
        if checked["table_name"] == table:
            raise ValueError("a superseded row must be of another table")
        checked["row"] = encode(_checked(checked["table_name"], nested["row"], where, is_older))
    if checked.get("origin") == Origin.MEASURED:
        versions = parse_json(checked["toolchain"], where)
        if not isinstance(versions, dict) or not all(name and type(each) is str for name, each in versions.items()):
            raise ValueError("its toolchain must be a JSON object of versions")
    _require_meaning(checked)
    return upgrade.upgraded(table, checked) if is_older else checked


def _value(name: str, value: Any, kind: type, may_be_absent: bool) -> Any:
    if kind is float and type(value) in (int, float) and 0 <= value <= sys.float_info.max:
        return float(value)
    if kind is str and type(value) is str:
        value.encode()  # SQLite takes no lone surrogate
        return sys.intern(value)  # most of a row repeats its series
    if (isinstance(value, int) and type(value) is kind and abs(value) < 2**63) or (value is None and may_be_absent):
        return value
    raise ValueError(f"it lacks {name}" if value is None else f"{name} can't be {value!r}")


def _require_meaning(row: Row) -> None:
    """Raise unless every reader of the store can use the row."""
    decoded = decode_row(row)
    if "config" in row and encode_config(decoded["config"]) != row["config"]:
        raise ValueError(f"config is not in its canonical form: {row['config']!r}")
    if row.get("timing", UNTIMED) not in (UNTIMED, *TIMINGS):
        raise ValueError(f"unknown timing mode {row['timing']!r}")
    if not all(type(sample) in (int, float) for sample in decoded.get("samples_us", ())):
        raise ValueError("its samples_us must be numbers")
    if (shape := decoded.get("shape")) is not None:
        if shape.key != row["shape"] or " " in row["shape"]:
            raise ValueError(f"shape is not in its canonical form: {row['shape']!r}")
        if any(type(value) is int and abs(value) >= 10**LONGEST_NUMBER for value in shape.values()):
            raise ValueError(f"a number in a shape may have {LONGEST_NUMBER} digits")
        if "dim" in row and not (type(high := shape.get(row["dim"])) is int and 0 <= row["low"] <= high):
            raise ValueError("a range must run from low up to the size of dim in its shape")
