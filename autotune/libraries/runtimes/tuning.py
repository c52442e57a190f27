"""Tuning the runtimes' layers, one after another, each as a line of buckets."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, runnable_devices
from autotune.errors import InputError
from autotune.libraries.runtimes.file_rows import rows_in_use
from autotune.libraries.runtimes.launching import own_steps
from autotune.libraries.runtimes.layers import AS_IS, SIZE, VARIANT, Layer
from autotune.libraries.runtimes.nearest_keys import config_at, steps_of
from autotune.libraries.runtimes.problems import bytes_needed
from autotune.libraries.runtimes.tasks import why_absent
from autotune.libraries.runtimes.tuned import LayerEvidence
from autotune.plan import Observer
from autotune.records import Candidate, Config, Winner
from autotune.tasks.load import load_task
from autotune.tasks.task import Task
from autotune.tuning.buckets import Bucket, BucketedLine, BucketRun, buckets_of
from autotune.tuning.jobs import Job, Settings, make_job, require_room
from autotune.tuning.running import Run

KEYS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)  # of the runtimes' own files
MOST_TOKENS = 1 << 17
_CHECKED_TO = 8192  # a server's usual limit on the tokens of one step
_MOST_SEQUENCES = 1024
_MOST_STATE_BYTES = 8 << 30  # with the copies that checking makes
_EFFORT = {"ssm": 1, "gemm": 2, "moe": 6}  # of a layer, against the others
Sizes = tuple[int, int] | None  # the first and the last; None for all


def _last_size(layer: Layer) -> int:
    if layer.kind != "ssm":
        return _CHECKED_TO
    fitting = (key for key in KEYS if key <= _MOST_SEQUENCES and bytes_needed(layer.at(key)) <= _MOST_STATE_BYTES)
    return max(fitting, default=1)


def ours_to_tune(buckets: Sequence[Bucket], layer: Layer, device: Device) -> list[Bucket]:
    """A vLLM server may run the second GEMM by TMA, which the function that is timed here never does."""
    rows = rows_in_use(layer, device, down=True) if layer.task == "vllm_moe" else {}
    spans = itertools.pairwise([*(steps := steps_of(rows) if rows else {}), MOST_TOKENS + 1])
    theirs = [(low, end) for low, end in spans if steps[low].get("USE_TMA")]
    return [each for each in buckets if not any(low <= each.high and each.low < end for low, end in theirs)]


class LayerLine(BucketedLine):
    """A bucket ends at a key of the runtimes' files, and is timed there. remark: why the layer is not tuned."""

    dim = SIZE
    most_searched, short_search = 6, 32  # a server spends hours at each size

    def __init__(self, layer: Layer, sizes: Sizes, task: Task, run: Run) -> None:
        super().__init__()
        self.layer, self.device, self.remark = layer, run.devices.device, ""
        self._task, self._run, self._is_whole = task, run, sizes is None
        self._jobs: dict[int, Job] = {}
        self._own: Sequence[tuple[int, Config]] = ()
        low, high = sizes or (1, _last_size(layer))
        timed = [key for key in KEYS if low <= key <= high] + [high] * (not self._is_whole)
        bounds = [*KEYS, *(1 << power for power in range(MOST_TOKENS.bit_length()))]
        buckets = buckets_of(dict.fromkeys(timed, 1), bounds, low, high, {"tile": 16})
        self.buckets, self._last = ours_to_tune(buckets, layer, self.device), high
        if len(self.buckets) < len(buckets):
            self.errors.append("vLLM's _down file gives them a kernel of their own, which was tuned with its configs")

    def ask_the_runtime(self) -> None:
        try:
            require_room(self._task, self.layer.at(self._last), self.device)
        except InputError as error:
            self.remark = str(error)
            return
        question = partial(own_steps, self.layer, max(self._last, _CHECKED_TO))
        self._own = self._run.devices.ask(question, f"the lookup of {self.layer.task} fails here")

    def job_at(self, size: int) -> Job:
        if size not in self._jobs:
            task, environment, timing = self._task, self._run.devices.environment, self._run.settings.timing
            job = make_job(task, self.layer.at(size), self.device, task.variants, timing, environment.toolchain)
            own, space = config_at(self._own, size), job.spaces[VARIANT]
            # With its values in it, the runtime's choice is timed anew once a file has changed it.
            listed = {name: own.get(name, values[0]) for name, values in space.params.items()}
            as_is, ours = (space.fit(listed | {AS_IS: each}, job.shape) for each in (True, False))
            also = [Candidate(VARIANT, ours)] if ours else []
            self._jobs[size] = replace(job, defaults=[Candidate(VARIANT, as_is or {})], also=also)
        return self._jobs[size]

    def earlier(self, bucket: Bucket) -> Sequence[Winner]:
        ours = self.job_at(bucket.timed).series[VARIANT]
        return [each for each in self._run.store.winners(ours.task, ours.device, ours.shape.key) if each.series == ours]

    def evidence(self, bucket: Bucket, cleared: Sequence[Candidate]) -> Config:
        return LayerEvidence(self._own, self._is_whole and bucket.high == self._last).as_stored()


