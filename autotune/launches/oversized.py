"""Refusing a kernel that needs too much shared memory before LLVM sees it. Such kernels are the slowest to compile."""

import contextlib
import math
import os
import re
from typing import Any
from unittest import mock

from autotune.launches.compile_cache import Stage, wrap_stage

_NOTE = "autotune.shared"  # in the kernel's folder of Triton's cache, which has nothing else to show for a refusal
_BUFFER = re.compile(r"ttg\.local_alloc.*-> !ttg\.memdesc<((?:\d+x)+)[a-z]+(\d+)")
_WORTH_ASKING = 0.5  # of the limit, in declared buffers. Asking costs a twentieth of a compile.
_ALLOCATIONS = {"cuda": ("nvidia", "add_allocate_shared_memory_nv"), "hip": ("amd", "add_allocate_shared_memory")}


class _Allocated(Exception):
    """Ends a stage once its allocation pass has run."""


def refuse_oversized(target: Any, most_bytes: int) -> None:
    """From now on, with the error that loading the kernel would raise. Kernels that fit are compiled as ever."""
    from triton._C import libtriton
    from triton.runtime.cache import FileCacheManager, get_cache_manager
    from triton.runtime.errors import OutOfResources

    vendor, name = _ALLOCATIONS[target.backend]
    passes = getattr(libtriton, vendor).passes.ttgpuir
    add_allocation, get_group = getattr(passes, name), FileCacheManager.get_group

    def shared_bytes(lower: Stage, text: str, context: Any, metadata: dict[str, Any]) -> int:
        """Triton's own passes up to its allocation, on a copy."""

        def allocate_and_stop(manager: Any, *args: Any, **kwargs: Any) -> None:
            add_allocation(manager, *args, **kwargs)
            manager.run(copy, "allocate")
            raise _Allocated

        with os.fdopen(os.memfd_create("ttgir"), "w") as file:
            print(text, file=file, flush=True)
            copy = libtriton.ir.parse_mlir_module(f"/proc/self/fd/{file.fileno()}", context)
        copy.context = context
        with contextlib.suppress(_Allocated), mock.patch.object(passes, name, allocate_and_stop):
            lower(copy, dict(metadata))
        return copy.get_int_attr("ttg.shared")

    def require_fit(needed: int) -> None:
        if needed > most_bytes:
            raise OutOfResources(needed, most_bytes, "shared memory")

    def lower_if_it_fits(lower: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        if _declared_bytes(text := str(module)) > _WORTH_ASKING * most_bytes:
            needed = 0
            with contextlib.suppress(Exception):  # the stage itself meets the same error, and reports it
                needed = shared_bytes(lower, text, module.context, metadata) or 0
            if needed > most_bytes:
                get_cache_manager(metadata["hash"]).put(str(needed), _NOTE)
            require_fit(needed)
        return lower(module, metadata)

    def get_unless_refused(self: Any, filename: str) -> Any:
        if not (found := get_group(self, filename)) and (note := self.get_file(_NOTE)):
            with open(note) as file:
                require_fit(int(file.read()))
        return found

    wrap_stage(target, "llir", lower_if_it_fits)
    FileCacheManager.get_group = get_unless_refused


def _declared_bytes(ttgir: str) -> int:
    return sum(math.prod(map(int, dims[:-1].split("x"))) * int(bits) // 8 for dims, bits in _BUFFER.findall(ttgir))
