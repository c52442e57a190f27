"""MoE files for a task of the user's own, whose dims and parameters have the runtimes' names."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.core.devices import Device
from autotune.core.shapes import is_range, parse_range
from autotune.db.location import store_path
from autotune.db.rows import read_shapes
from autotune.errors import InputError
from autotune.formats.format import Exporting, File, ForeignFileError, ImportedRow, Importing
from autotune.formats.winners import LARGEST_SIZE, WinnersBySize, by_size, is_imported, nothing_to_export, wrong_sizes
from autotune.launches.kernel import LAUNCH_OPTIONS
from autotune.libraries.runtimes.file_names import ConfigName, gpu_names
from autotune.libraries.runtimes.file_rows import TILES
from autotune.libraries.runtimes.folder_edit import FolderEdit
from autotune.libraries.runtimes.layer_files import names_to_write, why_shared
from autotune.libraries.runtimes.layers import RUNTIMES, Layer, Stretch
from autotune.libraries.runtimes.nearest_keys import Rows, in_order, nearest_row
from autotune.records import Config, Shape
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.spaces.space import Space
from autotune.tasks.load import load_task
from autotune.tasks.task import Task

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
# A row is passed to the kernel as keywords, so any other name would fail the launch.
_NAMES = (*TILES, "GROUP_SIZE_M", *LAUNCH_OPTIONS, "USE_TMA")
# How far from its key a row is asked about: every size nearby, and then round and awkward ones.
_STEPS = (*range(1, 65), *((1 << power) + odd for power in range(7, 18) for odd in (0, 1)))


def dims_by_part(dims: Iterable[str]) -> dict[str, str]:
    """The task's dim for each part of a file's name, and for `tokens`, which by default is the first dim."""
    dims = list(dims)
    found = {part: dim for part, names in _DIM_NAMES.items() for dim in reversed(dims) if dim.lower() in names}
    if "tokens" not in found and (not dims or dims[0] in found.values()):
        raise InputError(
            f"a MoE task needs a dim for the number of tokens: call it {' or '.join(_DIM_NAMES['tokens'])}"
        )
    return {"tokens": dims[0]} | found


def in_space(row: Config, space: Space, shape: Shape) -> dict[str, Any] | None:
    """A file's row as a config of a space, or None. Missing parameters take defaults, and unknown ones are dropped."""
    default = {} if space.params.keys() <= row.keys() else space.default_config(shape) or {}
    filled = {name: row.get(name, default.get(name, values[0])) for name, values in space.params.items()}
    return space.fit(filled, shape) if TILES[0] in row else None


def rows_for_task(file: File, name: ConfigName, rows: Rows, importing: Importing) -> list[ImportedRow]:
    """A file's rows as configs of each variant of the task that has their parameters."""
    path, task = file.path, load_task(str(importing.task))
    if name.kind != "moe":
        raise ForeignFileError(path, "only MoE files are read for a task of yours; leave out --task")
    device = _device_of(file, name, importing)
    spaces = {variant.name: variant.space_for(device) for variant in task.variants}
    spaces = {variant: space for variant, space in spaces.items() if TILES[0] in space.params}
    if not spaces:
        raise InputError(f"{path} does not suit task {task.name}: no variant of it has the parameter {TILES[0]}")
    tokens_dim = dims_by_part(task.dims)["tokens"]
    found, unusable = [], set()
    for dims in _other_dims(path, name, task, importing) if rows else ():
        for tokens, row in rows.items():
            shape = _first_shape(task, name, dims | {tokens_dim: tokens})
            for variant, space in spaces.items():
                if shape and (config := in_space(row, space, shape)):
                    found.append(ImportedRow(task.name, shape, variant, config, device.key))
                else:
                    unusable.add(tokens)
    if rows and not found:
        raise ForeignFileError(path, f"it does not suit task {task.name}, which can run none of its shapes and configs")
    if unusable:
        keys = ", ".join(map(str, sorted(unusable)))
        importing.warnings.append(f"{path}: left out row(s) {keys}, which task {task.name} can't run.")
    known = {name for space in spaces.values() for name in space.params}
    if dropped := sorted({name for row in rows.values() for name in row} - known):
        importing.warnings.append(f"{path}: left out {', '.join(dropped)}, which task {task.name} does not have.")
    return found


def _device_of(file: File, name: ConfigName, importing: Importing) -> Device:
    """`--device` may say which GPU an unknown name stands for, but not that it is a GPU of another name."""
    if name.known_device:
        return name.known_device
    given = importing.device
    names = gpu_names(given, name.runtime) if given and given.backend != "cpu" else []
    if given and name.gpu in names:
        return given
    if file.is_in_folder:
        raise ForeignFileError(file.path, "its GPU is not known here; import it on that GPU, with --device cuda")
    if given is None:
        raise InputError(f"{file.path} is for the unknown GPU {name.gpu}; give --device, as in --device cuda")
    if (other := names[0] if names else importing.notes.setdefault(given, name.gpu)) != name.gpu:
        raise InputError(f"{file.path} is for {name.gpu}, but --device {given.key} is {other}")
    return given


