"""`autotune import`: every file is read and checked first, none is executed, and then all are stored at once."""

import hashlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X, named_device
from autotune.db.imported import ImportBatch, ImportPlace
from autotune.db.store import Store, Writer
from autotune.errors import InputError
from autotune.formats.format import File, ForeignFileError, Format, ImportedRow, Importing, Storable
from autotune.records import decode_config, encode_config
from autotune.spaces.launch import vendor_options
from autotune.tasks.load import BUILT_IN, load_task
from autotune.tasks.task import Variant

_SHAPES_NAMED = 5
_CLASHES_NAMED = 3  # of one folder's files
_MOST_LINES = 10  # about one folder's files; more are summed up
_KNOWN = "already imported; nothing changed."

_Found = list[ImportedRow] | Storable


def import_files(paths: Sequence[Path], formats: Sequence[Format], importing: Importing) -> list[str]:
    """Import files and folders in one transaction. Returns lines that say what became of each."""
    store = Store(importing.db)
    given = [(path, _read_all(path, formats, importing)) for path in paths]
    every = [pair for _, files in given for pair in files]
    lines = []
    if any(found for _, found in every):
        with store.writing() as writer:
            # Stores and results go first, so that rows which another store already holds are known as imported.
            for path, found in every:
                if not isinstance(found, list):
                    lines += [f"{path}: {line}" for line in found.store_with(writer)]
            row_writer = RowWriter(writer, importing.warnings)
            for path, files in given:
                lines += row_writer.put_all(
                    path, [(file, rows) for file, rows in files if isinstance(rows, list) and rows]
                )
            row_writer.batch.save()
    return lines + [f"{path}: nothing is tuned in it, so nothing was imported." for path, found in every if not found]


_built_in = cache(load_task)
_device = cache(named_device)


@cache
def _built_in_variant(task: str, variant: str) -> Variant | None:
    return _built_in(task).find_variant(variant) if task in BUILT_IN else None


def _source(rows: Sequence[ImportedRow]) -> str:
    """The rows' own hash, so that the same rows are never imported twice, whatever the file is called."""
    described = sorted(f"{replace(row, config={'': encode_config(row.config)})!r}{row.span or ''}" for row in rows)
    return hashlib.sha256("".join(described).encode()).hexdigest()[:16]


class RowWriter:
    """Stores the configs of one import's files, and warns where two files disagree on a shape.

    The later file's config is served, unless the earlier file gives a faster time for its own.
    """

    def __init__(self, writer: Writer, warnings: list[str]) -> None:
        self._warnings = warnings
        self._served: dict[ImportPlace, tuple[Path, ImportedRow]] = {}
        self.batch = ImportBatch(writer)

    def put_all(self, given: Path, files: Sequence[tuple[Path, Sequence[ImportedRow]]]) -> list[str]:
        """Store the rows of a file, or of a folder's files, and return a summary for the user."""
        start = len(self._warnings)
        added = [self._put(path, rows) for path, rows in files]
        if (more := len(self._warnings) - start - _CLASHES_NAMED) > 1:
            self._warnings[-more:] = [f"{more} more files of {given} disagree with others."]
        if len(files) <= _MOST_LINES:
            return [
                f"{path}: {_summary(rows) if is_new else _KNOWN}"
                for (path, rows), is_new in zip(files, added, strict=True)
            ]
        if not (new := [row for (_, rows), is_new in zip(files, added, strict=True) if is_new for row in rows]):
            return [f"{given}: its {len(files)} files are {_KNOWN}"]
        known = f"; {added.count(False)} more were already imported" * (not all(added))
        tasks = Counter(row.task for row in new)
        gpus = f" for {len(devices)} devices" if len(devices := {row.device for row in new}) > 1 else ""
        return [
            f"{given}: imported {len(new)} config(s) of {len(tasks)} task(s) from {sum(added)} file(s){gpus}{known}.",
            *(f"{count:7}  {task}" for task, count in sorted(tasks.items())),
        ]

    def _put(self, path: Path, rows: Sequence[ImportedRow]) -> bool:
        """Store one file's rows. False if the store had them all."""
        source, now, new = _source(rows), time.time(), 0
        clashes: dict[tuple[str, bool], list[ImportedRow]] = {}
        note = path.name.encode(errors="replace").decode()
        for row in rows:
            place = ImportPlace(row.task, str(row.device), row.shape.key, row.variant)
            config = encode_config(row.config)
            new += (is_new := self.batch.add_trial(place, source, config))
            if row.span and new:  # not `is_new`: a single shape's row may have had the same trial
                interval = {"dim": row.span.dim, "low": row.span.low}
                self.batch.put_range(place, source, config, _labels(row, note, now) | interval)
            elif row.served and is_new:
                rival, rival_us = self._rival(place, source, config, row)
                wins = not row.is_fallback and not rival_us < row.claimed_us < math.inf
                if rival:
                    clashes.setdefault((rival, wins), []).append(row)
                if wins or not self.batch.winner_at(place):
                    self.batch.put_winner(place, source, config, _labels(row, note, now))
                if wins or not rival:
                    self._served[place] = path, row
        for (rival, wins), differing in clashes.items():
            shapes = "; ".join(f"{row.variant} at {row.shape}" for row in differing[:_SHAPES_NAMED])
            more = f" and {len(differing) - _SHAPES_NAMED} more" * (len(differing) > _SHAPES_NAMED)
            self._warnings.append(
                f"{path} and {rival} disagree on {shapes}{more}. That of {path if wins else rival} is served; "
                "a search tries both."
            )
        return bool(new)

    def _rival(self, place: ImportPlace, source: str, config: str, row: ImportedRow) -> tuple[str | None, float]:
        """The other file whose config is served in this row's place, if it differs, and the time that it claims."""
        winner = self.batch.winner_at(place)
        is_peer = winner and (winner["created_at"] == 0) == row.is_fallback and winner["source"] != source
        if not (winner and is_peer) or winner["config"] == config or decode_config(winner["config"]) == row.config:
            return None, math.inf
        other, its_row = self._served.get(place, (None, None))
        return (str(other), its_row.claimed_us) if its_row else (f"the earlier {winner['note']}", math.inf)


