"""autotune's own formats.

`DICT` and `JSON` hold winners as a Python dict or as JSON, and can be imported again. `TRITON` writes them as
`triton.Config(...)` lines, to paste into a kernel's list. `STORE` imports another store or its dump.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.core.devices import resolve_device
from autotune.core.files import LimitError, first_bytes, is_database
from autotune.core.shapes import ShapeRange, parse_range, parse_shape
from autotune.db.codec import Contents
from autotune.db.dump import holds_dump, is_dump, parse_dump, read_dump
from autotune.db.location import store_path
from autotune.db.rows import read_shapes, select
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.format import Exporting, File, Format, ImportedRow, Importing, checked_config, require_read_back
from autotune.formats.winners import LARGEST_SIZE, Place, Winners, nothing_to_export, parts_of, row_comment, top_of
from autotune.launches.kernel import CONFIG_FIELDS, PRE_HOOK
from autotune.records import Config, decode_dim, encode_dim
from autotune.serve.calls.server import functions_in
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.spaces.space import is_storable
from autotune.tasks.library import BUILT_IN_LIBRARIES
from autotune.tasks.triton_kernel import VARIANT, is_text_for_object, without_unset_options

_MARKER = re.compile(r"\{[ \t]*# autotune: (\{.*)")
MOST_DIMS = 200
LONGEST_NAME = 300  # each row repeats the names, so a long one would be multiplied
_EXPORT = Path("the export")
_LABELS = ("time_us", "spread_us", "timing", "origin", "stale", "lossy", "shipped")


def _written(place: Place) -> dict[str, Any]:
    """A shape's dims for an export. Text that looks like a number, and inf or nan, get the store's spelling."""

    def is_plain(value: Any) -> bool:
        return decode_dim(value) == value if isinstance(value, str) else is_storable(value)

    return {dim: value if is_plain(value) else encode_dim(value) for dim, value in parts_of(place).items()}


def _range_of(place: Place) -> dict[str, Any]:
    return {"dim": place.dim, "low": place.low, "high": place.high} if isinstance(place, ShapeRange) else {}


def as_dict(catalogue: Catalogue, winners: Mapping[Any, BestConfig]) -> str:
    """Winners as one Python expression, which can be pasted after `CONFIGS =` or given to `ast.literal_eval`."""
    rows = [
        (tuple(_written(place).values()), {"variant": best.variant, "config": dict(best), **_range_of(place)})
        for place, best in winners.items()
    ]
    if len(dict(rows)) < len(rows):
        raise InputError("two shapes differ only as 1, 1.0 and True do, which are one key of a dict; use --format json")
    about = {"task": catalogue.name, "device": catalogue.device.key, "dims": catalogue.dims}
    lines = [
        f"    {key!r}: {row!r},  # {row_comment(best)}" for (key, row), best in zip(rows, winners.values(), strict=True)
    ]
    text = "\n".join([f"{{  # autotune: {json.dumps(about)}", *lines, "}\n"])
    require_read_back(ast.literal_eval(text), dict(rows))
    return text


def as_json(catalogue: Catalogue, winners: Winners) -> str:
    data: dict[str, Any] = {"task": catalogue.name, "device": catalogue.device.key, "winners": []}
    for place, best in winners.items():
        row = {"shape": _written(top_of(place)), **_range_of(place), "variant": best.variant, "config": dict(best)}
        listed = data.setdefault("ranges" if isinstance(place, ShapeRange) else "winners", [])
        listed.append(row | {name: getattr(best, name) for name in _LABELS})
    text = json.dumps(data, indent=2) + "\n"
    require_same_rows(read_json(_EXPORT, json.loads(text)), winners)
    return text


def read_literal(document: Document) -> list[ImportedRow]:
    """The rows of every exported dict in a file; none if it has no such dict."""
    # A comment ends its line, so the dict that it marks is the last to open there.
    dicts = sorted((node for node in ast.walk(document.tree) if isinstance(node, ast.Dict)), key=lambda n: n.col_offset)
    opened = {node.lineno: node for node in dicts}
    rows = []
    for number, line in enumerate(document.code.split("\n"), 1):
        if number in opened and (marker := _MARKER.search(line)):
            with _naming_row(document.path, f"at line {number}"):
                about = json.loads(marker[1])
            for key, value in zip(opened[number].keys, opened[number].values, strict=True):
                with _naming_row(document.path, where := f"at line {value.lineno}"):
                    row = document.evaluate(value)
                    rows.append(_row(about, about["dims"], document.evaluate(key or value), row, where))
    return rows


def read_json(path: Path, data: Any) -> list[ImportedRow]:
    with _naming_row(path, "list"):
        listed = [*data["winners"], *data.get("ranges", ())]
    rows = []
    for number, row in enumerate(listed, 1):
        with _naming_row(path, str(number)):
            rows.append(_row(data, list(row["shape"]), list(row["shape"].values()), row, str(number)))
    return rows


def _is_name(text: Any) -> bool:
    return isinstance(text, str) and 0 < len(text) <= LONGEST_NAME and text.isprintable()


def _row(about: Any, dims: Any, parts: Any, row: Any, where: str) -> ImportedRow:
    if (
        not isinstance(dims, list)
        or len(dims) > MOST_DIMS
        or not all(_is_name(dim) and dim.isidentifier() for dim in dims)
    ):
        raise ValueError(f"its dims must be at most {MOST_DIMS} names")
    if not all(map(_is_name, (about["task"], about["device"], row["variant"]))):
        raise ValueError(f"its task, device and variant must be text of at most {LONGEST_NAME} characters")
    span = None
    if "dim" in row:
        if row["dim"] not in dims or not all(
            type(row[end]) is int and row[end] < LARGEST_SIZE for end in ("low", "high")
        ):
            raise ValueError("a range needs one of the dims as its dim, and whole numbers as low and high")
        bounds = {row["dim"]: f"{row['low']}..{row['high']}"}
        span = parse_range(dict(zip(dims, parts, strict=True)) | bounds, dims)
    shape = span.top if span else parse_shape(parts, dims)
    config = checked_config(row["config"])
    return ImportedRow(about["task"], shape, row["variant"], config, about["device"], where=where, span=span)


@contextmanager
def _naming_row(path: Path, where: str) -> Iterator[None]:
    try:
        yield
    except LimitError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: bad row {where}: {cause}") from error


def require_same_rows(rows: Sequence[ImportedRow], winners: Mapping[Any, BestConfig]) -> None:
    meant = {place: (best.variant, dict(best)) for place, best in winners.items()}
    require_read_back({row.span or row.shape: (row.variant, row.config) for row in rows}, meant)


def _read_dict(file: File, importing: Importing) -> list[ImportedRow]:
    importing.warnings.extend(file.document.warnings)
    return read_literal(file.document)


def _only_function(exporting: Exporting) -> str | None:
    """Where no task is named: the function that has winners. aiter's ops count only if there is no other."""
    names = sorted({name for name, _, _ in functions_in(store_path(exporting.wanted["db"]))})
    names = [name for name in names if name.partition(".")[0] not in BUILT_IN_LIBRARIES] or names
    if len(names) > 1:
        raise InputError(f"{len(names)} functions have winners; give --function with one of them: {', '.join(names)}")
    return next(iter(names), None)


