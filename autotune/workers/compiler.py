"""A compile worker: it calls a variant on meta tensors, so that Triton's cache holds the kernels before they run."""

import os
import pickle
import time
from contextlib import suppress
from functools import cache

import torch

from autotune.core.devices import Device
from autotune.errors import Cause, cause_of
from autotune.launches.compile_cache import letting_go, share_compiles
from autotune.launches.compiling import explain, is_compile_error
from autotune.launches.layouts import on_meta, without_values
from autotune.launches.standin.driver import resources
from autotune.launches.standin.machine import StandInGpu
from autotune.launches.standin.trace import TRACE, Trace
from autotune.records import Candidate, Compiled, Config, Shape, Status
from autotune.spaces.space import is_storable
from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library
from autotune.workers.transport import unpack

_META = torch.device("meta")


class Compiler:
    """Lives in a compile worker. `payload` is the packed task that its calls mean unless they name another."""

    def __init__(self, payload: bytes, device: Device) -> None:
        os.nice(5)  # the measuring worker's launches must not wait for a core
        self._device = device
        self._gpu = StandInGpu(device)
        for name in BUILT_IN_LIBRARIES:  # a task's file may import one, so its variants can't be asked first
            find_library(name).stand_in(device)
        self._unpack = cache(unpack)
        self._task = self._unpack(payload)
        self._gpu.driver.warm_up()
        share_compiles()
        self._gpu.driver.cheapen_compiles()
        for variant in self._task.variants:
            if variant.preload:
                with suppress(Exception), self._gpu.recording():  # its first config meets the same error
                    variant.preload()

    @letting_go()
    def describe(self, shape: Shape) -> bytes:
        """The inputs' layouts where no device can make them."""
        try:
            inputs = self._task.make_inputs(shape, _META, 0)
        except Exception:  # most `make_inputs` need a real device, if only for a generator
            inputs = self._task.make_inputs(shape, torch.device("cpu"), 0)
        return pickle.dumps(without_values(inputs))

    @letting_go()
    def build(self, payload: bytes, variant: str) -> None:
        if build := self._unpack(payload).variant(variant).build:
            build(self._device)

    @letting_go()
    def compile(self, shape: Shape, layouts: bytes, candidate: Candidate, payload: bytes = b"") -> Compiled:
        task = self._unpack(payload) if payload else self._task
        started = time.perf_counter()
        TRACE.forget()
        try:
            call = task.variant(candidate.variant).bind(shape, _META, candidate.config)
            trace = self._gpu.record(call, on_meta(pickle.loads(layouts)))
        except Exception as error:
            is_own = is_compile_error(error) or cause_of(error) == Cause.REFUSED
            status = Status.COMPILE_FAILED if is_own and not TRACE.is_guessed else None
            return Compiled(
                candidate, status, explain(error), seconds=time.perf_counter() - started, cause=cause_of(error)
            )
        if trace.is_guessed:  # its kernels are in the cache now, if the guess was right
            return Compiled(candidate, None, "it reads a tensor's values on the host")
        if not trace.compiled:
            return Compiled(candidate, None, "it launches no Triton kernel")
        kernels = tuple(map(resources, trace.compiled))
        ran = _what_ran(candidate.config, trace)
        return Compiled(candidate, Status.OK, "", trace.digest, ran, kernels, time.perf_counter() - started)


def _what_ran(asked: Config, trace: Trace) -> Config | None:
    """The config as it reached the compiler, in the launch that takes most of its parameters."""
    constants = max((launch.values for launch in trace.compiled), key=lambda found: len(found.keys() & asked.keys()))
    ran = {
        name: constants[name] if name in constants and is_storable(constants[name]) else asked[name] for name in asked
    }
    return None if ran == asked else ran
