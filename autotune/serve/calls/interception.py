"""Putting a hook in the place of a library's function, for every caller, however that caller got hold of it."""

import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from autotune.tasks.fingerprint.objects import UNHOOKED

Function = Callable[..., Any]
_numbers = itertools.count()
# The last line never runs. It gives the code the free variables that a closure's must have.
_FORWARDER = """
def outer({free}):
    def forwarder(*args, **kwargs):
        return {hook}(*args, **kwargs)
        [{free}]
    return forwarder
"""


class _ImportWatcher:
    """Finds a module as Python would, and acts once it has been executed, before its importer takes any name."""

    def __init__(self, matches: Callable[[str], bool], act: Callable[[ModuleType], None]) -> None:
        self._matches, self._act = matches, act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self._matches(name):
            return None
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader and spec.has_location:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many modules
                    self._act(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def when_imported(matches: Callable[[str], bool], act: Callable[[ModuleType], None]) -> None:
    """For each module of such a name: now if it is loaded, and whenever it is loaded later."""
    sys.meta_path.insert(0, _ImportWatcher(matches, act))
    for name, module in list(sys.modules.items()):
        if matches(name) and isinstance(module, ModuleType) and module.__name__ == name:
            act(module)


def module_of(name: str) -> str:
    """Of a function's name, which is `module:function` or `module:Class.method`."""
    return name.partition(":")[0]


def find(module: ModuleType, name: str) -> Function:
    """For a custom op, the function that is its body, since a compiled graph calls nothing else. Or AttributeError."""
    found = functools.reduce(getattr, (path := name.partition(":")[2]).split("."), module)
    if body := inspect.getattr_static(found, "_init_fn", None):
        return body
    if isinstance(found, FunctionType) and "<locals>" in found.__qualname__ and "ops" in found.__code__.co_names:
        # It only calls `torch.ops`, and torch does not say which function is registered there.
        defined = (each for each in gc.get_referrers(vars(module)) if isinstance(each, FunctionType))
        bodies = [each for each in defined if each.__qualname__ == path]
        return max(bodies, key=lambda each: UNHOOKED in vars(each), default=found)
    if inspect.ismethod(found) and "." in path and found.__func__.__module__ == module.__name__:
        return found.__func__
    if not callable(found):
        raise AttributeError(f"it is a {type(found).__name__}, not a function")
    return found


def when_defined(hooks: Mapping[str, Callable[[str, Function], object]]) -> None:
    """Call each hook with its name and the function of that name, once that function's module is loaded."""

    def hook_all_in(module: ModuleType) -> None:
        for name in (name for name in hooks if module_of(name) == module.__name__):
            with suppress(AttributeError):  # it is gone, and so is not called
                hooks[name](name, find(module, name))

    if hooks:
        when_imported(set(map(module_of, hooks)).__contains__, hook_all_in)


def intercept(function: Function, make_hook: Callable[[Function], Function]) -> Function:
    """From now on its calls go to `make_hook(original)`. Returns what its name now stands for."""
    if isinstance(function, FunctionType):
        _replace_code(function, make_hook)
        return function
    hook = functools.update_wrapper(make_hook(function), function)
    vars(hook).update({name: getattr(function, name) for name in dir(function) if name.startswith("cache_")})
    setattr(hook, UNHOOKED, function)
    modules = [
        object.__getattribute__(each, "__dict__") for each in list(sys.modules.values()) if inspect.ismodule(each)
    ]
    for names in modules:
        names.update({name: hook for name, value in list(names.items()) if value is function})
    return hook


def _replace_code(function: FunctionType, make_hook: Callable[[Function], Function]) -> None:
    """The object stays, so tables, defaults, closures and torch's registry of ops all lead to the hook."""
    code = function.__code__
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    functools.update_wrapper(original, function)
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original).pop("__wrapped__")
    vars(original).update(vars(function))
    # By a global name, which torch.compile can follow.
    function.__globals__[hook := f"__autotune_hook_{next(_numbers)}"] = make_hook(original)
    made: dict[str, Any] = {}
    exec(compile(_FORWARDER.format(free=", ".join(code.co_freevars), hook=hook), "<autotune>", "exec"), made)
    function.__code__ = made["outer"](*code.co_freevars).__code__.replace(co_name=code.co_name)
    vars(function).update({"__wrapped__": original, UNHOOKED: vars(function).get(UNHOOKED, original)})