def _write_literal(as_text: Callable[[Catalogue, Winners], str], exporting: Exporting) -> str:
    catalogue = exporting.own_or_shipped(task=exporting.task or _only_function(exporting))
    if not (winners := _winners(exporting, catalogue) if as_text is as_json else exporting.winners(catalogue)):
        raise nothing_to_export(catalogue)
    return as_text(catalogue, winners)


DICT = Format(
    "dict",
    "an autotune export",
    lambda file: file.json is None and bool(_MARKER.search(file.text)),
    _read_dict,
    partial(_write_literal, as_dict),
)
JSON = Format(
    "json",
    "an autotune export",
    lambda file: isinstance(file.json, dict) and "winners" in file.json,
    lambda file, _: read_json(file.path, file.json),
    partial(_write_literal, as_json),
)


def _write_triton(exporting: Exporting) -> str:
    if exporting.task:
        catalogue = _of_triton_variants(exporting)
        if not (winners := _winners(exporting, catalogue)):
            raise nothing_to_export(catalogue, "winner of a Triton variant")
        return _section(catalogue, winners, exporting.warnings)
    sections = []
    for name in _tuned_kernels(exporting):
        catalogue = exporting.catalogue(task=name, variant=VARIANT, with_shipped=False)
        if winners := _winners(exporting, catalogue):
            sections.append(_section(catalogue, winners, exporting.warnings))
    if not sections:
        device = resolve_device(exporting.wanted["device"])
        missing = f"the store has no winner of a Triton kernel on {device.key}; for a task's, give --task."
        raise InputError(" ".join([missing, *exporting.warnings]))
    return "\n".join(sections)


