"""Importing and exporting the fused mixture-of-experts (MoE) config files of vLLM and SGLang.

A file's name says which layer and GPU it is for. It holds JSON from a number of tokens to a config, and both runtimes
give a batch the config of the nearest key, or the first of two that are equally near.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.core.devices import CPU, Device, named_device
from autotune.core.shapes import is_range, parse_range
from autotune.core.toolchain import base_versions
from autotune.db.location import store_path
from autotune.db.rows import read_shapes
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, Format, ImportedRow, Importing, checked_config, require_read_back
from autotune.formats.json_edit import NO_FILE, JsonFile
from autotune.formats.winners import LARGEST_SIZE, WinnersBySize, by_size, is_imported, nothing_to_export, wrong_sizes
from autotune.launches.kernel import LAUNCH_OPTIONS
from autotune.records import Config, Shape
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.spaces.space import Space
from autotune.tasks.load import load_task
from autotune.tasks.task import Task

TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")

# What a task may call each of these, in any case.
_DIM_NAMES = {
    "tokens": ("m", "tokens", "num_tokens", "batch", "batch_size"),
    "experts": ("e", "experts", "num_experts", "n_experts"),
    "n": ("n", "intermediate", "intermediate_size"),
    "dtype": ("dtype",),
    "block_n": ("block_n",),
    "block_k": ("block_k",),
    "per_channel_quant": ("per_channel_quant",),
    "down": ("down", "down_moe"),
}
# By the word in a file's name, what a task may call that dtype. Files for 16-bit floats have no word.
_DTYPES = {"": ("bf16", "bfloat16", "fp16", "float16"), "float32": ("float32", "fp32"), "fp8_w8a8": ("fp8_w8a8", "fp8")}
_OTHER_DTYPES = ("fp8_w8a16", "int8_w8a8", "int8_w8a16", "int4_w4a16")
# AMD's drivers have reported both forms, and vLLM ships files under each.
_GPU_NAMES = {
    "h100": ("NVIDIA_H100_80GB_HBM3",),
    "h200": ("NVIDIA_H200",),
    "mi300x": ("AMD_Instinct_MI300X",),
    "mi325x": ("AMD_Instinct_MI325X", "AMD_Instinct_MI325_OAM"),
    "mi350x": ("AMD_Instinct_MI350X", "AMD_Instinct_MI350_OAM"),
    "mi355x": ("AMD_Instinct_MI355X", "AMD_Instinct_MI355_OAM"),
    "cpu": ("cpu",),
}
_NAME = re.compile(
    r"E=(?P<experts>[0-9]{1,9}),N=(?P<n>[0-9]{1,9}),device_name=(?P<gpu>[^,]*?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<block_n>[0-9]{1,9}), ?(?P<block_k>[0-9]{1,9})\])?"
    r"(?P<per_channel_quant>,per_channel_quant=True)?(?P<down>_down)?\.json"
)
_TOKENS = re.compile(r"[1-9][0-9]{0,17}")
_NO_ROW = "triton_version"  # vLLM's tuner records it among the rows
# A row is passed to the kernel as keywords, so any other name would fail the launch.
_NAMES = (*TILES, "GROUP_SIZE_M", *LAUNCH_OPTIONS, "USE_TMA")
# How far from its key a row is asked about: every size nearby, and then round and awkward ones.
_STEPS = (*range(1, 65), *((1 << power) + odd for power in range(7, 18) for odd in (0, 1)))
_VERSION_FOLDER = re.compile(r"triton_[0-9_]+")


@dataclass(frozen=True)
class MoeLayer:
    """The sizes and types of a MoE layer, as far as a config file's name says them.

    n: the intermediate size of one expert on one GPU.
    down: whether the configs are for the second GEMM alone.
    """

    experts: int
    n: int
    dtype: str = ""
    block_n: int = 0
    block_k: int = 0
    per_channel_quant: bool = False
    down: bool = False

    def file_name(self, gpu: str, for_sglang: bool) -> str:
        parts = [f"E={self.experts}", f"N={self.n}", f"device_name={gpu}"]
        parts += [f"dtype={self.dtype}"] * bool(self.dtype)
        if self.block_n and self.block_k:
            parts.append(f"block_shape=[{self.block_n},{' ' * for_sglang}{self.block_k}]")
        parts += ["per_channel_quant=True"] * (self.per_channel_quant and for_sglang)
        return ",".join(parts) + "_down" * self.down + ".json"

    @property
    def dtype_words(self) -> Sequence[str]:
        return _DTYPES.get(self.dtype, (self.dtype,))

    @classmethod
    def of(cls, dims: Mapping[str, Any]) -> "MoeLayer":
        """The layer of a shape, to which the user may have added dims with `--dim`."""
        values = {part: dims[dim] for part, dim in dims_by_part(dims).items() if part != "tokens"}
        for part in ("experts", "n", "block_n", "block_k"):
            if type(values.get(part, 0)) is not int or (part in ("experts", "n") and not values.get(part)):
                names = _DIM_NAMES[part]
                raise InputError(
                    f"a MoE file's name needs a whole number for {part}: call that dim of the task "
                    f"{' or '.join(names)}, or give --dim {names[0]}=VALUE"
                )
        dtype = str(values.pop("dtype", "bf16"))
        word = next((word for word, known in _DTYPES.items() if dtype in known), dtype)
        if word not in (*_DTYPES, *_OTHER_DTYPES):
            known = [words[0] for words in _DTYPES.values()]
            raise InputError(
                f"vLLM has no file for the dtype {dtype!r}: it knows {', '.join([*known, *_OTHER_DTYPES])}"
            )
        flags = {part: bool(values.pop(part, False)) for part in ("per_channel_quant", "down")}
        return cls(dtype=word, **values, **flags)


def parse_name(path: Path) -> tuple[MoeLayer, Device | None]:
    if not (match := _NAME.fullmatch(path.name)):
        raise InputError(
            f"{path}: only its name says which layer it is for, and that is not the name of a file for the Triton "
            "kernel: E=<experts>,N=<size>,device_name=<GPU>[,dtype=<dtype>][,block_shape=[<n>,<k>]].json"
        )
    sizes: dict[str, Any] = {part: int(match[part] or 0) for part in ("experts", "n", "block_n", "block_k")}
    flags = {part: bool(match[part]) for part in ("per_channel_quant", "down")}
    device = next((named_device(name) for name, gpus in _GPU_NAMES.items() if match["gpu"] in gpus), None)
    return MoeLayer(dtype=match["dtype"] or "", **sizes, **flags), device


def dims_by_part(dims: Iterable[str]) -> dict[str, str]:
    """The task's dim for each field of `MoeLayer`, and for `tokens`, which by default is the first dim."""
    dims = list(dims)
    found = {part: dim for part, names in _DIM_NAMES.items() for dim in reversed(dims) if dim.lower() in names}
    if "tokens" not in found and (not dims or dims[0] in found.values()):
        raise InputError(
            f"a MoE task needs a dim for the number of tokens: call it {' or '.join(_DIM_NAMES['tokens'])}"
        )
    return {"tokens": dims[0]} | found


