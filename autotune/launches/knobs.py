"""Switching Triton's settings in a worker, which replays the launches of many scopes in any order."""

import os
import sys
from collections.abc import Mapping

from autotune.core.toolchain import knobs

_in_use: Mapping[str, str] | None = None
_replaced: dict[str, str | None] = {}


def variables_in_force() -> dict[str, str]:
    """All that Triton reads, and not only those that change the compiled code."""
    return {name: value for name, value in os.environ.items() if name.startswith(("TRITON_", "AMDGCN_"))} | knobs()


def use_variables(variables: Mapping[str, str]) -> None:
    """In place of those of the last call. No other knob stays set."""
    global _in_use, _replaced
    if variables != _in_use:
        _set(_replaced)
        changes = {**dict.fromkeys(knobs()), **variables}
        _in_use, _replaced = variables, {name: os.environ.get(name) for name in changes}
        _set(changes)
        if "triton" in sys.modules:  # it reads a few of them only once
            sys.modules["triton"].knobs.refresh_knobs()


def _set(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
