"""The compile pool: one replaceable compile worker for each spare core."""

import os
import statistics
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.launches.compiling import crashed_in_triton
from autotune.records import Candidate, Compiled, Shape, Status
from autotune.workers.process import DEFAULT_TIMEOUT_S, Crew, Worker, WorkerDied, WorkerError, WorkerTimeout

_Variant = tuple[bytes, str]  # a packed task, and the name

_MOST_WORKERS = 32  # with more in flight, the search proposes too much before it hears anything
_CORES_PER_EXTRA = 16  # one more worker for so many cores, since some wait for a kernel that another compiles
_CONFIGS_PER_WORKER = 200
_CACHED_S = 0.1
_KNOWN_PACE = 4  # compiles
_SLOW_COMPILE = 8  # times the median
_SLOW_BESIDE_A_LIST = 3  # for a config beyond a list that was compiled ahead; others wait for it
_SHORTEST_LIMIT_S = 5.0


class CompilePool:
    """`payload` is the packed task that its workers load as they start, and that calls mean unless they name one."""

    def __init__(self, crew: Crew, payload: bytes, device: Device, timeout_s: float | None, spare_cores: int) -> None:
        self._arguments = (crew, "autotune.workers.compiler:Compiler", payload, device)
        self._payload, self.device = payload, device
        self._timeout_s = timeout_s
        cores = len(os.sched_getaffinity(0))
        self.size = max(1, min(_MOST_WORKERS, cores - spare_cores + cores // _CORES_PER_EXTRA))
        self._threads = ThreadPoolExecutor(self.size, "compile")
        self._own = threading.local()
        self._builds: dict[_Variant, Future[None]] = {}
        self._ahead: dict[tuple[bytes, Shape, Candidate], Future[Compiled]] = {}
        self._has_list: set[bytes] = set()
        self._seconds: dict[_Variant, list[float]] = {}  # of compiles that the cache did not answer

    def start(self) -> None:
        """Fork the workers and load the task in them, ahead of the first config."""
        for _ in range(self.size):
            self._threads.submit(self._worker)

    def describe(self, shape: Shape) -> bytes:
        """The layouts of a shape's inputs, made without a device."""
        try:
            return self._threads.submit(lambda: self._worker().call("describe", shape)).result()
        except WorkerError as error:
            raise InputError(f"can't make the inputs of shape {shape} without a device: {error}") from error

    def submit(self, shape: Shape, layouts: bytes, candidate: Candidate, payload: bytes = b"") -> Future[Compiled]:
        started = self._ahead.pop((payload, shape, candidate), None)
        if started and not started.cancelled():
            return started
        patience = _SLOW_BESIDE_A_LIST if payload in self._has_list else _SLOW_COMPILE
        return self._threads.submit(self._compile, shape, layouts, candidate, payload or self._payload, patience)

    def ahead(self, shape: Shape, layouts: bytes, candidate: Candidate, payload: bytes) -> Future[Compiled]:
        """Compile a config that will be submitted later, and that then need not wait in line again."""
        self._has_list.add(payload)
        key = payload, shape, candidate
        if key not in self._ahead or self._ahead[key].cancelled():
            self._ahead[key] = self._threads.submit(self._compile, shape, layouts, candidate, payload, _SLOW_COMPILE)
        return self._ahead[key]

    def after_build(self, candidate: Candidate, payload: bytes) -> Future[Compiled]:
        """Done once the variant's one-time build is, which then did not hold up the measuring worker."""
        variant = payload, candidate.variant
        if variant not in self._builds:
            self._builds[variant] = self._threads.submit(lambda: self._worker().call("build", *variant))
        ready: Future[Compiled] = Future()
        ready.set_running_or_notify_cancel()
        # If the build failed, the measuring worker meets the same error and reports it.
        self._builds[variant].add_done_callback(lambda _: ready.set_result(Compiled(candidate, None)))
        return ready

    def _worker(self) -> Worker:
        own = self._own
        if getattr(own, "uses", 0) >= _CONFIGS_PER_WORKER:
            own.worker.close()
        if not hasattr(own, "worker") or not own.worker.alive:
            own.worker, own.uses = Worker(*self._arguments), 0
        own.uses += 1
        return own.worker

    def _compile(self, shape: Shape, layouts: bytes, candidate: Candidate, payload: bytes, patience: int) -> Compiled:
        variant = payload, candidate.variant
        try:
            worker = self._worker()
        except WorkerError as error:  # the task can't be loaded without a GPU
            return Compiled(candidate, None, str(error))
        try:
            compiled = worker.call(
                "compile",
                shape,
                layouts,
                candidate,
                payload,
                timeout=partial(self._limit_s, variant, patience),
                pause_for_builds=True,
            )
        except WorkerTimeout as error:
            # Until one config has compiled, it may be a one-time build, which the measuring worker waits for.
            status = Status.TIMEOUT if variant in self._seconds else None
            return Compiled(candidate, status, f"while compiling: {error}; --timeout allows more\n{error.log}".strip())
        except WorkerError as error:
            in_compiler = isinstance(error, WorkerDied) and crashed_in_triton(error.log)
            return Compiled(candidate, Status.COMPILE_FAILED if in_compiler else None, error.report)
        if compiled.status == Status.COMPILE_FAILED:  # the compiler's passes explain themselves on stderr
            return replace(compiled, error=worker.with_log(compiled.error))
        if compiled.status == Status.OK:
            self._seconds.setdefault(variant, []).extend([compiled.seconds] * (compiled.seconds > _CACHED_S))
        return compiled

    def _limit_s(self, variant: _Variant, patience: int) -> float:
        """A kernel that compiles many times slower than its kin is spilling registers, and will not win."""
        usual = self._seconds.get(variant, [])[-50:]
        if self._timeout_s or len(usual) < _KNOWN_PACE:
            return self._timeout_s or DEFAULT_TIMEOUT_S
        return min(DEFAULT_TIMEOUT_S, max(_SHORTEST_LIMIT_S, patience * statistics.median(usual)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
