"""This machine's pipelines: one for each device asked for, with one compile pool for each kind of GPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from autotune.workers.blame import BlameFinder
from autotune.workers.compile_pool import CompilePool
from autotune.workers.measuring_worker import MeasuringWorker
from autotune.workers.pipeline import LocalPipeline
from autotune.workers.process import Crew, needs_triton
from autotune.workers.transport import RunSpec

ALL = "all"


class LocalMachine:
    """Its processes start at once. Only `pipelines` waits for them, so the caller's imports overlap theirs."""

    def __init__(
        self,
        spec: RunSpec,
        devices: Sequence[str | None],
        carried: str | None = None,
        pool: CompilePool | None = None,
    ) -> None:
        """carried: as for a Crew. pool: one that is already at work, which the machine takes over."""
        self._spec = spec
        self._crew = Crew(needs_triton(devices), carried)
        self._pools: dict[str, CompilePool] = {pool.device.key: pool} if pool else {}
        self._pipelines: list[LocalPipeline] = []
        self._threads = ThreadPoolExecutor(thread_name_prefix="start")
        self._starting = self._threads.submit(self._start, devices)
        self.warnings: list[str] = []

    def _start(self, devices: Sequence[str | None]) -> None:
        spec, start_worker = self._spec, partial(MeasuringWorker, self._crew, self._spec)
        if ALL in devices:  # only a worker may count the GPUs
            workers = [start_worker(None)]
            first = workers[0].environment
            others = (f"cuda:{i}" for i in range(first.gpus) if i != first.device.index)
            workers += self._threads.map(start_worker, others)
        else:
            workers = list(self._threads.map(start_worker, devices))
        for worker in workers:
            device, pool, spare = worker.environment.device, None, len(workers) > 1
            alike = sum(other.environment.device.key == device.key for other in workers)
            if device.backend != "cpu" and (pool := self._pools.get(device.key)) is None:
                pool = CompilePool(self._crew, spec.task.payload, device, spec.timeout_s, alike)
                self._pools[device.key] = pool
                if spec.task.precompiled:
                    pool.start()
            # A few more than the pool holds, so that it stays full while others are timed.
            capacity = pool.size // alike + 2 if pool else 1 + spare
            self._pipelines.append(LocalPipeline(BlameFinder(worker), pool, capacity))

    def pipelines(self) -> Sequence[LocalPipeline]:
        self._starting.result()
        return self._pipelines

    def close(self) -> None:
        for part in [*self._pipelines, *self._pools.values()]:
            part.close()  # type: ignore[attr-defined]
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._crew.close()
