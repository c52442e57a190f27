"""A home and a working folder of its own for a submission, since some delete caches and write files where they run.

This guards against a file's habits, and is no sandbox: the file keeps the user's rights.
"""

import ast
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from autotune.formats.document import Document
from autotune.launches.compile_cache import cache_folder, keep_cache_folder
from autotune.spaces.aiter_files import AITER_CHECKOUT
from autotune.workers.fork_server import own_scratch

_WRITING = os.O_WRONLY | os.O_RDWR
# For each audit event that changes a file: which arguments are the paths changed, and which their folders' descriptors.
_CHANGES: dict[str, dict[int, int | None]] = {
    "open": {0: None},
    "os.rename": {0: 2, 1: 3},
    "os.remove": {0: 1},
    "os.rmdir": {0: 1},
    "os.truncate": {0: None},
    "os.symlink": {1: 2},
}
_XDG = {"CONFIG": ".config", "DATA": ".local/share", "STATE": ".local/state"}
_CACHES = {  # with their places in a home
    "XDG_CACHE_HOME": ".cache",
    "CUDA_CACHE_PATH": ".nv/ComputeCache",
    "TORCH_EXTENSIONS_DIR": ".cache/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": ".cache/torchinductor",
    "AITER_JIT_DIR": ".aiter/jit",
    "TRITON_HOME": "",
    "TRITON_CACHE_DIR": ".triton/cache",
}
_MOST_COPIED_FILES, _MOST_COPIED_BYTES = 500, 64 << 20  # of one neighbour


def changed_paths(event: str, args: tuple[Any, ...]) -> Iterator[Path]:
    """The files that an audit event is about to write or remove."""
    if event in _CHANGES and (event != "open" or args[2] & _WRITING):
        for at, folder_at in _CHANGES[event].items():
            if not isinstance(args[at], int):
                is_within = folder_at is not None and args[folder_at] >= 0
                folder = os.readlink(f"/proc/self/fd/{args[folder_at or 0]}") if is_within else ""
                yield Path(os.path.abspath(os.path.join(folder, os.fsdecode(args[at]))))


class ScratchHome:
    """A worker's. The process and its children have it as their home from now on.

    builds: the worker measures, so the caches of builds stay the user's. Filling them again would take minutes.
    """

    def __init__(self, root: Path, builds: bool) -> None:
        self._root, users = root, Path.home()
        self._home, self._working = self._root / "home", self._root / "work"
        self._home.mkdir(parents=True, exist_ok=True)
        self._furnished: set[Path] = set()
        sys.dont_write_bytecode = True  # beside the neighbours that it imports
        if checkout := os.environ.get(AITER_CHECKOUT):
            os.environ[AITER_CHECKOUT] = str(Path(checkout).expanduser().absolute())
        if builds:
            self._keep_caches(users)
        else:
            self._hide_caches(users)
        os.environ.update({f"XDG_{kind}_HOME": str(self._home / place) for kind, place in _XDG.items()})
        os.environ["HOME"] = str(self._home)

    def _keep_caches(self, users: Path) -> None:
        for name in ("XDG_CACHE_HOME", "CUDA_CACHE_PATH"):
            os.environ.setdefault(name, str(users / _CACHES[name]))
        if (users / ".aiter").exists():
            (self._home / ".aiter").symlink_to(users / ".aiter")
        os.environ.setdefault("PYTHONUSERBASE", str(users / ".local"))  # for a build tool that pip put there
        if os.environ.get("TRITON_CACHE_DIR"):  # else Triton noted the user's home as it was imported
            os.environ["TRITON_CACHE_DIR"] = os.path.abspath(os.environ["TRITON_CACHE_DIR"])

    def _hide_caches(self, users: Path) -> None:
        temporary = Path(tempfile.gettempdir()).resolve()
        self._guarded = {users.resolve(), cache_folder().resolve()} - {Path("/"), temporary}
        self._temporary = temporary
        keep_cache_folder()
        os.environ.update({name: str(self._home / place) for name, place in _CACHES.items()})
        os.environ.update(PIP_TARGET=str(self._home / "packages"), XDG_RUNTIME_DIR=str(self._home))
        sys.addaudithook(self._guard)

    def _guard(self, event: str, args: tuple[Any, ...]) -> None:
        """For a path that the file spells out, or has from Triton."""
        for path in changed_paths(event, args):
            real = Path(os.path.realpath(path.parent), path.name)
            roots = (root for root in self._guarded if real.is_relative_to(root))
            is_temporary = real.is_relative_to(self._temporary)
            is_users = any(not (is_temporary and self._temporary.is_relative_to(root)) for root in roots)
            if is_users and _is_for_the_submission(sys._getframe(1)):
                raise PermissionError(f"a submission may not change {path} while it is watched")

    def place(self, document: Document) -> Path:
        """Its `__file__`: a copy in the working folder, beside copies of the neighbours that its text names."""
        copy = self._working / document.path.name
        self._working.mkdir(parents=True, exist_ok=True)
        if document.path not in self._furnished or not copy.exists():
            self._furnished.add(document.path)
            for neighbour in _named_neighbours(document):
                with suppress(OSError):
                    _copy_if_small(neighbour, self._working / neighbour.name)
        copy.write_text(document.code, encoding="utf-8")
        return copy

    @contextmanager
    def working(self) -> Iterator[None]:
        """Outside it, the paths that the user gave mean what they did."""
        before = os.getcwd()
        for folder in (self._home, self._working):  # the file may have removed them
            folder.mkdir(parents=True, exist_ok=True)
        os.chdir(self._working)
        try:
            yield
        finally:
            os.chdir(before)


_made: dict[Path, ScratchHome] = {}


def scratch_home(builds: bool) -> ScratchHome:
    if (root := own_scratch()) not in _made:
        _made[root] = ScratchHome(root, builds)
    return _made[root]


def _is_for_the_submission(frame: FrameType | None) -> bool:
    """Whether the file itself asks, through the standard library at most. Triton must still fill its cache."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "submission"


def _named_neighbours(document: Document) -> list[Path]:
    """Those beside the file come last, and so replace those of the user's working folder."""
    constants = (node.value for node in ast.walk(document.tree) if isinstance(node, ast.Constant))
    names = {word for each in constants if isinstance(each, str) for word in each.replace("/", " ").split()}
    found = []
    for folder in (Path.cwd(), document.path.resolve().parent):
        with suppress(OSError):
            found += [each for each in folder.iterdir() if each.name in names and not each.name.startswith(".")]
    return found


def _copy_if_small(source: Path, target: Path) -> None:
    inside = list(itertools.islice(source.rglob("*"), _MOST_COPIED_FILES + 1)) if source.is_dir() else [source]
    files = [each for each in inside if each.is_file()]
    if len(inside) <= _MOST_COPIED_FILES and sum(each.stat().st_size for each in files) <= _MOST_COPIED_BYTES:
        for file in files:
            (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, copy)
