"""The lock files of extension builds, which would outlive a killed worker and make every later build wait for ever.

torch's `FileBaton`, which libraries copy, creates a file, keeps it open while it builds, and then removes it.
"""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from autotune.errors import Cause, CircumstanceError

_BATON_SOURCE = "file_baton.py"
_SIGNING_S = 1.0  # time enough for a new lock's owner to sign it


class BuildLocks:
    """Made in the fork server, so that it and its workers share the list of the locks that they took."""

    def __init__(self) -> None:
        self._taken = os.fdopen(os.memfd_create("locks"), "a+b", buffering=0)
        self._open = os.open

    def watch(self) -> None:
        """In a worker: from now on each lock that it takes is listed and signed."""
        os.open = self._open_watched

    def remove_abandoned(self) -> None:
        """In the fork server, once workers have ended."""
        file = self._taken.fileno()
        for path in set(os.pread(file, os.fstat(file).st_size, 0).split(b"\0")[:-1]):
            _remove_if_signer_died(Path(os.fsdecode(path)))

    def _open_watched(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if not (flags & os.O_EXCL and sys._getframe(1).f_code.co_filename.endswith(_BATON_SOURCE)):
            return self._open(path, flags, *args, **kwargs)
        lock = Path(os.fsdecode(path)).absolute()
        _remove_if_signer_died(lock)  # as when the fork server was killed along with its worker
        self._taken.write(os.fsencode(lock) + b"\0")
        try:
            file = self._open(path, flags, *args, **kwargs)
        except FileExistsError:
            _require_owner(lock)
            print(f"Waiting for the build that holds {lock}", file=sys.stderr, flush=True)
            raise
        lock.write_text(f"{os.getpid()}\n{socket.gethostname()}\n")  # the form in which some batons sign their own
        return file


def _signer(lock: Path) -> tuple[int, str] | None:
    with contextlib.suppress(OSError, ValueError):
        pid, host = lock.read_text().split()
        return int(pid), host
    return None


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _remove_if_signer_died(lock: Path) -> None:
    if (signer := _signer(lock)) and signer[1] == socket.gethostname() and not _is_running(signer[0]):
        with contextlib.suppress(OSError):
            lock.unlink()


def _is_held_open(lock: Path) -> bool:
    processes = psutil.process_iter(["open_files"])
    return any(file.path == str(lock.resolve()) for process in processes for file in process.info["open_files"] or ())


def _require_owner(lock: Path) -> None:
    if _signer(lock) or _is_held_open(lock):
        return
    time.sleep(_SIGNING_S)
    if not _signer(lock) and not _is_held_open(lock) and lock.exists():
        raise CircumstanceError(
            f"a build would wait for ever on {lock}, which a killed build seems to have left: no process holds it. "
            "Remove that file, unless another user or machine is building there",
            Cause.ABANDONED_LOCK,
        )
