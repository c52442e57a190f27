"""The parent of a captured program. It outlives the tuner if need be, to end all that the program has started.

It runs with every signal held, and talks to `started_program` through a socket.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from autotune.core.cleanup import adopt_orphans, repeat_signal, signal_descendants

INTERRUPT, END = "interrupt", "end"
_POLL_S = 0.02
_LINGER_S = 1.0  # for helpers that end by themselves once the program has, such as `tee`
_GRACE_S = 5.0  # from SIGTERM to SIGKILL
_GRACE_WITHOUT_TUNER_S = 0.5


def _reap(program: int) -> int | None:
    """Collect the children that have ended. Returns the program's exit code, if it is among them."""
    code = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1]) if ended[0] == program else code
    return code


def _attend(tuner: Connection, program: int, group: int) -> None:
    """Until the program ends or the tuner asks for its end. EOFError or ConnectionError if the tuner dies."""
    while (code := _reap(program)) is None:
        if tuner.poll(_POLL_S):
            if tuner.recv() == END:
                return
            if not signal_descendants(signal.SIGINT, group):  # as a terminal would
                os.kill(program, signal.SIGINT)
    tuner.send(code)
    repeat_signal(0, _LINGER_S)


def _end_all(tuner: Connection) -> None:
    started, grace_s = time.monotonic(), _GRACE_S
    signal_descendants(signal.SIGTERM)
    while signal_descendants(0) and time.monotonic() - started < grace_s:
        try:
            while tuner.poll():
                tuner.recv()
        except (EOFError, ConnectionError):
            grace_s = _GRACE_WITHOUT_TUNER_S
        time.sleep(_POLL_S)
    repeat_signal(signal.SIGKILL, _GRACE_S)


def main(channel: int) -> None:
    tuner, group = Connection(channel), os.getpgrp()
    try:
        command, environment = tuner.recv()
    except (EOFError, ConnectionError):
        return
    adopt_orphans()
    try:
        program = subprocess.Popen(
            command, env=environment, preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ())
        )
    except OSError as error:
        tuner.send(error.strerror)
        return
    os.setsid()  # only now, so that the program stays in the tuner's process group, and has its terminal
    with suppress(EOFError, ConnectionError):
        _attend(tuner, program.pid, group)
    _end_all(tuner)
    _reap(program.pid)
    os._exit(0)
