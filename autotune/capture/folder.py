"""The temporary folder through which a program's processes hand their launches over, and the records in it.

Standard library only, since the program imports it.
"""

import hashlib
import mmap
import os
import pickle
import re
import struct
import tempfile
import time
from array import array
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from autotune.core.devices import Device
from autotune.core.toolchain import short_hash
from autotune.errors import Cause
from autotune.libraries.aiter.lookups import AiterCopy
from autotune.libraries.aiter.rows import Row
from autotune.records import Config, Shape, Status
from autotune.serve.calls.lookups import Question
from autotune.serve.evidence import digest_of_sizes
from autotune.serve.startup import under_our_name
from autotune.tasks.fingerprint import Fingerprint

DEFAULT_KEEP_GB = 32.0
DEFAULT_KEYS = 64  # of one kernel
PREFIX = "autotune-capture-"
_SLOTS = 4096  # in one file of counts
_NAME_LENGTH = 20
_TALLY = "kept"  # a file to which each process adds the sizes of the storages that it saves
_COUNTER = struct.Struct(f"{_NAME_LENGTH}sQQdQ")


class Unreplayable(Exception):
    """Its message is the reason for which a launch is skipped."""


class NothingRuns(Unreplayable):
    """Every config fails, which speaks against the machine and against none of them."""


class NoMajority(Exception):
    """No answer is shared by most of a launch's configs."""


def variable_digest(name: str) -> str:
    """Of a variable of the environment, with its value, which may be a secret."""
    return short_hash(repr((name, os.environ[name])).encode())


def short_name(kernel: str) -> str:
    return re.split("[.:]", kernel.partition("#")[0])[-1]


@dataclass(frozen=True)
class Wanted:
    """What the user asked to have captured."""

    patterns: Sequence[str] = ()
    widen: bool = False
    keep_gb: float = DEFAULT_KEEP_GB
    keys: int | None = None
    keep: Path | None = None  # where the capture is to outlive the run
    functions: Sequence[str] = ()  # as `module:name`, like the lookups
    lookups: Sequence[str] = ()
    params: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # values that replace a parameter's own
    store: Path | None = None  # whose winners the program runs with
    environment: Collection[str] = field(default_factory=lambda: set(map(variable_digest, os.environ)))  # the workers'

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.functions, *self.lookups]))

    def includes(self, kernel: str) -> bool:
        names = (kernel, short_name(kernel))
        if kernel in self.functions:
            return True
        return not self.patterns or any(p in kernel or fnmatchcase(name, p) for p in self.patterns for name in names)


@dataclass(frozen=True)
class CapturedCall:
    """What a function's call has beside a launch's description.

    caches: the `lru_cache`s between it and its lookups.
    returned: what it returns, but for the values of its tensors and floats.
    results: the places of those, and of its gradients, after the tensors of its arguments.
    with_grad: the tensors that need a gradient. The backward pass is then a part of the call.
    launches: its Triton kernels and their constants, where they were seen.
    code: where the function is a built-in library's, the definitions that it reaches there.
    libraries: the versions of the packages in its toolchain.
    """

    questions: Sequence[Question]
    caches: Sequence[str]
    returned: str
    results: range
    with_grad: Sequence[int]
    launches: Sequence[Any] | None
    code: Mapping[str, Mapping[str, str]]
    libraries: Mapping[str, str]
    torch_settings: Mapping[str, Any]
    aiter: AiterCopy | None


@dataclass(frozen=True)
class CapturedKernel:
    """One launch of a kernel or one `call` of a function, as the program describes it for tuning.

    extents: of each argument, the text of what may decide whether a tile suits it.
    possible_seeds: the integers that by its code can't be sizes. seeds: those of them that have varied as seeds do.
    drawn: values that replace the saved ones.
    listed: the kernel's own configs, after its pruner. For a plain `@triton.jit` launch, the one that it was given.
    barred: those that its pruner left out.
    widened: the same with other tile sizes.
    plans: the `plan_key` of each config that it can be replayed with.
    free_options: launch options that can be changed with no effect on its grid or constants.
    hides_dtypes: it has tensors in a tuple or a descriptor, which Triton's own key does not see.
    names_narrow_dtype, has_dot: its code does.
    skipped: why it can't be replayed. Nothing else is then known of it.
    """

    kernel: str
    key: Shape
    device: Device
    extents: Mapping[str, str] = field(default_factory=dict)
    tensor_bytes: int = 0
    launched_at: float = field(default_factory=time.time)
    skipped: str = ""
    source: Fingerprint | None = None
    file: str = ""
    definitions: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    knobs: Mapping[str, str] = field(default_factory=dict)
    listed: Sequence[Config] = ()
    barred: Sequence[Config] = ()
    widened: Sequence[Config] = ()
    free_options: Sequence[str] = ()
    plans: Collection[str] = ()
    layouts: bytes = b""
    hides_dtypes: bool = False
    has_atomics: bool = False
    names_narrow_dtype: bool = False
    has_dot: bool = False
    possible_seeds: Mapping[str, int] = field(default_factory=dict)
    seeds: Sequence[str] = ()
    drawn: Mapping[str, int] = field(default_factory=dict)
    call: CapturedCall | None = None

    @property
    def sizes(self) -> str:
        """A digest of what its key leaves out."""
        return digest_of_sizes(self.extents, self.seeds)

    @property
    def rounds_coarsely(self) -> bool:
        return self.names_narrow_dtype or (self.has_dot and self.device.backend != "cpu") or bool(self.call)


