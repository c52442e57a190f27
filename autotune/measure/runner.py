"""The pipeline from a proposed config to a trial: compile in parallel, then check and time one at a time."""

import math
import queue
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from types import TracebackType
from typing import Any

from autotune.measure.pool import CompilePool
from autotune.measure.process import DEFAULT_TIMEOUT_S, Template
from autotune.measure.station import Station
from autotune.measure.transport import pack
from autotune.records import RACE_SAMPLES, Candidate, Compiled, Shape, Status, Trial
from autotune.tasks.task import Task

_CLEAR_LOSER = 1.25  # times the best so far


@dataclass
class _Search:
    """The state of one shape. Work that is still queued when the search ends is dropped."""

    shape: Shape
    layouts: bytes
    by_trace: dict[tuple[str, str], Trial] = field(default_factory=dict)
    best_us: float = math.inf
    finished: queue.SimpleQueue[Future[Trial | None]] = field(default_factory=queue.SimpleQueue)
    compiling: list[Future[Compiled]] = field(default_factory=list)
    overheads_s: deque[float] = field(default_factory=lambda: deque(maxlen=15))  # of trials, beside their samples
    over: bool = False

    def note(self, trial: Trial) -> None:
        self.best_us = min(self.best_us, trial.time_us or math.inf)
        if trial.trace:
            self.by_trace.setdefault((trial.variant, trial.trace), trial)


class Runner:
    """Starts its processes at once and waits for them only in `open`, so that the caller's imports overlap theirs."""

    def __init__(self, task: Task, device: str | None, timing: str, timeout_s: float | None) -> None:
        self._task, self._timeout_s = task, timeout_s
        self._payload = pack(task)
        self._template = Template(with_triton=device != "cpu")
        self._timing_thread = ThreadPoolExecutor(1, "timing")
        arguments = (self._template, self._payload, device, timing, timeout_s or DEFAULT_TIMEOUT_S)
        self._starting = self._timing_thread.submit(Station, *arguments)
        self._pool: CompilePool | None = None

    def open(self) -> None:
        self._station = self._starting.result()
        self.device = self._station.device
        if self.device.backend != "cpu":
            self._pool = CompilePool(self._template, self._payload, self.device, self._timeout_s, spare_cores=1)
            if any(variant.precompile for variant in self._task.variants):
                self._pool.start()
        # A few more than the pool holds, so that it stays full while others are timed.
        self.capacity = self._pool.size + 2 if self._pool else 1

    def _on_station(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._timing_thread.submit(function, *args).result()

    def load(self, shape: Shape, earlier: Iterable[Trial] = ()) -> None:
        self._search = _Search(shape, self._on_station(self._station.load, shape))
        for trial in earlier:
            self._search.note(trial)

    def submit(self, candidate: Candidate) -> None:
        search = self._search
        if self._pool and self._task.variant(candidate.variant).precompile:
            compiling = self._pool.submit(search.shape, search.layouts, candidate)
            search.compiling.append(compiling)
        else:
            compiling = Future()
            compiling.set_result(Compiled(candidate, None))
        compiling.add_done_callback(partial(self._queue_for_timing, search))

    def _queue_for_timing(self, search: _Search, compiling: Future[Compiled]) -> None:
        if not search.over:
            self._timing_thread.submit(self._finish, search, compiling).add_done_callback(search.finished.put)

    def _finish(self, search: _Search, compiling: Future[Compiled]) -> Trial | None:
        if search.over:
            return None
        compiled = compiling.result()
        candidate = compiled.candidate
        if compiled.status and compiled.status != Status.OK:
            trial = Trial(candidate.variant, candidate.config, compiled.status, error=compiled.error)
        elif twin := search.by_trace.get((candidate.variant, compiled.trace)):
            trial = Trial(twin.variant, candidate.config, twin.status, twin.time_us, (), twin.synchronises, twin.error)
        else:
            started = time.monotonic()
            trial = self._station.measure(candidate, slow_us=search.best_us * _CLEAR_LOSER)
            search.overheads_s.append(time.monotonic() - started - sum(trial.samples_us) / 1e6)
        ran = compiled.ran if trial.ran is None else trial.ran
        trial = replace(trial, trace=compiled.trace, ran=ran, compile_s=round(compiled.seconds, 3))
        search.note(trial)
        return trial

    def next_trial(self, wait_s: float | None = None) -> Trial | None:
        """The next trial to finish, or None if none does in time."""
        try:
            return self._search.finished.get(timeout=wait_s).result()
        except queue.Empty:
            return None

    def round_seconds(self, trial: Trial) -> float:
        """About how long measuring this config once more would take."""
        samples = min(len(trial.samples_us), RACE_SAMPLES)
        return statistics.median(list(self._search.overheads_s) or [0]) + samples * (trial.time_us or 0) / 1e6

    def abandon(self) -> None:
        """Drop what was submitted and has not been started."""
        self._search.over = True
        for compiling in self._search.compiling:
            compiling.cancel()

    def measure(self, candidate: Candidate, race_round: int | None = None) -> Trial:
        """Check and time one config now, without the compile pool."""
        return self._on_station(self._station.measure, candidate, race_round)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if hasattr(self, "_search"):
            self.abandon()
        if self._pool:
            self._pool.close()
        self._timing_thread.shutdown(wait=False, cancel_futures=True)
        self._template.close()
