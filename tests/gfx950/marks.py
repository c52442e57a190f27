"""Skips a test where the programs that the emulator calls are missing."""

import shutil
from pathlib import Path

import pytest

from autotune.emulator.llvm import find_objdump

needs_emulator = pytest.mark.skipif(not find_objdump(), reason="needs llvm-objdump (Debian: llvm-22)")
needs_hip_compiler = pytest.mark.skipif(
    not (shutil.which("clang-22") and shutil.which("ld.lld-22") and Path("/usr/include/hip/hip_runtime.h").exists()),
    reason="needs clang 22, its linker and the HIP headers (Debian: clang-22, lld-22, libamdhip64-dev)",
)
