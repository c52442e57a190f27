"""Inside the program: which keys of a kernel are worth keeping, and which of its integers are seeds."""

from collections.abc import Mapping
from typing import Any

from autotune.capture.folder import DEFAULT_KEYS
from autotune.launches.launch import Launch
from autotune.records import Shape
from autotune.serve.evidence import for_any, sizes_in
from autotune.serve.memo import remember

_CREEPING_KEYS = 16  # of a length that grows, before it counts as one
_SMALL_STEP = 8
_SPARE = 4  # times as many keys are saved as are tuned, since the heaviest are known only at the end
_RECORD = 1.25  # times the weight of the heaviest so far
_OUTLIER = 4  # times the mean weight


class KeyQuota:
    """For one kernel, so that none crowds another out. A key's *weight* is its launches times its tensors' bytes.

    most: the keys that are kept whatever their weight. None leaves that to the way in which they change.
    """

    def __init__(self, most: int | None) -> None:
        self._most, self._most_creeping = most or DEFAULT_KEYS, most or _CREEPING_KEYS
        self.kept = self.dropped_keys = self.dropped_launches = 0
        self._creeping = self._total = self._record = 0
        self._waiting: dict[Shape, int] = {}  # the launches of keys that are not kept
        self._last = self._last_new = Shape()

    def note_kept(self, key: Shape, tensor_bytes: int) -> None:
        self._total, self._last = self._total + tensor_bytes, key

    def admit(self, key: Shape, tensor_bytes: int) -> int:
        """For a launch whose key is not kept yet. Its launches so far if it is kept from now on, and else 0."""
        launches, has_come_back = self._waiting.get(key, 0) + 1, key in self._waiting and key != self._last
        creeps = any(_is_close(value, self._last_new.get(dim)) for dim, value in key.items())
        self.note_kept(key, tensor_bytes)
        if launches == 1:
            self._last_new, self.dropped_keys = key, self.dropped_keys + 1
        weight, mean = launches * tensor_bytes, self._total / (self.kept + self.dropped_keys)
        has_room = launches == 1 and self.kept < self._most and not (creeps and self._creeping >= self._most_creeping)
        is_heavy = weight > mean * (1 if has_come_back else _OUTLIER) and self.kept < _SPARE * self._most
        if not (has_room or is_heavy or weight > _RECORD * self._record):
            remember(self._waiting, key, launches)
            self.dropped_launches += 1
            return 0
        self._waiting.pop(key, None)
        self.kept, self.dropped_keys = self.kept + 1, self.dropped_keys - 1
        self.dropped_launches -= launches - 1
        self._creeping, self._record = self._creeping + creeps, max(self._record, weight)
        return launches


def _is_close(value: Any, other: Any) -> bool:
    return type(value) is type(other) is int and 0 < abs(value - other) < _SMALL_STEP


class SeedFinder:
    """A *seed* is an integer that varies while the tensors' shapes and the grid stay the same, and that steers nothing.

    sizes: those that have changed the grid, and so are no seeds after all.
    """

    def __init__(self, known: frozenset[str]) -> None:
        self.seeds, self.sizes = set(known), set[str]()
        self._first: dict[object, tuple[Mapping[str, int], object]] = {}

    def hear(self, launch: Launch, key: Shape, possible: list[str]) -> None:
        others = tuple(sizes_in(value) for name, value in launch.arguments.items() if name not in possible)
        place, values = (for_any(key, possible), others), {name: launch.arguments[name] for name in possible}
        if place not in self._first:
            remember(self._first, place, (values, _grid_of(launch)))
        elif changed := {name for name in possible if self._first[place][0].get(name) != values[name]}:
            is_same = (grid := _grid_of(launch)) is not None and grid == self._first[place][1]
            self.sizes |= set() if is_same else changed
            self.seeds = (self.seeds | changed) - self.sizes


def _grid_of(launch: Launch) -> object:
    """With its smallest tiles, which follow a size most closely. None if that can't be worked out."""
    tiles = [config.all_kwargs() for config in launch.triton.configs] or [{}]
    smallest = min(tiles, key=lambda values: sum(each for each in values.values() if type(each) is int))
    try:
        return tuple(launch.grid(launch.arguments | smallest) if callable(launch.grid) else launch.grid)
    except Exception:
        return None
