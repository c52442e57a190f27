"""Carrying Triton kernels to another process, also from a script's `__main__` or a notebook cell."""

import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from autotune.launches.kernel import globals_used, is_jit, register_source

_EVERYWHERE = {*sys.stdlib_module_names, "torch", "triton", "numpy", "cloudpickle"}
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


class PortablePickler(KernelPickler):
    """For bytes that another release may read, which therefore name nothing of ours. `load_portable` reads them.

    by_value: the program's functions and classes travel whole, and not as names to import.
    number_of: gives a number to each value that travels apart, and else None.
    """

    def __init__(self, file: Any, by_value: bool, number_of: Callable[[Any], int | None]) -> None:
        super().__init__(file, may_import=False)
        self._by_value, self._number_of = by_value, number_of

    def persistent_id(self, value: Any) -> int | str | None:
        return next((name for name, helper in _HELPERS.items() if value is helper), None) or self._number_of(value)

    def reducer_override(self, value: Any) -> Any:
        name = str(value.__module__) if self._by_value and isinstance(value, FunctionType | type) else "builtins"
        is_given = name.partition(".")[0] in _EVERYWHERE or name in cloudpickle.list_registry_pickle_by_value()
        if is_given or name not in sys.modules:
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


def load_portable(data: bytes, numbered: Sequence[Any] = (), on_gpu: bool = False) -> Any:
    """on_gpu: a kernel that ran in the interpreter is compiled."""

    return _PortableUnpickler(data, numbered, on_gpu).load()


class _PortableUnpickler(pickle.Unpickler):
    """Reads what a `PortablePickler` wrote."""

    def __init__(self, data: bytes, numbered: Sequence[Any], on_gpu: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._numbered, self._on_gpu = numbered, on_gpu

    def persistent_load(self, name: int | str) -> Any:
        return _HELPERS[name] if isinstance(name, str) else self._numbered[name]

    def find_class(self, module: str, name: str) -> Any:
        is_compiled = self._on_gpu and (module, name) == ("triton.runtime.interpreter", "InterpretedFunction")
        return super().find_class(*("triton.runtime.jit", "JITFunction") if is_compiled else (module, name))


def _jit_again(cls: type, function: FunctionType, source: str, options: dict[str, Any]) -> Any:
    import triton.language

    register_source(function.__code__.co_filename, source)
    function.__globals__.setdefault("tl", triton.language)  # the interpreter looks for it there
    return cls(function, **options)


def _add_globals(kernel: Any, names: dict[str, Any]) -> None:
    kernel.fn.__globals__.update(names)


_HELPERS = {"jit": _jit_again, "add globals": _add_globals}
