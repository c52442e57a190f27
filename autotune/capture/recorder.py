"""Inside the program: each distinct launch is saved and counted, and Triton is kept from tuning it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.capture.folder import (
    MOST_LAUNCHES,
    VARIABLE,
    CapturedKernel,
    CaptureFolder,
    CountsTable,
    LaunchCounts,
    LaunchFolder,
    Unreplayable,
)
from autotune.capture.plans import Planner, given_config
from autotune.core.devices import CPU
from autotune.core.toolchain import base_versions
from autotune.errors import summarise
from autotune.launches import hook
from autotune.launches.compile_cache import build_launchers_beside_compiles
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch
from autotune.records import Shape
from autotune.serve.kernel_choice import LaunchDemand
from autotune.serve.startup import under_our_name
from autotune.tasks.triton_kernel import identify, text_of

_LARGER = 4  # a launch with the same key is saved again if its tensors are this many times larger
_LEAD_CYCLES = 10_000_000  # the GPU sleeps while the host makes a launch that is timed


class _CurrentLaunch(threading.local):
    """The launch that a thread is making."""

    is_inside = False  # a launch passes through several `run` methods, and counts once
    config: Any = None  # for the autotuner's next miss


@dataclass
class _Met:
    """A kernel and key that this process has launched. `size` is that of the tensors which were saved."""

    slot: int
    folder: LaunchFolder
    size: int
    counts: LaunchCounts


def start() -> None:
    """Called in each process of the program when it has imported Triton."""
    if VARIABLE in os.environ and Path(os.environ[VARIABLE]).is_dir():  # else it has outlived the command
        hook.listen(_LaunchSaver(CaptureFolder(Path(os.environ[VARIABLE]))))
        build_launchers_beside_compiles()


class _LaunchSaver(hook.Listener):
    """Saves each distinct launch once, counts and times them all, and gives autotuners a config to get on with."""

    hears_misses = hears_autotuners = True

    def __init__(self, folder: CaptureFolder) -> None:
        self._folder, self._wanted, self._current = folder, folder.wanted(), _CurrentLaunch()
        self.hears_plain_kernels = self._wanted.widen
        self._start_counting()
        os.register_at_fork(after_in_child=self._start_counting)

    def _start_counting(self) -> None:
        self._table: CountsTable | None = None
        self._met: dict[tuple[str, Shape], _Met] = {}
        self._slots = 0
        self._lock = threading.RLock()

    def wrap(self, kernel: Kernel, run: hook.Run) -> hook.Run:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            current = self._current
            if current.is_inside or kwargs.get("warmup") or "grid" not in kwargs:
                return run(*args, **kwargs)
            current.is_inside = True
            try:
                return self._record(Launch.of(kernel.launched, args, kwargs), partial(run, *args, **kwargs))
            finally:
                current.is_inside, current.config = False, None

        return recorded

    def missed(self, launch: Launch) -> Any:
        return self._current.config or self._provisional_config(launch)

    def _provisional_config(self, launch: Launch) -> Any:
        """An earlier run's winner; else the one likeliest to compile quickly and to fit, of those not known to fail."""
        demand = LaunchDemand(launch, [self._wanted.store] if self._wanted.store else [])
        listed = sorted(launch.allowed, key=lambda config: (text_of(config) in demand.barred, _compile_effort(config)))
        for config in (*demand.configs("exact"), *listed):
            with contextlib.suppress(Exception):  # the launch itself meets the same error, as it would without us
                launch.load(config)
                return config
        return listed[0]

    def _record(self, launch: Launch, run: Callable[[], Any]) -> Any:
        import torch
        from torch._subclasses.fake_tensor import is_fake

        tensors = [value for value in (*launch.args, *launch.kwargs.values()) if isinstance(value, torch.Tensor)]
        if any(tensor.is_meta or is_fake(tensor) for tensor in tensors):  # a trace, not a launch
            return run()
        on_gpu, identity = not launch.triton.is_interpreted, identify(launch.launched)
        in_graph = on_gpu and torch.cuda.is_current_stream_capturing()
        name, key, size = identity.name, identity.key(launch.args, launch.kwargs), sum(each.nbytes for each in tensors)
        with self._lock:
            met = self._met.get((name, key))
            if (met is None or (size > _LARGER * met.size and not in_graph)) and self._slots < MOST_LAUNCHES:
                device = launch.device if on_gpu else CPU
                folder = self._folder.launch_folder(name, key.key, device.key, size, in_graph)
                met = self._met[name, key] = _Met(self._slots, folder, -1 if in_graph else size, LaunchCounts())
                self._slots += 1
                self._meet(launch, CapturedKernel(name, key, device), folder, in_graph, run)
        if met is None:
            return run()
        number = met.counts.launches + 1
        if in_graph or number & (number - 1):  # timing waits for the GPU, so it is done ever more rarely
            result, counts = run(), LaunchCounts(1)
        else:
            result, counts = _timed(run, on_gpu, is_first=number == 1)
        with self._lock:
            met.counts += counts
            self._table = self._table or CountsTable(self._folder)
            self._table.put(met.slot, met.folder, met.counts)
        return result

    def _meet(
        self, launch: Launch, captured: CapturedKernel, folder: LaunchFolder, in_graph: bool, run: hook.Run
    ) -> None:
        """Save a launch that is new, while the config that the program will use is compiled."""
        launch.allowed = [given_config(launch)] if launch.triton.is_plain else launch.as_triton_prunes()
        saving = None
        if folder.claim() and self._wanted.includes(captured.kernel):
            with _skipped_on_error(captured, folder):
                if in_graph:
                    raise Unreplayable("it was only launched while a graph was being captured")
                saving = self._start_saving(launch, captured, folder)
        if launch.triton.is_plain:
            run(warmup=True)
        else:
            self._current.config = self._provisional_config(launch)
        if saving:
            with _skipped_on_error(captured, folder):
                saving.result()
                folder.mark_whole()

    def _start_saving(self, launch: Launch, captured: CapturedKernel, folder: LaunchFolder) -> Future[None]:
        import torch

        from autotune.capture.snapshot import Snapshot

        kernel, on_gpu = launch.triton, captured.device != CPU
        if kernel.variadic:
            raise Unreplayable(f"it takes a variable number of arguments, *{kernel.variadic}")
        if kernel.is_collective:
            raise Unreplayable("it is a collective: it talks to other GPUs")
        planner = Planner(launch, self._wanted.widen)
        snapshot = Snapshot(launch.positional | launch.values, on_gpu)
        snapshot.require_room(self._folder, captured.device, self._wanted.keep_gb)
        if on_gpu:
            torch.cuda.synchronize()  # another stream may still be making the inputs
        snapshot.require_no_addresses()
        snapshot.write_recipe(folder, kernel.jit, planner.plans, kernel.zeroed)
        folder.describe(
            replace(
                captured,
                source=identify(launch.launched).fingerprint,
                versions=base_versions(),
                is_plain=kernel.is_plain,
                listed=planner.listed,
                barred=planner.barred,
                widened=planner.widened,
                free_options=planner.free_options,
                layouts=snapshot.layouts,
            )
        )
        return ThreadPoolExecutor(1).submit(snapshot.write_storages, folder)


