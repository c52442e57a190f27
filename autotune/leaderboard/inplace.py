"""Tunes a submission on a GPU (`run --submission`), and chooses the values to write back (`export --into`)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.core.devices import CPU, resolve_device
from autotune.core.text import time_text
from autotune.db.store import Store
from autotune.leaderboard.boards import header
from autotune.leaderboard.evidence import (
    Evidence,
    TimedConfig,
    best_together,
    cells_of,
    groups_of,
    shared_cells,
    with_siblings,
)
from autotune.leaderboard.parameters import shapes_text, value_text
from autotune.leaderboard.submission import Cell, Submission
from autotune.plan import RunResult, ShapeResult
from autotune.records import TIMINGS, Candidate, Origin, Shape, Status
from autotune.tasks.task import Task
from autotune.tune import tune

_SHARED_FINALISTS = 3
_SAME_TIME = 1.03
_CROSS_TIMING_SHARE = 0.3
_NOISE = 1.01
_UNLIKE_TIMES = " The first is the leaderboard's mean, after a much longer cache flush; the second is our median."


def tune_in_place(submission: Submission, task: Task, shapes: Sequence[Shape], **settings: Any) -> RunResult:
    """Search each shape, then time the best of any shared values on every shape that shares them."""
    shapes, name = with_siblings(submission, shapes), task.variants[0].name
    seconds = settings.pop("seconds", None)
    shares = bool(shared_cells(submission, shapes))
    search_s = seconds and seconds * (1 - _CROSS_TIMING_SHARE * shares)
    # The file's own configs are timed even when the search is already over, since they may have been edited since.
    space = task.variants[0].space_for(CPU)  # it is the same on every device
    own = {shape: [Candidate(name, space.default_config(shape) or {})] for shape in shapes}
    run = tune(task, shapes=shapes, variant=name, seconds=search_s, also=own, **settings)
    if not shares:
        return run
    also = {}
    for result in run.shapes:
        rivals = (Candidate(name, config) for config in _rivals(submission, result, run.shapes))
        also[result.shape] = [*dict.fromkeys([*own[result.shape], *rivals])]
    settings |= {"trials": 1, "retry_failed": False, "seconds": seconds and seconds * _CROSS_TIMING_SHARE}
    again = tune(task, shapes=shapes, variant=name, also=also, **settings)
    pairs = zip(run.shapes, again.shapes, strict=True)
    return replace(again, shapes=[replace(b, ended=a.ended, new_trials=a.new_trials + b.new_trials) for a, b in pairs])


def _rivals(submission: Submission, own: ShapeResult, results: Sequence[ShapeResult]) -> Iterable[dict[str, Any]]:
    """This shape's best config, with the shared values that did best on any shape, and with the file's own."""
    base = own.winner.config if own.winner else None
    for other in results:
        if other.shape == own.shape or cells_of(submission, other.shape) & cells_of(submission, own.shape):
            good = sorted((trial for trial in other.trials if trial.status == Status.OK), key=lambda t: t.time_us or 0)
            for config in (trial.config for trial in good[:_SHARED_FINALISTS]):
                yield submission.config_after(submission.edits(config, other.shape), own.shape, base)
    shared = shared_cells(submission, [result.shape for result in results])
    as_it_is = submission.edits(submission.current(own.shape), own.shape)
    yield submission.config_after({cell: as_it_is[cell] for cell in shared & as_it_is.keys()}, own.shape, base)


def idle_tables(submission: Submission, run: RunResult) -> list[str]:
    """What a run's table of winners does not show: where tuning changes nothing, and what sharing a value costs."""
    messages = _idle_warnings(submission, [result.shape for result in run.shapes])
    for result in run.shapes:
        if why := _why_idle(result):
            messages.append(f"For shape {result.shape}, changing the file's parameters changes nothing that {why}.")
    return [*messages, *choose_rows(submission, Evidence(submission, Store(run.store), run.device, run.timing)).sharing]


def _idle_warnings(submission: Submission, shapes: Iterable[Shape]) -> list[str]:
    """Warnings about the parameters and shapes for which a change was seen to launch nothing new."""
    findings, shapes = submission.findings, [shape for shape in shapes if shape in submission.findings.own]
    forced = [
        key
        for key in submission.findings.parameters.keys() & submission.literals.keys()
        if findings.parameters[key].everywhere
    ]
    messages = [f"Changing {key} changes nothing that runs, as far as can be seen." for key in sorted(forced) if shapes]
    for shape in shapes:
        has_row_read = any((table.name, shape) not in findings.unread for table in submission.keyed)
        if not (has_row_read or submission.constants or submission.labels_used_by(shape)):
            messages.append(f"For shape {shape}, changing the file's parameters changes nothing that runs.")
    return messages


def _why_idle(result: ShapeResult) -> str | None:
    good = [trial for trial in result.trials if trial.status == Status.OK]
    if len(good) < 2 or len(good) < len(result.trials):
        return None
    if good[0].trace and len({trial.trace for trial in good}) == 1:
        return "runs: every config makes the same launches"
    fastest = [min(trial.samples_us) for trial in good if trial.samples_us]
    if fastest and max(fastest) <= min(fastest) * _SAME_TIME:
        return "can be measured: every config takes the same time"
    return None


@dataclass(frozen=True)
class BestValues:
    """The edits that give a file its best timed configs, and what to tell the user about them."""

    edits: dict[Cell, Any]
    notes: list[str]
    sharing: list[str]  # what sharing a value costs each shape