def _labels(row: ImportedRow, note: str, now: float) -> dict[str, Any]:
    variant = _built_in_variant(row.task, row.variant)
    kind = {"lossy": variant.lossy, "opt_in": variant.opt_in} if variant else {"opt_in": row.task in BUILT_IN}
    return {**kind, "note": note, "created_at": 0 if row.is_fallback else now}


def _summary(rows: Sequence[ImportedRow]) -> str:
    served = [row for row in rows if row.served]
    seeds = f", and {len(rows) - len(served)} that only start searches" * (len(served) < len(rows))
    variants, devices = (", ".join(sorted({str(getattr(row, name)) for row in rows})) for name in ("variant", "device"))
    return f"imported {len(served)} config(s){seeds} ({variants} on {devices})."


def _read_all(path: Path, formats: Sequence[Format], importing: Importing) -> list[tuple[Path, _Found]]:
    """A file, or the config files in a folder."""
    if not os.path.isdir(path):
        return [(path, _read(File(path), formats, importing))]
    read, errors, start = [], [], len(importing.warnings)
    foreign: dict[str, list[Path]] = {}
    left_out = [line for form in formats for line in form.left_out_of(path)]
    for form in formats:
        for file in form.files_in(path):
            so_far = len(importing.warnings)
            try:
                read.append((file, _read(File(file, is_in_folder=True), formats, importing)))
            except ForeignFileError as error:
                del importing.warnings[so_far:]
                foreign.setdefault(error.reason, []).append(file)
            except InputError as error:
                if not form.skips_bad_files:
                    raise
                errors.append(error)
    passed_over = [f"{len(files)} file(s), such as {files[0].name}: {reason}" for reason, files in foreign.items()]
    if errors and not read:
        raise errors[0]
    if foreign and not read:
        raise InputError(f"{path} has nothing to import. Passed over {'; and '.join(passed_over)}")
    said = list(dict.fromkeys(importing.warnings[start:]))
    if (more := len(said) - _MOST_LINES) > 1:
        importing.warnings[start:] = [*said[:_MOST_LINES], f"{more} more warnings about the files of {path}."]
    left_out += [f"{path}: passed over {line}." for line in passed_over]
    if not read:
        missing = f"{path} is a folder with no config file of aiter, vLLM or SGLang in it; name the files"
        raise InputError(". ".join([missing, *left_out]))
    importing.warnings.extend([*(f"Left out a file: {error}" for error in errors), *left_out])
    return read


def _read(file: File, formats: Sequence[Format], importing: Importing) -> _Found:
    form = next((form for form in formats if form.recognises(file)), None)
    if form is None:
        raise InputError(f"{file.path} {_why_unknown(file, formats)}")
    found = form.read(file, importing)
    return [_checked(file, row, importing) for row in found] if isinstance(found, Sequence) else found


def _why_unknown(file: File, formats: Sequence[Format]) -> str:
    if not file.text.strip():
        return "is empty"
    if file.json is None and (file.path.suffix.lower() == ".json" or file.text.lstrip().startswith("{")):
        try:
            json.loads(file.text)
        except ValueError as error:
            return f"is not valid JSON: {error}"
    *others, last = dict.fromkeys(form.title for form in reversed(formats) if form.title)
    return f"is not {', '.join(others)}, or {last}"


_space = cache(Variant.space_for)


def _checked(file: File, row: ImportedRow, importing: Importing) -> ImportedRow:
    """The row with its device settled. A config that a built-in variant can't run is an error."""
    path, given = file.path, importing.device
    device = _device(row.device) if row.device else given
    if device is None and row.device:
        raise InputError(f"{path} is for the unknown device {row.device[:40]!r}")
    if device is None:
        raise InputError(f"{path} does not say which device it is for; give --device, as in --device mi355x")
    if given and given.key != device.key:
        said = "Some files are for other devices" if file.is_in_folder else f"{path} is for {device}"
        importing.warnings.append(f"{said}, so --device is ignored{' for them' * file.is_in_folder}.")
    config = row.config
    if variant := _built_in_variant(row.task, row.variant):
        space = _space(variant, device)
        if device.backend != "hip":  # a submission's AMD options mean nothing elsewhere
            config = {n: v for n, v in config.items() if n in space.params or n not in vendor_options(MI355X)}
        for shape in (row.shape, row.span.at(row.span.low)) if row.span else (row.shape,):
            try:
                legal = space.fit(config, _built_in(row.task).shape(shape))
            except InputError:
                legal = None
            if legal is None:
                raise InputError(
                    f"{path}: bad row {row.where}: {row.variant} can't run {config!s:.500} on shape {shape}"
                )
    return row if row.device == device.key and config is row.config else replace(row, device=device.key, config=config)
