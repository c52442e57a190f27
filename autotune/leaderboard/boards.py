"""The GPU MODE leaderboards that have a task: the built-in ones, and those whose folders have been read."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.core.shapes import read_dim
from autotune.formats.document import Document
from autotune.leaderboard.problem_folder import ProblemFolder, as_dim
from autotune.records import Shape
from autotune.spaces.launch import ceil_div
from autotune.tasks.task import Task


@dataclass(frozen=True)
class Blank:
    """The dtype and size of an input tensor on the stand-in GPU. Only indices have values, for the host to read."""

    dtype: str
    size: tuple[int, ...]
    values: Sequence[int] | None = None


@dataclass(frozen=True)
class Board:
    """One leaderboard, and how it differs from the task that computes the same.

    name: as a file's header gives it.
    problem: the folder that its task is made from. None for a built-in board, which has the next three instead.
    shape_code: an expression of `data`, the argument of `custom_kernel`, that gives the task's dims in order.
    awkward_shapes: smaller and less divisible than any that it has. An export's fallback must be legal on them too.
    blank_inputs: `blank_inputs(*dims)` is `data` with a Blank for each tensor.
    tiled_dims: those that kernels cut into tiles. The last is summed over, and so may be split between workgroups.
    marks: words that tell a file with no header to be for this board, if it unpacks `data` into as many parts.
    result_dims: the task's name for each dim that the board's results call something else.
    format_tolerances: for an input that comes in several formats, the tolerance of a file that reads a narrow one.
        How the file rounds is unknown, so it is held to the answer in full precision, this loosely.
    unused_checks: the task's check inputs of a kind that the board never gives, so that a file may rely on that.
    """

    name: str
    task: str
    problem: ProblemFolder | None = None
    shape_code: str = ""
    awkward_shapes: Sequence[tuple[int, ...]] = ()
    blank_inputs: Callable[..., tuple[Any, ...]] | None = None
    tiled_dims: Sequence[str] = ()
    marks: Sequence[str] = ()
    result_dims: Mapping[str, str] = field(default_factory=dict)
    format_tolerances: Mapping[str, float] = field(default_factory=dict)
    unused_checks: Sequence[str] = ()
    gpu: str = "MI355X"

    @property
    def header(self) -> str:
        return f"#!POPCORN leaderboard {self.name}\n#!POPCORN gpu {self.gpu}\n"


def _blank_scales(rows: int, columns: int) -> Blank:
    return Blank("float8_e8m0fnu", (ceil_div(rows, 256) * 256, ceil_div(columns, 256) * 8))


def _blank_gemm(m: int, n: int, k: int) -> tuple[Any, ...]:
    packed = [Blank("float4_e2m1fn_x2", (rows, k // 2)) for rows in (n, ceil_div(n, 16) * 16)]
    return Blank("bfloat16", (m, k)), Blank("bfloat16", (n, k)), *packed, _blank_scales(n, k)


def _blank_mla(batch: int, kv_len: int) -> tuple[Any, ...]:
    tokens = batch * kv_len
    kv_data = {
        "bf16": Blank("bfloat16", (tokens, 1, 576)),
        "fp8": (Blank("float8_e4m3fn", (tokens, 1, 576)), Blank("float32", (1,))),
        "mxfp4": (Blank("float4_e2m1fn_x2", (tokens, 1, 288)), _blank_scales(tokens, 576)),
    }
    starts = [Blank("int32", (batch + 1,), range(0, batch * step + 1, step)) for step in (1, kv_len)]
    config = {"batch_size": batch, "q_seq_len": 1, "kv_seq_len": kv_len, "num_heads": 16, "num_kv_heads": 1}
    widths = {"qk_head_dim": 576, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 512}
    return Blank("bfloat16", (batch, 16, 576)), kv_data, *starts, {**config, **widths, "sm_scale": 576**-0.5}


BOARDS = (
    Board(
        "amd-mxfp4-mm",
        "mxfp4",
        shape_code="data[0].shape[0], data[2].shape[0], data[0].shape[1]",
        awkward_shapes=[(1, 16, 64), (33, 48, 192)],
        blank_inputs=_blank_gemm,
        marks=["B_shuffle", "b_shuffle", "B_scale_sh", "gemm_a4w4", "wfp4", "mxfp4", "MXFP4"],
        tiled_dims=("m", "n", "k"),
    ),
    Board(
        "amd-mixed-mla",
        "mla",
        shape_code='data[0].shape[0], data[4]["kv_seq_len"]',
        awkward_shapes=[(1, 1), (3, 77)],
        blank_inputs=_blank_mla,
        tiled_dims=("kv_len",),
        marks=["kv_indptr"],
        result_dims={"batchsize": "batch", "kvseqlen": "kv_len"},
        format_tolerances={"mxfp4": 0.3, "fp8": 0.12},
        unused_checks=["ragged_inputs"],
    ),
)
_of_folders: dict[str, Board] = {}


def add_board(board: Board) -> None:
    _of_folders[board.task] = board


def board_of(task: str) -> Board | None:
    return next((board for board in BOARDS if board.task == task), _of_folders.get(task))


def problem_of(task: Task) -> ProblemFolder | None:
    return board.problem if (board := board_of(task.name)) else None


def problem_digest(task: Task) -> str:
    """Part of the source of a submission's results, so that they go stale when its problem is edited."""
    return problem.fingerprint.digest if (problem := problem_of(task)) else ""


def timed_shapes(task: Task) -> list[Shape]:
    return [task.shape(shape) for shape in task.shape_sets.get("leaderboard", ())]


def board_shapes(task: Task) -> list[Shape]:
    """The timed shapes, and then those on which a submission is only tested."""
    tested = map(task.shape, task.shape_sets.get("leaderboard-tests", ()))
    return list(dict.fromkeys([*timed_shapes(task), *tested]))


def shape_in_result(task: Task, printed: Mapping[str, str]) -> Shape:
    """Raises ValueError or InputError for a row that is no shape of the task."""
    board, problem = board_of(task.name), problem_of(task)
    texts = {(board.result_dims if board else {}).get(name, name): text for name, text in printed.items()}
    given = {
        dim: as_dim(json.loads(text)) if problem and text.startswith("[") else read_dim(text)
        for dim, text in texts.items()
        if dim in task.dims
    }
    return task.shape({**(problem.defaults if problem else {}), **given})


def header(document: Document, directive: str) -> str | None:
    """What a `#!POPCORN` line says: the directive is `leaderboard` or `gpu`."""
    match = re.search(rf"^[ \t]*#!POPCORN[ \t]+{directive}s?[ \t]+(\S+)", document.code, re.MULTILINE | re.IGNORECASE)
    return match[1] if match else None


def gpu_of(document: Document, task: Task) -> str | None:
    """The GPU in the file's header, else the one that its problem's competition runs on."""
    board = board_of(task.name)
    return header(document, "gpu") or (board.gpu if board and board.problem else None) or None
