"""Filling Triton's cache sooner: nothing is compiled twice, and one-time work overlaps other waits."""

import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Stage = Callable[[Any, dict[str, Any]], Any]

# Each byte is a lock. It is made as the fork server imports this, so its workers share it, and no other process does.
_LOCKS = os.memfd_create("compiles")
_AFTER_LLVM = {"ptx", "cubin", "amdgcn", "hsaco"}
_compiles_s: list[float] = []


def claim(key: str, wait: bool) -> bool:
    """False if another worker holds it. A worker holds one claim at most, so none can wait for another for ever."""
    _let_go()
    try:
        fcntl.lockf(_LOCKS, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, zlib.crc32(key.encode()))
    except OSError:
        return False
    return True


def _let_go() -> None:
    fcntl.lockf(_LOCKS, fcntl.LOCK_UN)


@contextlib.contextmanager
def letting_go() -> Iterator[None]:
    try:
        yield
    finally:
        _let_go()


def share_compiles() -> None:
    """From now on a kernel that Triton's cache lacks is claimed until it is there. A failed compile must let go."""
    from triton.runtime.cache import FileCacheManager

    get_group = FileCacheManager.get_group

    def get_or_claim(self: Any, filename: str) -> Any:
        if not (found := get_group(self, filename)):
            claim(self.cache_dir, wait=True)
            if found := get_group(self, filename):
                _let_go()
        return found

    FileCacheManager.get_group = get_or_claim
    FileCacheManager.put_group = letting_go()(FileCacheManager.put_group)


def wrap_stage(target: Any, name: str, wrapper: Callable[[Stage, Any, dict[str, Any]], Any]) -> None:
    """From now on that stage of a compile, if it has one, is `wrapper(stage, code, metadata)`."""
    from triton.compiler import make_backend

    backend = type(make_backend(target))
    add_stages = backend.add_stages

    @wraps(add_stages)
    def add_wrapped_stages(self: Any, stages: dict[str, Stage], *args: Any) -> None:
        add_stages(self, stages, *args)
        if name in stages:
            stages[name] = partial(wrapper, stages[name])

    backend.add_stages = add_wrapped_stages


def reuse_machine_code(target: Any) -> None:
    """From now on the same LLVM code is assembled once. Stages and cache modifiers often change none of it."""
    from triton.compiler import make_backend
    from triton.runtime.cache import get_cache_manager, triton_key

    backend = make_backend(target)

    def reused(stage_name: str, stage: Stage, code: str, metadata: dict[str, Any]) -> str | bytes:
        toolchain = f"{triton_key()} {backend.hash()} {stage_name}"
        key = repr((toolchain, code, settings_in(metadata)))
        folder = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if facts := folder.get_file("facts"):
            is_binary, changes = json.loads(Path(facts).read_text())
            if output := folder.get_file("output"):
                metadata.update(changes)
                return Path(output).read_bytes() if is_binary else Path(output).read_text()
        before = dict(metadata)
        folder.put(made := stage(code, metadata), "output")
        changes = {name: value for name, value in metadata.items() if name not in before or value != before[name]}
        folder.put(json.dumps([isinstance(made, bytes), changes], default=vars), "facts")
        return made

    for name in _AFTER_LLVM:
        wrap_stage(target, name, partial(reused, name))


def settings_in(metadata: Mapping[str, Any]) -> str:
    """Of a kernel, all that matters beside its code. The number of stages has gone into that."""
    return repr(sorted(item for item in metadata.items() if item[0] not in ("hash", "num_stages")))


def cache_folder() -> Path:
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME", Path.home()), ".triton"))


def keep_cache_folder() -> None:
    """From now on this process's Triton keeps the cache that it has, whatever the environment comes to say."""
    if triton := sys.modules.get("triton"):  # assigning it would set the variable too
        vars(triton.knobs.cache)["dir"] = os.path.abspath(triton.knobs.cache.dir)


def hash_triton() -> None:
    """Every cache key holds a hash of Triton's own files, which takes a second the first time."""
    with contextlib.suppress(ImportError):  # without Triton, the variants that need it say so
        from triton.runtime.cache import triton_key

        triton_key()


def seconds_compiling() -> float:
    """That this process has spent on kernels which the cache lacked, since the first time that it was asked."""
    knobs = getattr(sys.modules.get("triton"), "knobs", None)
    if knobs and knobs.compilation.listener is None:
        knobs.compilation.listener = _note_compile
    return sum(_compiles_s)


def _note_compile(*, times: Any, cache_hit: bool, **others: Any) -> None:
    if not cache_hit:
        _compiles_s.append(times.total / 1e6)


def start_driver() -> None:
    """With an empty cache, Triton's driver runs a C compiler as it starts."""
    with contextlib.suppress(Exception):  # a variant that needs Triton meets the same error, and reports it
        sys.modules["triton"].runtime.driver.active.utils  # noqa: B018


def build_launcher(backend: str, source: Any, metadata: Any) -> None:
    """Up to Triton 3.6 each kernel's signature also needs a stub in C. Built here, it is cached for other processes."""
    vendor, cls = ("amd", "HIPLauncher") if backend == "hip" else ("nvidia", "CudaLauncher")
    with letting_go(), contextlib.suppress(Exception):  # newer versions have no stub, and want the real driver
        if claim(repr(source.signature), wait=False):
            getattr(importlib.import_module(f"triton.backends.{vendor}.driver"), cls)(source, metadata)


def build_launchers_beside_compiles() -> None:
    """From now on that stub is built in a thread, so that it is cached when the kernel's own compile ends."""
    from triton.compiler import ASTSource
    from triton.runtime import driver

    construct = ASTSource.__init__

    def build(source: Any) -> None:
        with contextlib.suppress(Exception):  # after the stub, it misses the compiled kernel's metadata
            driver.active.launcher_cls(source, SimpleNamespace())

    @wraps(construct)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        threading.Thread(target=build, args=(self,)).start()

    ASTSource.__init__ = init
