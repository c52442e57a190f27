"""A range's answers at ten sizes that it never timed, raced against tuning each of those sizes.

python benchmarks/ranges.py mxfp4 1..4096,7168,2048 64,7168,2048
python benchmarks/ranges.py mla 1..256,8192 32,8192

The last argument is the one shape whose search sets the scale of time. Both are whole commands, from empty caches.
"""

import argparse
import os
import random
import statistics
import tempfile
from functools import partial

from against import OURS, raced_us, run
from wall_time import empty_caches

from autotune import get_best_config, tune
from autotune.core.shapes import ShapeRange, parse_range, serving_distance
from autotune.db.store import Store
from autotune.records import Candidate, Shape
from autotune.tasks.load import load_task

SIZES = 10


def untimed_shapes(span: ShapeRange, store: Store) -> list[Shape]:
    """One from each tenth of the range's doublings, or the nearest to it that has no trial."""
    timed, rng, chosen = {series.shape[span.dim] for series in store.trial_counts()}, random.Random(0), []
    for tenth in range(SIZES):
        aim = span.low * (span.high / span.low) ** ((tenth + rng.random()) / SIZES)
        untimed = set(range(span.low, span.high + 1)) - timed - set(chosen)
        chosen += sorted(untimed, key=lambda size, aim=aim: abs(size - aim))[:1]
    return [span.at(size) for size in sorted(chosen)]


def answer(task: str, shape: Shape, db: str) -> Candidate:
    best = get_best_config(task, shape, db=db)
    return Candidate(best.variant, dict(best))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("task", "range", "shape"):
        parser.add_argument(name)
    task, text, one_shape = vars(parser.parse_args()).values()
    task = os.path.abspath(task) if task.endswith(".py") else task
    span = parse_range(text, load_task(task).dims)
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as whole:
        one_s = run(OURS, ["--task", task, "--shape", one_shape], one)["seconds"]
        result = run(OURS, ["--task", task, "--shape", text], whole)
        range_s, (covered,) = result["seconds"], result["ranges"]
        searching_s = max(winner.created_at for winner in Store(f"{whole}/db").winners()) - result["started"]
        print(f"searches {searching_s:.1f} s, then {covered['new_trials']} trials; bounds", end=" ")
        print(*(interval["high"] for interval in covered["intervals"]))
        print(f"one shape {one_s:.1f} s, the range {range_s:.1f} s: {range_s / one_s:.2f} times", flush=True)

        # The rival has a store of its own. To save time it finds the range's kernels built.
        os.environ.update(empty_caches(whole))
        ranged, alone = f"{whole}/db", f"{whole}/alone"
        shapes = untimed_shapes(span, Store(ranged))
        tune(task, shapes=shapes, db=alone)
        searched = [winner.series.shape for winner in Store(ranged).winners()]
        entrants = {}
        for shape in shapes:
            assert get_best_config(task, shape, db=ranged).match == "range"
            nearest = min(searched, key=partial(serving_distance, shape))
            entrants[shape] = [answer(task, *pair) for pair in ((shape, alone), (shape, ranged), (nearest, ranged))]

        ratios = []
        for shape, (alone_us, range_us, nearest_us) in raced_us(task, entrants, whole).items():
            ratios.append((range_us / alone_us, nearest_us / alone_us))
            print(f"{shape!s:18} alone {alone_us:9.2f} µs   range {ratios[-1][0]:.3f}   nearest {ratios[-1][1]:.3f}")
            if ratios[-1][0] > 1.05:
                print(f"  alone {entrants[shape][0]}\n  range {entrants[shape][1]}")
    for name, column in zip(("range", "nearest searched size"), zip(*ratios, strict=True), strict=True):
        print(f"{name}: geometric mean {statistics.geometric_mean(column):.3f}, worst {max(column):.3f}")


if __name__ == "__main__":
    main()
