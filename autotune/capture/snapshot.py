"""Saving a launch from inside the program: whole storages, so that views, strides and aliases survive, and its code."""

import ast
import bisect
import inspect
import io
import linecache
import os
import pickle
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from autotune.capture.folder import CaptureFolder, LaunchFolder
from autotune.capture.launch import Unreplayable
from autotune.check.tensors import storage_bytes
from autotune.core.devices import Device
from autotune.launches.layouts import TensorLayout
from autotune.tasks.load import register_source
from autotune.workers.transport import JIT_OPTIONS

_COPIES = 10  # tuning holds about this many of a launch's tensors at once
_WRITERS = 4
_LEAST_ADDRESS = 1 << 32
_VALUES_READ = 1 << 16
_COLLECTIVE = re.compile(r"""shmem|multimem|symm_mem|scope\s*=\s*["']sys""")


@dataclass(frozen=True)
class SavedTensor:
    name: str  # of the first argument that holds it
    storage: int
    layout: TensorLayout


@dataclass(frozen=True)
class Recipe:
    """All of a launch but its tensors' values. `code` is the pickled kernel, with its plans."""

    path: list[str]
    environment: dict[str, str]
    code: bytes
    arguments: bytes
    tensors: list[SavedTensor]
    on_host: list[bool]  # by storage: pinned memory, which a GPU's kernel may read
    zeroed: list[int]  # the tensors of `reset_to_zero`


class _Pickler(cloudpickle.Pickler):
    """Kernels travel as their source, so that no worker has to import the program or its libraries."""

    def reducer_override(self, value: Any) -> Any:
        if not _is_jit(value):
            return super().reducer_override(value)
        function = value.fn
        if function.__module__.startswith("triton."):
            return getattr, (sys.modules[function.__module__], function.__name__)
        filename = function.__code__.co_filename
        stated = getattr(value, "kwargs", None) or vars(value)
        options = {name: stated[name] for name in JIT_OPTIONS if name in stated}
        source = "".join(linecache.getlines(filename, function.__globals__))
        arguments = type(value), function, source, options
        return _jit_again, arguments, _scope_of(function), None, None, _restore_scope


def _is_jit(value: Any) -> bool:
    return any(cls.__name__ in ("JITCallable", "JITFunction", "InterpretedFunction") for cls in type(value).__mro__)


def _scope_of(function: Any) -> dict[str, Any]:
    """Triton reads names that Python's own bytecode never does, such as those in annotations."""
    source = inspect.getsource(function)
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    used = {
        node.id for part in [definition.args, *definition.body] for node in ast.walk(part) if isinstance(node, ast.Name)
    }
    names = used - {*function.__code__.co_varnames, *function.__code__.co_cellvars, *function.__code__.co_freevars}
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _jit_again(cls: type, function: Any, source: str, options: dict[str, Any]) -> Any:
    import triton.language

    register_source(function.__code__.co_filename, source)
    function.__globals__.setdefault("tl", triton.language)  # the interpreter looks for it there
    return cls(function, **options)


def _restore_scope(kernel: Any, scope: dict[str, Any]) -> None:
    kernel.fn.__globals__.update(scope)


