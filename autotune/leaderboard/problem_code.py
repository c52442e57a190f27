"""Executes a problem's own code, in a worker: on its GPU, on the CPU, or on the stand-in GPU with no values."""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental import _config as fx_config
from torch.overrides import TorchFunctionMode

from autotune.check.tensors import as_bits, as_numbers, tensors_in, with_tensors
from autotune.emulator.errors import Unsupported
from autotune.errors import InputError, summarise
from autotune.launches.layouts import TensorLayout
from autotune.launches.standin.machine import StandInGpu
from autotune.launches.standin.tensors import with_values
from autotune.launches.standin.trace import MOST_KNOWN_VALUES, TRACE
from autotune.leaderboard.harness import provide_modules
from autotune.leaderboard.problem_folder import ProblemFolder
from autotune.records import Shape

_CPU, _META = torch.device("cpu"), torch.device("meta")
_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "randint"}
_MOST_STAND_IN_VALUES = 1 << 27  # of inputs for a GPU that is not there; drawing more takes longer than a check may
_MOST_ERROR = 1 / 3  # of the right answer's norm. Reading an MXFP4 input in place of a bf16 one stays below it.


class _CpuGenerator(torch.Generator):
    def __new__(cls, device: Any = None) -> "_CpuGenerator":
        return super().__new__(cls)

    def __init__(self, device: Any = None) -> None: ...


class _WithoutGpu(TorchFunctionMode):
    """What a problem asks to have on its GPU is made in this place."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self._place, self._count = place, 0

    def _moved(self, value: Any) -> Any:
        return self._place if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), {key: self._moved(each) for key, each in (kwargs or {}).items()}
        if name == "cuda":
            return args[0].to(self._place)
        if self._place == _META and kwargs.get("device") == _META and name in ("arange", "tensor"):
            values = func(*args, **kwargs | {"device": None})  # such as where sequences start, which a file may read
            return with_values(values) if values.numel() <= MOST_KNOWN_VALUES else values.to(_META)
        if self._place == _META and name == "new" and isinstance(args[-1], torch.Size):  # as distributions draw
            return torch.empty(args[-1], dtype=args[0].dtype, device=_META)
        if name in _FACTORIES and TRACE.is_on:
            blank = func(*args, **kwargs | {"device": _META})
            if self._place == _META and (kwargs.get("device") == _META or blank.numel() > MOST_KNOWN_VALUES):
                return blank  # some problems draw on the host, and then copy
            self._count += blank.numel()
            if self._count > _MOST_STAND_IN_VALUES:
                raise Unsupported("its inputs are too large for the CPU")
        return func(*(map(self._moved, args) if name == "to" else args), **kwargs)


@contextmanager
def _without_gpu(place: torch.device) -> Iterator[None]:
    with patch.object(torch, "Generator", _CpuGenerator), _WithoutGpu(place):
        yield


def _beside(data: Any) -> Any:
    return nullcontext() if any(each.is_cuda or each.is_meta for each in tensors_in(data)) else _without_gpu(_CPU)


class ProblemCode:
    """The functions of a problem's task."""

    def __init__(self, problem: ProblemFolder) -> None:
        self._problem = problem
        self._blanks: dict[Shape, Any] = {}

    @cached_property
    def _reference(self) -> ModuleType:
        provide_modules(self._problem)
        try:
            return importlib.import_module("reference")
        except Exception as error:
            raise InputError(f"{self._problem.modules['reference'].path} raised {summarise(error)}") from error

    def _generate(self, shape: Shape, seed: int) -> Any:
        return self._reference.generate_input(**self._problem.arguments(shape, seed))

    def make_inputs(self, shape: Shape, device: torch.device, seed: int) -> tuple[Any, ...]:
        if device == _META:  # a compile worker takes `blank_data`, once it has its stand-in for aiter
            return ()
        with _without_gpu(_CPU) if device == _CPU else nullcontext():
            return (self._generate(shape, seed),)

    def blank_data(self, shape: Shape) -> Any:
        """New tensors on the stand-in GPU each time, as a file may remember the ones that it has seen."""
        if shape not in self._blanks:
            # Only values could tell how many elements a mask selects.
            selecting_all = patch.object(fx_config, "meta_nonzero_assume_all_nonzero", True)
            with StandInGpu.active.recording(), _without_gpu(_META), selecting_all:
                if "aiter" in self._problem.fingerprint.imports:
                    _teach_aiter_sizes()
                try:
                    self._blanks[shape] = self._generate(shape, 0)
                except Exception as error:
                    raise InputError(f"the problem's generate_input raised {summarise(error)}") from error
        return _with_new_tensors(self._blanks[shape], _blank_like)

    def reference(self, data: Any) -> Any:
        with _beside(data):
            return self._reference.ref_kernel(_with_new_tensors(data, _clone))

    def as_variant(self, shape: Shape, device: torch.device, config: Any) -> Callable[[Any], Any]:
        return self._reference.ref_kernel

    def _complaint(self, data: Any, output: Any) -> str:
        """Empty if the problem's check passes. Older problems return just that, and newer ones (passed, message)."""
        with _beside(data):  # on copies, since it runs the reference, which may write to the output's buffer
            verdict = self._reference.check_implementation(_with_new_tensors(data, _clone), output)
        if isinstance(verdict, tuple):
            return "" if verdict[0] else str(verdict[1]) or "it differs"
        return "it differs" * (not verdict) if isinstance(verdict, bool) else str(verdict or "")

    def compare(self, output: Any, expected: Any, data: Any) -> bool:
        """The problem's check decides, unless it is so loose that it would pass zeros too."""
        try:
            complaint = self._complaint(data, output)
        except (TypeError, AttributeError, ValueError) as error:  # the output is of another form
            complaint = summarise(error)
        if complaint:
            raise AssertionError(complaint)
        error_share = _relative_error(output, expected)
        if not error_share <= _MOST_ERROR and not self._complaint(data, _with_new_tensors(expected, _zeros)):
            raise AssertionError(f"it is off by {error_share:.0%}; the problem's own check would pass zeros too")
        return True


