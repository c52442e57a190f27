"""The config files of vLLM and SGLang as a format: whose a file is, and what an export holds."""

from dataclasses import replace
from pathlib import Path

from autotune.core.devices import resolve_device
from autotune.db.location import store_path
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, ForeignFileError, Format, ImportedRow, Importing
from autotune.libraries.runtimes.file_names import NAME_FORMS, SIZES_NAMED, ConfigName
from autotune.libraries.runtimes.file_places import RuntimeFolder
from autotune.libraries.runtimes.file_rows import KEY, NO_ROW, TILES, checked_rows
from autotune.libraries.runtimes.folder_edit import FolderEdit
from autotune.libraries.runtimes.imported_files import FILE_DIMS, FILE_TASKS, as_imported, put_imported
from autotune.libraries.runtimes.layer_files import put_layers
from autotune.libraries.runtimes.layers import DIMS, RUNTIMES
from autotune.libraries.runtimes.own_task import put_winners, rows_for_task
from autotune.libraries.runtimes.tuned import tuned_layers
from autotune.tasks.load import LAYER_TASKS

_LAYOUTS = {"flat": "vllm", "nested": "sglang"}
_STARTS = tuple(f"{first}=" for first, _ in SIZES_NAMED.values())
# By task, the runtime and the kind of file.
_KIND_OF = {task: tuple(task.split("_")) for task in LAYER_TASKS} | FILE_TASKS


def _has_triton_rows(file: File) -> bool:
    return any(KEY.fullmatch(key) and isinstance(row, dict) and TILES[0] in row for key, row in file.json.items())


def _recognises(file: File) -> bool:
    is_named = file.path.name.startswith("E=") or (
        file.path.name.startswith(_STARTS) and "device_name=" in file.path.name
    )
    return isinstance(file.json, dict) and (is_named or _has_triton_rows(file))


def _read(file: File, importing: Importing) -> list[ImportedRow]:
    if not (name := ConfigName.parse(file.path.name, "vllm")):
        why = "only its name says which layer it is for, and that is not the name of a file for these Triton kernels"
        raise ForeignFileError(file.path, "it is for another kernel" if file.is_in_folder else f"{why}: {NAME_FORMS}")
    members = [row for key, row in file.json.items() if key != NO_ROW]
    if (
        members
        and all(isinstance(row, dict) and row for row in members)
        and not any(row.keys() & {TILES[0], "USE_TMA"} for row in members)
    ):
        raise ForeignFileError(file.path, "it is for another kernel")
    name, rows = replace(name, runtime=_runtime_of(file, name, importing)), checked_rows(file.path, file.json)
    if importing.task is None or importing.task in _KIND_OF:
        return as_imported(file.path, name, rows)
    return rows_for_task(file, name, rows, importing)


def _runtime_of(file: File, name: ConfigName, importing: Importing) -> str:
    """By the file's place, else by what only one of them writes, else by `--task`. `name` is parsed as vLLM's."""
    folder = importing.notes.setdefault(new := RuntimeFolder(file.path.parent), new)
    if folder.version:
        return "sglang"
    if owner := next((runtime for (runtime, _), path in folder.shipped.items() if path == folder.path), None):
        return owner
    if name.block_k or name.kind == "ssm" or NO_ROW in file.json:
        return "sglang" if ", " in file.path.name else "vllm"
    if name.per_channel_quant or name.down:
        return "sglang"
    return _KIND_OF[importing.task][0] if importing.task in _KIND_OF else "vllm"


def _write(exporting: Exporting) -> dict[Path, str]:
    if exporting.output is None:
        raise InputError("the config files of vLLM and SGLang go into a folder: give -o FOLDER")
    edit = FolderEdit(exporting.output, exporting.warnings)
    runtimes = [_LAYOUTS[exporting.layout]] if exporting.layout else list(RUNTIMES)
    if exporting.task is None or exporting.task in _KIND_OF:
        _put_stored(edit, exporting, runtimes)
    else:
        put_winners(edit, exporting, runtimes if exporting.layout else _runtimes_in(edit.folder))
    if edit.left_out and not edit.planned:
        raise InputError("; ".join(dict.fromkeys(edit.left_out)))
    exporting.warnings.extend(f"Not all is exported: {why}." for why in edit.left_out)
    exporting.advice.extend(edit.advice())
    return edit.texts()


def _runtimes_in(folder: RuntimeFolder) -> list[str]:
    """A task of the user's is for either runtime, so a folder that holds the MoE files of only one stays so."""
    if folder.shipped or folder.version:
        return [runtime for runtime in RUNTIMES if folder.configs(runtime, "moe")] or list(RUNTIMES)
    patterns = {"vllm": ["E=*.json"], "sglang": ["configs/triton_*", "triton_[0-9]*"]}
    found = [runtime for runtime in RUNTIMES if any(any(folder.path.glob(each)) for each in patterns[runtime])]
    return found or list(RUNTIMES)


def _put_stored(edit: FolderEdit, exporting: Exporting, runtimes: list[str]) -> None:
    """Imported files first, so that what was measured lies on top of them."""
    known = {dim for dims in (*DIMS.values(), *FILE_DIMS.values()) for dim in dims[1:]}
    if unknown := [dim for dim in exporting.dims if dim.lower() not in known]:
        raise InputError(f"--dim {unknown[0]} chooses no layer; their dims are {', '.join(sorted(known))}")
    wanted, asked = exporting.wanted, exporting.task
    device, has_any = resolve_device(wanted["device"]), False
    tasks = [task for task, kind in _KIND_OF.items() if kind[0] in runtimes and _KIND_OF.get(asked or task) == kind]
    for task in (task for task in tasks if task in FILE_TASKS):
        has_any |= put_imported(edit, task, exporting, device if wanted["device"] else None)
    for task in (task for task in tasks if task in LAYER_TASKS and asked not in FILE_TASKS):
        stored = tuned_layers(task, device, store_path(wanted["db"]), wanted["timing"])
        layers = {layer: stretches for layer, stretches in stored.items() if exporting.admits(layer.dims)}
        put_layers(edit, layers, device)
        has_any |= bool(layers)
    if not has_any:
        which = f"of task {asked} " * bool(asked) + "with these dims " * bool(exporting.dims)
        raise InputError(
            f"the store has no config {which}for {' or '.join(RUNTIMES[each] for each in runtimes)} on {device.key}. "
            "Tune a model with `autotune run --model`, import config files, or give --task FILE.py for a task of yours."
        )


def _write_sglang(exporting: Exporting) -> dict[Path, str]:
    if exporting.layout == "flat":
        raise InputError("--layout flat is vLLM's, so it does not go with --format sglang")
    return _write(replace(exporting, layout="nested"))


VLLM = Format(
    "vllm", "a config file of vLLM or SGLang", _recognises, _read, _write, lambda folder: RuntimeFolder(folder).files()
)
SGLANG = Format("sglang", write=_write_sglang)