class Snapshot:
    """A launch's tensors, each listed once however many arguments hold it."""

    def __init__(self, arguments: Mapping[str, Any], on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._numbers: dict[tuple[int, TensorLayout], int] = {}
        self._live: list[torch.Tensor] = []
        self.tensors: list[SavedTensor] = []
        self._arguments = arguments
        self._pickled = {name: self._pickle(name, value) for name, value in arguments.items()}

    def _pickle(self, name: str, value: Any) -> bytes:
        if hasattr(value, "data_ptr") and not isinstance(getattr(value, "base", value), torch.Tensor):
            raise Unreplayable(f"its argument {name} is a {type(value).__name__}, not a torch tensor")
        number_of = self._number_of

        class Numbering(_Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return number_of(name, value) if isinstance(value, torch.Tensor) else None

        Numbering(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()

    def _number_of(self, name: str, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        self._storages.setdefault(storage.data_ptr(), storage)
        saved = list(self._storages).index(storage.data_ptr()), TensorLayout.of(tensor)
        if saved not in self._numbers:
            self._numbers[saved] = len(self.tensors)
            self.tensors.append(SavedTensor(name, *saved))
            self._live.append(tensor)
        return self._numbers[saved]

    @property
    def layouts(self) -> bytes:
        return pickle.dumps(tuple(tensor.layout for tensor in self.tensors))

    def require_replayable(self, jit_function: Any) -> None:
        if any(_COLLECTIVE.search(source) for source in _sources(jit_function, set())):
            raise Unreplayable("it is a collective: it talks to other GPUs")
        tables = {
            saved.name: tensor.detach().flatten()[:_VALUES_READ].view(torch.int64).tolist()
            for saved, tensor in zip(self.tensors, self._live, strict=True)
            if tensor.dtype in (torch.int64, torch.uint64)
        }
        scalars = {name: [value] for name, value in self._arguments.items() if type(value) is int}
        for name, values in (tables | scalars).items():
            if _are_addresses(values):
                raise Unreplayable(f"its argument {name} holds addresses, and what they point to is not known")

    def require_room(self, folder: CaptureFolder, device: Device, keep_gb: float) -> None:
        needed = sum(storage.nbytes() for storage in self._storages.values())
        memory = device.memory_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limits = {
            f"a tenth of the memory of {device}": memory / _COPIES,
            f"what is left of the {keep_gb:g} GB that --keep-gb allows": keep_gb * 1e9 - folder.kept_bytes(),
            f"half of the free space in {folder.path.parent}, which TMPDIR moves": shutil.disk_usage(folder.path).free
            / 2,
        }
        for what, limit in limits.items():
            if needed > limit:
                raise Unreplayable(f"it is too large to keep: its {needed / 1e9:.3g} GB are more than {what}")

    def write_recipe(self, folder: LaunchFolder, jit_function: Any, plans: Any, zeroed: Sequence[str]) -> None:
        _Pickler(code := io.BytesIO()).dump((jit_function, plans))
        recipe = Recipe(
            [os.path.abspath(entry) for entry in sys.path],
            {name: value for name, value in os.environ.items() if name.startswith(("TRITON_", "AMDGCN_"))},
            code.getvalue(),
            pickle.dumps(self._pickled),
            self.tensors,
            [self._on_gpu and storage.device.type == "cpu" for storage in self._storages.values()],
            [
                self._number_of(name, self._arguments[name])
                for name in zeroed
                if torch.is_tensor(self._arguments.get(name))
            ],
        )
        folder.recipe.write_bytes(pickle.dumps(recipe))

    def write_storages(self, folder: LaunchFolder) -> None:
        def write(number: int, tensor: torch.Tensor) -> None:
            folder.storage(number).write_bytes(storage_bytes(tensor).cpu().numpy().data)

        one_of_each = {saved.storage: tensor for saved, tensor in zip(self.tensors, self._live, strict=True)}
        with ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(write, one_of_each, one_of_each.values()))


def _sources(kernel: Any, seen: set[int]) -> Iterator[str]:
    seen.add(id(kernel))
    yield inspect.getsource(kernel.fn)
    for callee in _scope_of(kernel.fn).values():
        if _is_jit(callee) and id(callee) not in seen:
            yield from _sources(callee, seen)


def _are_addresses(values: Sequence[int]) -> bool:
    """GPU memory too has its place in the process's map. Seeds and hashes are as large, but hardly ever fall in it."""
    large = [value for value in values if value >= _LEAST_ADDRESS]
    if not large:
        return False
    edges = [
        int(edge, 16)
        for line in Path("/proc/self/maps").read_text().splitlines()
        for edge in line.split()[0].split("-")
    ]
    return 2 * sum(bisect.bisect_right(edges, value) % 2 for value in large) >= len(large)
