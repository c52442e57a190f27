"""Inside the program: each distinct launch is saved and counted, and Triton is kept from tuning it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from autotune.capture.folder import (
    MOST_KEYS,
    MOST_LAUNCHES,
    CapturedKernel,
    CaptureFolder,
    CountsTable,
    LaunchCounts,
    LaunchFolder,
    Unreplayable,
)
from autotune.capture.guest import folder_in_use, harmless, imported, skipped_on_error
from autotune.core.devices import CPU
from autotune.core.toolchain import base_versions, knobs
from autotune.errors import Cause
from autotune.launches import hook
from autotune.launches.compile_cache import build_launchers_beside_compiles
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch, hides_dtype
from autotune.records import Shape
from autotune.serve.evidence import sizes_digest, sizes_in
from autotune.serve.kernel_choice import LaunchDemand
from autotune.tasks.definitions import definitions_reached
from autotune.tasks.triton_kernel import encode, identify, text_of

if TYPE_CHECKING:
    from autotune.capture.witnesses import WitnessChoice

_DOUBTS: dict[Cause | None, int] = {Cause.DISPUTED: 1, Cause.SUSPECT: 2}  # a config that has failed comes after these
_QUICKEST_WARPS = 8  # to compile, since each thread has less code
_MOST_SIZES = 4096  # that are remembered for one key
_SPARE_SHARE = 0.5  # of --keep-gb; the rest is for launches that are the first or the largest of their key
_LEAD_CYCLES = 10_000_000  # the GPU sleeps while the host makes a launch that is timed


class _CurrentLaunch(threading.local):
    """The launch that a thread is making."""

    is_inside = False  # a launch passes through several `run` methods, and counts once
    config: Any = None  # for the autotuner's next miss


@dataclass
class _Saved:
    """A launch that this process has saved, with the counts of the launches that are most like it."""

    slot: int
    folder: LaunchFolder
    tensor_bytes: int
    counts: LaunchCounts = field(default_factory=LaunchCounts)


@dataclass
class _Met:
    """A kernel and key that this process has launched."""

    choice: "WitnessChoice"
    saved: list[_Saved] = field(default_factory=list)
    by_sizes: dict[object, _Saved] = field(default_factory=dict)
    config: Any = None  # the one that the program was given


def start() -> None:
    """Called in each process of the program when it has imported Triton."""
    if folder := folder_in_use():
        with harmless():
            hook.listen(_LaunchSaver(folder))
            build_launchers_beside_compiles()


class _LaunchSaver(hook.Listener):
    """Saves each distinct launch once, counts and times them all, and gives autotuners a config to get on with."""

    hears_misses = hears_autotuners = True

    def __init__(self, folder: CaptureFolder) -> None:
        self._folder, self._wanted, self._current = folder, folder.wanted, _CurrentLaunch()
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
            current, saved = self._current, None
            if current.is_inside or kwargs.get("warmup") or "grid" not in kwargs:
                return run(*args, **kwargs)
            current.is_inside, call = True, partial(run, *args, **kwargs)
            try:
                with harmless():
                    saved = self._most_alike(Launch.of(kernel.launched, args, kwargs), call)
                return self._counted(call, saved, not kernel.is_interpreted) if saved else call()
            finally:
                current.is_inside, current.config = False, None

        return recorded

    def missed(self, launch: Launch) -> Any:
        with harmless():
            return self._current.config or self._provisional_config(launch)

    def _provisional_config(self, launch: Launch) -> Any:
        """An earlier run's winner; else the one likeliest to compile quickly and to fit, of those least in doubt."""
        demand = LaunchDemand(launch, [self._wanted.store] if self._wanted.store else [])

        def doubt(config: Any) -> int:
            failure = demand.barred.get(text_of(config))
            return _DOUBTS.get(failure.trial.cause, len(_DOUBTS) + 1) if failure else 0

        listed = sorted(launch.allowed, key=lambda config: (doubt(config), _compile_effort(config)))
        for config in (*demand.configs("exact"), *listed):
            with contextlib.suppress(Exception):  # the launch itself meets the same error, as it would without us
                launch.load(config)
                return config
        return listed[0]

    def _most_alike(self, launch: Launch, run: hook.Run) -> _Saved | None:
        """Of the saved launches, among which this one may now be."""
        import torch
        from torch._subclasses.fake_tensor import is_fake

        witnesses = imported("witnesses")
        tensors = witnesses.all_tensors(launch)
        if any(tensor.is_meta or is_fake(tensor) for tensor in tensors.values()):  # a trace, not a launch
            return None
        on_gpu, identity = not launch.triton.is_interpreted, identify(launch.launched)
        in_graph = on_gpu and torch.cuda.is_current_stream_capturing()
        name, key = identity.name, identity.key(launch.args, launch.kwargs)
        size, sizes = sum(each.nbytes for each in tensors.values()), sizes_in(tuple(launch.arguments.values()))
        with self._lock:
            if (name, key) not in self._met and len(self._met) >= MOST_KEYS:
                return None
            met = self._met.setdefault((name, key), _Met(witnesses.WitnessChoice()))
            is_wanted = self._wanted.includes(name) and not in_graph
            is_witness = is_wanted and met.choice.wants(launch, tensors, sizes not in met.by_sizes)
            if (is_witness or not met.saved) and self._slots < MOST_LAUNCHES:
                device, digest = launch.device if on_gpu else CPU, sizes_digest(launch.arguments)
                is_late = len(met.saved) if sizes in met.by_sizes else 0
                folder = self._folder.launch_folder(name, key.key, device.key, digest, is_late, in_graph, knobs())
                met.saved.append(saved := _Saved(self._slots, folder, size))
                met.by_sizes[sizes], self._slots = saved, self._slots + 1
                self._meet(launch, met, CapturedKernel(name, key, device, digest, size), in_graph, run)
            elif sizes not in met.by_sizes and met.saved and not in_graph:
                if len(met.by_sizes) >= _MOST_SIZES:  # such as with a seed among the arguments
                    met.by_sizes.clear()
                met.by_sizes[sizes] = min(reversed(met.saved), key=lambda each: abs(each.tensor_bytes - size))
            return met.by_sizes.get(sizes) or next(reversed(met.saved), None)

    def _counted(self, run: Callable[[], Any], saved: _Saved, on_gpu: bool) -> Any:
        import torch

        number = saved.counts.launches + 1
        if number & (number - 1) or (on_gpu and torch.cuda.is_current_stream_capturing()):
            result, counts = run(), LaunchCounts(1)  # timing waits for the GPU, so it is done ever more rarely
        else:
            result, counts = _timed(run, on_gpu, is_first=number == 1)
        with self._lock, harmless():
            saved.counts += counts
            self._table = self._table or CountsTable(self._folder)
            self._table.put(saved.slot, saved.folder, saved.counts)
        return result

    def _meet(self, launch: Launch, met: _Met, captured: CapturedKernel, in_graph: bool, run: hook.Run) -> None:
        """Save a launch that is new, while the config that the program will use is compiled."""
        launch.allowed = (
            [imported("plans").given_config(launch)] if launch.triton.is_plain else launch.as_triton_prunes()
        )
        *earlier, saved = met.saved
        folder, saving = saved.folder, None
        if folder.claim() and self._wanted.includes(captured.kernel):
            with skipped_on_error(captured, folder):
                if in_graph:
                    raise Unreplayable("it was only launched while a graph was being captured")
                is_spare = any(each.tensor_bytes >= saved.tensor_bytes and each.folder.is_whole() for each in earlier)
                saving = self._start_saving(launch, captured, folder, _SPARE_SHARE if is_spare else 1)
        with contextlib.suppress(Exception):  # the launch itself meets the same error
            if launch.triton.is_plain:
                run(warmup=True)
            elif met.config is None:
                self._current.config = met.config = self._provisional_config(launch)
            else:
                launch.load(met.config)
        if saving:
            with skipped_on_error(captured, folder):
                saving.result()
                folder.note_config(encode(met.config or launch.allowed[0]))
                folder.mark_whole()

    def _start_saving(
        self, launch: Launch, captured: CapturedKernel, folder: LaunchFolder, share: float
    ) -> Future[None]:
        import torch

        from autotune.capture.plans import Planner
        from autotune.capture.snapshot import Snapshot

        kernel, on_gpu = launch.triton, captured.device != CPU
        if kernel.variadic:
            raise Unreplayable(f"it takes a variable number of arguments, *{kernel.variadic}")
        if kernel.is_collective:
            raise Unreplayable("it is a collective: it talks to other GPUs")
        planner = Planner(launch, self._wanted.widen)
        snapshot = Snapshot(launch.positional | launch.values, on_gpu)
        snapshot.require_room(self._folder, captured.device, self._wanted.keep_gb * share)
        if on_gpu:
            torch.cuda.synchronize()  # another stream may still be making the inputs
        snapshot.require_no_addresses()
        snapshot.write_recipe(folder, (kernel.jit, planner.plans), kernel.zeroed)
        folder.describe(
            replace(
                captured,
                source=identify(launch.launched).fingerprint,
                file=os.path.abspath(file := kernel.function.__code__.co_filename),
                definitions=definitions_reached(file, [kernel.function]),
                versions=base_versions(),
                knobs=knobs(),
                listed=planner.listed,
                barred=planner.barred,
                widened=planner.widened,
                free_options=planner.free_options,
                plans=set(planner.plans),
                layouts=snapshot.layouts,
                hides_dtypes=not kernel.is_plain and any(map(hides_dtype, launch.arguments.values())),
                has_atomics=kernel.uses("^atomic_"),
                rounds_coarsely=kernel.uses("float16|float8|^dot|mma|mfma" if on_gpu else "float16|float8"),
            )
        )
        return ThreadPoolExecutor(1).submit(snapshot.write_storages, folder)


def _compile_effort(config: Any) -> tuple[int, int, int]:
    tiles = math.prod(size for size in config.kwargs.values() if type(size) is int and size > 0)
    return abs((config.num_warps or 4) - _QUICKEST_WARPS), tiles, config.num_stages or 0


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