def gpu_names(device: Device, for_sglang: bool) -> Sequence[str]:
    """The GPU's names in file names. SGLang asks torch; vLLM asks the driver, and gives every H200 one name."""
    usual = next(
        (gpus for name, gpus in _GPU_NAMES.items() if getattr(named_device(name), "key", "") == device.key), ()
    )
    own = [re.sub(r"[\s/]", "_", device.name)] if device.index is not None else []
    if not (own or usual):
        raise InputError(f"a MoE file is named after its GPU, and {device.key} has no known name; export on that GPU")
    if for_sglang:
        return own or usual[:1]
    if own and "H200" in own[0].split("_"):
        return _GPU_NAMES["h200"]
    return list(dict.fromkeys([*own, *usual])) if device.backend == "hip" else own or usual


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
    """A file's row as a config of a space, or None. Missing parameters take defaults, and unknown ones are dropped."""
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


def _first_shape(task: Task, layer: MoeLayer, dims: dict[str, Any]) -> Shape | None:
    """The task's shape for these dims. If they lack the dtype, it gets the first spelling that the task accepts."""
    dtype_dim = dims_by_part(task.dims).get("dtype")
    for word in layer.dtype_words:
        with contextlib.suppress(InputError):
            return task.shape(Shape({dtype_dim: word, **dims} if dtype_dim else dims))
    return None


def _other_dims(path: Path, layer: MoeLayer, task: Task, importing: Importing) -> list[dict[str, Any]]:
    """The dims other than the tokens: from the file's name, then `--dim`, then each known shape that agrees."""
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


