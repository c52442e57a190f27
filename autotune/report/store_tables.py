"""The tables that `show` prints and `report` puts on its page. `TABLES` has them by their `--table` names."""

import json
import re
import shlex
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.core.text import labels_text, time_text
from autotune.db.location import store_path
from autotune.leaderboard.file_results import FileResult
from autotune.leaderboard.literals import VARIANT_PREFIX
from autotune.records import Origin, Series, Status, Trial, Winner
from autotune.report.layout import TIME, Column, Row, TableView, config_column, failures_text, hidden, number, plain
from autotune.report.runs import trial_data, winner_data
from autotune.report.store_view import Ranking, StoreView, TunedShape
from autotune.serve.catalogue import why_unusable
from autotune.serve.choice import OUTDATED
from autotune.serve.staleness import is_outdated, is_stale, renewal
from autotune.tasks.task import Work

_REASON_LENGTH = 140
_PLACE = [*plain("task", "device", "timing"), *hidden("origin"), *plain("shape")]
LEADERBOARD_TIMING = (
    "The leaderboard takes the mean of its samples after a much longer cache flush; autotune takes the median. "
    "Their times can differ for one kernel."
)


@dataclass(frozen=True)
class PeakRates:
    """A GPU's peak memory bandwidth and matrix throughput. They are published figures, not our measurements."""

    memory_tb_s: float
    tflops: Mapping[str, float]  # dense matrix products, by operand format
    source: str

    def memory_us(self, work: Work) -> float:
        return work.bytes / self.memory_tb_s / 1e6

    def compute_us(self, work: Work) -> float | None:
        rate = self.tflops.get(work.operands)
        return work.flops / rate / 1e6 if rate and work.flops else None

    def __str__(self) -> str:
        rates = ", ".join(f"{operands} {rate:,.0f}" for operands, rate in self.tflops.items())
        return f"{self.memory_tb_s:g} TB/s; dense TFLOP/s: {rates}. {self.source}"


PEAK_RATES = {
    "sm90-132": PeakRates(
        3.35,
        {"bf16": 989.4, "fp8": 1978.9, "fp4": 989.4},
        "NVIDIA's peak figures for the H100 SXM5, as listed at glennklockwood.com/garden/processors/h100. It has no "
        "FP4 instruction, so FP4 counts at the bf16 rate.",
    ),
    "gfx950-256": PeakRates(
        8.0,
        {"bf16": 2500, "fp8": 5000, "fp4": 10_000},
        "AMD's peak figures for the MI355X: the memory's as listed at "
        "gangliao.me/blog/2026/amd-gpu-architecture-deep-dive, "
        "the rest from AMD's article Introduction to Matrix Core Programming on AMD CDNA3 and CDNA4 architecture.",
    ),
}
PEAK_RATES["sm90-132-h200"] = PeakRates(
    4.8, PEAK_RATES["sm90-132"].tflops, "NVIDIA's peak figures for the H200 SXM, which is an H100 with faster memory."
)
PEAK_RATES["gfx950-256-mi350x"] = PeakRates(
    8.0,
    {operands: rate * 2200 / 2400 for operands, rate in PEAK_RATES["gfx950-256"].tflops.items()},
    "AMD's peak figures for the MI355X, with the TFLOP/s scaled from its 2,400 MHz to the MI350X's 2,200.",
)


def failures(stored: StoreView, groups: Iterable[Ranking] = ()) -> TableView:
    """Failed trials, grouped where the first lines of their errors differ only in numbers."""
    grouped: dict[tuple[str, ...], list[tuple[Series, Trial]]] = {}
    for series, trial in stored.failures():
        first_line = trial.error.removeprefix("in the final race: ").partition("\n")[0]
        reason = re.sub(r"\b(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[+-]?\d+)?)\b", "N", first_line)[:_REASON_LENGTH]
        grouped.setdefault((series.task, series.device, series.variant, trial.status, reason), []).append(
            (series, trial)
        )
    rows = [
        dict(zip(("task", "device", "variant", "status", "reason"), key, strict=True))
        | {"configs": len(found), "shapes": len({series.shape for series, _ in found})}
        | {"shape": found[-1][0].shape, "config": found[-1][1].config, "error": found[-1][1].error}
        for key, found in sorted(grouped.items(), key=lambda item: (item[0][:2], -len(item[1])))
    ]
    counts = [number("configs", "configs", "{}"), number("shapes", "shapes", "{}")]
    example = [*hidden("shape"), config_column(heading="for example"), *hidden("error")]
    return TableView([*plain("task", "device", "variant", "status"), *counts, *plain("reason"), *example], rows)


