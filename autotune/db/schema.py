"""The store's tables, for SQLAlchemy."""

from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    UniqueConstraint,
)

from autotune.db.tables import COLUMNS, KEYS, SERIES_KEY

metadata = MetaData()
_TYPES: dict[type, Any] = {str: Text, int: Integer, float: Float, bool: Boolean}


def _table(table: str, *more: Any) -> Table:
    columns = (
        Column(name, _TYPES[kind], *[ForeignKey("series.id")] * (name == "series_id"), nullable=may_be_null)
        for name, (kind, may_be_null) in COLUMNS[table].items()
    )
    return Table(table, metadata, *columns, PrimaryKeyConstraint(*KEYS[table]), *more)


series = _table("series", UniqueConstraint(*SERIES_KEY))
trials = _table("trials", Index("trials_by_status", "series_id", "status"))
finalists = _table("finalists", Index("ix_finalists_series_id", "series_id"))
screens, file_scores, winners, ranges, superseded = map(
    _table, ("screens", "file_scores", "winners", "ranges", "superseded")
)
