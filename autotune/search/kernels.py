"""Which configs need no compile, since their kernel is already built, for this shape or another."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from autotune.records import Trial

CACHED_S = 0.1  # a compile that took no longer found its kernel in the cache

Row = tuple[Hashable, ...]  # a variant, then its parameters' values


def was_built(trial: Trial) -> bool:
    """Whether a trial found its kernel compiled. A time of zero means that its variant has no compile step."""
    return 0 < trial.compile_s <= CACHED_S


class BuiltKernels:
    """Learns which configs share a compiled kernel, from whether each trial found its kernel in the cache.

    It is told of trials in their order, shape after shape.

    run_time: the pairs of variant and column that a kernel takes as arguments, so that changing them needs no compile.
        They show in trials that differ from an earlier one in a single column.
    """

    def __init__(self) -> None:
        self.run_time: set[tuple[Hashable, int]] = set()
        self._here: list[Row] = []
        self._elsewhere: list[Row] = []
        self._kernels: set[Row] = set()
        self._all_but_one: set[tuple[int, Row]] = set()
        self._votes: Counter[tuple[Hashable, int]] = Counter()
        self._shapes_share = 2  # votes, for and against

    @property
    def built(self) -> list[Row]:
        return self._elsewhere + self._here if self._shapes_share > 0 else self._here

    def next_shape(self) -> None:
        self._elsewhere += self._here
        self._here, self._all_but_one = [], set()

    def note(self, row: Row, was_built: bool) -> None:
        rests = {(column, row[:column] + row[column + 1 :]) for column in range(1, len(row))}
        changed = [(row[0], column) for column, _ in rests & self._all_but_one]
        if explained := self.run_time.intersection(changed):
            changed = list(explained) if was_built else changed
        elif self._kernel_of(row) in self._kernels:
            self._shapes_share = min(4, max(-2, self._shapes_share + (1 if was_built else -1)))
            changed = []
        # A compile is the weaker evidence: compilers specialise on some values, and a sibling may not have been ready.
        if len(changed) == 1 or not was_built:
            self._votes.update(dict.fromkeys(changed, 2 if was_built else -1))
        self._here.append(row)
        self._all_but_one |= rests
        self._kernels.add(self._kernel_of(row))
        if (found := set(+self._votes)) != self.run_time:
            self.run_time = found
            self._kernels = set(map(self._kernel_of, self._elsewhere + self._here))

    def _kernel_of(self, row: Row) -> Row:
        return tuple(None if (row[0], column) in self.run_time else value for column, value in enumerate(row))


def run_time_names(searches: Iterable[Sequence[Trial]]) -> set[tuple[str, str]]:
    """The variants' run-time parameters, from several shapes' trials in their order."""
    kernels, names = BuiltKernels(), {}
    for trials in searches:
        for trial in trials:
            names[trial.variant] = sorted(trial.config)
            kernels.note((trial.variant, *map(trial.config.get, names[trial.variant])), was_built(trial))
        kernels.next_shape()
    return {(v, name) for v in names for column, name in enumerate(names[v], 1) if (v, column) in kernels.run_time}