def trials(stored: StoreView, groups: Iterable[Ranking] = ()) -> TableView:
    """Every trial, with a note on how to run one in the foreground."""
    error = Column("error", "error", lambda row: row["error"].partition("\n")[0])
    columns = [*plain("task", "device", "shape", "variant", "timing", "status"), TIME, config_column(), error]
    found = stored.trials()
    if any(series.origin == Origin.LEADERBOARD and series.toolchain for series, _ in found):
        columns.insert(5, Column("mode", "mode", lambda row: row.get("mode", "")))
    return TableView(columns, [trial_data(*pair) for pair in found], _how_to_try(stored, found))


def _how_to_try(stored: StoreView, found: Sequence[tuple[Series, Trial]]) -> list[str]:
    """An `autotune try` command for the last failed trial, or for the last trial if none failed."""
    if not found:
        return []
    series, trial = max(reversed(found), key=lambda pair: pair[1].status != Status.OK)
    options = {"task": stored.task_option(series.task) or "FILE.py", "shape": str(series.shape)}
    is_of_a_file = series.variant.startswith(VARIANT_PREFIX)
    options |= (
        {"submission": f"{series.variant.removeprefix(VARIANT_PREFIX)}.py"}
        if is_of_a_file
        else {"variant": series.variant}
    )
    options["config"] = json.dumps(trial.config)
    words = (f"--{name}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}" for name, value in options.items())
    return ["To run one config in the foreground and see its error:", f"  autotune try {' '.join(words)}"]


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _place(tuned: TunedShape) -> dict[str, Any]:
    return tuned.group._asdict() | {"shape": tuned.shape}


def _labels(row: Row) -> str:
    origin = {row["origin"]: row["origin"] != Origin.MEASURED}
    text = labels_text(stale=row["stale"], lossy=row["lossy"], synchronises=row["synchronises"], **origin)
    text += f" from {row['note']}" if row["origin"] == Origin.IMPORTED and row["note"] else ""
    return ", ".join(filter(None, [text, row["unusable"] and f"unusable: {row['unusable']}"]))


def _winner_row(stored: StoreView, winner: Winner) -> dict[str, Any]:
    task, tried = stored.tasks.get(winner.series.task), stored.tried(winner.series)
    db = None if stored.store.path == store_path(None) else stored.store.path
    outdated = is_outdated(winner, task) and f"{OUTDATED}; {renewal(winner, task, db)}"
    return winner_data(winner) | {
        "stale": is_stale(winner, task),
        "unusable": outdated or why_unusable(winner, task) or str(stored.failure_of(winner) or "") or None,
        "gain_over_default": _ratio(winner.default_us, winner.time_us),
        "gain_over_baseline": _ratio(winner.baseline_us, winner.time_us),
        "trials": sum(tried.values()),
        "failures": failures_text(tried),
    }


_WINNER_COLUMNS = [
    *plain("task", "device", "shape", "variant", "timing"),
    TIME,
    number("gain_over_default", "over default", "{:.2f}x"),
    number("gain_over_baseline", "over baseline", "{:.2f}x"),
    number("trials", "trials", "{}"),
    *plain("failures"),
    Column("stale", "labels", _labels),
    *hidden("spread_us", "origin", "lossy", "synchronises", "unusable", "note"),
    config_column(),
]


def winners(stored: StoreView, groups: Iterable[Ranking]) -> TableView:
    """Each variant's winner, the best of a shape first."""
    wanted = set(groups)
    rows = [_winner_row(stored, w) for w in stored.winners if Ranking.of(w.series) in wanted]
    others = len(stored.every_winner) - len(stored.winners)
    kept = [f"{others} more winner(s) are kept for other toolchains or earlier code: see --table history."]
    return TableView(_WINNER_COLUMNS, rows, [*_mean_notes(stored, wanted), *kept * bool(others)])


