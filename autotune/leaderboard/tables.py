"""Finds a submission's tables, the module-level dicts with a config for each shape, from its text alone.

A table is described by the user, or by `KNOWN_TABLES` for those of a few public submissions, or inferred from its keys.
"""

import ast
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.formats.table import Table
from autotune.leaderboard.additions import ADDED_TABLE, added_dims
from autotune.leaderboard.boards import board_shapes
from autotune.records import Config, Shape
from autotune.spaces.aiter_files import FAMILIES
from autotune.spaces.aiter_gemm import A16WFP4_SPACE
from autotune.spaces.launch import ceil_div, next_power_of_two
from autotune.spaces.space import Space
from autotune.tasks.task import Task

# Submission 719665 has three Triton kernels of its own, all with this K tile.
_BLOCK_K = 512
_CHAIN = ("_PERSISTENT_CFGS", "_LEAN_CFGS", "_FUSED_CFGS")
_TILES = {"BM": [16, 32, 64, 128], "BN": [32, 64, 128, 256], "warps": [2, 4, 8], "stages": [1, 2, 3]}
_OUR_NAMES = {
    "BM": "BLOCK_M",
    "BN": "BLOCK_N",
    "warps": "num_warps",
    "stages": "num_stages",
    "split_k": "KSPLIT",
    "group_m": "GROUP_SIZE_M",
}
_FIXED = {"BLOCK_K": _BLOCK_K, "waves_per_eu": 2, "matrix_instr_nonkdim": 0, "WEIGHTS_LEFT": False, "DOT": "scaled"}
_TELLING_SIZE = 512  # a key this large that is one dim's value, and no other's, is no coincidence


def _compiles(config: Config, shape: Shape) -> bool:
    counts = [config.get(name, 1) for name in ("stages", "split_k", "group_m")]
    return min(counts) >= 1 and all(config[name] == next_power_of_two(config[name]) for name in ("BM", "BN", "warps"))


def _divides(config: Config, shape: Shape) -> bool:
    tiles = (config["BM"], config["BN"], _BLOCK_K)
    return _compiles(config, shape) and not any(size % tile for size, tile in zip(shape.values(), tiles, strict=True))


def _steps(config: Config, shape: Shape) -> int:
    return ceil_div(shape["k"], _BLOCK_K * max(1, config.get("split_k", 1)))


def _sensible(config: Config, shape: Shape) -> bool:
    every_split_works = (config.get("split_k", 1) - 1) * config["KI"] * _BLOCK_K < shape["k"]
    return every_split_works and config["BM"] <= max(16, next_power_of_two(shape["m"]))


def _fused_is_sound(row: Config, shape: Shape) -> bool:
    """Steps past the end of K are skipped, and masks are always safe."""
    return type(row["KI"]) is int and row["KI"] >= _steps(row, shape) and (not row["even"] or _divides(row, shape))


def _as_ours(variant: str, always_hinted: bool = False) -> Callable[[dict[str, Any], Shape], tuple[str, Config]]:
    def convert(config: dict[str, Any], shape: Shape) -> tuple[str, Config]:
        hinted = always_hinted or (config.get("cache_hints") and config["KSPLIT"] > 1)
        hints = {"LOAD_CACHE": ".cg", "STORE_CACHE": ".wt"} if hinted else {"LOAD_CACHE": "", "STORE_CACHE": ""}
        # Splits that get no work are dropped, which our kernel asks for.
        tiles = ceil_div(shape["k"], _BLOCK_K)
        return variant, config | hints | {"KSPLIT": ceil_div(tiles, ceil_div(tiles, config.get("KSPLIT", 1)))}

    return convert


def _own_kernel(name: str, fields: str, like: str, space: Space, fixed: Config, **more: Any) -> Table:
    convert = _as_ours(like, always_hinted=name == _CHAIN[0])
    shared = {"task": "mxfp4", "rename": _OUR_NAMES, "chain": _CHAIN}
    return Table(name, fields.split(), space, like=like, fixed={**_FIXED, **fixed}, convert=convert, **shared, **more)  # type: ignore[arg-type]


def _splits_space(name: str) -> Space:
    return Space({name: [1, 2, 4, 8, 12, 16, 24, 32, 64]}, lambda config, shape: config[name] >= 1)


def _has_persistent_path(shape: Shape) -> bool:
    return shape["batch"] <= 64