code_of = cache(ProblemCode)


def _with_new_tensors(data: Any, new: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return with_tensors(data, map(new, tensors_in(data)))


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return as_bits(tensor).clone().view(tensor.dtype) if tensor.itemsize == 1 else tensor.detach().clone()


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    as_bits(copy := _clone(tensor)).zero_()
    return copy


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return _clone(tensor)
    blank = TensorLayout.of(tensor).on_meta()
    vars(blank).update(vars(tensor))  # its values, if they are known
    return blank


def _relative_error(output: Any, expected: Any) -> float:
    """The largest of the outputs', over the elements to which the reference gives a number."""
    worst = 0.0
    for pair in zip(tensors_in(output), tensors_in(expected), strict=False):
        ours, right = (as_numbers(as_bits(each), each.dtype) for each in pair)
        if ours.shape == right.shape:
            left_out = ~right.isfinite()
            error, size = (each.masked_fill(left_out, 0).norm().item() for each in (ours - right, right))
            worst = max(worst, math.inf if math.isnan(error) else error / size if size else 0.0)
    return worst


def _quantised(x: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if not x.is_meta:
        raise NotImplementedError("aiter's quantiser needs the device")
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    packed = x.new_empty((*x.shape[:-1], width // 2), dtype=torch.float4_e2m1fn_x2)
    return packed, x.new_empty((rows, width // 32), dtype=torch.float8_e8m0fnu)


def _teach_aiter_sizes() -> None:
    """The stand-in's aiter only records a call, but inputs that aiter makes must have their sizes."""
    vars(sys.modules["aiter"]).update(get_torch_quant=lambda kind: _quantised if kind.__name__ == "per_1x32" else kind)
    if not hasattr((shuffle := importlib.import_module("aiter.ops.shuffle")).shuffle_weight, "__code__"):
        vars(shuffle).update(shuffle_weight=lambda weight, *args, **kwargs: torch.empty_like(weight))
