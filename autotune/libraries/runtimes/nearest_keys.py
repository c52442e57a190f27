"""The rule by which both runtimes read a file, and its inverse. Standard library only.

A size gets the row of the nearest key, or of the first in the file if two are equally near. What a file serves is
written here as *steps*: each row under the lowest size that gets it, in order from 1.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise

from autotune.libraries.runtimes.layers import Stretch
from autotune.records import Config

Rows = Mapping[int, Config]  # by key, in the file's order
Steps = Mapping[int, Config]


def nearest_row(rows: Rows, size: int) -> Config:
    return rows[min(rows, key=lambda key: abs(key - size))]


def steps_of(rows: Rows) -> Steps:
    keys, ties = sorted(rows), _ties_that_go_up(rows)
    lows = [1, *((below + key) // 2 + (key not in ties) for below, key in pairwise(keys))]
    return merged(dict(zip(lows, map(rows.__getitem__, keys), strict=False)))


def _ties_that_go_up(rows: Rows) -> dict[int, int]:
    """For each key that wins the size halfway to the key below it, that key."""
    place = {key: number for number, key in enumerate(rows)}
    return {key: below for below, key in pairwise(sorted(rows)) if (below + key) % 2 == 0 and place[key] < place[below]}


def in_order(rows: Rows) -> Rows:
    """Sorted rows that serve what these do, which may take two more keys for a tie."""
    kept = dict(rows)
    for key, below in _ties_that_go_up(rows).items():
        if rows[key] != rows[below]:
            kept |= {(below + key) // 2 - 1: rows[below], (below + key) // 2: rows[key]}
    return dict(sorted(kept.items()))


def merged(steps: Steps) -> Steps:
    ordered = sorted(steps.items())
    return dict(ordered[:1] + [step for below, step in pairwise(ordered) if step[1] != below[1]])


def overlaid(steps: Steps, stretches: Iterable[Stretch]) -> Steps:
    """The steps with each stretch's config at its sizes. A later stretch covers an earlier one."""
    for low, high, config, _ in stretches:
        above = {}
        if high is not None and steps:
            resumed = steps[max(start for start in steps if start <= high + 1)]
            above = {high + 1: resumed} | {start: row for start, row in steps.items() if start > high}
        steps = {start: row for start, row in steps.items() if start < low} | {low if steps else 1: config} | above
    return merged(steps)


def fewest_keys(steps: Steps, preferred: Collection[int] = ()) -> Rows:
    """Sorted rows that serve these steps. Where there is a choice, a key is one of `preferred`.

    Two keys divide the sizes after `end` if their sum is 2 * end or one more, so each key fixes the next as its mirror
    image. A step gets a second key only when every image of its first would lie beyond the next step.
    """
    if not steps:
        return {}
    lows = list(steps)
    ends = [low - 1 for low in lows[1:]] + [2 * max([lows[-1], *preferred])]
    chain = [(1, ends[0], 0)]  # for each key: its least and greatest value, and its step
    for step, (end, next_end) in enumerate(pairwise(ends)):
        least, most, _ = chain[-1]
        if 2 * end - most > next_end:
            least, most = most + 1, end
            chain.append((least, most, step))
        chain.append((max(end + 1, 2 * end - most), min(next_end, 2 * end + 1 - least), step + 1))
    rows: dict[int, Config] = {}
    key, step_above = 0, None
    for least, most, step in reversed(chain):
        if step_above == step + 1:
            least, most = max(least, 2 * ends[step] - key), min(most, 2 * ends[step] + 1 - key)
        key, step_above = max((each for each in preferred if least <= each <= most), default=least), step
        rows[key] = steps[lows[step]]
    return dict(sorted(rows.items()))


def config_at(steps: Iterable[tuple[int, Config]], size: int) -> Config:
    return [config for low, config in steps if low <= size][-1]
