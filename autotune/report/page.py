"""The HTML report, with its charts in SVG. It is one file, which has no script and fetches nothing."""

import io
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, PercentFormatter

from autotune.core.devices import named_device
from autotune.core.text import config_text, time_text
from autotune.records import Trial, Winner
from autotune.report import store_tables
from autotune.report.importance import importances
from autotune.report.store_tables import PeakRates
from autotune.report.store_view import Ranking, StoreView

MOST_FIGURES = 40  # each takes about half a second and 100 KB
_IN_THE_HEADING = ("task", "device", "timing")
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # names are the user's
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
}
_PAUSE_S = 120  # a longer gap lies between two runs
_MOST_DOTS = 600
_MOST_BARS = 8
_MOST_CELLS = 12  # along one side
_LABEL_LENGTH = 24
_INK, _ACCENT = "#1c2430", "#2563a8"


def render(stored: StoreView, limits: Mapping[str, PeakRates]) -> str:
    numbers = itertools.count()
    groups = sorted(stored.groups, key=lambda group: (not group.timing, group))
    sections = [_section(stored, group, limits, numbers) for group in groups]
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(config=config_text, time=time_text)
    return environment.get_template("page.html").render(
        store=stored.store.path.name,
        sections=sections,
        ranges=store_tables.ranges(stored),
        leaderboard_timing=store_tables.LEADERBOARD_TIMING,
        failures=store_tables.failures(stored).without("config"),
        file_scores=store_tables.file_scores(stored),
    )


def _section(
    stored: StoreView, group: Ranking, limits: Mapping[str, PeakRates], numbers: "itertools.count[int]"
) -> dict[str, Any]:
    shapes, searches, left_out = stored.groups[group], [], 0
    variants = sorted({winner.series.variant for tuned in shapes for winner in tuned.winners})
    for tuned in (tuned for tuned in shapes if tuned.best.time_us and stored.tried(tuned.best.series)):
        if (number := next(numbers)) >= MOST_FIGURES:
            left_out += 1
            continue
        trials = stored.search_of(tuned)
        if any(trial.time_us for trial in trials):
            # Safe as markup: matplotlib has escaped the names in it.
            figure = Markup(search_figure(trials, tuned.best, variants, number))
            searches.append({"shape": tuned.shape, "winner": tuned.best, "trials": len(trials), "figure": figure})
    device, best = named_device(group.device), store_tables.best(stored, [group]).without(*_IN_THE_HEADING)
    best = best if group.timing else best.without("time_us", "gain_over_default", "gain_over_baseline")
    best = replace(best, notes=()).brief()
    labels = {row["shape"]: next(c for c in best.columns if c.name == "shape").text(row) for row in best.rows}
    return {
        "labels": labels,
        "group": group,
        "device": str(device or group.device),
        "dims": ",".join(shapes[0].shape),
        "mean": next(iter(store_tables.means(stored, [group]).rows), None),
        "best": best,
        "variants": store_tables.variants(stored, [group]).without(*_IN_THE_HEADING).brief(),
        "limits": store_tables.limits(stored, [group], limits).without(*_IN_THE_HEADING),
        "searches": searches,
        "left_out": left_out,
    }


def search_figure(trials: Sequence[Trial], winner: Winner, variants: Sequence[str], number: int) -> str:
    """The charts of one shape's search, as SVG.

    variants: all those of the page, so that each keeps its colour.
    number: keeps this figure's ids apart from those of the others.
    """
    colours = {name: f"C{i % 10}" for i, name in enumerate(variants)}
    own = [trial for trial in trials if trial.variant == winner.series.variant and trial.time_us]
    shares = importances(own)
    style: Any = _STYLE | {"svg.hashsalt": str(number)}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs, which the browser draws
        figure = Figure(figsize=(12, 6.2), layout="constrained")
        halves = figure.add_gridspec(2)
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        by_trial, by_clock, by_variant = top.subplots(1, 3)
        bars, cells = bottom.subplots(1, 2, width_ratios=(2, 3))
        _progress(by_trial, range(1, len(trials) + 1), trials, colours, "Best time against trials", "trials")
        by_trial.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _progress(
            by_clock, _seconds(trials), trials, colours, "Best time against wall time", "seconds from the first trial"
        )
        _variants(by_variant, trials, colours)
        _importance(bars, shares, winner.series.variant)
        _heat_map(cells, own, list(shares)[:2], winner)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _short(value: Any) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(value)) or "''"
    return text if len(text) <= _LABEL_LENGTH else f"{text[: _LABEL_LENGTH - 1]}…"


def _seconds(trials: Sequence[Trial]) -> list[float]:
    gaps = (later.created_at - earlier.created_at for earlier, later in itertools.pairwise(trials))
    return list(itertools.accumulate((gap if gap < _PAUSE_S else 0 for gap in gaps), initial=0.0))


