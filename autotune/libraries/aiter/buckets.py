"""How one of aiter's GEMM files serves each M, and which of its keys to set so that some M get other configs.

aiter probes a list of bounds: `M_LEQ_b` upwards, then `M_GEQ_b` downwards, then `any`. A *bucket* is the sizes from
above one bound up to the next. A key also serves the buckets beside it that have none, so a change may need more keys.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.formats.winners import LARGEST_SIZE
from autotune.records import Config

STANDARD_BOUNDS = (1, *(4 << power for power in range(12)))  # older aiter lacks the 1
OWN_BOUNDS = "M_BOUNDS"  # in newer aiter, a file's list of this name replaces the standard bounds
BUCKET_KEY = re.compile(r"any|M_[LG]EQ_([1-9][0-9]{0,17})")


def is_note(key: str) -> bool:
    return key.startswith("_")


def is_bounds(value: Any) -> bool:
    is_sizes = isinstance(value, list | tuple) and all(type(b) is int and 0 < b < LARGEST_SIZE - 2 for b in value)
    return is_sizes and bool(value) and list(value) == sorted(set(value))


def bucket_rows(rows: Mapping[str, Any]) -> dict[str, Any]:
    """A file's members that hold configs. Raises ValueError for a member that no version of aiter could use."""
    if OWN_BOUNDS in rows and not is_bounds(rows[OWN_BOUNDS]):
        raise ValueError(f"bad row {OWN_BOUNDS}: it must be a list of rising, positive whole numbers")
    found = {key: row for key, row in rows.items() if key != OWN_BOUNDS and not is_note(key)}
    for key, row in found.items():
        if not BUCKET_KEY.fullmatch(key):
            raise ValueError(f"bad row {key[:40]}: its key must be M_LEQ_<n>, M_GEQ_<n> or any")
        if not isinstance(row, dict):
            raise ValueError(f"bad row {key}: it must be a dict with names as keys")
    return found


def bounds_named_in(rows: Mapping[str, Any]) -> set[int]:
    return {int(match[1]) for match in map(BUCKET_KEY.fullmatch, rows) if match and match[1]}


def key_order(key: str) -> tuple[Any, ...]:
    return bool(BUCKET_KEY.fullmatch(key)), key == "any", key.startswith("M_GEQ"), len(key), key


class KeyedSizes(NamedTuple):
    """The sizes from `low` to `high`, both included. The last bucket ends at LARGEST_SIZE."""

    low: int
    high: int

    @property
    def key(self) -> str:
        return f"M_GEQ_{self.low - 1}" if self.high == LARGEST_SIZE else f"M_LEQ_{self.high}"

    @property
    def probes(self) -> tuple[int, int]:
        """Two sizes that stand for all. They can differ, since `M_GEQ_b` takes b from the bucket that ends there."""
        return max(self.low, self.high - 1), self.high

    def __str__(self) -> str:
        if self.high == LARGEST_SIZE:
            return f"M>={self.low}"
        return f"M={self.low}" if self.low == self.high else f"M={self.low}..{self.high}"


@dataclass(frozen=True)
class BucketTable:
    """A file's members, as a lookup with these bounds reads them."""

    rows: Mapping[str, Any]
    bounds: tuple[int, ...]

    @property
    def buckets(self) -> list[KeyedSizes]:
        ends = (*self.bounds, LARGEST_SIZE)
        return [KeyedSizes(below + 1, high) for below, high in zip((0, *self.bounds), ends, strict=True)]

    def key_for(self, m: int) -> str | None:
        keys = [f"M_LEQ_{b}" for b in self.bounds if m <= b] + [f"M_GEQ_{b}" for b in self.bounds[::-1] if m >= b]
        return next((key for key in [*keys, "any"] if key in self.rows), None)

    def served(self, m: int) -> Config | None:
        """None where aiter raises KeyError."""
        return self.rows[key] if (key := self.key_for(m)) else None

    def giving(self, wanted: Mapping[int, Config], may_set_any: bool = False) -> "BucketTable":
        """The table in which these probes get these configs, and every other M gets what it gets now.

        Where no keys can do both, it is the wanted configs that give way, so ask the result what it serves.
        may_set_any: aiter reports what `any` serves as not tuned, so a measured config should get a key.
        """
        before = {m: self.served(m) for bucket in self.buckets for m in bucket.probes}
        aim = {**before, **wanted}
        if table := self._solved(aim, may_set_any):
            return table
        # A bucket with two configs can't lie below an M_LEQ key. If it is changing anyway, one config will do for it.
        for inner, bound in (bucket.probes for bucket in self._split_buckets(aim)):
            if inner in wanted and bound in wanted and (aim[inner], aim[bound]) != (before[inner], before[bound]):
                aim[bound] = aim[inner]
        if table := self._solved(aim, may_set_any):
            return table
        limit = self._split_buckets(aim)[0].low
        return self._solved({m: aim[m] if m < limit else before[m] for m in aim}, may_set_any) or self

    def _split_buckets(self, aim: Mapping[int, Config | None]) -> list[KeyedSizes]:
        pairs = {bucket: [aim[m] for m in bucket.probes] for bucket in self.buckets}
        return [bucket for bucket, (inner, bound) in pairs.items() if None not in (inner, bound) and inner != bound]

    def _solved(self, aim: Mapping[int, Config | None], may_set_any: bool) -> "BucketTable | None":
        rows = dict(self.rows)
        table, buckets = BucketTable(rows, self.bounds), self.buckets

        def misses(m: int) -> bool:
            return aim[m] is not None and table.served(m) != aim[m]

        edge = buckets.index([*self._split_buckets(aim), buckets[-1]][0])
        # Upwards from the edge, since an M_GEQ key serves every larger M that has no key of its own.
        for bucket in buckets[edge:]:
            if misses(m := bucket.probes[0]):
                is_any = may_set_any and bucket == buckets[edge] and table.key_for(m) in ("any", None)
                rows["any" if is_any or bucket.low == 1 else f"M_GEQ_{bucket.low - 1}"] = aim[m]
        # And downwards from it, since an M_LEQ key serves every smaller one.
        for bucket in reversed(buckets[:edge]):
            if missed := list(filter(misses, bucket.probes)):
                rows[bucket.key] = aim[missed[0]]
        return None if any(map(misses, aim)) else table
