"""Sparing compile workers each other's work, since configs that are in flight together often need the same kernel."""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from typing import Any

# Each byte is a lock. It is made as the fork server imports this, so its workers share it, and no other process does.
_LOCKS = os.memfd_create("compiles")


def claim(key: str, wait: bool) -> bool:
    """False if another worker holds it. A worker holds one claim at most, so none can wait for another for ever."""
    _let_go()
    try:
        fcntl.lockf(_LOCKS, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, zlib.crc32(key.encode()))
    except OSError:
        return False
    return True


def _let_go() -> None:
    fcntl.lockf(_LOCKS, fcntl.LOCK_UN)


@contextlib.contextmanager
def letting_go() -> Iterator[None]:
    try:
        yield
    finally:
        _let_go()


def share_compiles() -> None:
    """From now on a kernel that Triton's cache lacks is claimed until it is there. A failed compile must let go."""
    from triton.runtime.cache import FileCacheManager

    get_group = FileCacheManager.get_group

    def get_or_claim(self: Any, filename: str) -> Any:
        if not (found := get_group(self, filename)):
            claim(self.cache_dir, wait=True)
            if found := get_group(self, filename):
                _let_go()
        return found

    FileCacheManager.get_group = get_or_claim
    FileCacheManager.put_group = letting_go()(FileCacheManager.put_group)
