"""`autotune run` for the layers of vLLM and SGLang: a model's, a program's, or those given as shapes."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from autotune.core.devices import first_device
from autotune.core.shapes import ShapeRange
from autotune.db.location import store_path
from autotune.errors import InputError
from autotune.libraries.runtimes.backends import rival_of
from autotune.libraries.runtimes.layers import RUNTIMES, SIZE, Layer
from autotune.libraries.runtimes.models import layers_of
from autotune.libraries.runtimes.tasks import is_installed
from autotune.libraries.runtimes.tuning import Sizes, tune_layers
from autotune.records import Shape
from autotune.report.layers import layers_data, print_found, print_layers
from autotune.report.layout import console
from autotune.report.runs import ProgressBar
from autotune.tuning.jobs import Settings

Layers = Mapping[Layer, Sequence[Sizes]]


def layers_in_model(model: Path, tp: int, ep: bool, runtime: str | None, device: Sequence[str]) -> Layers:
    installed = list(filter(is_installed, RUNTIMES))
    if not runtime and len(installed) > 1:
        raise InputError("both vLLM and SGLang are installed; choose with --runtime vllm or --runtime sglang")
    runtime = runtime or next(iter(installed), None)
    layers, notes = layers_of(model, runtime or "vllm", tp, ep, first_device(device))
    if not runtime:
        raise InputError("neither runtime is installed: run `pip install vllm` or `pip install sglang`")
    for note in notes:
        console(stderr=True).print(note)
    if not layers:
        raise InputError(f"{RUNTIMES[runtime]} looks up no config for this model, so there is nothing to tune")
    return dict.fromkeys(layers, (None,))


def layers_at(task: str, shapes: Sequence[Shape | ShapeRange]) -> Layers:
    layers: dict[Layer, list[Sizes]] = {}
    for given in shapes:
        if isinstance(given, ShapeRange) and given.dim != SIZE:
            raise InputError(f"in task {task} only {SIZE} can be a range")
        top = given.top if isinstance(given, ShapeRange) else given
        low = given.low if isinstance(given, ShapeRange) else top[SIZE]
        layers.setdefault(Layer.of(task, top), []).append((low, top[SIZE]))
    return layers


def run_layers(
    layers: Layers, settings: Settings, device: Sequence[str], cluster: str | None, db: Path | None, as_json: bool,
    were_looked_up: bool = False,
) -> tuple[bool, dict[str, Any]]:  # fmt: skip
    """Whether it succeeded, and its JSON. were_looked_up: by a program, so their kernels run, whatever the default."""
    if cluster:
        raise InputError("a runtime's layers are tuned where it is installed, so they can't go to a --cluster")
    here = first_device(device)
    rivals = {layer: why for layer in layers if not were_looked_up and (why := rival_of(layer, here))}
    print_found(console(stderr=as_json), list(layers), rivals)
    with closing(ProgressBar(device_was_chosen=bool(device))) as bar:
        result = tune_layers(layers, settings, device, store_path(db), bar)
    if not as_json:
        print_layers(console(), result, rivals)
    return result.succeeded, layers_data(result, rivals)
