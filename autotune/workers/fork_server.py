"""The process that workers are forked from: it has imported torch and Triton, and has never touched a GPU.

It is started with `python -c`, since multiprocessing's own start methods would run an unguarded script again.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import resource
import secrets
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from autotune.core.cleanup import adopt_orphans, repeat_signal, scratch_folder
from autotune.errors import CircumstanceError, InputError, cause_of, summarise
from autotune.launches.compile_cache import hash_triton
from autotune.workers.build_locks import BuildLocks

_PR_SET_PDEATHSIG = 1
_LONGEST_MESSAGE = 1 << 16
_DYING_S = 0.5
_scratches: dict[int, Path] = {}  # by the worker's pid


class Surroundings(NamedTuple):
    """Those of the run that a worker is for, which need not be the one that started the server."""

    environment: dict[str, str]
    folder: str
    path: list[str]

    def enter(self) -> None:
        os.environ.clear()
        # A faulting config is an everyday event, and ROCm would write all of the GPU's memory to disk for each.
        os.environ.update(self.environment, HSA_DISABLE_COREDUMP_ON_EXCEPTION="1")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.chdir(self.folder)
        sys.path[:] = self.path
        importlib.invalidate_caches()


def own_scratch() -> Path:
    """In a worker: a folder that the server removes when the worker ends, which it does by being killed."""
    (folder := _scratches[os.getpid()]).mkdir(0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def as_a_worker() -> Iterator[None]:
    """This process has a worker's scratch folder for a while, and gets its environment back afterwards."""
    environment = dict(os.environ)
    with scratch_folder() as folder:
        _scratches[os.getpid()] = folder
        try:
            yield
        finally:
            del _scratches[os.getpid()]
            os.environ.clear()
            os.environ.update(environment)


def _on_parents_death(signal_number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def _warm_up(with_triton: bool) -> None:
    gc.disable()  # the imports make many objects and no garbage
    hashing = threading.Thread(target=hash_triton if with_triton else None)
    hashing.start()  # hashing releases the interpreter, so it overlaps torch's import
    importlib.import_module("autotune.measure.trial")
    hashing.join()
    if with_triton:
        importlib.import_module("autotune.workers.compiler")
    gc.freeze()  # else each worker's collections would walk them all, and so copy their pages
    gc.enable()


def _serve(connection: Connection) -> None:
    """Build the object that the first message names, then call its methods until the coordinator hangs up."""
    target = None
    reply: tuple[bool, object]
    while True:
        try:
            name, args = connection.recv()
        except EOFError:
            return
        try:
            if target is None:
                surroundings, *args = args
                surroundings.enter()
                module, _, cls = name.partition(":")
                target, result = getattr(importlib.import_module(module), cls)(*args), None
            else:
                result = getattr(target, name)(*args)
            reply = (True, result)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            is_for_the_user = type(error) in (InputError, CircumstanceError)
            reply = (False, (str(error) if is_for_the_user else summarise(error), cause_of(error)))
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send(reply)


def _become_worker(channel: int, log: int) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that a kill also takes the compilers that it starts
        _on_parents_death(signal.SIGKILL)
        with contextlib.suppress(OSError):  # when memory runs out, the kernel should take a worker
            Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.set_inheritable(channel, False)
        faulthandler.enable(all_threads=False)
        _serve(Connection(channel))
    finally:
        os._exit(0)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


class _Workers:
    """The server's children."""

    def __init__(self, control: socket.socket) -> None:
        self._control, self._locks = control, BuildLocks()
        self._pids: set[int] = set()

    def fork(self, files: list[int]) -> int:
        scratch = Path(os.environ.get("TMPDIR") or "/tmp", f"autotune-{secrets.token_hex(8)}").absolute()
        pid = os.fork()
        _scratches[pid or os.getpid()] = scratch
        if pid == 0:
            self._control.close()
            self._locks.watch()
            _become_worker(*files)
        self._pids.add(pid)
        for file in files:
            os.close(file)
        return pid

    def end(self, pids: Sequence[int] | None = None) -> int:
        """Kill some workers, or all of them, and return the last one's exit code."""
        pids, status = list(self._pids) if pids is None else pids, 0
        for pid in pids:  # all are killed first, so that they take their memory down side by side
            _kill(pid)
        for pid in pids:
            self._pids.remove(pid)
            status = os.waitpid(pid, 0)[1]
            shutil.rmtree(_scratches.pop(pid), ignore_errors=True)
        self._locks.remove_abandoned()
        return os.waitstatus_to_exitcode(status)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    _on_parents_death(signal.SIGKILL)  # the imports take seconds; after them, the closed socket tells
    _warm_up(with_triton=sys.argv[2] == "triton")
    _on_parents_death(0)
    adopt_orphans()
    workers = _Workers(control)
    with contextlib.suppress(ConnectionError):
        while True:
            message, files, _, _ = socket.recv_fds(control, _LONGEST_MESSAGE, 2)
            if not message:  # the coordinator is gone, however it ended
                break
            answer = workers.fork(files) if files else workers.end(list(map(int, message.split())))
            control.send(str(answer).encode())
    repeat_signal(signal.SIGKILL, _DYING_S)  # ninja's compilers, for one, leave their worker's process group
    workers.end()
    os._exit(0)
