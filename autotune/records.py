"""The frozen records that every part speaks."""

import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, NoReturn
from urllib.parse import quote, unquote

from autotune.errors import Cause

Config = Mapping[str, Any]
Dim = int | float | bool | str | None

TIMINGS = ("cold", "hot", "graph")
RACE_SAMPLES = 5  # of each entrant in each round
UNTIMED = ""  # the timing mode of an imported config


class FrozenDict(dict[str, Any]):
    """A dict that can't be changed, and so can be hashed and shared."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is read-only; change a copy made with dict(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),), self.__dict__


_WORD = re.compile(r"[A-Za-z_][\w.+-]*")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FLOAT = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?|[+-](inf|nan)")  # a bare inf is a word
_CONSTANTS = {"True": True, "False": False, "None": None}


def encode_dim(value: Dim) -> str:
    """Text that tells 1, 1.0, True and "1" apart, and holds no space, comma or equals sign."""
    if type(value) is int:
        return str(value)
    if isinstance(value, str):
        is_word = _WORD.fullmatch(value) and value not in _CONSTANTS
        return value if is_word else "@" + quote(value, safe="", errors="surrogatepass")
    return f"{value:+}" if isinstance(value, float) and not math.isfinite(value) else str(value)


def decode_dim(text: str) -> Dim:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return unquote(text[1:], errors="surrogatepass") if text.startswith("@") else _CONSTANTS.get(text, text)


@lru_cache(maxsize=4096)
def _dim_and_value(text: str) -> tuple[str, Dim]:
    dim, _, value = text.partition("=")
    return dim, decode_dim(value)


class Shape(FrozenDict):
    """A problem size by dim name. A value is an int, a float, a bool, None or text; 1, 1.0 and True are unequal."""

    @property
    def key(self) -> str:
        return ",".join(f"{dim}={encode_dim(value)}" for dim, value in self.items())

    @classmethod
    def from_key(cls, key: str) -> "Shape":
        return cls(map(_dim_and_value, key.split(",")) if key else ())

    @property
    def order(self) -> tuple[tuple[bool, Any], ...]:
        return tuple(
            (False, value) if isinstance(value, int | float) else (True, str(value)) for value in self.values()
        )

    def __str__(self) -> str:
        return ",".join(map(encode_dim, self.values()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape):
            return isinstance(other, dict) and super().__eq__(other)
        return self.keys() == other.keys() and all(repr(value) == repr(other[dim]) for dim, value in self.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(item for item in self.items() if item[1] == item[1]))  # each NaN has its own hash


_CONFIG_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def encode_config(config: Config) -> str:
    """The canonical text of a config: equal configs give equal text."""
    return _CONFIG_ENCODER.encode(config)


def decode_config(text: str) -> dict[str, Any]:
    return config_from_json(json.loads(text))


def config_from_json(found: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_tuples(value) for name, value in found.items()}


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


class _Word(str, Enum):
    """Python 3.10 has no StrEnum."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class Status(_Word):
    """How a trial ended."""

    OK = "ok"
    COMPILE_FAILED = "compile_failed"
    RUN_FAILED = "run_failed"
    TIMEOUT = "timeout"
    WRONG_RESULT = "wrong_result"


FAULTS = (Status.WRONG_RESULT, Status.RUN_FAILED)


class Origin(_Word):
    """Where a result came from, most trusted first."""

    MEASURED = "measured"
    LEADERBOARD = "leaderboard"
    IMPORTED = "imported"


@dataclass(frozen=True)
class Candidate:
    """A config of one variant, as something to try. Equal configs make equal candidates."""

    variant: str
    config: Config = field(compare=False)
    key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", encode_config(self.config))


BASELINE = Candidate("", {})  # stands for the task's baseline, which is timed beside the finalists


