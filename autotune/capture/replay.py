"""Inside a worker: a saved launch, made again with any of its configs."""

import itertools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import torch

from autotune.capture.draws import draw_into
from autotune.capture.folder import Consensus, Draw, LaunchFolder
from autotune.capture.plans import Plan
from autotune.capture.snapshot import Recipe, SavedTensor
from autotune.capture.space import plan_key
from autotune.check.tensors import as_bits
from autotune.core.devices import CPU
from autotune.launches.knobs import use_variables
from autotune.launches.layouts import TensorLayout
from autotune.launches.pickling import load_portable
from autotune.records import Config

Tensors = Sequence[torch.Tensor]
_READERS = 4


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits, signed whatever their width, so that POISON is one number."""
    return tensor.view(torch.int8) if tensor.dtype.itemsize == 1 else as_bits(tensor)


def has_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(as_integers(a), as_integers(b))


POISON = -1  # all bits set, which is NaN in the floating-point formats


class Replay:
    """Loads a launch's kernel and tensors from its folder, and launches it with a config."""

    def __init__(self, folder: LaunchFolder) -> None:
        self._folder = folder
        captured = folder.captured()
        assert captured
        self.captured, self._free_options = captured, captured.free_options
        self.recipe = Recipe.read(folder)
        use_variables(self.recipe.environment)
        sys.path += [entry for entry in self.recipe.path if entry not in sys.path]
        self._load_code()

    def _load_code(self) -> None:
        self._kernel, self._plans = self._load(self.recipe.code)

    def _load(self, pickled: bytes, tensors: Tensors = ()) -> Any:
        return load_portable(pickled, tensors, on_gpu=self.captured.device != CPU)

    def load_storages(self, device: torch.device) -> list[torch.Tensor]:
        """As they were before the launch."""

        def load(number: int, on_host: bool) -> torch.Tensor:
            path = self._folder.storage(number)
            data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
            return data.pin_memory() if on_host else data.to(device, copy=True)

        with ThreadPoolExecutor(_READERS) as readers:  # most of the time goes to mapping the files' pages
            storages = list(readers.map(load, itertools.count(), self.recipe.on_host))
        for number in self.recipe.zeroed:
            view(self.recipe.tensors[number], storages).zero_()
        return storages

    def saved_tensors(self, whole_storages: Sequence[int]) -> list[SavedTensor]:
        """The launch's own, and then one for each of these storages, in the dtype of the first tensor on it."""
        tensors = list(self.recipe.tensors)
        for storage in whole_storages:
            first = next(tensor for tensor in tensors if tensor.storage == storage)
            dtype, size = first.layout.dtype, first.layout.storage_bytes
            tensors.append(
                SavedTensor(first.name, storage, TensorLayout(dtype, (size // dtype.itemsize,), (1,), 0, size))
            )
        return tensors

    def draw(self, tensors: Tensors, draw: Draw) -> None:
        for number, saved in enumerate(self.recipe.tensors):
            if number not in (*draw.kept, *self.recipe.zeroed):
                draw_into(saved.name, tensors[number], draw, seed=number)

    def make_inputs(self, consensus: Consensus, device: torch.device) -> tuple[torch.Tensor, ...]:
        storages = self.load_storages(device)
        tensors = tuple(view(saved, storages) for saved in self.saved_tensors(consensus.whole_storages))
        if consensus.draw:
            self.draw(tensors, consensus.draw)
        if consensus.unread:
            # The program's buffer may hold the right answer from an earlier call, which would hide a missing store.
            saved = [storage.clone() for storage in storages]
            for number in consensus.unread:
                as_integers(tensors[number]).fill_(POISON)
            self.bind(consensus.reference, device)(*tensors)
            written = [as_integers(tensors[number]) != POISON for number in consensus.unread]
            for storage, contents in zip(storages, saved, strict=True):
                storage.copy_(contents)
            for number, where in zip(consensus.unread, written, strict=True):
                as_integers(tensors[number]).masked_fill_(where, POISON)
        return tensors

    @cached_property
    def _constant_arguments(self) -> dict[str, Any]:
        holders = {tensor.name for tensor in self.recipe.tensors}
        found = {}
        for name in self.recipe.arguments.keys() - holders:
            try:
                found[name] = self._load(self.recipe.arguments[name])
            except IndexError:  # it holds a tensor that an earlier argument holds too
                continue
        return found | dict(self.captured.drawn)

    def _arguments(self, tensors: Tensors) -> dict[str, Any]:
        constant = self._constant_arguments
        return {
            n: constant[n] if n in constant else self._load(data, tensors) for n, data in self.recipe.arguments.items()
        }

    def bind(self, config: Config, device: torch.device) -> Callable[..., None]:
        import triton

        # Kernels that make tensor descriptors ask for scratch memory.
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        plan = Plan(*self._plans[plan_key(config, self._free_options)])
        constants = {name: value for name, value in plan.constants.items() if name not in self._free_options}
        constants |= {name: config[name] for name in self._free_options if name in config}
        return partial(self._launch, plan, constants)

    def _launch(self, plan: Plan, constants: dict[str, Any], *tensors: torch.Tensor) -> None:
        use_variables(self.recipe.environment)
        arguments = self._arguments(tensors) | constants
        if plan.pre_hook:
            plan.pre_hook(arguments | {"grid": plan.grid, "warmup": False})
        self._kernel.run(**arguments, grid=plan.grid, warmup=False)


def view(saved: SavedTensor, storages: Tensors) -> torch.Tensor:
    layout, storage = saved.layout, storages[saved.storage]
    empty = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return empty.set_(storage.untyped_storage(), layout.offset, layout.size, layout.stride)
