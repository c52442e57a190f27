"""What a captured call's winner was checked with, which decides where it may be served and exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.records import Config, Shape
from autotune.serve.calls.form import form_at
from autotune.serve.calls.lookups import Question
from autotune.serve.evidence import StoredEvidence, as_read


@dataclass(frozen=True)
class CallEvidence(StoredEvidence):
    """It is stored with the winner.

    lookups: those that the call makes, in order. caches: the `lru_cache`s between the function and these.
    keys: for each lookup, the keys that it had in the checked calls, as the text of their templates.
    tuned: the parameters that the winner sets. held: for each checked call, the library's values of the others.
    own: the library's config where the winner was timed.
    may_run_twice: a call that was cut short may be made again, since it reads nothing that it writes.
    rows: for each lookup, the place of its config in the library's files. Empty if one is not known.
    cleared: the configs that are right and no slower in the whole bucket, each with its time over the library's.
    code: what the function reaches in a built-in library, by module. A checkout must have it to get the config.
    file, definitions: as for a launch.
    """

    lookups: Sequence[str] = ()
    caches: Sequence[str] = ()
    keys: Sequence[Sequence[str]] = ()
    tuned: Sequence[str] = ()
    held: Sequence[Config] = ()
    own: Config = field(default_factory=dict)
    may_run_twice: bool = False
    rows: Sequence[Mapping[str, Any]] = ()
    cleared: Sequence[tuple[Config, float]] = ()
    code: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    file: str = ""
    definitions: Mapping[str, str] = field(default_factory=dict)

    def covers(self, number: int, question: Question, size: int) -> bool:
        """Whether a call's lookup is one that was checked, and leaves what is not tuned as it was then."""
        if number >= len(self.lookups) or question.lookup != self.lookups[number]:
            return False
        own = question.own
        is_alike = (all(own.get(name, value) == value for name, value in as_read(each).items()) for each in self.held)
        return any(is_alike) and any(form_at(Shape.from_key(key), size) == question.key for key in self.keys[number])