def _winners(exporting: Exporting, catalogue: Catalogue) -> Winners:
    """Also the winners of shapes with other dims, as when an argument is a tensor in some launches only."""
    winners = exporting.winners(catalogue)
    stored = [] if catalogue.task else read_shapes(store_path(exporting.wanted["db"]), catalogue.name)
    for shape in stored:
        if shape not in winners and exporting.admits(shape) and (best := catalogue.exact(shape)) is not None:
            winners[shape] = best
    return winners


def _of_triton_variants(exporting: Exporting) -> Catalogue:
    task = exporting.catalogue().task
    if task is None or exporting.wanted["variant"]:
        return exporting.own_or_shipped()
    return exporting.own_or_shipped(only=[variant.name for variant in task.variants if variant.precompile])


def _tuned_kernels(exporting: Exporting) -> Sequence[str]:
    query = "SELECT DISTINCT task FROM winners WHERE variant = ? ORDER BY task"
    names = [name for (name,) in select(store_path(exporting.wanted["db"]), query, VARIANT)]
    files = [name for name in names if name.endswith(".py")]  # a lookup would execute such a file
    exporting.warnings.extend(f"{name} is left out, since it is named like a file." for name in files)
    return [name for name in names if name not in files]


def _section(catalogue: Catalogue, winners: Winners, warnings: list[str]) -> str:
    """Each config once, under a comment for each shape that it won."""
    won: dict[str, dict[str, list[str]]] = {}
    for place, best in winners.items():
        shape = " ".join(f"{dim}={value}" for dim, value in parts_of(place).items())
        won.setdefault(best.variant, {}).setdefault(_call(best), []).append(f"{shape}: {row_comment(best)}")
        if objects := [name for name, value in best.items() if is_text_for_object(value)]:
            warnings.append(
                f"{catalogue.name}: replace the <text> of {', '.join(objects)} by the object that it names."
            )
    lines = []
    for variant, calls in won.items():
        kernel = catalogue.name if variant == VARIANT else f"{catalogue.name}, variant {variant},"
        lines.append(_comment(f"{kernel} on {catalogue.device.key}"))
        for call, shapes in calls.items():
            lines += [*(_comment(f"  {shape}") for shape in shapes), f"{call},"]
    return "\n".join(lines) + "\n"


def _call(config: Config) -> str:
    constants = without_unset_options(config)
    options = [f"{name}={constants.pop(name)!r}" for name in (*CONFIG_FIELDS, PRE_HOOK) if name in constants]
    return f"triton.Config({', '.join([repr(constants), *options])})"


def _comment(text: str) -> str:
    """A line end in a name must not end the comment, nor may the comment declare the file's encoding."""
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return "# " + escaped.replace("coding:", "coding :").replace("coding=", "coding =")


TRITON = Format("triton", write=_write_triton)


if TYPE_CHECKING:
    from autotune.db.store import Writer


def read_store_or_dump(path: Path) -> Contents:
    # The store's modules are imported late, here and below, since SQLAlchemy would delay every command.
    from autotune.db.store import Store

    return Store(path).contents() if is_database(path) else read_dump(path)


def _is_store_or_dump(file: File) -> bool:
    is_pipe = not first_bytes(file.path)  # which can be read only once
    return is_dump(file.text) if is_pipe else is_database(file.path) or holds_dump(file.path)


@dataclass(frozen=True)
class _OtherStore:
    """The contents of an imported store or dump."""

    contents: Contents

    def store_with(self, writer: "Writer") -> list[str]:
        from autotune.db.merge import merge_with

        return [f"merged {merge_with(writer, [self.contents])} new row(s)."]


def _read_store(file: File, importing: Importing) -> _OtherStore:
    return _OtherStore(read_store_or_dump(file.path) if file.path.is_file() else parse_dump(file.path, file.text))


STORE = Format("store", "a store or its dump", _is_store_or_dump, _read_store)
