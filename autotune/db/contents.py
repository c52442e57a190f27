"""Everything in a store as plain rows, each of which spells out its series, so that it means the same in any store."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Table, literal_column, select

from autotune.db import schema
from autotune.db.codec import Contents, Row
from autotune.db.tables import SPELT_OUT, in_batches, put_rows

TABLES = {name: schema.metadata.tables[name] for name in SPELT_OUT}


def numbered_rows(connection: Connection, table: Table, **wanted: Any) -> Iterator[tuple[int, Row]]:
    """Those whose columns have the given values, each with the number that `delete_rows` takes."""
    source = table.join(schema.series) if "series_id" in table.c else table
    columns = {name: (table if name in table.c else schema.series).c[name] for name in SPELT_OUT[table.name]}
    query = select(*columns.values(), literal_column(f"{table.name}.rowid")).select_from(source)
    for row in connection.execute(query.where(*(columns[name] == value for name, value in wanted.items()))):
        yield row[-1], dict(zip(columns, row, strict=False))


def read_contents(connection: Connection | None) -> Contents:
    return {
        name: [row for _, row in numbered_rows(connection, table)] if connection else []
        for name, table in TABLES.items()
    }


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row], defaults: Row | None = None) -> None:
    """SQLAlchemy's own statements take several times as long."""
    put_rows(connection.exec_driver_sql, table.name, rows, defaults)


def delete_rows(connection: Connection, table: Table, numbers: Iterable[int]) -> None:
    in_batches(connection.exec_driver_sql, f"DELETE FROM {table.name} WHERE rowid = ?", zip(numbers))
