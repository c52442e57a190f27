"""Writing the tuned stretches of the runtimes' own layers into their config files."""

from collections.abc import Mapping, Sequence

from autotune.core.devices import Device
from autotune.errors import InputError
from autotune.libraries.runtimes.file_names import ConfigName, names_of
from autotune.libraries.runtimes.folder_edit import FolderEdit
from autotune.libraries.runtimes.layers import Layer, Stretch
from autotune.records import Shape


def put_layers(edit: FolderEdit, layers: Mapping[Layer, Sequence[Stretch]], device: Device) -> None:
    """Plan the files that give each layer its tuned stretches, and every other size what it had."""
    claims: dict[ConfigName, dict[Layer, list[Stretch]]] = {}
    for layer, stretches in layers.items():
        if any(stretch.is_tuned for stretch in stretches):
            for name in filter(edit.takes, names_to_write(layer, device, edit.warnings)):
                claims.setdefault(name, {})[layer] = _by_key(layer, stretches)
    for name, claimed in claims.items():
        before, (first, *others) = edit.rows_before(name), claimed.values()
        if any(edit.steps_with(name, other, before) != edit.steps_with(name, first, before) for other in others):
            edit.left_out.append(why_shared(name, [layer.dims for layer in claimed]))
        else:
            edit.put_stretches(name, first, before)
            edit.put_second_gemm(name, first)


def names_to_write(layer: Layer, device: Device, warnings: list[str]) -> list[ConfigName]:
    if not (names := names_of(layer, device)):
        raise InputError(
            f"these files are named after their GPU, and {device.key} has no known name; export on that GPU"
        )
    if (layer.runtime, layer.dims.get("dtype")) == ("vllm", "int8_w8a8"):
        warnings.append(f"vLLM has no name for int8_w8a8, so a 16-bit layer of that size reads {names[0]} too.")
    return names


def why_shared(name: ConfigName, shapes: Sequence[Shape]) -> str:
    """A file's name does not say every dim, so several layers may claim it."""
    dims = [dim for dim in shapes[0] if len({repr(shape[dim]) for shape in shapes}) > 1]
    choices = " or ".join(f"--dim {Shape({dim: shape[dim] for dim in dims}).key}" for shape in shapes)
    return f"layers that differ in {' and '.join(dims)} would share {name}, which is not written; choose with {choices}"


def _by_key(layer: Layer, stretches: Sequence[Stretch]) -> list[Stretch]:
    """A state-update file is keyed by batch times heads. Other models' keys lie between this one's multiples.

    Those stay with the untuned stretch beside them, if there is one.
    """
    heads, scaled = layer.dims.get("nheads", 1), list[Stretch]()
    for low, high, config, is_tuned in stretches:
        start = low * heads if is_tuned and not (scaled and scaled[-1].is_tuned) else (low - 1) * heads + 1
        end = None if high is None else high * heads if is_tuned else (high + 1) * heads - 1
        scaled.append(Stretch(start, end, config, is_tuned))
    return scaled
