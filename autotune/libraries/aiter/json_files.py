"""Importing and exporting the JSON files of aiter's Triton GEMMs. There is one file for each kernel, N and K.

aiter probes a fixed list of bounds on M, so a file gives one config to each *bucket*: the sizes between two bounds. An
export changes the buckets that hold something tuned, and adds a key below one where that keeps a smaller M as it was.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X
from autotune.core.shapes import ShapeRange
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, ImportedRow, checked_config, require_read_back
from autotune.formats.json_edit import NO_FILE, JsonFile
from autotune.formats.winners import LARGEST_SIZE, Place, Winners, WinnersBySize, by_size, is_imported, wrong_sizes
from autotune.libraries.aiter.places import ConfigFolder, is_default_name, json_kind
from autotune.records import Config, Shape
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.spaces.aiter_files import ConfigFamily
from autotune.spaces.space import Space
from autotune.tasks.mxfp4 import TESTED, TIMED, task

_ROW_KEY = re.compile(r"any|M_[LG]EQ_([1-9][0-9]*)")
_ROOMY_SHAPES = [Shape(m=m, n=4096, k=8192) for m in (4, 256)]  # every well-formed config is legal at one of these


def is_aiter_json(file: File) -> bool:
    """True for the files of aiter's other kernels too, so that reading one can say which kernel it is for."""
    if not isinstance(file.json, dict):
        return False
    return any(map(_ROW_KEY.fullmatch, file.json)) or bool(re.match(r"gfx[0-9a-f]+-[A-Z]", file.path.name))


def config_of(row: Any) -> dict[str, Any]:
    config = checked_config(row)
    config.pop("SPLITK_BLOCK_SIZE", None)  # aiter writes it into the configs that it is given
    return config


def _well_formed(row: Any, space: Space) -> dict[str, Any]:
    config = config_of(row)
    if odd := sorted(config.keys() ^ space.params.keys()):
        raise ValueError(f"{odd[0]} is {'unknown' if odd[0] in config else 'missing'}")
    for name, values in space.params.items():
        if all(type(value) is int for value in values) and type(config[name]) is not int:
            raise ValueError(f"{name} must be a whole number, not {config[name]!r}")
    unsplit = config | {"NUM_KSPLIT": min(config["NUM_KSPLIT"], 1)}  # a split may be illegal only in the aiter at hand
    if not any(space.fit(unsplit, shape) for shape in _ROOMY_SHAPES):
        raise ValueError("its kernel can't run these values")
    return config


def read_aiter_json(file: File, warnings: list[str]) -> list[ImportedRow]:
    """A row for each M that aiter probes. A default file has no N and K, and stands for the leaderboard's shapes."""
    family, n_k, names_device = json_kind(file.path)
    space, configs = task.variant(family.variant).space_for(MI355X), {}
    for key, row in file.json.items():
        try:
            if not _ROW_KEY.fullmatch(key):
                raise ValueError("its key must be M_LEQ_<n>, M_GEQ_<n> or any")
            configs[key] = _well_formed(row, space)
        except ValueError as error:
            raise InputError(f"{file.path}: bad row {key[:40]}: {error}") from error

    sizes = [1] * ("M_LEQ_1" in configs) + list(family.bounds)
    try:
        shapes = [task.shape(shape) for shape in ([(m, *n_k) for m in sizes] if n_k else TIMED + TESTED)]
    except InputError as error:
        warnings.append(f"{file.path} is left out: {error}.")
        return []
    device, rows, used = MI355X.key if names_device else None, [], set()
    for shape in shapes:
        key = family.key_for(configs, shape["m"], reads_one=True)
        if key and space.fit(configs[key], shape):
            used.add(key)
            rows.append(ImportedRow(task.name, shape, family.variant, configs[key], device, is_fallback=not n_k))
    if n_k and (unused := [key for key in configs if key not in used and key != "any"]):
        warnings.append(
            f"{file.path}: left out {', '.join(unused)}, which aiter never reads or can't run right at this N and K."
        )
    return rows


def edited_json_files(
    family: ConfigFamily, catalogue: Catalogue, winners: Winners, destination: ConfigFolder, exporting: Exporting
) -> dict[Path, str]:
    """The new text of each of one kernel's files that the winners change."""
    files, warnings = {}, exporting.warnings
    # A row of a default file was tuned for no N and K, so it earns no file of its own.
    shaped = {place: best for place, best in winners.items() if not (is_imported(best) and is_default_name(best.note))}
    for line in by_size(shaped, "m", warnings):
        n_k = line.at(1)["n"], line.at(1)["k"]
        for path in destination.json_paths(family, n_k):
            base_path = destination.json_base(family, n_k, path)
            base = JsonFile.read(base_path) if base_path else NO_FILE
            text = _JsonEdit(family, catalogue, line, base, warnings).text()
            # A file's rows serve every M between them, so a new key takes sizes from one of them.
            is_kept = text != base.text and any(exporting.keeps(path, best) for best in line.every_winner)
            if not is_kept and (text != base.text or not (path.exists() or destination.is_aiters)):
                files[path] = text
    return files


def _order(key: str) -> tuple[Any, ...]:
    return key == "any", key.startswith("M_GEQ"), len(key), key


