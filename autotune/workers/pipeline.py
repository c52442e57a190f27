"""The one thread that drives a measuring worker, and the order in which it takes its work."""

import math
import os
import shutil
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from autotune.errors import Cause, InputError
from autotune.launches.compile_cache import cache_folder
from autotune.records import BASELINE, Candidate, Compiled, Reading, Revised, Status, Trial, Unjudged
from autotune.workers.blame import BlameFinder
from autotune.workers.compile_pool import CompilePool
from autotune.workers.measuring_worker import Abandoned, Assignment
from autotune.workers.transport import Environment, Loaded, Workload

Result = TypeVar("Result")
_Work = tuple[Callable[[], Any], Future[Any]]
_CLEAR_LOSER = 1.25  # times the best so far
_GRACE_S = 0.5
_SHARED_KERNELS = 3
_LEAST_DISK_BYTES = 1 << 20


class DeviceQueue:
    """Someone waits for urgent work, such as a race's. It never queues behind a search's compiled configs."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "device")
        self._urgent: deque[_Work] = deque()
        self._others: deque[_Work] = deque()
        self._lock = threading.Lock()
        self._closed = False

    def first(self, work: Callable[[], Result]) -> Future[Result]:
        return self._add(self._urgent, work)

    def last(self, work: Callable[[], Result]) -> Future[Result]:
        return self._add(self._others, work)

    def _add(self, line: deque[_Work], work: Callable[[], Result]) -> Future[Result]:
        answer: Future[Result] = Future()
        with self._lock:
            if self._closed:
                answer.set_exception(Abandoned())
            else:
                line.append((work, answer))
                self._thread.submit(self._take_one)
        return answer

    def _take_one(self) -> None:
        work, answer = (self._urgent or self._others).popleft()
        try:
            if self._closed:
                raise Abandoned
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._thread.shutdown(wait=False)


@dataclass(frozen=True)
class Report:
    """What one step on the device gave: revisions of earlier trials, then its own trial."""

    trials: Sequence[Trial]
    seconds: float = 0.0
    age_s: float = math.inf  # how long its process had been running configs
    warnings: Sequence[str] = ()


Listener = Callable[[Report | Exception], None]


class PipelineLost(Exception):
    """The machine has gone. No config is to blame."""


class Pipeline(Protocol):
    """Several workloads may be open at once."""

    environment: Environment
    capacity: int  # configs in flight that keep it busy

    def preview(self, workload: Workload, candidates: Sequence[Candidate]) -> int:
        """Start compiling configs that will come, and return `Loaded.peak_bytes`. InputError if it can't be made."""

    def open(self, workload: Workload, earlier: Sequence[Trial], listener: Listener) -> Future[None]:
        """Start a search, whose reports and errors go to `listener`, from any thread."""

    def submit(self, workload: Workload, candidate: Candidate) -> None: ...

    def gauge(self, workload: Workload, candidate: Candidate) -> None:
        """Time a good config again, briefly, after what is already compiled. It is reported as a Reading."""

    def abandon(self, workload: Workload, hurry: bool) -> None:
        """Drop what has not been started, and with `hurry` also a trial that does not end soon."""

    def measure(self, workload: Workload, candidate: Candidate, race_round: int | None) -> Report:
        """Ahead of every search's trials."""

    def release(self, workload: Workload) -> None:
        """Free its inputs."""


@dataclass
class _Search:
    """What a pipeline keeps of one open search."""

    workload: Workload
    listener: Listener
    layouts: bytes = b""
    by_trace: dict[tuple[str, str], Trial] = field(default_factory=dict)
    best_us: float = math.inf
    compiling: list[Future[Compiled]] = field(default_factory=list)
    over: bool = False
    give_up_at: float = math.inf

    def note(self, trial: Trial) -> None:
        self.best_us = min(self.best_us, trial.time_us or math.inf)
        if isinstance(trial, Revised):
            self.by_trace = {key: twin for key, twin in self.by_trace.items() if twin.candidate != trial.candidate}
        elif trial.trace and not isinstance(trial, Unjudged):
            self.by_trace.setdefault((trial.variant, trial.trace), trial)


