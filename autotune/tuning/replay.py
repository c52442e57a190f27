"""Judging a search without a GPU: the real search, answered from a recorded space on a simulated clock."""

import csv
import gzip
import heapq
import io
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from autotune.core.files import numbered_rows, read_text
from autotune.core.shapes import distance
from autotune.errors import InputError
from autotune.records import Candidate, Config, Shape, Status, Trial
from autotune.search.budget import Budget
from autotune.search.kernels import CACHED_S
from autotune.search.study import Experience, Search
from autotune.spaces.space import Space
from autotune.tuning.loop import SearchLoop
from autotune.tuning.warm_start import MOST_EXPERIENCES

VARIANT = "recorded"
_OUTCOME = ("status", "time_us", "compile_s")
# As measured on an H100: checking and timing a compiled config, and finding a kernel in Triton's cache.
_TIMING_S = 0.018
_CACHE_HIT_S = 0.01

Kernels = set[tuple[Any, ...]]


@dataclass(frozen=True, eq=False)
class Recorded:
    """A combination with no row is outside the space."""

    path: Path
    names: tuple[str, ...]
    trials: dict[tuple[Any, ...], Trial]

    @cached_property
    def space(self) -> Space:
        params = {name: {row[i] for row in self.trials} for i, name in enumerate(self.names)}
        # Sorted, so that the order of the rows tells a search nothing.
        ordered = {name: sorted(values, key=lambda v: (isinstance(v, str), v)) for name, values in params.items()}
        return Space(ordered, lambda config, shape: tuple(config.values()) in self.trials)

    @property
    def optimum_us(self) -> float:
        return min(trial.time_us for trial in self.trials.values() if trial.time_us)

    def trial_of(self, config: Config) -> Trial:
        return self.trials[tuple(config[name] for name in self.names)]

    def kernel_of(self, config: Config) -> tuple[Any, ...]:
        """Equal for configs that share one compile."""
        return tuple(config[name] for name in self._compiled_names)

    @cached_property
    def compile_seconds(self) -> dict[tuple[Any, ...], float]:
        """For each kernel, from an empty cache."""
        seconds: dict[tuple[Any, ...], float] = {}
        for trial in self.trials.values():
            kernel = self.kernel_of(trial.config)
            seconds[kernel] = max(seconds.get(kernel, 0), trial.compile_s)
        return seconds

    @cached_property
    def _compiled_names(self) -> list[str]:
        names = [name for column, name in enumerate(self.names) if not self._is_run_time(column)]
        return names or list(self.names)  # a file with one figure for all its rows says nothing of sharing

    def _is_run_time(self, column: int) -> bool:
        """Whether most sets of rows that differ only here repeat one figure, or have one compile and cache hits."""
        siblings = defaultdict(list)
        for row, trial in self.trials.items():
            siblings[row[:column] + row[column + 1 :]].append(trial.compile_s)
        sets = [sorted(seconds) for seconds in siblings.values() if len(seconds) > 1 and max(seconds) > CACHED_S]
        return sum(each[0] == each[-1] or each[len(each) // 2 - 1] <= CACHED_S for each in sets) > len(sets) * 2 / 3

    @property
    def family(self) -> tuple[str, frozenset[str]]:
        """Equal for files of one kernel: the task in the name, and the parameters."""
        return self.path.name.partition(".")[0].rpartition("-")[0], frozenset(self.names)

    @property
    def shape(self) -> Shape:
        """From a name such as mxfp4-64x7168x2048.csv.gz. A name that ends in a device has no dims."""
        last = self.path.name.partition(".")[0].rpartition("-")[2]
        sizes = last.split("x") if re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*)*", last) else []
        return Shape({f"dim{i}": int(size) for i, size in enumerate(sizes)})


@lru_cache(maxsize=1024)
def _value(cell: str) -> int | float | str:
    number = re.fullmatch(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?", cell)
    return cell if not number else float(cell) if number[2] else int(cell)


def read_recorded(path: Path) -> Recorded:
    rows = list(numbered_rows(read_text(path, gzipped=path.suffix == ".gz"), path))
    start = next((i for i, (_, cells) in enumerate(rows) if {"status", "time_us"} <= set(cells)), None)
    if start is None:
        raise InputError(f"{path} is not a recorded space: no header has the columns status and time_us")
    header = rows[start][1]
    names = tuple(name for name in header if name not in _OUTCOME)
    trials = {}
    for number, cells in rows[start + 1 :]:
        row = dict(zip(header, cells, strict=False))
        try:
            config, status = {name: _value(row.get(name, "")) for name in names}, Status(row.get("status", ""))
            time_us = float(row.get("time_us", "")) if status == Status.OK else None
            if len(cells) > len(header) or (time_us is not None and not 0 < time_us < math.inf):
                raise ValueError("it needs one cell for each column, and a positive time_us")
            if not 0 <= (compile_s := float(row.get("compile_s") or 0)) < math.inf:
                raise ValueError("compile_s must be a number of seconds")
        except ValueError as error:
            raise InputError(f"{path}, line {number}: bad row: {error}") from error
        trials[tuple(config.values())] = Trial(VARIANT, config, status, time_us, compile_s=compile_s)
    if not any(trial.time_us for trial in trials.values()):
        raise InputError(f"{path} has no row with the status ok")
    return Recorded(path, names, trials)


def recorded_bytes(trials: Sequence[Trial], compress: bool) -> bytes:
    """With several variants, the variant is a parameter, and one that a variant lacks is `none`."""
    several = len({trial.variant for trial in trials}) > 1
    names = list(dict.fromkeys(name for trial in trials for name in sorted(trial.config)))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["variant"] * several + [*names, *_OUTCOME])
    for trial in trials:
        outcome = [trial.status, trial.time_us, trial.compile_s]
        writer.writerow([trial.variant] * several + [*_cells(map(trial.config.get, names)), *outcome])
    return gzip.compress(text.getvalue().encode(), mtime=0) if compress else text.getvalue().encode()


def _cells(values: Iterable[Any]) -> list[Any]:
    return ["none" if value in (None, "") else int(value) if isinstance(value, bool) else value for value in values]


@dataclass(frozen=True)
class Rules:
    """How the searches of a replay run."""

    trials: int | None  # None: until the search stops by itself
    sampler: str = "default"
    in_flight: int = 1
    warm: bool = False  # a search knows the other files whole
    in_turn: bool = False  # a search knows the trials and has the kernels of the earlier files' searches


@dataclass(frozen=True)
class Replayed:
    """One file's searches. Counts and seconds are means over the seeds."""

    file: str
    ratio: float | None  # best found / optimum, geometric mean over the seeds; None if a seed found nothing valid
    worst_ratio: float | None
    ratios: list[float | None]
    trials: int
    compiles: int
    simulated_s: float  # until the search ended
    compile_s: float  # summed over the compile workers
    propose_ms: float  # processor time for each config


class SimulatedMachine:
    """Compile workers side by side and one device. A kernel is built once it has come back from a worker."""

    def __init__(self, recorded: Recorded, built: Kernels, capacity: int) -> None:
        self._recorded, self._built, self.capacity = recorded, built, capacity
        self._compiling: list[tuple[float, int, Trial]] = []
        self.now_s = self.compile_s = 0.0
        self.started = self.compiles = 0

    def submit(self, candidate: Candidate) -> None:
        kernel = self._recorded.kernel_of(candidate.config)
        seconds = self._recorded.compile_seconds[kernel]
        if kernel in self._built:
            seconds = min(seconds, _CACHE_HIT_S)
        else:
            self.compiles += 1
            self.compile_s += seconds
        trial = replace(self._recorded.trial_of(candidate.config), compile_s=seconds)
        heapq.heappush(self._compiling, (self.now_s + seconds, self.started, trial))
        self.started += 1

    def next_trials(self, wait_s: float | None = None) -> list[Trial]:
        compiled_at, _, trial = heapq.heappop(self._compiling)
        self._built.add(self._recorded.kernel_of(trial.config))
        self.now_s = max(self.now_s, compiled_at) + (0 if trial.status == Status.COMPILE_FAILED else _TIMING_S)
        return [trial]


@dataclass(frozen=True)
class _OneSearch:
    """One search of one file."""

    trials: list[Trial]
    machine: SimulatedMachine
    processor_s: float


def _related(recorded: Recorded, known: Mapping[Recorded, Sequence[Trial]]) -> list[Experience]:
    """The other files of the same task, as a store would offer them."""
    kin = [other for other in known if other.path != recorded.path and other.family == recorded.family]
    found = [Experience(distance(recorded.shape, other.shape), known[other]) for other in kin]
    return sorted((e for e in found if e.distance < math.inf), key=lambda e: e.distance)[:MOST_EXPERIENCES]


def _search(recorded: Recorded, rules: Rules, seed: int, related: Sequence[Experience], built: Kernels) -> _OneSearch:
    began = time.process_time()
    budget = Budget(rules.trials, None, on_gpu=True, is_warm=bool(related))
    search = Search({VARIANT: recorded.space}, recorded.shape, rules.sampler, seed, rules.trials)
    search.learn_from(related)
    machine, done = SimulatedMachine(recorded, built, rules.in_flight), dict[Candidate, Trial]()
    SearchLoop(machine, done, lambda trials: done.update({each.candidate: each for each in trials})).run(search, budget)
    return _OneSearch(list(done.values()), machine, time.process_time() - began)


def _search_each(files: Sequence[Recorded], rules: Rules, seed: int) -> list[_OneSearch]:
    known = {recorded: list(recorded.trials.values()) for recorded in files if rules.warm}
    built: dict[Any, Kernels] = {}
    runs = []
    for recorded in files:
        kernels = built.setdefault(recorded.family, set()) if rules.in_turn else set()
        runs.append(_search(recorded, rules, seed, _related(recorded, known), kernels))
        if rules.in_turn:
            known[recorded] = runs[-1].trials
    return runs


def _summary(recorded: Recorded, runs: Sequence[_OneSearch]) -> Replayed:
    ratios = [min(trial.time_us or math.inf for trial in run.trials) / recorded.optimum_us for run in runs]
    all_found = max(ratios) < math.inf
    return Replayed(
        str(recorded.path),
        ratio=statistics.geometric_mean(ratios) if all_found else None,
        worst_ratio=max(ratios) if all_found else None,
        ratios=[ratio if ratio < math.inf else None for ratio in ratios],
        trials=round(statistics.fmean(len(run.trials) for run in runs)),
        compiles=round(statistics.fmean(run.machine.compiles for run in runs)),
        simulated_s=statistics.fmean(run.machine.now_s for run in runs),
        compile_s=statistics.fmean(run.machine.compile_s for run in runs),
        propose_ms=sum(run.processor_s for run in runs) * 1e3 / sum(len(run.trials) for run in runs),
    )


def replay(files: Sequence[Recorded], rules: Rules, seeds: range) -> list[Replayed]:
    by_file = zip(*(_search_each(files, rules, seed) for seed in seeds), strict=True)
    return [_summary(recorded, runs) for recorded, runs in zip(files, by_file, strict=True)]
