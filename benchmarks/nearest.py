"""What the nearest shape's winner costs on a shape never tuned, under several rules for which shape is nearest.

python benchmarks/nearest.py ../shared/spaces/h100/*.gz
"""

import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from autotune.core.shapes import serving_distance
from autotune.records import Shape
from autotune.tuning.replay import Recorded, read_recorded

Rule = Callable[[Shape, Shape], float]


def doublings(asked: Shape, known: Shape) -> list[float]:
    return [math.log2(known[dim] / size) for dim, size in asked.items()]


RULES: dict[str, Rule] = {
    "first dim double (in use)": serving_distance,
    "sum of doublings": lambda a, b: sum(map(abs, doublings(a, b))),
    "Euclidean doublings": lambda a, b: math.hypot(*doublings(a, b)),
    "first dim counts half": lambda a, b: sum(map(abs, doublings(a, b))) - abs(doublings(a, b)[0]) / 2,
    "total size": lambda a, b: abs(sum(doublings(a, b))),
    "larger shapes count half": lambda a, b: sum(step / 2 if step > 0 else -step for step in doublings(a, b)),
    "smaller shapes count half": lambda a, b: sum(step if step > 0 else -step / 2 for step in doublings(a, b)),
}


def cost(left_out: Recorded, others: list[Recorded], rule: Rule) -> float:
    """As a lookup does, pass over winners that are not legal here."""
    kin = [other for other in others if other is not left_out and other.task == left_out.task]
    for other in sorted(kin, key=lambda other: (rule(left_out.shape, other.shape), other.shape.order)):
        winner = min(other.trials, key=lambda row: other.trials[row].time_us or math.inf)
        if winner in left_out.trials:
            return (left_out.trials[winner].time_us or math.inf) / left_out.optimum_us
    return math.nan


def main() -> None:
    spaces = [read_recorded(Path(name)) for name in sys.argv[1:]]
    for name, rule in RULES.items():
        costs = [ratio for space in spaces if not math.isnan(ratio := cost(space, spaces, rule))]
        print(f"{name:28}geometric mean {statistics.geometric_mean(costs):.3f}  worst {max(costs):.2f} of {len(costs)}")


if __name__ == "__main__":
    main()