KNOWN_TABLES = (
    Table(
        "_FORCED_FUSED_CONFIGS",
        None,
        A16WFP4_SPACE,
        task="mxfp4",
        feeds="aiter_a16wfp4",
        seeds="_FUSED_CONFIG_OVERRIDES",
    ),
    _own_kernel(
        "_PERSISTENT_CFGS",
        "BM BN KI warps stages",
        "triton_persistent",
        Space(_TILES, _divides, derived={"KI": _steps}),
        {"GROUP_SIZE_M": 1, "PROGRAMS_PER_CU": 1},
    ),
    _own_kernel(
        "_LEAN_CFGS",
        "BM BN KI group_m warps stages even",
        "triton_prequant",
        Space(
            {**_TILES, "group_m": [1, 4, 8]},
            _divides,
            derived={"KI": _steps, "even": _divides},
            when={"group_m": lambda config, shape: shape["m"] > config["BM"]},
        ),
        {},
        sound=lambda row, shape: row["KI"] == _steps(row, shape),
    ),
    _own_kernel(
        "_FUSED_CFGS",
        "BM BN split_k KI warps stages even",
        "triton_fused",
        Space(
            {**_TILES, "split_k": [1, 2, 3, 4, 7, 8, 14, 16], "cache_hints": [False, True]},
            _compiles,
            sensible=_sensible,
            derived={"KI": _steps, "even": _divides},
            when={"cache_hints": lambda config, shape: config["split_k"] > 1},
        ),
        {"GROUP_SIZE_M": 4},
        sound=_fused_is_sound,
        flags={"cache_hints": "_CACHE_FUSED_SHAPES"},
    ),
    Table(
        "SPLITS_BY_BATCH",
        "num_splits",
        _splits_space("num_splits"),
        task="mla",
        key=("batch",),
        feeds="aiter_fp8_persistent",
        fixed={"scheduler": "intra_batch", "kv_granularity": 16},
        # Above batch 64, submission 585731 leaves the count to aiter's other decode.
        applies=_has_persistent_path,
        convert=lambda config, shape: (
            ("aiter_fp8_persistent", config) if _has_persistent_path(shape) else ("aiter_fp8", {"num_splits": None})
        ),
    ),
    Table(
        "NUM_SPLITS",
        "NUM_SPLITS",
        _splits_space("NUM_SPLITS"),
        task="mla",
        key=(),
        like="cpp",
        rename={"NUM_SPLITS": "num_splits"},
        fixed={"heads_per_wave": 1},
    ),
)


class AddedTable(Table):
    """The table of `additions.py`. A row has a dict for each callee, and a config's keys read `callee.name`."""

    def from_row(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, dict) or not all(isinstance(part, dict) for part in row.values()):
            raise ValueError("it must hold a dict for each function or kernel")
        return super().from_row({f"{to}.{name}": value for to, part in row.items() for name, value in part.items()})

    def to_row(self, config: Config) -> Any:
        row: dict[str, dict[str, Any]] = {}
        for key, value in config.items():
            callee, _, name = key.partition(".")
            row.setdefault(callee, {})[name] = value
        return row


def added_table(document: Document, task: Task) -> Table | None:
    dims = added_dims(document)
    if unknown := [dim for dim in dims if dim not in task.dims]:
        raise InputError(f"{document.path} looks {ADDED_TABLE} up by {unknown[0]}, which is no dim of task {task.name}")
    return AddedTable(ADDED_TABLE, key=dims) if dims else None


def as_key(written: Any) -> tuple[Any, ...]:
    return written if isinstance(written, tuple) else (written,)


def numeric_keys(document: Document, name: str) -> list[tuple[Any, ...]]:
    """The keys of a dict, as tuples, if they may be shapes or parts of shapes. Empty for anything else."""
    node = document.assignments[name]
    try:
        keys = [as_key(document.evaluate(key)) for key in getattr(node, "keys", ()) if key]
    except ValueError:
        return []
    return keys if keys and any(type(part) is int for part in keys[0]) else []


def written_rows(document: Document, name: str) -> list[Any]:
    """A dict's values other than None. One that is not a literal comes as an empty dict or tuple."""
    rows = []
    for value in getattr(document.assignments[name], "values", ()):
        try:
            rows.append(document.evaluate(value))
        except ValueError:
            rows.append({} if isinstance(value, ast.Dict) else ())
    return [row for row in rows if row is not None]


def _lookups(document: Document, name: str) -> Iterator[list[ast.expr]]:
    """The parts of each key that the file looks up in a dict."""
    for node in ast.walk(document.tree):
        match node:
            case (
                ast.Subscript(value=ast.Name(id=table), slice=key)
                | ast.Call(func=ast.Attribute(value=ast.Name(id=table), attr="get"), args=[key, *_])
            ) if table == name and not isinstance(key, ast.Constant):
                yield key.elts if isinstance(key, ast.Tuple) else [key]


