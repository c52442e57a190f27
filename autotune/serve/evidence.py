"""What a winner was checked with, which decides where it may be served. Standard library only."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from autotune.core.toolchain import short_hash
from autotune.records import Config, Shape, Winner, decode_config, encode_config
from autotune.tasks.triton_kernel import stored_text

SERVED_BY_LAUNCH = '"by_launch":true'  # in the stored text
ANY = "any"


_Kind = TypeVar("_Kind", bound="StoredEvidence")


@dataclass(frozen=True)
class StoredEvidence:
    """The fields of a subclass are stored with a winner. Stored ones that it lacks are another kind's."""

    @classmethod
    def of(cls: type[_Kind], winner: Winner) -> _Kind:
        names = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in (winner.evidence or {}).items() if name in names})

    def as_stored(self) -> Config:
        return asdict(self)


@dataclass(frozen=True)
class LaunchEvidence(StoredEvidence):
    """It is stored with the winner.

    listed: a digest of each config in the kernel's list. A config from beyond it is served only while all remain.
    sizes: a digest of each launch's sizes that it has passed. Tiles from beyond the list are served only at those.
    best_listed: the config for other sizes, where the winner has such tiles.
    by_launch: Triton's cache can't hold it, since that knows neither sizes nor the dtypes in tuples and descriptors.
    timed_bytes: the size of the tensors that it was timed on.
    seeds: integer arguments that are no sizes. They are left out of `sizes`, and are ANY in its key.
    file, definitions: where the kernel is, and digests of its text, by which an export sees that it has changed.
    """

    listed: Sequence[str] = ()
    sizes: Sequence[str] = ()
    best_listed: Config | None = None
    by_launch: bool = False
    timed_bytes: int = 0
    seeds: Sequence[str] = ()
    file: str = ""
    definitions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, winner: Winner) -> "LaunchEvidence":
        """Empty for a winner of format 0003 or before."""
        found = super().of(winner)
        return replace(found, best_listed=as_read(found.best_listed)) if found.best_listed else found


def as_read(config: Config) -> Config:
    return decode_config(encode_config(config))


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


def sizes_digest(arguments: Mapping[str, Any], seeds: Collection[str] = ()) -> str:
    return digest_of_sizes(sizes_as_text(arguments), seeds)


def sizes_as_text(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {name: repr(sizes_in(value)) for name, value in arguments.items()}


def digest_of_sizes(sizes: Mapping[str, str], seeds: Collection[str]) -> str:
    pairs = (f"({name!r}, {text})" for name, text in sizes.items() if name not in seeds)
    return short_hash(f"[{', '.join(pairs)}]".encode())


def for_any(key: Shape, seeds: Collection[str]) -> Shape:
    """The key under which a winner for all values of these arguments is stored."""
    return Shape({dim: ANY if dim in seeds and type(v) is int else v for dim, v in key.items()}) if seeds else key
