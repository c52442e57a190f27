"""What a store has for the runtimes' layers. Standard library only."""

from pathlib import Path

from autotune.core.devices import Device
from autotune.libraries.runtimes.layers import Layer, Stretch


def tuned_layers(task: str, device: Device, store: Path, timing: str | None = None) -> dict[Layer, list[Stretch]]:
    """For each layer with a winner, stretches in order that cover every size from 1 up."""
    return {}
