"""aiter's tuned-config files: JSON for its Triton GEMMs, and CSV for its assembly GEMM."""

from pathlib import Path

from autotune.core.devices import MI355X
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, Format, ImportedRow, Importing
from autotune.formats.winners import Place, is_imported, nothing_to_export
from autotune.libraries.aiter.csv_files import ASM_VARIANT, edited_csv_files, is_aiter_csv, read_aiter_csv
from autotune.libraries.aiter.json_files import edited_json_files, is_aiter_json, read_aiter_json
from autotune.libraries.aiter.places import ConfigFolder, files_in
from autotune.spaces.aiter_files import FAMILIES
from autotune.tasks.mxfp4 import task


def _recognises(file: File) -> bool:
    return is_aiter_json(file) or is_aiter_csv(file)


def _read(file: File, importing: Importing) -> list[ImportedRow]:
    return (read_aiter_json if is_aiter_json(file) else read_aiter_csv)(file, importing.warnings)


def _write(exporting: Exporting) -> dict[Path, str]:
    if exporting.task != task.name or exporting.output is None:
        raise InputError("aiter has config files for the GEMM only: give --task mxfp4 and -o FOLDER")
    everything = exporting.own_or_shipped()
    if everything.device.arch != MI355X.arch:
        raise InputError(f"aiter's files are for {MI355X.arch}, not {everything.device.key}; give --device mi355x")
    destination = ConfigFolder(exporting.output, exporting.layout)
    families = {family.variant: family for family in FAMILIES}
    files: dict[Path, str] = {}
    places: set[Place] = set()
    for variant in (name for name in (*families, ASM_VARIANT) if exporting.wanted["variant"] in (None, name)):
        catalogue = exporting.catalogue(variant=variant, with_shipped=everything.with_shipped)
        if not (winners := exporting.winners(catalogue)):
            continue
        places |= winners.keys()
        if variant in families:
            files |= edited_json_files(families[variant], catalogue, winners, destination, exporting)
        else:
            files |= edited_csv_files(catalogue, winners, destination, exporting)
    if not places:
        raise nothing_to_export(everything, "winner of aiter's variants")
    for place, best in exporting.winners(everything).items():
        if best.variant not in (*families, ASM_VARIANT) and not is_imported(best):
            instead = "aiter's best is" if place in places else "nothing of its own is"
            exporting.warnings.append(
                f"Can't express the winner of {place}: {best.variant} is not aiter's, so {instead} written for it."
            )
    return files


AITER = Format("aiter", "one of aiter's config files", _recognises, _read, _write, files_in)