def _dtype_words(name: ConfigName) -> Sequence[str]:
    is_shared = name.runtime == "vllm" and not name.dtype
    return (*_DTYPES.get(name.dtype, (name.dtype,)), *["int8_w8a8"] * is_shared)


def _first_shape(task: Task, name: ConfigName, dims: dict[str, Any]) -> Shape | None:
    """The task's shape for these dims. If they lack the dtype, it gets the first spelling that the task accepts."""
    dtype_dim = dims_by_part(task.dims).get("dtype")
    for word in _dtype_words(name):
        with contextlib.suppress(InputError):
            return task.shape(Shape({dtype_dim: word, **dims} if dtype_dim else dims))
    return None


def _said(path: Path, name: ConfigName, task: Task, warnings: list[str]) -> dict[str, Any]:
    """The task's dims that a file's name gives. It may say more, unless the task would take it for another file."""
    dim_of = dims_by_part(task.dims)
    kind = {part: getattr(name, part) for part in ("dtype", "block_n", "block_k", "per_channel_quant", "down")}
    said = {"experts": name.sizes[0], "n": name.intermediate_size, **kind}
    if unmatched := [part for part, value in said.items() if value and part not in dim_of]:
        plain = replace(name, **{part: type(kind[part])() for part in unmatched if part in kind})
        if "down" in unmatched or (plain != name and path.with_name(str(plain)).exists()):
            raise ForeignFileError(path, f"task {task.name} has no dim for {', '.join(unmatched)}")
        parts = ", ".join(f"{part}={said[part]}" for part in unmatched)
        warnings.append(f"{path}: task {task.name} has no dim for {parts}; check that it fits.")
    return {dim_of[part]: value for part, value in said.items() if part in dim_of and part != "dtype"}


def _other_dims(path: Path, name: ConfigName, task: Task, importing: Importing) -> list[dict[str, Any]]:
    """The dims other than the tokens: from the file's name, then `--dim`, then each known shape that agrees."""
    dim_of, named = dims_by_part(task.dims), _said(path, name, task, importing.warnings)
    given = importing.dims_of(task.dims)
    dtypes = {dim_of["dtype"]: _dtype_words(name)} if "dtype" in dim_of else {}
    allowed = {dim: (value,) for dim, value in named.items()} | dtypes
    if clash := next((dim for dim, value in given.items() if value not in allowed.get(dim, (value,))), None):
        raise ForeignFileError(path, f"it is not for {clash}={given[clash]}")
    allowed |= {dim: (value,) for dim, value in given.items()}

    agreeing = (s for s in _known_shapes(task, importing) if all(s[dim] in allowed[dim] for dim in allowed))
    if found := dict.fromkeys(Shape({**shape, dim_of["tokens"]: 1}) for shape in agreeing):
        return [dict(shape) for shape in found]
    dims = {**task.optional_dims, **named, **given}
    if missing := [dim for dim in task.dims if dim not in (*dims, *dtypes, dim_of["tokens"])]:
        options = " ".join(f"--dim {dim}=VALUE" for dim in missing)
        raise ForeignFileError(
            path, f"it does not say {' or '.join(missing)}, which task {task.name} needs; give {options}"
        )
    return [dims]


def _known_shapes(task: Task, importing: Importing) -> Iterator[Shape]:
    for listed in (shape for shapes in task.shape_sets.values() for shape in shapes):
        yield parse_range(listed, task.dims).top if is_range(listed) else task.shape(listed)
    if task.name not in importing.notes:
        importing.notes[task.name] = read_shapes(store_path(importing.db), task.name)
    yield from (shape for shape in importing.notes[task.name] if tuple(shape) == tuple(task.dims))


def put_winners(edit: FolderEdit, exporting: Exporting, runtimes: Sequence[str]) -> None:
    """Plan the files of each runtime for the task's winners."""
    catalogue = _of_moe_variants(exporting)
    winners = {place: best for place, best in exporting.winners(catalogue).items() if best.keys() >= set(TILES)}
    # Another model's file stays that model's.
    winners = {place: best for place, best in winners.items() if not (best.borrowed and is_imported(best))}
    if not winners:
        raise nothing_to_export(catalogue, f"winner with the parameters {', '.join(TILES)}")
    known = exporting.dims_of(catalogue.dims)
    added = {dim: value for dim, value in exporting.dims.items() if dim.lower() not in map(str.lower, known)}
    claims: dict[ConfigName, list[WinnersBySize]] = {}
    for line in by_size(winners, dims_by_part(catalogue.dims)["tokens"], exporting.warnings):
        for runtime in runtimes:
            try:
                names = _names(line.at(1) | added, runtime, catalogue.device, exporting.warnings)
            except InputError as error:
                edit.left_out.append(str(error))
                continue
            for name in filter(edit.takes, names):
                claims.setdefault(name, []).append(line)
    for name, lines in claims.items():
        line, *others = lines = [line for line in lines if not line.is_all_imported] or lines
        if others:
            edit.left_out.append(why_shared(name, [line.at(1) for line in lines]))
            continue
        tuned = _put_line(edit, name, line, catalogue, exporting)
        if "down" not in dims_by_part(line.at(1) | added):
            edit.put_second_gemm(name, tuned)


