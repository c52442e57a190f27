"""Carrying a task to another process, also from a script's `__main__` or a notebook cell."""

import io
import linecache
import pickle
import sys
from typing import Any

import cloudpickle

from autotune.errors import InputError, summarise
from autotune.tasks.load import RECIPES, register_source
from autotune.tasks.task import Task

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def pack(task: Task) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(RECIPES.get(task, task))
    except Exception as error:
        raise InputError(
            f"task {task.name} can't be sent to a worker process ({summarise(error)}); "
            "define it in a .py file and pass that file's path"
        ) from error
    return buffer.getvalue()


def unpack(payload: bytes) -> Task:
    loaded = pickle.loads(payload)
    return loaded if isinstance(loaded, Task) else loaded()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if not (cls.__module__.startswith("triton.") and cls.__name__ in ("JITFunction", "InterpretedFunction")):
            return super().reducer_override(value)
        function = value.fn
        module = sys.modules.get(function.__module__)
        if function.__module__ != "__main__" and getattr(module, function.__name__, None) is value:
            return getattr, (module, function.__name__)
        # Triton compiles from source text, which a notebook cell has only in this process.
        filename = function.__code__.co_filename
        stated = getattr(value, "kwargs", None) or vars(value)
        options = {name: stated[name] for name in _JIT_OPTIONS if name in stated}
        return _jit_again, (function, filename, "".join(linecache.getlines(filename)), options)


def _jit_again(function: Any, filename: str, source: str, options: dict[str, Any]) -> Any:
    import triton
    import triton.language

    register_source(filename, source)
    # cloudpickle carries only the globals that the body uses, and Triton reads the annotations too.
    function.__globals__.setdefault("tl", triton.language)
    function.__globals__.setdefault("triton", triton)
    return triton.jit(function, **options)
