"""A Triton driver that compiles for the MI355X, and runs each launch on the emulator with CPU tensors."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from autotune.core.devices import MI355X
from autotune.emulator.code_object import CodeObject, load_code
from autotune.emulator.errors import Unsupported
from autotune.emulator.machine import Machine
from autotune.emulator.wave import LANES
from autotune.launches.active_driver import active_driver, driving_with
from autotune.launches.standin.driver import StandInDriver

_FORMATS = {"fp32": "f", "fp64": "d", "i1": "b", "u1": "B", "i8": "b", "i16": "h", "i32": "i", "i64": "q"}
_FORMATS |= {"u32": "I", "u64": "Q"}
_NULL = bytes(8)
_DEVICE = 950  # Triton keeps loaded kernels by device number, and a real GPU must not be handed ours


def _packed(kind: str, value: Any) -> bytes:
    if kind.startswith("*"):
        return _NULL if value is None else struct.pack("<Q", value.data_ptr())
    if kind not in _FORMATS:
        raise Unsupported(f"the emulator lacks arguments of type {kind}")
    return struct.pack("<" + _FORMATS[kind], value)


def active_machine() -> Machine:
    return active_driver().machine


class EmulatingDriver(StandInDriver):
    def __init__(self, machine: Machine) -> None:
        super().__init__(MI355X)
        self.machine = machine

    def get_current_device(self) -> int:
        return _DEVICE

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def load_binary(self, *args: Any) -> tuple[Any, ...]:
        name, elf = args[:2]
        _, _, *resources = super().load_binary(*args)
        return None, load_code(elf, name), *resources  # no module, which Triton would later have the real driver unload

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        kinds, threads = list(source.signature.values()), metadata.num_warps * LANES

        def launch(x: int, y: int, z: int, stream: int, code: CodeObject, *args: Any) -> None:
            given = zip(kinds, args[len(args) - len(kinds) :], strict=True)
            values = [_packed(kind, value) for kind, value in given if kind != "constexpr"]
            kernarg = code.pack_arguments([*values, _NULL, _NULL], (x, y, z), threads)  # two unused scratch pointers
            tensors = [value for value in args if isinstance(value, torch.Tensor)]
            # Triton keeps this function for later launches, which may be on another machine.
            active_machine().launch(code, (x, y, z), threads, kernarg, tensors, metadata.shared)

        return launch


@contextmanager
def emulating(machine: Machine) -> Iterator[Machine]:
    """Inside this, Triton's launches run on `machine`."""
    with driving_with(EmulatingDriver(machine)):
        yield machine
