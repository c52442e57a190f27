"""Starting and ending worker processes. This is the only place that does.

Workers are forked from a server that has already imported torch and Triton. Those imports take seconds, so all parts
of a command share a server, and it is kept a while for the next command in the same process.
"""

import atexit
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import psutil

from autotune.core.toolchain import package_folder
from autotune.errors import Cause, InputError, ending_text
from autotune.workers.fork_server import Surroundings

CARRIED = "AUTOTUNE_CARRIED"  # in a cluster's worker: the folder of the files that the coordinator has sent
_KEPT_IDLE_S = 60
_READ_AT_IMPORT = ("TRITON", "TORCH", "PYTORCH", "PYTHON", "OMP_", "MKL_", "LD_", "CUDA", "HIP", "ROC", "HSA", "AMD")
# Its path is exactly the coordinator's: Python would put the working folder first.
_START = (
    "import os, sys; sys.path[:] = os.environ['PYTHONPATH'].split(os.pathsep);"
    "from autotune.workers.fork_server import main; main()"
)
DEFAULT_TIMEOUT_S = 60.0
BUILD_SECONDS = 1800.0  # the limit on imports, making inputs and one-time builds
Limit = float | Callable[[], float]  # seconds; a function is asked again while the call runs
_LOG_BYTES = 4000
_MOST_LOG_BYTES = 16 << 20
_POLL_SECONDS = 0.2
_USUAL_CALL_S = 4.0  # Looking for a build reads all of /proc, which is too dear to do during every compile.


class ForkServerGone(InputError):
    """No worker can be started or judged any more. No config is to blame."""

    def __init__(
        self, message: str = "the process that starts the workers has ended; finished trials are kept"
    ) -> None:
        super().__init__(message)


class _ForkServer:
    """The coordinator's handle on one server."""

    def __init__(self, surroundings: Surroundings, with_triton: bool) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), "triton" * with_triton],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=surroundings.environment,
                start_new_session=True,  # Ctrl-C is for the coordinator alone
            )
        self.has_answered, self.crews = False, 0
        self.idle_timer: threading.Timer | None = None

    def ask(self, message: bytes, files: list[int]) -> int:
        with self._lock:
            try:
                socket.send_fds(self.control, [message], files)
                answer = int(self.control.recv(64))
            except (OSError, ValueError) as error:
                raise ForkServerGone from error
            except BaseException:  # after Ctrl-C, its answer would be taken for the next question's
                self.stop()
                raise
        self.has_answered = True
        return answer

    def stop(self) -> None:
        """It kills its workers as it goes."""
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        try:
            self.process.wait(1 if self.has_answered else 0)
        except subprocess.TimeoutExpired:  # still importing
            self.process.kill()
            self.process.wait()
        self.control.close()


_servers: dict[object, _ForkServer] = {}  # by what their imports depended on; at most one has no crew
_servers_lock = threading.RLock()


def _take_server(surroundings: Surroundings, with_triton: bool, is_shared: bool) -> _ForkServer:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_IMPORT))
    key = (*settings, with_triton, *map(package_folder, ("torch", "triton")))
    with _servers_lock:
        server = _servers.get(key) if is_shared else None
        if not server or server.process.poll() is not None:
            server = _ForkServer(surroundings, with_triton)
            _servers.update({key: server} if is_shared else {})
        elif server.idle_timer:
            server.idle_timer.cancel()
        server.crews += 1
        stop_idle_server()
        return server


def _give_back(server: _ForkServer, is_worth_keeping: bool) -> None:
    with _servers_lock:
        stop_idle_server()
        server.crews -= 1
        if not server.crews and is_worth_keeping and server in _servers.values():
            server.idle_timer = threading.Timer(_KEPT_IDLE_S, stop_idle_server)
            server.idle_timer.daemon = True
            server.idle_timer.start()
        elif not server.crews:
            server.stop()


def stop_idle_server() -> None:
    with _servers_lock:
        for key in [key for key, server in _servers.items() if not server.crews]:
            _servers.pop(key).stop()


def _forget_in_child() -> None:
    global _servers_lock
    _servers_lock = threading.RLock()
    while _servers:
        _servers.popitem()[1].control.close()


atexit.register(stop_idle_server)
os.register_at_fork(after_in_child=_forget_in_child)


def _surroundings(carried: str | None = None) -> Surroundings:
    path = [os.path.abspath(folder) for folder in ([carried] if carried else []) + sys.path]
    variables = {"PYTHONPATH": os.pathsep.join(path)} | ({CARRIED: carried} if carried else {})
    return Surroundings(os.environ | variables, os.getcwd(), path)


def start_importing(devices: Sequence[str | None]) -> None:
    """Start the server that a run on these devices will need, so that its imports overlap the caller's."""
    _give_back(_take_server(_surroundings(), needs_triton(devices), is_shared=True), is_worth_keeping=True)


def needs_triton(devices: Sequence[str | None]) -> bool:
    """Whether the server should import it. On a CPU it is left to a task, which may first choose its interpreter."""
    may_have_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return may_have_gpu and any(device != "cpu" for device in devices)


class Crew:
    """Workers that end together. Each gets the environment, working folder and import path of this moment.

    carried: a folder of modules and files that were sent from another machine. It comes first on the import path.
    """

    def __init__(self, with_triton: bool, carried: str | None = None) -> None:
        self.surroundings = _surroundings(carried)
        self._server = _take_server(self.surroundings, with_triton, is_shared=not carried)
        self._pids: set[int] = set()
        self._lock, self._closed = threading.Lock(), False

    def fork(self, channel: int, log: int) -> int:
        if not self._closed:
            pid = self._server.ask(b"fork", [channel, log])
            with self._lock:
                if not self._closed:
                    self._pids.add(pid)
                    return pid
            self._server.ask(str(pid).encode(), [])
        raise ForkServerGone

    def end(self, pid: int) -> int:
        """Kill a worker, and return its exit code."""
        with self._lock:
            if self._closed:
                raise ForkServerGone
            self._pids.remove(pid)
            return self._server.ask(str(pid).encode(), [])

    def close(self) -> None:
        """Kill every worker."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        with contextlib.suppress(ForkServerGone):
            if self._pids:
                self._server.ask(" ".join(map(str, self._pids)).encode(), [])
        _give_back(self._server, is_worth_keeping=self._server.has_answered)


class WorkerError(Exception):
    """A call raised in the worker. `log` is the end of what the worker printed during the call."""

    def __init__(self, reason: str, log: str = "", cause: Cause | None = None) -> None:
        super().__init__(reason)
        self.log, self.cause = log, cause

    @property
    def report(self) -> str:
        return f"{self}\n{self.log}".strip()


class WorkerDied(WorkerError):
    """The process ended during a call."""


class WorkerTimeout(WorkerError):
    """A call ran past its limit, and the process was killed."""


def _is_tritons(process: psutil.Process) -> bool:
    return process.name().startswith("ptxas") and process.parent().name() != "nvcc"


class Worker:
    """An object in a process of its own. After WorkerDied or WorkerTimeout the process is gone."""

    def __init__(self, crew: Crew, cls: str, *args: Any) -> None:
        self._crew = crew
        self._log = os.fdopen(os.memfd_create("log"), "r+b", buffering=0)  # in memory, since the disk may be full
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
        ours, theirs = socket.socketpair()
        with theirs:
            self._pid = crew.fork(theirs.fileno(), self._log.fileno())
        self._connection = Connection(ours.detach())
        self.alive = True
        try:
            self.call(cls, crew.surroundings, *args)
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
            return self._crew.end(self._pid)
        finally:
            self._connection.close()
            self._log.close()