def _require_a_sound_machine(trial: Trial) -> None:
    """Raise if a failure is the machine's. With no room for their files, compilers fail in many ways."""
    if trial.cause == Cause.ABANDONED_LOCK:
        raise InputError(trial.error.partition("\n")[0])
    full = [
        f
        for f in (cache_folder(), tempfile.gettempdir())
        if os.path.isdir(f) and shutil.disk_usage(f).free < _LEAST_DISK_BYTES
    ]
    if full or trial.cause == Cause.NO_DISK:
        cause = f"no space is left in {full[0]}" if full else trial.error.splitlines()[0]
        raise InputError(f"a disk is full ({cause}); no config was blamed for it, and repeating the command resumes")


class LocalPipeline:
    """The Pipeline of a device on this machine."""

    def __init__(self, blame: BlameFinder, pool: CompilePool | None, capacity: int) -> None:
        self._blame, self._pool = blame, pool
        self.environment, self.capacity = blame.worker.environment, capacity
        self._queue = DeviceQueue()
        self._searches: dict[Workload, _Search] = {}
        self._previewed: Workload | None = None  # its inputs are kept, since it is often the next to be opened
        self._running: _Search | None = None  # whose trial has the device
        self._own_compiles: Counter[tuple[str, str, str]] = Counter()
        self._warnings: list[str] = []
        self._closed = False
        blame.worker.is_wanted = self._is_wanted

    def _is_wanted(self) -> bool:
        return not self._closed and (self._running is None or time.monotonic() < self._running.give_up_at)

    def _drop_preview(self, wanted: Workload) -> None:
        if self._previewed and self._previewed != wanted and self._previewed not in self._searches:
            self._blame.release(self._previewed)
        self._previewed = None

    def preview(self, workload: Workload, candidates: Sequence[Candidate]) -> int:
        def load() -> Loaded:
            self._drop_preview(workload)
            self._previewed = workload
            return self._blame.load(workload)

        loaded = self._queue.first(load).result()
        for candidate in candidates:
            self.compile(workload, loaded.layouts, candidate)
        return loaded.peak_bytes

    def open(self, workload: Workload, earlier: Sequence[Trial], listener: Listener) -> Future[None]:
        search = self._searches[workload] = _Search(workload, listener)
        for trial in earlier:
            search.note(trial)
        good = [trial.candidate for trial in sorted(earlier, key=lambda t: t.time_us or 0) if trial.time_us]

        def load() -> None:
            self._drop_preview(workload)
            search.layouts = self._blame.load(workload, good).layouts

        return self._queue.first(load)

    def ask(self, question: Callable[[], Result], failure: str) -> Result:
        return self._queue.first(partial(self._blame.worker.ask, question, failure)).result()

    def compile(self, workload: Workload, layouts: bytes, candidate: Candidate) -> Future[Compiled]:
        if self._pool and candidate.variant in workload.task.precompiled:
            return self._pool.submit(workload.shape, layouts, candidate, workload.task.payload)
        if self._pool and candidate.variant in workload.task.built:
            return self._pool.after_build(candidate, workload.task.payload)
        ready: Future[Compiled] = Future()
        ready.set_result(Compiled(candidate, None))
        return ready

    def submit(self, workload: Workload, candidate: Candidate) -> None:
        search = self._searches[workload]
        compiling = self.compile(workload, search.layouts, candidate)
        search.compiling.append(compiling)
        compiling.add_done_callback(lambda done: self._enqueue(search, partial(self._finish, search, done)))

    def gauge(self, workload: Workload, candidate: Candidate) -> None:
        def read() -> Trial:
            trial = self._blame.measure(Assignment(workload, candidate), slow_us=0)
            return (Reading if trial.status == Status.OK else Revised).of(trial)

        self._enqueue(self._searches[workload], read)

    def _enqueue(self, search: _Search, step: Callable[[], Trial]) -> None:
        if not search.over:
            self._queue.last(partial(self._run, search, step))

    def _run(self, search: _Search, step: Callable[[], Trial]) -> None:
        self._running = search
        try:
            if not search.over:
                report = self._report(search.workload, step)
                for trial in report.trials:
                    search.note(trial)
                search.listener(report)
        except Abandoned:
            pass
        except Exception as error:
            search.listener(error)
        finally:
            self._running = None

    def _report(self, workload: Workload, step: Callable[[], Trial]) -> Report:
        started = time.monotonic()
        trial, revisions = step(), self._blame.take_revisions()
        for each in (trial, *(revised for _, revised in revisions)):
            if each.status != Status.OK:
                _require_a_sound_machine(each)
        for other, revised in revisions:
            if other != workload and (search := self._searches.get(other)):
                search.note(revised)
                search.listener(Report([revised]))
        own = [revised for other, revised in revisions if other == workload]
        warnings, self._warnings = self._warnings, []
        return Report([*own, trial], time.monotonic() - started, self._blame.worker.age_s, warnings)

    def _finish(self, search: _Search, compiling: Future[Compiled]) -> Trial:
        compiled = compiling.result()
        candidate = compiled.candidate
        if compiled.status and compiled.status != Status.OK:
            trial = Trial(
                candidate.variant, candidate.config, compiled.status, error=compiled.error, cause=compiled.cause
            )
        elif twin := search.by_trace.get((candidate.variant, compiled.trace)):
            trial = replace(Trial.of(twin), config=candidate.config, samples_us=(), ran=None)
        else:
            trial = self._blame.measure(Assignment(search.workload, candidate), slow_us=search.best_us * _CLEAR_LOSER)
            if trial.compile_s and self._pool and candidate.variant in search.workload.task.precompiled:
                self._note_own_compile(search.workload, compiled)
        ran = compiled.ran if trial.ran is None else trial.ran
        return replace(trial, trace=compiled.trace, ran=ran, compile_s=round(compiled.seconds, 3))

    def _note_own_compile(self, workload: Workload, compiled: Compiled) -> None:
        """The measuring worker has had to compile. Once or twice, that may be a kernel which all configs share."""
        variant = compiled.candidate.variant
        if compiled.status is None:
            cause = "called with no GPU, " + compiled.error.strip().partition("\n")[0]
        else:
            cause = "called with no GPU, it launches other kernels than with one"
        self._own_compiles[topic := (workload.task.name, variant, cause)] += 1
        if self._own_compiles[topic] == (1 if compiled.status is None else _SHARED_KERNELS + 1):
            self._warnings.append(
                f"The configs of {workload.task.name} ({variant}) are compiled one at a time, which is slow: {cause}."
            )

    def abandon(self, workload: Workload, hurry: bool) -> None:
        if search := self._searches.get(workload):
            search.over = True
            for compiling in search.compiling:
                compiling.cancel()
            if hurry:
                search.give_up_at = time.monotonic() + _GRACE_S

    def measure(self, workload: Workload, candidate: Candidate, race_round: int | None) -> Report:
        def step() -> Trial:
            if candidate != BASELINE:
                return self._blame.measure(Assignment(workload, candidate), race_round)
            trial = self._blame.worker.attempt(Assignment(workload, candidate))  # it is no suspect, and no witness
            if trial.status != Status.OK:
                self._blame.worker.close()
            return trial

        return self._queue.first(partial(self._report, workload, step)).result()

    def release(self, workload: Workload) -> None:
        self.abandon(workload, hurry=False)
        self._searches.pop(workload, None)
        self._queue.first(partial(self._blame.release, workload))

    def close(self) -> None:
        self._closed = True
        for workload in list(self._searches):
            self.abandon(workload, hurry=False)
        self._queue.close()
