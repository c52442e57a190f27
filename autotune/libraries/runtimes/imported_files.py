"""The runtimes' files as imported winners, and back, with no task to read them for.

A file's name does not say the whole layer, so each kind of file is a task of its own, such as `vllm:moe-file`. Its dims
are the key and the parts of the name. `gpu` is among them, since one device may have files under two names.
"""

from collections.abc import Iterator
from pathlib import Path

from autotune.core.devices import Device
from autotune.db.location import store_path
from autotune.db.rows import read_every_winner
from autotune.formats.format import Exporting, ForeignFileError, ImportedRow
from autotune.libraries.runtimes.file_names import ConfigName, gpu_names
from autotune.libraries.runtimes.file_places import SHIPPED, VERSION_FOLDER
from autotune.libraries.runtimes.file_rows import checked_rows, rows_at
from autotune.libraries.runtimes.folder_edit import FolderEdit
from autotune.libraries.runtimes.layers import RUNTIMES, Stretch
from autotune.libraries.runtimes.nearest_keys import Rows, fewest_keys, in_order, overlaid, steps_of
from autotune.records import Dim, Origin, Shape, Winner

FILE_TASKS = {f"{runtime}:{kind}-file": (runtime, kind) for runtime, kind in SHIPPED}
FILE_DIMS = {
    "vllm:moe-file": ("m", "e", "n", "dtype", "block_n", "block_k", "down", "gpu"),
    "sglang:moe-file": ("m", "e", "n", "dtype", "block_n", "block_k", "per_channel_quant", "down", "gpu", "folder"),
    "vllm:gemm-file": ("m", "n", "k", "dtype", "block_n", "block_k", "gpu"),
    "sglang:gemm-file": ("m", "n", "k", "dtype", "block_n", "block_k", "gpu"),
    "vllm:ssm-file": ("batch_heads", "headdim", "dstate", "cache_dtype", "gpu"),
}
_VARIANT = "file"
_AS_NAMED = ("block_n", "block_k", "per_channel_quant", "down", "gpu")


def as_imported(path: Path, name: ConfigName, rows: Rows) -> list[ImportedRow]:
    task, version = f"{name.runtime}:{name.kind}-file", path.parent.name
    dims = _dims(task, name, version if VERSION_FOLDER.fullmatch(version) else "") if task in FILE_TASKS else {}
    if not dims or str(_name(task, Shape(dims))) != path.name:
        raise ForeignFileError(path, f"{RUNTIMES[name.runtime]} never asks for a file of that name")
    key, device = FILE_DIMS[task][0], name.device.key
    return [ImportedRow(task, Shape(dims | {key: m}), _VARIANT, row, device) for m, row in in_order(rows).items()]


def _dims(task: str, name: ConfigName, version: str) -> dict[str, Dim]:
    key, first, second, dtype, *others = FILE_DIMS[task]
    parts = {dim: (version or None) if dim == "folder" else getattr(name, dim) for dim in others}
    return {key: 1, first: name.sizes[0], second: name.sizes[1], dtype: name.dtype or None, **parts}


def _name(task: str, shape: Shape) -> ConfigName | None:
    """None for a shape that no import made, since its text would become a path."""
    if tuple(shape) != FILE_DIMS[task] or not VERSION_FOLDER.fullmatch(str(shape.get("folder") or "triton_0")):
        return None
    runtime, kind = FILE_TASKS[task]
    _, first, second, dtype, *_ = shape.values()
    parts = {dim: shape[dim] for dim in _AS_NAMED if dim in shape}
    parts |= {flag: bool(parts[flag]) for flag in ("per_channel_quant", "down") if flag in parts}
    name = ConfigName(runtime, kind, sizes=(first, second), dtype=dtype or "", **parts)
    return name if ConfigName.parse(str(name), runtime) == name else None


def put_imported(edit: FolderEdit, task: str, exporting: Exporting, device: Device | None) -> bool:
    """Plan the imported files of a task, for one device or for all. False if there are none."""
    gpus = gpu_names(device, FILE_TASKS[task][0]) if device else []
    has_any = False
    for name, version, rows in _stored(task, exporting):
        if device and name.device.key != device.key and name.gpu not in gpus:
            continue
        has_any = True
        if not edit.takes(name) or (version and edit.folder.version not in (None, version)):
            continue
        # One of SGLang's that was imported from this very folder stays there, unless its layout is asked for.
        loose = edit.folder.path / str(name)
        if name.is_versioned and not exporting.layout and loose.is_file() and in_order(rows_at(loose)) == rows:
            continue
        edit.put(name, _on_top_of(edit.rows_before(name, version), rows), is_tuned=False, version=version)
    return has_any


def _stored(task: str, exporting: Exporting) -> Iterator[tuple[ConfigName, str, Rows]]:
    files: dict[Shape, list[Winner]] = {}
    key = FILE_DIMS[task][0]
    for winner in read_every_winner(store_path(exporting.wanted["db"]), task):
        if winner.series.origin == Origin.IMPORTED:
            files.setdefault(Shape({**winner.series.shape, key: 1}), []).append(winner)
    for shape, winners in files.items():
        if (name := _name(task, shape)) and exporting.admits(Shape({dim: shape[dim] for dim in FILE_DIMS[task][1:]})):
            # A key that only an earlier import had is no part of the file that replaced it.
            source = max(winners, key=lambda winner: winner.created_at).series.source
            members = {str(w.series.shape.get(key)): dict(w.config) for w in winners if w.series.source == source}
            yield name, shape.get("folder") or "", dict(sorted(checked_rows(Path(str(name)), members).items()))


def _on_top_of(before: Rows, rows: Rows) -> Rows:
    """A file says nothing about the sizes beyond its first and last key, so rows for those stay."""
    low = min(rows) if min(before, default=min(rows)) < min(rows) else 1
    high = max(rows) if max(before, default=0) > max(rows) else None
    own = steps_of(rows)
    outside = [Stretch(start, None, row, False) for start, row in steps_of(before).items()]
    steps = overlaid(own, (s._replace(high=low - 1) for s in outside if s.low < low))
    if high:
        steps = overlaid(steps, (s._replace(low=max(s.low, high + 1)) for s in outside))
    return rows if steps == own else fewest_keys(steps, [*before, *rows])
