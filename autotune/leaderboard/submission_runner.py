"""A worker that runs a submission and a candidate for it on the CPU, and compares their answers."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from autotune.check.expected import Expected, WrongResult
from autotune.check.tensors import as_bits, tensors_in
from autotune.core.devices import Device
from autotune.emulator.errors import Fault, Unsupported
from autotune.launches.layouts import on_meta, without_values
from autotune.launches.standin.host import skip_builds_and_pauses
from autotune.launches.standin.sample import Sample
from autotune.leaderboard.boards import Blank, board_of
from autotune.leaderboard.harness import aiter_view
from autotune.leaderboard.running_aiter import RunningAiter
from autotune.records import Candidate, CpuVerdict, Shape
from autotune.workers.cpu_runner import CPU, WHOLE_S, CpuRunner, Ran, rightly, sample_for

_DENSE_VALUES = 1 << 24  # larger inputs have values only where the sample reads them
_WINDOWS = 3


class _Way(Enum):
    """How much of the output is computed."""

    ALL_IF_QUICK = auto()
    SAMPLE = auto()
    ALL = auto()


@dataclass(frozen=True)
class _Call:
    """All that is kept of one. reads: for each input, the parts of it that were read."""

    ran: Ran
    outputs: Sequence[torch.Tensor]
    reads: Sequence[np.ndarray]
    aiters_calls: Any
    is_emulated: bool


@dataclass
class _Inputs:
    """One shape's, with what the file as it is has made of them: a call, or why there is none."""

    data: Sequence[Any]
    is_dense: bool
    output: torch.Tensor | None  # only its size counts
    own: dict[_Way, _Call | Exception] = field(default_factory=dict)


class SubmissionRunner(CpuRunner):
    """The file as it is gives the right answer, since only it knows how it rounds."""

    def __init__(self, payload: bytes, device: Device, scratch: Path | None) -> None:
        self._scratch = scratch
        super().__init__(payload, device)
        self._inputs = lru_cache(maxsize=8)(self._new_inputs)

    def prepare_libraries(self, device: Device) -> None:
        self._aiter = RunningAiter(aiter_view(self._scratch).folder, device) if self._scratch else None
        skip_builds_and_pauses()

    def failures_elsewhere(self) -> list[Exception]:
        return [self._aiter.failure] if self._aiter and self._aiter.failure else []

    def _new_inputs(self, shape: Shape) -> _Inputs:
        board, first = board_of(self.task.name), self.task.dims[0]
        few = Shape({**shape, first: _WINDOWS})
        blank = board.blank_inputs if board else None
        blanks = blank(*shape.values()) if blank else None
        is_dense = not blank or _largest(blanks) <= max(_DENSE_VALUES, _largest(blank(*few.values())))
        data, output = self.make_inputs(shape if is_dense else few, CPU, 0), None
        # Only the output's size is wanted. A folder's reference may take long, so it gets no values.
        with suppress(Exception), self.gpu.running() if blank else self.gpu.recording():
            (output,) = tensors_in(self.task.reference(*(data if blank else on_meta(without_values(data)))))
        if not is_dense:
            data = tree_map(lambda blank, values: _spread(blank, values, shape[first]), blanks, tuple(data))
            output = output if output is None else output[:1].expand(shape[first], *output.shape[1:])
        return _Inputs(data, is_dense, output)

    def _run(self, shape: Shape, candidate: Candidate, way: _Way, deadline: float, own: _Call | None) -> _Call:
        if self._aiter:
            self._aiter.stop()
        inputs, function = self._inputs(shape), self.bound(shape, candidate)
        for _ in range(2):
            data = tree_map_only(torch.Tensor, torch.clone, inputs.data) if inputs.is_dense else inputs.data
            sample = sample_for(inputs.output, data) if way is _Way.SAMPLE and inputs.output is not None else Sample()
            if self._aiter:
                self._aiter.start(sample, deadline, own.aiters_calls if own else None)
            ran = self.call(function, data, sample, deadline, watched := list(tensors_in(data)))
            calls, is_emulated = (self._aiter.calls, self._aiter.emulated) if self._aiter else (None, False)
            if not own or (ran.launches, calls) != (own.ran.launches, own.aiters_calls):
                outputs, reads = list(tensors_in(ran.output)), list(map(ran.accesses.bytes_read, watched))
                return _Call(ran._replace(output=None), outputs, reads, calls, is_emulated or ran.is_emulated)
        raise Unsupported("on the CPU it launches just what your file does")  # also in its second call

    def _own(self, shape: Shape, way: _Way, deadline: float) -> _Call:
        inputs, variant = self._inputs(shape), self.task.variants[0]
        if way not in inputs.own:
            own = Candidate(variant.name, variant.space_for(self.gpu.device).default_config(shape) or {})
            try:
                inputs.own[way] = self._run(shape, own, way, (time.monotonic() + deadline) / 2, None)
            except Fault as error:
                inputs.own[way] = Unsupported(f"on the CPU, your file itself faults: {error}")
            except Exception as error:
                inputs.own[way] = error
        if isinstance(found := inputs.own[way], Exception):
            raise found
        return found

    def verdict(self, shape: Shape, candidate: Candidate, deadline: float) -> CpuVerdict:
        def judged(way: _Way, until: float) -> CpuVerdict:
            own = self._own(shape, way, until)
            return self._judged(own, self._run(shape, candidate, way, until, own))

        inputs = self._inputs(shape)
        if inputs.output is None and inputs.is_dense:
            return judged(_Way.ALL, deadline)
        if inputs.is_dense:
            with suppress(TimeoutError):
                return judged(_Way.ALL_IF_QUICK, min(deadline, time.monotonic() + WHOLE_S))
        own = self._own(shape, _Way.SAMPLE, deadline)
        # A program that goes on to other tiles can't be told by its first, and leaves gaps in a sample.
        has_gaps = own.ran.accesses.sample.skipped and not self._is_all_there(own)
        if not (has_gaps and inputs.is_dense):
            new = self._run(shape, candidate, _Way.SAMPLE, deadline, own)
            if not (inputs.is_dense and new.ran.accesses.sample.skipped and not self._is_all_there(new)):
                return self._judged(own, new)
            try:
                return judged(_Way.ALL, deadline)
            except TimeoutError:
                return self._judged(own, new)
        return judged(_Way.ALL, deadline)

    @staticmethod
    def _is_all_there(call: _Call) -> bool:
        """Whether each position of the sample has a value. Memory that is added into starts as zeros."""
        sample, parts = call.ran.accesses.sample, _sampled(call.outputs, call.ran)
        by_position = (each.float().movedim(sample.axis, 0).reshape(each.shape[sample.axis], -1) for each in parts)
        return all(bool(each.isfinite().all() and each.any(dim=1).all()) for each in by_position)

    def _judged(self, own: _Call, new: _Call) -> CpuVerdict:
        if strays := new.ran.accesses.stray_writes - own.ran.accesses.stray_writes:
            raise WrongResult(f"{min(strays)} writes outside its tensors")
        right, found = _sampled(own.outputs, new.ran), _sampled(new.outputs, new.ran)
        can_tell = any(len(each[each.isfinite()].unique()) > 1 for each in map(torch.Tensor.float, right))
        variant = self.task.variants[0]
        tolerance = variant.tolerance or (self.task.tolerance if isinstance(self.task.tolerance, float) else None)
        if can_tell:
            Expected(right, tolerance).require([each.clone() for each in found])
        # A tolerance that allows for narrow formats can hide a few tokens among thousands.
        if not (new.is_emulated or own.is_emulated) and (lost := _share_left_unread(own.reads, new.reads)):
            try:
                Expected(right).require(found) if can_tell else None
            except WrongResult:
                can_tell = False
            if not can_tell:
                raise WrongResult(f"it skips {lost:.1%} of an input that your file reads")
        if not can_tell:
            raise Unsupported("on the CPU, your file's own answer is constant or never written")
        return rightly(new.ran._replace(is_emulated=new.is_emulated), "gives your file's answer")


