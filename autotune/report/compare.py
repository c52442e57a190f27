"""Comparing the winners of two stores, or of two toolchains in one store, shape by shape."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autotune.core.text import time_text
from autotune.records import Candidate, Config, Series, Shape, Trial
from autotune.report.layout import Column, TableView, hidden, number, plain
from autotune.report.store_view import Ranking, StoreView


class ComparedWinner(NamedTuple):
    """A shape's best config on one side of a comparison. `name` is that of the side: a store or a toolchain."""

    name: str
    variant: str
    config: Config
    time_us: float | None
    spread_us: float | None = None


Pairs = Mapping[tuple[Ranking, Shape], Sequence[ComparedWinner | None]]


def between_stores(other: StoreView, ours: StoreView) -> TableView:
    pairs: dict[tuple[Ranking, Shape], list[ComparedWinner | None]] = {}
    for side, stored in enumerate((other, ours)):
        for tuned in stored.tuned():
            best = tuned.best
            found = ComparedWinner(
                str(stored.store.path), best.series.variant, best.config, best.time_us, best.spread_us
            )
            pairs.setdefault((tuned.group, tuned.shape), [None, None])[side] = found
    return _comparison(pairs, names_shown=False, notes=[f"A is {other.store.path}; B is {ours.store.path}."])


def between_toolchains(stored: StoreView) -> TableView:
    """Compare each shape under the last two toolchains that raced it. Its finalists outlast its winners."""
    raced: dict[tuple[Ranking, Shape], list[tuple[Series, Trial]]] = {}
    for series, trial in stored.finalists():
        task = stored.tasks.get(series.task)
        if not ((variant := task and task.find_variant(series.variant)) and variant.opt_in):
            raced.setdefault((Ranking.of(series), series.shape), []).append((series, trial))
    last_two = {place: _best_by_toolchain(entrants)[-2:] for place, entrants in raced.items()}
    pairs = {place: _named_by_difference(sides) for place, sides in last_two.items() if len(sides) == 2}
    return _comparison(pairs, names_shown=True, notes=["A is the earlier toolchain."])


def _best_by_toolchain(entrants: Sequence[tuple[Series, Trial]]) -> list[ComparedWinner]:
    """Each toolchain's fastest finalist, the oldest first.

    Only the variants that use a library record its version. So if a library has changed, only they are compared.
    """
    versions = [json.loads(series.toolchain) for series, _ in entrants]
    shared = set.intersection(*map(set, versions))
    changed = {name for name in set().union(*versions) - shared if len({v[name] for v in versions if name in v}) > 1}
    latest: dict[str, dict[Candidate, Trial]] = {}
    for found, (_, trial) in zip(versions, entrants, strict=True):
        if changed <= found.keys():
            name = json.dumps({n: v for n, v in found.items() if changed or n in shared})
            latest[name] = latest.pop(name, {}) | {trial.candidate: trial}
    fastest = {name: min(trials.values(), key=lambda t: t.time_us or math.inf) for name, trials in latest.items()}
    return [
        ComparedWinner(name, trial.variant, trial.config, trial.time_us, _spread(trial))
        for name, trial in fastest.items()
    ]


def _spread(trial: Trial) -> float | None:
    quartiles = statistics.quantiles(trial.samples_us) if len(trial.samples_us) > 1 else None
    return (quartiles[2] - quartiles[0]) / 2 if quartiles else None


def slowdowns(comparison: TableView, allowed: float) -> list[str]:
    """The shapes where B is slower than A by more than that share of A's time, and by more than their two spreads."""
    found = []
    for row in (row for row in comparison.rows if row["gain"]):
        a, b = row["a_time_us"], row["b_time_us"]
        if b - a > max(allowed * a, (row["a_spread_us"] or 0) + (row["b_spread_us"] or 0)):
            place = f"{row['task']} at {row['shape']} on {row['device']} ({row['timing']})"
            found.append(f"{place} is {b / a - 1:.1%} slower: {time_text(b)}, from {time_text(a)}.")
    return found


def _named_by_difference(sides: Sequence[ComparedWinner]) -> list[ComparedWinner]:
    a, b = (json.loads(side.name) for side in sides)
    differing = [name for name in a | b if a.get(name) != b.get(name)]
    return [
        side._replace(name=", ".join(f"{n} {v[n]}" for n in differing if n in v))
        for side, v in zip(sides, (a, b), strict=True)
    ]


def _comparison(pairs: Pairs, names_shown: bool, notes: list[str]) -> TableView:
    rows = []
    gains: dict[Ranking, list[float]] = {}
    for (group, shape), (a, b) in sorted(pairs.items(), key=lambda item: (item[0][0], item[0][1].order)):
        row: dict[str, Any] = group._asdict() | {"shape": shape}
        for letter, side in (("a", a), ("b", b)):
            row |= {f"{letter}_{field}": side and getattr(side, field) for field in ComparedWinner._fields}
        row["gain"] = a.time_us / b.time_us if a and b and a.time_us and b.time_us else None
        row["change"] = _change(a, b)
        rows.append(row)
        gains.setdefault(group, []).extend([row["gain"]] if row["gain"] else [])
    columns = [*plain("task", "device", "timing"), *hidden("origin"), *plain("shape")]
    for letter in "ab":
        columns += [Column(f"{letter}_name", letter.upper() if names_shown else None), *_side_columns(letter)]
    notes += [
        f"{group.task} on {group.device} ({group.timing}): B is {statistics.geometric_mean(found):.3f} times as fast, "
        f"by geometric mean over {len(found)} shape(s)."
        for group, found in gains.items()
        if found
    ]
    return TableView([*columns, number("gain", "B over A", "{:.2f}x"), *plain("change")], rows, notes)


def _side_columns(letter: str) -> list[Column]:
    variant, time = f"{letter}_variant", f"{letter}_time_us"
    return [
        Column(variant, f"{letter.upper()}'s winner"),
        Column(time, f"{letter.upper()}'s time", lambda row: row[variant] and time_text(row[time]), is_number=True),
        *hidden(f"{letter}_config", f"{letter}_spread_us"),
    ]


def _change(a: ComparedWinner | None, b: ComparedWinner | None) -> str:
    if not (a and b):
        return f"only in {'A' if a else 'B'}"
    changed = [name for name in {**a.config, **b.config} if a.config.get(name) != b.config.get(name)]
    text = " ".join(f"{name}={a.config.get(name)!r}->{b.config.get(name)!r}" for name in changed)
    return "another variant" if a.variant != b.variant else text or "none"
