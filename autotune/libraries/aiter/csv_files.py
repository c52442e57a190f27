"""Importing and exporting the CSV files of aiter's assembly GEMM, which have a row for each device and shape."""

import contextlib
import csv
import io
import math
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X, Device, named_device
from autotune.core.files import as_digits, delimiter_of, numbered_rows, read_text, split_lines
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, ImportedRow, require_read_back
from autotune.formats.winners import Winners, WinnersBySize, by_size, wrong_sizes
from autotune.kernels.aiter_names import asm_symbol
from autotune.libraries.aiter.places import WHAT_WE_READ, ConfigFolder
from autotune.records import Config, Shape
from autotune.serve.catalogue import Catalogue
from autotune.spaces.aiter_gemm import AITERS_CHOICE, ASM_TILES, CK_PREFIX, why_tile_is_wrong
from autotune.spaces.launch import ceil_div, next_power_of_two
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
_WHOLE = re.compile(r"[0-9]{1,18}")
_OTHER_KERNELS = ("a8w8", "bf16", "fp8", "flydsl", "i8gemm")
_HEAD = 50_000  # characters, among which a header is sought
_LARGEST_IN_RANGE = 65536  # a range's rows end here, since it takes one for every 128 sizes


@dataclass(frozen=True)
class CsvRow:
    """One row of such a file, with its cells by column name. A bad cell raises ValueError when it is read."""

    line: int
    header: list[str]
    cells: dict[str, str]

    def whole(self, column: str) -> int:
        text = self.cells.get(column, "")
        if not (_WHOLE.fullmatch(text) or _WHOLE.fullmatch(text := as_digits(text))):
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


@lru_cache(maxsize=4096)
def _spelled(cell: str) -> str:
    return _SPELLED.get(cell.lower().replace("_", "").replace(" ", ""), cell)


def _as_header(cells: list[str]) -> list[str] | None:
    names = list(map(_spelled, cells))
    return names if "cu_num" in names or len(set(names) & set(_NEEDED)) >= 4 else None


def is_aiter_csv(file: File) -> bool:
    """True for the CSVs of aiter's other kernels too, so that reading one can say which kernel it is for."""
    if file.json is not None or file.looks_like_python:
        return False
    head = file.text[:_HEAD].replace("\0", "")
    return any(_as_header(cells) for _, cells in numbered_rows(head)) or "_untuned_" in file.path.name


def csv_records(path: Path, text: str) -> tuple[list[str], list[CsvRow]]:
    """A file's last header, and all its rows. The header may be repeated, as in files that were concatenated."""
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
            records.append(CsvRow(number, header, dict(zip(header, cells, strict=False))))
    if not header:
        raise InputError(
            f"{path} has no header of tuned configs. If it lists shapes to tune, give it to `run --shapes`"
        )
    return header, records


def read_aiter_csv(file: File, warnings: list[str]) -> list[ImportedRow]:
    """A file's configs. Its `us` column leaves out quantising A, so it only settles which of two files is served."""
    rows: dict[tuple[str | None, Shape], ImportedRow] = {}
    other_kernels, wrong_tiles = 0, []
    for record in csv_records(file.path, file.text)[1]:
        try:
            if (row := _row(record)) is None:
                other_kernels += 1
            elif why := why_tile_is_wrong(row.config["tile"], row.shape):
                wrong_tiles.append(f"line {record.line}, shape {row.shape}: {why}")
            elif (first := rows.setdefault((row.device, row.shape), row)) != row:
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


def _row(record: CsvRow) -> ImportedRow | None:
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


def edited_csv_files(
    catalogue: Catalogue, winners: Winners, destination: ConfigFolder, exporting: Exporting
) -> dict[Path, str]:
    """The new text of each CSV that the winners change. Only the rows that differ are touched."""
    header = ",".join(["gfx"] * (destination.layout == "nested") + list(COLUMNS)) + "\n"
    sheets = {
        path: _CsvFile(base or path, read_text(base, "utf-8") if base else header, catalogue.device)
        for path, base in destination.csv_bases().items()
    }
    main_path, main = next(iter(sheets.items()))
    present = {shape: record.config for sheet in sheets.values() for shape, record in sheet.records.items()}
    by_n_k: dict[tuple[int, int], dict[int, Config]] = {}
    for shape, config in present.items():
        by_n_k.setdefault((shape["n"], shape["k"]), {})[shape["m"]] = config

    changes: dict[Shape, Config] = {}
    warnings = exporting.warnings
    for line in by_size(winners, "m", warnings):
        rows = by_n_k.get((line.at(1)["n"], line.at(1)["k"]), {})
        changes |= {line.at(m): config for m, config in _changed_rows(catalogue, line, rows, warnings).items()}
    for path, sheet in sheets.items():
        changes = {s: new for s, new in changes.items() if not (s in sheet.records and exporting.keeps(path, new))}
    files = {}
    for path, sheet in sheets.items():  # a row is changed where it is, since aiter refuses a shape in two files
        own = {s: config for s, config in changes.items() if s in sheet.records or (sheet is main and s not in present)}
        if own or (path == main_path and present and not path.exists() and not destination.is_aiters):
            files[path] = sheet.with_rows(own)
    if illegal := [shape for shape, config in (present | changes).items() if why_tile_is_wrong(config["tile"], shape)]:
        warnings.append(
            f"{len(illegal)} of aiter's own row(s), such as that of {illegal[0]}, name a tile that is illegal there. "
            "They are left as they are; tune those shapes to replace them."
        )
    return files


