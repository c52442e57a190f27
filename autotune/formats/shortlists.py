"""The fewest configs that keep each of a captured kernel's keys near its winner, from the times in a store."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autotune.launches.kernel import LAUNCH_OPTIONS
from autotune.records import TIMINGS, Config, Series, Status, Trial, Winner, encode_config
from autotune.serve.evidence import LaunchEvidence, config_digest
from autotune.serve.failures import Verdict, is_fault, standing_failure
from autotune.tasks.triton_kernel import VARIANT, is_text_for_object, tile_of, tiles_of, without_unset_options

if TYPE_CHECKING:
    from autotune.db.store import Store

NEAR = 1.03
_MOST_STEPS = 50_000  # of the search for the smallest cover
Costs = Mapping[str, float]  # at one key: by a row's text, its time over the winner's


class NoShortlistError(Exception):
    """Says why a kernel keeps its list."""


@dataclass(frozen=True)
class KernelShortlist:
    """What one kernel's file is to say for one device.

    best, wrong: rows. A row stands for each listed config that has its tile, with the row's launch options.
    listed: the most configs that Triton would time at a key.
    costs: for each key at which a best row has a time, the least over the winner's.
    keys: how many have a winner, under any timing mode and toolchain.
    """

    best: Sequence[Config]
    wrong: Sequence[Config]
    listed: int
    costs: Sequence[float]
    keys: int
    remarks: Sequence[str]


def row_of(config: Config) -> dict[str, Any]:
    """Without hooks and other objects, which the file's own list supplies. The tile comes first."""
    values = {name: value for name, value in without_unset_options(config).items() if not is_text_for_object(value)}
    return dict(sorted(tiles_of(values).items())) | {name: values[name] for name in LAUNCH_OPTIONS if name in values}


def shortlist_of(store: "Store", winners: Sequence[Winner]) -> KernelShortlist:
    """`winners` are those of one function's present text on one device. A factory's are of several tasks."""
    tasks = sorted({winner.series.task for winner in winners})
    chosen = [winner for task in tasks for winner in _comparable([w for w in winners if w.series.task == task])]
    sources = {winner.series.source for winner in chosen}
    trials = [Verdict(*pair) for task in tasks for pair in store.trials(task=task, variant=VARIANT)]
    failures = _Failures([each for each in trials if each.series.source in sources])
    timed: dict[Series, list[Trial]] = {}
    for series, trial in [*trials, *(pair for task in tasks for pair in store.finalists(task=task, variant=VARIANT))]:
        timed.setdefault(series, []).append(trial)  # a raced time comes later, and replaces the search's
    tiles = {config_digest(each.config): tile_of(each.config) for each in {trial.candidate for _, trial in trials}}

    rows: dict[str, Config] = {}
    keys: list[Costs] = []
    with_a_choice = [winner for winner in chosen if len(LaunchEvidence.of(winner).listed) > 1]
    if not with_a_choice:
        raise NoShortlistError("it has one config at each tuned key, so Triton times nothing there")
    for winner in with_a_choice:
        costs: dict[str, float] = {}
        for config, cost in _costs(winner, timed.get(winner.series, []), tiles):
            if not failures.bars(row := row_of(config)):
                rows[text := encode_config(row)] = row
                costs[text] = min(cost, costs.get(text, math.inf))
        keys += [costs] if costs else []
    if not keys:
        raise NoShortlistError("each config that was timed, or its tile, has failed or is in doubt at some key")

    won = {encode_config(row_of(winner.config)) for winner in chosen}
    best = smallest_cover(keys, won)
    counts = {
        "won by a tile from beyond the list": sum(bool(LaunchEvidence.of(w).best_listed) for w in with_a_choice),
        "won by a config that may be wrong at another": sum(failures.bars(row_of(w.config)) for w in with_a_choice),
        "with one config": len(chosen) - len(with_a_choice),
        "tuned only with other callees, timing or toolchain": (tuned := len(_keys_of(winners))) - len(chosen),
    }
    return KernelShortlist(
        [rows[text] for text in best],
        failures.wrong,
        max(len(LaunchEvidence.of(winner).listed) for winner in with_a_choice),
        [_cost(costs, best) for costs in keys],
        tuned,
        [f"{count} key(s) {what}" for what, count in counts.items() if count],
    )


def _keys_of(winners: Iterable[Winner]) -> set[tuple[str, str]]:
    return {(winner.series.task, winner.series.shape.key) for winner in winners}


