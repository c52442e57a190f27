"""Spreading one workload's search over the pipelines of one kind, and racing on one of them."""

import queue
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from autotune.measure.drift import Drift, SlowStarts
from autotune.records import RACE_SAMPLES, Candidate, Reading, Revised, Status, Trial, Unjudged
from autotune.workers.device_pool import DevicePool
from autotune.workers.pipeline import Pipeline, PipelineLost, Report
from autotune.workers.transport import Workload

_LONGEST_WAIT_S = 0.1
_MOST_LOSSES = 3  # of pipelines that held one config


class Dispatcher:
    """`earlier` holds the trials that the store already has. Drift is followed only for a search that `races`."""

    def __init__(
        self,
        devices: DevicePool,
        workload: Workload,
        earlier: Iterable[Trial] = (),
        races: bool = True,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._devices, self._workload, self._races = devices, workload, races
        self._warn = warn
        self._trials = {trial.candidate: trial for trial in earlier}
        self._drift = Drift(self._trials.values())
        self._starts = SlowStarts()
        self._given: dict[Pipeline, list[Candidate]] = {}
        self._reports: queue.Queue[tuple[Pipeline, Report | Exception]] = queue.Queue()
        self._ready: list[Trial] = []
        self._losses: Counter[Candidate] = Counter()
        self._overheads_s: deque[float] = deque(maxlen=15)  # of trials, beside their samples
        self._racing_on: Pipeline | None = None
        self._enlisted()

    def _post(self, pipeline: Pipeline, report: Report | Exception) -> None:
        self._reports.put((pipeline, report))

    def _enlisted(self) -> list[Pipeline]:
        """The pipelines of this search, which those that have come since its start now join."""
        devices = self._devices
        while (new := [each for each in devices.pipelines() if each not in self._given]) or not self._given:
            known = list(self._trials.values())
            opening = [each.open(self._workload, known, partial(self._post, each)) for each in new]
            for pipeline, opened in zip(new, opening, strict=True):
                try:
                    opened.result()
                    self._given[pipeline] = []
                except PipelineLost:
                    devices.lost.add(pipeline)
        return [pipeline for pipeline in self._given if pipeline not in devices.lost]

    @property
    def capacity(self) -> int:
        return sum(pipeline.capacity for pipeline in self._enlisted())

    def submit(self, candidate: Candidate) -> None:
        pipeline = min(self._enlisted(), key=lambda each: len(self._given[each]) / each.capacity)
        self._given[pipeline].append(candidate)
        pipeline.submit(self._workload, candidate)

    def next_trials(self, wait_s: float | None = None) -> list[Trial]:
        """The trials that have finished, and revisions of earlier ones. Empty if none comes soon."""
        self._devices.require_running()
        wait_s = _LONGEST_WAIT_S if wait_s is None else min(wait_s, _LONGEST_WAIT_S)
        while True:
            try:
                pipeline, report = self._reports.get(timeout=0 if self._ready else wait_s)
            except queue.Empty:
                return self._hand_over()
            if isinstance(report, PipelineLost):
                self._hand_on(pipeline)
            elif isinstance(report, Exception):
                raise report
            else:
                for message in report.warnings:
                    self._warn(message)
                for trial in report.trials:
                    self._take(pipeline, trial, report.seconds)
                self._starts.add(pipeline, report.trials[-1], report.age_s)

    def _hand_over(self) -> list[Trial]:
        found, self._ready = self._ready, []
        return found

    def _take(self, pipeline: Pipeline, trial: Trial, seconds: float = 0.0) -> None:
        if isinstance(trial, Reading):
            self._drift.add_reading(pipeline, trial)
            return
        self._ready.append(_stamped(trial))
        if isinstance(trial, Revised):
            self._drift.forget(trial.candidate)
        else:
            self._given[pipeline].remove(trial.candidate)
        if not isinstance(trial, Unjudged):
            self._trials[trial.candidate] = trial
        if trial.samples_us:
            self._overheads_s.append(seconds - sum(trial.samples_us) / 1e6)
        if self._races and self._drift.add_trial(pipeline, trial) and self._drift.yardstick:
            pipeline.gauge(self._workload, self._drift.yardstick)

    def _hand_on(self, lost: Pipeline) -> None:
        self._devices.lost.add(lost)
        for candidate in self._given.pop(lost, []):
            self._losses[candidate] += 1
            if self._losses[candidate] < _MOST_LOSSES:
                self.submit(candidate)
            else:
                error = f"{_MOST_LOSSES} workers were lost while they held it"
                self._ready.append(Unjudged(candidate.variant, candidate.config, Status.RUN_FAILED, error=error))

    def round_seconds(self, trial: Trial) -> float:
        """About how long measuring this config once more would take."""
        samples = min(len(trial.samples_us), RACE_SAMPLES)
        return statistics.median(self._overheads_s or [0]) + samples * (trial.time_us or 0) / 1e6

    def abandon(self, hurry: bool = False) -> list[Trial]:
        """End the search, and return the trials that had finished."""
        for pipeline in self._given:
            pipeline.abandon(self._workload, hurry)
        return self._take_reports(Trial)

    def revisions(self) -> list[Trial]:
        """What has come to light since the search ended."""
        return self._take_reports(Revised)

    def _take_reports(self, wanted: type[Trial]) -> list[Trial]:
        while not self._reports.empty():
            pipeline, report = self._reports.get()
            for trial in report.trials if isinstance(report, Report) else ():
                if isinstance(trial, wanted):
                    self._take(pipeline, trial)
        return self._hand_over()

    def contenders(self, read_again: bool) -> list[Candidate]:
        """Configs that deserve a place in the race, since the machine may have been slow when they were timed."""
        drift, racer = self._drift, self._racer()
        if read_again:
            self._starts.time_again(self._trials, self._time_again)
            if drift.yardstick and drift.has_unread(racer) and (reading := self._time_again(drift.yardstick)).time_us:
                drift.add_reading(racer, reading)
        return [*drift.contenders(), *self._starts.contenders(self._trials)]

    def _time_again(self, candidate: Candidate) -> Trial:
        trial = self.measure(candidate)
        if trial.status != Status.OK:
            self._take(self._racer(), Revised.of(trial))
        return trial

    def _racer(self) -> Pipeline:
        if self._racing_on is None or self._racing_on in self._devices.lost:
            self._racing_on = self._enlisted()[0]
        return self._racing_on

    def measure(self, candidate: Candidate, race_round: int | None = None) -> Trial:
        """Check and time one config now, always on the same device. After PipelineLost, a race must start again."""
        self._devices.require_running()
        if isinstance(known := self._trials.get(candidate), Revised):
            return known
        racer = self._racer()
        try:
            *revised, trial = racer.measure(self._workload, candidate, race_round).trials
        except PipelineLost:
            self._devices.lost.add(racer)
            raise
        for each in revised:
            self._take(racer, each)
        return _stamped(trial)

    def close(self) -> None:
        for pipeline in self._given:
            pipeline.release(self._workload)


def _stamped(trial: Trial) -> Trial:
    """By the coordinator's clock, since results are ordered by it and a worker's may differ."""
    return replace(trial, created_at=time.time())