def _names(dims: Mapping[str, Any], runtime: str, device: Device, warnings: list[str]) -> list[ConfigName]:
    """The files for a shape, to which the user may have added dims with `--dim`."""
    values = {"block_n": 0, "block_k": 0, "per_channel_quant": False, "down": False, "dtype": "bf16"}
    values |= {part: dims[dim] for part, dim in dims_by_part(dims).items()}
    for part in ("experts", "n", "block_n", "block_k"):
        if type(size := values.get(part)) is not int or size < (part in ("experts", "n")):
            words = _DIM_NAMES[part]
            raise InputError(
                f"a MoE file's name needs a whole number for {part}: call that dim of the task "
                f"{' or '.join(words)}, or give --dim {words[0]}=VALUE"
            )
    dtype = next((words[0] for words in _DTYPES.values() if values["dtype"] in words), values["dtype"])
    known = [*(words[0] for words in _DTYPES.values()), *_OTHER_DTYPES]
    if runtime == "sglang":
        known.remove("fp8_w8a16")
    if dtype not in known:
        raise InputError(f"{RUNTIMES[runtime]} has no file for the dtype {dtype!r}: it knows {', '.join(known)}")
    layer = Layer(runtime, "moe", Shape(values | {"e": values["experts"], "dtype": dtype}))
    names = [replace(name, down=bool(values["down"])) for name in names_to_write(layer, device, warnings)]
    if values["down"] and not names[0].reads_down:
        raise InputError("vLLM reads a _down file only for fp8 in blocks of 128 by 128")
    return names


def _of_moe_variants(exporting: Exporting) -> Catalogue:
    everything = exporting.catalogue()
    if everything.task is None:
        return exporting.own_or_shipped()
    spaces = {variant.name: variant.space_for(everything.device) for variant in everything.task.variants}
    return exporting.own_or_shipped(only=[name for name, space in spaces.items() if TILES[0] in space.params])


def _keys(line: WinnersBySize, present: Mapping[int, Any]) -> dict[int, BestConfig]:
    """Both ends of a range are keys, and so are the sizes beside a tuned one, so that the nearest key is right."""
    beside = [tokens + step for tokens in line.tuned for step in (-1, 1)]
    keys = dict(line.imported)
    for low, high, best in line.ranges:
        keys |= {tokens: best for tokens in (low, high, *beside, *present, *line.imported) if low <= tokens <= high}
    return keys | line.tuned


def _put_line(
    edit: FolderEdit, name: ConfigName, line: WinnersBySize, catalogue: Catalogue, exporting: Exporting
) -> list[Stretch]:
    """Plan one file. Returns the sizes at which its configs were measured."""
    before, path, warnings = edit.rows_before(name), edit.path_of(name), exporting.warnings
    present, is_shipped = in_order(before), bool(edit.shipped_copies(name))
    rows: dict[int, Config] = dict(present)
    for tokens, best in _keys(line, present).items():
        old = nearest_row(present, tokens) if is_shipped and present else present.get(tokens)
        # An import may have dropped or filled in parameters, which is no reason to change its row.
        agrees = old and all(old.get(each, value) == value for each, value in best.items())
        if not (old and ((agrees and is_imported(best)) or exporting.keeps(path, best))):
            rows[tokens] = best
    places = [*line.ranges, *((tokens, tokens, best) for tokens, best in line.tuned.items())]
    measured = [
        Stretch(low, high, _row(best, catalogue, warnings), True)
        for low, high, best in places
        if low in rows and isinstance(rows[low], BestConfig) and not (is_shipped and best.borrowed)
    ]
    if is_shipped:  # its rows were measured at the other sizes and ours were not, so none is lent
        rows = {**present, **{m: row for m, row in rows.items() if row is line.imported.get(m)}}
    else:
        for _ in range(2):  # a row that either of them adds serves other sizes too
            _steer_round_failures(rows, line, catalogue, warnings)
            _fence_in_winners(rows, present, line, catalogue)
    rows = {m: row if row is present.get(m) else _row(row, catalogue, warnings) for m, row in sorted(rows.items())}
    if is_shipped and measured:
        edit.put_stretches(name, measured, rows)
    else:
        edit.put(name, rows, is_tuned=not line.is_all_imported)
    return measured


def _row(config: Config, catalogue: Catalogue, warnings: list[str]) -> dict[str, Any]:
    variant = isinstance(config, BestConfig) and catalogue.task and catalogue.task.find_variant(config.variant)
    derived = variant.space_for(catalogue.device).derived if variant else ()
    if dropped := [
        name for name in config if name not in (*_NAMES, *derived) and (name, config[name]) != ("SPLIT_K", 1)
    ]:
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
                had = [nearest_row(present, size)] if present else []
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
