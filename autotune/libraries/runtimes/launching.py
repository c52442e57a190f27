"""Calling the installed runtime's own kernels with a config of ours, and asking what it would use itself."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from autotune.libraries.runtimes.file_names import dtype_word
from autotune.libraries.runtimes.layers import AS_IS, Layer
from autotune.libraries.runtimes.lookups import KERNELS, as_answer
from autotune.libraries.runtimes.nearest_keys import nearest_row
from autotune.libraries.runtimes.problems import Block, Dims, dims_of, down_block, experts_of
from autotune.records import Config, Shape

_MOE_FLAGS = ("fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16")


@cache
def _imported(name: str) -> Any:
    module, _, function = name.partition(":")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # else each worker says that the default config is slow
    found = importlib.import_module(module)
    if module.startswith("sglang"):
        _stand_in_for_a_server()
    return getattr(found, function) if function else found


@cache
def _stand_in_for_a_server() -> contextlib.ExitStack:
    """SGLang's kernels read their server's settings. These are its defaults, for as long as the process lives."""
    context, stack = importlib.import_module("sglang.srt.runtime_context"), contextlib.ExitStack()
    if not context.get_context().is_config_namespace_published("exec"):
        stack.enter_context(context.get_context().override_server_args())
        context.get_parallel().override_permanently(tp_group=None)
    return stack


def import_kernel(task: str) -> None:
    _imported(KERNELS[task].users[0])


@contextlib.contextmanager
def _entry(task: str, config: Config) -> Iterator[Any]:
    """The function that launches a task's kernel, while its lookup gives this config."""
    kernel = KERNELS[task]
    names, lookup = vars(_imported(kernel.users[0])), kernel.lookup.partition(":")[2]
    own, row = names[lookup], {name: value for name, value in config.items() if name != AS_IS}
    if not config[AS_IS]:
        names[lookup] = lambda *args, return_down_config=False, **kwargs: as_answer(task, row, return_down_config)
    try:
        yield _imported(kernel.entry)
    finally:
        names[lookup] = own


def prepare_moe(task: str, dims: Shape, device: torch.device, config: Config) -> Callable[..., Any]:
    experts = experts_of(dims_of(dims), torch.empty(0, device=device).device)  # as the reference will name the device
    block = dims["block_n"], dims["block_k"]
    options = {f"use_{name}": name == dims["dtype"] for name in _MOE_FLAGS} | {
        "per_channel_quant": bool(dims["per_channel_quant"]),
        "block_shape": list(block) if block[1] else None,
        "w1_scale": experts.up.scales,
        "w2_scale": experts.down.scales,
        "a1_scale": experts.static_scale,
        "a2_scale": experts.static_scale,
    }
    if task == "vllm_moe":
        options |= {"global_num_experts": dims["e"] * dims["ep"], "expert_map": experts.places}
    else:
        options |= {"filter_expert": dims["ep"] > 1}
        options |= {"w2_block_shape": list(down_block(dims))} if down_block(dims) != block else {}
    places = experts.places if task == "sglang_moe" else None  # vLLM's kernel looks them up itself

    def run(x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor, layer: Dims) -> Any:
        with _entry(task, config) as fused_experts:
            chosen = chosen if places is None else places[chosen]
            return fused_experts(x, experts.up.values, experts.down.values, shares, chosen, **options)

    return run


def run_gemm(
    task: str, a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor, block: Block,
    config: Config,
) -> Any:  # fmt: skip
    with _entry(task, config) as matmul:
        return matmul(a, b, a_scales, b_scales, list(block), torch.bfloat16)


def run_ssm(
    task: str, state: torch.Tensor, x: torch.Tensor, dt: torch.Tensor, a: torch.Tensor, b: torch.Tensor,
    c: torch.Tensor, d: torch.Tensor, bias: torch.Tensor, slots: torch.Tensor, config: Config,
) -> torch.Tensor:  # fmt: skip
    # The kernel tells from their strides of zero that a head has one value of each.
    dt, a = dt[..., None].expand(x.shape), a[:, None, None].expand(state.shape[1:])
    d, bias = (each[:, None].expand(x.shape[1:]) for each in (d, bias))
    options = {"dt_softplus": True, "state_batch_indices": slots, "is_blackwell": _is_blackwell()}
    with _entry(task, config) as update:
        update(state, x, dt, a, b, c, d, bias, out=(out := torch.empty_like(x)), **options)
    return out


@cache
def _is_blackwell() -> bool:
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] == 10


def own_steps(layer: Layer, last: int) -> list[tuple[int, Config]]:
    """What the runtime would use now up to that size: each config, with the lowest size that gets it.

    It is for a worker, since a runtime takes long to import and may claim the GPU.
    """
    found: list[tuple[int, Config]] = []
    for size in range(1, last + 1):
        if (config := _own_config(layer, size)) != (found[-1][1] if found else None):
            found.append((size, dict(config)))
    return found


def _own_config(layer: Layer, size: int) -> Config:
    dims, lookup = layer.dims, _imported(KERNELS[layer.task].lookup)
    if layer.kind == "ssm":
        found = lookup(dims["headdim"], dims["dstate"], size, dims["nheads"], dims["cache_dtype"], _is_blackwell())
        return dict(zip(("BLOCK_SIZE_M", "num_warps"), found, strict=True))
    n, k, block_n, block_k = (dims[dim] for dim in ("n", "k", "block_n", "block_k"))
    if layer.kind == "gemm":
        if rows := lookup(n, k, block_n, block_k):
            return nearest_row(rows, size)
        # With no file, its launcher has this one built in.
        tiles = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": block_n, "BLOCK_SIZE_K": block_k, "GROUP_SIZE_M": 32}
        return tiles | {"num_warps": 4, "num_stages": 2 if layer.runtime == "vllm" else 3}
    packed = 2 if dims["dtype"] == "int4_w4a16" else 1
    options: dict[str, Any] = {"block_shape": [block_n, block_k] if block_k else None}
    if layer.runtime == "sglang":
        options["per_channel_quant"] = bool(dims["per_channel_quant"])
    shapes = (dims["e"], 2 * n, k // packed), (dims["e"], k, n // packed)
    return lookup(*shapes, dims["topk"], dtype_word(layer) or None, size, **options)
