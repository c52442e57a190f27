"""The interface of a file format, and what `autotune import` and `autotune export` pass through it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from autotune.core.devices import Device
from autotune.core.files import LimitError, parse_json
from autotune.core.shapes import ShapeRange
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.winners import Place, top_of, winners_in
from autotune.records import Config, Dim, Shape
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.spaces.space import is_storable
from autotune.tasks.load import BUILT_IN

if TYPE_CHECKING:
    from autotune.db.store import Writer

LAYOUTS = ("flat", "nested")  # of a folder of files
_STATEMENT = re.compile(r"^(?:def \w+\(|import \w|from [\w.]+ import )", re.MULTILINE)


class ForeignFileError(InputError):
    """A sound file that is not for this import. In a folder it is passed over, with all that share its reason."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path, self.reason = path, reason


@dataclass(frozen=True)
class File:
    """A file to import. It is read when a format first looks at its text, and only once."""

    path: Path
    is_in_folder: bool = False  # the user named its folder, and not the file

    @cached_property
    def document(self) -> Document:
        return Document.read(self.path)

    @property
    def text(self) -> str:
        """With plain line ends and no byte-order mark."""
        return self.document.code

    @cached_property
    def json(self) -> Any:
        """None unless the file is JSON."""
        text = self.text
        try:
            return parse_json(text, self.path)
        except LimitError:
            raise
        except ValueError:
            return None

    @property
    def looks_like_python(self) -> bool:
        return self.json is None and (self.path.suffix == ".py" or bool(_STATEMENT.search(self.text)))


@dataclass(frozen=True)
class ImportedRow:
    """One config that was read from a file, and the task, shape and variant that it is for.

    Its repr is hashed to recognise rows that a store already holds, so the names of the class and its fields must stay.
    """

    task: str
    shape: Shape
    variant: str
    config: Config
    device: str | None = None  # a key, where the file says
    served: bool = True  # False for a config that only starts later searches
    is_fallback: bool = False  # from a default for all shapes; it gives way to any other import
    where: str = field(default="", compare=False, repr=False)
    span: ShapeRange | None = field(default=None, repr=False)  # for a range's config; `shape` is its top
    claimed_us: float = field(default=math.inf, compare=False, repr=False)  # the file's own time, never stored


def checked_config(row: Any) -> dict[str, Any]:
    """A row of a file as a config, with tuples for its lists. Raises ValueError."""
    if not isinstance(row, dict) or not all(isinstance(name, str) for name in row):
        raise ValueError("it must be a dict with names as keys")
    config = {name: _with_tuples(value) for name, value in row.items()}
    if odd := [name for name, value in config.items() if not is_storable(value)]:
        raise ValueError(f"{odd[0][:40]} must be a number, a word, a boolean or None")
    return config


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def require_read_back(found: Any, meant: Any) -> None:
    """Stop an export whose text, when parsed again, does not give what it was meant to."""
    if found != meant:
        raise InputError(f"the export did not read back as written, so nothing was saved: {found} is not {meant}")


class Storable(Protocol):
    """The contents of an imported file that holds more than configs, such as another store."""

    def store_with(self, writer: "Writer") -> list[str]:
        """Write them to the store, and return the lines to show the user."""


@dataclass(frozen=True)
class _Options:
    """The options that an import and an export share."""

    task: str | None
    dims: Mapping[str, Dim] = field(default_factory=dict, kw_only=True)  # from --dim
    warnings: list[str] = field(default_factory=list, kw_only=True)  # formats add to them

    def dims_of(self, names: Iterable[str]) -> dict[str, Dim]:
        """The `--dim` values for these dims. Names match in any case, and are returned as `names` spells them."""
        spelled = {name.lower(): name for name in names}
        return {spelled[dim.lower()]: value for dim, value in self.dims.items() if dim.lower() in spelled}


@dataclass(frozen=True)
class Importing(_Options):
    """The options of one `autotune import`."""

    device: Device | None = None
    db: Path | None = None
    notes: dict[Any, Any] = field(default_factory=dict, kw_only=True)  # what a format works out once for many files


@dataclass(frozen=True)
class Exporting(_Options):
    """The options of one `autotune export`."""

    wanted: Mapping[str, Any]  # the options of a lookup: device, variant, timing, lossy and db
    output: Path | None = None
    layout: str | None = None
    force: bool = False
    advice: list[str] = field(default_factory=list, kw_only=True)  # how to use the files, shown after them

    def catalogue(self, **changes: Any) -> Catalogue:
        """The user's winners and the shipped ones."""
        wanted = {"task": self.task, **self.wanted, **changes}
        if wanted["task"] is None:
            raise InputError(f"give --task: {', '.join(BUILT_IN)}, or a .py file that defines `task`.")
        return Catalogue(**wanted)

    def own_or_shipped(self, **changes: Any) -> Catalogue:
        """The user's winners, unmixed; the shipped ones only if there are none."""
        own = self.catalogue(with_shipped=False, **changes)
        return own if own.shapes or own.ranges else self.catalogue(**changes)

    def keeps(self, path: Path, config: Config) -> bool:
        """Whether a row of this file must stay, though `config` differs from it. If so, the user is told."""
        if is_kept := isinstance(config, BestConfig) and config.shipped and not self.force and path.exists():
            self.warnings.append(f"Rows of {path} are kept: only --force replaces them with shipped configs.")
        return is_kept

    def admits(self, shape: Shape) -> bool:
        """Whether a shape agrees with every `--dim`."""
        return self.dims_of(shape).items() <= shape.items()

    def winners(self, catalogue: Catalogue) -> dict[Place, BestConfig]:
        found = {place: best for place, best in winners_in(catalogue).items() if self.admits(top_of(place))}
        self.warnings.extend(catalogue.passed_over)
        return found


@dataclass(frozen=True)
class Format:
    """A kind of file. None of its functions executes a file, or writes to the disk or the store.

    name: as `export --format` takes it.
    title: what such a file is, to end the sentence "This file is not ...".
    recognises: whether a file is meant to be of this kind, even if it has a mistake.
    read: the contents of a file that it recognises. A mistake is an InputError that names its place.
    write: the text of one file, or of several by their paths. None for a format that is only imported.
    files_in: the files of this kind in a folder that an import is given.
    left_out_of: warnings about the files in such a folder that `files_in` passes over.
    skips_bad_files: such a folder is somebody else's collection, so a bad file in it is only a warning.
    """

    name: str
    title: str = ""
    recognises: Callable[[File], bool] = lambda file: False
    read: Callable[[File, Importing], Sequence[ImportedRow] | Storable] = lambda file, importing: []
    write: Callable[[Exporting], str | Mapping[Path, str]] | None = None
    files_in: Callable[[Path], Iterable[Path]] = lambda folder: ()
    left_out_of: Callable[[Path], Iterable[str]] = lambda folder: ()
    skips_bad_files: bool = False
