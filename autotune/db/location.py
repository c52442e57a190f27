"""Where the store is, and whether a file is one. Standard library only, since lookups use it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from autotune.errors import StoreError

APPLICATION_ID = 0x4154554E  # "ATUN", in the file's header
REVISIONS = ("0001",)  # every format, oldest first; each has a migration of that name
BUSY_TIMEOUT_S = 60

StorePath = str | os.PathLike[str] | None


def store_path(given: StorePath = None) -> Path:
    data_folder = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    chosen = given or os.environ.get("AUTOTUNE_DB") or Path(data_folder, "autotune", "configs.sqlite")
    return Path(chosen).expanduser().absolute()


def revision_of(connection: sqlite3.Connection, path: Path) -> str | None:
    """The store's format, or None for an empty file, which another process may be about to fill."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    if application != APPLICATION_ID:
        if application or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StoreError(f"{path} is not an autotune store: it is another program's database")
        return None
    (revision,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
    if revision not in REVISIONS:
        raise StoreError(f"{path} has format {revision}, from a newer autotune; upgrade autotune to open it")
    return revision


def explain(error: sqlite3.Error, path: Path) -> StoreError:
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
        return StoreError(f"{path} is not an autotune store: {error}")
    return StoreError(f"can't use the store {path}: {error}")


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """One read transaction, or None where there is no store yet. Nothing is created."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder, not an autotune store")
    if not path.exists():
        yield None
        return
    try:
        # Not mode=ro, which can't roll back the journal of a killed writer. SQLite falls back to it by itself.
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", BUSY_TIMEOUT_S, uri=True)) as connection:
            connection.execute("BEGIN")
            revision = revision_of(connection, path)
            if revision is None and path.stat().st_size == 1:  # SQLite takes any one byte for an empty database
                raise StoreError(f"{path} is not an autotune store: file is not a database")
            yield connection if revision else None
    except sqlite3.Error as error:
        raise explain(error, path) from error


def current_revision(path: Path) -> str | None:
    with reading(path) as connection:
        return revision_of(connection, path) if connection else None