@dataclass(frozen=True)
class LayersResult:
    """What tuning some layers gave, on each kind of device."""

    timing: str
    store: Path
    lines: list[LayerLine] = field(default_factory=list)

    @property
    def succeeded(self) -> bool:
        return bool(self.lines) and not any(line.remark for line in self.lines)


def tune_layers(
    layers: Mapping[Layer, Sequence[Sizes]], settings: Settings, device: Any, store: Path, observer: Observer
) -> LayersResult:
    """A layer's winners are stored before the next is begun. The quickest kinds go first, to learn the pace from."""
    deadline = time.monotonic() + (settings.seconds or math.inf)
    names = dict.fromkeys(layer.task for layer in layers)
    for why in filter(None, map(why_absent, names)):
        raise InputError(why)
    tasks = {name: load_task(name) for name in names}
    wanted = [
        (layer, sizes) for layer in sorted(layers, key=lambda each: _EFFORT[each.kind]) for sizes in layers[layer]
    ]
    for layer, sizes in wanted:
        tasks[layer.task].shape(layer.at(last := sizes[1] if sizes else 1))
        if last > MOST_TOKENS:
            raise InputError(f"{SIZE} can be at most {MOST_TOKENS}, not {last}")
    result = LayersResult(settings.timing, store)
    with closing(Run(settings, store, observer)) as run:
        run.start(list(tasks.values()), runnable_devices(device), None)
        run.prepare()
        for environment in run.kinds():
            observer.run_started(environment.device, {})
            lines = [LayerLine(layer, sizes, tasks[layer.task], run) for layer, sizes in wanted]
            for line in lines:
                line.ask_the_runtime()
            until = time.monotonic() + (deadline - time.monotonic()) / (1 + run.devices.kinds_left())
            for line, line_deadline in _in_turn([line for line in lines if not line.remark], until, observer):
                BucketRun(run, line_deadline).tune([line], 1)
                if not any(bucket.winner for bucket in line.buckets):
                    line.remark = line.errors[0] if line.errors else "time ran out"
            result.lines.extend(lines)
    return result


def _in_turn(lines: Sequence[LayerLine], deadline: float, observer: Observer) -> Iterator[tuple[LayerLine, float]]:
    """Each with its own deadline."""
    started, efforts = time.monotonic(), [_EFFORT[line.layer.kind] * (1 + len(line.buckets)) for line in lines]
    for done, line in enumerate(lines):
        now, left = time.monotonic(), sum(efforts[done:])
        expected = (now - started) * left / sum(efforts[:done]) if done else math.inf
        observer.part_started(str(line.layer), done, len(lines), min(expected, max(0, deadline - now)))
        yield line, now + max(0, deadline - now) * efforts[done] / left
