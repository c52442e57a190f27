"""Gives parameters to a file that leaves its configs to aiter's defaults or to `triton.autotune`."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.core.devices import MI355X
from autotune.formats.document import Document
from autotune.kernels.aiter_names import asm_symbol
from autotune.launches.launch import Launch
from autotune.leaderboard.additions import (
    ADDED_TABLE,
    WITH_CONFIG,
    WITH_KERNEL,
    WITH_NAME,
    WITH_OPTIONS,
    WITH_SPLITS,
    has_additions,
    with_additions,
)
from autotune.leaderboard.parameters import FoundParameters, Seen, built_in_of
from autotune.leaderboard.submission import Submission
from autotune.leaderboard.tables import added_table
from autotune.leaderboard.watching import Watch
from autotune.records import Shape
from autotune.spaces.aiter_files import FAMILIES
from autotune.spaces.aiter_gemm import tiles_by_prior
from autotune.spaces.space import Space
from autotune.tasks.task import Task

_WRAPPERS = {"gemm_a4w4": WITH_KERNEL, "gemm_a4w4_asm": WITH_NAME, "mla_decode_fwd": WITH_SPLITS}
_WRAPPERS |= {f.function: WITH_CONFIG for f in FAMILIES}
_USUAL_WARPS = 4
_MOST_SPLITS = 16  # as in aiter's own choice
Row = dict[str, dict[str, Any]]  # for each function or kernel, what it is given


def with_offers(found: Submission, watch: Watch, shapes: Sequence[Shape]) -> Submission | None:
    """The file with an added table, and for each shape a row to start from. None if no row would change a launch.

    found: the file with its own parameters. A call that one of them reaches is left to it.
    """
    bare = found.findings.own
    if found.rows:
        bare = watch.edited(found, {(ADDED_TABLE, row.key): None for row in found.rows})
    rows = {shape: _offered(found, shape, bare[shape]) for shape in shapes if shape in found.findings.own}
    if not (added := _with_table(found, rows)):
        return None
    rows = _acting(added, watch, bare, rows)
    if not (added := _with_table(found, rows)):
        return None
    starts = {shape: added.keyed[0].from_row(row) for shape, row in rows.items() if row}
    tuned = ((shape, launch) for shape in starts for launch in bare[shape].launches if launch.kernel in rows[shape])
    lists = {(shape, f"{launch.kernel}.config"): launch.allowed for shape, launch in tuned if launch.allowed}
    return replace(added, findings=FoundParameters(starts=starts, lists=lists))


def _with_table(found: Submission, rows: Mapping[Shape, Row]) -> Submission | None:
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    document: Document | None = found.document
    if names and not has_additions(found.document):
        pinned = [name for name in names if any("config" in row.get(name, ()) for row in rows.values())]
        wrappers = {name: _WRAPPERS.get(name, WITH_OPTIONS) for name in names if name not in pinned}
        dims = _dims_in_inputs(found.task, found.findings.own)
        document = with_additions(found.document, wrappers, pinned, dims) if dims else None
    if not (names and document):
        return None
    (table,) = filter(None, [added_table(document, found.task)])
    return Submission(document, found.task, [table], once_tuned=found.once_tuned, as_read=found.document)


def _dims_in_inputs(task: Task, own: Mapping[Shape, Seen]) -> dict[str, str]:
    """For each dim that the inputs show, an expression that equals it for every shape. Shapes may so share a row."""
    codes = next(iter(own.values())).sizes
    fitting = (
        (dim, code) for dim in task.dims for code in reversed(list(codes))
        if all(seen.sizes.get(code) == shape[dim] for shape, seen in own.items())
    )  # fmt: skip
    return dict(fitting)


def _offered(found: Submission, shape: Shape, seen: Seen) -> Row:
    uses = (each.uses.get(shape) for key, each in found.findings.parameters.items() if key in found.literals)
    reached = {found.findings.base[shape].launches[i].kernel for use in uses if use for i, _ in use.arguments}
    decorated = set(_decorated_at_top(found.document.tree))
    row: Row = {}
    for launch in seen.launches:
        if launch.allowed and launch.kernel in decorated:
            row[launch.kernel] = {"config": launch.allowed[len(launch.allowed) // 2]}
        elif launch.kernel not in reached:
            row |= _for_aiter(found.task, shape, launch)
    if row or found.labels_used_by(shape):
        return row
    # Its tiles are computed, or written into its kernels. How they are run can still be tuned.
    plain = (launch for launch in seen.launches if launch.loops_by is not None and not launch.allowed)
    return {launch.kernel: _other_options(launch) for launch in plain}


def _other_options(launch: Launch) -> dict[str, Any]:
    warps = launch.values.get("num_warps", _USUAL_WARPS)
    return {
        "num_warps": 2 * warps if warps <= _USUAL_WARPS else warps // 2,
        "num_stages": launch.values.get("num_stages", 2),
    }


def _decorated_at_top(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield from _decorated_at_top(child)
        elif len(child.decorator_list) > 1:
            yield child.name


def _for_aiter(task: Task, shape: Shape, launch: Launch) -> Row:
    if launch.kernel in ("gemm_a4w4", "gemm_a4w4_asm") and task.name == "mxfp4":
        if launch.values.get("bpreshuffle") is False or (
            launch.kernel.endswith("_asm") and launch.values.get("log2_k_split")
        ):
            return {}  # the tiles are for shuffled weights, and only a few of them split
        others = [name for name in map(asm_symbol, tiles_by_prior(shape)) if name != launch.values.get("kernelName")]
        return {launch.kernel: {"kernelName": others[0]}} if others else {}
    if launch.kernel == "mla_decode_fwd" and task.name == "mla":
        return {launch.kernel: {"num_kv_splits": max(1, min(_MOST_SPLITS, 2 * MI355X.cus // shape["batch"]))}}
    variant = task.find_variant(built_in_of(launch) or "")
    if variant is None or not isinstance(space := variant.space, Space):
        return {}
    config = space.fit({name: launch.values.get(name) for name in space.params}, shape) or space.default_config(shape)
    return {family.function: config for family in FAMILIES if family.variant == variant.name and config}


def _acting(added: Submission, watch: Watch, bare: Mapping[Shape, Seen], rows: Mapping[Shape, Row]) -> dict[Shape, Row]:
    """The parts of the rows that are seen to change a launch. The call may be out of reach, or have a config."""
    acting: dict[Shape, Row] = {shape: {} for shape in rows}
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        parts = {shape: row[name] for shape, row in rows.items() if name in row}
        # A GEMM's row starts as aiter's default, which changes nothing.
        other = {s: {k: v + 1 if k == "num_stages" else v for k, v in part.items()} for s, part in parts.items()}
        edits = {(ADDED_TABLE, added.keyed[0].key_of(shape)): {name: part} for shape, part in other.items()}
        seen = watch.edited(added, edits)
        for shape, part in parts.items():
            if not seen[shape].error and seen[shape] != bare[shape]:
                acting[shape][name] = part
    return acting
