"""Decides whether the edits that a search proposes for a submission are worth submitting."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from autotune.core.devices import Device
from autotune.formats.document import Document
from autotune.leaderboard.evidence import Evidence, cells_of
from autotune.leaderboard.harness import scratch_for
from autotune.leaderboard.opening import Opened
from autotune.leaderboard.parameters import Seen
from autotune.leaderboard.probing import not_arriving, why_not_as_meant
from autotune.leaderboard.submission import Edits
from autotune.records import Candidate, Compiled, Config, CpuVerdict, Shape, Status
from autotune.tasks.task import Task
from autotune.tuning.jobs import make_job
from autotune.tuning.screen import Screener


class Objection(Enum):
    """Why a config that the search proposes is not suggested."""

    NOT_COMPILING = "no untried config compiles"
    WRONG = "each untried config that was run gives a wrong answer"
    NOT_LAUNCHING = "no untried config is launched as written"
    NOT_NEW = "every legal config has been tried"


# For one shape, after which the search for its config is given up.
MOST_OBJECTIONS = {
    Objection.NOT_COMPILING: 25,
    Objection.WRONG: 12,
    Objection.NOT_LAUNCHING: 60,
    Objection.NOT_NEW: 300,
}


def runner_for(document: Document) -> tuple[Any, ...]:
    """The worker that runs this file's candidates on the CPU, with its own arguments."""
    return "autotune.leaderboard.submission_runner:SubmissionRunner", scratch_for(document)


class Vetter:
    """Holds the edits that have been accepted for the next file, and judges each proposal to add to them."""

    def __init__(
        self, opened: Opened, task: Task, device: Device, evidence: Evidence, screener: Screener | None
    ) -> None:
        self._submission, self._watch = opened.submission, opened.watch
        self._task, self._device, self._evidence, self._screener = task, device, evidence, screener
        self._check = screener.check if screener else None
        self.accept({})

    def accept(self, edits: Edits) -> None:
        """In place of those accepted before. With none, it starts again from the file as it is."""
        self.edits = dict(edits)
        watch = self._watch
        self._seen = watch.edited(self._submission, edits) if watch and edits else self._submission.findings.own

    def objection(self, edits: Edits, shape: Shape, shapes: Sequence[Shape]) -> Objection | None:
        """edits: the accepted ones, with those proposed for `shape`. shapes: all that the next file is for."""
        submission, space = self._submission, self._task.variants[0].space_for(self._device)
        configs = {other: submission.config_after(edits, other) for other in (shape, *shapes, *submission.findings.own)}
        changed = {s: config for s, config in configs.items() if config != submission.config_after(self.edits, s)}
        if any(space.fit(config, s) != config or config in self._evidence.failures(s) for s, config in changed.items()):
            return Objection.NOT_NEW
        if self._watch and not self._is_launched_as_written(edits, shape, self._watch.edited(submission, edits)):
            return Objection.NOT_LAUNCHING
        failing = (s for s, config in changed.items() if s in shapes and self._fails_to_compile(s, config))
        if next(failing, None):
            return Objection.NOT_COMPILING
        return Objection.WRONG if any(self._is_wrong(*pair) for pair in changed.items()) else None

    def remark(self, shape: Shape, config: Config, is_asked_for: bool) -> str:
        """What is known of the config that the accepted edits give a shape."""
        verdict, remarks = self._on_the_cpu(shape, config), ["it shares these values"] * (not is_asked_for)
        remarks += [self._verdict(shape, config)] if is_asked_for else []
        remark = "; ".join(filter(None, [*remarks, str(verdict or "not run")]))
        if shape in self._seen and (missing := not_arriving(self._submission, self.edits, shape, self._seen[shape])):
            remark += f"; its launch has another {', '.join(missing)}"
        return remark

    def _is_launched_as_written(self, edits: Edits, shape: Shape, seen: Mapping[Shape, Seen]) -> bool:
        submission, findings = self._submission, self._submission.findings
        if why_not_as_meant(submission, edits, seen, self.edits, self._seen):
            return False
        # What the user has named is tuned even if it is not seen to be read.
        is_trusted = any(each.everywhere for each in findings.parameters.values())
        is_trusted |= any((name, shape) in findings.unread for name, _ in cells_of(submission, shape))
        is_idle = not is_trusted and seen[shape] == findings.own.get(shape)
        return not is_idle and not not_arriving(submission, edits, shape, seen[shape])

    def _on_the_cpu(self, shape: Shape, config: Config) -> CpuVerdict | None:
        job = make_job(self._task, shape, self._device, self._task.variants, "cold")
        return self._check.verdict(job, Candidate(self._task.variants[0].name, config)) if self._check else None

    def _is_wrong(self, shape: Shape, config: Config) -> bool:
        """Where one config has proved wrong, another that there is no time to run is not to be trusted either."""
        verdict = None if config == self._submission.current(shape) else self._on_the_cpu(shape, config)
        if not (verdict and self._check) or verdict.status:
            return verdict is not None and verdict.status == Status.WRONG_RESULT
        return not self._check.has_time_for(shape) and any(shape == each for each, _, _ in self._check.wrong)

    def _compiled(self, shape: Shape, config: Config) -> Compiled | None:
        if self._screener is None or not self._task.variants[0].precompile:
            return None
        job = make_job(self._task, shape, self._device, self._task.variants, "cold")
        return next(self._screener.compile(job, [Candidate(self._task.variants[0].name, config)]))

    def _fails_to_compile(self, shape: Shape, config: Config) -> bool:
        """If the file as it is does not compile either, this Triton is not the one that it was written for."""
        both = (self._compiled(shape, each) for each in (config, self._submission.current(shape)))
        failed = (compiled is not None and compiled.status == Status.COMPILE_FAILED for compiled in both)
        return next(failed) and not next(failed)

    def _verdict(self, shape: Shape, config: Config) -> str:
        compiled = self._compiled(shape, config)
        if compiled is None:
            return "" if self._screener else "not screened"
        if compiled.status == Status.OK:
            return "compiles"
        own = "the file's own config does not compile here either: " * (compiled.status == Status.COMPILE_FAILED)
        return f"not screened: {own}" + compiled.error.partition("\n")[0]
