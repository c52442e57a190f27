"""Answers that are remembered until `reload`."""

import os
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from autotune.db.task_results import forget_results
from autotune.errors import UnusableConfigWarning
from autotune.records import FrozenDict
from autotune.tasks.source import forget_sources

MOST_ANSWERS = 100_000

_memos: list[dict[Any, Any]] = []
# Held for a miss and for a reload, so that an answer from before a reload is never remembered after it.
lock = threading.RLock()
# A fork waits for a miss to end. Its child would inherit this lock, and those of SQLite, with no thread to free them.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def new_memo() -> dict[Any, Any]:
    """A dict that `reload` empties. Fill it while holding `lock`."""
    _memos.append({})
    return _memos[-1]


def remember(answers: dict[Any, Any], key: Any, answer: Any) -> Any:
    """For keys that may never end, such as those that hold a seed."""
    if len(answers) >= MOST_ANSWERS:
        answers.clear()
    answers[key] = answer
    return answer


class _Exactly:
    """In a memo's key, a number that is found only by a number of its own type."""

    __slots__ = ("_type", "_value")

    def __init__(self, value: float) -> None:
        self._value, self._type = value, type(value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: Any) -> bool:
        if type(other) is self._type:
            return other == self._value
        return type(other) is _Exactly and self == other._value


def typed_key(shape: Any, among_floats: bool) -> Any:
    """A key that the shape finds as it is, but not with True or 1.0 in place of 1.

    Comparing types takes time, so a larger int pays for it only `among_floats`.
    """
    if isinstance(shape, tuple):
        return tuple(typed_key(value, among_floats) for value in shape)
    if type(shape) is FrozenDict:
        return FrozenDict({dim: typed_key(value, among_floats) for dim, value in shape.items()})
    is_ambiguous = isinstance(shape, float) or (isinstance(shape, int) and (among_floats or shape in (0, 1)))
    return _Exactly(shape) if is_ambiguous else shape


_warned: dict[str, bool] = new_memo()


def warn_of(messages: Iterable[str]) -> None:
    """Of each only once, though many shapes may meet it."""
    for message in messages:
        if message not in _warned:
            warnings.warn(message, UnusableConfigWarning, stacklevel=3)
            _warned[message] = True


def reload() -> None:
    """Forget all answers, so that the next lookup reads the store and the environment again."""
    with lock:
        forget_results()
        forget_sources()
        for memo in _memos:
            memo.clear()
