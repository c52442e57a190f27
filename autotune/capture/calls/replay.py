"""Inside a worker: a saved call, made again with other answers from its lookups."""

import dis
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from autotune.capture.calls.saving import split_result
from autotune.capture.folder import Consensus, Draw, LaunchFolder
from autotune.capture.replay import POISON, Replay, Tensors, view
from autotune.check.memory import GuardedAllocations
from autotune.check.tensors import as_bits
from autotune.errors import Cause, CircumstanceError, cause_of, summarise
from autotune.launches.compiling import is_compile_error, is_misfit
from autotune.launches.knobs import use_variables
from autotune.launches.standin.machine import StandInGpu
from autotune.launches.standin.trace import MOST_KNOWN_VALUES, TRACE
from autotune.libraries.aiter.lookups import restore
from autotune.libraries.aiter.row_finding import mark_rows
from autotune.records import Config
from autotune.serve.calls.interception import Function, find, module_of
from autotune.serve.calls.lookups import GIVEN, Answers, Question, hook_lookup
from autotune.workers.transport import apply_torch_settings

_NOT_THE_FUNCTIONS = ("torch", "triton", "autotune")


def replay_of(path: Path) -> Replay:
    captured = LaunchFolder(path).captured()
    return (CallReplay if captured and captured.call else Replay)(LaunchFolder(path))


class TrialAnswers(Answers):
    """Those of one config. asked: for each question, the lookup's arguments and the library's dict."""

    def __init__(self, lookups: Sequence[str], arguments: Mapping[str, Any], config: Config) -> None:
        super().__init__(lookups, arguments)
        self._config = config
        self.asked: list[tuple[Mapping[str, Any], Mapping[Any, Any]]] = []

    def config_for(self, question: Question, arguments: Mapping[str, Any], own: Mapping[Any, Any]) -> Config | None:
        self.asked.append((arguments, own))
        return self._config