def _compile_effort(config: Any) -> tuple[int, int, int]:
    tiles = math.prod(size for size in config.kwargs.values() if type(size) is int and size > 0)
    return abs((config.num_warps or 4) - 4), tiles, config.num_stages or 0


@contextlib.contextmanager
def _skipped_on_error(captured: CapturedKernel, folder: LaunchFolder) -> Iterator[None]:
    """Nothing that goes wrong with saving a launch may stop the program."""
    with under_our_name():
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Unreplayable) else f"it can't be saved: {summarise(error)}"
            with contextlib.suppress(Exception):
                folder.drop_storages()
                folder.describe(replace(captured, skipped=reason))


def _timed(launch: Callable[[], Any], on_gpu: bool, is_first: bool) -> tuple[Any, LaunchCounts]:
    """A later launch may have to compile for other constants. The GPU then waits for the host, and it is not timed."""
    import torch

    if not on_gpu:
        started = time.perf_counter()
        return launch(), LaunchCounts(1, 1, (time.perf_counter() - started) * 1e6)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_LEAD_CYCLES)
    start.record()
    result = launch()
    end.record()
    if start.query() and not is_first:
        return result, LaunchCounts(1)
    end.synchronize()
    return result, LaunchCounts(1, 1, start.elapsed_time(end) * 1e3)
