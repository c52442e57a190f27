"""aiter's tuned-config files as a format: JSON for its Triton ops, and CSV for its assembly GEMM."""

import re
from dataclasses import replace
from pathlib import Path

from autotune.core.devices import MI355X, resolve_device
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, Format, ImportedRow, Importing
from autotune.formats.winners import Place, is_imported, nothing_to_export
from autotune.libraries.aiter.buckets import BUCKET_KEY
from autotune.libraries.aiter.checkout_source import CheckoutSource
from autotune.libraries.aiter.csv_files import ASM_VARIANT, edited_csv_files, is_aiter_csv, read_aiter_csv
from autotune.libraries.aiter.file_names import ConfigFile
from autotune.libraries.aiter.imported_rows import imported_rows, rows_in
from autotune.libraries.aiter.json_files import edited_json_files
from autotune.libraries.aiter.mxfp4_files import edited_mxfp4_files, read_mxfp4_json
from autotune.libraries.aiter.places import ConfigFolder, files_in, left_out_of, package_around
from autotune.libraries.aiter.tuned_rows import tuned_rows
from autotune.serve.catalogue import Catalogue
from autotune.spaces.aiter_files import FAMILIES
from autotune.tasks.mxfp4 import task

_VARIANTS = (*(family.variant for family in FAMILIES), ASM_VARIANT)  # of mxfp4, that aiter has files for


def _is_json(file: File) -> bool:
    """True for a renamed file too, so that reading it can say what is wrong."""
    if not isinstance(file.json, dict):
        return False
    is_named = re.match(r"gfx[0-9a-f]+-[A-Z]", file.path.name) or ((named := ConfigFile.at(file.path)) and named.arch)
    return bool(is_named) or any(map(BUCKET_KEY.fullmatch, file.json))


def _read(file: File, importing: Importing) -> list[ImportedRow]:
    if not _is_json(file):
        return read_aiter_csv(file, importing.warnings)
    if not (named := ConfigFile.at(file.path)):
        raise InputError(
            f"{file.path} is not named as aiter names its files, such as gfx950-GEMM-A16W16-N=256-K=7168.json; "
            "only the name says which kernel it is for"
        )
    if named.arch not in ("", MI355X.arch):
        raise InputError(f"{file.path} is for {named.arch}, but only aiter's files for {MI355X.arch} are imported")
    try:
        if family := named.mxfp4_family:
            return read_mxfp4_json(file, named, family, importing.warnings)
        package = package_around(file.path.parent)
        if package not in importing.notes:
            importing.notes[package] = CheckoutSource.of(package)
        return rows_in(file.json, file.path, named, importing.notes[package])
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{file.path}: {error}") from error


def _write(exporting: Exporting) -> dict[Path, str]:
    if exporting.output is None:
        raise InputError("aiter's config files go into a checkout or another folder: give -o FOLDER")
    destination = ConfigFolder(exporting.output, exporting.layout)
    if exporting.task == task.name:
        everything = exporting.own_or_shipped()
        if everything.device.arch != MI355X.arch:
            raise InputError(f"aiter's files are for {MI355X.arch}, not {everything.device.key}; give --device mi355x")
        if (files := _mxfp4_files(exporting, everything, destination)) is None:
            raise nothing_to_export(everything, "winner of aiter's variants")
        return files
    files, device = None, resolve_device(exporting.wanted["device"])
    if exporting.task is None and device.arch == MI355X.arch and exporting.wanted["variant"] in (None, *_VARIANTS):
        of_mxfp4 = replace(exporting, task=task.name)
        files = _mxfp4_files(of_mxfp4, of_mxfp4.catalogue(with_shipped=False), destination)
    measured, imported = tuned_rows(exporting), imported_rows(exporting, destination)
    if files is None and measured is None and not imported:
        which = f"of task {exporting.task} " if exporting.task else ""
        raise InputError(
            f"the store has no config {which}for aiter's files on {device.key}. Tune a program that calls aiter, "
            f"import a checkout, or give --task {task.name} --device mi355x for the configs that ship with autotune."
        )
    return edited_json_files(measured or {}, destination, exporting.warnings, imported, files)


def _mxfp4_files(exporting: Exporting, everything: Catalogue, destination: ConfigFolder) -> dict[Path, str] | None:
    """None if the task has no winner that aiter has a file for."""
    families = {family.variant: family for family in FAMILIES}
    files: dict[Path, str] = {}
    places: set[Place] = set()
    for variant in (name for name in _VARIANTS if exporting.wanted["variant"] in (None, name)):
        catalogue = exporting.catalogue(variant=variant, with_shipped=everything.with_shipped)
        if not (winners := exporting.winners(catalogue)):
            continue
        places |= winners.keys()
        if variant in families:
            files |= edited_mxfp4_files(families[variant], catalogue, winners, destination, exporting)
        else:
            files |= edited_csv_files(catalogue, winners, destination, exporting)
    if not places:
        return None
    for place, best in exporting.winners(everything).items():
        if best.variant not in _VARIANTS and not is_imported(best):
            instead = "aiter's best is" if place in places else "nothing of its own is"
            exporting.warnings.append(
                f"Can't express the winner of {place}: {best.variant} is not aiter's, so {instead} written for it."
            )
    return files


AITER = Format(
    "aiter",
    "one of aiter's config files",
    lambda file: _is_json(file) or is_aiter_csv(file),
    _read,
    _write,
    files_in,
    left_out_of,
    skips_bad_files=True,
)