def find_evidence(
    submission: Submission, store: Store, device: str | None, timing: str | None
) -> tuple[Evidence, list[str]]:
    """The results for the device given; else for the header's; else, if that has none, for this machine's."""

    def on(name: str | None) -> Evidence:
        found = (Evidence(submission, store, resolve_device(name), mode) for mode in ([timing] if timing else TIMINGS))
        return max(found, key=lambda each: (bool(each.shapes), each.has_other_code and not each.shapes))

    gpu = header(submission.document, "gpu")
    evidence, warnings = on(device or gpu or "mi355x"), []
    if not device and (not gpu or not evidence.shapes):
        local = on(None)
        if local.shapes or local.has_other_code:
            evidence = local
            warnings += [f"{submission.path} is for {gpu}, but its times are from {local.device}."] * bool(gpu)
    if evidence.has_other_code and not evidence.shapes:
        warnings.append(f"The code of {submission.path} has changed since it was timed; tune it again.")
    if evidence.shapes and not timing and evidence.timing != TIMINGS[0]:
        warnings.append(f"{submission.path} has no {TIMINGS[0]} times, so its {evidence.timing} ones are used.")
    return evidence, warnings


def choose_rows(submission: Submission, evidence: Evidence) -> BestValues:
    shapes = with_siblings(submission, evidence.shapes)
    choice = BestValues({}, [], [])
    for group in groups_of(submission, shapes):
        options = {shape: evidence.options(shape, is_shared=len(group) > 1) for shape in group}
        timed = {shape: found for shape, found in options.items() if found}
        untimed = [shape for shape in group if shape not in timed]
        timed = {
            shape: [option for option in found if not _breaks_another(submission, evidence, shape, option, untimed)]
            for shape, found in timed.items()
        }
        rows = {cell for shape in untimed for cell in cells_of(submission, shape) if cell[1]}
        lacks_times = any(rows & cells_of(submission, shape) for shape in timed)
        if timed and (lacks_times or (best := best_together(submission, timed)) is None):
            what = "a row" if any(cell[1] for cell in shared_cells(submission, group)) else "values"
            why = "no config was timed on them all; tune the file with --submission"
            choice.notes.append(f"{shapes_text(group)} share {what}, and {why}.")
        elif timed and best:
            for shape, option in best.items():
                if option.config != submission.current(shape):
                    choice.edits.update(submission.edits(option.config, shape))
                choice.notes.extend(_notes(submission, evidence, shape, option))
                choice.sharing.extend(_sharing_cost(submission, group, shape, option, options[shape]))
    changed = submission.edited_values(choice.edits)
    served = [s for s in submission.timed_shapes if any(n in changed and not key for n, key in cells_of(submission, s))]
    if untimed := [shape for shape in served if shape not in evidence.shapes]:
        choice.notes.append(f"The new values also serve shapes on which they were not timed: {shapes_text(untimed)}.")
    return choice


def _breaks_another(
    submission: Submission, evidence: Evidence, shape: Shape, option: TimedConfig, others: Sequence[Shape]
) -> bool:
    """A shape that has no good time may still be known to fail with a value that it shares."""
    edits = submission.edits(option.config, shape)
    after = {other: submission.config_after(edits, other) for other in others}
    return any(config != submission.current(s) and config in evidence.failures(s) for s, config in after.items())


def _sharing_cost(
    submission: Submission, group: Sequence[Shape], shape: Shape, chosen: TimedConfig, options: Sequence[TimedConfig]
) -> list[str]:
    cells = cells_of(submission, shape) & shared_cells(submission, group)
    if not cells:
        return []
    others = [other for other in group if other != shape and cells & cells_of(submission, other)]
    names = ", ".join(sorted({name for name, _ in cells}))
    fastest = min(options, key=lambda option: option.time_us)
    cost = "nothing that was measured"
    if chosen.time_us > fastest.time_us * _NOISE:
        own = " ".join(f"{key}={value_text(v)}" for key, v in fastest.config.items() if chosen.config.get(key) != v)
        cost = (
            f"{chosen.time_us / fastest.time_us - 1:.0%}: {time_text(chosen.time_us)}, "
            f"against {time_text(fastest.time_us)} with {own or 'no row'}"
        )
    return [f"{shape} shares {names} with {shapes_text(others)}, which costs it {cost}."]


def _notes(submission: Submission, evidence: Evidence, shape: Shape, timed: TimedConfig) -> list[str]:
    notes, current = [], submission.current(shape)
    if timed.config != current:
        before = next((trial for trial in evidence.verdicts(shape) if trial.config == current), None)
        was = (
            "was never timed" if before is None else f"took {time_text(before.time_us)}" if before.time_us else "failed"
        )
        notes.append(f"{shape}: {time_text(timed.time_us)}; the file's own config {was}.")
    rivals = [
        w for w in evidence.winners if w.series.shape == shape and w.series.origin == Origin.MEASURED and not w.opt_in
    ]
    fastest = min(rivals, key=lambda winner: winner.time_us or math.inf, default=None)
    if fastest and fastest.time_us and timed.time_us > fastest.time_us * _NOISE:
        notes.append(
            f"{shape}: the best for this file's kernel is {timed.time_us / fastest.time_us - 1:.0%} slower than "
            f"{fastest.series.variant} at {time_text(fastest.time_us)}, which --format submission would export."
            + _UNLIKE_TIMES
            * (timed.origin == Origin.LEADERBOARD)
        )
    return notes
