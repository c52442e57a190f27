"""Where the store is, and whether a file is one. Standard library only, since lookups use it."""

import os
import shlex
import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from autotune.db.dump import holds_dump
from autotune.db.loaded_dumps import LoadedDump, dump_lock, if_loaded, load_dump
from autotune.db.tables import REVISIONS
from autotune.errors import StoreError, StoreLockedError

APPLICATION_ID = 0x4154554E  # "ATUN", in the file's header
BUSY_TIMEOUT_S = 60
_SHIPPED = (Path(__file__).parents[1] / "configs.sqlite").resolve()
_NO_DATABASE = "is not a database"
_DAMAGED = "is damaged or cut short, and was left as it is"

StorePath = str | os.PathLike[str] | None


def store_path(given: StorePath = None) -> Path:
    data_folder = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    chosen = given or os.environ.get("AUTOTUNE_DB") or Path(data_folder, "autotune", "configs.sqlite")
    return Path(os.path.expanduser(chosen)).absolute()


def existing_store(given: StorePath) -> Path:
    if not os.path.exists(path := store_path(given)):
        raise StoreError(f"there is no store at {path}")
    return path


def db_option(given: StorePath) -> list[str]:
    """For a command that is to renew a winner. A dump is never written, so its winners go to the user's own store."""
    path = store_path(given)
    return ["--db", str(path)] if given and not (path.suffix == ".jsonl" or holds_dump(path)) else []


def shipped_path() -> Path | None:
    """The winners that come with the package. $AUTOTUNE_SHIPPED names others, or none if it is empty."""
    given = os.environ.get("AUTOTUNE_SHIPPED")
    return _SHIPPED if given is None else Path(given).expanduser().resolve() if given else None


def require_own_store(path: Path, is_dump: bool) -> None:
    """Refuse the files that are only ever read: a dump, and the shipped store."""
    if Path(os.path.realpath(path)) in (_SHIPPED, shipped_path()):
        raise StoreError(f"{path} holds the winners that ship with autotune, and is never written; name another store")
    if is_dump:
        raise StoreError(
            f"{path} is a dump, which is only read. Make a store of it with "
            f"`autotune db merge {shlex.quote(str(path))} --db STORE.sqlite`, and name that store instead"
        )


def require_writable(path: Path) -> None:
    """Raise now what the first write would raise later. Nothing is created."""
    import tempfile  # a lookup need not load it

    with reading(path) as connection:
        require_own_store(path, isinstance(connection, LoadedDump))
    real = Path(os.path.realpath(path))
    if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
        raise StoreError(f"can't write the store {path}: it is {'read-only' if real.is_file() else 'not a file'}")
    folder = next(parent for parent in real.parents if parent.exists())
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:  # SQLite keeps its journal beside the store
            probe.write(b"\0")
    except OSError as error:
        raise StoreError(f"can't write the store {path}: {folder}: {error.strerror}") from error


def revision_of(connection: sqlite3.Connection, path: Path) -> str | None:
    """The store's format, or None for an empty file, which another process may be about to fill."""
    if isinstance(connection, LoadedDump):
        return REVISIONS[-1]
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    if application != APPLICATION_ID:
        if application or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StoreError(f"{path} is not an autotune store: it is another program's database")
        return None
    (size,) = connection.execute("SELECT page_size * page_count FROM pragma_page_size, pragma_page_count").fetchone()
    (revision,) = connection.execute("SELECT version_num FROM alembic_version").fetchone() or (None,)
    if revision is None or path.stat().st_size < size:  # SQLite itself does not miss a part of the last page
        raise StoreError(f"the store {path} {_DAMAGED}")
    if revision not in REVISIONS:
        raise StoreError(f"{path} has format {revision}, from a newer autotune; upgrade autotune to open it")
    return revision


def explain(error: sqlite3.Error, path: Path) -> StoreError:
    message = str(error)  # Python 3.10 does not give SQLite's error code
    if _NO_DATABASE in message:
        return StoreError(f"{path} is not an autotune store, nor a dump of one: {error}")
    if "is locked" in message:
        return StoreLockedError(f"can't use the store {path}: {error} by another process")
    if "malformed" in message:
        return StoreError(f"the store {path} {_DAMAGED}: {error}")
    if "disk is full" in message or "disk I/O error" in message:
        return StoreError(
            f"can't write the store {path}: {error}. If its disk is full, free some space and repeat the command; "
            "earlier results are kept"
        )
    return StoreError(f"can't use the store {path}: {error}")


def _status_of(path: Path) -> os.stat_result | None:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise StoreError(f"can't use the store {path}: {getattr(error, 'strerror', error)}") from error
    if stat.S_ISDIR(status.st_mode):
        raise StoreError(f"{path} is a folder, not an autotune store")
    if stat.S_ISFIFO(status.st_mode):  # opening it would wait for ever
        raise StoreError(f"{path} is a pipe, not an autotune store")
    return status


class _Open(threading.local):
    """The read transactions that a thread is in."""

    def __init__(self) -> None:
        self.connections: dict[Path, sqlite3.Connection | None] = {}


_open = _Open()


@contextmanager
def reading(path: Path, wait_s: float = BUSY_TIMEOUT_S) -> Iterator[sqlite3.Connection | None]:
    """One read transaction, which those within it share, on a store or a dump. None where there is no store yet.

    Nothing is created.
    """
    if path in _open.connections:
        yield _open.connections[path]
        return
    if not (status := _status_of(path)):
        yield None
        return
    try:
        with ExitStack() as held:
            connection = if_loaded(path, status) or _connect(path, status, wait_s, held)
            if isinstance(connection, LoadedDump):
                held.enter_context(dump_lock)
            _open.connections[path] = connection
            try:
                yield connection
            finally:
                del _open.connections[path]
    except sqlite3.Error as error:
        raise explain(error, path) from error


def _connect(path: Path, status: os.stat_result, wait_s: float, held: ExitStack) -> sqlite3.Connection | None:
    # Not mode=ro, which can't roll back the journal of a killed writer. SQLite falls back to it by itself.
    mode = "immutable=1" if path == _SHIPPED else "mode=rw"
    connection = held.enter_context(closing(sqlite3.connect(f"{path.as_uri()}?{mode}", wait_s, uri=True)))
    connection.execute("BEGIN")
    try:
        revision = revision_of(connection, path)
    except sqlite3.DatabaseError as error:
        # SQLite looks first: opening and closing a store behind its back would drop this process's locks on it.
        if _NO_DATABASE in str(error) and holds_dump(path):
            return load_dump(path, status)
        raise
    if revision is None and path.stat().st_size == 1:  # SQLite takes any one byte for an empty database
        raise sqlite3.DatabaseError(f"file {_NO_DATABASE}")
    return connection if revision else None


def current_revision(path: Path) -> str | None:
    with reading(path) as connection:
        return revision_of(connection, path) if connection else None