def _sampled(outputs: Sequence[torch.Tensor], ran: Ran) -> list[torch.Tensor]:
    sample = ran.accesses.sample
    if not sample.windows:
        return list(outputs)
    kept = torch.tensor([at for window in sample.windows for at in window])
    return [as_bits(each).index_select(sample.axis, kept).view(each.dtype) for each in outputs]


def _share_left_unread(own: Sequence[np.ndarray], new: Sequence[np.ndarray]) -> float:
    """The most of any input. One that is not read at all may be read in another of its formats."""
    pairs = ((before, after) for before, after in zip(own, new, strict=True) if before.any() and after.any())
    return max(((before & ~after).sum() / before.sum() for before, after in pairs), default=0.0)


def _largest(blanks: Any) -> int:
    return max(math.prod(each.size) for each in tree_leaves(blanks) if isinstance(each, Blank))


def _spread(blank: Any, values: Any, size: int) -> Any:
    """An input of the whole problem, from that of one with only the first, the middle and the last of `size` parts."""
    if not isinstance(blank, Blank):
        return blank
    if blank.values is not None:
        return torch.tensor(blank.values, dtype=values.dtype)
    if blank.size == values.shape:
        return values
    # Pages that are never touched take no memory.
    whole = torch.from_numpy(np.zeros(math.prod(blank.size) * values.itemsize, np.uint8))
    parts, rows = values.view(torch.uint8).flatten(), blank.size[0] // size
    step = rows * math.prod(blank.size[1:]) * values.itemsize
    for number, at in enumerate((0, size // 2, size - 1)):
        whole[at * step : (at + 1) * step] = parts[number * step : (number + 1) * step]
    return whole.view(values.dtype).view(blank.size)
