"""Where the store is, and whether a file is one. Standard library only, since lookups use it."""

import os
import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from autotune.errors import StoreError, StoreLockedError

APPLICATION_ID = 0x4154554E  # "ATUN", in the file's header
REVISIONS = ("0001", "0002", "0003", "0004")  # every format, oldest first; each has a migration of that name
BUSY_TIMEOUT_S = 60
_SHIPPED = (Path(__file__).parents[1] / "configs.sqlite").resolve()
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


def shipped_path() -> Path | None:
    """The winners that come with the package. $AUTOTUNE_SHIPPED names others, or none if it is empty."""
    given = os.environ.get("AUTOTUNE_SHIPPED")
    return _SHIPPED if given is None else Path(given).expanduser().resolve() if given else None


def require_not_shipped(path: Path) -> None:
    if Path(os.path.realpath(path)) in (_SHIPPED, shipped_path()):
        raise StoreError(f"{path} holds the winners that ship with autotune, and is never written; name another store")


def require_writable(path: Path) -> None:
    """Raise now what the first write would raise later. Nothing is created."""
    import tempfile  # a lookup need not load it

    require_not_shipped(path)
    current_revision(path)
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
    if "is not a database" in message:
        return StoreError(f"{path} is not an autotune store: {error}")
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


def _is_there(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError) as error:
        raise StoreError(f"can't use the store {path}: {getattr(error, 'strerror', error)}") from error
    if stat.S_ISDIR(mode):
        raise StoreError(f"{path} is a folder, not an autotune store")
    if stat.S_ISFIFO(mode):  # opening it would wait for ever
        raise StoreError(f"{path} is a pipe, not an autotune store")
    return True


class _Open(threading.local):
    """The read transactions that a thread is in."""

    def __init__(self) -> None:
        self.connections: dict[Path, sqlite3.Connection | None] = {}


_open = _Open()


@contextmanager
def reading(path: Path, wait_s: float = BUSY_TIMEOUT_S) -> Iterator[sqlite3.Connection | None]:
    """One read transaction, which those within it share. None where there is no store yet; nothing is created."""
    if path in _open.connections:
        yield _open.connections[path]
        return
    if not _is_there(path):
        yield None
        return
    try:
        # Not mode=ro, which can't roll back the journal of a killed writer. SQLite falls back to it by itself.
        mode = "immutable=1" if path == _SHIPPED else "mode=rw"
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", wait_s, uri=True)) as connection:
            connection.execute("BEGIN")
            revision = revision_of(connection, path)
            if revision is None and path.stat().st_size == 1:  # SQLite takes any one byte for an empty database
                raise StoreError(f"{path} is not an autotune store: file is not a database")
            _open.connections[path] = connection if revision else None
            try:
                yield _open.connections[path]
            finally:
                del _open.connections[path]
    except sqlite3.Error as error:
        raise explain(error, path) from error


def current_revision(path: Path) -> str | None:
    with reading(path) as connection:
        return revision_of(connection, path) if connection else None
