"""What `autotune run` prints of a model's layers, before and after it tunes them."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from autotune.core.text import time_text
from autotune.libraries.runtimes.layers import AS_IS, Layer
from autotune.libraries.runtimes.tuning import LayerLine, LayersResult
from autotune.records import Winner
from autotune.report.layout import gain_text, table
from autotune.report.runs import winner_data

_SHOWN_SIZES = (1, 16, 128, 1024, 4096)
Rivals = Mapping[Layer, str]  # for a layer whose Triton kernel would not run by default, why not


def print_found(screen: Console, layers: Sequence[Layer], rivals: Rivals) -> None:
    rows = ([layer.task, layer.summary, ", ".join(layer.names)] for layer in layers)
    screen.print(table(("task", "layer", "in the model"), rows))
    for line in _rival_lines(rivals):
        screen.print(line)


def _rival_lines(rivals: Rivals) -> list[str]:
    layers: dict[str, list[str]] = {}
    for layer, why in rivals.items():
        layers.setdefault(why, []).append(", ".join(layer.names) or str(layer))
    return [f"For {'; '.join(names)}: {why}" for why, names in layers.items()]


def _times(winner: Winner) -> tuple[float, float]:
    """Before and after."""
    assert winner.time_us
    return winner.time_us if winner.config[AS_IS] else winner.default_us or winner.time_us, winner.time_us


def layers_data(result: LayersResult, rivals: Rivals) -> dict[str, Any]:
    def of_line(line: LayerLine) -> dict[str, Any]:
        return {
            "task": line.layer.task,
            "dims": line.layer.dims,
            "names": line.layer.names,
            "device": line.device.key,
            "rival": rivals.get(line.layer),
            "buckets": [
                {"low": each.low, "high": each.high, "winner": each.winner and winner_data(each.winner)}
                for each in line.buckets
            ],
            "trials": sum(map(len, line.trials.values())),
            "new_trials": line.new_trials,
            "remark": line.remark,
        }

    return {"timing": result.timing, "store": str(result.store), "layers": list(map(of_line, result.lines))}


def print_layers(screen: Console, result: LayersResult, rivals: Rivals) -> None:
    tuned = {line: {each.timed: _times(each.winner) for each in line.buckets if each.winner} for line in result.lines}
    sizes = sorted({size for times in tuned.values() for size in times})
    sizes = sizes if len(sizes) <= len(_SHOWN_SIZES) else [size for size in sizes if size in _SHOWN_SIZES] or sizes[:5]
    for device in dict.fromkeys(line.device for line in result.lines):
        screen.print(f"Before and after on {device}, {result.timing} timing. The gain is over all tuned sizes.")
        rows = (_cells(line, times, sizes, rivals) for line, times in tuned.items() if line.device == device)
        screen.print(table(("layer", *(f"m={size}" for size in sizes), "gain"), rows))
    for line in result.lines:
        if line.remark or line.errors:
            screen.print(
                f"{line.layer} is not tuned{' at some sizes' * (not line.remark)}: {line.remark or line.errors[0]}"
            )
    for text in _rival_lines(rivals):
        screen.print(text)
    screen.print(f"Stored in {result.store}")


def _cells(
    line: LayerLine, times: Mapping[int, tuple[float, float]], sizes: Sequence[int], rivals: Rivals
) -> list[Any]:
    cells = [" → ".join(map(time_text, times[size])) if size in times else "-" for size in sizes]
    gain = gain_text(*map(statistics.geometric_mean, zip(*times.values(), strict=True))) if times else "-"
    return [line.layer, *cells, "none by default" if line.layer in rivals else gain]
