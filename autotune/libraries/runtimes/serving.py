"""Answering the runtimes' lookups with the stored winners of their layers. Standard library only."""

import os
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, resolve_device
from autotune.db.location import current_revision, store_path
from autotune.db.rows import select
from autotune.db.upgrade import FORMAT
from autotune.errors import summarise
from autotune.libraries.runtimes.layers import Layer, Stretch
from autotune.libraries.runtimes.lookups import Asked, hook_lookups
from autotune.libraries.runtimes.tuned import layer_winners, of_todays_code, stretches_by_layer
from autotune.records import Config
from autotune.serve import memo
from autotune.serve.kernel_results import read_each, warn_once
from autotune.serve.staleness import outdated_warning, renewal, toolchain_differs, toolchain_warning
from autotune.serve.startup import CAPTURE_VARIABLE
from autotune.tasks.library import toolchain_now
from autotune.tasks.load import LAYER_TASKS

_hooked: set[str] = set()
_store: Path | None = None
_stretches: dict[tuple[str, tuple[Any, ...]], list[Stretch]] = memo.new_memo()  # by task and dims
_layers: dict[str, dict[Layer, list[Stretch]]] = memo.new_memo()  # by task


def tasks_in(store: Path) -> list[str]:
    """Those of the runtimes' layers that have winners."""
    query = f"SELECT DISTINCT task FROM winners WHERE task IN ({','.join('?' * len(LAYER_TASKS))})"
    return [task for (task,) in select(store, query, *LAYER_TASKS)] if current_revision(store) == FORMAT else []


def serve_layers_from(store: Path | None) -> None:
    """None stands for the usual store."""
    global _store
    _store = store
    serve_layers()


def serve_layers() -> None:
    """Nothing is imported for it."""
    if CAPTURE_VARIABLE in os.environ:  # a capture must hear every lookup
        return
    if tasks := [task for task in read_each([store_path(_store)], tasks_in) if task not in _hooked]:
        _hooked.update(tasks)
        hook_lookups(tasks, _winner, _failed)


def _failed(task: str, error: Exception) -> None:
    warn_once(f"{task} runs without its stored winners: {summarise(error)}")


def _winner(task: str, asked: Asked) -> Config | None:
    if (stretches := _stretches.get((task, asked.dims))) is None:
        with memo.lock:
            stretches = _stretches[task, asked.dims] = _stretches_of(asked.layer(task))
    for _, high, config, is_tuned in stretches:
        if high is None or asked.size <= high:
            return config if is_tuned else None
    return None


def _stretches_of(layer: Layer) -> list[Stretch]:
    if layer.task not in _layers:
        _layers[layer.task] = {}  # which stays if the store can't be read
        _layers[layer.task] = _read(layer.task, resolve_device(None))
    return _layers[layer.task].get(layer, [])


def _read(task: str, device: Device) -> dict[Layer, list[Stretch]]:
    stored = read_each([store_path(_store)], lambda store: layer_winners(task, device, store))
    layers = stretches_by_layer(winners := of_todays_code(task, stored))
    if any(Layer.of(task, winner.series.shape) not in layers for winner in stored):
        warn_once(outdated_warning(task, renewal(stored[0], None)), topic="code")
    elif winners and toolchain_differs(winners[0].series, None, toolchain_now):
        warn_once(toolchain_warning(task, renewal(winners[0], None)), topic="toolchain")
    return layers
