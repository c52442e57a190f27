"""Reading a store for a running program, which a damaged or locked one must not stop. Standard library only."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from autotune.db.location import reading
from autotune.errors import StoreError, StoreLockedError, UnusableConfigWarning, summarise
from autotune.serve import memo

Found = TypeVar("Found")

LOCK_WAIT_S = 1.0  # longer than a commit takes. A process waits so long only once.
LOCKED_VARIABLE = "AUTOTUNE_LOCKED"  # the store that `exec` has already waited for, and warned of
_RETRY_S = 1.0

_told = memo.new_memo()
_retry_at: dict[Path, float] = memo.new_memo()  # for each store that has been found locked


def warn_once(message: str, topic: str = "") -> None:
    """Once for each `topic`, or else for each message. Never raises, even where warnings are errors."""
    if (topic or message) not in _told:
        _told[topic or message] = True
        try:
            warnings.warn_explicit(message, UnusableConfigWarning, "autotune", 0)  # no line of the program is at fault
        except UnusableConfigWarning:
            print(f"autotune: {message}", file=sys.stderr)


def warn_unserved(name: str, error: Exception) -> None:
    if not isinstance(error, StoreLockedError):  # which has had its one warning
        warn_once(f"{name} runs without its stored winner: {summarise(error)}")


def locked_warning(store: Path) -> str:
    return f"Kernels run without their stored winners for as long as another process has {store} locked."


def is_worth_trying(store: Path) -> bool:
    """False if it was locked a moment ago."""
    return time.monotonic() >= _retry_at.get(store, 0)


def why_unread(stores: Sequence[Path]) -> str:
    """Empty if one of them is there, and none has proved unreadable."""
    if damaged := [path for path in stores if path in _told]:
        return f"the store {damaged[0]} can't be read"
    return "" if any(map(os.path.exists, stores)) else "there is no store"


def read_each(stores: Iterable[Path], read: Callable[[Path], Iterable[Found]]) -> list[Found]:
    """What `read` gives for each store, in one transaction. A damaged store gets one warning, and is left out.

    A locked one gets one warning too, but raises StoreLockedError: it may know that another store's winner is wrong.
    """
    found: list[Found] = []
    for path in stores:
        if path not in _told:
            try:
                found += _read_unless_locked(path, read)
            except StoreLockedError:
                raise
            except (ValueError, KeyError, TypeError, OSError) as error:  # a damaged row may raise any of these
                reason = str(error) if isinstance(error, StoreError) else f"can't read {path}: {summarise(error)}"
                _told[path] = True
                warn_once(f"Kernels run without their stored winners: {reason}")
    return found


def readable(stores: Iterable[Path]) -> list[Path]:
    return read_each(stores, lambda path: [path])


def read_together(stores: Sequence[Path], read: Callable[[], Found]) -> list[Found]:
    """What `read` gives while each store is in one transaction. Empty if one of them proves damaged."""
    return read_each(stores[:1], lambda _: read_together(stores[1:], read)) if stores else [read()]


def _read_unless_locked(path: Path, read: Callable[[Path], Iterable[Found]]) -> list[Found]:
    with memo.lock:
        if not is_worth_trying(path):
            raise StoreLockedError(locked_warning(path))
        exec_has_waited = os.environ.get(LOCKED_VARIABLE) == str(path)
        try:
            with reading(path, 0 if exec_has_waited or path in _retry_at else LOCK_WAIT_S):
                if exec_has_waited:
                    del os.environ[LOCKED_VARIABLE]
                return list(read(path))
        except StoreLockedError:
            _retry_at[path] = time.monotonic() + _RETRY_S
            if not exec_has_waited:
                warn_once(locked_warning(path))
            raise
