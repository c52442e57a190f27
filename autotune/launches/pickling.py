"""Carrying Triton kernels to another process, also from a script's `__main__` or a notebook cell."""

import linecache
import marshal
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from autotune.launches.kernel import globals_used, is_jit, register_source

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class KernelPickler(cloudpickle.Pickler):
    """A kernel travels with its source, since Triton compiles from the text.

    may_import: one that its module holds under its own name travels as that name instead.
    """

    def __init__(self, file: Any, may_import: bool) -> None:
        super().__init__(file)
        self._may_import = may_import

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, by which the source is found
            return marshal.loads, (marshal.dumps(value),)
        if not is_jit(value) or not isinstance(function := getattr(value, "fn", None), FunctionType):
            return super().reducer_override(value)
        module = sys.modules.get(name := function.__module__)
        may_import = name.startswith("triton.") or (self._may_import and name != "__main__")
        if may_import and getattr(module, function.__name__, None) is value:
            return getattr, (module, function.__name__)
        stated = getattr(value, "kwargs", None) or vars(value)
        options = {name: stated[name] for name in _JIT_OPTIONS if name in stated}
        source = "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))
        return _jit_again, (type(value), function, source, options), globals_used(function), None, None, _add_globals


def _jit_again(cls: type, function: FunctionType, source: str, options: dict[str, Any]) -> Any:
    import triton.language

    register_source(function.__code__.co_filename, source)
    function.__globals__.setdefault("tl", triton.language)  # the interpreter looks for it there
    return cls(function, **options)


def _add_globals(kernel: Any, names: dict[str, Any]) -> None:
    kernel.fn.__globals__.update(names)
