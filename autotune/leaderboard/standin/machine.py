"""Running a submission on the stand-in GPU: to see what it launches, or to compile that."""

import contextlib
import importlib.util
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autotune.core.devices import Device
from autotune.errors import summarise
from autotune.formats.document import Document
from autotune.launches.layouts import on_meta, without_values
from autotune.launches.standin_driver import StandInDriver
from autotune.leaderboard.boards import Blank, Board, board_of
from autotune.leaderboard.harness import Replacements, aiter_view, load_custom_kernel
from autotune.leaderboard.launches import Seen
from autotune.leaderboard.standin.aiter import StandInAiter
from autotune.leaderboard.standin.host_calls import answer_host_calls
from autotune.leaderboard.standin.recorder import RECORDER, tensors_in
from autotune.leaderboard.standin.tensors import CarryValues, PassForGpu, on_stand_in
from autotune.records import Shape
from autotune.workers.transport import unpack


@cache
def _pretend(device: Device, with_triton: bool, scratch: Path | None) -> None:
    if with_triton:
        from autotune.leaderboard.standin.triton_launches import record_triton_launches

        record_triton_launches()
    if scratch:
        StandInAiter(aiter_view(scratch).folder, device)
    answer_host_calls(device)


@contextlib.contextmanager
def _recording(compiles: bool = False) -> Iterator[None]:
    RECORDER.start_call()
    RECORDER.is_on, RECORDER.compiles, RECORDER.compile_error = True, compiles, None
    try:
        with PassForGpu(), CarryValues():
            yield
    finally:
        RECORDER.is_on = False


def _load(document: Document, replacements: Replacements, scratch: Path | None) -> Callable[[Any], Any]:
    RECORDER.forget()
    with _recording():
        return load_custom_kernel(document, replacements, scratch)


def _blank_inputs(board: Board, shape: Shape) -> Any:
    return tree_map_only(Blank, on_stand_in, board.blank_inputs(*shape.values()))


def _watch(custom_kernel: Callable[[Any], Any], data: Any, compiles: bool = False) -> Seen:
    for is_second in (False, True):
        with _recording(compiles and is_second):
            RECORDER.step(custom_kernel(data))
    return Seen(tuple(RECORDER.launches), tuple(RECORDER.steps), "", _formats_read(data), frozenset(RECORDER.caveats))


def _formats_read(data: Any) -> frozenset[str]:
    forms = (item for each in data if isinstance(each, dict) for item in each.items())
    return frozenset(name for name, form in forms if RECORDER.touched & set(map(RECORDER.number, tensors_in(form))))


def _failure(document: Document, error: BaseException) -> Seen:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(document.path.resolve())]
    where = f"line {lines[-1]}: " if lines else ""
    return Seen(error=where + summarise(error).partition("\n")[0])


class Watcher:
    """A worker that runs versions of one file, each for a list of shapes in turn, as the leaderboard does."""

    def __init__(self, payload: bytes, device: Device, uses_triton: bool, scratch: Path | None) -> None:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        torch.set_num_threads(1)
        if with_triton := uses_triton and importlib.util.find_spec("triton") is not None:
            StandInDriver(device).install()
        task = unpack(payload)
        self._board, self._scratch = board_of(task.name), scratch
        self._layouts = cache(lambda shape: without_values(task.make_inputs(shape, torch.device("cpu"), 0)))
        _pretend(device, with_triton, scratch)

    def watch(self, document: Document, replacements: Replacements, shapes: Sequence[Shape]) -> Mapping[Shape, Seen]:
        try:
            custom_kernel = _load(document, replacements, self._scratch)
        except (Exception, SystemExit) as error:
            return dict.fromkeys(shapes, _failure(document, error))
        seen = {}
        for shape in shapes:
            data = _blank_inputs(self._board, shape) if self._board else on_meta(self._layouts(shape))
            try:
                seen[shape] = _watch(custom_kernel, data)
            except (Exception, SystemExit) as error:
                seen[shape] = _failure(document, error)
        return seen


def to_be_compiled(
    document: Document, replacements: Replacements, scratch: Path | None, task_name: str, shape: Shape
) -> Callable[..., Any]:
    """The file as a compile worker calls it."""
    import triton

    driver, board = triton.runtime.driver.active, board_of(task_name)
    _pretend(driver.device, True, scratch)
    custom_kernel = _load(document, replacements, scratch)

    def call(*inputs: Any) -> None:
        seen = _watch(custom_kernel, _blank_inputs(board, shape) if board else inputs, compiles=True)
        if RECORDER.compile_error:
            raise RECORDER.compile_error
        driver.trace.record([(launch.kernel, launch.values) for launch in seen.launches], seen.steps)

    return call
