"""The one place where Triton's launches are caught. Whatever wants to hear of them is a `Listener`.

A kernel that a listener asks for gets a `run` attribute of its own, so the launches of all others cost nothing more.
A miss, which is an autotuner meeting a new key, is caught in `prune_configs` and `_bench`. Triton's `run` and the
subclasses that replace it all call those, and then put the chosen config in whatever cache they keep.
"""

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakValueDictionary

from autotune.launches.kernel import OURS, Kernel, is_autotuner, layers
from autotune.launches.launch import Launch

Run = Callable[..., Any]  # called as Triton's is: `run(*args, grid=, warmup=, **kwargs)`
_REPLACED = f"{OURS}replaced_run"  # on a kernel that has our `run`: the attribute that it had before, or None
_MOST_FRAMES = 4  # between an autotuner's `run` and its pruning


class Listener:
    """Sets the flags for what it wants to hear of, and overrides the methods that go with them."""

    hears_misses = False
    hears_autotuners = False
    hears_plain_kernels = False

    def wrap(self, kernel: Kernel, run: Run) -> Run:
        """What launches this kernel from now on. It is asked once for each kernel, and returns `run` to stay out."""
        return run

    def missed(self, launch: Launch) -> Any | None:
        """A `triton.Config` for an autotuner's new key, or None to let Triton tune. The first answer decides."""

    def narrowed(self, launch: Launch) -> Sequence[Any]:
        """Where nobody has answered: the configs among which Triton tunes."""
        return launch.allowed


class _Miss(threading.local):
    """The miss that a thread is handling."""

    is_pruning = False
    answered_for: Any = None  # the autotuner whose latest miss was answered


_listeners: list[Listener] = []
_kernels: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, since hashing a kernel parses its source
_miss = _Miss()
_lock = threading.RLock()


def listen(listener: Listener) -> None:
    """To kernels that exist and to those that are yet to be made. A later listener hears of a launch first."""
    with _lock:
        if listener not in _listeners:
            _listeners.append(listener)
        if listener.hears_misses:
            _catch_misses()
        if listener.hears_autotuners:
            _track_autotuners()
        if listener.hears_plain_kernels:
            _track_plain_kernels()
        _attach_all()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    listen(listener)
    try:
        yield
    finally:
        with _lock:
            _listeners.remove(listener)
            _attach_all()


def was_answered(autotuner: Any) -> bool:
    """Whether a listener answered its latest `prune_configs` in this thread, which then returned only that config."""
    return _miss.answered_for is autotuner


def may_have_other_tiles(launch: Launch) -> bool:
    """From a listener's `run`: whether tiles that the program does not know of would hold for this launch alone.

    It must be written `kernel[grid](...)`, with nothing between but heuristics. A layer that calls `run` itself, as
    FlagGems' `libentry` does, or that reads `best_config`, as vLLM's do, may keep the config for later launches.
    A plain launch's grid must also be a function.
    """
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("autotune.") or (
        frame.f_code.co_name == "run" and type(frame.f_locals.get("self")).__name__ == "Heuristics"
    ):
        frame = frame.f_back
    caller = frame.f_back if frame.f_code.co_name == "<lambda>" else frame  # `kernel[grid]` is one
    may_keep_it = frame.f_code.co_name == "run" or "best_config" in caller.f_code.co_names
    return not may_keep_it and (callable(launch.grid) or not launch.triton.is_plain)


def _attach_all() -> None:
    for launched in list(_kernels.values()):
        attach(launched)


def attach(launched: Any) -> None:
    """Give a kernel the `run` that today's listeners want. A copy of a kernel must not keep its original's."""
    *wrappers, function = layers(launched)
    if not wrappers or not hasattr(function, "__code__"):
        return
    by_its_class = partial(_run_by_its_class, launched)
    with _lock:
        names, is_tuned = launched.__dict__, is_autotuner(launched)
        _kernels[id(launched)] = launched
        theirs = names.get(_REPLACED, names.get("run"))
        run = theirs or by_its_class
        for listener in _listeners:
            if listener.hears_autotuners if is_tuned else listener.hears_plain_kernels:
                run = listener.wrap(Kernel.of(launched), run)
        if run is not by_its_class:
            names.update({"run": run, _REPLACED: theirs})
        elif _REPLACED in names:
            del names["run"], names[_REPLACED]


