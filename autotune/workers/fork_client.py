"""The coordinator's side of the fork server, which is kept a while for the next run, since its imports take seconds."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from autotune.core.toolchain import package_folder
from autotune.errors import InputError
from autotune.workers.fork_server import Surroundings

_KEPT_IDLE_S = 60
_READ_AT_IMPORT = ("TRITON", "TORCH", "PYTORCH", "PYTHON", "OMP_", "MKL_", "LD_", "CUDA", "HIP", "ROC", "HSA", "AMD")
# Its path is exactly the coordinator's: Python would put the working folder first.
_START = (
    "import os, sys; sys.path[:] = os.environ['PYTHONPATH'].split(os.pathsep);"
    "from autotune.workers.fork_server import main; main()"
)


class ForkServerGone(InputError):
    """No worker can be started or judged any more. No config is to blame."""

    def __init__(
        self, message: str = "the process that starts the workers has ended; finished trials are kept"
    ) -> None:
        super().__init__(message)


class _Server:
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
        self.has_answered = False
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


_idle: dict[object, _Server] = {}  # at most one, by what its imports depended on


def stop_idle_server() -> None:
    with contextlib.suppress(KeyError):
        _idle.popitem()[1].stop()


def _forget_in_child() -> None:
    while _idle:
        _idle.popitem()[1].control.close()


atexit.register(stop_idle_server)
os.register_at_fork(after_in_child=_forget_in_child)


def needs_triton(devices: Sequence[str | None]) -> bool:
    """Whether the server should import it. On a CPU it is left to a task, which may first choose its interpreter."""
    may_have_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return may_have_gpu and any(device != "cpu" for device in devices)


class ForkServer:
    """Starts and ends workers. Each gets the environment, working folder and import path of this moment.

    import_first: folders to put before that path. A server that has them is not kept.
    """

    def __init__(self, with_triton: bool, import_first: Sequence[str] = ()) -> None:
        path = [os.path.abspath(folder) for folder in (*import_first, *sys.path)]
        self.surroundings = Surroundings(os.environ | {"PYTHONPATH": os.pathsep.join(path)}, os.getcwd(), path)
        settings = sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_IMPORT))
        self._key = None if import_first else (*settings, with_triton, *map(package_folder, ("torch", "triton")))
        kept = _idle.pop(self._key, None)
        if kept and kept.idle_timer:
            kept.idle_timer.cancel()
        stop_idle_server()
        self._server = kept if kept and kept.process.poll() is None else _Server(self.surroundings, with_triton)
        self._lock = threading.Lock()
        self._closed = False

    def fork(self, channel: int, log: int) -> int:
        with self._lock:
            if self._closed:
                raise ForkServerGone
            return self._server.ask(b"fork", [channel, log])

    def end(self, pid: int) -> int:
        """Kill a worker, and return its exit code."""
        with self._lock:
            if self._closed:
                raise ForkServerGone
            return self._server.ask(str(pid).encode(), [])

    def close(self) -> None:
        """Kill every worker."""
        if self._closed:
            return
        server, self._closed = self._server, True
        if self._key is None or not server.has_answered:
            return server.stop()
        with self._lock, contextlib.suppress(ForkServerGone):
            server.ask(b"end all", [])
            self.park()

    def park(self) -> None:
        """Leave the server to the next run. A new one gets on with its imports meanwhile."""
        stop_idle_server()
        timer = self._server.idle_timer = threading.Timer(_KEPT_IDLE_S, stop_idle_server)
        timer.daemon = True
        _idle[self._key] = self._server
        timer.start()
