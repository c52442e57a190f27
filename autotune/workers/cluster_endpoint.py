"""A pipeline as a cluster's worker keeps it. It ends its processes once the coordinator lets go of it, or dies."""

import hashlib
import pickle
import queue
import shutil
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from autotune.core.cleanup import scratch_folder
from autotune.errors import InputError
from autotune.records import Trial
from autotune.workers.local_machine import LocalMachine
from autotune.workers.pipeline import Report
from autotune.workers.transport import Environment, RunSpec, Workload

_Addressed = tuple[Workload, Report | Exception]


@cache
def own_code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class PipelineEndpoint:
    """`modules` are the user's own, which this machine may lack. `code` is the coordinator's `own_code`."""

    def __init__(self, spec: RunSpec, device: str | None, modules: Mapping[str, bytes], code: str) -> None:
        if code != own_code():
            raise InputError("it has another version of autotune")
        held = ExitStack()
        self.close = weakref.finalize(self, held.close)
        folder = self._folder = str(held.enter_context(scratch_folder()))
        for name, source in modules.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source)
        machine = LocalMachine(spec, [device], folder)
        held.callback(machine.close)
        (self._pipeline,) = machine.pipelines()
        self._reports: queue.Queue[_Addressed] = queue.Queue()
        self.preview, self.measure = self._pipeline.preview, self._pipeline.measure

    def receive(self, folder: str, name: str, data: bytes) -> None:
        """The next part of one of a task's files."""
        Path(self._folder, folder).mkdir(exist_ok=True)
        with Path(self._folder, folder, name).open("ab") as file:
            file.write(data)

    def describe(self) -> tuple[Environment, int]:
        return self._pipeline.environment, self._pipeline.capacity

    def open(self, workload: Workload, earlier: Sequence[Trial]) -> None:
        reports = self._reports  # a listener that held this object would keep it, and its processes, alive
        self._pipeline.open(workload, earlier, lambda report: reports.put((workload, report))).result()

    def exchange(self, requests: Sequence[tuple[Any, ...]], wait_s: float) -> list[_Addressed]:
        """Pass on calls that give no answer, and bring back what has finished."""
        for method, *args in requests:
            getattr(self._pipeline, method)(*args)
            if method == "release" and (folder := args[0].task.folder):
                shutil.rmtree(Path(self._folder, folder.name), ignore_errors=True)
        found: list[_Addressed] = []
        with suppress(queue.Empty):
            while True:
                found.append(self._reports.get(timeout=0 if found else wait_s))
        return found


def call(endpoint: PipelineEndpoint, method: str, packed: bytes) -> bytes:
    """Packed, since Dask would look inside plain arguments for tasks."""
    return pickle.dumps(getattr(endpoint, method)(*pickle.loads(packed)))


def start(packed: bytes) -> PipelineEndpoint:
    return PipelineEndpoint(*pickle.loads(packed))
