"""The JSON files of the four GEMM families that are variants of the task `mxfp4`, whose spaces check their rows."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X
from autotune.core.shapes import ShapeRange
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, ImportedRow, checked_config
from autotune.formats.json_edit import NO_FILE, JsonFile
from autotune.formats.winners import LARGEST_SIZE, Place, Winners, WinnersBySize, by_size, is_imported, wrong_sizes
from autotune.libraries.aiter.buckets import OWN_BOUNDS, STANDARD_BOUNDS, BucketTable, bucket_rows, is_bounds
from autotune.libraries.aiter.file_names import ConfigFile
from autotune.libraries.aiter.json_files import text_with
from autotune.libraries.aiter.places import ConfigFolder
from autotune.records import Config, Shape
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.spaces.aiter_files import FAMILIES, ConfigFamily
from autotune.spaces.space import Space
from autotune.tasks.mxfp4 import TESTED, TIMED, task

_ROOMY_SHAPES = [Shape(m=m, n=4096, k=8192) for m in (4, 256)]  # every well-formed config is legal at one of these


def _table(family: ConfigFamily, rows: Mapping[str, Any]) -> BucketTable:
    if family.bounds != STANDARD_BOUNDS[1:]:
        return BucketTable(rows, family.bounds)
    if is_bounds(rows.get(OWN_BOUNDS)):
        return BucketTable(rows, tuple(rows[OWN_BOUNDS]))
    # Only newer aiter reads M_LEQ_1, so it is kept up where it is and never added.
    return BucketTable(rows, STANDARD_BOUNDS if "M_LEQ_1" in rows else family.bounds)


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


def read_mxfp4_json(file: File, named: ConfigFile, family: ConfigFamily, warnings: list[str]) -> list[ImportedRow]:
    """A row for each M that aiter probes. A default file has no N and K, and stands for the leaderboard's shapes.

    Raises ValueError for a bad row.
    """
    n_k = named.sizes[1:] if named.suffix else None
    space, configs = task.variant(family.variant).space_for(MI355X), {}
    for key, row in bucket_rows(file.json).items():
        try:
            configs[key] = _well_formed(row, space)
        except ValueError as error:
            raise ValueError(f"bad row {key}: {error}") from error

    table = _table(family, file.json)
    sizes = sorted({*[1] * ("M_LEQ_1" in configs), *table.bounds})
    try:
        shapes = [task.shape(shape) for shape in ([(m, *n_k) for m in sizes] if n_k else TIMED + TESTED)]
    except InputError as error:
        warnings.append(f"{file.path} is left out: {error}.")
        return []
    device, rows, used = MI355X.key if named.arch else None, [], set()
    for shape in shapes:
        serving = table.key_for(shape["m"])
        if serving and space.fit(configs[serving], shape):
            used.add(serving)
            rows.append(ImportedRow(task.name, shape, family.variant, configs[serving], device, is_fallback=not n_k))
    if n_k and (unused := [key for key in configs if key not in used and key != "any"]):
        warnings.append(
            f"{file.path}: left out {', '.join(unused)}, which aiter never reads or can't run right at this N and K."
        )
    return rows


def _is_of_a_default_file(best: BestConfig) -> bool:
    names = ("DEFAULT", *(family.name for family in FAMILIES))
    return is_imported(best) and best.note.upper().removeprefix("GFX950-") in (f"{name}.JSON" for name in names)


def edited_mxfp4_files(
    family: ConfigFamily, catalogue: Catalogue, winners: Winners, destination: ConfigFolder, exporting: Exporting
) -> dict[Path, str]:
    """The new text of each of one kernel's files that the winners change."""
    files, warnings = {}, exporting.warnings
    # A row of a default file was tuned for no N and K, so it earns no file of its own.
    shaped = {place: best for place, best in winners.items() if not _is_of_a_default_file(best)}
    for line in by_size(shaped, "m", warnings):
        file = ConfigFile(MI355X.arch, family.name, f"N={line.at(1)['n']}-K={line.at(1)['k']}")
        for name in destination.gemm_names(file):
            path, base_path = destination.json_path(name), destination.gemm_base(file, name)
            base = JsonFile.read(base_path) if base_path else NO_FILE
            text = _JsonEdit(family, catalogue, line, base, warnings).text()
            # A file's rows serve every M between them, so a new key takes sizes from one of them.
            is_kept = text != base.text and any(exporting.keeps(path, best) for best in line.every_winner)
            if not is_kept and (text != base.text or not (path.exists() or destination.is_aiters)):
                files[path] = text
    return files


