"""The record of what a call asks of the stand-in GPU, and stand-ins for the functions that need a real one."""

import dis
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from autotune.launches.launch import Launch

GUESSED = "It reads values of a tensor on the host; they were taken to be 1."
OWN_RACE = "It times candidates of its own, and here they all took the same time."
MOST_KNOWN_VALUES = 4096
_FIRST_ADDRESS = 1 << 40
_SCALARS = {int, float, str, bool, type(None)}


class Trace:
    """What the latest call did. There is one for the process, since torch, Triton and aiter all report to it.

    launches: what was asked for, as plain data.
    compiled: the Triton kernels that reached the driver, each with the constants that reached the compiler.
    steps: torch's operations, any pause, and the result.
    caveats: ways in which a real GPU may make the call act otherwise.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.compiles = False  # whether a Triton launch is passed on to be compiled
        self.capture: list[Callable[[], Any]] | None = None  # the launches of a graph that is being captured
        self.forget()

    def forget(self) -> None:
        """For code that is loaded afresh, and so has no tensors of earlier calls."""
        self.plans: dict[int, Launch] = {}  # launches that count again wherever the storage that they fill is passed
        self.touched: set[int] = set()
        self.caveats: set[str] = set()
        self._storages: dict[int, tuple[int, Any]] = {}
        self.start_call()

    def start_call(self) -> None:
        self.launches: list[Launch] = []
        self.compiled: list[Launch] = []
        self.steps: list[str] = []
        self.compile_error: Exception | None = None  # kept, since the call may catch it
        self._events = hashlib.sha256()

    @property
    def digest(self) -> str:
        """Equal for calls that do the same on any GPU. Empty without a Triton kernel, since torch's are not seen."""
        return self._events.hexdigest()[:16] if self.compiled else ""

    @property
    def is_guessed(self) -> bool:
        """Whether the call was given a made-up value, so that on a real GPU it may launch something else."""
        return GUESSED in self.caveats

    def note(self, *event: Any) -> None:
        """Add to the digest."""
        if self.compiles:
            self._events.update(repr(tree_map(self._exactly, event)).encode())

    def _exactly(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return "unknown" if isinstance(value, Unknown) else value
        layout = (self.number(value), value.dtype, tuple(value.shape), value.stride(), value.storage_offset())
        # A table built on the host is an argument like any other.
        table = getattr(value, "known_values", None) if value.is_meta else value
        return repr(layout if table is None or table.numel() > MOST_KNOWN_VALUES else (layout, table.tolist()))

    def number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()  # kept, so that its identity is not given to another
        return self._storages.setdefault(storage._cdata, (len(self._storages), storage))[0]

    def address(self, tensor: torch.Tensor) -> int:
        """Code may cache its work by address, and every meta tensor's is 0."""
        self.touch(tensor)
        return _FIRST_ADDRESS * (1 + self.number(tensor)) + int(tensor.storage_offset()) * tensor.itemsize

    def touch(self, *arguments: Any) -> None:
        self.touched.update(map(self.number, tensors_in(arguments)))

    def step(self, *parts: Any) -> None:
        self.note(*parts)
        self.steps.append(repr(described(parts)))

    def launch(
        self, kernel: str, arguments: Mapping[str, Any], grid: Any = (), loops_by: Any = None, allowed: Any = ()
    ) -> None:
        numbers = dict.fromkeys(map(self.number, tensors_in(arguments)))
        self.touched.update(numbers)
        plans = [self.plans[number] for number in numbers if number in self.plans]
        self.launches += [*plans, replace(as_launch(kernel, arguments, grid, loops_by), allowed=allowed)]
        self.note([plan.values for plan in plans])

    def opaque_launch(self, kernel: str, arguments: Mapping[str, Any], grid: Any = ()) -> None:
        """Of a function that is never compiled here, so that its arguments are all that tells two calls apart."""
        self.note(kernel, dict(arguments), described(grid))
        self.now_and_on_replay(self.launch, kernel, arguments, grid)

    def now_and_on_replay(self, launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.capture is not None:
            self.capture.append(partial(launch, *args, **kwargs))
        return launch(*args, **kwargs)


TRACE = Trace()


def as_launch(kernel: str, arguments: Mapping[str, Any], grid: Any = (), loops_by: Any = None) -> Launch:
    values = {name: described(value) for name, value in arguments.items() if not isinstance(value, torch.Tensor)}
    return Launch(kernel, described([*tensors_in(arguments)]), values | {"grid": described(grid)}, loops_by=loops_by)


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The items of a dict, such as `config`, count as arguments of their own."""
    given = {names[i] if i < len(names) else f"argument {i + 1}": value for i, value in enumerate(args)} | dict(kwargs)
    spread = (value.items() if isinstance(value, dict) else [(name, value)] for name, value in given.items())
    return {str(name): value for items in spread for name, value in items}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _SCALARS:
                yield from tensors_in(item)


def sizes_in(value: Any, code: str) -> Iterator[tuple[str, int]]:
    """Each size of a tensor and each whole number in a value, with the code that gives it. `code` gives the value."""
    if isinstance(value, torch.Tensor):
        yield from ((f"{code}.shape[{axis}]", size) for axis, size in enumerate(value.shape))
    elif type(value) is int:
        yield code, value
    elif isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from sizes_in(item, f"{code}[{key!r}]")


def described(value: Any) -> Any:
    """Plain data, which is equal for two loads of a file that do the same."""
    if type(value) in _SCALARS:
        return "an address" if type(value) is int and value >= _FIRST_ADDRESS else value
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{tuple(value.shape)}{value.stride()}"
    if isinstance(value, tuple | list | dict):
        return tuple(map(described, value.items() if isinstance(value, dict) else value))
    if type(value).__name__ == "constexpr":
        return described(value.value)
    return str(value) if type(value).__name__ == "dtype" else type(value).__name__


class Unknown:
    """A result that only the device could give. Whatever is done to it gives another."""

    def _another(self, *args: Any, **kwargs: Any) -> "Unknown":
        return Unknown()

    __call__ = __getitem__ = __setitem__ = __enter__ = __neg__ = _another
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __matmul__ = _another
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rmatmul__ = _another
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __pow__ = __invert__ = __abs__ = _another
    __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = __rpow__ = _another

    def __exit__(self, *error: Any) -> None: ...

    def __getattr__(self, name: str) -> "Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        return Unknown()

    def __iter__(self) -> Iterator["Unknown"]:
        """It has as many parts as it is unpacked into."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[operation] != "UNPACK_SEQUENCE":
            raise TypeError("it goes through a result that only the device can give")
        return iter([Unknown() for _ in range(count)])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`out.copy_(unknown)` is still `out`."""
        is_in_place = getattr(function, "__name__", "").endswith("_") and isinstance(args[0], torch.Tensor)
        return args[0] if is_in_place else Unknown()


class DeviceFunction:
    """Its calls are recorded as launches. It may turn out to be a module or a Triton kernel: `member` finds its own."""

    def __init__(self, name: str, arguments: Sequence[str] = (), member: Callable[[str], Any] | None = None) -> None:
        self.__name__, self._arguments, self._member = name, arguments, member or DeviceFunction

    def __call__(self, *args: Any, **kwargs: Any) -> Unknown:
        return self._launch((), *args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Unknown]:
        return partial(self._launch, grid)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._member(name)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Unknown:
        TRACE.opaque_launch(self.__name__, by_name(self._arguments, args, kwargs), grid)
        return Unknown()
