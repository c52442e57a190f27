"""How much of a kernel's own list a run tries, and how often it misses the best, on lists cut from recorded spaces.

python benchmarks/lists.py FILES --seed 2
"""

import argparse
import itertools
import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autotune.capture.listed import ListSearch
from autotune.records import Candidate, Trial
from autotune.tasks.triton_kernel import VARIANT
from autotune.tuning.replay import Recorded, read_recorded

LISTS_OF_A_FILE, ATTEMPTS = 6, 3000


def grids(recorded: Recorded, rng: random.Random) -> Iterator[list[Trial]]:
    """A few neighbouring values of each tile and launch option, in all their combinations."""
    for _ in range(ATTEMPTS):
        values = []
        for name, levels in recorded.space.params.items():
            start, is_varied = rng.randrange(len(levels)), name.startswith(("BLOCK", "num_warps", "num_stages"))
            values.append(levels[start : start + (rng.choice([2, 3, 3, 4]) if is_varied else 1)])
        rows = [recorded.trials[row] for row in itertools.product(*values) if row in recorded.trials]
        if 20 <= len(rows) <= 300 and 2 * sum(bool(each.time_us) for each in rows) >= len(rows):
            yield rows


def picked(recorded: Recorded, rng: random.Random) -> Iterator[list[Trial]]:
    """From 12 to 40 unrelated configs of the faster half."""
    good = sorted((each for each in recorded.trials.values() if each.time_us), key=lambda each: each.time_us)
    while True:
        yield rng.sample(good[: len(good) // 2], rng.randint(12, 40))


def searched(rows: list[Trial], leaders: int) -> tuple[int, float]:
    """How many were tried, and the best of those over the best of all."""
    known = {Candidate(VARIANT, each.config): replace(each, variant=VARIANT) for each in rows}
    search, trials = ListSearch([each.config for each in rows]), {}
    while asked := search.next_round(trials, leaders):
        trials |= {each: known[each] for each in asked}
    found, best = (min(each.time_us for each in some.values() if each.time_us) for some in (trials, known))
    return len(trials), found / best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    files, rng = list(map(read_recorded, options.files)), random.Random(options.seed)
    for kind in (grids, picked):
        lists = [rows for each in files for rows in itertools.islice(kind(each, rng), LISTS_OF_A_FILE)]
        for weight, leaders in (("heavy", 5), ("light", 3)):
            tried, ratios = zip(*(searched(rows, leaders) for rows in lists), strict=True)
            print(
                f"{len(lists)} {kind.__name__}, {weight}: {sum(tried) / sum(map(len, lists)):.0%} tried; "
                f"geometric mean {statistics.geometric_mean(ratios):.3f}, {sum(each > 1.03 for each in ratios)} "
                f"more than 3% off, the worst {max(ratios):.2f}"
            )


if __name__ == "__main__":
    main()
