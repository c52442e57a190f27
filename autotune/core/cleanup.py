"""Leaving no file or process behind, even after SIGKILL. Helper processes do it, once their pipe to this one closes."""

import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.02
_LONGEST_WAIT_S = 1.0  # thousands of files take longer, and are removed while the user goes on
# A second try, since a process that is being killed may add a file during the first.
_REMOVER = 'read -r _; rm -rf -- "$DOOMED" || { sleep 1; rm -rf -- "$DOOMED"; }'


@contextmanager
def signals_held() -> Iterator[None]:
    """Signals wait until the block ends. A process that is started in it inherits that, and keeps it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def removing(path: Path) -> Iterator[None]:
    """Remove a file or folder when the block ends, or when this process dies."""
    remover = subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; {_REMOVER}"],
        env={"PATH": os.defpath, "DOOMED": str(path.absolute())},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    def remove() -> None:
        with remover:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()
            remover.kill()  # a fork of this process may hold its pipe open

    try:
        yield
    finally:
        (thread := threading.Thread(target=remove, daemon=True)).start()
        thread.join(_LONGEST_WAIT_S)


@contextmanager
def scratch_folder(prefix: str = "autotune-", parent: Path | None = None) -> Iterator[Path]:
    with removing(path := Path(tempfile.mkdtemp(prefix=prefix, dir=parent))):
        yield path


def adopt_orphans() -> None:
    """From now on a descendant stays one, even if its parent ends or it starts a session of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_descendants(number: int, group: int | None = None) -> int:
    """Signal the living ones, or those of them in a process group. Returns how many there were."""
    import psutil

    count = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, ProcessLookupError):
            # One whose first thread has ended looks like a zombie.
            is_alive = process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            if is_alive and group in (None, os.getpgid(process.pid)):
                process.send_signal(number)
                count += 1
    return count


def repeat_signal(number: int, seconds: float) -> None:
    """Until no descendant is left, or the time is up. Signal 0 only waits."""
    deadline = time.monotonic() + seconds
    while signal_descendants(number) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
