"""The rows of the runtimes' config files: reading them, and what each kernel accepts. Standard library only."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.formats.format import checked_config
from autotune.formats.json_edit import JsonFile
from autotune.libraries.runtimes.file_names import ConfigName, names_of
from autotune.libraries.runtimes.file_places import path_in_use
from autotune.libraries.runtimes.layers import RUNTIMES, Layer
from autotune.libraries.runtimes.nearest_keys import fewest_keys, steps_of
from autotune.records import Config

TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
KEY = re.compile(r"[1-9][0-9]{0,17}")
NO_ROW = "triton_version"  # vLLM's tuners record it among the rows


def checked_rows(path: Path, members: Mapping[str, Any]) -> dict[int, Config]:
    rows: dict[int, Config] = {}
    for key in (key for key in members if key != NO_ROW):
        try:
            if not KEY.fullmatch(key):
                raise ValueError("its key must be a number of tokens")
            row = rows[int(key)] = checked_config(members[key])
            for name in (name for name in row if name.startswith(("BLOCK_SIZE_", "GROUP_SIZE_", "num_", "SPLIT_K"))):
                if type(row[name]) is not int or row[name] < (0 if name == "num_stages" else 1):
                    raise ValueError(f"{name[:40]} must be a positive whole number, not {row[name]!r:.40}")
            if TILES[0] not in row and not path.name.endswith("_down.json"):  # there vLLM may need only USE_TMA
                raise ValueError(f"it has no {TILES[0]}")
        except ValueError as error:
            raise InputError(f"{path}: bad row {key[:40]}: {error}") from error
    return rows


def rows_at(path: Path | None) -> dict[int, Config]:
    return checked_rows(path, JsonFile.read(path).rows) if path else {}


def rows_in_use(layer: Layer, device: Device, down: bool = False) -> dict[int, Config]:
    """The rows of the file that the installed runtime would read now for a layer; empty if there is none.

    They are keyed by the layer's size, and `nearest_row` gives what the runtime would. With `down`, they are those of
    the `_down` file, which serves a MoE layer's second GEMM. A file with a bad row is an InputError.
    """
    names = [replace(name, down=down) for name in names_of(layer, device)[:1] if name.reads_down or not down]
    rows = rows_at(path_in_use(names[0])) if names else {}
    if layer.kind != "ssm":
        return rows
    heads = layer.dims["nheads"]
    steps = {-(-low // heads): row for low, row in steps_of(rows).items()}
    return dict(fewest_keys(steps, [key // heads for key in rows]))


def accepted(name: ConfigName, row: Config, warnings: list[str]) -> Config:
    """The row as this file must hold it. It reaches the kernel as keywords, so a stray name fails the launch."""
    row = dict(row)
    if (name.runtime, name.kind) == ("vllm", "moe"):
        if name.dtype in ("int4_w4a16", "int8_w8a16"):  # the launcher for weights in groups adds and removes nothing
            row["SPLIT_K"] = 1
            row.pop("USE_TMA", None)
        return row  # vLLM cuts a K tile to the quantisation block itself
    picks_hopper_kernel = row.get("SWAP_AB") or row.get("SPLIT_K", 1) > 1
    if not ((name.runtime, name.kind) == ("sglang", "gemm") and picks_hopper_kernel):
        row = {each: value for each, value in row.items() if each not in ("SPLIT_K", "SWAP_AB")}
    if name.dtype.endswith("w8a8") and name.block_k % (tile := row.get(TILES[2], 1)):
        row[TILES[2]] = math.gcd(tile, name.block_k)
        warnings.append(
            f"{name}: {TILES[2]}={tile} is written as {row[TILES[2]]}, since {RUNTIMES[name.runtime]} applies one "
            "scale to a K tile and would give wrong results."
        )
    return row
