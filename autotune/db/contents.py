"""Everything in a store as plain rows, each of which spells out its series, so that it means the same in any store."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import Column, Connection, Table, literal_column, select

from autotune.db import schema
from autotune.records import encode_config

Row = dict[str, Any]
Contents = dict[str, list[Row]]

TABLES = {name: table for name, table in schema.metadata.tables.items() if table is not schema.series}
SERIES_OF = itemgetter(*schema.SERIES_KEY)
_MOST_ROWS = 5000  # of one statement, which holds a copy of them


def encode(row: Row) -> str:
    """Equal rows give equal text, also after a later format has added a column that may be null."""
    return encode_config({name: value for name, value in row.items() if value is not None})


def columns_of(table: Table) -> list[Column[Any]]:
    series = [schema.series.c[name] for name in schema.SERIES_KEY] if "series_id" in table.c else []
    return [*series, *(column for column in table.c if column.name not in ("id", "series_id"))]


def numbered_rows(connection: Connection, table: Table) -> Iterator[tuple[int, Row]]:
    """Each with the number that `delete_rows` takes."""
    columns, source = columns_of(table), table.join(schema.series) if "series_id" in table.c else table
    names = [column.name for column in columns]
    for row in connection.execute(select(*columns, literal_column(f"{table.name}.rowid")).select_from(source)):
        yield row[-1], dict(zip(names, row, strict=False))


def read_contents(connection: Connection | None) -> Contents:
    return {
        name: [row for _, row in numbered_rows(connection, table)] if connection else []
        for name, table in TABLES.items()
    }


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row], defaults: Row | None = None) -> None:
    """With any series that they need, and in place of any with their key. SQLAlchemy takes several times as long."""
    names = [column.name for column in table.c if column.name not in ("id", "series_id")]
    values, blank = itemgetter(*names), dict.fromkeys(names) | (defaults or {})
    if "series_id" not in table.c:
        _execute(connection, _insertion(table, names), (values(blank | row) for row in rows))
        return
    series = _insertion(schema.series, schema.SERIES_KEY, "IGNORE")
    _execute(connection, series, dict.fromkeys(map(SERIES_OF, rows)))
    found = f"(SELECT id FROM series WHERE {' AND '.join(f'{name} = ?' for name in schema.SERIES_KEY)})"
    statement = _insertion(table, ["series_id", *names]).replace("?", found, 1)
    _execute(connection, statement, (SERIES_OF(row) + values(blank | row) for row in rows))


def delete_rows(connection: Connection, table: Table, numbers: Iterable[int]) -> None:
    _execute(connection, f"DELETE FROM {table.name} WHERE rowid = ?", zip(numbers))


def _insertion(table: Table, names: Sequence[str], on_conflict: str = "REPLACE") -> str:
    return f"INSERT OR {on_conflict} INTO {table.name} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"


def _execute(connection: Connection, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
    left = iter(rows)
    while some := list(itertools.islice(left, _MOST_ROWS)):
        connection.exec_driver_sql(statement, some)
