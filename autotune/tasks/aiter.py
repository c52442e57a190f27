"""AMD's aiter as a library of our variants. It may be a checkout, and can't be imported without ROCm."""

import os
import sys
from pathlib import Path

from autotune.core.devices import Device
from autotune.core.toolchain import RELEASE, short_hash
from autotune.spaces.aiter_files import AITER_CHECKOUT, aiter_folder
from autotune.tasks.entry import Entry
from autotune.tasks.library import Library

_TRITON_OPS = ("gemm/basic/gemm_a*fp4", "quant/quant")


class _AiterLibrary(Library):
    """It is known by the sources that our variants call, since a checkout has no version."""

    launches_triton = True  # its assembly kernels too are called beside Triton ones

    def versions(self) -> dict[str, str]:
        folder = aiter_folder()
        if folder is None:
            return {}
        # A checkout has no version number, so hash the sources that our variants call.
        patterns = ["mla.py", "ops/attention.py", "ops/gemm_op_a4w4.py"]
        patterns += [f"ops/triton/{kernels}{name}.py" for kernels in ("", "_triton_kernels/") for name in _TRITON_OPS]
        files = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        stamp = folder / "_version.py"  # written by an install
        release = {self.name + RELEASE: short_hash(stamp.read_bytes())} if stamp.exists() else {}
        return {self.name: short_hash(b"".join(path.read_bytes() for path in files))} | release

    def folder(self) -> Path | None:
        return aiter_folder()

    def locate(self) -> None:
        if os.environ.get(AITER_CHECKOUT) and (folder := aiter_folder()):
            sys.path.insert(0, str(folder.parent))

    def stand_in(self, device: Device) -> None:
        if folder := aiter_folder():
            Entry("aiter_standin", "mount_aiter")(folder, device.arch, device.cus)

    def preload(self) -> None:
        if aiter_folder():
            super().preload()


library = _AiterLibrary("aiter")
