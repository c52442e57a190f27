"""A digest of some code and of all that it reaches, which tells when a stored result no longer holds.

`walk.py` finds what is reached, reading live objects through `objects.py` and source through `syntax.py`. Positions,
comments, caches and tables of tuned configs do not count. Packages that the walk does not enter count as a whole.
"""

import contextlib
import gc
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from autotune.core.toolchain import PACKAGE_FILES
from autotune.tasks.fingerprint.syntax import canonical, imports_in
from autotune.tasks.fingerprint.walk import walk_from
from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library
from autotune.tasks.packages import summarise_packages

__all__ = ["Fingerprint", "canonical", "fingerprint", "imports_in"]


@dataclass(frozen=True)
class Fingerprint:
    """A digest of some code, with what the walk over it has learnt."""

    digest: str
    imports: frozenset[str] = frozenset()  # the top-level packages that the code uses
    # As a variant's `source` it stands for the code alone, and the task's check and the space's values are added.
    code_only: bool = False
    is_summarised: bool = False  # some of the code that it reaches counts as a whole, and was not walked
    libraries: frozenset[str] = frozenset()  # what it leaves to the toolchain, by its names there

    @classmethod
    def of(cls, text: str, imports: Iterable[str] = ()) -> "Fingerprint":
        packages = frozenset(name.partition(".")[0] for name in imports)
        return cls(hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16], packages)


def fingerprint(*objects: Any) -> Fingerprint:
    """Of functions, Triton kernels or any other objects. It is equal in every process, before and after they run."""
    with _without_garbage_collection():
        walk = walk_from(objects)
        summary = summarise_packages(frozenset(walk.summarised))
    found = Fingerprint.of("\n".join([*walk.lines, *summary.edits]), walk.imports)
    built_in = [name for name in BUILT_IN_LIBRARIES if name in found.imports and find_library(name).folder()]
    libraries = frozenset(name + PACKAGE_FILES for name in (*summary.installed, *built_in))
    return replace(found, is_summarised=bool(walk.summarised), libraries=libraries)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Syntax trees are many small objects, and each full collection that they set off goes through all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
