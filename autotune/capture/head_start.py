"""Compiling the lists of a program's kernels while the program is still running. It never touches the GPU."""

from concurrent.futures import Future

from autotune.capture.folder import CaptureFolder, LaunchFolder
from autotune.capture.launch import Launch
from autotune.capture.task import task_of
from autotune.core.devices import CPU
from autotune.core.toolchain import base_versions
from autotune.records import Candidate, Compiled
from autotune.serve.triton_kernel import VARIANT
from autotune.workers.compile_pool import CompilePool
from autotune.workers.fork_client import ForkServer, needs_triton
from autotune.workers.transport import pack


class HeadStart:
    def __init__(self, folder: CaptureFolder, timeout_s: float | None) -> None:
        self._folder, self._timeout_s = folder, timeout_s
        self.fork_server = ForkServer(with_triton=needs_triton([None]))
        self.pool: CompilePool | None = None
        self.launches: dict[str, tuple[LaunchFolder, Launch]] = {}
        self.compiling: dict[str, list[Future[Compiled]]] = {}

    def look(self) -> None:
        for folder in self._folder.launch_folders():
            if folder.name not in self.launches and (launch := folder.launch()):
                self.launches[folder.name] = folder, launch
                self.compile(folder, launch)

    def compile(self, folder: LaunchFolder, launch: Launch) -> None:
        """Those that are not yet under way, after all that have been asked for."""
        if launch.listed and launch.device != CPU and launch.versions == base_versions():
            payload = pack(task_of(folder.path))
            self.pool = self.pool or CompilePool(
                self.fork_server, payload, launch.device, self._timeout_s, spare_cores=1
            )
            if self.pool.device.key == launch.device.key:
                candidates = (Candidate(VARIANT, config) for config in launch.listed)
                self.compiling[folder.name] = [
                    self.pool.ahead(launch.key, launch.layouts, c, payload) for c in candidates
                ]

    def withdraw(self) -> None:
        """Cancel the compiles that have not started, so that they can be asked for in a better order."""
        for futures in self.compiling.values():
            for future in futures:
                future.cancel()

    def hand_over(self, is_interpreted: bool) -> tuple[ForkServer, CompilePool | None]:
        """Workers that interpret must import Triton themselves, with the program's settings."""
        if is_interpreted and needs_triton([None]):
            self.close()
            self.fork_server, self.pool = ForkServer(with_triton=False), None
        return self.fork_server, self.pool

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self.fork_server.close()
