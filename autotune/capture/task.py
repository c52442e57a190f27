"""A captured launch as a task: its inputs are the program's own values, and its reference is the configs' consensus."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from autotune.capture.folder import CapturedKernel, Consensus, LaunchFolder
from autotune.capture.space import LaunchSpace
from autotune.records import Config, Shape
from autotune.tasks.load import RECIPES
from autotune.tasks.task import Task, Variant
from autotune.tasks.triton_kernel import VARIANT
from autotune.workers.transport import FOLDERS, carried


def task_of(path: Path) -> Task:
    """Until the folder has a consensus, its configs can only be compiled. A worker reads the folder for itself."""
    folder = LaunchFolder(carried(path))
    captured = folder.captured()
    assert captured
    task = _task(folder.path, captured, folder.consensus())
    RECIPES[task], FOLDERS[task] = partial(task_of, path), path
    return task


def task_without_reference(path: Path, captured: CapturedKernel) -> Task:
    """For asking a worker about its machine, before it has the folder."""
    task = _task(path, captured, None)
    RECIPES[task] = partial(_task, path, captured, None)
    return task


def _task(path: Path, captured: CapturedKernel, consensus: Consensus | None) -> Task:
    variant = Variant(VARIANT, space=LaunchSpace(captured), prepare=partial(_prepare, path), source=captured.source)
    return Task(
        captured.kernel,
        tuple(captured.key),
        partial(_make_inputs, path, consensus),
        partial(_reference, path, consensus),
        [variant],
        mutates=tuple(consensus.tolerances) if consensus else (),
        scratch=tuple(consensus.scratch) if consensus else (),
        tolerance=list(consensus.tolerances.values()) if consensus else None,
    )


@cache
def _replay(path: Path) -> Any:
    from autotune.capture.replay import Replay  # the coordinator never imports torch

    return Replay(LaunchFolder(path))


def _prepare(path: Path, shape: Shape, device: Any, config: Config) -> Any:
    return _replay(path).bind(config, device)


def _make_inputs(path: Path, consensus: Consensus | None, shape: Shape, device: Any, seed: int) -> tuple[Any, ...]:
    return _replay(path).make_inputs(consensus, device)


def _reference(path: Path, consensus: Consensus | None, *tensors: Any) -> None:
    assert consensus
    device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
    _replay(path).bind(consensus.reference, device)(*tensors)
