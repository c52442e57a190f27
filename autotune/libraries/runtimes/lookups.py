"""Where the runtimes look their configs up, and which layer a lookup asks about. Standard library only.

A lookup's arguments leave out some of a layer's dims. Those are read from the variables of the function that calls it.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from autotune.libraries.runtimes.layers import DIMS, MOE_DTYPES, Layer
from autotune.records import Config, Shape
from autotune.serve.calls.interception import Function, intercept, module_of, when_defined
from autotune.serve.calls.lookups import is_being_traced
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.packages import locate


class RuntimeKernel(NamedTuple):
    """Functions are named as `module:name`.

    entry: what launches it. lookup: what that calls for its config.
    users: the modules whose lookups are for this kernel. A MoE's is also called for LoRA and for other kernels.
    elsewhere: other modules that hold its code.
    """

    entry: str
    lookup: str
    users: Sequence[str]
    elsewhere: Sequence[str] = ()


def _in_one_module(module: str, entry: str, lookup: str, *other_users: str) -> RuntimeKernel:
    return RuntimeKernel(f"{module}:{entry}", f"{module}:{lookup}", [module, *other_users])


_VLLM, _SGLANG_MOE = "vllm.model_executor.layers", "sglang.srt.layers.moe.moe_runner.triton_utils"
_OF_MOE, _OF_GEMM = "try_get_optimal_moe_config", "get_w8a8_block_fp8_configs"
KERNELS = {
    "vllm_moe": _in_one_module(
        f"{_VLLM}.fused_moe.fused_moe", "fused_experts_impl", _OF_MOE, f"{_VLLM}.fused_moe.experts.triton_moe"
    ),
    "vllm_gemm": _in_one_module(f"{_VLLM}.quantization.utils.fp8_utils", "w8a8_triton_block_scaled_mm", _OF_GEMM),
    "vllm_ssm": _in_one_module(f"{_VLLM}.mamba.ops.mamba_ssm", "selective_state_update", "try_get_optimal_ssm_config"),
    "sglang_moe": RuntimeKernel(
        f"{_SGLANG_MOE}.fused_moe:fused_experts_impl",
        f"{_SGLANG_MOE}.fused_moe_triton_config:{_OF_MOE}",
        [f"{_SGLANG_MOE}.fused_moe"],
        ["sglang.kernels.ops.moe.fused_moe_triton_kernels"],
    ),
    "sglang_gemm": _in_one_module("sglang.kernels.ops.gemm.fp8_kernel", "w8a8_block_fp8_matmul_triton", _OF_GEMM),
}
_UNNAMED_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.int8": "int8_w8a8"}


def code_of(task: str) -> Fingerprint | None:
    """Of the installed files that hold a task's kernel, which are not imported for it. None if one is missing."""
    kernel, texts = KERNELS[task], []
    for module in (module_of(kernel.entry), *kernel.elsewhere):
        package, *folders, name = module.split(".")
        paths = [path for root in locate(package)[1] if (path := root.joinpath(*folders, f"{name}.py")).is_file()]
        if not paths:
            return None
        texts.append(paths[0].read_text(errors="replace"))
    return Fingerprint.of("".join(texts))


def as_answer(task: str, config: Config, wants_down: bool = False) -> Any:
    """What a task's lookup returns so that its kernel runs with this config. A caller may write into it."""
    if task.endswith("gemm"):
        return {1: dict(config)}  # a whole file, from which the caller takes the nearest row
    if task.endswith("ssm"):
        return config["BLOCK_SIZE_M"], config["num_warps"]
    return (dict(config), (None, None)) if wants_down else dict(config)


class Asked(NamedTuple):
    """dims: the values of a layer's, in their order. is_pinned: the program has fixed the config itself."""

    dims: tuple[Any, ...]
    size: int
    is_pinned: bool = False
    wants_down: bool = False

    def layer(self, task: str) -> Layer:
        return Layer.of(task, Shape(zip(DIMS[task.partition("_")[2]][1:], self.dims, strict=True)))


