"""A captured launch or call as a task. Its inputs are the program's own values.

A launch's reference is its configs' consensus, and a call's is the same call with the library's own config.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from autotune.capture.folder import CapturedKernel, Consensus, LaunchFolder
from autotune.capture.space import LaunchSpace
from autotune.records import Config, Shape
from autotune.serve.calls.lookups import VARIANT as CALL
from autotune.tasks.load import RECIPES
from autotune.tasks.task import Task, Variant
from autotune.tasks.triton_kernel import VARIANT
from autotune.workers.transport import FOLDERS, carried


def task_of(path: Path, **for_the_search: Any) -> Task:
    """Until the folder has a consensus, its configs can only be compiled. A worker reads the folder for itself.

    for_the_search: fields of its variant that no worker needs.
    """
    folder = LaunchFolder(carried(path))
    captured = folder.captured()
    assert captured
    task = _task(folder.path, captured, folder.consensus())
    task = replace(task, variants=[replace(task.variants[0], **for_the_search)])
    RECIPES[task], FOLDERS[task] = partial(task_of, path), path
    return task


def task_without_reference(path: Path, captured: CapturedKernel) -> Task:
    """For asking a worker about its machine, before it has the folder."""
    task = _task(path, captured, None)
    RECIPES[task] = partial(_task, path, captured, None)
    return task


def _task(path: Path, captured: CapturedKernel, consensus: Consensus | None) -> Task:
    if captured.call:
        return _task_of_a_call(path, captured, consensus)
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
        has_fixed_inputs=True,
    )


def _task_of_a_call(path: Path, captured: CapturedKernel, consensus: Consensus | None) -> Task:
    """It returns the results that are compared. Its space depends on its other sizes too, so a job brings that."""
    assert captured.call
    tolerances, scratch = (consensus.tolerances, consensus.scratch) if consensus else ({}, {})
    results = captured.call.results
    returned, mutated = [n for n in tolerances if n in results], [n for n in tolerances if n not in results]
    prepare = partial(_prepare_call, path, returned)
    return Task(
        captured.kernel,
        tuple(captured.key),
        partial(_make_inputs, path, consensus),
        partial(_reference_of_a_call, path, returned),
        [Variant(CALL, prepare=prepare, source=captured.source)],
        mutates=mutated,
        scratch=[number for number in scratch if number not in results],
        tolerance=[tolerances[number] for number in (*returned, *mutated)] or None,
        repeatable=bool(consensus and consensus.is_repeatable),
        has_fixed_inputs=True,
    )


def _prepare_call(path: Path, returned: Sequence[int], shape: Shape, device: Any, config: Config) -> Any:
    return _replay(path).caller(config, returned)


def _reference_of_a_call(path: Path, returned: Sequence[int], *tensors: Any) -> Any:
    return _replay(path).reference(returned, tensors)


@cache
def _replay(path: Path) -> Any:
    from autotune.capture.calls.replay import replay_of  # the coordinator never imports torch

    return replay_of(path)


def _prepare(path: Path, shape: Shape, device: Any, config: Config) -> Any:
    return _replay(path).bind(config, device)


def _make_inputs(path: Path, consensus: Consensus | None, shape: Shape, device: Any, seed: int) -> tuple[Any, ...]:
    return _replay(path).make_inputs(consensus, device)


def _reference(path: Path, consensus: Consensus | None, *tensors: Any) -> None:
    assert consensus
    device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
    _replay(path).bind(consensus.reference, device)(*tensors)
