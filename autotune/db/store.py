"""Reading and writing the store. It is created at the first write, so that bad input leaves nothing behind."""

import importlib
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Table, bindparam, create_engine, delete, func, insert, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.pool import NullPool, Pool, StaticPool

from autotune.core.user_state import FactsAbout
from autotune.db import schema
from autotune.db.codec import Contents, encode, from_row, to_row
from autotune.db.contents import read_contents
from autotune.db.loaded_dumps import LoadedDump
from autotune.db.location import (
    BUSY_TIMEOUT_S,
    StorePath,
    explain,
    reading,
    require_own_store,
    revision_of,
    store_path,
)
from autotune.db.rows import as_winner, read_winners
from autotune.db.tables import RANGE_KEY, REVISIONS, SERIES_KEY
from autotune.errors import StoreError
from autotune.records import (
    Candidate,
    Compiled,
    Config,
    FileScore,
    Origin,
    RangeWinner,
    Series,
    Status,
    Trial,
    Winner,
    decode_config,
    encode_config,
)


def _engine(connect: Callable[[], sqlite3.Connection], pool: type[Pool]) -> Engine:
    return create_engine("sqlite://", poolclass=pool, creator=connect)


def _migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, REVISIONS[-1])


class Store:
    """One SQLite file, or a dump, which is only read. Making this object creates nothing."""

    def __init__(self, path: StorePath = None) -> None:
        self.path = store_path(path)
        self._engine = _engine(self._connect, NullPool)
        self._look()

    def _look(self) -> None:
        with reading(self.path) as connection:
            self._revision = revision_of(connection, self.path) if connection else None
            self._is_dump = isinstance(connection, LoadedDump)

    def _connect(self) -> sqlite3.Connection:
        # With no isolation level, sqlite3 leaves BEGIN to us. The default rollback journal keeps the store one file.
        connection = sqlite3.connect(self.path, BUSY_TIMEOUT_S, 0, None)
        # Changes stay in memory until the commit. From the first that reached the file, readers would be locked out.
        connection.execute("PRAGMA cache_spill = OFF")
        return connection

    @contextmanager
    def _transaction(self, begin: str, engine: Engine | None = None) -> Iterator[Connection]:
        try:
            with (engine or self._engine).begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DBAPIError as error:
            assert isinstance(error.orig, sqlite3.Error)
            raise explain(error.orig, self.path) from error

    def prepare(self) -> None:
        """Do the slow import that `create` will need, while the caller has time to spare."""
        if self._revision != REVISIONS[-1]:
            importlib.import_module("alembic.command")

    def create(self) -> None:
        """Bring the file into being, in the newest format."""
        require_own_store(self.path, self._is_dump)
        if self._revision == REVISIONS[-1]:
            return
        self.prepare()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"can't make the store's folder {self.path.parent}: {error.strerror}") from error
        with self._transaction("BEGIN IMMEDIATE") as connection:
            if not connection.exec_driver_sql("SELECT 1 FROM sqlite_master").first():
                FactsAbout(self.path).clear()  # they are of an earlier store at this path
            _migrate(connection)
        self._revision = REVISIONS[-1]

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """All or nothing. The lock is taken first: two writers that both began by reading would lose an update."""
        self.create()
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield Writer(connection)

    @cached_property
    def _copy(self) -> Engine:
        """Reading never changes a file, which may be read-only or still be in use by an older autotune."""
        copy = sqlite3.connect(":memory:", isolation_level=None)
        with reading(self.path) as original:
            assert original
            original.backup(copy)
        engine = _engine(lambda: copy, StaticPool)
        if not self._is_dump:
            with self._transaction("BEGIN", engine) as connection:
                _migrate(connection)
        return engine

    @contextmanager
    def _reading(self) -> Iterator[Connection | None]:
        if self._revision is None:
            self._look()
        if self._revision is None:
            yield None
            return
        is_ready = self._revision == REVISIONS[-1] and not self._is_dump
        with self._transaction("BEGIN", None if is_ready else self._copy) as connection:
            yield connection

    def _rows(self, query: Any) -> list[Any]:
        with self._reading() as connection:
            result = connection.execute(query) if connection else None
            names = list(result.keys()) if result else []
            return [dict(zip(names, row, strict=True)) for row in result or ()]

    def contents(self) -> Contents:
        with self._reading() as connection:
            return read_contents(connection)

    def _in_series(self, table: Table, wanted: dict[str, Any], *more: Any) -> list[tuple[Series, Any]]:
        conditions = [schema.series.c[name] == value for name, value in wanted.items() if value is not None]
        columns = [column for column in schema.series.c if column.name != "id"]
        rows = self._rows(
            select(table, *columns).join(schema.series).where(*conditions, *more).order_by(table.c.created_at)
        )
        series = {row["series_id"]: row for row in rows}
        series = {number: from_row(Series, row) for number, row in series.items()}
        return [(series[row["series_id"]], row) for row in rows]

    def trials(self, **wanted: Any) -> list[tuple[Series, Trial]]:
        """Trials, oldest first, of the series whose columns have the given values. None matches anything."""
        return [(series, from_row(Trial, row)) for series, row in self._in_series(schema.trials, wanted)]

    def failures(self, **wanted: Any) -> list[tuple[Series, Trial]]:
        found = self._in_series(schema.trials, wanted, schema.trials.c.status != Status.OK.value)
        return [(series, from_row(Trial, row)) for series, row in found]

    def finalists(self, **wanted: Any) -> list[tuple[Series, Trial]]:
        return [(series, from_row(Trial, row)) for series, row in self._in_series(schema.finalists, wanted)]

    def screened(self, series: Series) -> list[Compiled]:
        return [
            from_row(Compiled, row, candidate=Candidate(series.variant, decode_config(row["config"])), seconds=0.0)
            for _, row in self._in_series(schema.screens, to_row(series))
        ]

    def file_scores(self) -> list[FileScore]:
        return [from_row(FileScore, row) for row in self._rows(select(schema.file_scores).order_by("geomean_us"))]

    def trial_counts(self) -> dict[Series, dict[Status, int]]:
        trials = schema.trials.c
        counted = select(trials.series_id, trials.status, func.count().label("number"))
        counts = counted.group_by(trials.series_id, trials.status).subquery()
        result: dict[Series, dict[Status, int]] = {}
        for row in self._rows(select(schema.series, counts).join(counts, counts.c.series_id == schema.series.c.id)):
            result.setdefault(from_row(Series, row), {})[Status(row["status"])] = row["number"]
        return result

    def winners(self, task: str | None = None, device: str | None = None, shape_key: str | None = None) -> list[Winner]:
        return read_winners(self.path, task, device, shape_key)


