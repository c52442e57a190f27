"""Our C++ decode on the emulator: after torch's hipify.

The Python that calls it is the real one. Only the source's short host function, which launches, is replaced.
"""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotune.emulator.wave import LANES
from autotune.kernels import mla_cpp
from autotune.kernels.mla_problem import HEADS, VALUE_DIM
from autotune.records import Config
from gfx950.hip import HipSource


@cache
def hipified_source() -> str:
    from torch.utils.hipify import hipify_python

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "cuda.cu")
        source.write_text(f"#define QUEUE {mla_cpp._GIVEN_QUEUE}\n{mla_cpp.MLA_SOURCE}")
        results = hipify_python.hipify(
            folder, output_directory=folder, includes=(), extra_files=[str(source)], is_pytorch_extension=True,
            hipify_extra_files_only=True, show_progress=False,
        )  # fmt: skip
        return Path(results[str(source)].hipified_path).read_text()


class _HostFunction(TorchFunctionMode):
    """`mla_decode`. It gets bare addresses, so as a mode it notes the tensors whose addresses are taken."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:
            self._tensors.append(args[0])
        return func(*args, **(kwargs or {}))

    def __call__(
        self, q: int, kv: int, indptr: int, partial: int, lse: int, out: int, queue: int, batch: int, splits: int,
        heads_per_wave: int, sm_scale: float,
    ) -> int:  # fmt: skip
        source, threads = HipSource(hipified_source(), self._tensors), HEADS // heads_per_wave * LANES
        attend = f"attendILi{heads_per_wave}E"
        source.launch(attend, batch * splits, threads, "QQQQQif", q, kv, indptr, partial, lse, splits, sm_scale)
        source.launch("merge", batch * HEADS, VALUE_DIM, "QQQi", partial, lse, out, splits)
        return 0


def decode_cpp(*inputs: Any, config: Config) -> torch.Tensor:
    with _HostFunction() as function:
        return mla_cpp._decode_cpp(function, lambda: 0, dict(config), *inputs)
