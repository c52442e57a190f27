"""The search of a kernel's own list."""

import itertools
import math
import random

import pytest

from autotune.capture.listed import ListSearch
from autotune.records import Status, Trial

VALUES = {"BM": (32, 64, 128), "BN": (32, 64, 128), "num_warps": (1, 2, 4, 8), "num_stages": (2, 3, 4)}
GRID = [dict(zip(VALUES, row, strict=True)) for row in itertools.product(*VALUES.values())]


def searched(listed, outcome):
    """`outcome` gives a time, or a status."""
    search, trials = ListSearch(listed), {}
    while asked := search.next_round(trials, 5):
        for each in asked:
            found = outcome(each.config)
            trials[each] = Trial(each.variant, each.config, *([found] if found in list(Status) else [Status.OK, found]))
    return list(trials.values())


def bowl(best):
    return lambda config: math.prod(1.4 ** abs(math.log2(config[name] / best[name])) for name in best)


def fastest(trials):
    return min(trials, key=lambda trial: trial.time_us or math.inf).config


@pytest.mark.parametrize("best", random.Random(0).sample(GRID, 8))
def test_the_best_of_a_grid_is_found_in_under_half_of_it(best):
    trials = searched(GRID, bowl(best))
    assert fastest(trials) == best
    assert len(trials) < len(GRID) / 2


def test_each_tile_has_a_vote_and_the_smallest_and_largest_come_first():
    tiles = [(each.config["BM"], each.config["BN"]) for each in ListSearch(GRID).opening]
    assert (tiles[:2], len(tiles), len(set(tiles))) == ([(32, 32), (128, 128)], 9, 9)


def test_a_tile_that_first_fails_for_its_memory_gets_fewer_stages():
    best = {"BM": 128, "BN": 128, "num_warps": 4, "num_stages": 2}

    def outcome(config):
        if config["BM"] * config["BN"] < 128 * 128:
            return config["BM"] * config["BN"]  # all the others lead away from it
        return Status.COMPILE_FAILED if config["num_stages"] > 2 else bowl(best)(config)

    assert fastest(searched(GRID, outcome)) == best


@pytest.mark.parametrize(
    ("listed", "outcome"),
    [
        (GRID[::14], bowl(GRID[0])),
        ([GRID[0] | {"BM": 32 * size} for size in range(1, 40)], bowl(GRID[0])),
        (GRID, lambda config: Status.WRONG_RESULT if config["BM"] == 64 else bowl(GRID[0])(config)),
        (GRID, lambda config: 1.0 if config == GRID[-1] else Status.COMPILE_FAILED),
        (GRID, lambda config: 1.0 if config == GRID[0] else Status.RUN_FAILED),
    ],
    ids=["short", "hand-picked", "some are wrong", "few compile", "few run"],
)
def test_some_lists_are_tried_whole(listed, outcome):
    assert len(searched(listed, outcome)) == len(listed)


def test_configs_need_not_set_the_same_values():
    listed = [
        {"B": size, **more} for size in (16, 32, 64) for more in ({}, {"maxnreg": 128}, {"mode": "a"}, {"mode": 1})
    ]
    assert fastest(searched(listed, lambda config: 1 / config["B"] / (1 + ("maxnreg" in config)))) == listed[9]
