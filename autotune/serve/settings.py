"""What `exec` and `install` have been told: the stores to serve from, and what to do about a miss."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autotune.db.location import StorePath, db_option, store_path
from autotune.serve.startup import CAPTURE_VARIABLE

SERVING_VARIABLE = "AUTOTUNE_SERVING"  # by which `exec` tells the command's processes


@dataclass
class Serving:
    """given, command: the stores and the command that `exec` was given."""

    given: Sequence[str] = ()
    log: str = ""
    no_benchmark: bool = False
    strict: bool = False
    command: Sequence[str] = ()
    installed: list[str] = field(default_factory=list)  # the `db` of each `install`; empty text for the user's own

    def as_variable(self) -> dict[str, str]:
        return {SERVING_VARIABLE: json.dumps(asdict(self))}

    def add_store(self, db: StorePath) -> None:
        self.installed = sorted(dict.fromkeys([*self.installed, str(store_path(db)) if db else ""]), key=bool)

    @property
    def users_stores(self) -> list[Path]:
        return [store_path(None), *map(Path, self.given[1:])]  # the first is `$AUTOTUNE_DB`, which a program may change

    @property
    def stores(self) -> list[Path]:
        """An earlier one's winner comes first, and a failure that any of them knows counts for all."""
        groups = ([Path(each)] if each else self.users_stores for each in self.installed or [""])
        return list(dict.fromkeys(path for group in groups for path in group))

    @property
    def db_option(self) -> list[str]:
        """For a command that is to renew a winner."""
        return db_option(next(filter(None, [*self.given, *self.installed[:1]]), None))

    @property
    def is_watched(self) -> bool:
        """Whether anyone wants to hear of hits and misses. A program that is being captured is there to miss."""
        return bool(self.log or self.strict) and CAPTURE_VARIABLE not in os.environ


serving = Serving(**json.loads(os.environ.get(SERVING_VARIABLE) or "{}"))
