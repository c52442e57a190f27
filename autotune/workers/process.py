"""The coordinator's handle on a worker process."""

import contextlib
import fcntl
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import psutil

from autotune.errors import Cause, ending_text
from autotune.workers.fork_client import ForkServer

DEFAULT_TIMEOUT_S = 60.0
BUILD_SECONDS = 1800.0  # the limit on imports, making inputs and one-time builds
Limit = float | Callable[[], float]  # seconds; a function is asked again while the call runs
_LOG_BYTES = 4000
_MOST_LOG_BYTES = 16 << 20
_POLL_SECONDS = 0.2
_USUAL_CALL_S = 4.0  # Looking for a build reads all of /proc, which is too dear to do during every compile.


class WorkerError(Exception):
    """A call raised in the worker. `log` is the end of what the worker printed during the call."""

    def __init__(self, reason: str, log: str = "", cause: Cause | None = None) -> None:
        super().__init__(reason)
        self.log, self.cause = log, cause

    @property
    def report(self) -> str:
        return f"{self}\n{self.log}".strip()


class WorkerDied(WorkerError):
    pass


class WorkerTimeout(WorkerError):
    pass


def _is_tritons(process: psutil.Process) -> bool:
    return process.name().startswith("ptxas") and process.parent().name() != "nvcc"


class Worker:
    """An object in a process of its own. After WorkerDied or WorkerTimeout the process is gone."""

    def __init__(self, fork_server: ForkServer, cls: str, *args: Any) -> None:
        self._fork_server = fork_server
        self._log = os.fdopen(os.memfd_create("log"), "r+b", buffering=0)  # in memory, since the disk may be full
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
        ours, theirs = socket.socketpair()
        with theirs:
            self._pid = fork_server.fork(theirs.fileno(), self._log.fileno())
        self._connection = Connection(ours.detach())
        self.alive = True
        try:
            self.call(cls, fork_server.surroundings, *args)
        except WorkerError:
            self.close()
            raise

    def call(self, method: str, *args: Any, timeout: Limit = BUILD_SECONDS, pause_for_builds: bool = False) -> Any:
        limit = timeout if callable(timeout) else lambda: timeout
        self._log.truncate(0)
        try:
            self._connection.send((method, args))
            if not self._wait(limit, pause_for_builds):
                log = self._read_log()
                self.close()
                raise WorkerTimeout(f"no answer within {limit():.3g} s", log)
            succeeded, result = self._connection.recv()
        except (EOFError, OSError):
            log, code = self._read_log(), self.close()
            cause = Cause.NO_MEMORY if code == -signal.SIGKILL else None  # as Linux does when memory runs out
            raise WorkerDied(f"the process {ending_text(code)}", log, cause) from None
        if not succeeded:
            raise WorkerError(result[0], self._read_log(), result[1])
        return result

    def _wait(self, limit: Callable[[], float], pause_for_builds: bool) -> bool:
        started = last = time.monotonic()
        spent, has_built = 0.0, False
        while not self._connection.poll(min(max(limit() - spent, 0.01), _POLL_SECONDS)):
            now = time.monotonic()
            may_build = pause_for_builds and min(_USUAL_CALL_S, limit() / 2) <= now - started < BUILD_SECONDS
            if may_build and self._is_building():
                spent, has_built = spent if has_built else 0.0, True  # the time before the first look was the build's
            else:
                spent += now - last
                if spent >= limit():
                    return False
            if os.fstat(self._log.fileno()).st_size > _MOST_LOG_BYTES:
                self._log.truncate(0)
            last = now
        return True

    @cached_property
    def _process(self) -> psutil.Process:
        return psutil.Process(self._pid)

    def _is_building(self) -> bool:
        """Libraries build their extensions at the first call, in child processes. Triton's own are no build."""
        with contextlib.suppress(psutil.Error):
            children = [c for c in self._process.children(recursive=True) if not _is_tritons(c)]
            return any(child.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for child in children)
        return False

    def resident_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return self._process.memory_info().rss
        return 0

    def with_log(self, message: str) -> str:
        """A message, then the end of what the last call printed."""
        return f"{message}\n{self._read_log()}".strip()

    def _read_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace").strip()

    def close(self) -> int:
        if not self.alive:
            return 0
        self.alive = False
        try:
            return self._fork_server.end(self._pid)
        finally:
            self._connection.close()
            self._log.close()
