"""What a run reports: its progress to an Observer, and its result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.core.devices import Device
from autotune.core.shapes import Piece, ShapeRange, parse_shape
from autotune.errors import InputError
from autotune.records import Shape, Status, Trial, Winner

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True)
class ShapeResult:
    """What a run made of one shape."""

    shape: Shape
    winners: Sequence[Winner]  # one for each variant with a valid config, best first
    trials: Sequence[Trial]  # those of earlier runs too
    new_trials: int
    ended: str  # why the search stopped

    @property
    def winner(self) -> Winner | None:
        return self.winners[0] if self.winners else None

    @property
    def failures(self) -> Counter[Status]:
        return Counter(trial.status for trial in self.trials if trial.status != Status.OK)


@dataclass(frozen=True)
class RangeResult:
    """What a run made of one range of sizes."""

    span: ShapeRange
    pieces: Sequence[Piece]  # its intervals in order, each with its first choice
    new_trials: int  # beside those of its searched shapes
    unsound: Sequence[tuple[Shape, Trial]]  # configs that passed their search, and then failed at another size
    is_covered: bool  # whether each size that was timed lies in an interval


@dataclass(frozen=True)
class RunResult:
    """What `tune` returns."""

    task: str
    device: Device
    timing: str
    store: Path
    shapes: Sequence[ShapeResult]
    left_out: Mapping[str, str] = field(default_factory=dict)
    others: Sequence["RunResult"] = ()  # for the unlike devices or toolchains among those that were asked for
    ranges: Sequence[RangeResult] = ()  # the sizes at which they were searched are among `shapes`

    @property
    def succeeded(self) -> bool:
        runs = (self, *self.others)
        return all(r.winner for run in runs for r in run.shapes) and all(
            r.is_covered for run in runs for r in run.ranges
        )

    def study(self, shape: Any = None, storage: Any = None, name: str | None = None) -> "optuna.Study":
        """One shape's trials as an Optuna study. Its values are in µs, and its failures have the state FAIL.

        shape: needed if the run had several.
        storage: such as "sqlite:///optuna.db", which `optuna-dashboard` reads. By default, memory.
        """
        from autotune.core.optuna_study import study_of

        wanted = None if shape is None else parse_shape(shape, list(self.shapes[0].shape))
        found = [result for result in self.shapes if wanted is None or result.shape == wanted]
        if len(found) != 1:
            raise InputError(f"give one of the run's shapes: {'; '.join(str(result.shape) for result in self.shapes)}")
        return study_of(found[0].trials, name or f"{self.task} {found[0].shape} on {self.device.key}", storage)


class Observer:
    """Told how a run is going. This one ignores it."""

    def run_started(self, device: Device, left_out: Mapping[str, str]) -> None: ...

    def shape_started(self, shape: Shape, earlier: Sequence[Trial], most_trials: int | None) -> None: ...

    def trial_finished(self, trial: Trial) -> None: ...

    def race_started(self) -> None: ...

    def range_refined(self, span: ShapeRange, new_trials: int) -> None:
        """After each round of timing a range's best configs at more of its sizes."""

    def buckets_refined(self, stage: str, new_trials: int) -> None:
        """After each stage that follows the searches of sizes in buckets."""

    def part_started(self, name: str, done: int, count: int, seconds_left: float) -> None:
        """Where a run has parts, such as a model's layers. The time is an estimate, and infinite if there is none."""

    def warned(self, message: str) -> None: ...
