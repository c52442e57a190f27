"""Pipelines on the workers of a Dask cluster. They only measure: the coordinator alone writes the store."""

import asyncio
import math
import pickle
import queue
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.errors import InputError, summarise
from autotune.records import Candidate, Trial
from autotune.workers import cluster_endpoint
from autotune.workers.local_machine import ALL
from autotune.workers.pipeline import Listener, PipelineLost, Report
from autotune.workers.process import ForkServerGone
from autotune.workers.transport import RunSpec, Workload, users_modules

_CONNECT_S = 10
_FIRST_WORKER_S = 600
_WATCH_S = 0.25
_EXCHANGE_S = 0.1
_PART_BYTES = 64 << 20  # of a task's file, in one message
_LONGEST_REST_S = 60  # before a worker that keeps dropping out is taken back
_MOST_SILENCES = 3  # of the scheduler, in a row


async def _result_of(future: Any) -> Any:
    return await future


class RemotePipeline:
    """One thread makes all its calls, so they reach the worker in order. Their code is pinned to that worker."""

    def __init__(self, client: Any, address: str, arguments: bytes) -> None:
        self._client, self._address = client, address
        self._requests: queue.Queue[tuple[str, tuple[Any, ...], Future[Any] | None]] = queue.Queue()
        self._listeners: dict[Workload, Listener] = {}
        self._sent: set[Path | None] = {None}
        self._searching: set[Workload] = set()
        self._unanswered: list[Future[Any]] = []
        self._lock = threading.Lock()
        self.is_gone = self.is_ready = self.has_worked = False
        self.failure = ""
        self.opened = threading.Event()
        threading.Thread(target=self._serve, args=(arguments,), daemon=True).start()

    def _submit(self, function: Any, *args: Any) -> Any:
        return self._client.submit(function, *args, workers=[self._address], pure=False)

    def _call(self, method: str, *args: Any) -> Any:
        future = self._submit(cluster_endpoint.call, self._endpoint, method, pickle.dumps(args))
        # Dask's own timeout breaks if this process is paused, and without one it waits for ever for a worker that left.
        answer = asyncio.run_coroutine_threadsafe(_result_of(future), self._client.loop.asyncio_loop)
        while not wait([answer], _WATCH_S).done:
            if self.is_gone:
                answer.cancel()
                raise PipelineLost("it left the cluster")
        try:
            return pickle.loads(answer.result())
        except BaseException as error:
            if isinstance(error, InputError) and not isinstance(error, ForkServerGone):
                raise
            raise PipelineLost(summarise(error)) from error

    def _serve(self, arguments: bytes) -> None:
        try:
            self._endpoint = self._submit(cluster_endpoint.start, arguments)
            self.environment, capacity = self._call("describe")
            self.capacity = capacity + 1  # so that the next config is there before a result has travelled back
            self.is_ready = self.has_worked = True
            self.opened.set()
            while True:
                self._step()
        except Exception as error:
            self.failure, self.is_ready, self.is_gone = str(error) or summarise(error), False, True
            self.opened.set()
        self._endpoint = None  # which ends its processes
        for listener in self._listeners.values():
            listener(PipelineLost(self.failure))
        self._refuse()

    def _refuse(self) -> None:
        with self._lock:
            while self._unanswered:
                if not (answer := self._unanswered.pop()).done():
                    answer.set_exception(PipelineLost(self.failure))

    def _step(self) -> None:
        batch: list[tuple[Any, ...]] = []
        asked = None
        with suppress(queue.Empty):
            while asked is None:
                method, args, answer = self._requests.get(timeout=0 if self._searching or batch else _WATCH_S)
                if answer:
                    asked = method, args, answer
                else:
                    batch.append((method, *args))
        if self._listeners:
            self._searching -= {workload for method, workload, *_ in batch if method in ("abandon", "release")}
            for workload, report in self._call("exchange", batch, _EXCHANGE_S if self._searching and not asked else 0):
                if isinstance(report, ForkServerGone):
                    raise PipelineLost(str(report))
                if listener := self._listeners.get(workload):
                    listener(report)
            for method, workload, *_ in batch:
                if method == "release":
                    self._listeners.pop(workload, None)
                    self._sent -= {workload.task.folder} - {None}
        if asked:
            self._answer(*asked)
        if self.is_gone:
            raise PipelineLost("it left the cluster")

    def _answer(self, method: str, args: tuple[Any, ...], answer: Future[Any]) -> None:
        try:
            if (folder := args[0].task.folder) not in self._sent:
                self._send(folder)
            if method == "open":
                workload, earlier, self._listeners[args[0]] = args
                self._searching.add(workload)
                args = workload, earlier
            answer.set_result(self._call(method, *args))
        except InputError as error:
            answer.set_exception(error)

    def _send(self, folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            with path.open("rb") as file:
                for _ in range(0, path.stat().st_size or 1, _PART_BYTES):
                    self._call("receive", folder.name, path.name, file.read(_PART_BYTES))
        self._sent.add(folder)

    def _ask(self, method: str, *args: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        self._requests.put((method, args, answer))
        with self._lock:
            self._unanswered = [*(other for other in self._unanswered if not other.done()), answer]
        if self.failure:
            self._refuse()
        return answer

    def preview(self, workload: Workload, candidates: Sequence[Candidate]) -> int:
        return self._ask("preview", workload, candidates).result()

    def open(self, workload: Workload, earlier: Sequence[Trial], listener: Listener) -> Future[None]:
        return self._ask("open", workload, earlier, listener)

    def submit(self, workload: Workload, candidate: Candidate) -> None:
        self._requests.put(("submit", (workload, candidate), None))

    def gauge(self, workload: Workload, candidate: Candidate) -> None:
        self._requests.put(("gauge", (workload, candidate), None))

    def abandon(self, workload: Workload, hurry: bool) -> None:
        self._requests.put(("abandon", (workload, hurry), None))

    def measure(self, workload: Workload, candidate: Candidate, race_round: int | None) -> Report:
        return self._ask("measure", workload, candidate, race_round).result()

    def release(self, workload: Workload) -> None:
        self._requests.put(("release", (workload,), None))


def _dropped_out(address: str, pipeline: RemotePipeline) -> str:
    return f"Worker {address} dropped out: {pipeline.failure}"


def _connect(address: str, devices: Sequence[str | None]) -> Any:
    if len(devices) > 1 or ALL in devices:
        raise InputError("on a cluster each worker measures on one device: start one worker for each GPU")
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a cluster needs Dask: install this package's `cluster` extra") from error
    try:
        return Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"can't reach a Dask scheduler at {address}: {error}") from error


def require_cluster(address: str, devices: Sequence[str | None]) -> None:
    _connect(address, devices).close()


class Cluster:
    """Workers may come and go at any time."""

    def __init__(self, address: str, spec: RunSpec, devices: Sequence[str | None]) -> None:
        self._client = _connect(address, devices)
        self._address = address
        self._arguments = pickle.dumps((spec, devices[0], users_modules(), cluster_endpoint.own_code()))
        self._pipelines: dict[str, RemotePipeline] = {}
        self._losses: Counter[str] = Counter()
        self._back_at: dict[str, float] = {}
        self._closed = threading.Event()
        self._has_opened = False
        self._warnings: list[str] = []
        self._look()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def warnings(self) -> list[str]:
        """With those about losses since the last look, which a run may not outlast."""
        unnoted = [_dropped_out(address, each) for address, each in self._pipelines.items() if each.failure]
        return list(dict.fromkeys([*self._warnings, *unnoted]))

    def _look(self) -> None:
        present, pipelines = self._client.nthreads(), dict(self._pipelines)
        for address, pipeline in self._pipelines.items():
            pipeline.is_gone |= address not in present
            if pipeline.failure and address not in self._back_at:
                self._note_loss(address, pipeline)
            if address in self._back_at and (address not in present or time.monotonic() >= self._back_at[address]):
                del pipelines[address], self._back_at[address]
        for address in present - pipelines.keys():
            pipelines[address] = RemotePipeline(self._client, address, self._arguments)
        self._pipelines = pipelines

    def _note_loss(self, address: str, pipeline: RemotePipeline) -> None:
        self._warnings.append(_dropped_out(address, pipeline))
        losses = self._losses[address]
        if pipeline.has_worked or losses:
            self._back_at[address] = time.monotonic() + min(2**losses - 1, _LONGEST_REST_S)
            self._losses[address] += 1
        else:  # it never could run the task
            self._back_at[address] = math.inf

    def _watch(self) -> None:
        silences = 0
        while not self._closed.wait(_WATCH_S):
            try:
                self._look()
                silences = 0
            except Exception as error:
                if (silences := silences + 1) == _MOST_SILENCES:
                    self._warnings.append(f"The scheduler has gone: {summarise(error)}")
                    break
        for pipeline in self._pipelines.values():
            pipeline.is_gone = True

    def _open(self) -> None:
        since = time.monotonic()
        while not self._pipelines:
            if time.monotonic() - since > _FIRST_WORKER_S:
                raise InputError(f"no worker joined the cluster at {self._address} within {_FIRST_WORKER_S} s")
            time.sleep(_WATCH_S)
        first = dict(self._pipelines)
        for pipeline in first.values():
            pipeline.opened.wait()
        if not any(pipeline.is_ready for pipeline in first.values()):
            address, pipeline = first.popitem()
            raise InputError(f"no worker can run the task; for {address}: {pipeline.failure}")
        self._has_opened = True

    def pipelines(self) -> Sequence[RemotePipeline]:
        if not self._has_opened:
            self._open()
        return [pipeline for pipeline in self._pipelines.values() if pipeline.is_ready]

    def close(self) -> None:
        self._closed.set()
        self._client.close()
