"""Setting rows of aiter's JSON files, for any family, in the layout that the destination reads."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.formats.format import require_read_back
from autotune.formats.json_edit import NO_FILE, JsonFile
from autotune.formats.winners import LARGEST_SIZE
from autotune.libraries.aiter.buckets import BUCKET_KEY, BucketTable, KeyedSizes, is_note, key_order
from autotune.libraries.aiter.file_names import TRITON, ConfigFile
from autotune.libraries.aiter.places import ConfigFolder
from autotune.libraries.aiter.rows import FileRow, GemmRow, Row
from autotune.records import Config

_PLAIN_PART = re.compile(r"\w[\w.=+,-]{0,240}", re.ASCII)  # of a path
_MOST_NAMED = 3

_ByBucket = dict[KeyedSizes, Config]


def edited_json_files(
    measured: Mapping[Row, Config],
    destination: ConfigFolder,
    warnings: list[str],
    imported: Mapping[Row, Config] | None = None,
    earlier: Mapping[Path, str] | None = None,
) -> dict[Path, str]:
    """The new text of each file that these rows change. Nothing is written.

    measured: for each row, the parameters to set over the config that serves it now.
    imported: the same, but they give way to `measured`, and set no parameter that the destination's family lacks.
    earlier: the texts of other edits, which these add to. They are part of the result.
    """
    edits = _RowEdits(destination, earlier or {})
    edits.set_rows(measured, imported or {})
    warnings += edits.warnings()
    return {path: text for path, text in edits.texts.items() if not _holds(path, text)}


def text_with(base: JsonFile, rows: Mapping[str, Any]) -> str:
    """The text of `base`, edited to have these members."""
    rows = _as_json(rows)
    if rows == base.rows:
        return base.text
    text = base.with_rows(rows, key_order)
    require_read_back(JsonFile.of(text, "the export").rows, rows)
    return text


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _as_json(value: Mapping[str, Any]) -> dict[str, Any]:
    """With lists for its tuples, so that it can be compared with what a file holds."""
    return json.loads(json.dumps(value))


def _merged(row: Any, changes: Config) -> dict[str, Any]:
    row = row if isinstance(row, dict) else {}
    return row | {name: _merged(row.get(name), new) if isinstance(new, dict) else new for name, new in changes.items()}


def _is_table(member: Any) -> bool:
    """Whether it holds rows, and is not a config itself."""
    return isinstance(member, dict) and all(isinstance(row, dict) or is_note(key) for key, row in member.items())


def _file_of(row: GemmRow) -> ConfigFile:
    sizes = "" if row.n is None or row.k is None else f"B={row.b}-" * (row.b is not None) + f"N={row.n}-K={row.k}"
    return ConfigFile(row.arch, row.name, row.suffix or sizes, row.backend)


def _bucket_of(row: GemmRow) -> KeyedSizes:
    return KeyedSizes(row.low, LARGEST_SIZE if row.high is None else row.high)


def _covers(spans: Iterable[KeyedSizes], bucket: KeyedSizes) -> bool:
    reached = bucket.low - 1
    for span in sorted(spans):
        if span.low <= reached + 1:
            reached = max(reached, span.high)
    return reached >= bucket.high


def _wanted(table: BucketTable, layers: Iterable[_ByBucket]) -> dict[int, Config]:
    """By probe. The rows may be from a lookup with other bounds, so a bucket changes only if they cover all of it."""
    wanted: dict[int, Config] = {}
    for layer in layers:
        below = dict(wanted)
        for bucket in (bucket for bucket in table.buckets if _covers(layer, bucket)):
            for m in bucket.probes:
                span = max((span for span in layer if span.low <= m <= span.high), key=lambda span: span.low)
                top = min(span.high, bucket.high)
                wanted[m] = _merged(below.get(top) or table.served(top), layer[span])
    return wanted


class _RowEdits:
    """The texts of the files as they are edited, and what could not be written."""

    def __init__(self, destination: ConfigFolder, earlier: Mapping[Path, str]) -> None:
        self._destination = destination
        self.texts = dict(earlier)
        self._left_out: dict[str, dict[str, None]] = {}  # by the reason
        self._parameters: dict[tuple[Path, str], set[str]] = {}

    def warnings(self) -> list[str]:
        said = []
        for why, places in self._left_out.items():
            more = f" and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
            said.append(f"Can't express {'; '.join(list(places)[:_MOST_NAMED])}{more}: {why}.")
        return said

    def _leave_out(self, place: str, why: str) -> None:
        self._left_out.setdefault(why, {})[place if place.isprintable() else repr(place)] = None

    def set_rows(self, measured: Mapping[Row, Config], imported: Mapping[Row, Config]) -> None:
        gemms: dict[Path, tuple[ConfigFile, dict[GemmRow, Config], dict[GemmRow, Config]]] = {}
        names: dict[tuple[ConfigFile, bool], list[Path]] = {}
        for is_measured, rows in ((False, imported), (True, measured)):
            for row, config in rows.items():
                if isinstance(row, GemmRow):
                    if (key := (file := _file_of(row), is_measured)) not in names:
                        names[key] = self._gemm_names(*key)
                    for name in names[key]:
                        _, theirs, ours = gemms.setdefault(name, (file, {}, {}))
                        (ours if is_measured else theirs)[row] = _as_json(config)
        # Default files first, since a new file starts from the one that serves its lookups.
        for name, (file, theirs, ours) in sorted(gemms.items(), key=lambda item: len(item[1][0].fallbacks)):
            with self._unless_unreadable(file.stem):
                self._set_buckets(file, name, theirs, ours)
        for is_measured, rows in ((False, imported), (True, measured)):
            for row, config in rows.items():
                if isinstance(row, FileRow):
                    with self._unless_unreadable(row.file):
                        self._set_named_row(row, _as_json(config), is_measured)

    @contextmanager
    def _unless_unreadable(self, place: str) -> Iterator[None]:
        """aiter has shipped a file that is not JSON, and that must not hold up the other families."""
        try:
            yield
        except InputError as error:
            self._leave_out(place, str(error))

    def _read(self, path: Path) -> JsonFile:
        return JsonFile.of(self.texts[path], path) if path in self.texts else JsonFile.read(path)

    def _put(self, name: Path, base: JsonFile, rows: Mapping[str, Any]) -> None:
        destination = self._destination
        path, text = destination.json_path(name), text_with(base, rows)
        if text == base.text and (path.exists() or destination.is_aiters):
            return
        if path.resolve().is_relative_to(destination.folder.resolve()) and destination.holds(name):
            self.texts[path] = text
        else:
            self._leave_out(str(name), f"it lies outside {destination.folder}")

    def _lacks(self, place: str) -> None:
        if self._destination.package:
            self._leave_out(place, "this checkout has no such family or file")
        else:
            self._leave_out(place, "there is no file to start from. Give a checkout as -o, or in AUTOTUNE_AITER")

    def _gemm_names(self, file: ConfigFile, is_measured: bool) -> list[Path]:
        destination = self._destination
        if not all(map(_PLAIN_PART.fullmatch, (file.name, f"{file.arch}-{file.stem}", file.backend or TRITON))):
            self._leave_out(file.stem[:100], "that is not the name of a file of aiter's")
            return []
        names, is_triton = destination.gemm_names(file), file.backend in (None, TRITON)
        if len(file.fallbacks) > 2 and "B" not in destination.source.parameters:
            self._leave_out(file.stem, "this aiter has one file for every B")
        elif is_measured and not is_triton and "backend" not in destination.source.parameters:
            self._leave_out(file.stem, f"this aiter does not look its {file.backend} kernels' configs up by N and K")
        elif not is_measured and not is_triton and file.flat() in names:  # which holds the Triton kernel's rows
            if not destination.package:
                return [file.usual_paths[0]]
            self._lacks(f"{file.backend}/{file.stem}")
        else:
            return names
        return []

    def _set_buckets(
        self, file: ConfigFile, name: Path, imported: Mapping[GemmRow, Config], measured: Mapping[GemmRow, Config]
    ) -> None:
        base_path = self._destination.gemm_base(file, name, self.texts)
        base = self._read(base_path) if base_path else NO_FILE
        if odd := [key for key, row in base.rows.items() if BUCKET_KEY.fullmatch(key) and not isinstance(row, dict)]:
            raise InputError(f"{base_path} has a bad row {odd[0]}: it must be a dict with names as keys")
        known = self._parameters_of(file, base_path, base) if base_path and imported else None
        theirs = {_bucket_of(row): self._only(known, config, file.name) for row, config in imported.items()}
        ours = {_bucket_of(row): config for row, config in measured.items()}
        # With nothing to start from, a file would take the other sizes away from aiter's default.
        if not base_path and (self._destination.package or not _covers([*theirs, *ours], KeyedSizes(1, LARGEST_SIZE))):
            return self._lacks(file.stem)
        seen = max((tuple(row.bounds) for row in measured), key=len, default=())
        bounds = self._destination.source.bounds(file.name, base.rows, seen)
        if not seen and not self._destination.source.standard:
            # Only the imported rows tell the bounds. One that ends at b - 1 is there for a key M_GEQ_b.
            ends = {span.high for span in theirs}
            bounds = tuple(sorted({*bounds, *(end for end in ends if end + 1 not in ends)} - {LARGEST_SIZE}))
        table = BucketTable(base.rows, bounds)
        table = table.giving(_wanted(table, [theirs, ours]), may_set_any=all(s.high < LARGEST_SIZE for s in ours))
        untuned = {span: config for span, config in theirs.items() if not any(_overlap(span, each) for each in ours)}
        for span, config in (untuned | ours).items():
            if any(_merged(table.served(m), config) != table.served(m) for m in span):
                self._leave_out(f"{file.stem} at {span}", "no key of this aiter serves just those sizes")
        return self._put(name, base, table.rows)

    def _parameters_of(self, file: ConfigFile, base_path: Path, base: JsonFile) -> set[str]:
        """Those that the files of a family hold, beside the one at `base_path`."""
        if (key := (base_path.parent, file.name)) not in self._parameters:
            siblings = ((path, ConfigFile.at(path)) for path in base_path.parent.glob("*.json"))
            family = (path for path, each in siblings if each and each.is_of_family(file))
            self._parameters[key] = {name for path in family for name in _parameters_in(_rows_of(path))}
        return self._parameters[key] | _parameters_in(base.rows)

    def _only(self, known: Collection[str] | None, config: Config, family: str) -> Config:
        """Another commit's kernel may have had other parameters, and a launch with an unknown one fails."""
        if not known:
            return config
        for name in (name for name in config if name not in known):
            self._leave_out(f"{name} of {family}", "this aiter's files have no such parameter")
        return {name: value for name, value in config.items() if name in known}

    def _set_named_row(self, row: FileRow, config: Config, is_measured: bool) -> None:
        if not (all(map(_PLAIN_PART.fullmatch, row.file.split("/"))) and row.file.endswith(".json")):
            return self._leave_out(row.file[:100], "that is not the name of a file of aiter's")
        name = Path(row.file)
        path = self._destination.json_path(name)
        if not (base_path := path if path in self.texts or path.exists() else self._destination.at_hand(name)):
            return self._lacks(row.file)
        base = self._read(base_path)
        parent: Any = None
        member: Any = base.rows
        for key in row.keys:
            parent, member = member, member.get(key) if isinstance(member, dict) else None
        if is_measured:
            fits = isinstance(member, dict)
        else:  # an imported row is whole, so it may be added
            fits = _is_table(parent) if member is None else isinstance(member, dict) and not _is_table(member)
        if not fits:
            return self._leave_out(f"{'.'.join(row.keys)} of {name.name}", "this aiter's file has no such row")
        if not is_measured:
            config = self._only(member, config, name.stem)
        for key in reversed(row.keys):
            config = {key: config}
        return self._put(name, base, _merged(base.rows, config))


def _overlap(one: KeyedSizes, other: KeyedSizes) -> bool:
    return one.low <= other.high and other.low <= one.high


def _rows_of(path: Path) -> Mapping[str, Any]:
    try:
        return JsonFile.read(path).rows
    except InputError:  # it is not the file that is being edited
        return {}


def _parameters_in(rows: Mapping[str, Any]) -> set[str]:
    return {name for row in rows.values() if isinstance(row, dict) for name in row}