def history(stored: StoreView, groups: Iterable[Ranking] = ()) -> TableView:
    """The winners of every source and toolchain."""
    rows = [
        _winner_row(stored, winner) | {"source": winner.series.source, "toolchain": _toolchain_text(winner.series)}
        for winner in stored.every_winner
    ]
    view = TableView([*_WINNER_COLUMNS, *hidden("source"), *plain("toolchain")], rows)
    return view.without("gain_over_baseline", "failures")


def _toolchain_text(series: Series) -> str:
    versions = json.loads(series.toolchain) if series.origin == Origin.MEASURED else {}
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def ranges(stored: StoreView, groups: Iterable[Ranking] = ()) -> TableView:
    """The config for each interval of a tuned range."""
    rows = [
        _winner_row(stored, winner)
        | {"range": str(span), "dim": span.dim, "low": span.low, "high": span.high, "timed_at": winner.series.shape}
        for span, winner in stored.ranges
    ]
    columns = [*plain("task", "device", "range"), *hidden("dim", "low", "high"), *plain("variant", "timing"), TIME]
    labels = [column for column in _WINNER_COLUMNS if column.name in ("stale", "lossy", "unusable", "config")]
    return TableView([*columns, Column("timed_at", "timed at"), *labels], rows)


def best(stored: StoreView, groups: Iterable[Ranking]) -> TableView:
    """Each shape's winner."""
    groups = list(groups)
    rows = [_winner_row(stored, tuned.best) for tuned in _tuned(stored, groups)]
    return TableView(_WINNER_COLUMNS, rows, _mean_notes(stored, groups)).without("trials", "failures")


def _tuned(stored: StoreView, groups: Iterable[Ranking]) -> list[TunedShape]:
    return [tuned for group in groups for tuned in stored.groups[group]]


def means(stored: StoreView, groups: Iterable[Ranking]) -> TableView:
    """The leaderboard's score: the geometric mean over its timed shapes, which is given only if all have a time."""
    rows = []
    for group in groups:
        task = stored.tasks.get(group.task)
        listed = [task.shape(shape) for shape in task.shape_sets.get("leaderboard", ())] if task else []
        timed = [tuned.best for tuned in stored.groups[group] if tuned.shape in listed and tuned.best.time_us]

        def mean(values: Sequence[float | None], wanted: int = len(listed)) -> float | None:
            known = [value for value in values if value]
            return statistics.geometric_mean(known) if len(known) == wanted else None

        if timed:
            time_us = mean([winner.time_us for winner in timed])
            gains = {
                f"gain_over_{n}": _ratio(mean([getattr(w, f"{n}_us") for w in timed]), time_us)
                for n in ("default", "baseline")
            }
            rows.append(group._asdict() | {"timed": len(timed), "shapes": len(listed), "time_us": time_us} | gains)
    gains_shown = [column for column in _WINNER_COLUMNS if column.name.startswith("gain")]
    return TableView([*plain("task", "device", "timing", "origin", "timed", "shapes"), TIME, *gains_shown], rows)


def _mean_notes(stored: StoreView, groups: Collection[Ranking]) -> list[str]:
    notes = []
    for row in means(stored, sorted(groups)).rows:
        what = f"Leaderboard geometric mean of {row['task']} on {row['device']} ({row['timing']}, {row['origin']})"
        gains = (f"{gain:.2f}x over the {n}" for n in ("default", "baseline") if (gain := row[f"gain_over_{n}"]))
        missing = f"none yet, with {row['timed']} of its {row['shapes']} shapes timed"
        notes.append(f"{what}: {', '.join([time_text(row['time_us']), *gains]) if row['time_us'] else missing}.")
    origins = {group.origin for group in groups}
    return notes + [LEADERBOARD_TIMING] * bool(notes or Origin.LEADERBOARD in origins)


