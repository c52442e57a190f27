"""Which configs are known to be wrong, or to fault, at a shape. Standard library only."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from autotune.core.devices import Device
from autotune.db.location import StorePath
from autotune.db.task_results import results_of
from autotune.errors import Cause
from autotune.records import Config, Origin, Series, Shape, Status, Trial, encode_config
from autotune.serve.staleness import toolchain_differs
from autotune.spaces.space import Space
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.source import Source, fingerprints_of, has_changed
from autotune.tasks.task import Task

StatedSource = str | Fingerprint | None  # a stored source, or today's code


class Verdict(NamedTuple):
    """A stored trial, with the conditions that it ran under."""

    series: Series
    trial: Trial

    def __str__(self) -> str:
        reason = self.trial.error.partition("\n")[0][:200]
        where = f"{self.trial.status} at {self.series.shape} under {self.series.timing} timing"
        return f"{where} ({reason})" if reason else where


def is_fault(trial: Trial) -> bool:
    """Whether a failure speaks against the config in every timing mode, whatever else it has passed."""
    is_circumstance = trial.cause in (Cause.NO_MEMORY, Cause.NOT_CAPTURABLE)
    return trial.status == Status.WRONG_RESULT or (trial.status == Status.RUN_FAILED and not is_circumstance)


def standing_failure(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Of the verdicts on one config under like conditions. A fault stands until the config is retried and passes."""
    passes = [trial for _, trial in verdicts if trial.status == Status.OK]
    retried_at = max((trial.created_at for trial in passes if trial.cause == Cause.RETRIED), default=-1)
    failures = (each for each in verdicts if each.trial.status != Status.OK and each.trial.created_at > retried_at)
    return next((each for each in failures if is_fault(each.trial) or not passes), None)


class KnownFailures:
    """The failures of one task, on a device and on the other models of its family.

    Only failures of the same code count. That is the variant's code where the Task is at hand; else the code of the
    `source` that a method is given; with neither, any code.
    """

    def __init__(self, task: Task | str, device: Device, db: StorePath = None) -> None:
        self._task = task if isinstance(task, Task) else None
        self._device = device
        self._stores = results_of(db, task.name if isinstance(task, Task) else task)
        self._read: dict[Shape, list[Verdict]] = {}
        self._judged: dict[tuple[Any, ...], dict[str, Verdict]] = {}
        self._has_read_all = False

    def why(
        self, variant: str, config: Config, shape: Shape, source: StatedSource = None, space: Space | None = None
    ) -> Verdict | None:
        """The failure that bars a config, if any. With its `space`, that of a config which runs the same counts too."""
        failed = self.at(variant, shape, source)
        if (found := failed.get(encode_config(config))) or not (space and failed):
            return found
        identity = space.identity(config, shape)
        fitting = (each for each in failed.values() if space.fit(each.trial.config, shape) == each.trial.config)
        return next((each for each in fitting if space.identity(each.trial.config, shape) == identity), None)

    def at(self, variant: str, shape: Shape, source: StatedSource = None) -> dict[str, Verdict]:
        """The barred configs, by their `encode_config` text."""
        if shape not in self._read:
            self._read[shape] = [] if self._has_read_all else list(self._verdicts(shape.key))
        if (key := (variant, shape, source)) not in self._judged:
            self._judged[key] = self._judge([v for v in self._read[shape] if v.series.variant == variant], source)
        return self._judged[key]

    def everywhere(self, variant: str, source: StatedSource = None) -> dict[Shape, dict[str, Verdict]]:
        """`at` for every shape where something is barred."""
        if not self._has_read_all:
            self._read, self._has_read_all = {}, True
            for verdict in self._verdicts(None):
                self._read.setdefault(verdict.series.shape, []).append(verdict)
        return {shape: failed for shape in list(self._read) if (failed := self.at(variant, shape, source))}

    def _verdicts(self, shape_key: str | None) -> Iterable[Verdict]:
        found = (pair for stored in self._stores for pair in stored.disputed(self._device.family, shape_key))
        return (Verdict(*pair) for pair in found if pair[1].cause != Cause.NOT_CAPTURABLE)

    def _judge(self, verdicts: Iterable[Verdict], source: StatedSource) -> dict[str, Verdict]:
        """The verdicts under the conditions nearest to ours decide, so a pass here overrules a failure elsewhere."""
        groups: dict[tuple[str, Origin], dict[tuple[Any, ...], list[Verdict]]] = defaultdict(lambda: defaultdict(list))
        conditions: dict[tuple[Series, bool | None], tuple[Any, ...] | None] = {}
        for verdict in verdicts:
            series, trial = verdict
            if (place := (series, trial.migrated)) not in conditions:
                conditions[place] = self._conditions(*place, source)
            says_something = trial.status == Status.OK or is_fault(trial) or not toolchain_differs(series, self._task)
            if (key := conditions[place]) and says_something:
                groups[trial.candidate.key, series.origin][key].append(verdict)
        failed = {}
        for (config, _), group in groups.items():
            nearest = max(group, key=lambda key: (key[0], max(each.trial.created_at for each in group[key])))
            if failure := standing_failure(group[nearest]):
                failed[config] = failure
        return failed

    def _conditions(self, series: Series, migrated: bool | None, source: StatedSource) -> tuple[Any, ...] | None:
        """How near they are to ours, and then what tells them apart. None for a series of other code."""
        theirs, variant = Source.parse(series.source), self._task and self._task.find_variant(series.variant)
        given = list(map(Fingerprint, source.split("/"))) if isinstance(source, str) else [source] if source else []
        today = fingerprints_of(self._task, variant) if self._task and variant else given
        if series.source and has_changed(series.source, migrated, today, parts=1):  # a leaderboard may name no code
            return None
        same_check = bool(today) and [part.digest for part in today[1:2]] == series.source.split("/")[1:2]
        differs = toolchain_differs(series, self._task)
        nearness = same_check, not differs, series.device == self._device.key
        return nearness, theirs.of_trials, series.device, "" if differs is False else series.toolchain
