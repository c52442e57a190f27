"""A compile worker: it calls a variant on meta tensors, so that Triton's cache holds the kernels before they run."""

import os
import pickle
import time
import traceback
from functools import cache

import torch

from autotune.core.devices import Device
from autotune.errors import cause_of, summarise
from autotune.launches.layouts import on_meta, without_values
from autotune.launches.shared_compiles import letting_go, share_compiles
from autotune.launches.standin_driver import StandInDriver, Trace
from autotune.records import Candidate, Compiled, Config, Shape, Status
from autotune.spaces.space import is_storable
from autotune.tasks.library import BUILT_IN_LIBRARIES, find_library
from autotune.workers.transport import unpack

_META = torch.device("meta")


class Compiler:
    def __init__(self, payload: bytes, device: Device) -> None:
        for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            os.environ[variable] = ""
        os.nice(5)  # the measuring worker's launches must not wait for a core
        torch.set_num_threads(1)
        self._device = device
        self._driver = StandInDriver(device).install()
        for name in BUILT_IN_LIBRARIES:  # a task's file may import one, so its variants can't be asked first
            find_library(name).stand_in(device)
        self._unpack = cache(unpack)
        self._task = self._unpack(payload)
        self._driver.warm_up()
        share_compiles()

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
        try:
            call = task.variant(candidate.variant).bind(shape, _META, candidate.config)
            trace = self._driver.record(call, on_meta(pickle.loads(layouts)))
        except Exception as error:
            status = Status.COMPILE_FAILED if is_compile_error(error) else None
            return Compiled(
                candidate, status, explain(error), seconds=time.perf_counter() - started, cause=cause_of(error)
            )
        if not trace.launches:
            return Compiled(candidate, None, "it launches no Triton kernel")
        kernels = tuple(launch.resources for launch in trace.launches)
        ran = _what_ran(candidate.config, trace)
        return Compiled(candidate, Status.OK, "", trace.digest, ran, kernels, time.perf_counter() - started)


def _what_ran(asked: Config, trace: Trace) -> Config | None:
    """The config as it reached the compiler, in the launch that takes most of its parameters."""
    constants = max((launch.constants for launch in trace.launches), key=lambda found: len(found.keys() & asked.keys()))
    ran = {
        name: constants[name] if name in constants and is_storable(constants[name]) else asked[name] for name in asked
    }
    return None if ran == asked else ran


def is_compile_error(error: BaseException) -> bool:
    """Triton's own verdicts, and failures of its compiler passes, which arrive as plain RuntimeErrors."""
    if any(cls.__name__ in ("CompilationError", "OutOfResources", "PTXASError") for cls in type(error).__mro__):
        return True
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    in_backend = bool(files) and "/triton/backends/" in files[-1] and files[-1].endswith("compiler.py")
    return in_backend and isinstance(error, RuntimeError)


def explain(error: BaseException) -> str:
    """The innermost cause first: Triton wraps it in one excerpt of source for each call level."""
    while error.__cause__ and type(error).__name__ == "CompilationError":
        error = error.__cause__
    message = getattr(error, "error_message", None)
    return f"{type(error).__name__}: {message}\n{error}" if message else summarise(error)
