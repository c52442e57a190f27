"""Chooses the next configs to submit, for someone whose only GPU is the leaderboard's."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from autotune.core.devices import Device
from autotune.db.store import Store
from autotune.leaderboard.evidence import Evidence, cells_of
from autotune.leaderboard.opening import Opened
from autotune.leaderboard.parameters import Seen
from autotune.leaderboard.probing import not_arriving, why_not_as_meant
from autotune.leaderboard.submission import Cell, Edits
from autotune.records import Candidate, Compiled, Config, Shape, Status, Trial
from autotune.search.study import Search
from autotune.tasks.task import Task
from autotune.tuning.jobs import Job, make_job
from autotune.tuning.screen import Screener
from autotune.tuning.warm_start import seeds_for


class _Rejected(Enum):
    """Why a config that the search proposes is not suggested."""

    NOT_COMPILING = "no untried config compiles"
    NOT_LAUNCHING = "no untried config is launched as written"
    NOT_NEW = "every legal config has been tried"


_MOST_REJECTED = {_Rejected.NOT_COMPILING: 25, _Rejected.NOT_LAUNCHING: 60, _Rejected.NOT_NEW: 300}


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
        self._submission, self._watch = opened.submission, opened.watch
        self._task, self._device, self._seed, self._screener = task, device, seed, screener
        self._evidence = Evidence(opened.submission, store, device, "cold")
        self.edits: dict[Cell, Any] = {}
        self._seen = opened.submission.findings.own  # with those edits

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
                remark = self._verdict(shape, config) if shape in shapes else "it shares these values"
                if shape in self._seen and (missing := not_arriving(submission, self.edits, shape, self._seen[shape])):
                    remark += f"; its launch has another {', '.join(missing)}"
                suggestions.append(Suggestion(shape, config, remark))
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
        tried, rejected = [own.config, *(trial.config for trial in history)], Counter[_Rejected]()
        while all(rejected[why] < most for why, most in _MOST_REJECTED.items()) and (candidate := search.ask()):
            config = submission.config_after(self.edits, shape, candidate.config)
            edits = self.edits | submission.edits(config, shape)
            why = _Rejected.NOT_NEW if config in tried else self._objection(edits, shape, shapes)
            if why is None:
                self.edits, self._seen = edits, self._watch.edited(submission, edits) if self._watch else {}
                return ""
            tried.append(config)
            rejected[why] += 1
            search.tell(Trial(name, candidate.config, Status.COMPILE_FAILED))
        return next((why for why in _Rejected if rejected[why]), _Rejected.NOT_NEW).value

    def _objection(self, edits: Edits, shape: Shape, shapes: Sequence[Shape]) -> _Rejected | None:
        submission, space = self._submission, self._task.variants[0].space_for(self._device)
        configs = {other: submission.config_after(edits, other) for other in (shape, *shapes, *submission.findings.own)}
        changed = {s: config for s, config in configs.items() if config != submission.config_after(self.edits, s)}
        if any(space.fit(config, s) != config or config in self._evidence.failures(s) for s, config in changed.items()):
            return _Rejected.NOT_NEW
        if self._watch and not self._is_launched_as_written(edits, shape, self._watch.edited(submission, edits)):
            return _Rejected.NOT_LAUNCHING
        failing = (s for s, config in changed.items() if s in shapes and self._fails_to_compile(s, config))
        return _Rejected.NOT_COMPILING if next(failing, None) else None

    def _is_launched_as_written(self, edits: Edits, shape: Shape, seen: Mapping[Shape, Seen]) -> bool:
        submission, findings = self._submission, self._submission.findings
        if why_not_as_meant(submission, edits, seen, self.edits, self._seen):
            return False
        # What the user has named is tuned even if it is not seen to be read.
        is_trusted = any(each.everywhere for each in findings.parameters.values())
        is_trusted |= any((name, shape) in findings.unread for name, _ in cells_of(submission, shape))
        is_idle = not is_trusted and seen[shape] == findings.own.get(shape)
        return not is_idle and not not_arriving(submission, edits, shape, seen[shape])

    def _compiled(self, shape: Shape, config: Config) -> Compiled | None:
        candidate = Candidate(self._task.variants[0].name, config)
        return next(self._screener.compile(self._job(shape), [candidate])) if self._screener else None

    def _fails_to_compile(self, shape: Shape, config: Config) -> bool:
        """If the file as it is does not compile either, this Triton is not the one that it was written for."""
        both = (self._compiled(shape, each) for each in (config, self._submission.current(shape)))
        failed = (compiled is not None and compiled.status == Status.COMPILE_FAILED for compiled in both)
        return next(failed) and not next(failed)

    def _verdict(self, shape: Shape, config: Config) -> str:
        compiled = self._compiled(shape, config)
        if compiled is None:
            return "not screened"
        if compiled.status == Status.OK:
            return "compiles"
        own = "the file's own config does not compile here either: " * (compiled.status == Status.COMPILE_FAILED)
        return f"not screened: {own}" + compiled.error.partition("\n")[0]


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
