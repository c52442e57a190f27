"""Stores a leaderboard's result against the configs of the file that was submitted."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.core.devices import Device, device_in_name, named_device
from autotune.core.text import time_text
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.format import Importing
from autotune.leaderboard.boards import board_shapes, gpu_of, shape_in_result, timed_shapes
from autotune.leaderboard.file_results import KINDS, RANKED, UNLABELLED, FileResult
from autotune.leaderboard.literals import SUBMITTED
from autotune.leaderboard.opening import Execute, open_submission
from autotune.leaderboard.parameters import shapes_text
from autotune.leaderboard.probing import assumed_parameters
from autotune.leaderboard.request import Request, task_of
from autotune.leaderboard.results import BoardResult, ShapeTiming
from autotune.leaderboard.submission import Submission
from autotune.records import Config, Origin, Series, Shape, Status, Trial, Winner
from autotune.tasks.task import Task

if TYPE_CHECKING:
    from autotune.db.store import Writer

_WHERE_TIMES_ARE = (
    "The search learns from it, but more from a time for each shape. Those are in the Discord bot's report, in the "
    "output of popcorn-cli before v1.3.16, and, for a run in benchmark mode, in GET /user/submissions/<id>."
)


@dataclass(frozen=True)
class ResultImport:
    """A leaderboard result that has been matched to its submission and device, and is ready to be stored."""

    submission: Submission
    variant: str
    device: Device
    timings: Sequence[tuple[Shape, ShapeTiming]]
    whole: FileResult | None  # None if the result does not tell how the file fared
    outage: str

    def store_with(self, writer: "Writer") -> list[str]:
        submission, task, lines = self.submission, self.submission.task, []
        for shape, timing in self.timings:
            config = submission.current(shape)
            place = (task.name, shape, self.device.key, "cold")
            self._record(
                writer, Series(*place, self.variant, Origin.LEADERBOARD, submission.fingerprint.digest), config, timing
            )
            table = submission.table_of(config)
            if (
                table
                and table.feeds
                and table.applies(shape)
                and (same := table.as_built_in(submission.row_part(config), shape))
            ):
                self._record(writer, Series(*place, same[0], Origin.LEADERBOARD), same[1], timing)
            outcome = time_text(timing.time_us) if timing.time_us else timing.status
            lines.append(f"{shape}: {outcome}" + f" ({timing.kind})" * bool(timing.kind))
        if any(timing.time_us and timing.kind == UNLABELLED for _, timing in self.timings):
            lines.append("it does not say whether its times are ranked, so they are compared only with others like it.")
        if self.whole:
            writer.add_file_score(self.whole.as_score(task.name, self.device.key, submission.path.name))
            lines += self._about(self.whole)
        if self.outage:
            lines.append(f"the leaderboard did not run the file ({self.outage}), so no config is blamed.")
        return lines

    def _about(self, whole: FileResult) -> list[str]:
        path = self.submission.path
        if whole.failure and not whole.has_rows:
            where = f" at {whole.at}" if whole.at else ""
            return [f"{path} {whole.failure}{where}. If it was a suggestion, the next one narrows down the cause."]
        if whole.geomean_us:
            kept = f"kept the geometric mean, {time_text(whole.geomean_us)}, against all of {path}."
            return [kept if self.timings else f"{kept} {_WHERE_TIMES_ARE}"]
        return [] if self.timings else [f"{path} passed, but the result has no time. A ranked run gives a score."]

    def _record(self, writer: "Writer", series: Series, config: Config, timing: ShapeTiming) -> None:
        """A config that was submitted again gets the median of its times. One that ever failed stays failed."""
        assert timing.status
        by_kind = {kind: writer.trials_of(replace(series, toolchain=kind)) for kind in KINDS}
        failed = [trial.config for trials in by_kind.values() for trial in trials if trial.status != Status.OK]
        earlier = next((trial for trial in by_kind[timing.kind] if trial.config == config), None)
        samples = _samples(timing)
        if config in failed or (earlier and samples and set(samples) <= set(earlier.samples_us)):
            return
        samples += earlier.samples_us if earlier and samples else ()
        time_us = statistics.median(samples) if samples else None
        trial = Trial(series.variant, config, timing.status, time_us, samples, error=timing.error)
        for kind, trials in by_kind.items():
            others = [other for other in trials if other.config != config]
            if kind == timing.kind or (not samples and len(others) < len(trials)):
                writer.put_trial(replace(series, toolchain=kind), trial)
                by_kind[kind] = [*others, trial]
        for kind, trials in by_kind.items():
            if good := [other for other in trials if other.time_us and other.config not in failed]:
                self._put_winner(writer, replace(series, toolchain=kind), min(good, key=lambda each: each.time_us or 0))
                return
        writer.withdraw_winner(series)

    def _put_winner(self, writer: "Writer", series: Series, best: Trial) -> None:
        built_in = self.submission.task.find_variant(series.variant)
        winner = Winner(series, best.config, best.time_us, rank_us=best.time_us, note=self.submission.path.name)
        writer.put_winner(replace(winner, lossy=bool(built_in and built_in.lossy), opt_in=not built_in))


def _samples(timing: ShapeTiming) -> tuple[float, ...]:
    """Three whose median is the time, and whose standard deviation is its error."""
    if not timing.time_us:
        return ()
    noise_us = min(timing.noise_us, timing.time_us / 2)
    return (timing.time_us - noise_us, timing.time_us, timing.time_us + noise_us) if noise_us else (timing.time_us,)


def read_result(
    path: Path, result: BoardResult, submitted: Path, request: Request, importing: Importing
) -> ResultImport:
    document = Document.read(submitted)
    importing.warnings.extend(document.warnings)
    task = task_of(document, request)
    device = named_device(result.gpu or "") or importing.device
    device = device or named_device(gpu_of(document, task) or "") or device_in_name(submitted.name)
    if device is None:
        raise InputError(f"neither {path} nor {submitted} says which device it is for; give --device mi355x")
    if result.file_name not in (None, submitted.name):
        importing.warnings.append(f"{path} is the result of a file named {result.file_name}, not {submitted.name}.")
    timings, unread = [], []
    for timing in result.timings:
        shape = _shape_of(task, timing)
        if not timing.status:
            unread.append((shape, timing))
        elif shape is None:
            raise InputError(
                f"{path}: bad row `{timing.spec}`: it is no shape of task {task.name}, which {submitted} is for"
            )
        else:
            timings.append((shape, timing))
    opened = open_submission(document, request, importing.db, [shape for shape, _ in timings], execute=Execute.NEVER)
    submission = _with_possible_parameters(opened.submission)
    died_at = unread.pop()[0] if result.failure and unread else None
    gaps = [] if result.failure else _gaps(task, timings, unread)
    if gaps and not (timings or result.geomean_us):
        raise InputError(f"{path} has no time that can be read: {'; '.join(gaps)}")
    importing.warnings.extend(f"{path}: {gap}. Was it cut short?" for gap in gaps)
    whole = _as_a_whole(submission, result, timings, died_at)
    is_known = whole.failure or whole.geomean_us or not (gaps or result.outage)
    outage = "" if whole.failure or whole.geomean_us or timings else result.outage
    return ResultImport(submission, opened.variant, device, timings, whole if is_known else None, outage)


def _shape_of(task: Task, timing: ShapeTiming) -> Shape | None:
    try:
        return shape_in_result(task, timing.dims)
    except (KeyError, ValueError, InputError):
        return None


def _gaps(
    task: Task, timings: Sequence[tuple[Shape, ShapeTiming]], unread: Sequence[tuple[Shape | None, ShapeTiming]]
) -> list[str]:
    """A phrase for each shape that has no time in a result which should give it one."""
    gaps = [f"no time can be read for {shape or f'`{timing.spec}`'}" for shape, timing in unread]
    if all(timing.time_us for _, timing in timings):  # a run may stop at a failure
        for kind in dict.fromkeys(timing.kind for _, timing in timings):
            named = {shape for shape, timing in timings if timing.kind == kind} | {shape for shape, _ in unread}
            if missing := [shape for shape in timed_shapes(task) if shape not in named]:
                gaps.append(f"there is no {kind + ' ' if kind else ''}time for {shapes_text(missing)}")
    return gaps


def _as_a_whole(
    submission: Submission, result: BoardResult, timings: Sequence[tuple[Shape, ShapeTiming]], died_at: Shape | None
) -> FileResult:
    failed = next((f"failed at {shape}" for shape, timing in timings if not timing.time_us), "")
    failure = failed or result.failure
    has_rows = bool(failed) if failure else bool(timings)
    is_ranked_by_shape = any(timing.kind == RANKED for _, timing in timings)  # then the mean says nothing new
    names = [*(table.name for table in submission.tables), *submission.tuned_labels]
    return FileResult(
        submission.fingerprint.digest,
        {shape: submission.current(shape) for shape in board_shapes(submission.task)},
        None if is_ranked_by_shape else result.geomean_us,
        failure,
        result.only_tests,
        died_at,
        has_rows,
        "" if has_rows and not result.geomean_us else repr({name: submission.value(name) for name in names}),
    )


def _with_possible_parameters(submission: Submission) -> Submission:
    """An import can't watch which literals are parameters, so a result's config holds all that may be."""
    usual = [label for label, each in submission.literals.items() if each.is_usual and not submission.is_described]
    findings = assumed_parameters(submission, list(dict.fromkeys([*submission.tuned_labels, *usual])), ())
    return replace(submission, findings=findings, mark=SUBMITTED if usual else submission.mark)