@dataclass(frozen=True)
class Findings:
    """What a worker finds of a call in its library's files.

    rows: for each lookup, where its config lies. Empty unless all are known.
    values: those that the files of its family have for each parameter.
    seeds: the library's configs for problems like it.
    """

    rows: Sequence[Row] = ()
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    seeds: Sequence[Config] = ()


@dataclass(frozen=True)
class LaunchCounts:
    """How often a kernel was launched, how many of those launches were timed, and their time.

    keys: where the launches are those that were dropped, the most keys that one process has met among them.
    """

    launches: int = 0
    timed: int = 0
    timed_us: float = 0.0
    keys: int = 0

    def __add__(self, other: "LaunchCounts") -> "LaunchCounts":
        sums = self.launches + other.launches, self.timed + other.timed, self.timed_us + other.timed_us
        return LaunchCounts(*sums, max(self.keys, other.keys))

    @property
    def total_us(self) -> float:
        return self.launches * self.timed_us / max(1, self.timed)


@dataclass(frozen=True)
class Draw:
    """A way to make fresh inputs from the saved ones.

    is_bold: values come from the tensor's own, and indices that are in order are shuffled. Else all are small.
    sign: for a tensor that showed none; 0 is either.
    kept: the tensors that stay as they were saved.
    """

    is_bold: bool
    sign: int
    kept: Sequence[int] = ()


DRAWS = (Draw(True, 0), Draw(False, 1), Draw(False, -1))  # the first on which the results are finite is used


class Dissent(NamedTuple):
    """A config that did not give the majority's answer.

    is_sure: more than the vote speaks against it. It skips what the others read or write, or it can't repeat itself.
    """

    config: Config
    error: str
    is_sure: bool
    status: Status = Status.WRONG_RESULT
    cause: Cause | None = None


@dataclass(frozen=True)
class Consensus:
    """What most of the listed configs agree on. Tensors are known by their place among the launch's.

    draw: how the inputs were made. None for those that were saved.
    whole_storages: storages that are written outside their tensors. Each is one more tensor, after the others.
    tolerances: for each output, the tolerance that allows for the noise between honest configs.
    unread: outputs whose earlier contents do not matter. They start as NaN wherever the reference writes.
    fastest_first: the configs that ran.
    dull: inputs that were constant or in order, by name, with whether they hold floating-point numbers.
    """

    reference: Config
    draw: Draw | None
    whole_storages: Sequence[int]
    tolerances: Mapping[int, float | None]
    scratch: Mapping[int, str]  # with the arguments' names
    unread: Sequence[int]
    fastest_first: Sequence[Config]
    dissent: Sequence[Dissent]
    dull: Mapping[str, bool]
    is_repeatable: bool  # the reference gave the same bits at each call

    @property
    def agreeing(self) -> list[Config]:
        return [config for config in self.fastest_first if config not in (each.config for each in self.dissent)]


def _write(path: Path, value: Any) -> None:
    """Whole or not at all, since another process is watching."""
    part = path.with_suffix(".part")
    part.write_bytes(pickle.dumps(value))
    part.replace(path)


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


class Note(NamedTuple):
    """What a program has found of a kernel, a function or a lookup, beside the launches and calls that it saves."""

    name: str
    event: Literal[
        "missing",
        "found",
        "called",
        "answered",
        "no dict",
        "given",
        "more sizes",
        "layer",
        "seed",
        "no seed",
        "dropped",
    ]
    detail: str = ""


