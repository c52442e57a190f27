"""Chooses the next configs to submit, for someone whose only GPU is the leaderboard's."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.core.devices import Device
from autotune.db.store import Store
from autotune.leaderboard.evidence import Evidence, cells_of
from autotune.leaderboard.opening import Opened
from autotune.leaderboard.submission import Cell
from autotune.leaderboard.vetting import MOST_OBJECTIONS, Objection, Vetter
from autotune.records import Candidate, Config, Shape, Status, Trial
from autotune.search.study import Search
from autotune.tasks.task import Task
from autotune.tuning.jobs import Job, make_job
from autotune.tuning.screen import Screener
from autotune.tuning.warm_start import seeds_for


@dataclass(frozen=True)
class Suggestion:
    """The config to submit for one shape, with a note on whether it compiles or why there is none."""

    shape: Shape
    config: Config | None  # None where the file's own stays
    remark: str


class Suggester:
    """Collects the edits that give each shape an untried config, using the results that have been imported.

    Shapes take turns, and a value that one has chosen stays for the others that share it. Nothing is stored as tried
    until its result is imported, so asking twice gives the same file.
    """

    def __init__(
        self, opened: Opened, task: Task, device: Device, store: Store, seed: int, screener: Screener | None
    ) -> None:
        self._submission, self._task, self._device, self._seed = opened.submission, task, device, seed
        self._evidence = Evidence(opened.submission, store, device, "cold")
        self._vetter = Vetter(opened, task, device, self._evidence, screener)

    @property
    def edits(self) -> dict[Cell, Any]:
        return self._vetter.edits

    def suggest(self, shapes: Sequence[Shape]) -> list[Suggestion]:
        submission, remarks = self._submission, dict[Shape, str]()
        for shape in shapes:
            cells = cells_of(submission, shape)
            if not cells:
                remarks[shape] = "the file has no parameter for this shape"
            elif not cells <= self.edits.keys():
                remarks[shape] = self._choose(shape, shapes)
        suggestions = []
        for shape in dict.fromkeys([*shapes, *submission.findings.own]):
            config = submission.config_after(self.edits, shape)
            if config != submission.current(shape):
                suggestions.append(Suggestion(shape, config, self._vetter.remark(shape, config, shape in shapes)))
            elif shape in shapes:
                suggestions.append(Suggestion(shape, None, remarks.get(shape) or "what it shares has stayed"))
        return suggestions

    def _job(self, shape: Shape) -> Job:
        return make_job(self._task, shape, self._device, self._task.variants, "cold")

    def _choose(self, shape: Shape, shapes: Sequence[Shape]) -> str:
        """Add an untried config's edits, or say why there is none."""
        submission, job = self._submission, self._job(shape)
        (name,) = job.spaces
        cells = cells_of(submission, shape)
        history = _history(self._evidence, [other for other in shapes if cells_of(submission, other) == cells])
        search = Search(job.spaces, shape, seed=(self._seed * 1009 + len(history)) % 2**32)
        for trial in history:
            search.remember(replace(trial, variant=name))
        own = job.defaults[0]
        search.try_first([own])
        if search.is_new(own):  # the user has this one already
            search.ask()
        search.try_first(seeds_for(job))
        tried, rejected = [own.config, *(trial.config for trial in history)], Counter[Objection]()
        while all(rejected[why] < most for why, most in MOST_OBJECTIONS.items()) and (candidate := search.ask()):
            config = submission.config_after(self.edits, shape, candidate.config)
            edits = self.edits | submission.edits(config, shape)
            why = Objection.NOT_NEW if config in tried else self._vetter.objection(edits, shape, shapes)
            if why is None:
                self._vetter.accept(edits)
                return ""
            tried.append(config)
            rejected[why] += 1
            search.tell(Trial(name, candidate.config, Status.COMPILE_FAILED))
        return next((why for why in Objection if rejected[why]), Objection.NOT_NEW).value


def _history(evidence: Evidence, siblings: Sequence[Shape]) -> list[Trial]:
    """Past trials for shapes that share a config, as the geometric mean of times relative to each shape's best."""
    by_config: dict[Candidate, list[float | None]] = {}
    for shape in siblings:
        verdicts = list(evidence.verdicts(shape))
        best = min((trial.time_us for trial in verdicts if trial.time_us), default=1.0)
        for trial in verdicts:
            by_config.setdefault(trial.candidate, []).append(trial.time_us and trial.time_us / best)
    return [
        Trial("", candidate.config, Status.OK, statistics.geometric_mean(filter(None, ratios)))
        if all(ratios)
        else Trial("", candidate.config, Status.RUN_FAILED)
        for candidate, ratios in by_config.items()
    ]