def _log_axis(axis: Any, low: float, high: float) -> None:
    few = high / low < 8
    axis.set_major_locator(MaxNLocator(5) if few else LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(matplotlib.ticker.NullLocator())


def _progress(
    axes: Axes, places: Sequence[float], trials: Sequence[Trial], colours: Mapping[str, str], title: str, label: str
) -> None:
    good = [(place, trial.time_us, trial.variant) for place, trial in zip(places, trials, strict=True) if trial.time_us]
    xs, times, _ = zip(*good, strict=True)
    low = min(times)
    high = max(min(max(times), 6 * low), 1.05 * low) * 1.1  # slower configs would flatten what matters
    for name, colour in colours.items():
        dots = [dot[:2] for dot in good[:: math.ceil(len(good) / _MOST_DOTS)] if dot[2] == name and dot[1] < high]
        axes.plot(
            [x for x, _ in dots], [y for _, y in dots], "o", color=colour, markersize=3, alpha=0.55, markeredgewidth=0
        )
    axes.step([*xs, places[-1]], [*np.minimum.accumulate(times), low], where="post", color=_INK, linewidth=1.5)
    axes.set(yscale="log", ylim=(low / (high / low) ** 0.05, high), title=title, xlabel=label, ylabel="µs")
    _log_axis(axes.yaxis, low, high)
    axes.grid(axis="y", alpha=0.25)


def _variants(axes: Axes, trials: Sequence[Trial], colours: Mapping[str, str]) -> None:
    times = {name: [t.time_us for t in trials if t.variant == name and t.time_us] for name in colours}
    names = sorted((name for name in times if times[name]), key=lambda name: min(times[name]))
    for row, name in enumerate(names):
        dots = times[name][:: math.ceil(len(times[name]) / _MOST_DOTS)]
        spread = np.random.default_rng(0).uniform(-0.2, 0.2, len(dots))
        axes.plot(dots, row + spread, "o", color=colours[name], markersize=3.5, alpha=0.6, markeredgewidth=0)
        axes.plot([min(times[name])] * 2, [row - 0.3, row + 0.3], color=_INK, linewidth=1.5)
    axes.set_yticks(range(len(names)), [f"{_short(name)} ({len(times[name])})" for name in names])
    axes.set(xscale="log", ylim=(len(names) - 0.5, -0.5), title="Variants", xlabel="µs of each valid config")
    _log_axis(axes.xaxis, *axes.get_xlim())
    axes.grid(axis="x", alpha=0.25)


def _nothing(axes: Axes, title: str, why: str) -> None:
    axes.set_axis_off()
    axes.set_title(title)
    axes.text(0, 0.9, why, transform=axes.transAxes, color="grey")


def _importance(axes: Axes, shares: Mapping[str, float], variant: str) -> None:
    title = f"What mattered in {_short(variant)}"
    if not shares:
        return _nothing(axes, title, "No parameter was varied.")
    names = list(shares)[:_MOST_BARS]
    bars = axes.barh(range(len(names)), [shares[name] for name in names], color=_ACCENT, height=0.65)
    axes.bar_label(bars, [f"{shares[name]:.0%}" for name in names], padding=3)
    axes.set_yticks(range(len(names)), [_short(name) for name in names])
    axes.set(title=title, xlabel="share of the variation in log time", xlim=(0, max(0.1, *shares.values()) * 1.15))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _levels(trials: Sequence[Trial], name: str) -> list[Any]:
    """The values of a parameter that were tried, in order. If there are too many, those with the best times."""
    best_first = dict.fromkeys(trial.config.get(name) for trial in sorted(trials, key=lambda t: t.time_us or 0))
    return sorted(list(best_first)[:_MOST_CELLS], key=lambda v: (0, v) if isinstance(v, int | float) else (1, repr(v)))


def _heat_map(axes: Axes, trials: Sequence[Trial], names: Sequence[str], winner: Winner) -> None:
    title = "Best µs for each pair of the two that mattered most"
    if len(names) < 2:
        return _nothing(axes, title, "Fewer than two parameters were varied.")
    across, down = sorted(names, key=lambda name: -len(_levels(trials, name)))
    columns, rows = _levels(trials, across), _levels(trials, down)
    grid = np.full((len(rows), len(columns)), np.nan)
    for trial in trials:
        if trial.config.get(down) in rows and trial.config.get(across) in columns:
            cell = rows.index(trial.config.get(down)), columns.index(trial.config.get(across))
            grid[cell] = np.fmin(grid[cell], trial.time_us or np.nan)
    low = np.nanmin(grid)
    most = min(3, max(1.1, np.nanmax(grid) / low))
    scale = LogNorm(low, low * most**1.15, clip=True)  # so that the slowest cell is not as white as an empty one
    axes.pcolormesh(
        np.ma.masked_invalid(np.minimum(grid, low * most)),
        norm=scale,
        cmap="Blues_r",
        edgecolors="white",
        linewidth=1.5,
        alpha=0.9,
    )
    for (row, column), time_us in np.ndenumerate(grid):
        is_dark = not np.isnan(time_us) and scale(time_us) < 0.4
        text = "·" if np.isnan(time_us) else f"{time_us:,.{1 if time_us < 1000 else 0}f}"
        text += " ★" if (rows[row], columns[column]) == (winner.config.get(down), winner.config.get(across)) else ""
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color="white" if is_dark else _INK)
    axes.set_xticks(np.arange(len(columns)) + 0.5, [_short(value) for value in columns])
    axes.set_yticks(np.arange(len(rows)) + 0.5, [_short(value) for value in rows])
    axes.set(title=title, xlabel=f"{_short(across)}    (★ the winner, · no valid trial)", ylabel=_short(down))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
