"""The first format. A migration spells its tables out, so that later edits to the schema can't change it."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_KEY = ("task", "device", "shape", "variant", "timing", "origin")
_OUTCOME = {
    "status samples_us error trace": sa.Text,
    "compile_s created_at": sa.Float,
    "synchronises": sa.Boolean,
    "time_us?": sa.Float,
    "ran?": sa.Text,
}


def _columns(groups: dict[str, Any]) -> list[sa.Column[Any]]:
    """A name that ends in ? may be null."""
    return [
        sa.Column(name.rstrip("?"), kind, nullable=name.endswith("?"))
        for names, kind in groups.items()
        for name in names.split()
    ]


def _in_series() -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["series_id"], ["series.id"])


def upgrade() -> None:
    op.execute("PRAGMA application_id = 0x4154554E")
    op.create_table(
        "series",
        *_columns({"id": sa.Integer, " ".join(_KEY): sa.Text, "source toolchain": sa.Text}),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint(*_KEY, "source", "toolchain"),
    )
    op.create_table(
        "trials",
        *_columns({"series_id": sa.Integer, "config": sa.Text} | _OUTCOME),
        sa.PrimaryKeyConstraint("series_id", "config"),
        _in_series(),
    )
    op.create_index("trials_by_status", "trials", ["series_id", "status"])
    op.create_table(
        "finalists",
        *_columns({"id series_id": sa.Integer, "config": sa.Text} | _OUTCOME),
        sa.PrimaryKeyConstraint("id"),
        _in_series(),
    )
    op.create_index("ix_finalists_series_id", "finalists", ["series_id"])
    op.create_table(
        "screens",
        *_columns({"series_id": sa.Integer, "config status error trace kernels ran?": sa.Text, "created_at": sa.Float}),
        sa.PrimaryKeyConstraint("series_id", "config"),
        _in_series(),
    )
    op.create_table(
        "file_scores",
        *_columns({"task device file_hash file_name tables": sa.Text, "geomean_us created_at": sa.Float}),
        sa.PrimaryKeyConstraint("task", "device", "file_hash", "geomean_us"),
    )
    op.create_table(
        "winners",
        *_columns(
            {
                " ".join(_KEY): sa.Text,
                "source toolchain config note ran?": sa.Text,
                "lossy opt_in synchronises": sa.Boolean,
                "created_at time_us? spread_us? rank_us? default_us?": sa.Float,
            }
        ),
        sa.PrimaryKeyConstraint(*_KEY),
    )