def _run_by_its_class(launched: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(launched).run(launched, *args, **kwargs)


def is_by_its_class(run: Run) -> bool:
    """Whether the `run` that a listener is given only calls that of the kernel's class, so that it may do so itself."""
    return getattr(run, "func", None) is _run_by_its_class


def replace_run(launched: Any, old: Run, new: Run) -> bool:
    """For a listener that has made a faster `run`. False if the kernel's is another, which may wrap the `old`."""
    with _lock:
        if is_outermost := vars(launched).get("run") is old:
            vars(launched)["run"] = new
        return is_outermost


def _track(*classes: Any) -> None:
    for cls in classes:
        cls.__init__ = _then_attaching(cls.__init__)
        cls.__setstate__ = _then_attaching(
            getattr(cls, "__setstate__", lambda self, state: self.__dict__.update(state))
        )
    _kernels.update({id(each): each for each in gc.get_objects() if issubclass(type(each), classes)})


def _then_attaching(method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)  # torch.compile reads the signature of `__init__`
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        attach(self)

    return wrapper


@cache
def _track_autotuners() -> None:
    from triton.runtime.autotuner import Autotuner

    _track(Autotuner)


@cache
def _track_plain_kernels() -> None:
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    _track(JITFunction, InterpretedFunction)


@cache
def _catch_misses() -> None:
    from triton.runtime.autotuner import Autotuner

    def wrap_new_subclass(cls: type, **options: Any) -> None:
        super(Autotuner, cls).__init_subclass__(**options)
        _wrap_family(cls)

    _wrap_family(Autotuner)
    Autotuner.__init_subclass__ = classmethod(wrap_new_subclass)


def _wrap_family(cls: Any) -> None:
    for name, wrap in (("prune_configs", _asking), ("_bench", _untimed), ("check_disk_cache", _unsaved)):
        if name in vars(cls):
            setattr(cls, name, wraps(vars(cls)[name])(wrap(vars(cls)[name])))
    for subclass in cls.__subclasses__():
        _wrap_family(subclass)


def _asking(prune: Callable[..., Any]) -> Callable[..., Any]:
    def prune_configs(self: Any, kwargs: dict[str, Any], *more: Any, **options: Any) -> Any:
        # Only a launch passes `warmup`; `Autotuner.warmup` wants every config. A subclass may call its base's pruner.
        if _miss.is_pruning or "warmup" not in kwargs:
            return prune(self, kwargs, *more, **options)
        _miss.is_pruning, _miss.answered_for = True, None
        args = _arguments_of(self)
        try:
            pruned = list(prune(self, kwargs, *more, **options))
        finally:
            _miss.is_pruning = False
        launch = Launch.of(self, args, kwargs, pruned)
        for listener in _listeners:
            if listener.hears_misses and (config := listener.missed(launch)) is not None:
                _miss.answered_for = self
                # Given one config, some versions skip what follows a benchmark, such as `reset_to_zero`.
                return [config] * min(len(pruned), 2)
        for listener in _listeners:
            launch.allowed = listener.narrowed(launch)
        return list(launch.allowed)

    return prune_configs


def _arguments_of(autotuner: Any) -> tuple[Any, ...]:
    """The positional ones of this thread's launch. Triton keeps them in `nargs`, where another thread replaces them."""
    frame: Any = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame and frame.f_code.co_name == "run" and frame.f_locals.get("self") is autotuner:
            name = inspect.getargvalues(frame).varargs
            if name and isinstance(frame.f_locals.get(name), tuple):
                return frame.f_locals[name]
        frame = frame and frame.f_back
    return tuple((autotuner.nargs or {}).values())


def _untimed(bench: Callable[..., Any]) -> Callable[..., Any]:
    def _bench(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return [0.0, 0.0, 0.0] if was_answered(self) else bench(self, *args, **kwargs)

    return _bench


def _unsaved(check: Callable[..., Any]) -> Callable[..., Any]:
    def check_disk_cache(self: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> Any:
        if not was_answered(self):
            return check(self, key, configs, benchmark)
        benchmark()
        return True

    return check_disk_cache