class _JsonEdit:
    """Works out the new text of the file for one N and K, from its present rows and the winners at each M."""

    def __init__(
        self, family: ConfigFamily, catalogue: Catalogue, line: WinnersBySize, base: JsonFile, warnings: list[str]
    ) -> None:
        self._family, self._catalogue, self._line, self._base, self._warnings = family, catalogue, line, base, warnings
        self._space = task.variant(family.variant).space_for(MI355X)

    def text(self) -> str:
        changes: dict[str, Config] = {}
        if not self._base.rows:  # aiter raises for an M that no key serves
            largest = self._line.between(self._family.bounds[-1], LARGEST_SIZE)
            changes["any"] = self._line.imported.get(largest.low) or self._stand_in(largest)
        meant = {}
        # From the top down, since a key serves every smaller M that has no key of its own.
        for key, bucket in reversed(list(self._buckets())):
            before = self._served(self._base.rows, bucket.high)
            now = self._served({**self._base.rows, **changes}, bucket.high)
            winner = self._winner_for(bucket)
            wanted = self._kept(before, now, bucket) if winner is None else winner
            # In a file made from nothing `any` is only a stand-in, and aiter reports what it serves as not tuned.
            if wanted != now or (winner is not None and not self._base.rows and not is_imported(winner)):
                changes[key] = wanted
            meant[bucket.high] = wanted
        text = self._base.with_rows(changes, _order)
        rows = JsonFile.of(text, "the export").rows
        require_read_back({m: self._served(rows, m) for m in meant}, meant)
        self._say_what_is_lost(rows)
        return text

    def _buckets(self) -> Iterator[tuple[str, ShapeRange]]:
        # Only newer aiter reads M_LEQ_1, so it is kept up where it is and never added.
        reads_one = self._family.key_for(self._base.rows, 1, reads_one=True) == "M_LEQ_1"
        bounds = [1] * reads_one + list(self._family.bounds)
        for below, bound in zip([0, *bounds], bounds, strict=False):
            yield f"M_LEQ_{bound}", self._line.between(below + 1, bound)
        yield f"M_GEQ_{bounds[-1]}", self._line.between(bounds[-1] + 1, LARGEST_SIZE)

    def _served(self, rows: Mapping[str, Any], m: int) -> Config | None:
        key = self._family.key_for(rows, m, reads_one=True)
        try:
            return config_of(rows[key]) if key else None
        except ValueError as error:
            raise InputError(f"the file that serves {self._line.at(m)} now has a bad row {key}: {error}") from error

    def _winner_for(self, bucket: ShapeRange) -> BestConfig | None:
        """The winner at the upper bound, else a range's, else that of the largest M. Imported ones come last."""
        line = self._line
        within = [each[m] for each in (line.tuned, line.imported) for m in reversed(each) if line.at(m) in bucket]
        ranked = [line.tuned.get(bucket.high), line.in_range(bucket.low, bucket.high), *within]
        return next((best for best in ranked if best is not None and self._suits(best, bucket)), None)

    def _kept(self, before: Config | None, now: Config | None, bucket: ShapeRange) -> Config:
        """For a bucket with no winner: what it had, unless that is known to be wrong there."""
        if before is None:
            return now if now is not None and self._suits(now, bucket) else self._stand_in(bucket)
        if wrong := self._wrong_sizes(before, bucket):
            self._warnings.append(
                f"aiter's config of {self._family.variant} failed at {self._line.at(wrong[0])}, so an untuned one "
                "replaces it. Tune that shape."
            )
            return self._stand_in(bucket)
        return before

    def _stand_in(self, bucket: ShapeRange) -> Config:
        """An untuned config that is legal in the whole bucket, and not known to be wrong there."""
        shape = bucket.at(bucket.low)
        candidates = filter(None, itertools.chain([self._space.default_config(shape)], self._space.configs(shape)))
        if (found := next((config for config in candidates if self._suits(config, bucket)), None)) is None:
            raise InputError(f"{self._family.variant} has no usable config for {shape}, which aiter's file must serve")
        return found

    def _suits(self, config: Config, bucket: ShapeRange) -> bool:
        is_legal = all(self._space.fit(config, bucket.at(m)) for m in (bucket.low, bucket.high))
        return is_legal and not self._wrong_sizes(config, bucket)

    def _wrong_sizes(self, config: Config, bucket: ShapeRange) -> list[int]:
        return wrong_sizes(self._catalogue, self._family.variant, config, bucket)

    def _say_what_is_lost(self, rows: Mapping[str, Any]) -> None:
        line = self._line
        for m, best in line.tuned.items():
            self._warn_unless_served(rows, line.at(m), m, best)
        for low, high, best in line.ranges:
            for m in (end for end in (low, high) if end not in line.tuned):
                self._warn_unless_served(rows, line.between(low, high), m, best)

    def _warn_unless_served(self, rows: Mapping[str, Any], place: Place, m: int, config: Config) -> None:
        if self._served(rows, m) != config:
            key, bucket = next((key, bucket) for key, bucket in self._buckets() if self._line.at(m) in bucket)
            wrong = self._wrong_sizes(config, bucket)
            why = f"it failed at M={wrong[0]}, which" if wrong else f"M={m} gets the config of another M that"
            self._warnings.append(f"Can't express {self._family.variant} at {place}: {why} shares its key, {key}.")
