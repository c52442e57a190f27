"""The sizes of a range at which the best config so far looks too slow, and which deserve a search of their own.

One more row can cost a whole wave of tiles. The config that avoids it is often unlike any that won at a round size.
"""

import math
from collections.abc import Collection, Mapping

_WORTH_A_SEARCH = 1.08
_APART = 1.2  # the ratio of two sizes that are searched for this reason


def _expected_us(best_us: Mapping[int, float], size: int) -> float:
    """The lowest straight line from a smaller size to a larger one: a fixed cost, and a cost for each unit of size."""
    below, above = ([other for other in best_us if side * (other - size) > 0] for side in (-1, 1))
    lines = (best_us[a] + (best_us[b] - best_us[a]) * (size - a) / (b - a) for a in below for b in above)
    return min(lines, default=math.inf)


def dips(best_us: Mapping[int, float], open_sizes: Collection[int], done: Collection[int], most: int) -> list[int]:
    """The worst first. None is close to another, or to one that is `done`."""
    behind = {size: best_us[size] / _expected_us(best_us, size) for size in open_sizes if size in best_us}
    chosen: list[int] = []
    for size in sorted(behind, key=behind.__getitem__, reverse=True):
        if behind[size] > _WORTH_A_SEARCH and all(not 1 / _APART < size / other < _APART for other in [*done, *chosen]):
            chosen.append(size)
    return chosen[:most]