# Built once, since building a statement takes longer than running it, and these run for each trial.
_FIND_SERIES = select(schema.series.c.id).filter_by(**{name: bindparam(name) for name in SERIES_KEY})
_ADD_TRIAL, _REPLACE_TRIAL = (insert(schema.trials).prefix_with(rule) for rule in ("OR IGNORE", "OR REPLACE"))


class Writer:
    """The changes of one transaction."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._series_ids: dict[Series, int] = {}

    def _series_id(self, series: Series) -> int:
        if series not in self._series_ids:
            row, execute = to_row(series), self.connection.execute
            found = execute(_FIND_SERIES, row).scalar()
            self._series_ids[series] = execute(insert(schema.series), row).lastrowid if found is None else found
        return self._series_ids[series]

    def put_trial(self, series: Series, trial: Trial, replacing: bool = True) -> None:
        """Add a trial, or replace the earlier verdict on its config."""
        row = to_row(trial, "variant") | {"series_id": self._series_id(series)}
        self.connection.execute(_REPLACE_TRIAL if replacing else _ADD_TRIAL, row)

    def add_finalists(self, series: Series, entrants: Iterable[Trial]) -> None:
        for entrant in entrants:
            row = to_row(entrant, "variant", "migrated") | {"series_id": self._series_id(series)}
            self.connection.execute(insert(schema.finalists), row)

    def put_screened(self, series: Series, compiled: Compiled) -> None:
        row = to_row(compiled, "candidate", "seconds", "cause") | {
            "config": compiled.candidate.key,
            "created_at": time.time(),
        }
        row["series_id"] = self._series_id(series)
        self.connection.execute(insert(schema.screens).prefix_with("OR REPLACE"), row)

    def add_file_score(self, score: FileScore) -> None:
        self.connection.execute(insert(schema.file_scores).prefix_with("OR IGNORE"), to_row(score))

    def trials_of(self, series: Series) -> list[Trial]:
        rows = self.connection.execute(select(schema.trials).join(schema.series).filter_by(**to_row(series)))
        return [from_row(Trial, row, variant=series.variant) for row in rows.mappings()]

    def put_winner(self, winner: Winner) -> None:
        self.connection.execute(delete(schema.winners).filter_by(**_slot(winner.series)))
        self.connection.execute(insert(schema.winners), _winner_row(winner))

    def put_range(self, winner: RangeWinner) -> None:
        self.connection.execute(insert(schema.ranges).prefix_with("OR REPLACE"), _winner_row(winner))

    def winners_at(self, task: str, device: str, shape_key: str) -> list[Winner]:
        query = select(schema.winners).filter_by(task=task, device=device, shape=shape_key)
        return [as_winner(row) for row in self.connection.execute(query).mappings()]

    def withdraw_winner(self, series: Series, config: Config | None = None) -> None:
        """Stop serving a winner that has failed, if it is still this config. Its trials and races stay."""
        self._withdraw(schema.winners, _slot(series) | ({} if config is None else {"config": encode_config(config)}))

    def withdraw_range(self, winner: RangeWinner) -> None:
        row = _winner_row(winner)
        self._withdraw(schema.ranges, {name: row[name] for name in RANGE_KEY})

    def _withdraw(self, table: Table, key: dict[str, Any]) -> None:
        for row in self.connection.execute(select(table).filter_by(**key)).mappings().all():
            kept = {"table_name": table.name, "row": encode(dict(row))}
            self.connection.execute(insert(schema.superseded).prefix_with("OR IGNORE"), kept)
        self.connection.execute(delete(table).filter_by(**key))


def _slot(series: Series) -> dict[str, Any]:
    """The columns that at most one winner has in common with this series."""
    return to_row(series) if series.origin == Origin.MEASURED else to_row(series, "source", "toolchain")


def _winner_row(winner: Winner) -> dict[str, Any]:
    return to_row(winner, "series", "shipped") | to_row(winner.series)
