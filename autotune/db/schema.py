"""The store's tables. A change here needs a migration; a test holds the two equal."""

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

metadata = MetaData()

PLACE_KEY = ("task", "device", "shape", "variant", "timing", "origin")
SERIES_KEY = (*PLACE_KEY, "source", "toolchain")
RANGE_KEY = (*SERIES_KEY, "dim", "low", "config")


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _series_id(**options: Any) -> Column[int]:
    return Column("series_id", Integer, ForeignKey("series.id"), nullable=False, **options)


def _outcome() -> list[Column[Any]]:
    return [
        *_required(Text, "status", "samples_us", "error", "trace"),
        *_required(Float, "compile_s", "created_at"),
        *_required(Boolean, "synchronises"),
        *_optional(Float, "time_us"),
        *_optional(Text, "ran", "cause"),
    ]


def _winner() -> list[Column[Any]]:
    return [
        *_required(Text, *SERIES_KEY, "config", "note"),
        *_required(Boolean, "lossy", "opt_in", "synchronises"),
        *_required(Float, "created_at"),
        *_optional(Float, "time_us", "spread_us", "rank_us", "default_us", "baseline_us"),
        *_optional(Text, "ran", "defined_in", "variant_file", "evidence"),
        *_optional(Boolean, "migrated"),
    ]


series = Table(
    "series",
    metadata,
    Column("id", Integer, primary_key=True),
    *_required(Text, *SERIES_KEY),
    UniqueConstraint(*SERIES_KEY),
)

# One row for each config tried in a series.
trials = Table(
    "trials",
    metadata,
    _series_id(primary_key=True),
    Column("config", Text, primary_key=True),
    *_outcome(),
    *_optional(Boolean, "migrated"),
    Index("trials_by_status", "series_id", "status"),
)

# One row for each entrant of each final race.
finalists = Table(
    "finalists",
    metadata,
    Column("id", Integer, primary_key=True),
    _series_id(index=True),
    *_required(Text, "config"),
    *_outcome(),
)

# Configs compiled with no device. Their series has no timing mode, and only the compilers as its toolchain.
screens = Table(
    "screens",
    metadata,
    _series_id(primary_key=True),
    Column("config", Text, primary_key=True),
    *_required(Text, "status", "error", "trace", "kernels"),
    *_required(Float, "created_at"),
    *_optional(Text, "ran"),
)

# Leaderboard results that give only a geometric mean, kept against the whole submitted file.
file_scores = Table(
    "file_scores",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("task", "device", "file_hash")),
    Column("geomean_us", Float, primary_key=True),
    *_required(Text, "file_name", "tables"),
    *_required(Float, "created_at"),
)

# One measured winner for each series. A place has only one that is imported, and one from a leaderboard.
winners = Table("winners", metadata, *_winner(), PrimaryKeyConstraint(*SERIES_KEY))

# The configs kept for intervals of one dim. Intervals may overlap.
ranges = Table(
    "ranges",
    metadata,
    *_winner(),
    *_required(Text, "dim"),
    *_required(Integer, "low"),
    *_required(Float, "behind"),
    *_required(Boolean, "throughout"),
    PrimaryKeyConstraint(*RANGE_KEY),
)

# Rows that lost their key to another in a merge, and winners that were withdrawn. Each is JSON, as in a dump.
superseded = Table("superseded", metadata, *(Column(name, Text, primary_key=True) for name in ("table_name", "row")))
