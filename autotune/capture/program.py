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
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from autotune.capture.folder import PREFIX, CaptureFolder, Wanted
from autotune.capture.keeper import END, INTERRUPT
from autotune.core.cleanup import scratch_folder, signals_held
from autotune.errors import InputError, ending_text
from autotune.libraries.aiter.lookups import PACKAGE
from autotune.libraries.runtimes.layers import RUNTIMES
from autotune.serve.calls.interception import module_of
from autotune.serve.startup import CAPTURE_VARIABLE, environment_calling

_POLL_S = 0.02
# The package's own __init__ is left out, since the program would wait for its imports.
_KEEPER = """
import sys
package = sys.modules["autotune"] = type(sys)("autotune")
package.__path__, sys.path[:] = [{package!r}], {path!r}
from autotune.capture.keeper import main
main({channel})
"""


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
    _remove_abandoned(parent := (wanted.keep or Path(tempfile.gettempdir())).absolute())
    with scratch_folder(PREFIX, parent) as path, (path / "starting").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (path / "starting").rename(path / "in-use")
        yield CaptureFolder.made_in(path, wanted)


def _remove_abandoned(parent: Path) -> None:
    """A power cut leaves gigabytes behind, and their lock is free."""
    for mark in parent.glob(f"{PREFIX}*/in-use"):
        with suppress(OSError), mark.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent)


@contextmanager
def started_program(
    command: Sequence[str], folder: CaptureFolder, keep_stdout: bool
) -> Iterator[Callable[[Callable[[], None]], Ending]]:
    """Gives a function that waits for its end, and meanwhile keeps calling its argument.

    The first Ctrl-C is the program's, and ends the capture. The second ends everything.
    No process that the program has started outlives the block.
    keep_stdout: ours is promised to JSON, so the program's goes to standard error.
    """
    environment = environment_calling("autotune.capture.recorder:start") | {CAPTURE_VARIABLE: str(folder.path)}
    packages = {module_of(name).partition(".")[0] for name in folder.wanted.names}
    environment = environment_calling("autotune.capture.calls.recorder:start", environment, [PACKAGE, *packages])
    environment = environment_calling("autotune.capture.layers:start", environment, RUNTIMES)
    line, theirs = Pipe()
    code = _KEEPER.format(
        package=str(Path(__file__).parents[1]), path=list(map(str, sys.path)), channel=theirs.fileno()
    )
    with theirs, signals_held():
        keeper = subprocess.Popen(  # our name is kept off its command line, so that it survives `pkill -9 -f autotune`
            [os.path.realpath(sys.executable), "-S", "-c", "import os; exec(os.environ['KEEPER'])"],
            env=os.environ | {"KEEPER": code},
            pass_fds=[theirs.fileno()],
            stdout=sys.__stderr__ if keep_stdout else None,
        )
    interrupts = 0

    def tell(message: object) -> None:
        with suppress(ConnectionError):
            line.send(message)

    def interrupt(number: int, frame: Any) -> None:
        nonlocal interrupts
        interrupts += 1
        if interrupts > 1:
            raise KeyboardInterrupt
        if not _is_in_the_foreground():  # a terminal sends it to the program itself
            tell(INTERRUPT)

    def wait(meanwhile: Callable[[], None]) -> Ending:
        while not line.poll(_POLL_S):
            meanwhile()
        try:
            status = line.recv()
        except (EOFError, ConnectionError):
            raise InputError(f"the process that watches {command[0]} {ending_text(keeper.wait())}") from None
        if isinstance(status, str):
            raise InputError(f"can't run {command[0]}: {status}")
        return Ending(status, interrupts > 0)

    with line, handling(signal.SIGINT, interrupt):
        try:
            tell((list(command), environment))
            yield wait
        finally:
            tell(END)
            keeper.wait()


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
