"""Reading the CSV file of aiter's assembly GEMM."""

import contextlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.core.delimited import as_digits, numbered_rows
from autotune.core.devices import MI355X, named_device
from autotune.errors import InputError
from autotune.formats.format import File, ImportedRow
from autotune.libraries.aiter.places import WHAT_WE_READ
from autotune.records import Shape
from autotune.spaces.aiter_gemm import ASM_TILES, CK_PREFIX, why_tile_is_wrong
from autotune.tasks.mxfp4 import task

ASM_VARIANT = "aiter_a4w4"
COLUMNS = ("cu_num", "M", "N", "K", "kernelId", "splitK", "us", "kernelName", "tflops", "bw", "errRatio")
_KEY = COLUMNS[:4]
_NEEDED = (*_KEY, "splitK", "kernelName")
# Keys of aiter's other tables. Rows that differ only in one of them would be taken for the same shape.
_OTHER_KEYS = {
    "B": "a batched GEMM",
    "expert": "a fused MoE",
    "q_dtype_w": "a GEMM of other types",
    "dtype": "a kernel of other types",
    "outdtype": "a GEMM of other types",
    "bias": "a GEMM with a bias",
}
_SPELLED = {name.lower().replace("_", ""): name for name in (*COLUMNS, *_OTHER_KEYS, "gfx")}
_ASM_NAME = re.compile(r"_ZN5aiter[0-9]+f4gemm_bf16_per1x32Fp4_BpreShuffle_([0-9]+x[0-9]+)E")
_OTHER_KERNELS = ("a8w8", "bf16", "fp8", "flydsl", "i8gemm")
_HEAD = 50_000  # characters, among which a header is sought


@dataclass(frozen=True)
class Record:
    line: int
    header: list[str]
    cells: dict[str, str]

    def whole(self, column: str) -> int:
        text = as_digits(self.cells.get(column, ""))
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise ValueError(f"{column} must be a whole number with no separators, not {text[:40]!r}")
        return int(text)

    @property
    def key(self) -> tuple[str, Shape]:
        """The device's key and the shape. Only gfx950 had these kernels before there was a column for it."""
        cus, *sizes = map(self.whole, _KEY)
        return f"{self.cells.get('gfx', '').lower() or MI355X.arch}-{cus}", Shape(zip(task.dims, sizes, strict=True))

    @property
    def config(self) -> dict[str, Any]:
        name = self.cells.get("kernelName", "")
        tile = _ASM_NAME.fullmatch(name)
        return {"tile": tile[1] if tile else name, "log2_k_split": self.whole("splitK")}

    @property
    def time_us(self) -> float:
        with contextlib.suppress(ValueError):
            if (time_us := float(self.cells.get("us", "").replace(",", "."))) > 0:
                return time_us
        return math.inf


def _as_header(cells: list[str]) -> list[str] | None:
    names = [_SPELLED.get(cell.lower().replace("_", "").replace(" ", ""), cell) for cell in cells]
    return names if "cu_num" in names or len(set(names) & set(_NEEDED)) >= 4 else None


def is_aiter_csv(file: File) -> bool:
    """Those of its other kernels too, so that they are told apart by their columns."""
    if file.json is not None or file.looks_like_python:
        return False
    head = file.text[:_HEAD].replace("\0", "")
    return any(_as_header(cells) for _, cells in numbered_rows(head)) or "_untuned_" in file.path.name


def csv_records(path: Path, text: str) -> tuple[list[str], list[Record]]:
    """The last header, and the rows."""
    header: list[str] = []
    records = []
    for number, cells in numbered_rows(text, path):
        if names := _as_header(cells):
            if other := next((name for name in _OTHER_KEYS if name in names), None):
                raise InputError(f"{path} is for {_OTHER_KEYS[other]}: it has the column {other}. {WHAT_WE_READ}")
            if missing := [name for name in _NEEDED if names.count(name) != 1]:
                raise InputError(f"{path}, line {number}: the header needs one column {missing[0]}. {WHAT_WE_READ}")
            header = names
        elif header and len(cells) > len(header):
            raise InputError(f"{path}, line {number}: bad row: it has {len(cells)} cells for {len(header)} columns")
        elif header:
            records.append(Record(number, header, dict(zip(header, cells, strict=False))))
    if not header:
        raise InputError(
            f"{path} has no header of tuned configs. If it lists shapes to tune, give it to `run --shapes`"
        )
    return header, records


def read_aiter_csv(file: File, warnings: list[str]) -> list[ImportedRow]:
    """Its `us` column leaves out quantising A, so it only settles which of two files is served."""
    rows: dict[tuple[str, Shape], ImportedRow] = {}
    other_kernels, wrong_tiles = 0, []
    for record in csv_records(file.path, file.text)[1]:
        try:
            if (row := _row(record)) is None:
                other_kernels += 1
            elif why := why_tile_is_wrong(row.config["tile"], row.shape):
                wrong_tiles.append(f"line {record.line}, shape {row.shape}: {why}")
            elif (first := rows.setdefault(record.key, row)) != row:
                raise ValueError(f"{first.where} gives shape {row.shape} another kernel; keep one")
        except ValueError as error:
            raise InputError(f"{file.path}, line {record.line}: bad row: {error}") from error
    if other_kernels:
        warnings.append(
            f"{file.path}: left out {other_kernels} row(s) for kernels other than gfx950's preshuffled ones."
        )
    if wrong_tiles:
        warnings.append(
            f"{file.path}: left out {len(wrong_tiles)} row(s) with an illegal tile, such as {wrong_tiles[0]}."
        )
    return list(rows.values())


def _row(record: Record) -> ImportedRow | None:
    """None for a row of this file that is for another architecture, or for weights that are not shuffled."""
    (device_key, shape), config, name = record.key, record.config, record.cells.get("kernelName", "")
    if (device := named_device(device_key)) is None:
        raise ValueError(f"unknown gfx {record.cells['gfx'][:40]!r}")
    if "f4gemm" not in name and not name.startswith(CK_PREFIX) and any(word in name.lower() for word in _OTHER_KERNELS):
        raise ValueError(f"{name[:40]!r} is a kernel of another of aiter's GEMMs. {WHAT_WE_READ}")
    if "noBpreShuffle" in name or device.arch != MI355X.arch:
        return None
    if not (config["tile"] in ASM_TILES if _ASM_NAME.fullmatch(name) else re.fullmatch(CK_PREFIX + r"\w+", name)):
        raise ValueError(f"unknown kernelName {name[:100]!r}. {WHAT_WE_READ}")
    where = f"line {record.line}"
    return ImportedRow(
        task.name, task.shape(shape), ASM_VARIANT, config, device.key, where=where, claimed_us=record.time_us
    )
