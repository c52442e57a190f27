"""Executes a submission with other values in it, as the leaderboard's harness would.

The file gets its problem's modules, or else stand-ins for `task` and `utils`. It also gets a scratch home, and a
scratch copy of aiter, since some submissions write their configs into aiter's folder.
"""

import ast
import atexit
import builtins
import copy
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from autotune.core.cleanup import scratch_folder
from autotune.errors import InputError
from autotune.formats.document import Document
from autotune.launches.kernel import register_source
from autotune.leaderboard.boards import problem_of
from autotune.leaderboard.literals import Span, replace_nodes
from autotune.leaderboard.problem_folder import ProblemFolder
from autotune.leaderboard.scratch_home import ScratchHome, changed_paths, scratch_home
from autotune.spaces.aiter_files import aiter_folder
from autotune.tasks.load import execute_module
from autotune.tasks.task import Task

Replacements = Mapping[Span, Any]  # for the expression at each place, the value that it is to have

_VALUES = "_autotune_values"
_BESIDE_IT = ("aiter_meta", "csrc", "hsa", "3rdparty", "gradlib")  # what aiter looks for next to its package
_BINARIES = (".so", ".co", ".hsaco")


def _make_match_reference(reference: Callable[[Any], Any], **tolerances: Any) -> Callable[[Any, Any], tuple[bool, str]]:
    def check(data: Any, output: Any) -> tuple[bool, str]:
        import torch

        close = torch.allclose(output, reference(data), **tolerances)
        return close, "" if close else "the output differs from the reference"

    return check


def _absent_helper(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"utils.{name} belongs to the leaderboard's harness; put its utils.py beside the file")

    return refuse


class _ProblemModules:
    """The finder and loader of a problem's modules. Each is executed when it is first imported."""

    def __init__(self, problem: ProblemFolder) -> None:
        self._files = problem.modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._files else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        file = self._files[module.__name__]
        module.__file__ = str(file.path)
        register_source(module.__file__, file.text)
        exec(compile(file.text, module.__file__, "exec"), vars(module))


_provided: set[str] = set()


def provide_modules(problem: ProblemFolder) -> None:
    """In a worker. As on the leaderboard, they come before any neighbour of the same name."""
    if problem.fingerprint.digest not in _provided:
        _provided.add(problem.fingerprint.digest)
        for name in problem.modules:
            sys.modules.pop(name, None)
        sys.meta_path.insert(0, _ProblemModules(problem))


def _provide_harness(document: Document, problem: ProblemFolder | None) -> None:
    folder = document.path.resolve().parent
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    if problem:
        return provide_modules(problem)
    stand_ins: dict[str, dict[str, Any]] = {
        "task": {"input_t": Any, "output_t": Any, "TestSpec": dict},
        "utils": {"make_match_reference": _make_match_reference, "__getattr__": _absent_helper},
    }
    for name, members in stand_ins.items():
        # A task.py beside the file may be the user's autotune task, so only their own utils is preferred.
        if name == "task" or not (folder / "utils.py").exists():
            vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


def load_custom_kernel(
    document: Document, replacements: Replacements, scratch: Path | None, problem: ProblemFolder | None
) -> Callable[[Any], Any]:
    """In a worker, execute the file as a fresh module, so that none of its caches can hold another config's work."""
    from autotune.launches.standin.trace import TRACE

    is_timed = not TRACE.is_on  # else it is on the stand-in GPU
    _provide_harness(document, problem)
    preset: dict[str, Any] = {_VALUES: copy.deepcopy(list(replacements.values()))}
    if scratch:
        view = aiter_view(scratch)
        view.reset()
        preset["__builtins__"] = vars(builtins) | {"__import__": view.import_noting_modules}
    home = scratch_home(builds=is_timed)
    preset["__file__"] = str(home.place(document))
    # The tree changes and the text does not, so Triton's line numbers and its cache stay valid.
    tree = document.parse()
    lookups = {span: ast.parse(f"{_VALUES}[{i}]", mode="eval").body for i, span in enumerate(replacements)}
    replace_nodes(tree, lookups)
    filename = str(document.path.resolve())
    with home.working():
        module = execute_module("submission", filename, document.code, tree, preset)
    if not hasattr(module, "custom_kernel"):
        raise InputError(f"{document.path} defines no custom_kernel")
    return _at_home(module.custom_kernel, home, is_timed)


