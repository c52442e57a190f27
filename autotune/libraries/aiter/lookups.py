"""aiter's lookups and the ops that call them, found by their names and code. Nothing here knows any one family.

A captured program imports this, so torch is imported only where a worker needs it.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from autotune.core.devices import MI355X, Device
from autotune.serve.calls.interception import find, when_imported

PACKAGE = "aiter"
GEMM_LOOKUP = "get_gemm_config"
_OPS = f"{PACKAGE}.ops.triton."
_ARCH_MODULE = f"{_OPS}utils._triton.arch_info"
_LOOKUP_NAME = re.compile(r"_?get_\w*config\w*")


def has_ops(module_name: str) -> bool:
    return module_name.startswith(_OPS)


def _names_in(code: CodeType) -> set[str]:
    return {
        *code.co_names,
        *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)),
    }


def _lookups_called(function: FunctionType) -> list[str]:
    """Those that it names, under whichever name it has imported them. Each leads to one of `lookups_in`."""
    found = (getattr(function.__globals__.get(name), "__name__", name) for name in _names_in(function.__code__))
    return [name for name in found if _LOOKUP_NAME.fullmatch(name) and name != function.__name__]


def _defined_in(module: ModuleType) -> Iterator[tuple[str, FunctionType]]:
    """Its Python functions, without their caches. Kernels are no such functions."""
    for name, value in list(vars(module).items()):
        is_function = isinstance(value, FunctionType) or hasattr(type(value), "cache_info")
        if is_function and (value.__module__ == module.__name__ or "<locals>" in value.__qualname__):
            function = inspect.unwrap(find(module, full_name := f"{module.__name__}:{name}"))
            if (
                isinstance(function, FunctionType)
                and function.__globals__ is vars(module)
                and function.__name__ == name
            ):
                yield full_name, function


def points_in(module: ModuleType) -> tuple[list[str], list[str]]:
    """The names of its ops and of its lookups.

    A lookup is the function that reads the row, since those around it derive more from it, such as a split's size.
    """
    ops, lookups = [], []
    for name, function in _defined_in(module):
        called = _lookups_called(function)
        if not _LOOKUP_NAME.fullmatch(function.__name__):
            ops += [name] * bool(called and "fake" not in function.__name__)
        elif function.__name__ == GEMM_LOOKUP or not called:
            reads_a_file = any("load" in each for each in _names_in(function.__code__))
            lookups += [name] * (function.__name__ in (GEMM_LOOKUP, "_get_config") or reads_a_file)
    return ops, lookups


@dataclass(frozen=True)
class AiterCopy:
    """The aiter that a program has imported.

    arch: the one whose files it reads. is_mounted: its package's own init has not run, as where there is no ROCm.
    """

    folder: Path
    arch: str | None
    is_mounted: bool

    @classmethod
    def in_use(cls) -> "AiterCopy | None":
        if not any(map(has_ops, list(sys.modules))):
            return None
        package, arch = vars(sys.modules[PACKAGE]), getattr(sys.modules.get(_ARCH_MODULE), "get_arch", lambda: None)()
        return cls(Path(next(iter(package["__path__"]))).resolve(), arch and str(arch), not package.get("__file__"))


@cache
def restore(copy: AiterCopy, device: Device, has_no_gpu: bool) -> None:
    """In a worker: make `import aiter` give what it gave the program. has_no_gpu: it only compiles."""
    from autotune.kernels.aiter_standin import mount_aiter

    if not any(map(has_ops, list(sys.modules))):
        if copy.is_mounted or has_no_gpu:
            mount_aiter(copy.folder, copy.arch or device.arch, device.cus or MI355X.cus)
        else:
            sys.path.insert(0, str(copy.folder.parent))
    if copy.arch not in (None, device.arch):
        _pass_for(copy.arch, device)


def _pass_for(arch: Any, device: Device) -> None:
    """As the program did, to run aiter on another device than that of its files."""
    from autotune.launches.notes import drop_amd_options
    from autotune.launches.standin.driver import StandInDriver

    if device.backend == "cpu":
        StandInDriver(MI355X).install()  # aiter asks Triton's driver as it is imported
    elif device.backend != "hip":
        drop_amd_options()
    when_imported(_ARCH_MODULE.__eq__, lambda module: vars(module).update(_CACHED_ARCH=arch, get_arch=lambda: arch))
