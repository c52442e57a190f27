"""The user's command, while it is being captured, and the folder that lives as long as the run."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.capture.folder import VARIABLE, CaptureFolder, Wanted
from autotune.errors import InputError, ending_text
from autotune.serve.startup import environment_calling

_POLL_S = 0.02
_PREFIX = "autotune-capture-"


@dataclass(frozen=True)
class Ending:
    """How the program ended."""

    status: int  # negative for a signal
    was_interrupted: bool

    @property
    def failure(self) -> str | None:
        if self.status == 0 or self.was_interrupted:
            return None
        return ending_text(self.status)


@contextmanager
def capture_folder(wanted: Wanted) -> Iterator[CaptureFolder]:
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        path = Path(name)
        with (path / "starting").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (path / "starting").rename(path / "in-use")
            yield CaptureFolder.made_in(path, wanted)


def _remove_abandoned() -> None:
    """A killed run leaves gigabytes behind, and its lock is free."""
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/in-use"):
        with suppress(OSError), mark.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent)


@contextmanager
def started_program(
    command: Sequence[str], folder: CaptureFolder, keep_stdout: bool
) -> Iterator[Callable[[Callable[[], None]], Ending]]:
    """Gives a function that waits for its end, and meanwhile keeps calling its argument.

    The first Ctrl-C is the program's, and ends the capture. The second ends everything.
    keep_stdout: ours is promised to JSON, so the program's goes to standard error.
    """
    environment = environment_calling("autotune.capture.recorder:start") | {VARIABLE: str(folder.path)}
    try:
        program = subprocess.Popen(command, env=environment, stdout=sys.__stderr__ if keep_stdout else None)
    except OSError as error:
        raise InputError(f"can't run {command[0]}: {error.strerror}") from error
    interrupts = 0

    def interrupt(number: int, frame: Any) -> None:
        nonlocal interrupts
        interrupts += 1
        if interrupts > 1:
            raise KeyboardInterrupt
        if not _is_in_the_foreground():  # a terminal sends it to the program itself
            program.send_signal(signal.SIGINT)

    def wait(meanwhile: Callable[[], None]) -> Ending:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return Ending(program.wait(_POLL_S), interrupts > 0)
            meanwhile()

    try:
        with handling(signal.SIGINT, interrupt):
            yield wait
    finally:
        program.terminate()


@contextmanager
def handling(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def _is_in_the_foreground() -> bool:
    for file in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(file) == os.getpgrp()
    return False
