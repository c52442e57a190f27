"""Saving a launch from inside the program: whole storages, so that views, strides and aliases survive, and its code."""

import bisect
import hashlib
import io
import os
import pickle
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from autotune.capture.folder import CaptureFolder, LaunchFolder, Unreplayable
from autotune.check.memory import checksum_of
from autotune.check.tensors import storage_bytes
from autotune.core.devices import Device
from autotune.launches.knobs import variables_in_force
from autotune.launches.layouts import TensorLayout
from autotune.launches.pickling import PortablePickler

_COPIES = 10  # tuning holds about this many of a launch's tensors at once
_WRITERS = 4
_SHARED_BYTES = 1 << 20
_LEAST_ADDRESS = 1 << 32
_VALUES_READ = 1 << 16
_INSTALLED = re.compile(r"(site|dist)-packages|/lib(64)?/python3")


@dataclass(frozen=True)
class SavedTensor:
    """One of a launch's tensors, as a view of a numbered storage."""

    name: str  # of the first argument that holds it
    storage: int
    layout: TensorLayout


@dataclass(frozen=True)
class Recipe:
    """All of a launch but its tensors' values. `code` is the pickled kernel, with its plans.

    A kept capture holds it as it is, so it is written as plain data, and its fields keep their names.
    """

    path: list[str]
    environment: dict[str, str]
    code: bytes
    arguments: dict[str, bytes]
    tensors: list[SavedTensor]
    on_host: list[bool]  # by storage: pinned memory, which a GPU's kernel may read
    zeroed: list[int]  # the tensors of `reset_to_zero`
    is_moved: bool = False  # it comes from an earlier run

    def write(self, folder: LaunchFolder) -> None:
        folder.recipe.write_bytes(pickle.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: LaunchFolder) -> "Recipe":
        found = pickle.loads(folder.recipe.read_bytes())
        tensors = [SavedTensor(**each | {"layout": TensorLayout(**each["layout"])}) for each in found["tensors"]]
        return cls(**found | {"tensors": tensors})

    def layouts(self, count: int | None = None) -> bytes:
        """Of its first tensors. A call's results come after its arguments."""
        return pickle.dumps(tuple(tensor.layout for tensor in self.tensors[:count]))

    def moved(self, on_cpu: bool) -> "Recipe":
        """Without what belongs to the machine that it ran on: its packages, its tools, and its lack of a GPU."""
        environment = {
            name: value
            for name, value in self.environment.items()
            if not (name.startswith("TRITON_") and os.path.isabs(value)) and (on_cpu or name != "TRITON_INTERPRET")
        }
        environment |= {name: value for name, value in variables_in_force().items() if os.path.isabs(value)}
        path = [entry for entry in self.path if not _INSTALLED.search(entry)]
        return replace(self, path=path, environment=environment, is_moved=True)


class Snapshot:
    """A launch's tensors, each listed once however many arguments hold it.

    by_value: its hooks and classes are to be of use where the program is not.
    """

    def __init__(self, arguments: Mapping[str, Any], on_gpu: bool, by_value: bool = False) -> None:
        self._on_gpu, self._by_value = on_gpu, by_value
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._numbers: dict[tuple[int, TensorLayout], int] = {}
        self._live: list[torch.Tensor] = []
        self.tensors: list[SavedTensor] = []
        self._arguments = arguments
        self._pickled = {name: self._pickle(name, value) for name, value in arguments.items()}

    def _pickle(self, name: str, value: Any) -> bytes:
        if hasattr(value, "data_ptr") and not isinstance(getattr(value, "base", value), torch.Tensor):
            raise Unreplayable(f"its argument {name} is a {type(value).__name__}, not a torch tensor")
        return self._dumps(value, lambda each: self._number_of(name, each) if torch.is_tensor(each) else None)

    def _dumps(self, value: Any, number_of: Callable[[Any], int | None]) -> bytes:
        """Kernels travel as their source, so that no worker has to import the program or its libraries."""
        if self._by_value:
            with suppress(Exception):  # a hook may use something that can only be imported
                PortablePickler(buffer := io.BytesIO(), True, number_of).dump(value)
                return buffer.getvalue()
        PortablePickler(buffer := io.BytesIO(), False, number_of).dump(value)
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

    def require_no_addresses(self) -> None:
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
        moved_by = "" if folder.wanted.keep else ", which TMPDIR moves"
        limits = {
            f"a tenth of the memory of {device}": memory / _COPIES,
            f"what is left of the {keep_gb:g} GB that --keep-gb allows": keep_gb * 1e9 - folder.kept_bytes(),
            f"half of the free space in {folder.path.parent}{moved_by}": shutil.disk_usage(folder.path).free / 2,
        }
        for what, limit in limits.items():
            if needed > limit:
                raise Unreplayable(f"it is too large to keep: its {needed / 1e9:.3g} GB are more than {what}")

    def number_of(self, tensor: torch.Tensor) -> int:
        return self._number_of("", tensor)

    def write_recipe(
        self, folder: LaunchFolder, code: Any, zeroed: Sequence[str] = (), results: Sequence[torch.Tensor] = (),
        environment: Mapping[str, str] | None = None,
    ) -> Recipe:  # fmt: skip
        """results: a call's. Each is given a place after the arguments, with no values."""
        dense = (TensorLayout.of(torch.empty(each.shape, dtype=each.dtype, device="meta")) for each in results)
        places = [SavedTensor("the result", *pair) for pair in enumerate(dense, len(self._storages))]
        recipe = Recipe(
            [os.path.abspath(entry) for entry in sys.path],
            {**(environment or {}), **variables_in_force()},
            self._dumps(code, lambda value: None),
            self._pickled,
            [*self.tensors, *places],
            [self._on_gpu and storage.device.type == "cpu" for storage in self._storages.values()],
            [
                self._number_of(name, self._arguments[name])
                for name in zeroed
                if torch.is_tensor(self._arguments.get(name))
            ],
        )
        recipe.write(folder)
        return recipe

    def write_storages(self, folder: LaunchFolder, shared_in: CaptureFolder | None = None) -> None:
        """shared_in: large ones that have been written there before are only linked to."""

        def write(number: int, tensor: torch.Tensor) -> None:
            data, path, shared = storage_bytes(tensor), folder.storage(number), None
            if shared_in and len(data) >= _SHARED_BYTES:
                sums = checksum_of(data).cpu().numpy().data
                shared = shared_in.shared_storage(f"{len(data)}-{hashlib.sha256(sums).hexdigest()}")
                with suppress(OSError):
                    return os.link(shared, path)
            folder.save_storage(number, data.cpu().numpy().data)
            if shared:
                with suppress(OSError):
                    os.link(path, shared)

        one_of_each = {saved.storage: tensor for saved, tensor in zip(self.tensors, self._live, strict=True)}
        with ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(write, one_of_each, one_of_each.values()))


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
