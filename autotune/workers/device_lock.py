"""Taking turns on a GPU with every other tuner on the machine."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from autotune.core.devices import Device
from autotune.errors import InputError

LOCK_VARIABLE = "AUTOTUNE_LOCK"
_POLL_S = 0.002


def lock_path(device: Device) -> str | None:
    """Not in $TMPDIR, which schedulers give each job its own of. A CPU has room for several tuners."""
    return os.environ.get(LOCK_VARIABLE) or (None if device.backend == "cpu" else f"/tmp/autotune-{device.serial}.lock")


def _open(path: str) -> int:
    """It is created apart, since Linux refuses O_CREAT on another user's file in /tmp."""
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDONLY)
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
        os.chmod(path, 0o444)
    return os.open(path, os.O_RDONLY)


@contextmanager
def _locked(path: str, while_waiting: Callable[[], None]) -> Iterator[None]:
    try:
        file = _open(path)
    except OSError as error:
        raise InputError(f"can't open the lock file {path}: {error.strerror}; {LOCK_VARIABLE} names another") from error
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            while_waiting()
            time.sleep(_POLL_S)
        yield
    finally:
        os.close(file)


@contextmanager
def turn(path: str | None, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Whoever waits holds a second lock, so that the tuner whose turn ends can't take the next one too.

    The kernel frees both when a tuner dies. `while_waiting` may raise to give up.
    """
    with ExitStack() as held:
        if path:
            with _locked(f"{path}.next", while_waiting):
                held.enter_context(_locked(path, while_waiting))
        yield