def _at_home(custom_kernel: Callable[[Any], Any], home: ScratchHome, is_timed: bool) -> Callable[[Any], Any]:
    """Changing folders would count in a time. It is the first call that sets things up, and that one is not timed."""
    changes_folder = True

    def call(data: Any) -> Any:
        nonlocal changes_folder
        if not changes_folder:
            return custom_kernel(data)
        changes_folder = not is_timed
        with home.working():
            return custom_kernel(data)

    return call


@cache
def _scratch() -> Path:
    held = ExitStack()
    atexit.register(held.close)
    return held.enter_context(scratch_folder())


def scratch_for(document: Document, task: Task | None = None) -> Path | None:
    """The folder for workers' copies of aiter. This process removes it, since workers end by being killed."""
    problem = problem_of(task) if task else None
    return _scratch() if "aiter" in document.code or (problem and "aiter" in problem.fingerprint.imports) else None


class AiterView:
    """One worker's private copy of the aiter package, which a submission may write to. It is empty without aiter."""

    def __init__(self, scratch: Path) -> None:
        scratch.mkdir(parents=True, exist_ok=True)  # on a cluster, this is another machine
        self.folder = Path(tempfile.mkdtemp(dir=scratch), "aiter")
        self._real = real.resolve() if (real := aiter_folder()) else None
        self._changed: set[Path] = set()
        self._as_imported: dict[str, dict[str, Any]] = {}
        self._module_count = 0
        if self._real:
            self._copy(self._real)
        sys.addaudithook(self._notice)

    def _copy(self, real: Path) -> None:
        def copy(source: str, target: str) -> None:
            (os.symlink if source.endswith(_BINARIES) else shutil.copy2)(source, target)

        shutil.copytree(real, self.folder, copy_function=copy, ignore=shutil.ignore_patterns("build"))
        for path in (path for path in (self.folder, *self.folder.rglob("*")) if not path.is_symlink()):
            path.chmod(path.stat().st_mode | 0o200)
        for name in _BESIDE_IT:
            if (real.parent / name).exists():
                (self.folder.parent / name).symlink_to(real.parent / name)
        # What aiter builds for itself takes minutes, and so stays where it would have put it.
        builds = real / "jit" if os.access(real / "jit", os.W_OK) else Path.home() / ".aiter/jit"
        if builds.exists():
            os.environ.setdefault("AITER_JIT_DIR", str(builds))
        sys.path.insert(0, str(self.folder.parent))

    def _notice(self, event: str, args: tuple[Any, ...]) -> None:
        for path in changed_paths(event, args):
            if path.is_relative_to(self.folder) and "__pycache__" not in path.parts:
                self._changed.add(path)
            elif self._real and self._is_the_users(path.resolve(), self._real):
                raise PermissionError(f"a submission may not change {path}; it can find its own copy by aiter.__file__")

    @staticmethod
    def _is_the_users(path: Path, real: Path) -> bool:
        return path.is_relative_to(real) and not path.is_relative_to(real / "jit")

    def import_noting_modules(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A submission's `__import__`. It sees aiter's modules before the file can patch them."""
        imported = builtins.__import__(name, *args, **kwargs)
        if name.startswith("aiter") and len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for key, module in list(sys.modules.items()):
                if key.partition(".")[0] == "aiter" and key not in self._as_imported:
                    self._as_imported[key] = dict(vars(module))
        return imported

    def reset(self) -> None:
        """Undo what the last load wrote and patched, and have aiter read its config files again."""
        for path in list(self._changed):
            original = self._real and self._real / path.relative_to(self.folder)
            path.unlink(missing_ok=True)
            if original and original.is_file():
                shutil.copyfile(original, path)
        self._changed.clear()
        for name, members in self._as_imported.items():
            _restore(vars(sys.modules[name]), members)


def _restore(namespace: dict[str, Any], members: dict[str, Any]) -> None:
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and value.__module__ == "submission":
            del namespace[name]
    namespace.update(members)
    for name, value in members.items():
        if "config" in name.lower() and callable(value) and hasattr(value, "__dict__"):
            getattr(value, "cache_clear", dict)()
            for cached in ("_config_cache", "_config_dict", "gemm_dict"):
                vars(value).pop(cached, None)


aiter_view = cache(AiterView)
