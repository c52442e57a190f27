"""What this user has done: the files written, the task files tuned and the folders named.

It is kept apart from stores, which travel. It only ever permits things, so where it can't be read or written, nothing
is recalled.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(data)).hexdigest()[:32]


def _file_for(key: str) -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "autotune", _digest(key))


def remember_path(key: str, path: Path | None) -> None:
    """None forgets it."""
    if path != recall_path(key):
        with suppress(OSError):
            _file_for(key).parent.mkdir(0o700, parents=True, exist_ok=True)
            _file_for(key).write_bytes(os.fsencode(path or ""))


def recall_path(key: str) -> Path | None:
    with suppress(OSError):
        if text := os.fsdecode(_file_for(key).read_bytes()):
            return Path(text)
    return None


class FactsAbout:
    """The facts about one file, which are kept as digests."""

    def __init__(self, path: Path) -> None:
        self._file = _file_for(os.path.realpath(path))

    def _digests(self) -> list[str]:
        with suppress(OSError, UnicodeError):
            return self._file.read_text().split()
        return []

    def __bool__(self) -> bool:
        return bool(self._digests())

    def __contains__(self, fact: str | bytes) -> bool:
        return _digest(fact) in self._digests()

    def add(self, fact: str | bytes) -> None:
        if fact not in self:
            with suppress(OSError):
                self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
                with self._file.open("a") as file:
                    print(_digest(fact), file=file)

    def clear(self) -> None:
        with suppress(OSError):
            self._file.unlink()
