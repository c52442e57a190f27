"""Answering the runtimes' lookups with the stored winners of their layers. Standard library only."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.core.devices import resolve_device
from autotune.db.location import current_revision
from autotune.db.rows import select
from autotune.db.upgrade import FORMAT
from autotune.errors import StoreLockedError
from autotune.libraries.runtimes.layers import Layer, Stretch
from autotune.libraries.runtimes.lookups import Asked, hook_lookups
from autotune.libraries.runtimes.tuned import layer_winners, of_todays_code, stretches_by_layer
from autotune.records import Config
from autotune.serve import memo
from autotune.serve.reading import read_each, served_store, warn_once, warn_unserved
from autotune.serve.staleness import outdated_warning, renewal, toolchain_differs, toolchain_warning
from autotune.serve.startup import CAPTURE_VARIABLE
from autotune.tasks.library import toolchain_now
from autotune.tasks.load import LAYER_TASKS

_hooked: set[str] = set()
_stretches: dict[tuple[str, tuple[Any, ...]], list[Stretch]] = memo.new_memo()  # by task and dims


def tasks_in(store: Path) -> list[str]:
    """Those of the runtimes' layers that have winners."""
    tasks = LAYER_TASKS if current_revision(store) == FORMAT else ()
    return [task for task in tasks if select(store, "SELECT 1 FROM winners WHERE task = ? LIMIT 1", task)]


def serve_layers() -> None:
    """Nothing is imported for it."""
    if CAPTURE_VARIABLE in os.environ:  # a capture must hear every lookup
        return
    with suppress(StoreLockedError):
        if tasks := [task for task in read_each([served_store()], tasks_in) if task not in _hooked]:
            _hooked.update(tasks)
            hook_lookups(tasks, _winner, warn_unserved)


def _winner(task: str, asked: Asked) -> Config | None:
    if (stretches := _stretches.get((task, asked.dims))) is None:
        with memo.lock:
            stretches = _stretches[task, asked.dims] = _stretches_of(asked.layer(task))
    for _, high, config, is_tuned in stretches:
        if high is None or asked.size <= high:
            return config if is_tuned else None
    return None


def _stretches_of(layer: Layer) -> list[Stretch]:
    task, device = layer.task, resolve_device(None)
    stored = read_each([served_store()], lambda store: layer_winners(task, device, store, layer=layer))
    winners = of_todays_code(task, stored) if stored else []
    if stored and not winners:
        warn_once(outdated_warning(task, renewal(stored[0], None)), topic="code")
    elif winners and toolchain_differs(winners[0].series, None, toolchain_now):
        warn_once(toolchain_warning(task, renewal(winners[0], None)), topic="toolchain")
    return stretches_by_layer(winners).get(layer, [])
