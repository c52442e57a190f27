"""LLVM's disassembler, which decodes the instructions."""

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from autotune.emulator.errors import Unsupported

_TESTED_VERSION = 22


def _candidates() -> list[Path]:
    folders = [Path(folder) for folder in os.get_exec_path()]
    folders.append(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm/bin"))
    if (triton := find_spec("triton")) and triton.origin:
        folders.append(Path(triton.origin).parent / "backends/amd/llvm/bin")
    found = [path for folder in folders for path in sorted(folder.glob("llvm-objdump*"), reverse=True)]
    named = [path for path in found if re.fullmatch(r"llvm-objdump(-\d+)?", path.name)]
    return sorted(named, key=lambda path: not path.name.endswith(f"-{_TESTED_VERSION}"))


@cache
def find_objdump() -> Path | None:
    """One that knows gfx950."""
    for path in _candidates():
        with suppress(OSError):
            listed = subprocess.run([path, "--triple=amdgcn-amd-amdhsa", "--mcpu=help"], capture_output=True)
            if b"gfx950" in listed.stdout + listed.stderr:
                return path
    return None


def disassemble(elf: bytes) -> str:
    if not (objdump := find_objdump()):
        raise Unsupported(
            "the gfx950 emulator needs an llvm-objdump that knows gfx950: "
            f"`apt install llvm-{_TESTED_VERSION}`, or `conda install -c conda-forge llvm-tools`"
        )
    with tempfile.NamedTemporaryFile() as file:
        file.write(elf)
        file.flush()
        return subprocess.check_output([objdump, "-d", "--mcpu=gfx950", file.name], text=True)