@dataclass(frozen=True)
class Series:
    """The conditions under which results can be compared with each other."""

    task: str
    shape: Shape
    device: str
    timing: str
    variant: str
    origin: Origin = Origin.MEASURED
    source: str = ""
    toolchain: str = ""

    @property
    def place(self) -> tuple[Any, ...]:
        """What its winner is the answer to, under whichever source and toolchain."""
        return self.task, self.shape, self.device, self.timing, self.variant, self.origin


@dataclass(frozen=True)
class Trial:
    """What became of one config."""

    variant: str
    config: Config
    status: Status
    time_us: float | None = None
    samples_us: tuple[float, ...] = ()
    synchronises: bool = False
    error: str = ""
    ran: Config | None = None  # the config after the kernel's own rewriting, where that differs
    trace: str = ""  # equal for configs that make the same launches
    compile_s: float = 0.0
    created_at: float = field(default_factory=time.time)
    cause: Cause | None = None
    migrated: bool | None = None  # stored before format 0004, so its source may be one that can't be computed now

    @cached_property
    def candidate(self) -> Candidate:
        return Candidate(self.variant, self.config)

    @property
    def is_doubt(self) -> bool:
        """Whether it only keeps its config from winning, and does not show it to be wrong."""
        return self.cause in (Cause.DISPUTED, Cause.SUSPECT)

    @classmethod
    def of(cls, trial: "Trial") -> "Trial":
        return cls(**{each.name: getattr(trial, each.name) for each in fields(trial)})


class Revised(Trial):
    """A failure that replaces the verdict on a config which had passed."""


class Unjudged(Trial):
    """A failure that may not be the config's own. It is never stored."""


class Reading(Trial):
    """A good config timed again, to see how fast the device is now."""


@dataclass(frozen=True)
class Winner:
    """The best config of one variant in one series."""

    series: Series
    config: Config
    time_us: float | None = None
    spread_us: float | None = None
    rank_us: float | None = None  # orders variants: the time, lowered for an incumbent that lost only by noise
    default_us: float | None = None  # the task's default config in the same race
    ran: Config | None = None
    lossy: bool = False
    opt_in: bool = False
    synchronises: bool = False
    note: str = ""
    created_at: float = field(default_factory=time.time)
    baseline_us: float | None = None  # the task's baseline, just before the race
    shipped: bool = False  # read from the store that comes with the package
    defined_in: str | None = None  # the task's file; empty for a built-in task
    variant_file: str | None = None  # the file that its variant was made from, where that is not the task's
    evidence: Config | None = None  # what it was checked with: a `LaunchEvidence`, or digests of its task's file
    migrated: bool | None = None  # as for a Trial


@dataclass(frozen=True)
class RangeWinner(Winner):
    """The config for the sizes of `dim` from `low` up to that in `series.shape`, where it was timed."""

    dim: str = ""
    low: int = 1
    behind: float = 1.0  # its time over that of the interval's first choice, which has exactly 1
    throughout: bool = True  # legal, with the same derived parameters, at every size of the interval


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel needs. A field is None where the compiler does not say."""

    kernel: str
    shared_bytes: int
    registers: int | None = None
    spills: int | None = None
    occupancy: int | None = None  # waves per SIMD


@dataclass(frozen=True)
class Compiled:
    """A config compiled with no device. With no status, nothing was learned and the measuring worker compiles it."""

    candidate: Candidate
    status: Status | None
    error: str = ""
    trace: str = ""
    ran: Config | None = None
    kernels: tuple[Resources, ...] = ()
    seconds: float = 0.0
    cause: Cause | None = None


@dataclass(frozen=True)
class CpuVerdict:
    """Of a config that was to be run with no GPU. With no status it could not be, and the remark says why."""

    status: Status | None
    remark: str

    def __str__(self) -> str:
        return {None: "not run: ", Status.WRONG_RESULT: "wrong: "}.get(self.status, "") + self.remark


@dataclass(frozen=True)
class FileScore:
    """A leaderboard result for a whole submission, where no time is known for any one shape."""

    task: str
    device: str
    file_hash: str
    file_name: str
    tables: str  # the file's tuned tables, as text
    geomean_us: float
    created_at: float = field(default_factory=time.time)
