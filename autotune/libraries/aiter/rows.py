"""The places in aiter's JSON files that hold one config each. Standard library only."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmRow:
    """One bucket of M in a file that `get_gemm_config` reads, known by the arguments of that lookup.

    low, high: the bucket's first and last M. Beyond the last bound, `high` is None.
    bounds: all that the lookup probes, whether they are the caller's or the standard ones.
    suffix: the caller's `specialized_filename`.
    """

    arch: str
    name: str
    low: int
    high: int | None
    bounds: tuple[int, ...]
    n: int | None = None
    k: int | None = None
    b: int | None = None
    suffix: str | None = None
    backend: str | None = None


@dataclass(frozen=True)
class FileRow:
    """A config in a file that an op's own `_get_config` reads.

    file: below aiter's `configs` folder.
    keys: those that lead to the config. With none, it is the whole file.
    """

    file: str
    keys: tuple[str, ...]


Row = GemmRow | FileRow