class _JsonEdit:
    """Works out the new text of the file for one N and K, from its present rows and the winners at each M."""

    def __init__(
        self, family: ConfigFamily, catalogue: Catalogue, line: WinnersBySize, base: JsonFile, warnings: list[str]
    ) -> None:
        self._family, self._catalogue, self._line, self._base, self._warnings = family, catalogue, line, base, warnings
        self._space = task.variant(family.variant).space_for(MI355X)

    def text(self) -> str:
        before = table = _table(self._family, self._base.rows)
        winners = {bucket: self._winner_for(self._line.between(*bucket)) for bucket in before.buckets}
        if not before.rows:  # aiter raises for an M that no key serves
            largest = self._line.between(before.bounds[-1], LARGEST_SIZE)
            # `any` is only a stand-in here, and aiter reports what it serves as not tuned.
            rows = {bucket.key: best for bucket, best in winners.items() if best is not None and not is_imported(best)}
            table = BucketTable(
                rows | {"any": self._line.imported.get(largest.low) or self._stand_in(largest)}, before.bounds
            )
        wanted: dict[int, Config] = {}
        above = table.rows.get("any")
        for bucket, winner in reversed(winners.items()):
            sizes = self._line.between(*bucket)
            config = self._replacement(self._served(before, bucket.high), above, sizes) if winner is None else winner
            if config is not None and any(self._served(before, m) != config for m in bucket.probes):
                wanted |= dict.fromkeys(bucket.probes, config)
            if bucket.high < LARGEST_SIZE:
                above = config
        table = table.giving(wanted)
        self._say_what_is_lost(table)
        return text_with(self._base, table.rows)

    def _served(self, table: BucketTable, m: int) -> Config | None:
        key = table.key_for(m)
        try:
            return config_of(table.rows[key]) if key else None
        except ValueError as error:
            raise InputError(f"the file that serves {self._line.at(m)} now has a bad row {key}: {error}") from error

    def _winner_for(self, bucket: ShapeRange) -> BestConfig | None:
        """The winner at the upper bound, else a range's, else that of the largest M. Imported ones come last."""
        line = self._line
        within = [each[m] for each in (line.tuned, line.imported) for m in reversed(each) if line.at(m) in bucket]
        ranked = [line.tuned.get(bucket.high), line.in_range(bucket.low, bucket.high), *within]
        return next((best for best in ranked if best is not None and self._suits(best, bucket)), None)

    def _replacement(self, before: Config | None, above: Config | None, bucket: ShapeRange) -> Config | None:
        """For a bucket with no winner: None, unless it has no config or one that is known to be wrong there."""
        if before is None:
            return above if above is not None and self._suits(above, bucket) else self._stand_in(bucket)
        if wrong := self._wrong_sizes(before, bucket):
            self._warnings.append(
                f"aiter's config of {self._family.variant} failed at {self._line.at(wrong[0])}, so an untuned one "
                "replaces it. Tune that shape."
            )
            return self._stand_in(bucket)
        return None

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

    def _say_what_is_lost(self, table: BucketTable) -> None:
        line = self._line
        for m, best in line.tuned.items():
            self._warn_unless_served(table, line.at(m), m, best)
        for low, high, best in line.ranges:
            for m in (end for end in (low, high) if end not in line.tuned):
                self._warn_unless_served(table, line.between(low, high), m, best)

    def _warn_unless_served(self, table: BucketTable, place: Place, m: int, config: Config) -> None:
        if self._served(table, m) != config:
            bucket = next(bucket for bucket in table.buckets if m <= bucket.high)
            wrong = self._wrong_sizes(config, self._line.between(*bucket))
            why = f"it failed at M={wrong[0]}, which" if wrong else f"M={m} gets the config of another M that"
            self._warnings.append(
                f"Can't express {self._family.variant} at {place}: {why} shares its key, {bucket.key}."
            )