def moe_files(exporting: Exporting) -> dict[Path, str]:
    if exporting.output is None:
        raise InputError("MoE files go into a folder: give -o FOLDER")
    catalogue = _of_moe_variants(exporting)
    winners = {place: best for place, best in exporting.winners(catalogue).items() if best.keys() >= set(TILES)}
    if not winners:
        raise nothing_to_export(catalogue, f"winner with the parameters {', '.join(TILES)}")
    known = exporting.dims_of(catalogue.dims)
    added = {dim: value for dim, value in exporting.dims.items() if dim.lower() not in map(str.lower, known)}
    by_layer: dict[MoeLayer, list[WinnersBySize]] = {}
    nameless = []
    for line in by_size(winners, dims_by_part(catalogue.dims)["tokens"], exporting.warnings):
        try:
            by_layer.setdefault(MoeLayer.of(line.at(1) | added), []).append(line)
        except InputError as error:
            nameless.append(error)
    if nameless and not by_layer:
        raise nameless[0]
    exporting.warnings.extend(f"Some shapes are left out: {error}." for error in nameless)
    files: dict[Path, str] = {}
    for layer, lines in by_layer.items():
        for path in _paths(exporting.output, exporting.layout, layer, catalogue):
            base = JsonFile.read(path) if path.exists() else NO_FILE
            if (text := _text(path, base, _only_line(path, lines), catalogue, exporting)) != base.text:
                files[path] = text
    return files


def _of_moe_variants(exporting: Exporting) -> Catalogue:
    everything = exporting.catalogue()
    if everything.task is None:
        return exporting.own_or_shipped()
    spaces = {variant.name: variant.space_for(everything.device) for variant in everything.task.variants}
    return exporting.own_or_shipped(only=[name for name, space in spaces.items() if TILES[0] in space.params])


def _only_line(path: Path, lines: list[WinnersBySize]) -> WinnersBySize:
    """The one group of shapes that a file is for. Its name does not say every dim, so several may claim it."""
    first, *others = [line for line in lines if not line.is_all_imported] or lines
    if others:
        dim = next(dim for dim, value in first.at(1).items() if repr(value) != repr(others[0].at(1)[dim]))
        values = " or ".join(dict.fromkeys(f"--dim {dim}={line.at(1)[dim]}" for line in (first, *others)))
        raise InputError(f"shapes that differ in {dim} would share {path.name}; choose with {values}")
    return first


def _paths(folder: Path, layout: str | None, layer: MoeLayer, catalogue: Catalogue) -> Iterator[Path]:
    """vLLM's layout is flat and SGLang's nested. A folder that holds only one of them stays so."""
    is_version_folder = bool(_VERSION_FOLDER.fullmatch(folder.resolve().name))
    flat = not is_version_folder and any(folder.glob("E=*.json"))
    nested = is_version_folder or any(folder.glob("configs/triton_*"))
    if layout or not (flat or nested):
        flat, nested = layout != "nested", layout != "flat"
    if flat:
        yield from (folder / layer.file_name(gpu, False) for gpu in gpu_names(catalogue.device, False))
    if nested:  # SGLang falls back on the other versions' folders, so a guess does no harm
        version = "_".join(re.findall(r"[0-9]+", base_versions().get("triton", "0.0.0"))[:3])
        inner = folder if is_version_folder else folder / "configs" / f"triton_{version}"
        yield from (inner / layer.file_name(gpu, True) for gpu in gpu_names(catalogue.device, True))


def _keys(line: WinnersBySize, present: Mapping[int, Any]) -> dict[int, BestConfig]:
    """Both ends of a range are keys, and so are the sizes beside a tuned one, so that the nearest key is right."""
    beside = [tokens + step for tokens in line.tuned for step in (-1, 1)]
    keys = dict(line.imported)
    for low, high, best in line.ranges:
        keys |= {tokens: best for tokens in (low, high, *beside, *present, *line.imported) if low <= tokens <= high}
    return keys | line.tuned


