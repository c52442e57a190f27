"""A stand-in for Triton's GPU driver: kernels compile for any target, and launches are recorded instead of made."""

import contextlib
import hashlib
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autotune.core.devices import Device
from autotune.launches.compile_cache import build_launcher, reuse_machine_code, settings_in
from autotune.launches.launch import Launch
from autotune.launches.oversized import refuse_oversized
from autotune.launches.standin.trace import TRACE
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
_NO_KNOWN_LIMIT = 2**30  # leaves the verdict to the real device


def assembly(launch: Launch) -> str:
    """Of a launch that reached the driver. Empty for an NVIDIA target."""
    from triton.runtime.cache import get_cache_manager

    folder = Path(get_cache_manager(launch.compiled.hash).cache_dir)
    return "".join(path.read_text() for path in folder.glob("*.amdgcn"))


def resources(launch: Launch) -> Resources:
    text, metadata = assembly(launch), launch.compiled
    found = (re.search(rf"{name}: +(\d+)", text) for name in (".vgpr_count", ".vgpr_spill_count", "; Occupancy"))
    registers, spills, occupancy = (int(match[1]) if match else None for match in found)
    if occupancy and metadata.shared:
        # The compiler's figure counts registers only: Triton asks for LDS at launch. A CU has four SIMDs.
        workgroups = _SHARED_BYTES.get(metadata.target.arch, _NO_KNOWN_LIMIT) // metadata.shared
        occupancy = min(occupancy, max(1, workgroups * metadata.num_warps // 4))
    return Resources(metadata.name, metadata.shared, registers, spills, occupancy)


class StandInDriver:
    """Has the methods that Triton calls on its driver, and on the driver's `utils`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.utils = self

    def install(self) -> "StandInDriver":
        import triton

        triton.runtime.driver.set_active(self)
        return self

    def warm_up(self) -> None:
        """What any first compile would do, while the first inputs are still being made."""
        with contextlib.suppress(Exception):  # a compile meets the same error, and reports it
            importlib.import_module("triton.compiler").make_backend(self.get_current_target()).hash()
            importlib.import_module("triton.compiler.code_generator")

    def cheapen_compiles(self) -> None:
        with contextlib.suppress(ImportError):
            reuse_machine_code(self.get_current_target())
        with contextlib.suppress(ImportError, AttributeError):  # with other passes, loading still refuses them
            refuse_oversized(self.get_current_target(), self.get_device_properties(0)["max_shared_mem"])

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

    def load_binary(self, name: str, binary: bytes, *args: Any) -> tuple[Any, ...]:
        return object(), hashlib.sha256(binary).hexdigest(), 0, 0, 1024  # module, function, registers, spills, threads

    def unload_module(self, module: Any) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        if self.device.present:
            build_launcher(self.device.backend, source, metadata)
        names = source.fn.arg_names
        options = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim")
        constants = {name: getattr(metadata, name) for name in options if hasattr(metadata, name)}
        constants |= {names[path[0]]: getattr(value, "value", value) for path, value in source.constants.items()}

        settings = settings_in(metadata._asdict())
        variable = [n for n in range(len(names)) if (n,) not in source.constants]

        def launch(*args: Any) -> None:
            TRACE.compiled.append(Launch(metadata.name, (), constants | {"grid": args[:3]}, compiled=metadata))
            # The machine code, whose digest stands in for the function's handle, has all that the constants change.
            TRACE.note(settings, args[:3], args[4], [args[len(args) - len(names) + n] for n in variable])

        return launch
