"""Winners as a Python dict or as JSON. Both hold the same data, and both can be imported again."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from autotune.errors import InputError
from autotune.lookup import BestConfig, Catalogue
from autotune.records import Shape
from autotune.report.format import labels_text, time_text


def exported_winners(catalogue: Catalogue) -> dict[Shape, BestConfig]:
    winners = {shape: best for shape in catalogue.shapes if (best := catalogue.exact(shape)) is not None}
    if not winners:
        raise InputError(f"the store has no such winner of task {catalogue.name} on {catalogue.device.key} to export")
    return winners


def row_comment(best: BestConfig) -> str:
    labels = labels_text(imported=best.origin == "imported", stale=best.stale, lossy=best.lossy)
    return ", ".join(filter(None, [f"{time_text(best.time_us)} {best.timing}" if best.time_us else "", labels]))


def as_dict(catalogue: Catalogue, winners: Mapping[Shape, BestConfig]) -> str:
    """One expression, so that it can be pasted after `CONFIGS =` or given to `ast.literal_eval`."""
    rows = {tuple(shape.values()): {"variant": best.variant, "config": dict(best)} for shape, best in winners.items()}
    about = {"task": catalogue.name, "device": catalogue.device.key, "dims": catalogue.dims}
    lines = [
        f"    {key!r}: {row!r},  # {row_comment(best)}"
        for (key, row), best in zip(rows.items(), winners.values(), strict=True)
    ]
    text = "\n".join([f"{{  # autotune: {json.dumps(about)}", *lines, "}\n"])
    require_read_back(ast.literal_eval(text), rows)
    return text


def as_json(catalogue: Catalogue, winners: Mapping[Shape, BestConfig]) -> str:
    labels = ("time_us", "spread_us", "timing", "origin", "stale", "lossy")
    rows = [
        {"shape": shape, "variant": best.variant, "config": dict(best)} | {name: getattr(best, name) for name in labels}
        for shape, best in winners.items()
    ]
    text = json.dumps({"task": catalogue.name, "device": catalogue.device.key, "winners": rows}, indent=2) + "\n"
    require_read_back(
        [json.dumps(row["config"]) for row in json.loads(text)["winners"]], list(map(json.dumps, winners.values()))
    )
    return text


def require_read_back(found: Any, meant: Any) -> None:
    if found != meant:
        raise InputError(f"the export did not read back as written, so nothing was saved: {found} is not {meant}")