def _is_looked_up_by(document: Document, name: str, dims: Sequence[str]) -> bool:
    """Whether the last word of each part of each lookup begins as its dim does, as `bs` and `batch_size` do."""
    initials = (
        [re.findall(r"\w+", f"_ {ast.unparse(part)}")[-1][0].lower() for part in key]
        for key in _lookups(document, name)
    )
    return all(letters == [dim[0] for dim in dims] for letters in initials)


def key_dims(document: Document, name: str, task: Task, shapes: Collection[Shape] = ()) -> tuple[str, ...] | None:
    """The dims that a dict's keys are, told by the values in these shapes and the board's. None if it is unsure."""
    keys, known = numeric_keys(document, name), [*board_shapes(task), *shapes]
    if not keys or len(keys[0]) > len(task.dims):
        return None
    is_whole = len(keys[0]) == len(task.dims)
    fitting = []
    for dims in itertools.permutations(task.dims, len(keys[0])):
        values = {tuple(shape[dim] for dim in dims) for shape in known}
        if (any if is_whole else all)(key in values for key in keys):
            fitting.append(dims)
    if len(fitting) == 1 and (len(keys[0]) > 1 or min(keys)[0] >= _TELLING_SIZE):
        return fitting[0]
    named = [dims for dims in fitting or [tuple(task.dims)] * is_whole if _is_looked_up_by(document, name, dims)]
    return named[0] if len(named) == 1 else None


def _has_form(document: Document, table: Table, task: Task) -> bool:
    """Whether the file has this known table. Another file may use the name for a table of another form."""
    node = document.assignments.get(table.name)
    if node is None or table.task != task.name:
        return False
    if table.key == ():
        return isinstance(node, ast.Constant)
    has_dicts = any(isinstance(row, dict) for row in written_rows(document, table.name))
    return isinstance(node, ast.Dict) and not (has_dicts and table.fields)


def known_tables(document: Document, task: Task) -> list[Table]:
    found = (table for table in KNOWN_TABLES if _has_form(document, table, task))
    return [replace(table, key=tuple(task.dims)) if table.key is None else table for table in found]


def described_tables(document: Document, task: Task, described: Sequence[Table]) -> Iterator[Table]:
    """The user's tables, each with a `key`: the dims that the file's keys match, else the task's first dims."""
    for table in described:
        if table.name not in document.assignments:
            raise InputError(f"{document.path} has no module-level table {table.name}")
        if table.key is not None:
            yield table
        elif isinstance(document.assignments[table.name], ast.Dict):
            length = len((numeric_keys(document, table.name) or [tuple(task.dims)])[0])
            yield replace(table, key=key_dims(document, table.name, task) or tuple(task.dims[:length]))
        else:
            yield replace(table, key=())


def undescribed_table(document: Document, name: str, task: Task, dims: tuple[str, ...]) -> Table:
    """A table inferred from a dict. If its rows are configs of the one aiter GEMM that is called, it has that space."""
    rows = written_rows(document, name)
    if not any(isinstance(row, dict) for row in rows):
        return Table(name, name, key=dims)
    called = [family.variant for family in FAMILIES if re.search(rf"\b{family.function}_?\b(?![.])", document.code)]
    called = [variant for variant in called if not variant.endswith("_plain")] or called  # also a module's name
    if len(called) == 1 and (variant := task.find_variant(called[0])):
        space = variant.space
        if not callable(space) and all(isinstance(row, dict) and row.keys() == space.params.keys() for row in rows):
            return Table(name, None, space, feeds=variant.name, key=dims)
    return Table(name, key=dims)


def dicts_of_configs(document: Document) -> list[str]:
    """The names of the dicts that have numbers for keys, and dicts or whole numbers for values."""
    return [
        name
        for name in document.assignments
        if numeric_keys(document, name) and (rows := written_rows(document, name))
        if any(isinstance(row, dict) for row in rows) or all(type(row) is int for row in rows)
    ]


def is_used(document: Document, name: str) -> bool:
    return any(isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Load for n in ast.walk(document.tree))


def other_tables(document: Document, task: Task, described: Collection[Table]) -> tuple[list[Table], list[str]]:
    """The undescribed dicts whose keys and rows the text makes plain, and a warning for each of the rest."""
    tables, warnings = [], []
    taken = {name for table in described for name in (table.name, table.seeds)}
    for name, node in document.assignments.items():
        if name in taken or not numeric_keys(document, name):
            continue
        where = f"{document.path}, line {node.lineno}: {name} is passed over"
        dims = key_dims(document, name, task)
        if name not in dicts_of_configs(document):
            warnings.append(f"{where}, since its rows have no names; give them with --table {name}=field,field")
        elif dims is None:
            warnings.append(f"{where}, since nothing says which dims its keys are; a Table's `key` in --describe does")
        else:
            tables.append(undescribed_table(document, name, task, dims))
    return tables, warnings
