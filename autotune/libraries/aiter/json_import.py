"""Reading the JSON files of aiter's Triton GEMMs."""

import re
from typing import Any

from autotune.core.devices import MI355X
from autotune.errors import InputError
from autotune.formats.format import File, ImportedRow, checked_config
from autotune.libraries.aiter.places import json_kind
from autotune.records import Shape
from autotune.spaces.space import Space
from autotune.tasks.mxfp4 import TESTED, TIMED, task

_ROW_KEY = re.compile(r"any|M_[LG]EQ_([1-9][0-9]*)")
_ROOMY_SHAPES = [Shape(m=m, n=4096, k=8192) for m in (4, 256)]  # every well-formed config is legal at one of these


def is_aiter_json(file: File) -> bool:
    """Those of its other kernels too, so that they are told apart by name."""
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
