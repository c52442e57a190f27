"""What torch says and does on a machine with a GPU: queries, streams, events, graphs and compiled extensions."""

import contextlib
import hashlib
import inspect
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib.machinery import ExtensionFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from autotune.core.devices import Device
from autotune.launches.launch import EXTENSION
from autotune.launches.standin.trace import OWN_RACE, TRACE, DeviceFunction, Unknown

_MEMORY_BYTES = 256 << 30
_IDLE_CALLS = """synchronize empty_cache init _lazy_init set_device set_stream manual_seed manual_seed_all ipc_collect
    reset_peak_memory_stats graph_pool_handle set_per_process_memory_fraction"""
_ZERO_CALLS = "current_device memory_allocated memory_reserved max_memory_allocated"


class _Marker(Unknown):
    """A stream, an event, or a block of code that uses one."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def elapsed_time(self, other: Any) -> float:
        TRACE.caveats.add(OWN_RACE)
        return 1.0


class _Graph(_Marker):
    """A CUDA graph, whose launches are recorded again at each replay."""

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self._launches = TRACE.capture = []

    def capture_end(self) -> None:
        TRACE.capture = None

    def replay(self) -> None:
        for launch in self._launches:
            launch()


@contextlib.contextmanager
def _capturing(graph: _Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


class _Extension:
    """It is not built. Its functions' arguments are named by their declarations."""

    def __init__(self, name: str, *sources: Any, **options: Any) -> None:
        options.pop("build_directory", None)
        self._text = str([sources, options]).replace("\\n", "\n")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        declared = re.search(rf"\b{name}\s*\(([^()]*)\)", self._text)
        function = DeviceFunction(name, re.findall(r"(\w+)\s*(?:=[^,]*)?(?:,|$)", declared[1]) if declared else ())
        code = hashlib.sha256(self._text.encode()).hexdigest()
        return lambda *args, **kwargs: function(*args, **kwargs, **{EXTENSION: code})


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _uncompiled(function: Any = None, **options: Any) -> Any:
    return function or _uncompiled


def _no_grad(function: Any = True) -> Any:
    """Inference mode would hand the stand-in `item` and its like before they are taken apart."""
    return torch.no_grad()(function) if callable(function) else torch.no_grad()


@cache
def host_answers(device: Device) -> list[tuple[Any, dict[str, Any]]]:
    """Modules, each with the attributes that it has on a machine with this GPU."""
    is_amd = device.backend == "hip"
    capability = (9, 5) if is_amd else divmod(int(device.arch.removeprefix("sm")), 10)
    properties = SimpleNamespace(
        name=f"AMD Instinct {device.name}" if is_amd else f"NVIDIA {device.name.removeprefix('NVIDIA ')}",
        gcnArchName=device.arch,
        multi_processor_count=device.cus,
        total_memory=device.memory_bytes or _MEMORY_BYTES,
        warp_size=64 if is_amd else 32,
        is_integrated=False,
        major=capability[0],
        minor=capability[1],
    )
    answers = dict.fromkeys(_IDLE_CALLS.split()) | dict.fromkeys(_ZERO_CALLS.split(), 0)
    answers |= dict.fromkeys(("is_available", "is_bf16_supported", "device_count"), True)
    answers |= dict.fromkeys(("current_stream", "default_stream", "stream"), _Marker())
    answers |= {
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": capability,
        "get_arch_list": [device.arch],
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
    }
    of_cuda: dict[str, Any] = {name: _answering(answer) for name, answer in answers.items()}
    of_cuda |= dict.fromkeys(("Stream", "ExternalStream", "Event", "device"), _Marker)
    of_cuda |= {"CUDAGraph": _Graph, "graph": _capturing}
    of_cuda["is_current_stream_capturing"] = lambda: TRACE.capture is not None
    versions = {"hip": torch.version.hip or "7.1"} if is_amd else {"cuda": torch.version.cuda or "12.8"}
    return [
        (torch.cuda, of_cuda),
        (torch.accelerator, {"device_index": _Marker, "current_device_index": _answering(0)}),
        (torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop"), _answering(0))),
        (torch._C, {"_cuda_getCurrentRawStream": _answering(0)}),
        (torch.version, {"hip": None, "cuda": None} | versions),
        (torch, {"compile": _uncompiled, "inference_mode": _no_grad}),
        (torch.jit, {"script": _uncompiled}),
    ]


@cache
def skip_builds_and_pauses() -> None:
    """For the rest of this process, for code that is only watched: it builds no extension, and does not sleep."""
    extensions = sys.modules["torch.utils.cpp_extension"] = ModuleType("torch.utils.cpp_extension")
    vars(extensions).update(load_inline=_Extension, load=_Extension, include_paths=_answering([]))
    vars(extensions).update(ROCM_HOME="/opt/rocm", CUDA_HOME=None)
    vars(torch.utils).update(cpp_extension=extensions)
    sleep = time.sleep
    time.sleep = lambda seconds: TRACE.step("sleep", seconds) if TRACE.is_on else sleep(seconds)


@cache
def record_built_extensions() -> None:
    """In extensions that are loaded from now on, a function of tensors is recorded, and not run, during a trace."""
    load = ExtensionFileLoader.exec_module

    def exec_module(self: Any, module: ModuleType) -> None:
        load(self, module)
        for name, value in list(vars(module).items()) if not module.__name__.startswith("torch.") else ():
            # pybind11 starts a function's docstring with its signature.
            signature = (value.__doc__ or "").partition("\n")[0] if inspect.isbuiltin(value) else ""
            if "torch.Tensor" in signature:
                setattr(module, name, _recorded_in_a_trace(value, signature))

    ExtensionFileLoader.exec_module = exec_module  # type: ignore[method-assign]


def _recorded_in_a_trace(function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    stand_in = DeviceFunction(function.__name__, re.findall(r"(\w+): ", signature))
    return wraps(function)(lambda *args, **kwargs: (stand_in if TRACE.is_on else function)(*args, **kwargs))
