"""Answering the runtimes' lookups with the stored winners of their layers. Standard library only."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.devices import Device, resolve_device
from autotune.db.location import current_revision
from autotune.db.rows import select
from autotune.db.upgrade import FORMAT
from autotune.errors import MissError, StoreLockedError
from autotune.libraries.runtimes.layers import SIZE, VARIANT, Layer, Stretch
from autotune.libraries.runtimes.lookups import Asked, hook_lookups
from autotune.libraries.runtimes.tuned import layer_winners, of_todays_code, spans_of, stretches_by_layer
from autotune.records import Config, Winner, encode_config
from autotune.serve import memo
from autotune.serve.choice import OUTDATED
from autotune.serve.failures import KnownFailures, Verdict
from autotune.serve.log import LOCKED, NO_WINNER, note_served
from autotune.serve.reading import read_each, warn_once, warn_unserved, why_unread
from autotune.serve.settings import serving
from autotune.serve.staleness import outdated_warning, renewal, toolchain_differs, toolchain_warning
from autotune.serve.startup import CAPTURE_VARIABLE
from autotune.tasks.library import toolchain_now
from autotune.tasks.load import LAYER_TASKS

_hooked: set[str] = set()


@dataclass
class _ServedLayer:
    """spans: the sizes that have winners. why: the others have none. noted: those that the log has heard of."""

    stretches: Sequence[Stretch]
    spans: Sequence[tuple[int, float, Winner]]
    why: str
    noted: set[int] = field(default_factory=set)


_layers: dict[tuple[str, tuple[Any, ...]], _ServedLayer] = memo.new_memo()  # by task and dims


def tasks_in(store: Path) -> list[str]:
    """Those of the runtimes' layers that have winners."""
    tasks = LAYER_TASKS if current_revision(store) == FORMAT else ()
    return [task for task in tasks if select(store, "SELECT 1 FROM winners WHERE task = ? LIMIT 1", task)]


def serve_layers() -> None:
    """Nothing is imported for it."""
    if CAPTURE_VARIABLE in os.environ:  # a capture must hear every lookup
        return
    with suppress(StoreLockedError):
        stored = LAYER_TASKS if serving.is_watched else read_each(serving.stores, tasks_in)
        _layers.clear()  # there may be one more store
        if tasks := [task for task in dict.fromkeys(stored) if task not in _hooked]:
            _hooked.update(tasks)
            hook_lookups(tasks, _winner, _failed)


def _failed(task: str, error: Exception) -> None:
    if isinstance(error, MissError):
        raise error
    warn_unserved(task, error)


def _winner(task: str, asked: Asked) -> Config | None:
    if (layer := _layers.get((task, asked.dims))) is None:
        try:
            with memo.lock:
                layer = _layers[task, asked.dims] = _read(asked.layer(task))
        except StoreLockedError:
            layer = _ServedLayer((), (), LOCKED)
    config = None
    for _, high, stored, is_tuned in layer.stretches:
        if high is None or asked.size <= high:
            config = stored if is_tuned else None
            break
    if asked.size not in layer.noted:
        if serving.is_watched:
            why = "" if any(low <= asked.size <= high for low, high, _ in layer.spans) else layer.why
            key = asked.layer(task).at(asked.size)
            note_served("layer", task, key, resolve_device(None), config, why, ["--kernel", task])
        layer.noted.add(asked.size)
    return config


def _read(layer: Layer) -> _ServedLayer:
    task, device, stores = layer.task, resolve_device(None), serving.stores
    stored = read_each(stores, lambda store: layer_winners(task, device, store, layer=layer))
    winners, why = of_todays_code(task, stored) if stored else [], why_unread(stores) or NO_WINNER
    if stored and not winners:
        why = OUTDATED
        warn_once(outdated_warning(task, renewal(stored[0], None)), topic="code")
    elif winners and toolchain_differs(winners[0].series, None, toolchain_now):
        warn_once(toolchain_warning(task, renewal(winners[0], None)), topic="toolchain")
    if len(stores) > 1:
        winners = [winner for winner in winners if not read_each(stores, partial(_failures_of, winner, device))]
    return _ServedLayer(stretches_by_layer(winners).get(layer, []), spans_of(winners), why)


def _failures_of(winner: Winner, device: Device, store: Path) -> list[Verdict]:
    """At the sizes that it serves. Its own store has withdrawn it for those, but another store may know of more."""
    series, (low, high, _) = winner.series, spans_of([winner])[0]
    failed = KnownFailures(series.task, device, store).everywhere(VARIANT, series.source)
    layer, text = Layer.of(series.task, series.shape), encode_config(winner.config)
    here = (failed[shape] for shape in failed if Layer.of(series.task, shape) == layer and low <= shape[SIZE] <= high)
    return [verdicts[text] for verdicts in here if text in verdicts]