def _text(path: Path, base: JsonFile, line: WinnersBySize, catalogue: Catalogue, exporting: Exporting) -> str:
    present, warnings = rows_in(path, base.rows), exporting.warnings
    rows: dict[int, Config] = dict(present)
    for tokens, best in _keys(line, present).items():
        old = present.get(tokens)
        # An import may have dropped or filled in parameters, which is no reason to change its row.
        agrees = old and all(old.get(name, value) == value for name, value in best.items())
        if not (old and ((agrees and is_imported(best)) or exporting.keeps(path, best))):
            rows[tokens] = best
    for _ in range(2):  # a row that either of them adds serves other sizes too
        _steer_round_failures(rows, line, catalogue, warnings)
        _fence_in_winners(rows, present, line, catalogue)
    changes = {str(m): _row(row, catalogue, warnings) for m, row in rows.items() if row is not present.get(m)}
    text = base.with_rows(changes, lambda key: int(key) if key.isdecimal() else -1)
    require_read_back(JsonFile.of(text, "the export").rows, base.rows | changes)
    return text


def _row(config: Config, catalogue: Catalogue, warnings: list[str]) -> dict[str, Any]:
    variant = isinstance(config, BestConfig) and catalogue.task and catalogue.task.find_variant(config.variant)
    derived = variant.space_for(catalogue.device).derived if variant else ()
    if dropped := [name for name in config if name not in (*_NAMES, *derived)]:
        warnings.append(f"Can't express {', '.join(dropped)}: the runtimes' kernels have no such parameter.")
    given = {"GROUP_SIZE_M": 1, **config}  # their kernels need it, and 1 is the order of a kernel that has none
    return {name: given[name] for name in _NAMES if given.get(name) is not None}


def _fence_in_winners(
    rows: dict[int, Config], present: Mapping[int, Config], line: WinnersBySize, catalogue: Catalogue
) -> None:
    """A winner that may not be lent to the sizes beside its key gets a neighbour: the row they had, or the default."""
    for key, best in [(key, row) for key, row in rows.items() if isinstance(row, BestConfig)]:
        for side in (-1, 1):
            gaps = [side * (other - key) for other in rows if side * (other - key) > 0]
            reach = min(gaps) // 2 if gaps else key - 1 if side < 0 else LARGEST_SIZE
            served = (key + side * step for step in (*_STEPS, *[reach] * bool(gaps)) if 0 < step <= reach)
            beyond = (size for size in served if line.in_range(size, size) is not best)
            if not catalogue.lends(best, filter(catalogue.takes, map(line.at, beyond))):
                size = key + side
                had = [present[m] for m in sorted(present, key=lambda m: (abs(m - size), m))[:1]]
                others = (row for row in had if row != _row(best, catalogue, []))
                if (row := next(others, None) or catalogue.default(line.at(size))) is None:
                    raise InputError(
                        f"the winner of {line.at(key)} would serve sizes that it was not checked at, and there is no "
                        "default to put beside it; give the task's .py file as --task"
                    )
                rows[size] = row


def _steer_round_failures(
    rows: dict[int, Config], line: WinnersBySize, catalogue: Catalogue, warnings: list[str]
) -> None:
    """A size whose nearest row is known to be wrong there gets a row of its own."""
    variants = {best.variant for best in _keys(line, {}).values()}
    everywhere = line.every_size
    suspects = {s[everywhere.dim] for name in variants for s in catalogue.failures.everywhere(name) if s in everywhere}

    def is_wrong(row: Config, tokens: int) -> bool:
        for name in [row.variant] if isinstance(row, BestConfig) else variants:
            variant = catalogue.task and catalogue.task.find_variant(name)
            config = in_space(row, variant.space_for(catalogue.device), line.at(tokens)) if variant else row
            if config and wrong_sizes(catalogue, name, config, line.between(tokens, tokens)):
                return True
        return False

    def by_nearness(tokens: int) -> list[Config]:
        return [rows[key] for key in sorted(rows, key=lambda key: (abs(key - tokens), key))]

    while wrong := next((tokens for tokens in sorted(suspects) if is_wrong(by_nearness(tokens)[0], tokens)), None):
        lent = (r for r in by_nearness(wrong) if not isinstance(r, BestConfig) or catalogue.lends(r, [line.at(wrong)]))
        sound = next((row for row in lent if not is_wrong(row, wrong)), None)
        rows[wrong] = sound or catalogue.best(line.at(wrong))
        suspects.remove(wrong)
        warnings.append(f"The nearest row's config failed at {line.at(wrong)}, which gets an untuned one. Tune it.")


VLLM = Format(
    "vllm",
    "a MoE config file of vLLM or SGLang",
    is_moe_file,
    read_moe_file,
    moe_files,
    files_in=lambda folder: sorted(folder.glob("E=*.json")),
)
