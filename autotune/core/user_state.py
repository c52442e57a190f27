"""What this user has done: the files written and the task files tuned. It is kept apart from stores, which travel.

It only ever permits things, so where it can't be read or written, nothing is recalled.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(data)).hexdigest()[:32]


class FactsAbout:
    """The facts about one file, which are kept as digests."""

    def __init__(self, path: Path) -> None:
        folder = os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        self._file = Path(folder, "autotune", _digest(os.path.realpath(path)))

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
