"""aiter on a stand-in GPU that really runs a file, on CPU tensors. Its Triton code is real if it is at hand."""

import importlib
import logging
from collections.abc import Callable, Collection, Hashable
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from autotune.core.devices import Device
from autotune.emulator.errors import Fault, Unsupported
from autotune.kernels.mxfp4_format import shuffle_weights
from autotune.launches.standin.sample import Sample
from autotune.launches.standin.trace import TRACE, DeviceFunction, Unknown
from autotune.leaderboard.aiter_cpu.assembly import AssemblyCalls
from autotune.leaderboard.aiter_cpu.decode import CompiledDecode
from autotune.leaderboard.aiter_cpu.gemm import CompiledGemms
from autotune.leaderboard.aiter_cpu.plans import DecodePlanner
from autotune.leaderboard.aiter_cpu.quant import INSTEAD_OF_TRITON, QUANTISERS, QuantType
from autotune.leaderboard.standin_aiter import StandInAiter
from autotune.spaces.aiter_files import AITER_CHECKOUT, FAMILIES, aiter_folder
from autotune.spaces.launch import ceil_div

# These write into their arguments, and a CUDA graph repeats them.
_LAUNCHES = """gemm_a4w4_asm gemm_a4w4_blockscale gemm_a4w4_blockscale_tune get_mla_metadata_v1 mla_reduce_v1
    mla_decode_stage1_asm_fwd static_per_tensor_quant dynamic_per_tensor_quant dynamic_per_group_scaled_quant_fp4
    static_per_tensor_quant_fp8_i8 dynamic_per_tensor_quant_fp8_i8"""


class _MissingFunction(DeviceFunction):
    """A file may import it, and find members in it. A call is refused."""

    def __init__(self, name: str, member: Callable[[str], Any], refuse: Callable[[], Any]) -> None:
        super().__init__(name, member=member)
        self._refuse = refuse

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Unknown:
        return self._refuse()


class _ReplacingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, members: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._members = members

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(self._members)


class RunningAiter(StandInAiter):
    """A torch model answers the original file's calls of assembly, and the emulator those that a candidate changes.

    failure: why a call since `start` could not be run, or faulted. It is kept since the file may catch it.
    """

    def __init__(self, folder: Path, device: Device) -> None:
        self.assembly = AssemblyCalls(_kernels_folder(folder, device))
        self.failure: Exception | None = None
        super().__init__(folder, device)
        functions: dict[str, Any] = {**QUANTISERS, **INSTEAD_OF_TRITON["aiter.ops.triton.quant.quant"]}
        functions |= {"gemm_a4w4": self._gemm_a4w4, "shuffle_weight": _shuffle_weight}
        for part in (
            CompiledGemms(self.assembly),
            CompiledDecode(self.assembly),
            DecodePlanner(self.assembly, device.cus),
        ):
            functions |= {name: getattr(part, name) for name in vars(type(part)) if not name.startswith("_")}
        for name, function in functions.items():
            self._known[name] = self._served(name, function)
        for name in (family.function + end for family in FAMILIES for end in ("", "_")):
            self._known.pop(name, None)
        self._known |= {"QuantType": QuantType, "logger": logging.getLogger("aiter")}

    def start(self, sample: Sample, deadline: float, known_calls: Collection[Hashable] | None) -> None:
        """known_calls: the original's `calls`, or None for the original itself."""
        self.assembly.start(sample, deadline, known_calls)
        self.failure = None

    def stop(self) -> None:
        """Before a file is loaded, since it may warm up on shapes of its own."""
        self.assembly.is_on = False

    @property
    def calls(self) -> frozenset[Hashable]:
        return frozenset(self.assembly.calls)

    @property
    def emulated(self) -> bool:
        return self.assembly.emulated

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_at_hand and name in INSTEAD_OF_TRITON and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _ReplacingLoader(name, str(spec.origin), self._replacements(name))
            return spec
        return None if self._is_at_hand and name == "aiter.mla" else super().find_spec(name, path, target)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(self._replacements(module.__name__))

    def _replacements(self, module: str) -> dict[str, Any]:
        return {name: self._served(name, function) for name, function in INSTEAD_OF_TRITON.get(module, {}).items()}

    def _served(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._noting(partial(_launch, function) if name in _LAUNCHES.split() else function)

    def _function(self, name: str) -> Any:
        def refuse() -> None:
            advice = "" if self._is_at_hand else f"; if it is Triton, set {AITER_CHECKOUT} to a checkout of aiter"
            raise Unsupported(f"aiter's {name} does not run on the CPU{advice}")

        return self._known.get(name) or _MissingFunction(name, self._function, self._noting(refuse))

    def _noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except (Fault, Unsupported, TimeoutError) as error:
                self.failure = self.failure or error
                raise

        return noted

    def _gemm_a4w4(
        self, A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, bias: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16, alpha: float = 1.0, beta: float = 0.0, bpreshuffle: bool = True,
    ) -> Tensor:  # fmt: skip
        """aiter's own needs pandas, and a module that it compiles."""
        rows = A.flatten(0, -2)
        out = torch.empty((ceil_div(len(rows), 32) * 32, len(B)), dtype=dtype, device=A.device)
        look_up = importlib.import_module("aiter.ops.gemm_op_a4w4").get_GEMM_config  # a file may replace it
        tuned = look_up(len(rows), len(B), 2 * rows.shape[1]) or {}
        name, split = tuned.get("kernelName", ""), int(tuned.get("splitK") or 0)
        if tuned and "_ZN" not in name:
            self._known["gemm_a4w4_blockscale"](rows, B, A_scale, B_scale, out, split, name)
        else:
            self._known["gemm_a4w4_asm"](rows, B, A_scale, B_scale, out, name, bias, alpha, beta, bpreshuffle, split)
        return out[: len(rows)].view(*A.shape[:-1], len(B))


def _launch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def on_the_cpu() -> Any:
        with torch._C.DisableTorchFunction():  # in here, tensors need not pass for a GPU's
            return function(*args, **kwargs)

    return TRACE.now_and_on_replay(on_the_cpu)


def _kernels_folder(folder: Path, device: Device) -> Path | None:
    """`folder` may be a private copy of just the package. An installed aiter has its kernels in `aiter_meta`."""
    roots = [package.parent for package in (folder, aiter_folder()) if package]
    found = (root / inside / "hsa" / device.arch for root in roots for inside in ("", "aiter_meta"))
    return next((path for path in found if path.is_dir() and device.arch == "gfx950"), None)


def _shuffle_weight(x: Tensor, layout: tuple[int, int] = (16, 16)) -> Tensor:
    if tuple(layout) != (16, 16) or x.itemsize != 1 or x.dim() != 2:
        raise Unsupported(f"that layout of shuffle_weight needs {AITER_CHECKOUT} set to a checkout of aiter")
    return shuffle_weights(x.view(torch.uint8)).view(x.dtype)