def variants(stored: StoreView, groups: Iterable[Ranking]) -> TableView:
    """The variants side by side: each one's best time, and how many times the winner's that is."""
    shapes = [tuned for tuned in _tuned(stored, groups) if tuned.best.time_us]
    names = list(dict.fromkeys(winner.series.variant for tuned in shapes for winner in tuned.winners))

    def column(name: str) -> Column:
        def show(row: Row) -> str:
            gap = _ratio(row[f"{name} (us)"], row["time_us"])
            return (
                "-"
                if gap is None
                else time_text(row[f"{name} (us)"]) + (" (best)" if name == row["variant"] else f" ({gap:.2f}x)")
            )

        return Column(f"{name} (us)", name, show, is_number=True)

    rows = [
        _place(tuned)
        | {"variant": tuned.best.series.variant, "time_us": tuned.best.time_us}
        | {f"{name} (us)": None for name in names}
        | {f"{winner.series.variant} (us)": winner.time_us for winner in tuned.winners}
        for tuned in shapes
    ]
    return TableView([*_PLACE, *map(column, names)], rows)


def limits(stored: StoreView, groups: Iterable[Ranking], known: Mapping[str, PeakRates] = PEAK_RATES) -> TableView:
    """The least time that the device's memory and its matrix units allow, and the share of each that is reached."""
    rows, notes = [], []
    for tuned in _tuned(stored, groups):
        group, time_us = tuned.group, tuned.best.time_us
        task, device = stored.tasks.get(group.task), known.get(group.device)
        if not (task and task.work):
            notes.append(
                f"The work of task {group.task} is not known: that needs `work=` in its Task, and --task with its file."
            )
        elif time_us and tuple(tuned.shape) == tuple(task.dims):
            notes.append(f"PeakRates of {group.device}: {device or 'not known; --memory-tb-s and --tflops give them.'}")
            work = task.work(tuned.shape, tuned.best.series.variant)
            memory_us, compute_us = (device.memory_us(work), device.compute_us(work)) if device else (None, None)
            rows.append(
                _place(tuned)
                | {"time_us": time_us, "tb_s": work.bytes / time_us / 1e6, "tflops": work.flops / time_us / 1e6}
                | {"of_memory_limit": _ratio(memory_us, time_us), "of_compute_limit": _ratio(compute_us, time_us)}
                | {"least_us": memory_us and max(memory_us, compute_us or 0)}
                | {"bound": memory_us and ("memory" if memory_us >= (compute_us or 0) else "compute")}
            )
    figures = [
        number("tb_s", "TB/s", "{:.3g}"),
        number("of_memory_limit", "of memory limit", "{:.0%}"),
        number("tflops", "TFLOP/s", "{:,.3g}"),
        number("of_compute_limit", "of compute limit", "{:.0%}"),
        number("least_us", "least possible", "{:,.2f} µs"),
        Column("bound", "set by"),
    ]
    return TableView([*_PLACE, TIME, *figures], rows, list(dict.fromkeys(notes)))


def parameters(stored: StoreView, groups: Iterable[Ranking]) -> TableView:
    """For each shape's winning variant, each parameter's share of the variation in log time."""
    from autotune.report.importance import importances

    rows = []
    for tuned in _tuned(stored, groups):
        name = tuned.best.series.variant
        shares = importances([trial for trial in stored.search_of(tuned) if trial.variant == name])
        rows += [
            _place(tuned)
            | {"variant": name, "parameter": key, "share": share, "best": repr(tuned.best.config.get(key))}
            for key, share in shares.items()
        ]
    columns = [
        *_PLACE,
        *plain("variant", "parameter"),
        number("share", "share", "{:.0%}"),
        Column("best", "winner's value"),
    ]
    return TableView(columns, rows)


def file_scores(stored: StoreView) -> TableView:
    """The leaderboard's scores for whole submissions, from imported results."""
    scores = [
        s for s in stored.store.file_scores() if stored.task in (None, s.task) and stored.device in (None, s.device)
    ]
    results = ((score, FileResult.of(score)) for score in scores)
    rows = [
        vars(score) | {"geomean_us": each.geomean_us, "failure": each.failure, "tables": each.tables}
        for score, each in sorted(results, key=lambda pair: bool(pair[1].failure))
        if each.geomean_us or (each.failure and not each.has_rows)
    ]
    mean = Column(
        "geomean_us", "geometric mean", lambda row: row["failure"] or time_text(row["geomean_us"]), is_number=True
    )
    return TableView([*plain("task", "device"), Column("file_name", "file"), mean, *plain("tables")], rows)


TABLES = {
    make.__name__: make
    for make in (winners, best, ranges, history, means, variants, limits, parameters, failures, trials)
}
