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
    CapturedKernel,
    CaptureFolder,
    CountsTable,
    LaunchCounts,
    LaunchFolder,
    Note,
    Unreplayable,
)
from autotune.capture.guest import folder_in_use, harmless, imported, skipped_on_error
from autotune.capture.quota import KeyQuota, SeedFinder
from autotune.core.devices import CPU
from autotune.core.toolchain import base_versions, knobs
from autotune.errors import Cause
from autotune.launches import hook
from autotune.launches.compile_cache import build_launchers_beside_compiles
from autotune.launches.kernel import Kernel
from autotune.launches.launch import Launch, hides_dtype
from autotune.records import Shape
from autotune.serve.evidence import for_any, sizes_as_text, sizes_in
from autotune.serve.kernel_choice import LaunchDemand
from autotune.serve.kernel_results import stored_seeds
from autotune.serve.startup import under_our_name
from autotune.tasks.definitions import definitions_reached
from autotune.tasks.triton_kernel import KernelIdentity, encode, identify, text_of

if TYPE_CHECKING:
    from autotune.capture.witnesses import WitnessChoice

_DOUBTS: dict[Cause | None, int] = {Cause.DISPUTED: 1, Cause.SUSPECT: 2}  # a config that has failed comes after these
_QUICKEST_WARPS = 8  # to compile, since each thread has less code
_MOST_SIZES = 4096  # that are remembered for one key
_SPARE_SHARE = 0.5  # of --keep-gb; the rest is for the largest launches of each kernel's first and largest keys
_FIRST_KEYS = 8
_MOST_WITNESSES = 1024  # of one kernel, beside the first of each key
_LEAD_CYCLES = 10_000_000  # the GPU sleeps while the host makes a launch that is timed


class _CurrentLaunch(threading.local):
    """The launch that a thread is making."""

    is_inside = False  # a launch passes through several `run` methods, and counts once
    config: Any = None  # for the autotuner's next miss


@dataclass
class _Saved:
    """A launch that this process has saved, with the counts of the launches that are most like it."""

    folder: LaunchFolder
    tensor_bytes: int
    earlier: LaunchCounts  # of its key, before that was kept
    counts: LaunchCounts = field(default_factory=LaunchCounts)


@dataclass
class _Met:
    """A kernel and key that this process has launched."""

    choice: "WitnessChoice"
    saved: list[_Saved] = field(default_factory=list)
    by_sizes: dict[object, _Saved] = field(default_factory=dict)
    config: Any = None  # the one that the program was given


