"""Saving one call of a function: its arguments as they were before it, and what it asked its lookups and returned."""

import inspect
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from autotune.capture.folder import (
    CapturedCall,
    CapturedKernel,
    CaptureFolder,
    LaunchFolder,
    Unreplayable,
    variable_digest,
)
from autotune.capture.guest import skipped_on_error
from autotune.capture.snapshot import Snapshot
from autotune.check.expected import results_in
from autotune.core.devices import CPU
from autotune.core.toolchain import base_versions, knobs
from autotune.launches.notes import noting_launches
from autotune.libraries.aiter.lookups import AiterCopy
from autotune.serve.calls.form import is_tensor, leaves_of, needs_grad
from autotune.serve.calls.interception import Function
from autotune.serve.calls.lookups import Answers, form_of_call
from autotune.serve.calls.server import device_of
from autotune.tasks.definitions import code_of_function, definitions_in_library, definitions_reached
from autotune.tasks.library import library_versions
from autotune.workers.transport import read_torch_settings

_MOST_DIMS = 200
_NOT_CARRIED = ("AUTOTUNE_", "PYTHON")  # nor are those that choose the GPU
_code_of = cache(code_of_function)


def is_a_trace(tensors: Iterable[torch.Tensor]) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    return any(tensor.is_meta or is_fake(tensor) for tensor in tensors)


def is_in_a_graph(tensors: Iterable[torch.Tensor]) -> bool:
    return any(tensor.device.type == "cuda" for tensor in tensors) and torch.cuda.is_current_stream_capturing()


def split_result(result: Any) -> tuple[list[torch.Tensor], str]:
    """The tensors and floats that a call returns, and all else that is to be said of it."""
    found = results_in(result)
    tensors = {path: torch.as_tensor(v) for path, v in found.items() if isinstance(v, torch.Tensor | float | complex)}
    form = found | {path: (each.dtype, tuple(each.shape)) for path, each in tensors.items()}
    return list(tensors.values()), repr(form)


class CallSaving:
    """It is made just before the call, which `run` then makes. A fault of ours only leaves the call out."""

    def __init__(
        self, capture: CaptureFolder, folder: LaunchFolder, function: str, arguments: Mapping[str, Any],
        answers: Answers, caches: Collection[str],
    ) -> None:  # fmt: skip
        self._folder, self._answers, self._caches, self._wanted = folder, answers, caches, capture.wanted
        tensors = [each for each in leaves_of(arguments).values() if is_tensor(each)]
        form, device = form_of_call(arguments), device_of(arguments)
        self._captured = CapturedKernel(function, form, device, tensor_bytes=sum(each.nbytes for each in tensors))
        self._snapshot = None
        with skipped_on_error(self._captured, folder):
            if is_in_a_graph(tensors):
                raise Unreplayable("it was only called while a graph was being captured")
            if len(form) > _MOST_DIMS:
                raise Unreplayable(f"its arguments have more than {_MOST_DIMS} parts")
            snapshot = Snapshot(arguments, device != CPU)
            snapshot.require_room(capture, device, self._wanted.keep_gb)
            if device != CPU:
                torch.cuda.synchronize()  # another stream may still be making the inputs
            snapshot.require_no_addresses()
            snapshot.write_storages(folder, capture)
            self._with_grad = {snapshot.number_of(each): each for each in tensors if needs_grad(each)}
            self._snapshot = snapshot

    def run(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], like: Any = None) -> Any:
        """like: the description of the saved call that this one was made from. Nothing is then launched."""
        with noting_launches(skips=bool(like)) as launches:
            result = self._answers.during(function, args, kwargs)
        if self._snapshot and self._answers.questions:
            with skipped_on_error(self._captured, self._folder):
                self._describe(self._snapshot, like or self._about(function), result, launches)
        elif self._snapshot:
            self._folder.drop_storages()
        return result

    def _about(self, function: Function) -> CapturedKernel:
        """What is the same for the calls of all sizes."""
        code, inner = _code_of(function), inspect.unwrap(function)
        file = getattr(getattr(inner, "__code__", None), "co_filename", "")
        libraries = {key: value for name in sorted(code.libraries) for key, value in library_versions(name).items()}
        caches = sorted(name for name in self._caches if name in self._answers.lookups)
        reached = definitions_in_library(function)
        call = CapturedCall(
            (), caches, "", range(0), (), None, reached, libraries, read_torch_settings(), AiterCopy.in_use()
        )
        return replace(
            self._captured,
            source=code,
            file=file and os.path.abspath(file),
            definitions=definitions_reached(file, [inner]) if file else {},
            versions=base_versions(),
            knobs=knobs(),
            call=call,
        )

    def _describe(self, snapshot: Snapshot, like: CapturedKernel, result: Any, launches: Any) -> None:
        assert like.call
        results, returned = split_result(result)
        with_grad = self._with_grad if any(each.requires_grad for each in results) else {}
        results += with_grad.values()
        environment = {
            name: value
            for name, value in os.environ.items()
            if variable_digest(name) not in self._wanted.environment
            and not (name.startswith(_NOT_CARRIED) or name.endswith("VISIBLE_DEVICES"))
        }
        recipe = snapshot.write_recipe(self._folder, None, results=results, environment=environment)
        questions, first = self._answers.questions, len(snapshot.tensors)
        call = replace(
            like.call,
            questions=questions,
            returned=returned,
            results=range(first, first + len(results)),
            with_grad=list(with_grad),
            launches=launches and [each[:2] for each in launches],
        )
        own = {name: value for question in questions for name, value in question.own.items()}
        key, size = self._captured.key, self._captured.tensor_bytes
        self._folder.describe(
            replace(like, key=key, tensor_bytes=size, listed=[own], layouts=recipe.layouts(first), call=call)
        )
        self._folder.note_config(own)
        self._folder.mark_whole()
