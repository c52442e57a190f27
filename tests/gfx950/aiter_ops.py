"""aiter for our own variants: each call is held to the signature in aiter's source, and all assembly is emulated."""

import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X
from autotune.emulator.driver import active_machine
from autotune.launches.standin.sample import Sample
from autotune.leaderboard.running_aiter import RunningAiter
from autotune.spaces.aiter_files import AITER_CHECKOUT
from gfx950.aiter_source import function_from_source, with_signature_of

_CALLED = {
    "gemm_op_a4w4": ["gemm_a4w4_asm"],
    "attention": ["mla_decode_stage1_asm_fwd", "get_mla_metadata_info_v1", "get_mla_metadata_v1", "mla_reduce_v1"],
    "quant": ["dynamic_per_tensor_quant"],
}


def mount(checkout: str | Path) -> None:
    """For a process of its own: this can't be undone."""
    os.environ[AITER_CHECKOUT] = str(checkout)
    folder, running = Path(checkout, "aiter"), RunningAiter(Path(checkout, "aiter"), MI355X)
    vars(running.assembly).update(machine=lambda **options: active_machine())

    def checked(source: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with_signature_of(source, lambda given: None)(*args, **kwargs)
            running.start(Sample(), math.inf, ())
            running.assembly.stand_in_plans.clear()  # the assembly is to be right on any plan
            return function(*args, **kwargs)

        return call

    aiter = sys.modules["aiter"]
    for module, name in ((module, name) for module, names in _CALLED.items() for name in names):
        setattr(aiter, name, checked(function_from_source(folder / f"ops/{module}.py", name), getattr(aiter, name)))


def mounted_process(checkout: str | Path) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), mount, (checkout,))