@dataclass
class _Share:
    """What a kernel has taken of the capture. A factory's kernels have one between them."""

    quota: KeyQuota
    witnesses: int = 0
    largest_bytes: int = 0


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
        self.hears_plain_kernels, self._stores = self._wanted.widen, list(filter(None, [self._wanted.store]))
        self._start_counting()
        os.register_at_fork(after_in_child=self._start_counting)

    def _start_counting(self) -> None:
        self._table = CountsTable(self._folder)
        self._met: dict[tuple[str, Shape], _Met] = {}
        self._shares: dict[str, _Share] = {}
        self._seeds: dict[str, SeedFinder] = {}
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
        demand = LaunchDemand(launch, self._stores)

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

        if not self._wanted.includes((identity := identify(launch.launched)).name):
            return None
        witnesses = imported("witnesses")
        tensors = witnesses.all_tensors(launch)
        if any(tensor.is_meta or is_fake(tensor) for tensor in tensors.values()):  # a trace, not a launch
            return None
        on_gpu, key = not launch.triton.is_interpreted, identity.key(launch.args, launch.kwargs)
        in_graph = on_gpu and torch.cuda.is_current_stream_capturing()
        size, possible = sum(each.nbytes for each in tensors.values()), identity.possible_seeds(launch.arguments)
        with self._lock:
            seeds = self._seeds_of(launch, identity, key, possible) if possible else ()
            sizes = tuple(sizes_in(value) for name, value in launch.arguments.items() if name not in seeds)
            share = self._shares.setdefault(identity.family, _Share(KeyQuota(self._wanted.keys)))
            met, earlier = self._kept(identity, for_any(key, seeds), size, share.quota)
            if not met:
                return None
            has_room = not met.saved or share.witnesses < _MOST_WITNESSES
            is_witness = has_room and not in_graph and met.choice.wants(launch, tensors, sizes not in met.by_sizes)
            if is_witness or not met.saved:
                captured = CapturedKernel(
                    identity.name, key, launch.device if on_gpu else CPU, sizes_as_text(launch.arguments), size,
                    possible_seeds={name: launch.arguments[name] for name in possible},
                )  # fmt: skip
                place = key.key, captured.device.key, captured.sizes, len(met.saved) if sizes in met.by_sizes else 0
                folder = self._folder.launch_folder(identity.name, *place, in_graph, knobs())
                share.witnesses += bool(met.saved)
                met.saved.append(saved := _Saved(folder, size, LaunchCounts(earlier)))
                met.by_sizes[sizes] = saved
                self._meet(launch, met, share, captured, in_graph, run)
            elif sizes not in met.by_sizes and not in_graph:
                if len(met.by_sizes) >= _MOST_SIZES:
                    met.by_sizes.clear()
                met.by_sizes[sizes] = min(reversed(met.saved), key=lambda each: abs(each.tensor_bytes - size))
            return met.by_sizes.get(sizes) or met.saved[-1]

    def _seeds_of(self, launch: Launch, identity: KernelIdentity, key: Shape, possible: list[str]) -> set[str]:
        finder = self._seeds.get(identity.name)
        before = finder and (set(finder.seeds), set(finder.sizes))
        finder = self._seeds[identity.name] = finder or SeedFinder(stored_seeds(launch, self._stores))
        finder.hear(launch, key, possible)
        if before != (finder.seeds, finder.sizes):
            with under_our_name():
                for name in finder.seeds | finder.sizes:
                    self._folder.note(Note(identity.name, "seed" if name in finder.seeds else "no seed", name))
        return finder.seeds

    def _kept(self, identity: KernelIdentity, key: Shape, size: int, quota: KeyQuota) -> tuple[_Met | None, int]:
        """None for a key that is beyond its kernel's share. With it, the launches that it had before it was kept."""
        named = Shape({**key, "": identity.name})
        if met := self._met.get((identity.name, key)):
            quota.note_kept(named, size)
            return met, 0
        if launches := quota.admit(named, size):
            met = self._met[identity.name, key] = _Met(imported("witnesses").WitnessChoice())
        if launches != 1:
            self._table.put_dropped(identity.family, quota.dropped_launches, quota.dropped_keys)
        return met, launches - 1

    def _counted(self, run: Callable[[], Any], saved: _Saved, on_gpu: bool) -> Any:
        import torch

        number = saved.counts.launches + 1
        if number & (number - 1) or (on_gpu and torch.cuda.is_current_stream_capturing()):
            result, counts = run(), LaunchCounts(1)  # timing waits for the GPU, so it is done ever more rarely
        else:
            result, counts = _timed(run, on_gpu, is_first=number == 1)
        with self._lock, harmless():
            saved.counts += counts
            self._table.put(saved.folder, saved.counts + saved.earlier, under=str(id(saved)))
        return result

    def _meet(
        self, launch: Launch, met: _Met, share: _Share, captured: CapturedKernel, in_graph: bool, run: hook.Run
    ) -> None:
        """Save a launch that is new, while the config that the program will use is compiled."""
        launch.allowed = (
            [imported("plans").given_config(launch)] if launch.triton.is_plain else launch.as_triton_prunes()
        )
        *earlier, saved = met.saved
        folder, saving = saved.folder, None
        if folder.claim():
            with skipped_on_error(captured, folder):
                if in_graph:
                    raise Unreplayable("it was only launched while a graph was being captured")
                is_spare = any(each.tensor_bytes >= saved.tensor_bytes and each.folder.is_whole() for each in earlier)
                is_spare |= share.quota.kept > _FIRST_KEYS and saved.tensor_bytes < 2 * share.largest_bytes
                saving = self._start_saving(launch, captured, folder, _SPARE_SHARE if is_spare else 1)
                share.largest_bytes = max(share.largest_bytes, saved.tensor_bytes)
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
        snapshot = Snapshot(launch.positional | launch.values, on_gpu, bool(self._wanted.keep))
        snapshot.require_room(self._folder, captured.device, self._wanted.keep_gb * share)
        if on_gpu:
            torch.cuda.synchronize()  # another stream may still be making the inputs
        snapshot.require_no_addresses()
        plans = {key: tuple(plan) for key, plan in planner.plans.items()}
        recipe = snapshot.write_recipe(folder, (kernel.jit, plans), kernel.zeroed)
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
                layouts=recipe.layouts(),
                hides_dtypes=not kernel.is_plain and any(map(hides_dtype, launch.arguments.values())),
                has_atomics=kernel.uses("^atomic_"),
                names_narrow_dtype=kernel.uses("float16|float8"),
                has_dot=kernel.uses("^dot|mma|mfma"),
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
