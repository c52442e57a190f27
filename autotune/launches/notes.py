"""Which Triton kernels a piece of code launches on a real device, with the launches made or left out."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from autotune.launches import hook
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch

AMD_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")


class Noted(NamedTuple):
    """A launch as plain data. others: its other numbers, options and grid."""

    kernel: str
    constants: dict[str, Any]
    others: dict[str, Any]


class _Noter(hook.Listener):
    """Hears of the launches of the thread that made it."""

    hears_autotuners = hears_plain_kernels = True

    def __init__(self, skips: bool) -> None:
        self._skips, self._thread = skips, threading.get_ident()
        self._is_inside = False
        self.launches: list[Noted] = []

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside or threading.get_ident() != self._thread or kwargs.get("warmup"):
                return run(*args, **kwargs)
            launch = Launch.of(kernel.launched, args, kwargs)
            plain = {n: v for n, v in (launch.positional | kwargs).items() if type(v) in (int, bool, str, type(None))}
            constants = {name: plain.pop(name) for name in kernel.constexprs if name in plain}
            grid = None if callable(launch.grid) else tuple(launch.grid)
            self.launches.append(Noted(launch.kernel, constants, plain | {"grid": grid}))
            self._is_inside = True
            try:
                return None if self._skips else run(*args, **kwargs)
            finally:
                self._is_inside = False

        return noted


@contextmanager
def noting_launches(skips: bool = False) -> Iterator[list[Noted] | None]:
    """Gives None if Triton has not been imported."""
    if "triton" not in sys.modules:
        yield None
        return
    with hook.listening(noter := _Noter(skips)):
        yield noter.launches


class _WithoutAmdOptions(hook.Listener):
    """Triton's other backends refuse them."""

    hears_plain_kernels = True

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        foreign = set(AMD_OPTIONS) - kernel.parameters.keys()
        return lambda *args, **kwargs: run(*args, **{name: v for name, v in kwargs.items() if name not in foreign})


@cache
def drop_amd_options() -> None:
    """For the rest of this process, so that code for AMD's GPUs runs on another's."""
    hook.listen(_WithoutAmdOptions())
