"""Finding a task by its name, its file or its folder."""

import ast
import contextlib
import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from autotune.core.files import MOST_PYTHON_BYTES, parse_python, read_bytes
from autotune.errors import InputError, summarise
from autotune.launches.kernel import register_source
from autotune.tasks.task import Task

BUILT_IN = ("mxfp4", "mla")
LAYER_TASKS = ("vllm_moe", "vllm_gemm", "vllm_ssm", "sglang_moe", "sglang_gemm")  # of whichever is installed
TASK_YML = "task.yml"  # makes a folder a GPU MODE problem

# How another process gets the same task. A file's text is kept, so that an edit during a run changes nothing.
RECIPES: WeakKeyDictionary[Task, Callable[[], Task]] = WeakKeyDictionary()
FILES: WeakKeyDictionary[Task, Path] = WeakKeyDictionary()  # of the tasks that were loaded from one
_executed: dict[Path, tuple[str, Task]] = {}  # each task file's text when it was last executed, and its task


def load_task(given: Task | str | os.PathLike[str]) -> Task:
    """The task to measure. A file is executed afresh, as the workers will execute it, with its helpers of today."""
    if isinstance(given, Task):
        return given
    task = find_task(given, afresh=True)
    if task is None:
        names = ", ".join((*BUILT_IN, *LAYER_TASKS))
        ways = f"use {names}, a .py file that defines `task`, or a problem's folder with a {TASK_YML}"
        raise InputError(f"unknown task {str(given)!r}: {ways}")
    return task


def find_task(given: str | os.PathLike[str], afresh: bool = False) -> Task | None:
    """A built-in task, a file's or a folder's; else None. A file is executed again only if it has changed."""
    name = os.fspath(given)
    if name in (*BUILT_IN, *LAYER_TASKS):
        return _remember(partial(_built_in, name))
    if is_problem_folder(name):
        return importlib.import_module("autotune.leaderboard.problem_task").task_in(Path(name))
    if not name.endswith(".py"):
        return None
    path, source = _read_python(name)
    known = _executed.get(path)
    if afresh or known is None or known[0] != source:
        known = _executed[path] = source, _remember(partial(_from_source, path, source))
    return known[1]


def is_problem_folder(name: str | os.PathLike[str]) -> bool:
    """Its task.yml may be named in its place."""
    path = os.path.expanduser(name)
    return bool(path) and os.path.isfile(path if os.path.basename(path) == TASK_YML else os.path.join(path, TASK_YML))


def forget_task_files() -> None:
    _executed.clear()


def load_file(given: str | os.PathLike[str]) -> ModuleType:
    return _execute_file(*_read_python(given))


def _read_python(given: str | os.PathLike[str]) -> tuple[Path, str]:
    path = Path(given).expanduser().resolve()
    try:
        source = importlib.util.decode_source(read_bytes(path, MOST_PYTHON_BYTES))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise InputError(f"can't read {given}: {error}") from error
    return path, source


def _remember(recipe: Callable[[], Task]) -> Task:
    task = recipe()
    RECIPES[task] = recipe
    return task


def _built_in(name: str) -> Task:
    if name in LAYER_TASKS:
        return importlib.import_module("autotune.libraries.runtimes.tasks").task_named(name)
    return importlib.import_module(f"autotune.tasks.{name}").task


def execute_module(
    name: str, filename: str, source: str, tree: ast.Module | None = None, preset: Mapping[str, Any] | None = None
) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({"__file__": filename, **(preset or {})})
    register_source(filename, source)
    with contextlib.redirect_stdout(sys.stderr):  # standard output may be promised to JSON
        exec(compile(tree or source, filename, "exec"), vars(module))
    return module


def _execute_file(path: Path, source: str) -> ModuleType:
    parse_python(source, path)  # for its error, which names the line
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        return execute_module(f"autotune_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}", str(path), source)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{path} raised{where}: {' '.join(summarise(error).split())}") from error


def _from_source(path: Path, source: str) -> Task:
    task = getattr(_execute_file(path, source), "task", None)
    if not isinstance(task, Task):
        raise InputError(f"task file {path} must define `task = autotune.Task(...)`")
    FILES[task] = path
    return task
