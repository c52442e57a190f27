"""A stand-in for Triton's GPU driver: kernels compile for any target, and launches are recorded instead of made."""

import contextlib
import hashlib
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from autotune.core.devices import Device
from autotune.launches.shared_compiles import claim, letting_go
from autotune.records import Resources

# The most shared memory (LDS) that one workgroup can have.
_SHARED_BYTES = {
    "gfx950": 163840,
    "gfx942": 65536,
    "gfx90a": 65536,
    "sm80": 166912,
    "sm86": 101376,
    "sm89": 101376,
    "sm90": 232448,
    "sm100": 232448,
    "sm120": 101376,
}
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like")
_NO_KNOWN_LIMIT = 2**30  # leaves the verdict to the real device


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    constants: dict[str, Any]  # the constexprs and compile options that reached the compiler
    metadata: Any

    @property
    def assembly(self) -> str:
        """Empty for an NVIDIA target."""
        from triton.runtime.cache import get_cache_manager

        folder = Path(get_cache_manager(self.metadata.hash).cache_dir)
        return "".join(path.read_text() for path in folder.glob("*.amdgcn"))

    @property
    def resources(self) -> Resources:
        assembly = self.assembly
        found = (
            re.search(rf"{name}: +(\d+)", assembly) for name in (".vgpr_count", ".vgpr_spill_count", "; Occupancy")
        )
        registers, spills, occupancy = (int(match[1]) if match else None for match in found)
        if occupancy and self.metadata.shared:
            # The compiler's figure counts registers only: Triton asks for LDS at launch. A CU has four SIMDs.
            workgroups = _SHARED_BYTES.get(self.metadata.target.arch, _NO_KNOWN_LIMIT) // self.metadata.shared
            occupancy = min(occupancy, max(1, workgroups * self.metadata.num_warps // 4))
        return Resources(self.metadata.name, self.metadata.shared, registers, spills, occupancy)


@dataclass
class Trace:
    """Everything that one call would have done on the device."""

    launches: list[Launch] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)
    _storages: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def record(self, *event: Any) -> None:
        self.events.append(tree_map(self._describe, event))

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()  # kept, so that its identity is not given to another
        number, _ = self._storages.setdefault(storage._cdata, (len(self._storages), storage))
        layout = (number, value.dtype, tuple(value.shape), value.stride(), value.storage_offset())
        # A table built on the host is an argument like any other.
        return repr(layout if value.is_meta or value.numel() > 4096 else (layout, value.tolist()))

    @property
    def digest(self) -> str:
        """Empty without a Triton launch: such a call may differ in ways that can't be seen from here."""
        return hashlib.sha256(repr(self.events).encode()).hexdigest()[:16] if self.launches else ""


class StandInDriver:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.utils = self
        self.trace = Trace()

    def install(self) -> "StandInDriver":
        import triton

        triton.runtime.driver.set_active(self)
        return self

    def warm_up(self) -> None:
        """What any first compile would do, while the first inputs are still being made."""
        with contextlib.suppress(Exception):  # a compile meets the same error, and reports it
            importlib.import_module("triton.compiler").make_backend(self.get_current_target()).hash()
            importlib.import_module("triton.compiler.code_generator")

    def record(self, call: Callable[..., Any], inputs: tuple[Any, ...]) -> Trace:
        self.trace = Trace()
        self.trace.record(inputs)
        with _CudaIsMeta(), RecordOps(self.trace.record):
            self.trace.record(call(*inputs))
        return self.trace

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        arch = self.device.arch
        if self.device.backend == "hip":
            return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
        return GPUTarget("cuda", int(arch.removeprefix("sm")), 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_device_properties(self, device: int) -> dict[str, int]:
        shared = _SHARED_BYTES.get(self.device.arch, _NO_KNOWN_LIMIT)
        return {"max_shared_mem": shared, "multiprocessor_count": self.device.cus}

    def load_binary(self, *args: Any) -> tuple[Any, ...]:
        return object(), 0, 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: Any) -> None:
        """Nothing was loaded."""

    def _build_real_launcher(self, source: Any, metadata: Any) -> None:
        """Triton 3.6 builds a C stub for each signature. Built here, it is cached for the measuring worker."""
        vendor, cls = ("amd", "HIPLauncher") if self.device.backend == "hip" else ("nvidia", "CudaLauncher")
        with letting_go(), contextlib.suppress(Exception):  # newer versions have no stub, and want the real driver
            if claim(repr(source.signature), wait=False):
                getattr(importlib.import_module(f"triton.backends.{vendor}.driver"), cls)(source, metadata)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        if self.device.present:
            self._build_real_launcher(source, metadata)
        names = source.fn.arg_names
        options = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim")
        constants = {name: getattr(metadata, name) for name in options if hasattr(metadata, name)}
        constants |= {names[path[0]]: getattr(value, "value", value) for path, value in source.constants.items()}

        def launch(*args: Any) -> None:
            self.trace.launches.append(Launch(args[:3], constants, metadata))
            self.trace.record(metadata.hash, args[:3], args[len(args) - len(names) :])

        return launch


class _CudaIsMeta(TorchFunctionMode):
    """Submissions often write device="cuda"."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **kwargs | {"device": "meta"} if str(kwargs.get("device")).startswith("cuda") else kwargs)


class RecordOps(TorchDispatchMode):
    def __init__(self, record: Callable[..., None]) -> None:
        super().__init__()
        self._record = record

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "prims"):
            # On meta tensors a custom op would run its fake body, which launches nothing.
            for key in (torch._C.DispatchKey.CUDA, _COMPOSITE):
                if op.has_kernel_for_dispatch_key(key):
                    with self:
                        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        self._record(str(op), args, kwargs)
        return self.perform(op, args, kwargs)

    def perform(self, op: Any, args: Any, kwargs: Any) -> Any:
        # On meta tensors values don't matter, and torch's own versions of these import sympy, which takes seconds.
        if op._opname in _LIKE and args[0].is_meta and kwargs.get("device") in (None, args[0].device):
            return torch.ops.aten.empty_like.default._op_dk(_COMPOSITE, args[0], **kwargs)
        if op._opname in ("zero_", "fill_") and args[0].is_meta:
            return args[0]
        return op(*args, **kwargs)
