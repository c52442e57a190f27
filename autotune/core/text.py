"""Configs, times and labels as people read them."""

from collections.abc import Sequence
from typing import Any

from autotune.records import Config


def config_text(config: Config) -> str:
    return " ".join(f"{name}={value!r}" for name, value in config.items())


def time_text(time_us: float | None, spread_us: float | None = None) -> str:
    if time_us is None:
        return "not timed"
    digits = 2 if time_us < 100 else 1 if time_us < 1000 else 0
    spread = "" if spread_us is None else f" ± {spread_us:,.{digits}f}"
    return f"{time_us:,.{digits}f}{spread} µs"


def first_few_text(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


def labels_text(**labels: Any) -> str:
    return ", ".join(name for name, applies in labels.items() if applies)
