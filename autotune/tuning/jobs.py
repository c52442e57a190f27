"""What a run was asked for, checked before anything is written."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.records import TIMINGS, UNTIMED, Candidate, Config, Series, Shape, Trial
from autotune.spaces.space import Space
from autotune.tasks.library import ToolchainOf, compiler_toolchain, current_toolchain
from autotune.tasks.source import source_of
from autotune.tasks.task import Task, Variant, is_wanted

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from autotune.workers.transport import Workload

SAMPLERS = ("default", "tpe", "random", "grid")


@dataclass(frozen=True)
class Settings:
    """The options of `tune` that hold for every job of a run."""

    trials: int | None = None
    seconds: float | None = None
    sampler: "str | BaseSampler" = "default"
    seed: int = 0
    timing: str = "cold"
    timeout: float | None = None
    retry_failed: bool = False
    recheck: bool = False  # races are short

    def __post_init__(self) -> None:
        for name in ("trials", "seconds", "timeout"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value}")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.timing not in TIMINGS:
            raise InputError(f"unknown timing {self.timing!r}: use {', '.join(TIMINGS)}")
        if self.sampler not in SAMPLERS:
            from optuna.samplers import BaseSampler

            if not isinstance(self.sampler, BaseSampler):
                raise InputError(f"unknown sampler {self.sampler!r}: use {', '.join(SAMPLERS)}, or an Optuna sampler")

    def require_timing_on(self, device: Device) -> None:
        if self.timing == "graph" and device.backend == "cpu":
            raise InputError("the timing mode graph needs a GPU; use cold or hot")


@dataclass(frozen=True)
class OwnList:
    """The configs that a kernel comes with. They come first, most must pass, and their best is the one to beat.

    next_listed: given the trials so far, those of them to try next.
    next_round: given the trials so far, the configs to try beyond the list. It stands in for the default sampler.
    has_majority: given the same, whether most of the list has passed.
    vouch: checks the race's winner further. Gives the configs that have now failed, or else the winner's evidence.
    until: the whole command's deadline. The list and the race may go on until then, past the job's share of the time.
    """

    configs: Sequence[Candidate]
    next_listed: Callable[[Mapping[Candidate, Trial]], Sequence[Candidate]]
    next_round: Callable[[Mapping[Candidate, Trial]], Sequence[Candidate]]
    has_majority: Callable[[Mapping[Candidate, Trial]], bool]
    vouch: Callable[[Candidate, Mapping[Candidate, Trial]], tuple[Sequence[Trial], Config | None]]
    until: float


@dataclass(frozen=True)
class Job:
    """One shape to tune: the variants that have a legal config for it, and where their results belong."""

    task: Task
    shape: Shape
    device: Device
    spaces: Mapping[str, Space]
    defaults: Sequence[Candidate]  # the first is the one to beat
    series: Mapping[str, Series]
    also: Sequence[Candidate] = ()  # tried and raced whatever the budget
    follows: Sequence[Shape] = ()  # searched just before it, and perhaps still without a winner
    is_thorough: bool = False  # a range is built on it
    searches: bool = True  # if not, only `also` is tried
    races: bool = True  # if not, the shape gets no winner
    entrants: Sequence[Candidate] | None = None  # if given, these are raced and no others
    most_trials: int | None = None  # whatever the settings allow
    own_list: OwnList | None = None
    times_anew: bool = False  # its stored times are of other inputs
    label: Shape | None = None  # shown in place of the shape

    def admits(self, candidate: Candidate) -> bool:
        space = self.spaces.get(candidate.variant)
        return space is not None and space.fit(candidate.config, self.shape) == candidate.config

    def screen_series(self, variant: str) -> Series:
        toolchain = compiler_toolchain(self.task.variant(variant).all_libraries)
        return replace(self.series[variant], timing=UNTIMED, toolchain=toolchain)


@dataclass(frozen=True)
class ReadyJob:
    """A job whose inputs are known to fit the device.

    peak_bytes: as `DevicePool.preview` gave them.
    share: of the time that is left when it starts.
    """

    job: Job
    workload: "Workload"
    peak_bytes: int
    share: float
    afterwards: Callable[[], None] | None = None  # called in its thread once it has ended


def choose_variants(
    task: Task, device: Device, names: Sequence[str], lossy: bool | None, unavailable: Mapping[str, str] | None = None
) -> tuple[list[Variant], dict[str, str]]:
    """The variants to tune, and why each of the others is left out. `unavailable` is an Environment's."""
    chosen, left_out = [], {}
    for variant in map(task.variant, dict.fromkeys(names)) if names else task.variants:
        reason = variant.why_unavailable(device) if unavailable is None else unavailable.get(variant.name)
        if not reason and not is_wanted(variant.lossy, variant.opt_in, bool(names), lossy):
            reason = "lossy variants are barred" if variant.lossy and lossy is False else "opt-in: name it to tune it"
        if reason and names:
            raise InputError(f"variant {variant.name} is unavailable on {device}: {reason}")
        if reason:
            left_out[variant.name] = reason
        else:
            chosen.append(variant)
    if not chosen:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
        raise InputError(f"no variant of task {task.name} is available on {device} ({reasons})")
    return chosen, left_out


def make_job(
    task: Task,
    shape: Shape,
    device: Device,
    variants: Iterable[Variant],
    timing: str,
    toolchain_of: ToolchainOf = current_toolchain,
) -> Job:
    spaces, defaults, series = {}, [], {}
    for variant in variants:
        space = variant.space_for(device).for_shape(shape)
        if (default := space.default_config(shape)) is not None:
            source, name = source_of(task, variant), variant.name
            toolchain = toolchain_of(variant.all_libraries)
            spaces[name] = space
            defaults.append(Candidate(name, default))
            series[name] = Series(task.name, shape, device.key, timing, name, source=source, toolchain=toolchain)
    return Job(task, shape, device, spaces, defaults, series)


def require_room(task: Task, shape: Shape, device: Device) -> None:
    import psutil

    memory = device.memory_bytes or psutil.virtual_memory().total
    if task.footprint and (needed := task.footprint(shape)) > memory:
        raise InputError(
            f"shape {shape} does not fit {device}: it needs about {needed / 2**30:,.0f} GiB of {memory / 2**30:,.0f}"
        )


def as_shapes(task: Task, given: Any) -> list[Shape]:
    """One shape in any form, a list of shapes, or the name of one of the task's lists."""
    if isinstance(given, str) and given in task.shape_sets:
        given = task.shape_sets[given]
    several = isinstance(given, list | tuple) and any(not _is_one_value(item) for item in given)
    several = several or (isinstance(given, list) and len(task.dims) == 1)
    return list(dict.fromkeys(map(task.shape, given if several else [given])))


def _is_one_value(item: Any) -> bool:
    if isinstance(item, str):
        return item.isdecimal() or item.isidentifier()
    return not isinstance(item, Sequence | Mapping)
