"""Finds the values that only work together: a count of splits, its copies, and what each split covers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from autotune.leaderboard.parameters import SPLIT, TILE, Effect, Kind, NotTuned, Parameter, Use
from autotune.leaderboard.submission import Edits, Submission
from autotune.leaderboard.watching import Watch
from autotune.records import Shape


@dataclass(frozen=True)
class Probed:
    """A literal or a field that changes a launch, whether or not it is tuned. It is named by what it becomes."""

    name: str
    uses: Mapping[Shape, Use]
    effects: Mapping[Shape, Effect]

    @property
    def kind(self) -> Kind | None:
        return Parameter(self.name, self.uses).kind

    def shapes_with(self, value: int) -> set[Shape]:
        return {shape for shape, use in self.uses.items() if use.start == value}


@dataclass
class Ties:
    """Corrects `parameters` and `passed_over`, in which a `Prober` has judged each value alone."""

    submission: Submission
    probed: dict[str, Probed]
    parameters: dict[str, Parameter]
    passed_over: dict[str, NotTuned]

    def among_fields(self) -> None:
        """A shape with no row has borrowed one, whose steps say nothing about its own sizes."""
        submission = self.submission
        for key in self._splits(are_literals=False):
            self._tie_share(key, [s for s in self.probed[key].uses if submission.table_of(submission.current(s))])

    def among_literals(self, watch: Watch, base: Edits) -> None:
        for label in self._splits(are_literals=True):
            if not self._is_told(label) and self._restates_one(label, watch, base):
                del self.probed[label]
                self._pass_over(label, NotTuned.RESTATED)
        for label in self._splits(are_literals=True):
            self._tie_share(label, list(self.probed[label].uses))
        for label in self._splits(are_literals=True):
            self._tie_copies(label)

    def _splits(self, are_literals: bool) -> list[str]:
        shares, literals = {each.share for each in self.parameters.values()}, self.submission.literals
        keys = (key for key, each in self.probed.items() if each.kind is SPLIT and key not in shares)
        return [key for key in keys if (key in literals) == are_literals]

    def _is_told(self, key: str) -> bool:
        return key in self.parameters and bool(self.parameters[key].told)

    def _pass_over(self, key: str, why: NotTuned) -> None:
        self.parameters.pop(key, None)
        self.passed_over[key] = why

    def _restates_one(self, label: str, watch: Watch, base: Edits) -> bool:
        """A branch for unsplit shapes may say 1 again. Unlike the real count, that is idle once the other is more."""
        submission, shapes, edits = self.submission, self.probed[label].shapes_with(1), dict(base)
        for key in (key for key in (*self._splits(True), *self._splits(False)) if key != label):
            for shape in shapes & self.probed[key].shapes_with(1):
                if key in submission.literals:
                    edits[key, ()] = 2
                else:
                    config = submission.config_after(base, shape) | {key: 2}
                    edits |= {cell: row for cell, row in submission.edits(config, shape).items() if cell[1]}
        if edits == base:
            return False
        split, changed = (watch.edited(submission, edits | more) for more in ({}, {(label, ()): 4}))
        return any(split[shape] == changed[shape] and not split[shape].error for shape in shapes)

    def _tie_share(self, key: str, shapes: list[Shape]) -> None:
        """Where the steps or the length of each split are written out, they must change with the count."""
        if key not in self.parameters:
            return
        count, literals = self.probed[key], self.submission.literals
        shares = {shape: dict(count.effects[shape].shares(count.uses[shape].start, shape)) for shape in shapes}
        sources = [
            other
            for other, each in self.probed.items()
            if any(shares[shape].keys() & each.uses[shape].arguments for shape in shapes if shape in each.uses)
        ]
        steps = [other for other in sources if self.probed[other].kind is not TILE]
        source = next(iter(steps or sources), None)
        if source and self._is_told(source):
            return
        if (
            source
            and self.probed[source].uses.keys() == count.uses.keys()
            and (source in literals) == (key in literals)
        ):
            self.parameters[key] = replace(self.parameters[key], share=source)
            self.parameters[source] = Parameter(self.probed[source].name, self.probed[source].uses)
            self.passed_over.pop(source, None)
        elif not self._is_told(key) and (steps or (shares and all(any(each.values()) for each in shares.values()))):
            self._pass_over(key, NotTuned.FIXED_SHARE)

    def _tie_copies(self, label: str) -> None:
        """A count that is written twice, as for a kernel and for the one that sums its parts, is one."""
        if label not in self.parameters:
            return
        value, shapes = self.submission.literals[label].value, self.probed[label].uses.keys()
        twins = [key for key in self._splits(True) if key != label and self.probed[key].shapes_with(value) & shapes]
        if any(self.passed_over.get(twin) is NotTuned.FIXED_SHARE for twin in twins):
            self._pass_over(label, NotTuned.FIXED_SHARE)
            return
        if any(self.probed[twin].uses.keys() != shapes for twin in twins):
            self._pass_over(label, NotTuned.REPEATED)
            return
        share = next((self.parameters[key].share for key in (label, *twins) if self._has_share(key)), None)
        self.parameters[label] = replace(self.parameters[label], tied=twins, share=share)
        for twin in twins:
            self.parameters.pop(twin, None)
            self.passed_over.pop(twin, None)

    def _has_share(self, key: str) -> bool:
        return key in self.parameters and bool(self.parameters[key].share)
