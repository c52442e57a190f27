"""Chooses the next configs to submit, for someone whose only GPU is the leaderboard's."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from autotune.core.devices import Device
from autotune.db.store import Store
from autotune.leaderboard.boards import board_shapes
from autotune.leaderboard.evidence import Evidence, cells_of, comparable
from autotune.leaderboard.opening import Opened
from autotune.leaderboard.scores import ScorePlanner, Scores
from autotune.leaderboard.submission import Cell, Edits
from autotune.leaderboard.vetting import MOST_OBJECTIONS, Objection, Vetter
from autotune.records import Candidate, Config, Shape, Status, Trial
from autotune.search.study import Search
from autotune.search.sums import Choice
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

    Shapes take turns, and a value that one has chosen stays for the others that share it. After a crash, the file has
    only some of the crashed one's changes. After a bare geometric mean, it is chosen as a whole. Nothing is stored as
    tried until its result is imported, so asking twice gives the same file.

    notes: what the user should know of the file as a whole.
    """

    def __init__(
        self, opened: Opened, task: Task, device: Device, store: Store, seed: int, screener: Screener | None
    ) -> None:
        self._submission, self._task, self._device, self._seed = opened.submission, task, device, seed
        self._evidence = Evidence(opened.submission, store, device, "cold")
        self._vetter = Vetter(opened, task, device, self._evidence, screener)
        self.notes: list[str] = []

    @property
    def edits(self) -> dict[Cell, Any]:
        return self._vetter.edits

    def suggest(self, shapes: Sequence[Shape]) -> list[Suggestion]:
        submission, remarks = self._submission, dict[Shape, str]()
        why_kept = self._narrow(shapes) or self._choose_for_a_score(shapes)
        for shape in shapes:
            cells = cells_of(submission, shape)
            if not cells:
                remarks[shape] = "the file has no parameter for this shape"
            elif why_kept:
                remarks[shape] = why_kept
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

    def _narrow(self, shapes: Sequence[Shape]) -> str:
        """Take some of the changes of a file that crashed, if the cause is still to be found. Says why others stay."""
        crashes, space = self._evidence.crashes, self._task.variants[0].space_for(self._device)
        path = self._submission.path
        if crashes.own_failure:
            self.notes.append(
                f"{path} itself {crashes.own_failure}, for which no config is blamed. "
                "If it was a suggestion, name the file that it came from."
            )
        elif crashes.found and all(file.failure for file in self._evidence.files):
            self.notes.append(f"No file has passed yet. Submit {path} as it is, in case the fault is its own.")
        for crash in crashes.found:
            for choice in crashes.parts(crash, space.fit) if crash.is_open and not self.edits else ():
                if not any(self._offer(choice, shape, shapes) for shape in choice) and self.edits:
                    kept = set(crashes.changes(choice)) & set(crash.suspects)
                    self.notes.append(
                        f"A file {crash.file.failure}, and {len(crash.suspects)} of its changes may be the cause. "
                        f"This one keeps {len(kept)} of them; submit it in the same mode."
                    )
                    break
                self._vetter.accept({})
            else:
                if not (crash.is_open and self.edits):
                    self.notes.append(f"Blamed for a file that {crash.file.failure}: {crashes.describe(crash)}.")
        return "left alone, to find the cause of a crash" if self.edits else ""

    def _offer(self, choice: Choice, shape: Shape, shapes: Sequence[Shape]) -> Objection | None:
        """Add the edits that give a shape its config in `choice`, unless there is an objection."""
        if choice[shape] == self._submission.config_after(self.edits, shape):
            return None
        edits = self.edits | self._submission.edits(choice[shape], shape)
        if (why := self._vetter.objection(edits, shape, shapes)) is None:
            self._vetter.accept(edits)
        return why

    def _choose_for_a_score(self, shapes: Sequence[Shape]) -> str:
        """If the last result had only a geometric mean, the next will too. Says why a shape may keep its config."""
        submission = self._submission
        timed = [file for file in self._evidence.files if file.geomean_us or (file.has_rows and not file.failure)]
        if not timed or timed[-1].has_rows or not set(shapes) <= set(submission.timed_shapes):
            return ""
        jobs = {shape: self._job(shape) for shape in shapes if cells_of(submission, shape)}
        spaces = {shape: space for shape, job in jobs.items() for space in job.spaces.values()}
        seeds = {shape: [seed.config for seed in seeds_for(job)] for shape, job in jobs.items()}
        scores = Scores(submission, self._evidence, (name for space in spaces.values() for name in space.params))
        planner = ScorePlanner(submission, scores, spaces, seeds)
        choice = planner.plan(random.Random(self._seed * 1009 + len(timed)))
        for shape in spaces:
            if why := self._offer(choice, shape, shapes):
                choice = self._another(planner, scores, choice, shape, shapes, why)
            planner.settled.append(shape)
        if not scores.is_wanted({shape: submission.config_after(self.edits, shape) for shape in scores.own}):
            self._vetter.accept({})
            return ""
        if not scores.is_own_known:
            self.notes.append(f"Submit {submission.path} itself once too: until then, no score says what beats it.")
        return "the score tells more if it stays"

    def _another(
        self,
        planner: ScorePlanner,
        scores: Scores,
        choice: Choice,
        shape: Shape,
        shapes: Sequence[Shape],
        why: Objection,
    ) -> Choice:
        """The plan with a shape's refused config replaced: by one a step from its best, or else by what it has."""
        submission, rejected, tried = self._submission, Counter([why]), [choice[shape]]
        best = submission.config_after(self.edits, shape, scores.best[shape])
        for option in planner.moves(planner.with_config(choice, shape, best), shape):
            if option[shape] not in tried:
                if (objection := self._offer(option, shape, shapes)) is None:
                    return option
                tried.append(option[shape])
                rejected[objection] += 1
                if rejected[objection] >= MOST_OBJECTIONS[objection]:
                    break
        return planner.with_config(choice, shape, submission.config_after(self.edits, shape))

    def _has_failed(self, edits: Edits) -> bool:
        submission, evidence = self._submission, self._evidence
        if not any(file.failure for file in evidence.files):
            return False
        choice = {shape: submission.config_after(edits, shape) for shape in board_shapes(submission.task)}
        is_wrong = any(c in evidence.failures(s) and c != submission.current(s) for s, c in choice.items())
        return is_wrong or evidence.crashes.bars(choice)

    def _choose(self, shape: Shape, shapes: Sequence[Shape]) -> str:
        """Add an untried config's edits, or say why there is none."""
        submission, job = self._submission, self._job(shape)
        (name,) = job.spaces
        cells = cells_of(submission, shape)
        history, untold = self._history([other for other in shapes if cells_of(submission, other) == cells])
        search = Search(job.spaces, shape, seed=(self._seed * 1009 + len(history) + len(untold)) % 2**32)
        for trial in history:
            search.remember(replace(trial, variant=name))
        for config in untold:
            search.start(Candidate(name, config))
        own = job.defaults[0]
        search.try_first([own])
        if search.is_new(own):  # the user has this one already
            search.ask()
        search.try_first(seeds_for(job))
        tried, rejected = [own.config, *untold, *(trial.config for trial in history)], Counter[Objection]()
        while all(rejected[why] < most for why, most in MOST_OBJECTIONS.items()) and (candidate := search.ask()):
            config = submission.config_after(self.edits, shape, candidate.config)
            edits = self.edits | submission.edits(config, shape)
            is_old = config in tried or self._has_failed(edits)
            why = Objection.NOT_NEW if is_old else self._vetter.objection(edits, shape, shapes)
            if why is None:
                self._vetter.accept(edits)
                return ""
            tried.append(config)
            rejected[why] += 1
            search.tell(Trial(name, candidate.config, Status.COMPILE_FAILED))
        return next((why for why in Objection if rejected[why]), Objection.NOT_NEW).value

    @cached_property
    def _scores(self) -> Scores | None:
        return Scores(self._submission, self._evidence) if self._evidence.has_scores else None

    def _history(self, siblings: Sequence[Shape]) -> tuple[list[Trial], list[Config]]:
        """Past trials for shapes that share a config, as the geometric mean of times relative to each shape's best.

        Also the configs whose times can't be compared with those.
        """
        by_config: dict[Candidate, list[float]] = {}
        timed: list[Candidate] = []
        for shape in siblings:
            kinds = sorted(self._evidence.times(shape).values(), key=len, reverse=True)
            timed += [Candidate("", each.config) for times in kinds for each in times]
            ranks = {Candidate("", each.config): each.rank for each in comparable(kinds)}
            if self._scores and shape in self._scores.own:
                base = min(ranks, key=ranks.__getitem__, default=Candidate("", self._scores.best[shape]))
                configs = self._scores.configs_at(shape)
                for config, ratio in zip(configs, self._scores.ratios(shape, base.config, configs), strict=True):
                    ranks.setdefault(Candidate("", config), ratio * ranks.get(base, 1.0))
            best = min(ranks.values(), default=1.0)
            for candidate, rank in ranks.items():
                by_config.setdefault(candidate, []).append(rank / best)
        failed = dict.fromkeys(Candidate("", config) for shape in siblings for config in self._evidence.failures(shape))
        history = [
            Trial("", c.config, Status.OK, statistics.geometric_mean(r))
            for c, r in by_config.items()
            if c not in failed
        ]
        history += [Trial("", candidate.config, Status.RUN_FAILED) for candidate in failed]
        return history, [c.config for c in dict.fromkeys(timed) if c not in by_config and c not in failed]