def _moe_dims(
    w1_shape: Sequence[int], w2_shape: Sequence[int], topk: int, dtype: str | None, block: Sequence[int] | None,
    w1: Any, per_channel: bool, ep: int,
) -> tuple[Any, ...] | None:  # fmt: skip
    dtype = dtype or _UNNAMED_DTYPES.get(str(w1.dtype))
    e, k, n = w2_shape[0], w2_shape[1], w2_shape[2] * (2 if dtype == "int4_w4a16" else 1)
    if dtype not in MOE_DTYPES or w1_shape[1] != 2 * n:  # experts with no gate are another computation
        return None
    block_n, block_k = block or (0, 0)
    per_channel = bool(per_channel) and dtype.endswith("w8a8") and not block_k
    return e, n, k, topk, dtype, block_n, block_k, per_channel, max(ep, -(-topk // e))


def _is_batch_invariant() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0")


def _vllm_moe(
    caller: Mapping[str, Any], w1_shape: Any, w2_shape: Any, top_k: int, dtype: Any, M: int, block_shape: Any = None
) -> Asked | None:
    per_channel = caller["self"].per_act_token_quant if "self" in caller else caller["per_channel_quant"]
    ep = round(caller["global_num_experts"] / w2_shape[0])
    dims = _moe_dims(w1_shape, w2_shape, top_k, dtype, block_shape, caller["w1"], per_channel, ep)
    is_pinned = _is_batch_invariant() or sys.modules[f"{_VLLM}.fused_moe"].get_config()
    return Asked(dims, M, bool(is_pinned)) if dims else None


def _sglang_moe(
    caller: Mapping[str, Any], w1_shape: Any, w2_shape: Any, top_k: int, dtype: Any, M: int, is_marlin: bool = False,
    block_shape: Any = None, per_channel_quant: bool = False, return_down_config: bool = False,
) -> Asked | None:  # fmt: skip
    package, context = sys.modules[_SGLANG_MOE], sys.modules["sglang.srt.runtime_context"]
    size, topk = package.get_config_lookup() or (M, top_k)
    ep = context.get_parallel().moe_ep_size
    dims = _moe_dims(w1_shape, w2_shape, topk, dtype, block_shape, caller["w1"], per_channel_quant, ep)
    is_pinned = package.get_config() or context.get_exec().deterministic.enable_deterministic_inference
    return Asked(dims, size, bool(is_pinned), return_down_config) if dims else None


def _gemm(caller: Mapping[str, Any], N: int, K: int, block_n: int, block_k: int) -> Asked:
    return Asked((N, K, block_n, block_k), caller["M"])


def _sglang_gemm(caller: Mapping[str, Any], *args: Any, **kwargs: Any) -> Asked:
    context = sys.modules["sglang.srt.runtime_context"]
    is_set_up = context.get_context().is_config_namespace_published("exec")
    is_pinned = is_set_up and context.get_exec().deterministic.enable_deterministic_inference
    return _gemm(caller, *args, **kwargs)._replace(is_pinned=is_pinned)


def _vllm_ssm(
    caller: Mapping[str, Any], headdim: int, dstate: int, batch: int, nheads: int, cache_dtype: str, is_blackwell: bool
) -> Asked:
    is_pinned = _is_batch_invariant() or sys.modules[KERNELS["vllm_ssm"].users[0]]._ssm_config_override
    return Asked((nheads, headdim, dstate, caller["ngroups"], cache_dtype), batch, bool(is_pinned))


_READERS: dict[str, Callable[..., Asked | None]] = {
    "vllm_moe": _vllm_moe,
    "vllm_gemm": _gemm,
    "vllm_ssm": _vllm_ssm,
    "sglang_moe": _sglang_moe,
    "sglang_gemm": _sglang_gemm,
}
Listener = Callable[[str, Asked], Config | None]


def hook_lookups(tasks: Sequence[str], listener: Listener, failed: Callable[[str, Exception], None]) -> None:
    """As the runtime is imported. The listener hears each lookup with its task, and may answer it."""

    task_of = {KERNELS[task].lookup: task for task in tasks}

    def hook(name: str, lookup: Function) -> None:
        intercept(lookup, partial(_hook, task_of[name], listener, failed))

    when_defined(dict.fromkeys(task_of, hook))


def _hook(task: str, listener: Listener, failed: Callable[[str, Exception], None], original: Function) -> Function:
    read, users = _READERS[task], KERNELS[task].users

    def looked_up(*args: Any, **kwargs: Any) -> Any:
        if not is_being_traced() and (caller := _caller(sys._getframe(1))).f_globals.get("__name__") in users:
            try:
                asked = read(caller.f_locals, *args, **kwargs)
                if asked and not asked.is_pinned and (config := listener(task, asked)):
                    return as_answer(task, config, asked.wants_down)
            except Exception as error:  # another release of the runtime may have other arguments
                failed(task, error)
        return original(*args, **kwargs)

    return looked_up


def _caller(frame: FrameType) -> FrameType:
    """Past the forwarder that stands in a hooked function's place."""
    return frame.f_back if frame.f_code.co_filename == "<autotune>" and frame.f_back else frame
