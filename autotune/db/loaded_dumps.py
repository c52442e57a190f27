"""A dump as a database in memory, which answers the same queries as a store. Standard library only."""

import os
import sqlite3
import threading
from operator import itemgetter
from pathlib import Path

from autotune.db.codec import Contents
from autotune.db.dump import read_dump
from autotune.db.tables import COLUMNS, KEYS, SERIES_KEY, SERIES_OF, put_rows
from autotune.errors import InputError, StoreError

_TYPES = {str: "TEXT", int: "INTEGER", float: "FLOAT", bool: "BOOLEAN"}

# Held while one is loaded or read, since threads share it. A fork waits, so that its child has it whole.
dump_lock = threading.RLock()
os.register_at_fork(before=dump_lock.acquire, after_in_parent=dump_lock.release, after_in_child=dump_lock.release)


class LoadedDump(sqlite3.Connection):
    """It has the newest format, whichever the file has."""


_loaded: dict[Path, tuple[tuple[int, ...], LoadedDump]] = {}
forget_dumps = _loaded.clear
# Readers remember the numbers of series, so these must outlast a change of the file.
_numbers: dict[Path, dict[tuple[str, ...], int]] = {}


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def if_loaded(path: Path, status: os.stat_result) -> LoadedDump | None:
    """None also if the file has changed since."""
    known = _loaded.get(path)
    return known[1] if known and known[0] == _version(status) else None


def load_dump(path: Path, status: os.stat_result) -> LoadedDump:
    with dump_lock:
        if (loaded := if_loaded(path, status)) is None:
            try:
                loaded = _in_memory(read_dump(path), _numbers.setdefault(path, {}))
            except InputError as error:
                raise StoreError(str(error)) from error
            _loaded[path] = _version(status), loaded
        return loaded


def _in_memory(contents: Contents, numbers: dict[tuple[str, ...], int]) -> LoadedDump:
    loaded = sqlite3.connect(":memory:", factory=LoadedDump, check_same_thread=False)
    loaded.execute("PRAGMA temp_store = MEMORY")  # there may be no folder to write to
    for table, columns in COLUMNS.items():
        listed = ", ".join(f'"{name}" {_TYPES[kind]}' for name, (kind, _) in columns.items())
        loaded.execute(f"CREATE TABLE {table} ({listed}, PRIMARY KEY ({', '.join(KEYS[table])}))")
    loaded.execute(f"CREATE UNIQUE INDEX series_by_key ON series ({', '.join(SERIES_KEY)})")
    loaded.execute("CREATE INDEX trials_by_status ON trials (series_id, status)")
    loaded.execute("CREATE INDEX finalists_by_series ON finalists (series_id)")
    for table, rows in contents.items():
        if "created_at" in COLUMNS[table]:  # where git has joined two versions, a key may come twice; the newer stays
            rows.sort(key=itemgetter("created_at"))
        if "series_id" in COLUMNS[table]:
            series = ((numbers.setdefault(key, len(numbers)), *key) for key in dict.fromkeys(map(SERIES_OF, rows)))
            loaded.executemany(f"INSERT OR IGNORE INTO series VALUES (?{', ?' * len(SERIES_KEY)})", series)
        put_rows(loaded.executemany, table, rows)
    loaded.commit()
    loaded.execute("PRAGMA query_only = ON")
    return loaded
