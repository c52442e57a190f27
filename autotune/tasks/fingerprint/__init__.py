"""A hash of some code and of all that it reaches, without positions, comments, caches or tuned tables."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from autotune.tasks.fingerprint.syntax import canonical, imports_in
from autotune.tasks.fingerprint.walker import describe

__all__ = ["Fingerprint", "canonical", "fingerprint", "imports_in"]


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    imports: frozenset[str] = frozenset()  # the top-level packages that the code uses
    # As a variant's `source` it stands for the code alone, and the task's check and the space's values are added.
    code_only: bool = False
    is_summarised: bool = False  # some of the code that it reaches counts as a whole, and was not walked

    @classmethod
    def of(cls, text: str, imports: Iterable[str] = ()) -> "Fingerprint":
        packages = frozenset(name.partition(".")[0] for name in imports)
        return cls(hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16], packages)


def fingerprint(*objects: Any) -> Fingerprint:
    """Of functions, Triton kernels or any other objects. It is equal in every process, before and after they run."""
    text, imports = describe(objects)
    return Fingerprint.of(text, imports)
