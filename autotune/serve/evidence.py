"""What a captured launch's winner was checked with, which decides where it may be served. Standard library only."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from autotune.core.toolchain import short_hash
from autotune.records import Config, Winner, decode_config, encode_config
from autotune.tasks.triton_kernel import stored_text

SERVED_BY_LAUNCH = '"by_launch":true'  # in the stored text


@dataclass(frozen=True)
class LaunchEvidence:
    """It is stored with the winner.

    listed: a digest of each config in the kernel's list. A config from beyond it is served only while all remain.
    sizes: a digest of each launch's sizes that it has passed. Tiles from beyond the list are served only at those.
    best_listed: the config for other sizes, where the winner has such tiles.
    by_launch: Triton's cache can't hold it, since that knows neither sizes nor the dtypes in tuples and descriptors.
    timed_bytes: the size of the tensors that it was timed on.
    file, definitions: where the kernel is, and digests of its text, by which an export sees that it has changed.
    """

    listed: Sequence[str] = ()
    sizes: Sequence[str] = ()
    best_listed: Config | None = None
    by_launch: bool = False
    timed_bytes: int = 0
    file: str = ""
    definitions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, winner: Winner) -> "LaunchEvidence":
        """Empty for a winner of format 0003 or before."""
        names = {each.name for each in fields(cls)}
        stored = {name: value for name, value in (winner.evidence or {}).items() if name in names}
        if stored.get("best_listed"):
            stored["best_listed"] = decode_config(encode_config(stored["best_listed"]))
        return cls(**stored)

    def as_stored(self) -> Config:
        return asdict(self)


def config_digest(config: Config) -> str:
    return short_hash(stored_text(config).encode())


def sizes_in(value: Any) -> Any:
    """What may decide whether a tile suits a launch: of a tensor its shape and dtype, and any integer, flag or word."""
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, tuple):
        return tuple(map(sizes_in, value))
    tensor = value.base if hasattr(value, "block_shape") else value
    return (*value.shape, str(tensor.dtype)) if hasattr(value, "shape") and hasattr(tensor, "dtype") else None


def sizes_digest(arguments: Mapping[str, Any]) -> str:
    return short_hash(repr([(name, sizes_in(value)) for name, value in arguments.items()]).encode())
