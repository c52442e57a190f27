"""Filling Triton's cache sooner: no two workers compile one kernel, and one-time work overlaps other waits."""

import contextlib
import fcntl
import importlib
import os
import sys
import threading
import zlib
from collections.abc import Iterator
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Each byte is a lock. It is made as the fork server imports this, so its workers share it, and no other process does.
_LOCKS = os.memfd_create("compiles")
_compiles_s: list[float] = []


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


def cache_folder() -> Path:
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME", Path.home()), ".triton"))


def hash_triton() -> None:
    """Every cache key holds a hash of Triton's own files, which takes a second the first time."""
    with contextlib.suppress(ImportError):  # without Triton, the variants that need it say so
        from triton.runtime.cache import triton_key

        triton_key()


def seconds_compiling() -> float:
    """That this process has spent on kernels which the cache lacked, since the first time that it was asked."""
    knobs = getattr(sys.modules.get("triton"), "knobs", None)
    if knobs and knobs.compilation.listener is None:
        knobs.compilation.listener = _note_compile
    return sum(_compiles_s)


def _note_compile(*, times: Any, cache_hit: bool, **others: Any) -> None:
    if not cache_hit:
        _compiles_s.append(times.total / 1e6)


def start_driver() -> None:
    """With an empty cache, Triton's driver runs a C compiler as it starts."""
    with contextlib.suppress(Exception):  # a variant that needs Triton meets the same error, and reports it
        sys.modules["triton"].runtime.driver.active.utils  # noqa: B018


def build_launcher(backend: str, source: Any, metadata: Any) -> None:
    """Up to Triton 3.6 each kernel's signature also needs a stub in C. Built here, it is cached for other processes."""
    vendor, cls = ("amd", "HIPLauncher") if backend == "hip" else ("nvidia", "CudaLauncher")
    with letting_go(), contextlib.suppress(Exception):  # newer versions have no stub, and want the real driver
        if claim(repr(source.signature), wait=False):
            getattr(importlib.import_module(f"triton.backends.{vendor}.driver"), cls)(source, metadata)


def build_launchers_beside_compiles() -> None:
    """From now on that stub is built in a thread, so that it is cached when the kernel's own compile ends."""
    from triton.compiler import ASTSource
    from triton.runtime import driver

    construct = ASTSource.__init__

    def build(source: Any) -> None:
        with contextlib.suppress(Exception):  # after the stub, it misses the compiled kernel's metadata
            driver.active.launcher_cls(source, SimpleNamespace())

    @wraps(construct)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        threading.Thread(target=build, args=(self,)).start()

    ASTSource.__init__ = init
