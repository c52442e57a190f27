"""Works out which change made a submitted file crash, from the files that crashed and those that passed."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from autotune.leaderboard.file_results import FileResult
from autotune.leaderboard.parameters import shapes_text, value_text
from autotune.leaderboard.submission import Key, Submission
from autotune.records import Config, Shape, encode_config
from autotune.search.sums import Choice

_MOST_PARTS = 24  # of one crashed file, that are offered for the next


class Change(NamedTuple):
    """One way in which a file differs from the user's.

    row: the key of its row; empty for a literal or a constant.
    name: a key of a config; empty for a row that is new, or has moved to another table.
    """

    row: Key
    name: str
    value: str

    @property
    def owner(self) -> Key | str:
        return self.row or self.name


@dataclass(frozen=True)
class Crash:
    """A file that crashed, and its changes that may be the cause. Unless it `is_open`, they are blamed together."""

    file: FileResult
    suspects: Sequence[Change]
    is_open: bool


class Crashes:
    """The failed files of a submission. Blame is never stored, so a later result may lift it."""

    def __init__(self, submission: Submission, files: Sequence[FileResult]) -> None:
        self._submission, self._own = submission, cache(submission.current)
        changed = [(file, frozenset(self.changes(file.configs))) for file in files]
        self._failed = {changes for file, changes in changed if file.failure}
        # A file may pass in one mode and crash in another.
        self._passed = [(file, changes) for file, changes in changed if changes not in self._failed]
        crashed = [(file, changes) for file, changes in reversed(changed) if file.failure and not file.has_rows]
        # Then any other file may crash for the same reason.
        self.own_failure = next((file.failure for file, changes in crashed if not changes), "")
        self.found: list[Crash] = []
        self._bad_anywhere: set[tuple[str, str]] = set()
        if not self.own_failure or any(not (changes or file.failure) for file, changes in changed):
            for file, changes in sorted(crashed, key=lambda pair: len(pair[1])):
                if changes and not self._has_cause(changes) and (crash := self._examine(file, changes)):
                    self._add(crash)

    def changes(self, choice: Choice) -> list[Change]:
        return list(dict.fromkeys(each for pair in choice.items() for each in self._changes_at(*pair)))

    def _changes_at(self, shape: Shape, config: Config) -> Iterator[Change]:
        submission, own = self._submission, self._own(shape)
        if config == own:
            return
        table, own_table, row = submission.table_of(config), submission.table_of(own), submission.row_part(config)
        key = either.key_of(shape) if (either := table or own_table) else ()
        is_same_row = table is own_table and row.keys() == submission.row_part(own).keys()
        if not is_same_row:
            yield Change(key, "", f"{table and table.name} {encode_config(row)}")
        derived = {name for each in submission.tables if each.space for name in each.space.derived}
        outside = submission.config_of(shape, None, {}, config)
        for name in own:
            if (name in outside or is_same_row) and name not in derived and config[name] != own[name]:
                yield Change(() if name in outside else key, name, value_text(config[name]))

    def _examine(self, file: FileResult, changes: frozenset[Change]) -> Crash | None:
        passed = [theirs for other, theirs in self._passed if file.only_tests or not other.only_tests]
        at = {shape: config for shape, config in file.configs.items() if shape == file.at}
        among = self.changes(at) or self.changes(file.configs)
        groups = [group for group in _by_owner(among) if not any(set(group) <= theirs for theirs in passed)]
        if len(groups) > 1:
            return Crash(file, [change for group in groups for change in group], is_open=True)
        if groups:
            alone = [change for change in groups[0] if not any(change in theirs for theirs in passed)]
            return Crash(file, alone or groups[0], is_open=len(alone) > 1)
        return None if any(set(among) <= theirs for theirs in passed) else Crash(file, among, is_open=False)

    def _add(self, crash: Crash) -> None:
        self.found.append(crash)
        if len(crash.suspects) == 1:  # a value that has worked nowhere is not risked at other shapes
            _, name, value = crash.suspects[0]
            choices = [{s: self._own(s) for s in crash.file.configs}, *(file.configs for file, _ in self._passed)]
            configs = (config for choice in choices for config in choice.values())
            if name and not any(name in config and value_text(config[name]) == value for config in configs):
                self._bad_anywhere.add((name, value))

    def _has_cause(self, changes: Collection[Change]) -> bool:
        is_bad = any((name, value) in self._bad_anywhere for _, name, value in changes)
        return is_bad or any(all(each in changes for each in crash.suspects) for crash in self.found)

    def bars(self, choice: Choice) -> bool:
        """Whether the file with these configs has failed, or has all that is suspected of a crash."""
        if not self._failed:
            return False
        changes = frozenset(self.changes(choice))
        return bool(changes) and (changes in self._failed or self._has_cause(changes))

    def suspects(self, shape: Shape, config: Config) -> bool:
        """Whether a config has a change that is blamed for a crash, or may yet be."""
        changes = self.changes({shape: config}) if self.found else []
        return self._has_cause(changes) or any(set(changes) & set(c.suspects) for c in self.found if c.is_open)

    def parts(self, crash: Crash, fit: Callable[[Config, Shape], Config | None]) -> Iterator[Choice]:
        """Legal files with some of the suspects: about half if that can be, and whole rows while there are several."""
        groups = _by_owner(crash.suspects)
        groups = groups if len(groups) > 1 else [[change] for change in crash.suspects]
        owners, count = {change.owner for change in crash.suspects}, len(groups)
        cleared = [change for change in self.changes(crash.file.configs) if change not in crash.suspects]
        sizes = sorted(range(1, count), key=lambda size: abs(2 * size - count))
        halves = (
            [change for group in (groups * 2)[start : start + size] for change in group]
            for size in sizes
            for start in range(count)
        )
        for half in itertools.islice(halves, _MOST_PARTS):
            # Values that are cleared come along only if the half can't do without them.
            for kept in dict.fromkeys(
                [(*half,), (*half, *(c for c in cleared if c.owner in owners)), (*half, *cleared)]
            ):
                configs = {s: fit(self._keeping(kept, s, config), s) for s, config in crash.file.configs.items()}
                choice = {shape: config for shape, config in configs.items() if config is not None}
                if len(choice) == len(configs) and self.changes(choice) and not self.bars(choice):
                    yield choice

    def _keeping(self, kept: Collection[Change], shape: Shape, config: Config) -> Config:
        submission, own = self._submission, self._own(shape)
        changes = list(self._changes_at(shape, config))
        if not any(change in kept for change in changes):
            return own
        for change in (change for change in changes if change not in kept):
            own_row = submission.config_of(shape, submission.table_of(own), submission.row_part(own), config)
            config = {**config, change.name: own[change.name]} if change.name else own_row
        return config

    def describe(self, crash: Crash) -> str:
        """The suspects, for the user."""
        users: dict[Change, list[Shape]] = {change: [] for change in crash.suspects}
        for shape, config in crash.file.configs.items():
            for change in users.keys() & set(self._changes_at(shape, config)):
                users[change].append(shape)
        return ", ".join(
            (f"{self._submission.display_name(name)}={value}" if name else "the new row")
            + f" for {shapes_text(shapes)}" * (len(shapes) < len(crash.file.configs))
            for (_, name, value), shapes in users.items()
        )


def _by_owner(changes: Sequence[Change]) -> list[list[Change]]:
    groups: dict[Any, list[Change]] = {}
    for change in changes:
        groups.setdefault(change.owner, []).append(change)
    return list(groups.values())