class LaunchFolder:
    """One launch: its description, which comes first, the code that repeats it, and its tensors' storages."""

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.recipe = path, path.name, path / "recipe"

    def claim(self) -> bool:
        """False if another process of the program has made the same launch."""
        try:
            self.path.mkdir()
        except FileExistsError:
            return False
        return True

    def storage(self, number: int) -> Path:
        return self.path / f"{number}.bytes"

    def storages(self) -> list[Path]:
        return sorted(self.path.glob("*.bytes"))

    def save_storage(self, number: int, data: memoryview) -> None:
        size = self.storage(number).write_bytes(data)
        with (self.path.parents[1] / _TALLY).open("ab") as tally:
            tally.write(array("Q", [size]))

    def describe(self, captured: CapturedKernel) -> None:
        _write(self.path / "launch", captured)

    def captured(self) -> CapturedKernel | None:
        return _read(self.path / "launch")

    def note_config(self, config: Config) -> None:
        _write(self.path / "config", config)

    def config(self) -> Config | None:
        """The one that the program was given."""
        return _read(self.path / "config")

    def mark_whole(self) -> None:
        (self.path / "whole").touch()

    def is_whole(self) -> bool:
        return (self.path / "whole").exists()

    def drop_storages(self) -> None:
        for path in self.storages():
            path.unlink()

    def settle(self, consensus: Consensus) -> None:
        _write(self.path / "consensus", consensus)

    def consensus(self) -> Consensus | None:
        return _read(self.path / "consensus")


class CaptureFolder:
    """The whole capture: what was asked for, a folder for each launch, and each process's counts."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def made_in(cls, path: Path, wanted: Wanted) -> "CaptureFolder":
        for name in ("launches", "notes", "storages"):
            (path / name).mkdir()
        (path / _TALLY).touch()
        _write(path / "wanted", wanted)
        return cls(path)

    @cached_property
    def wanted(self) -> Wanted:
        return _read(self.path / "wanted")

    def launch_folder(self, *identity: object) -> LaunchFolder:
        return self.named(hashlib.sha256(repr(identity).encode()).hexdigest()[:_NAME_LENGTH])

    def named(self, name: str) -> LaunchFolder:
        return LaunchFolder(self.path / "launches" / name)

    def launch_folders(self, known: Set[str] = frozenset()) -> list[LaunchFolder]:
        """But for those whose names are known."""
        launches, names = self.path / "launches", []
        with suppress(FileNotFoundError):  # a program may clear its TMPDIR
            names = os.listdir(launches)
        return [LaunchFolder(launches / name) for name in sorted({*names} - known)]

    def kept_bytes(self) -> int:
        """Of all the storages that have been saved. A link to one takes no room."""
        return sum(array("Q", (self.path / _TALLY).read_bytes()))

    def shared_storage(self, digest: str) -> Path:
        """Calls of all sizes have the same weights, and link to one file."""
        return self.path / "storages" / digest

    def note(self, note: Note) -> None:
        _write(self.path / "notes" / hashlib.sha256(repr((note, os.getpid())).encode()).hexdigest(), note)

    def notes(self) -> set[Note]:
        return {_read(path) for path in self.path.glob("notes/*") if not path.suffix}

    def counts(self) -> dict[str, LaunchCounts]:
        """Over all processes, by the name of the launch's folder."""
        found: dict[str, LaunchCounts] = {}
        for path in self.path.glob("usage-*"):
            table = path.read_bytes()  # cut short, if the disk was full
            for name, *counts in _COUNTER.iter_unpack(table[: len(table) - len(table) % _COUNTER.size]):
                if counts[0]:
                    found[name.decode()] = found.get(name.decode(), LaunchCounts()) + LaunchCounts(*counts)
        return found


class CountsTable:
    """One process's counts, in mapped files: they need no flush, so they are whole however the process ends."""

    def __init__(self, folder: CaptureFolder) -> None:
        self._folder, self._pages = folder, list[mmap.mmap]()
        self._slots: dict[str, int] = {}

    def put(self, place: LaunchFolder, counts: LaunchCounts, under: str = "") -> None:
        """under: counts that were put under this name before are replaced. By default it is the folder's own."""
        page, slot = divmod(self._slots.setdefault(under or place.name, len(self._slots)), _SLOTS)
        if page == len(self._pages):
            file, _ = tempfile.mkstemp(prefix="usage-", dir=self._folder.path)
            os.write(file, bytes(_COUNTER.size * _SLOTS))
            self._pages.append(mmap.mmap(file, 0))
            os.close(file)
        _COUNTER.pack_into(self._pages[page], slot * _COUNTER.size, place.name.encode(), *vars(counts).values())

    def put_dropped(self, name: str, launches: int, keys: int) -> None:
        if (place := self._folder.launch_folder("dropped", name)).name not in self._slots:
            with under_our_name():
                self._folder.note(Note(name, "dropped", place.name))
        self.put(place, LaunchCounts(launches, keys=keys))
