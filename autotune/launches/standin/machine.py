"""The stand-in GPU as a whole. It takes over the process, so only workers make one."""

import contextlib
import importlib.util
import inspect
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from autotune.core.devices import Device
from autotune.launches import hook
from autotune.launches.flow import loops_by
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch
from autotune.launches.standin.driver import StandInDriver
from autotune.launches.standin.host import host_answers, record_built_extensions
from autotune.launches.standin.tensors import PassForGpu, RecordOperators
from autotune.launches.standin.trace import OWN_RACE, TRACE, Trace, Unknown, by_name

Perform = Callable[[Launch, Any, Callable[[], Any]], None]  # gets its grid, and what has Triton compile and launch it


class StandInGpu(hook.Listener):
    """Inside `recording`, code finds this device in torch and Triton, and all that it asks of it goes to `TRACE`.

    with_triton: False saves importing Triton, for code that does not use it.
    """

    hears_autotuners = hears_plain_kernels = True
    active: "StandInGpu"

    def __init__(self, device: Device, with_triton: bool = True) -> None:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
        torch.set_num_threads(1)
        self.device, self.driver = device, StandInDriver(device)
        self._answers = host_answers(device)
        self._perform: Perform | None = None
        if with_triton and importlib.util.find_spec("triton"):
            import triton.testing

            self.driver.install()
            hook.listen(self)
            self._answers = [*self._answers, (triton.testing, {"do_bench": _do_bench})]
            inspect.getblock = _remembering(inspect.getblock)  # type: ignore[assignment]
        record_built_extensions()
        StandInGpu.active = self

    @contextlib.contextmanager
    def running(self, perform: Perform | None = None) -> Iterator[None]:
        """Like `recording`, but tensors are the CPU's and have values. Triton's launches go to `perform`."""
        self._perform = perform
        try:
            with self.recording(has_values=True):
                yield
        finally:
            self._perform = None

    @contextlib.contextmanager
    def recording(self, compiles: bool = False, has_values: bool = False) -> Iterator[None]:
        """Starts a new call in the trace. With `compiles`, Triton's kernels are compiled too, and so cached."""
        before = TRACE.is_on, TRACE.compiles
        with contextlib.ExitStack() as stack:
            if not TRACE.is_on:
                for module, answers in self._answers:
                    stack.callback(vars(module).update, {name: vars(module).get(name) for name in answers})
                    vars(module).update(answers)
                stack.enter_context(PassForGpu(torch.device("cpu" if has_values else "meta")))
                stack.enter_context(contextlib.nullcontext() if has_values else RecordOperators())
            TRACE.start_call()
            TRACE.is_on, TRACE.compiles = True, compiles
            try:
                yield
            finally:
                TRACE.is_on, TRACE.compiles = before

    def record(self, call: Callable[..., Any], inputs: tuple[Any, ...], compiles: bool = True) -> Trace:
        """The trace of one call on meta tensors. A compile error is raised even if the call has caught it."""
        with self.recording(compiles):
            TRACE.note(inputs)
            TRACE.step(call(*inputs))
        if TRACE.compile_error:
            raise TRACE.compile_error
        return TRACE

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            launch = Launch.of(kernel.launched, args, kwargs)
            if TRACE.is_on and kernel.is_plain:
                return TRACE.now_and_on_replay(_launch, launch, partial(run, *args, **kwargs), self._perform)
            if TRACE.is_on and len(kernel.configs) > 1 and not kernel.chooses_for_itself:
                return launch.run(launch.as_triton_prunes()[0]) if self._perform else _left_to_triton(launch)
            return run(*args, **kwargs)

        return recorded


def _launch(launch: Launch, compile_and_run: Callable[[], Any], perform: Perform | None) -> Any:
    kernel = launch.triton
    arguments = kernel.global_constants | by_name(list(kernel.parameters), launch.args, launch.values)
    if not launch.kwargs["warmup"]:
        grid = launch.grid(kernel.defaults | arguments) if callable(launch.grid) else launch.grid
        TRACE.launch(launch.kernel, arguments, grid, loops_by(kernel.function))
        if perform:
            with torch._C.DisableTorchFunction():
                perform(launch, grid, compile_and_run)
    if not TRACE.compiles or any(isinstance(value, Unknown) for value in arguments.values()):
        TRACE.note(launch.kernel, arguments)
        return Unknown()
    try:
        return compile_and_run()
    except Exception as error:
        TRACE.compile_error = error
        raise


def _left_to_triton(launch: Launch) -> Unknown:
    """Which of several configs runs is Triton's to say, so none of them is recorded."""
    TRACE.caveats.add(f"triton.autotune chooses the config of {launch.kernel} at run time.")
    TRACE.touch(launch.args, launch.kwargs)
    TRACE.note(launch.args, launch.values, launch.grid)
    kernel, configs, grid = launch.triton, launch.triton.configs, launch.grid
    arguments = by_name(list(kernel.parameters), launch.args, launch.values)
    with contextlib.suppress(Exception):  # the user's pruner and grid may want what only a real launch has
        configs = launch.as_triton_prunes()
        grid = grid(kernel.defaults | arguments | configs[0].all_kwargs()) if callable(grid) else grid
    listed = ({**each.kwargs, "num_warps": each.num_warps, "num_stages": each.num_stages} for each in configs)
    texts = [" ".join(f"{name}={value}" for name, value in values.items()) for values in listed]
    TRACE.now_and_on_replay(TRACE.launch, launch.kernel, arguments, grid, loops_by(kernel.function), texts)
    return Unknown()


def _do_bench(call: Callable[[], Any], *args: Any, quantiles: Any = None, **kwargs: Any) -> Any:
    TRACE.caveats.add(OWN_RACE)
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


def _remembering(getblock: Callable[[list[str]], list[str]]) -> Callable[[list[str]], list[str]]:
    """Most of the time that loading a file takes is `triton.jit` finding where each kernel's text ends."""
    remembered = cache(lambda lines: getblock(list(lines)))
    return lambda lines: list(remembered(tuple(lines)))
