"""HIP kernels on the emulator: compiled by clang, and linked with the device libraries that Triton brings."""

import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import triton

from autotune.emulator.code_object import load_code
from autotune.emulator.driver import active_machine

CLANG = ["clang-22", "-x", "hip", "--offload-arch=gfx950", "-nogpulib", "--rocm-path=/usr", "-O3", "-std=c++17"]
CLANG += ["-D__HIP_PLATFORM_AMD__", "-D__AMDGCN_WAVEFRONT_SIZE=64"]


@cache
def _compiled(source: str) -> bytes:
    command = [*CLANG, "--cuda-device-only", "--no-gpu-bundle-output"]
    for name in ("ocml", "ockl"):
        library = Path(triton.__file__).parent / f"backends/amd/lib/{name}.bc"
        command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(library)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.hip").write_text(source)
        subprocess.run([*command, "kernels.hip", "-o", "kernels.co"], cwd=folder, check=True)
        return Path(folder, "kernels.co").read_bytes()


@dataclass(frozen=True)
class HipSource:
    text: str
    tensors: Sequence[torch.Tensor]  # all that its kernels may touch
    dynamic_lds_bytes: int = 0

    def launch(self, name: str, blocks: int, threads: int, formats: str, *values: float) -> None:
        """`formats` has a letter of the `struct` module for each value."""
        code, grid = load_code(_compiled(self.text), name), (blocks, 1, 1)
        packed = [struct.pack(f"<{form}", value) for form, value in zip(formats, values, strict=True)]
        kernarg = code.pack_arguments(packed, grid, threads)
        active_machine().launch(code, grid, threads, kernarg, self.tensors, self.dynamic_lds_bytes)
