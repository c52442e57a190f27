"""Running jobs side by side, so that one's compiles fill the time of another's race."""

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from autotune.db.store import Store
from autotune.plan import Observer, ShapeResult
from autotune.records import Shape, Trial
from autotune.tuning.jobs import ReadyJob, Settings
from autotune.tuning.shape_run import ShapeRun
from autotune.workers.device_pool import DevicePool

_MOST_AT_ONCE = 8
_MOST_LISTS_AT_ONCE = 16  # their rounds are small, and each waits for its slowest compile
_SETS_OF_INPUTS = 6  # about how many a job holds at once, with its answers and outputs
_POLL_S = 0.02
# At Python's 5 ms, the thread that drives a device would wait for a proposing thread longer than a trial takes.
_SWITCH_INTERVAL_S = 0.0002
_LAST_WORDS_S = 2  # after Ctrl-C, for a job to store the trials that it has


class _Deferred(Observer):
    """An observer hears of one shape at a time, and in the caller's thread. So a job's news waits here for its turn."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._news: deque[Callable[[], None]] = deque()

    def shape_started(self, shape: Shape, earlier: Sequence[Trial], most_trials: int | None) -> None:
        self._news.append(partial(self._observer.shape_started, shape, earlier, most_trials))

    def trial_finished(self, trial: Trial) -> None:
        self._news.append(partial(self._observer.trial_finished, trial))

    def race_started(self) -> None:
        self._news.append(self._observer.race_started)

    def warned(self, message: str) -> None:
        self._news.append(partial(self._observer.warned, message))

    def deliver(self) -> None:
        while self._news:
            self._news.popleft()()


@dataclass
class _Started:
    """A job under way."""

    ready: ReadyJob
    run: ShapeRun
    news: _Deferred
    thread: threading.Thread = field(init=False)
    result: ShapeResult | None = None


class Overlap:
    """Starts each job in a thread once the earlier ones leave room for it, on the device and in the compile pool."""

    def __init__(self, devices: DevicePool, settings: Settings, store: Store, observer: Observer) -> None:
        self._devices, self._settings, self._store, self._observer = devices, settings, store, observer
        self._started: deque[_Started] = deque()
        self._ended: queue.Queue[BaseException | None] = queue.Queue()
        self._results: list[ShapeResult] = []

    def run(self, jobs: Iterable[ReadyJob], deadline: float) -> list[ShapeResult]:
        """The results are in the jobs' order. A job is asked for only when the one before it has started."""
        usual_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        try:
            for ready in jobs:
                self._store.create()
                while not self._has_room(ready):
                    self._attend()
                self._start(ready, deadline)
            while self._started:
                self._attend()
        except BaseException:
            self._devices.is_stopping = True
            give_up_at = time.monotonic() + _LAST_WORDS_S
            for each in self._started:
                each.thread.join(max(0, give_up_at - time.monotonic()))
            raise
        finally:
            sys.setswitchinterval(usual_interval_s)
        return self._results

    def _has_room(self, ready: ReadyJob) -> bool:
        running = [each for each in self._started if each.result is None]
        if not running:
            return True
        held_bytes = _SETS_OF_INPUTS * (ready.peak_bytes + sum(each.ready.peak_bytes for each in running))
        return (
            len(running) < (_MOST_LISTS_AT_ONCE if ready.job.own_list else _MOST_AT_ONCE)
            and held_bytes <= self._devices.device.memory_bytes
            and not any(each.run.is_proposing for each in running)
            and self._devices.can_overlap
        )

    def _start(self, ready: ReadyJob, deadline: float) -> None:
        news, now = _Deferred(self._observer), time.monotonic()
        running = [each.ready.job.shape for each in self._started if each.ready.job.task is ready.job.task]
        job = replace(ready.job, follows=[*ready.job.follows, *running])
        started = _Started(ready, ShapeRun(job, self._settings, self._store, news), news)

        def work() -> None:
            try:
                started.result = started.run.run(self._devices, ready.workload, now + (deadline - now) * ready.share)
                if ready.afterwards:
                    ready.afterwards()
                self._ended.put(None)
            except BaseException as error:
                self._ended.put(error)

        started.thread = threading.Thread(target=work, name=f"job {ready.job.shape}", daemon=True)
        started.thread.start()
        self._started.append(started)

    def _attend(self) -> None:
        try:
            error = self._ended.get(timeout=_POLL_S)
        except queue.Empty:
            error = None
        while self._started:
            result = self._started[0].result
            self._started[0].news.deliver()
            if result is None:
                break
            self._results.append(result)
            self._started.popleft()
        if error:
            raise error