def _comparable(winners: Sequence[Winner]) -> list[Winner]:
    """Of one task, those of the newest code, the first timing mode, and the newest toolchain there."""
    source = max(winners, key=lambda winner: winner.created_at).series.source
    winners = [winner for winner in winners if winner.series.source == source]
    model = min(winners, key=lambda winner: (TIMINGS.index(winner.series.timing), -winner.created_at)).series
    return [w for w in winners if (w.series.timing, w.series.toolchain) == (model.timing, model.toolchain)]


def _costs(winner: Winner, trials: Sequence[Trial], tiles: Mapping[str, str]) -> Iterator[tuple[Config, float]]:
    """The configs of listed tiles that have a time at its key. One that lost the race is no faster than it.

    tiles: by a config's digest, which is all that is stored of the list.
    """
    evidence = LaunchEvidence.of(winner)
    listed = {tile_of(evidence.best_listed or winner.config), *map(tiles.get, evidence.listed)}
    times = {trial.candidate.key: (trial.config, trial.time_us) for trial in trials}
    times[encode_config(winner.config)] = winner.config, winner.time_us
    for config, time_us in times.values():
        if time_us and winner.time_us and tile_of(config) in listed:
            yield config, max(1.0, time_us / winner.time_us)


class _Failures:
    """What speaks against a kernel's configs, at any key and on any device, since Triton will use them at new keys."""

    def __init__(self, verdicts: Iterable[Verdict]) -> None:
        by_config: dict[tuple[Any, ...], list[Verdict]] = {}
        for each in verdicts:
            place = each.series.task, each.series.shape, each.series.device
            by_config.setdefault((place, each.trial.candidate), []).append(each)
        wrong: dict[str, Config] = {}
        self._passed: set[tuple[Any, str]] = set()
        self._failed: list[tuple[Any, Config]] = []
        for (place, candidate), found in by_config.items():
            row = row_of(candidate.config)
            telling = [each for each in found if each.trial.status == Status.OK or is_fault(each.trial)]
            if failure := standing_failure(telling):
                self._failed.append((place, row))
                wrong |= {} if failure.trial.is_doubt else {encode_config(row): row}
            elif telling:
                self._passed.add((place, encode_config(row)))
        self.wrong = [wrong[text] for text in sorted(wrong)]
        self._bars: dict[str, bool] = {}

    def bars(self, row: Config) -> bool:
        """It has failed; or its tile has, with other launch options, at a key where it has not passed itself."""
        if (text := encode_config(row)) not in self._bars:
            tile = tiles_of(row).items()
            self._bars[text] = any(
                failed.items() <= row.items() or (tile <= failed.items() and (place, text) not in self._passed)
                for place, failed in self._failed
            )
        return self._bars[text]


def _cost(costs: Costs, rows: Iterable[str]) -> float:
    return min(costs.get(row, math.inf) for row in rows)


def smallest_cover(keys: Sequence[Costs], preferred: Iterable[str] = ()) -> list[str]:
    """The fewest rows, and of those the cheapest. A key that none comes near gets its fastest.

    The search is exact until its steps are spent, and starts from the greedy answer.
    """
    near = [sorted(row for row in costs if costs[row] <= max(NEAR, min(costs.values()))) for costs in keys]
    near, favoured = sorted(near, key=len), set(preferred)
    covered: dict[str, int] = {}  # a bit for each key
    for place, rows in enumerate(near):
        for row in rows:
            covered[row] = covered.get(row, 0) | 1 << place

    def rank(rows: Sequence[str]) -> tuple[Any, ...]:
        costs = [_cost(each, rows) for each in keys]
        return len(rows), max(costs), sum(costs), len(set(rows) - favoured), sorted(rows)

    everything = (1 << len(near)) - 1
    greedy, left = list[str](), everything
    while left:
        greedy.append(max(covered, key=lambda row: (covered[row] & left).bit_count()))
        left &= ~covered[greedy[-1]]
    best, waiting, steps = rank(greedy), [(list[str](), everything)], 0
    while waiting and steps < _MOST_STEPS:
        rows, left = waiting.pop()
        steps += 1
        if not left:
            best, steps = min(best, rank(rows)), steps + len(keys) // 10
        elif len(rows) < best[0]:
            hardest = near[(left & -left).bit_length() - 1]
            waiting += [([*rows, row], left & ~covered[row]) for row in hardest]
    return best[-1]
