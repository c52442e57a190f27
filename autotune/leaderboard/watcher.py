"""Running a submission on the stand-in GPU: to see what it launches, or to compile that."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autotune.core.devices import Device
from autotune.errors import summarise
from autotune.formats.document import Document
from autotune.launches.layouts import on_meta, without_values
from autotune.launches.standin.host import skip_builds_and_pauses
from autotune.launches.standin.machine import StandInGpu
from autotune.launches.standin.tensors import with_values
from autotune.launches.standin.trace import GUESSED, TRACE, sizes_in, tensors_in
from autotune.leaderboard.boards import Blank, Board, board_of
from autotune.leaderboard.harness import Replacements, aiter_view, load_custom_kernel
from autotune.leaderboard.parameters import ONLY_ONCE, Seen
from autotune.leaderboard.problem_code import code_of
from autotune.leaderboard.standin_aiter import StandInAiter
from autotune.records import Shape
from autotune.workers.transport import unpack


@cache
def _prepare_for_submissions(scratch: Path | None) -> None:
    if scratch:
        StandInAiter(aiter_view(scratch).folder, StandInGpu.active.device)
    skip_builds_and_pauses()


def _on_stand_in(blank: Blank) -> torch.Tensor:
    dtype = getattr(torch, blank.dtype)
    if blank.values is None:
        return torch.empty(blank.size, dtype=dtype, device="meta")
    return with_values(torch.tensor(blank.values, dtype=dtype))


def _load(
    document: Document, replacements: Replacements, scratch: Path | None, board: Board | None
) -> Callable[[Any], Any]:
    _prepare_for_submissions(scratch)
    TRACE.forget()
    with StandInGpu.active.recording():
        return load_custom_kernel(document, replacements, scratch, board.problem if board else None)


def _blank_inputs(board: Board, shape: Shape) -> Any:
    if board.problem:
        return code_of(board.problem).blank_data(shape)
    assert board.blank_inputs
    return tree_map_only(Blank, _on_stand_in, board.blank_inputs(*shape.values()))


def _watch(custom_kernel: Callable[[Any], Any], data: Any) -> Seen:
    first, second = (StandInGpu.active.record(custom_kernel, (data,), compiles=False).launches for _ in range(2))
    formats, sizes = _formats_read(data), dict(sizes_in(data, "data"))
    caveats = frozenset(TRACE.caveats | ({ONLY_ONCE} if first and not second else set()))
    return Seen(tuple(TRACE.launches), tuple(TRACE.steps), "", formats, caveats, sizes)


def _formats_read(data: Any) -> frozenset[str]:
    parts = data if isinstance(data, tuple | list) else ()
    forms = (item for each in parts if isinstance(each, dict) for item in each.items())
    return frozenset(name for name, form in forms if TRACE.touched & set(map(TRACE.number, tensors_in(form))))


def _failure(document: Document, error: BaseException) -> Seen:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(document.path.resolve())]
    where = f"line {lines[-1]}: " if lines else ""
    return Seen(error=where + summarise(error).partition("\n")[0])


class Watcher:
    """A worker that runs versions of one file, each for a list of shapes in turn, as the leaderboard does."""

    def __init__(self, payload: bytes, device: Device, uses_triton: bool, scratch: Path | None) -> None:
        StandInGpu(device, uses_triton)
        task = unpack(payload)
        self._board, self._scratch = board_of(task.name), scratch
        self._layouts = cache(lambda shape: without_values(task.make_inputs(shape, torch.device("cpu"), 0)))

    def watch(self, document: Document, replacements: Replacements, shapes: Sequence[Shape]) -> Mapping[Shape, Seen]:
        try:
            custom_kernel = _load(document, replacements, self._scratch, self._board)
        except (Exception, SystemExit) as error:
            return dict.fromkeys(shapes, _failure(document, error))
        seen = {}
        for shape in shapes:
            try:
                data = _blank_inputs(self._board, shape) if self._board else on_meta(self._layouts(shape))
                seen[shape] = _watch(custom_kernel, data)
            except (Exception, SystemExit) as error:
                seen[shape] = _failure(document, error)
        return seen


def to_be_compiled(
    document: Document, replacements: Replacements, scratch: Path | None, task_name: str, shape: Shape
) -> Callable[..., Any]:
    """The file as a compile worker calls it. Only its second call is compiled, as only that one is watched."""
    custom_kernel = _load(document, replacements, scratch, board := board_of(task_name))
    blank = _blank_inputs(board, shape) if board else None

    def call(*inputs: Any) -> Any:
        with StandInGpu.active.recording():
            custom_kernel(blank if board else inputs)
        TRACE.start_call()
        try:
            return custom_kernel(blank if board else inputs)
        finally:
            TRACE.caveats.discard(GUESSED)  # its user was told of that when the file was opened

    return call
