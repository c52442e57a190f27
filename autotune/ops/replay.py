"""Recording a call's allocations and compiled launches once, and repeating them without its Python."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.launches import hook
from autotune.launches.compiling import relauncher, stream_getter
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty")
_ALIGNMENT = 16  # Triton compiles another kernel for a pointer that is not a multiple of this
_BUFFER_BYTES = 2**31  # and on AMD, for a tensor whose storage is not below this
_SCRATCH_ALIGNMENT = 512  # as torch aligns its own allocations on a GPU
_MOST_LAYOUTS = 64


class Replayer:
    """Runs `call(*inputs)`, which may allocate tensors, take views and launch Triton kernels.

    What it launches must depend only on the layouts of `tensors` and on `constants`: the caller keeps one Replayer for
    each set of sizes that matter. A call that does anything else, such as a copy, is simply made each time.
    """

    def __init__(self, call: Callable[..., Any], device: torch.device) -> None:
        self._call, self._index, self._is_amd = call, device.index or 0, bool(torch.version.hip)
        self._current_stream = stream_getter()
        self._replays: dict[tuple[Any, ...], _Replay | None] = {}

    def __call__(self, inputs: tuple[Any, ...], tensors: list[torch.Tensor], constants: Any) -> torch.Tensor:
        layout = [(each.stride(), each.dtype, each.data_ptr() % _ALIGNMENT, each.is_contiguous()) for each in tensors]
        if self._is_amd:
            layout += [each.untyped_storage().nbytes() < _BUFFER_BYTES for each in tensors]  # type: ignore[misc]
        key = (constants, *layout)
        if replay := self._replays.get(key):
            return replay.run(tensors, self._current_stream(self._index))
        if key in self._replays or len(self._replays) >= _MOST_LAYOUTS:
            return self._call(*inputs)
        recorder = _CallRecorder(tensors)
        with hook.listening(recorder), recorder:
            output = self._call(*inputs)
        self._replays[key] = recorder.replay(output)
        return output


# A compiled kernel with its grid; its arguments, with None for each tensor; and which tensor goes in which place.
_Step = tuple[Callable[..., None], list[Any], list[tuple[int, int]]]


@dataclass(frozen=True)
class _Replay:
    """The call's tensors are numbered: those given, then those that it allocates."""

    launches: list[_Step]
    new_output: Callable[[], torch.Tensor]
    new_scratch: Callable[[], torch.Tensor] | None  # one allocation for all but the output, since each takes time
    offsets: list[int | None]  # of each allocated tensor in the scratch; None for the output

    def run(self, given: list[torch.Tensor], stream: int) -> torch.Tensor:
        output = self.new_output()
        scratch = self.new_scratch() if self.new_scratch else output
        start = scratch.data_ptr()
        # Triton reads only the address of a tensor, so one stands for its views, and so does a number.
        pointers = given + [output if offset is None else start + offset for offset in self.offsets]
        for launch, constants, slots in self.launches:
            arguments = constants.copy()
            for place, number in slots:
                arguments[place] = pointers[number]
            launch(*arguments, stream=stream)
        return output


class _CallRecorder(TorchDispatchMode, hook.Listener):
    """Notes the allocations and the launches of the thread that makes it."""

    hears_plain_kernels = True

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._tensors, self._given = list(given), len(given)  # held, so that no storage is used twice
        self._launches: list[_Step] = []
        self._is_repeatable, self._thread = True, threading.get_ident()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in _ALLOCATIONS:
            self._tensors.append(result)
        elif not op.is_view:
            self._is_repeatable = False
        return result

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            compiled = run(*args, **kwargs)
            if threading.get_ident() == self._thread and not kwargs["warmup"]:
                self._launched(Launch.of(kernel.launched, args, kwargs), compiled)
            return compiled

        return recorded

    def _launched(self, launch: Launch, compiled: Any) -> None:
        arguments = list(launch.arguments.values())
        slots = [(place, self._number(each)) for place, each in enumerate(arguments) if torch.is_tensor(each)]
        if callable(launch.grid) or compiled is None:  # the interpreter compiles nothing
            self._is_repeatable = False
        else:
            constants = [None if torch.is_tensor(each) else each for each in arguments]
            self._launches.append((relauncher(compiled, launch.grid), constants, slots))

    def _number(self, tensor: torch.Tensor) -> int:
        found = [number for number, known in enumerate(self._tensors) if _start(known) == _start(tensor)]
        self._is_repeatable &= len(found) == 1
        return found[0] if found else 0

    def replay(self, output: torch.Tensor) -> _Replay | None:
        number = self._number(output)
        is_whole = output.is_contiguous() and output.nbytes == output.untyped_storage().nbytes()
        if not (self._is_repeatable and self._launches and number >= self._given and is_whole):
            return None
        offsets: list[int | None] = []
        size = 0
        for allocated in self._tensors[self._given :]:
            offsets.append(None if allocated is self._tensors[number] else size)
            if offsets[-1] is not None:
                size += -(-allocated.untyped_storage().nbytes() // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        new = partial(torch.empty, device=output.device)
        new_scratch = partial(new, size, dtype=torch.uint8) if size else None
        return _Replay(self._launches, partial(new, *output.shape, dtype=output.dtype), new_scratch, offsets)


def _start(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset()) * tensor.element_size()
