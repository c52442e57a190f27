"""What passes between the coordinator and its workers: a task with torch's settings, and a worker's environment."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from autotune.core.devices import Device
from autotune.core.toolchain import encode_toolchain
from autotune.errors import InputError, summarise
from autotune.launches.pickling import KernelPickler
from autotune.records import Shape
from autotune.tasks.library import BUILT_IN_LIBRARIES, library_versions, versions
from autotune.tasks.load import RECIPES
from autotune.tasks.task import Task
from autotune.workers.process import CARRIED

Settings = dict[str, Any]
_Access = tuple[Callable[[], Any], Callable[[Any], Any]]

# Below torch.backends. Each exists only in some versions, and torch refuses to read the older TF32 flags once the
# newer `fp32_precision` ones disagree with them.
_ATTRIBUTES = (
    "cudnn.allow_tf32",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


# For a task whose workers read files: their folder, which is sent to each worker of a cluster. See `carried`.
FOLDERS: WeakKeyDictionary[Task, Path] = WeakKeyDictionary()


def carried(folder: Path) -> Path:
    """Where this process finds one of FOLDERS."""
    return Path(os.environ[CARRIED], folder.name) if CARRIED in os.environ else folder


def pack(task: Task) -> bytes:
    """The task, with the torch settings of the calling thread."""
    buffer = io.BytesIO()
    try:
        KernelPickler(buffer, may_import=True).dump((RECIPES.get(task, task), read_torch_settings()))
    except Exception as error:
        raise InputError(
            f"task {task.name} can't be sent to a worker process ({summarise(error)}); "
            "define it in a .py file and pass that file's path"
        ) from error
    return buffer.getvalue()


def unpack(payload: bytes, device: Any = None) -> Task:
    """Also gives this process the sender's torch settings. `device` is the torch device that it measures on, if any."""
    loaded, settings = pickle.loads(payload)
    task = loaded if isinstance(loaded, Task) else loaded()
    apply_torch_settings(settings, device)
    return task


@dataclass(frozen=True)
class PackedTask:
    """All that a pipeline must know of a task. Only workers unpack it."""

    name: str
    payload: bytes = field(repr=False)
    precompiled: frozenset[str]
    built: frozenset[str]
    folder: Path | None = None  # of files that its workers read

    @classmethod
    def of(cls, task: Task) -> "PackedTask":
        precompiled = frozenset(variant.name for variant in task.variants if variant.precompile)
        built = frozenset(variant.name for variant in task.variants if variant.build)
        return cls(task.name, pack(task), precompiled, built, FOLDERS.get(task))


class Workload(NamedTuple):
    """A task at one shape. Several may share the workers at once."""

    task: PackedTask
    shape: Shape


class Loaded(NamedTuple):
    """What a measuring worker reports once it has made a workload's inputs."""

    layouts: bytes  # of a workload's inputs, for the compile workers
    peak_bytes: int  # of GPU memory, while one set of inputs and its right answer were made


@dataclass(frozen=True)
class RunSpec:
    """How a run measures. Its task is the one whose variants each machine is asked about."""

    task: PackedTask
    timing: str
    timeout_s: float | None
    libraries: Sequence[str] = ()  # those in the toolchain of any of its jobs


def users_modules() -> dict[str, bytes]:
    """The source of the imported modules that are not installed, by relative path. Another machine may lack them."""
    found = {}
    for name, module in list(sys.modules.items()):
        spec: Any = getattr(module, "__dict__", {}).get("__spec__")
        is_source = spec and spec.name == name and (spec.origin or "").endswith(".py") and os.path.isfile(spec.origin)
        is_given = name.partition(".")[0] in {
            *sys.stdlib_module_names,
            "torch",
            "triton",
            "autotune",
            *BUILT_IN_LIBRARIES,
        }
        if is_source and not is_given and not {"site-packages", "dist-packages"} & {*Path(spec.origin).parts}:
            suffix = "/__init__.py" if spec.submodule_search_locations else ".py"
            found[name.replace(".", "/") + suffix] = Path(spec.origin).read_bytes()
    return found


@dataclass(frozen=True)
class Environment:
    """What a run must know of a machine that measures, which on a cluster is not the one that plans."""

    device: Device
    versions: Mapping[str, str]  # of torch and Triton
    library_versions: Mapping[str, Mapping[str, str]]
    unavailable: Mapping[str, str]  # why, by variant
    gpus: int = 0

    @classmethod
    def here(cls, task: Task, device: Device, libraries: Sequence[str], gpus: int = 0) -> "Environment":
        reasons = {variant.name: why for variant in task.variants if (why := variant.why_unavailable(device))}
        libraries = sorted({*BUILT_IN_LIBRARIES, *libraries})
        return cls(device, versions(), {name: library_versions(name) for name in libraries}, reasons, gpus)

    def toolchain(self, libraries: tuple[str, ...]) -> str:
        theirs = (item for name in libraries for item in self.library_versions.get(name, {}).items())
        return encode_toolchain({**self.versions, **dict(theirs)})

    @property
    def kind(self) -> tuple[str, ...]:
        """Times are ranked together only among environments of one kind."""
        return self.device.key, self.toolchain(tuple(self.library_versions)), *self.unavailable


def _accessors(torch: Any) -> dict[str, _Access]:
    """In the order in which they must be set."""

    def owner(path: str) -> tuple[Any, str]:
        *parents, name = path.split(".")
        return reduce(getattr, parents, torch.backends), name

    def attribute(path: str) -> _Access:
        return lambda: getattr(*owner(path)), lambda value: setattr(*owner(path), value)

    def per_device(get: Callable[..., Any], put: Callable[..., Any], device: str) -> _Access:
        return partial(get, device), partial(put, device)

    def by_name(get: Callable[[], Any], put: Callable[[Any], Any]) -> _Access:
        return lambda: str(get()).removeprefix("torch."), lambda name: put(getattr(torch, name))

    cuda = torch.backends.cuda
    return {
        "dtype": by_name(torch.get_default_dtype, torch.set_default_dtype),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        **{path: attribute(path) for path in _ATTRIBUTES},
        **{n: (getattr(cuda, f"{n}_sdp_enabled"), getattr(cuda, f"enable_{n}_sdp")) for n in _ATTENTION_BACKENDS},
        **{f"{d} cast": per_device(torch.is_autocast_enabled, torch.set_autocast_enabled, d) for d in ("cpu", "cuda")},
        **{
            f"{d} dtype": by_name(*per_device(torch.get_autocast_dtype, torch.set_autocast_dtype, d))
            for d in ("cpu", "cuda")
        },
    }


def read_torch_settings() -> Settings:
    """Empty if this process has not imported torch, and so has changed nothing."""
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    found = {"threads": torch.get_num_threads(), "on_gpu": torch.get_default_device().type == "cuda"}
    for name, (get, _) in _accessors(torch).items():
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = get()
    return found


def apply_torch_settings(settings: Settings, device: Any) -> None:
    """With no device, as in a compile worker, the threads and the default device are left alone."""
    if not settings:
        return
    import torch

    for name, (get, put) in _accessors(torch).items():
        with contextlib.suppress(AttributeError, RuntimeError):
            if name in settings and get() != settings[name]:
                put(settings[name])
    if device is not None:
        torch.set_num_threads(min(settings["threads"], torch.get_num_threads()))  # it may be on a smaller machine
        if settings["on_gpu"]:
            torch.set_default_device(device)