class CallReplay(Replay):
    """To a `Voter` it is a launch that writes its results into its last tensors."""

    def _load_code(self) -> None:
        assert self.captured.call
        self.call, self.own = self.captured.call, self.captured.listed[0]
        self._only_compiles = hasattr(StandInGpu, "active")
        sys.path[:] = dict.fromkeys([*self.recipe.path, *sys.path])  # the program's copy of a module comes first
        if self.call.aiter:
            restore(self.call.aiter, self.captured.device, self._only_compiles)
            mark_rows(self.call.aiter)
        self.lookups = [*dict.fromkeys(question.lookup for question in self.call.questions), *self.call.caches]
        # A library may ask as it is imported which GPU it has.
        with StandInGpu.active.recording() if self._only_compiles else nullcontext():
            for name in (name for name in self.lookups if name != GIVEN):
                hook_lookup(name, _imported(name), is_a_cache=name in self.call.caches)
            self.function = _imported(self.captured.kernel)
        TRACE.forget()
        self._signature = inspect.signature(self.function)

    def load_storages(self, device: torch.device) -> list[torch.Tensor]:
        sizes = (self.recipe.tensors[number].layout.storage_bytes for number in self.call.results)
        empty = (torch.full((size,), POISON, dtype=torch.int8, device=device).view(torch.uint8) for size in sizes)
        return [*super().load_storages(device), *empty]

    def draw(self, tensors: Tensors, draw: Draw) -> None:
        super().draw(tensors, Draw(draw.is_bold, draw.sign, [*draw.kept, *self.call.results]))

    def make_inputs(self, consensus: Consensus, device: torch.device) -> tuple[torch.Tensor, ...]:
        tensors = enumerate(super().make_inputs(consensus, device))
        return tuple(each.new_empty(0) if number in self.call.results else each for number, each in tensors)

    def arguments_of(self, tensors: Tensors) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """By name, with the tensors among them that need a gradient."""
        tensors = [
            each.detach().requires_grad_() if n in self.call.with_grad else each for n, each in enumerate(tensors)
        ]
        return self._arguments(tensors), [tensors[number] for number in self.call.with_grad]

    def positioned(self, arguments: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        use_variables(self.recipe.environment)
        bound = inspect.BoundArguments(self._signature, arguments)  # type: ignore[arg-type]
        return bound.args, bound.kwargs

    def answers(self, config: Config, arguments: Mapping[str, Any]) -> TrialAnswers:
        apply_torch_settings(dict(self.call.torch_settings), None)
        return TrialAnswers(self.lookups, arguments, config)

    def results(self, config: Config, tensors: Tensors, answers: Answers | None = None) -> list[torch.Tensor]:
        """A config that the function refuses, or with which it returns another kind of thing, is refused."""
        arguments, with_grad = self.arguments_of(tensors)
        try:
            result = (answers or self.answers(config, arguments)).during(self.function, *self.positioned(arguments))
        except Exception as error:
            if config != self.own and _is_a_refusal(error) and self._takes_its_own(tensors):
                raise CircumstanceError(f"the function refuses it: {summarise(error)}", Cause.REFUSED) from error
            raise
        results, returned = split_result(result)
        if returned != self.call.returned:
            is_own = config == self.own or not self._takes_its_own(tensors)
            raise CircumstanceError(
                f"it returns {returned}, not {self.call.returned}", None if is_own else Cause.REFUSED
            )
        return [each.detach() for each in (*results, *_gradients(results, with_grad))] if with_grad else results

    def _takes_its_own(self, tensors: Tensors) -> bool:
        """With no GPU, a function may refuse the tensors, whatever the config."""
        if self._only_compiles and not hasattr(self, "_is_proven"):
            self.results(self.own, tensors)
            self._is_proven = True
        return True

    def bind(self, config: Config, device: torch.device) -> Callable[..., None]:
        def call(*tensors: torch.Tensor) -> None:
            with GuardedAllocations():  # so that what is never written is the same each time
                results = self.results(config, tensors)
            for number, result in zip(self.call.results, results, strict=True):
                as_bits(tensors[number]).copy_(as_bits(result))

        return call

    def caller(self, config: Config, returned: Sequence[int]) -> Callable[..., Any]:
        """As a task's variant: it gives the results of these numbers, or None."""
        places, known = [self.call.results.index(number) for number in returned], self._known_values

        def call(*tensors: torch.Tensor) -> Any:
            for number, values in known.items():
                tensors[number].known_values = values  # type: ignore[attr-defined]
            results = self.results(config, tensors)
            return tuple(results[place] for place in places) or None

        return call

    def reference(self, returned: Sequence[int], tensors: Tensors) -> Any:
        with GuardedAllocations():  # what it leaves unwritten is NaN, which marks padding
            return self.caller(self.own, returned)(*tensors)

    @cached_property
    def _known_values(self) -> dict[int, torch.Tensor]:
        """With no GPU, a function that reads lengths or a scale on the host still gets the true ones."""
        found = {}
        for number, saved in enumerate(self.recipe.tensors[: self.call.results.start]) if self._only_compiles else ():
            count = torch.Size(saved.layout.size).numel()
            if 0 < count <= (1 if saved.layout.dtype.is_floating_point else MOST_KNOWN_VALUES):
                path = self._folder.storage(saved.storage)
                data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
                found[number] = view(saved, [data] * (saved.storage + 1))
        return found


def _imported(name: str) -> Function:
    return find(importlib.import_module(module_of(name)), name)


def _gradients(results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A forward pass may hand its config on to the backward one."""
    outputs = [each for each in results if each.requires_grad]
    weights = [each.detach().flatten().roll(1).view(each.shape) for each in outputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def _is_a_refusal(error: BaseException) -> bool:
    """Whether an `assert` or a `raise` of the function's own stopped it, and not a fault of a kernel or of torch."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or is_misfit(error):
        return not is_compile_error(error)
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_its_own = last.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_FUNCTIONS
    return is_raised and is_its_own and cause_of(error) is None
