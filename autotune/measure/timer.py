"""The three timing modes: `cold` (one call after a cache flush), `hot` (one call after another), and `graph`.

Every call, or replay of a graph, is followed by `observe(output)`, off the clock.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from autotune.errors import Cause, CircumstanceError, cause_of, summarise

Call = Callable[[], Any]
Observe = Callable[[Any], None]

_GPU_FLUSH_BYTES = 512 << 20  # twice the MI355X's last-level cache, which torch does not report
_CPU_FLUSH_BYTES = 64 << 20
_TIMED_FLUSHES = 6
_CYCLES_PER_S = 2e9
_USUAL_LEAD = 1.5  # times the quickest launch
_LEAD_GROWTH = 4
_LONGEST_LEAD_S = 0.008, 0.064  # for quick launches, and for the slowest
_CALLS_PER_GRAPH = 10


@dataclass
class Pace:
    """What has been learned about launching one callable."""

    mutates: bool = False  # then no call may follow another before that one is observed
    synchronises: bool = False
    _launch_s: float = math.inf  # the least, since a busy host delays some
    _misses: int = 0  # in a row

    @property
    def _longest_lead_s(self) -> float:
        least, most = _LONGEST_LEAD_S
        return min(most, max(least, _LEAD_GROWTH * self._launch_s))

    @property
    def lead_s(self) -> float:
        """How long the device should be held up before the next call, so that the host gets ahead of it."""
        if self.synchronises or self._launch_s == math.inf:
            return 0
        return min(self._longest_lead_s, _USUAL_LEAD * self._launch_s * _LEAD_GROWTH**self._misses)

    def note(self, launch_s: float, was_ahead: bool) -> None:
        """A call that is late whatever its lead must be waiting for the device."""
        self.synchronises |= not was_ahead and self.lead_s == self._longest_lead_s
        self._misses = 0 if was_ahead else self._misses + 1
        self._launch_s = min(self._launch_s, launch_s)


class CpuTimer:
    """The host's clock around one call."""

    def __init__(self, mode: str) -> None:
        self._flush = torch.zeros(_CPU_FLUSH_BYTES // 8, dtype=torch.int64) if mode == "cold" else None

    def wait(self) -> None:
        """A call on the CPU has ended when it returns."""

    def sample_us(self, call: Call, observe: Observe, count: int, pace: Pace) -> list[float]:
        samples = []
        for _ in range(count):
            if self._flush is not None:
                self._flush.add_(1)  # a plain fill would bypass the cache
            started = time.perf_counter_ns()
            output = call()
            samples.append((time.perf_counter_ns() - started) / 1e3)
            observe(output)
        return samples


class GpuTimer:
    """Events around one call. A Python launch outlasts a small kernel, so the host must be ahead of the device."""

    def __init__(self, mode: str, device: torch.device) -> None:
        self._mode = mode
        self._flush = torch.empty(_GPU_FLUSH_BYTES // 4, dtype=torch.int32, device=device) if mode == "cold" else None

    def wait(self) -> None:
        torch.cuda.synchronize()

    @cached_property
    def _flush_s(self) -> float:
        """While it flushes the device is held up too, and so it need sleep that much less."""
        if self._flush is None:
            return 0
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_FLUSHES)]
        for event in events:
            self._flush.zero_()
            event.record()
        torch.cuda.synchronize()
        return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3

    def sample_us(self, call: Call, observe: Observe, count: int, pace: Pace) -> list[float]:
        if self._mode != "graph":
            return self._eager_us(call, observe, count, pace)
        self._eager_us(call, observe, 1, pace)
        if pace.synchronises:
            raise CircumstanceError("it waits for the device, so it can't be captured in a graph", Cause.NOT_CAPTURABLE)
        graph, calls = torch.cuda.CUDAGraph(), 1 if pace.mutates else _CALLS_PER_GRAPH
        try:
            with torch.cuda.graph(graph):
                for _ in range(calls):
                    output = call()
        except Exception as error:  # no kernel runs during a capture, so this is no fault of one
            message = f"it can't be captured in a graph: {summarise(error)}"
            raise CircumstanceError(message, cause_of(error) or Cause.NOT_CAPTURABLE) from error

        def replay() -> Any:
            graph.replay()
            return output

        return [sample / calls for sample in self._eager_us(replay, observe, count, Pace())]

    def _eager_us(self, call: Call, observe: Observe, count: int, pace: Pace) -> list[float]:
        events: list[tuple[Any, Any]] = []
        stream = torch.cuda.current_stream()
        while len(events) < count:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            if (sleep_s := pace.lead_s - self._flush_s) > 0:
                torch.cuda._sleep(int(sleep_s * _CYCLES_PER_S))
            started = time.perf_counter()
            if self._flush is not None:
                self._flush.zero_()
            if pace.synchronises:
                torch.cuda.synchronize()  # its host time can't be hidden, so all of it is counted
            start.record(stream)
            output = call()
            end.record(stream)
            counts = pace.synchronises or not start.query()
            pace.note(time.perf_counter() - started, was_ahead=counts)
            if counts:
                events.append((start, end))
            observe(output)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]


def make_timer(mode: str, device: torch.device) -> CpuTimer | GpuTimer:
    return CpuTimer(mode) if device.type == "cpu" else GpuTimer(mode, device)
