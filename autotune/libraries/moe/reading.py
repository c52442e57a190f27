"""A MoE config file as configs of the user's task."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.core.devices import CPU
from autotune.core.ranges import is_range, parse_range
from autotune.db.location import store_path
from autotune.db.rows import read_shapes
from autotune.errors import InputError
from autotune.formats.format import File, ImportedRow, Importing, checked_config
from autotune.libraries.moe.names import TILES, Layer, dims_by_part, parse_name
from autotune.records import Config, Shape
from autotune.spaces.space import Space
from autotune.tasks.load import load_task
from autotune.tasks.task import Task

_TOKENS = re.compile(r"[1-9][0-9]{0,17}")
_NO_ROW = "triton_version"  # vLLM's tuner records it among the rows


def is_moe_file(file: File) -> bool:
    if not isinstance(file.json, dict):
        return False
    is_row = (_TOKENS.fullmatch(key) and isinstance(row, dict) and TILES[0] in row for key, row in file.json.items())
    return file.path.name.startswith("E=") or any(is_row)


def rows_in(path: Path, data: dict[str, Any]) -> dict[int, dict[str, Any]]:
    rows = {}
    for key in (key for key in data if key != _NO_ROW):
        try:
            if not _TOKENS.fullmatch(key):
                raise ValueError("its key must be a number of tokens")
            row = rows[int(key)] = checked_config(data[key])
            for name in (name for name in row if name.startswith(("BLOCK_SIZE_", "GROUP_SIZE_", "num_"))):
                if type(row[name]) is not int or row[name] < (0 if name == "num_stages" else 1):
                    raise ValueError(f"{name} must be a positive whole number, not {row[name]!r}")
        except ValueError as error:
            raise InputError(f"{path}: bad row {key[:40]}: {error}") from error
    return rows


def in_space(row: Config, space: Space, shape: Shape) -> dict[str, Any] | None:
    """Parameters that the row lacks take their defaults, and those that the space lacks are dropped."""
    default = {} if space.params.keys() <= row.keys() else space.default_config(shape) or {}
    filled = {name: row.get(name, default.get(name, values[0])) for name, values in space.params.items()}
    return space.fit(filled, shape) if TILES[0] in row else None


def read_moe_file(file: File, importing: Importing) -> list[ImportedRow]:
    path, (layer, device) = file.path, parse_name(file.path)
    rows = rows_in(path, file.json)
    if importing.task is None:
        raise InputError(f"{path} holds MoE configs; name your task for that kernel with --task FILE.py")
    task = load_task(importing.task)
    spaces = {variant.name: variant.space_for(device or importing.device or CPU) for variant in task.variants}
    spaces = {name: space for name, space in spaces.items() if TILES[0] in space.params}
    if not spaces:
        raise InputError(f"{path} does not suit task {task.name}: no variant of it has the parameter {TILES[0]}")
    tokens_dim = dims_by_part(task.dims)["tokens"]
    found, unusable = [], set()
    for dims in _other_dims(path, layer, task, importing) if rows else ():
        for tokens, row in rows.items():
            shape = _first_shape(task, layer, dims | {tokens_dim: tokens})
            for variant, space in spaces.items():
                if shape and (config := in_space(row, space, shape)):
                    found.append(ImportedRow(task.name, shape, variant, config, device.key if device else None))
                else:
                    unusable.add(tokens)
    if rows and not found:
        raise InputError(f"{path} does not suit task {task.name}: it can run none of the file's shapes and configs")
    if unusable:
        keys = ", ".join(map(str, sorted(unusable)))
        importing.warnings.append(f"{path}: left out row(s) {keys}, which task {task.name} can't run.")
    known = {name for space in spaces.values() for name in space.params}
    if dropped := sorted({name for row in rows.values() for name in row} - known):
        importing.warnings.append(f"{path}: left out {', '.join(dropped)}, which task {task.name} does not have.")
    return found


def _first_shape(task: Task, layer: Layer, dims: dict[str, Any]) -> Shape | None:
    """With the first word for the file's dtype that the task takes, where no dtype is given."""
    dtype_dim = dims_by_part(task.dims).get("dtype")
    for word in layer.dtype_words:
        with contextlib.suppress(InputError):
            return task.shape(Shape({dtype_dim: word, **dims} if dtype_dim else dims))
    return None


def _other_dims(path: Path, layer: Layer, task: Task, importing: Importing) -> list[dict[str, Any]]:
    """All but the tokens: from the file's name, then the options, then each known shape of the task that agrees."""
    dim_of = dims_by_part(task.dims)
    said = {part: value for part, value in vars(layer).items() if part != "dtype"}
    if unmatched := [f"{part}={value}" for part, value in vars(layer).items() if value and part not in dim_of]:
        importing.warnings.append(
            f"{path}: task {task.name} has no dim for {', '.join(unmatched)}; check that it fits."
        )
    named = {dim_of[part]: value for part, value in said.items() if part in dim_of}
    given = importing.dims_of(task.dims)
    dtypes = {dim_of["dtype"]: layer.dtype_words} if "dtype" in dim_of else {}
    allowed = {dim: (value,) for dim, value in named.items()} | dtypes
    if clash := next((dim for dim, value in given.items() if value not in allowed.get(dim, (value,))), None):
        raise InputError(f"{path} is for {clash}={allowed[clash][0]}, not {clash}={given[clash]}")
    allowed |= {dim: (value,) for dim, value in given.items()}

    agreeing = (s for s in _known_shapes(task, importing) if all(s[dim] in allowed[dim] for dim in allowed))
    if found := dict.fromkeys(Shape({**shape, dim_of["tokens"]: 1}) for shape in agreeing):
        return [dict(shape) for shape in found]
    dims = {**task.optional_dims, **named, **given}
    if missing := [dim for dim in task.dims if dim not in (*dims, *dtypes, dim_of["tokens"])]:
        options = " ".join(f"--dim {dim}=VALUE" for dim in missing)
        raise InputError(f"{path} does not say {' or '.join(missing)}, which task {task.name} needs; give {options}")
    return [dims]


def _known_shapes(task: Task, importing: Importing) -> Iterator[Shape]:
    for listed in (shape for shapes in task.shape_sets.values() for shape in shapes):
        yield parse_range(listed, task.dims).top if is_range(listed) else task.shape(listed)
    yield from (shape for shape in read_shapes(store_path(importing.db), task.name) if tuple(shape) == tuple(task.dims))