def _rounded(m: int) -> int:
    """The M that aiter looks up second, if M itself has no row."""
    step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
    return ceil_div(m, step) * step


def _row_serving(m: int, n: int, rows: Container[int]) -> int | None:
    """The M of the row that aiter's lookup finds for this M, if any."""
    probed = m, _rounded(m), 8192 if m > 8192 and n > 4096 else next_power_of_two(m)
    return next((size for size in probed if size in rows), None)


def _range_rows(line: WinnersBySize, present: Container[int]) -> Iterator[tuple[int, Config]]:
    """A size needs a row if it has one, if others are rounded up to it, or if it is rounded up to another's."""
    for low, high, best in line.ranges:
        for m in range(low, min(high, _LARGEST_IN_RANGE) + 1):
            if m in present or m in line.imported or _rounded(m) == m or _rounded(m) > high:
                yield m, best


def _changed_rows(
    catalogue: Catalogue, line: WinnersBySize, present: Mapping[int, Config], warnings: list[str]
) -> dict[int, Config]:
    wanted: dict[int, Config] = {**line.imported, **dict(_range_rows(line, present)), **line.tuned}
    changes = {m: row for m, row in wanted.items() if row != present.get(m) and row["tile"] != AITERS_CHOICE}
    if built := [m for m, row in changes.items() if row["tile"].startswith(CK_PREFIX)]:
        sizes = ", ".join(str(line.at(m)) for m in built[:3]) + " and more" * (len(built) > 3)
        warnings.append(f"Can't express {ASM_VARIANT} at {sizes}: a CK kernel is chosen when aiter is built.")
        changes = {m: row for m, row in changes.items() if not row["tile"].startswith(CK_PREFIX)}
    # Smallest first, since without its row a size goes on to a larger one.
    rows = {*present, *changes}
    for size in sorted(changes):
        wrong = wrong_sizes(catalogue, ASM_VARIANT, changes[size], line.every_size)
        if served := [m for m in wrong if _row_serving(m, line.at(m)["n"], rows) == size]:
            why = f"it failed at M={served[0]}, which that row would serve"
            warnings.append(f"Can't express {ASM_VARIANT} at {line.at(size)}: {why}.")
            del changes[size]
            rows = {*present, *changes}
    return changes


class _CsvFile:
    """One CSV file, and its rows for one device."""

    def __init__(self, path: Path, text: str, device: Device) -> None:
        self._path, self._device = path, device
        self._mark = "\ufeff" * text.startswith("\ufeff")
        self._lines = split_lines(text.removeprefix(self._mark))
        self._delimiter = delimiter_of(self._lines)
        self._header, records = csv_records(path, "".join(self._lines))
        self._every = self._of_device(records)
        self.records = dict(self._every)
        numbered = Counter((record.cells.get("kernelName"), record.cells.get("kernelId", "-1")) for record in records)
        self._kernel_ids = dict(pair for pair, _ in reversed(numbered.most_common()))

    def _of_device(self, records: list[CsvRow]) -> list[tuple[Shape, CsvRow]]:
        found = []
        for record in records:
            try:
                (device, shape), _ = record.key, record.config
            except ValueError as error:
                raise InputError(f"{self._path}, line {record.line}: bad row: {error}") from error
            found += [(shape, record)] * (device == self._device.family)
        return found

    def with_rows(self, rows: Mapping[Shape, Config]) -> str:
        lines = list(self._lines)
        for shape, record in self._every:
            if shape in rows:
                old = lines[record.line - 1]
                cells = dict(enumerate(next(csv.reader([old], delimiter=self._delimiter))))
                lines[record.line - 1] = self._line(record.header, cells, shape, rows[shape]) + _end_of(old)
        line_end = _end_of(lines[0]) or "\n"
        for shape in (shape for shape in rows if shape not in self.records):
            lines[-1] += "" if _end_of(lines[-1]) else line_end
            lines.append(self._line(self._header, {}, shape, rows[shape]) + line_end)
        written = self._of_device(csv_records(self._path, "".join(lines))[1])
        require_read_back({shape: record.config for shape, record in written if shape in rows}, rows)
        return self._mark + "".join(lines)

    def _line(self, header: list[str], old: Mapping[int, str], shape: Shape, config: Config) -> str:
        """A row's text. Only the name and the split steer aiter. Times are 0, since ours include more than aiter's."""
        name = asm_symbol(config["tile"])
        known: dict[str, Any] = dict.fromkeys(COLUMNS, 0) | dict(zip(_KEY[1:], shape.values(), strict=True))
        known |= {"gfx": self._device.arch, "cu_num": self._device.cus, "splitK": config["log2_k_split"]}
        known |= {"kernelId": self._kernel_ids.get(name, -1), "kernelName": name}
        text = io.StringIO()
        cells = [known.get(column, old.get(i, "")) for i, column in enumerate(header)]
        csv.writer(text, delimiter=self._delimiter, lineterminator="").writerow(cells)
        return text.getvalue()


def _end_of(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
