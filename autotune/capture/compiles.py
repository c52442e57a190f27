"""Compiling captured launches' configs ahead of their use, from while the program still runs. It needs no GPU."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future

from autotune.capture.folder import CapturedKernel, CaptureFolder, LaunchFolder
from autotune.capture.listed import ListSearch
from autotune.capture.task import task_of
from autotune.core.devices import CPU
from autotune.core.toolchain import base_versions
from autotune.records import Candidate, Compiled, Config, Shape
from autotune.serve.calls.lookups import VARIANT as CALL
from autotune.tasks.triton_kernel import VARIANT
from autotune.workers.compile_pool import CompilePool
from autotune.workers.process import Crew, needs_triton
from autotune.workers.transport import pack

LARGER = 4  # times the bytes, at which a launch is another problem than one with the same key
_MOST_EARLY_KEYS = 32  # of one kernel. With more, a budget may leave most of them untuned.


class EarlyCompiles:
    """It owns the run's compile pool."""

    def __init__(self, folder: CaptureFolder, timeout_s: float | None) -> None:
        self._folder, self._timeout_s = folder, timeout_s
        self._crew, self._met = Crew(needs_triton([None])), set[str]()
        self._largest: dict[str, dict[Shape, int]] = {}
        self._payloads: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self.pool: CompilePool | None = None
        self._voters: dict[str, list[Future[Compiled]]] = {}  # by the name of a launch's folder
        self._early: list[Future[Compiled]] = []

    def look(self) -> None:
        """Start on the lists of new launches that may be the ones to be timed."""
        for folder in self._folder.launch_folders(self._met):
            if captured := folder.captured():
                self._met.add(folder.name)
                largest = self._largest.setdefault(captured.kernel, {})
                is_new = captured.tensor_bytes > LARGER * largest.get(captured.key, -1)
                if is_new and captured.listed and len(largest) < _MOST_EARLY_KEYS:
                    largest[captured.key] = captured.tensor_bytes
                    self._early += self.add(folder, captured, (c.config for c in ListSearch(captured.listed).likely()))

    def voters(self, folder: LaunchFolder, captured: CapturedKernel) -> list[Future[Compiled]]:
        if folder.name not in self._voters:
            opening = ListSearch(captured.listed).opening
            self._voters[folder.name] = self.add(folder, captured, (each.config for each in opening))
        return self._voters[folder.name]

    def add(self, folder: LaunchFolder, captured: CapturedKernel, configs: Iterable[Config]) -> list[Future[Compiled]]:
        """Those that are not yet under way go after all that have been asked for."""
        if not captured.listed or captured.device == CPU or captured.versions != base_versions():
            return []
        with self._lock:
            payload = self._payloads[folder.name] = self._payloads.get(folder.name) or pack(task_of(folder.path))
            self.pool = self.pool or CompilePool(self._crew, payload, captured.device, self._timeout_s, spare_cores=1)
        if self.pool.device.key != captured.device.key:
            return []
        variant = CALL if captured.call else VARIANT
        return [self.pool.ahead(captured.key, captured.layouts, Candidate(variant, each), payload) for each in configs]

    def cancel_waiting(self) -> None:
        """So that they can be asked for again in a better order."""
        for future in self._early:
            future.cancel()

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        self._crew.close()
