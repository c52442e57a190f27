"""The compile pool: one replaceable compile worker for each spare core."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from autotune.devices import Device
from autotune.errors import InputError
from autotune.measure.process import Template, Worker, WorkerDied, WorkerError, WorkerTimeout
from autotune.records import Candidate, Compiled, Shape, Status

_MOST_WORKERS = 32  # with more in flight, the search proposes too much before it hears anything
_CONFIGS_PER_WORKER = 200


class CompilePool:
    def __init__(self, template: Template, payload: bytes, device: Device, timeout_s: float, spare_cores: int) -> None:
        self._arguments = (template, "autotune.measure.compiler:Compiler", payload, device)
        self._timeout_s = timeout_s
        self.size = max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) - spare_cores))
        self._threads = ThreadPoolExecutor(self.size, "compile")
        self._own = threading.local()

    def describe(self, shape: Shape) -> bytes:
        """The layouts of a shape's inputs, made without a device."""
        try:
            return self._threads.submit(lambda: self._worker().call("describe", shape)).result()
        except WorkerError as error:
            raise InputError(f"can't make the inputs of shape {shape} without a device: {error}") from error

    def submit(self, shape: Shape, layouts: bytes, candidate: Candidate) -> Future[Compiled]:
        return self._threads.submit(self._compile, shape, layouts, candidate)

    def _worker(self) -> Worker:
        own = self._own
        if getattr(own, "uses", 0) >= _CONFIGS_PER_WORKER:
            own.worker.close()
        if not hasattr(own, "worker") or not own.worker.alive:
            own.worker, own.uses = Worker(*self._arguments), 0
        own.uses += 1
        return own.worker

    def _compile(self, shape: Shape, layouts: bytes, candidate: Candidate) -> Compiled:
        try:
            worker = self._worker()
        except WorkerError as error:  # the task can't be loaded without a GPU
            return Compiled(candidate, None, str(error))
        try:
            return worker.call("compile", shape, layouts, candidate, timeout=self._timeout_s)
        except WorkerTimeout as error:
            # It may be a one-time build or import, which the timing worker knows how to wait for.
            return Compiled(candidate, None, f"while compiling: {error.report}")
        except WorkerError as error:
            in_compiler = isinstance(error, WorkerDied) and "/triton/" in error.log
            return Compiled(candidate, Status.COMPILE_FAILED if in_compiler else None, error.report)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
