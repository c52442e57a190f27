"""Tunes a submission on a GPU (`run --submission`), and chooses the values to write back (`export --into`)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.core.devices import CPU, resolve_device
from autotune.core.text import time_text
from autotune.db.store import Store
from autotune.leaderboard.boards import board_shapes, gpu_of
from autotune.leaderboard.evidence import (
    Evidence,
    TimedConfig,
    best_together,
    cells_of,
    comparable,
    groups_of,
    shared_cells,
    with_siblings,
)
from autotune.leaderboard.parameters import shapes_text, value_text
from autotune.leaderboard.scores import Scores
from autotune.leaderboard.submission import Cell, Edits, Submission
from autotune.plan import RunResult, ShapeResult
from autotune.records import TIMINGS, Candidate, Config, Origin, Shape, Status
from autotune.tasks.task import Task
from autotune.tune import tune

_SHARED_FINALISTS = 3
_SAME_TIME = 1.03
_CROSS_TIMING_SHARE = 0.3
_NOISE = 1.01
_SURE = 2  # standard errors, by which a gain on the leaderboard must stand out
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

    gpu = gpu_of(submission.document, submission.task)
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
    choice, has_raced = BestValues({}, [], []), any(evidence.raced(shape, False) for shape in shapes)
    scores = Scores(submission, evidence) if evidence.has_scores and not has_raced else None
    scored = scores.options() if scores else {}
    for group in groups_of(submission, shapes):
        options = {s: scored.get(s) or _options(submission, evidence, s, group) for s in group}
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
            edits = dict(choice.edits)
            for shape, option in best.items():
                if option.config != submission.current(shape):
                    edits.update(submission.edits(option.config, shape))
            if evidence.crashes.bars(_after(submission, edits)):
                choice.notes.append(f"Nothing changes for {shapes_text(group)}: the file has failed with their best.")
                continue
            choice.edits.update(edits)
            for shape, option in best.items():
                if shape not in scored:
                    choice.notes.extend(_notes(submission, evidence, shape, option, options[shape]))
                    choice.sharing.extend(_sharing_cost(submission, group, shape, option, options[shape]))
    choice.notes.extend(_score_notes(submission, scores, choice.edits) if scores else ())
    if evidence.crashes.own_failure and not choice.edits:
        choice.notes.append(f"As it is, {submission.path} {evidence.crashes.own_failure} on the leaderboard.")
    changed = submission.edited_values(choice.edits)
    served = [s for s in submission.timed_shapes if any(n in changed and not key for n, key in cells_of(submission, s))]
    if untimed := [shape for shape in served if shape not in evidence.shapes]:
        choice.notes.append(f"The new values also serve shapes on which they were not timed: {shapes_text(untimed)}.")
    return choice


def _after(submission: Submission, edits: Edits) -> dict[Shape, Config]:
    return {shape: submission.config_after(edits, shape) for shape in board_shapes(submission.task)}


def _options(submission: Submission, evidence: Evidence, shape: Shape, group: Sequence[Shape]) -> list[TimedConfig]:
    """Our times once they have been raced, else the leaderboard's, where a rival must gain more than the noise."""
    if raced := evidence.raced(shape, is_shared=len(group) > 1):
        return raced
    options = [each for each in comparable(evidence.reported(shape)) if evidence.may_export(shape, each.config)]
    own = next((each for each in options if each.config == submission.current(shape)), None)

    def handicapped(rival: TimedConfig, own: TimedConfig) -> TimedConfig:
        edits = submission.edits(rival.config, shape)
        witnesses = sum(submission.config_after(edits, other) != submission.current(other) for other in group)
        noise = _SURE * math.hypot(rival.noise, own.noise) / math.sqrt(max(1, witnesses))
        return replace(rival, rank=rival.rank * max(_NOISE, 1 + noise))

    return [each if own is None or each is own else handicapped(each, own) for each in options]


def _score_notes(submission: Submission, scores: Scores, edits: Edits) -> list[str]:
    chosen = {shape: submission.config_after(edits, shape) for shape in scores.own}
    if chosen == scores.own:
        gain, _ = scores.gain(scores.best)
        return [f"The best file that was scored gains {gain:.1%}, which is within the noise."] * (gain > 0)
    notes = [f"{s}: {changes_text(submission, s, config)}" for s, config in chosen.items() if config != scores.own[s]]
    if not scores.is_own_known:
        return [*notes, f"That is the best that was scored. {submission.path} itself never was, and may be faster."]
    return [
        *notes,
        f"By the leaderboard's results, that lowers the geometric mean by about {scores.gain(chosen)[0]:.0%}.",
    ]


def changes_text(submission: Submission, shape: Shape, config: Config) -> str:
    own = submission.current(shape)
    changed = {key: value for key, value in config.items() if key not in own or own[key] != value}
    was = {key: f" (was {value_text(own[key])})" if key in own else "" for key in changed}
    return ", ".join(f"{submission.display_name(key)}={value_text(value)}{was[key]}" for key, value in changed.items())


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
    names = ", ".join(sorted({submission.display_name(name) for name, _ in cells}))
    fastest = min((option for option in options if option.kind == chosen.kind), key=lambda option: option.time_us)
    cost = "nothing that was measured"
    if chosen.time_us > fastest.time_us * _NOISE:
        differing = {key: value for key, value in fastest.config.items() if chosen.config.get(key) != value}
        own = " ".join(f"{submission.display_name(key)}={value_text(value)}" for key, value in differing.items())
        cost = (
            f"{chosen.time_us / fastest.time_us - 1:.0%}: {time_text(chosen.time_us)}, "
            f"against {time_text(fastest.time_us)} with {own or 'no row'}"
        )
    return [f"{shape} shares {names} with {shapes_text(others)}, which costs it {cost}."]


def _notes(
    submission: Submission, evidence: Evidence, shape: Shape, timed: TimedConfig, options: Sequence[TimedConfig]
) -> list[str]:
    notes, current, by_kind = [], submission.current(shape), evidence.times(shape)
    own = {kind: each for kind, times in by_kind.items() for each in times if each.config == current}
    if timed.config != current:
        was = (
            "has no time of that kind"
            if own
            else "failed"
            if current in evidence.failures(shape)
            else "was never timed"
        )
        was = f"took {time_text(own[timed.kind].time_us)}" if timed.kind in own else was
        notes.append(f"{shape}: {time_text(timed.time_us)}; the file's own config {was}.")
    elif timed.origin == Origin.LEADERBOARD:
        faster = (each for each in options if each.kind in own and each.time_us < own[each.kind].time_us)
        if rival := min(faster, key=lambda each: each.rank, default=None):
            gain, noise = own[rival.kind].time_us / rival.time_us, _SURE * math.hypot(rival.noise, timed.noise)
            times = f"{time_text(rival.time_us)} against the file's {time_text(own[rival.kind].time_us)}"
            notes += [f"{shape}: {times} is within the noise, so the config stays."] * (gain <= max(_NOISE, 1 + noise))
    if timed.origin == Origin.LEADERBOARD:
        kinds = evidence.reported(shape)
        ranked = [each.config for each in comparable(kinds)]
        if apart := [each for times in kinds for each in times if each.config not in ranked]:
            theirs, ours = (f"{each.kind or 'unlabelled'} times" for each in (apart[0], kinds[0][0]))
            notes.append(
                f"{shape}: {len(apart)} config(s) have only {theirs}, which are not compared with {ours}. "
                f"Submit {submission.path} in both modes."
            )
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
