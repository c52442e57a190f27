"""The layers that a program looks up in vLLM or SGLang. Only their dims are noted, and no tensor is saved."""

import json
from functools import cache

from autotune.capture.folder import CaptureFolder, Note
from autotune.capture.guest import folder_in_use, harmless
from autotune.errors import summarise
from autotune.libraries.runtimes.layers import Layer
from autotune.libraries.runtimes.lookups import Asked, hook_lookups
from autotune.serve.reading import warn_once
from autotune.serve.startup import under_our_name
from autotune.tasks.load import LAYER_TASKS


@cache
def start() -> None:
    """Called in each process of the program before it imports a runtime."""
    if folder := folder_in_use():
        with harmless():
            hook_lookups(list(filter(folder.wanted.includes, LAYER_TASKS)), _heard, _failed)


def _heard(task: str, asked: Asked) -> None:
    _note(task, asked.dims)


@cache
def _note(task: str, dims: tuple[object, ...]) -> None:
    if folder := folder_in_use():
        with harmless(), under_our_name():
            folder.note(Note(task, "layer", json.dumps(dims)))


def _failed(task: str, error: Exception) -> None:
    warn_once(f"A lookup of {task} is left out of the tuning: {summarise(error)}")


def layers_in(folder: CaptureFolder) -> list[Layer]:
    noted = sorted(note for note in folder.notes() if note.event == "layer" and folder.wanted.includes(note.name))
    return [Asked(tuple(json.loads(dims)), 1).layer(task) for task, _, dims in noted]
