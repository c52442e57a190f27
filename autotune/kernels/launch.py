"""What our Triton launches share."""

import os
from functools import cache
from typing import Any

import torch
import triton


def launch_options(config: dict[str, Any]) -> dict[str, Any]:
    """The last two exist only on AMD, and Triton refuses them elsewhere."""
    names = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim")
    return {name: config[name] for name in names if name in config}


@cache
def compute_units(device: torch.device) -> int:
    """Asked of Triton rather than torch, so that it also answers when compiling for a GPU that is not here."""
    if device.type == "cpu":  # Triton's interpreter
        return os.cpu_count() or 1
    return triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["multiprocessor_count"]
