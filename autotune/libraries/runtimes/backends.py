"""Which backend a runtime prefers to its Triton kernel, as of vLLM 0.36 and SGLang 1.0."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from autotune.core.devices import Device
from autotune.libraries.runtimes.layers import RUNTIMES, Layer

_SETTINGS = {
    "vllm_moe": "--moe-backend triton",
    "vllm_gemm": "--linear-backend triton",
    "sglang_moe": "--moe-runner-backend triton",
    "sglang_gemm": "--fp8-gemm-backend triton",
}


def rival_of(layer: Layer, device: Device, environment: Mapping[str, str] = os.environ) -> str | None:
    """None if the runtime would run the Triton kernel by default; else what it prefers, and how to choose Triton.

    A layer doesn't say which model or checkpoint format it is from. Where that decides, the sentence says so.
    """
    if layer.kind == "ssm" or device.backend == "cpu":
        return None
    choose = {
        "vllm_moe": _vllm_moe,
        "vllm_gemm": _vllm_gemm,
        "sglang_moe": _sglang_moe,
        "sglang_gemm": _sglang_gemm,
    }[layer.task]
    if not (rival := choose(layer, device, environment)):
        return None
    setting = _SETTINGS[layer.task]
    if rival.startswith("Marlin") and _is_grouped(layer):
        setting = f"--quantization moe_wna16 for AWQ and GPTQ, or {setting} for compressed-tensors"
    return f"{RUNTIMES[layer.runtime]} prefers {rival}; to run Triton's kernel, serve with {setting}."


def _is_on(environment: Mapping[str, str], name: str, default: bool = True) -> bool:
    return environment[name].strip().lower() in ("1", "true", "yes", "y") if name in environment else default


def _is_installed(package: str, *inside: str) -> bool:
    """Asking for a subpackage by its name would import its parents, so that is looked for as a folder."""
    try:
        spec = find_spec(package)
    except ValueError:  # it is loaded, and has no spec
        return not inside
    if spec is None or not inside:
        return spec is not None
    return any(Path(folder, *inside).is_dir() for folder in spec.submodule_search_locations or ())


def _generation(device: Device) -> int:
    """9 for Hopper, 10 for data-centre Blackwell, and 0 for AMD."""
    return int(device.arch[2:].rstrip("af")) // 10 if device.backend == "cuda" else 0


def _has_no_fp8(device: Device) -> bool:
    return 0 < _generation(device) < 9 and device.arch != "sm89"


def _is_grouped(layer: Layer) -> bool:
    return bool(layer.dims["block_k"]) and not layer.dims["block_n"]


def _has_usual_blocks(layer: Layer) -> bool:
    return (layer.dims["block_n"], layer.dims["block_k"]) == (128, 128)


def _fits_deep_gemm(layer: Layer) -> bool:
    return _has_usual_blocks(layer) and not layer.dims["n"] % 64 and not layer.dims["k"] % 128


def _marlin(layer: Layer) -> str:
    n, k, group = (layer.dims[dim] for dim in ("n", "k", "block_k"))
    if k % 128 or group not in (32, 64, 128):
        return ""
    may_be_cut = group < 128 and n % 128
    return "Marlin" + (f", unless the checkpoint's groups are wider than {group}" if may_be_cut else "")


def _vllm_has_aiter(environment: Mapping[str, str], part: str) -> bool:
    is_on = _is_on(environment, "VLLM_ROCM_USE_AITER", False) and _is_on(environment, f"VLLM_ROCM_USE_AITER_{part}")
    return is_on and _is_installed("aiter")


def _vllm_has_deep_gemm(device: Device, environment: Mapping[str, str]) -> bool:
    is_on = _generation(device) in (9, 10) and _is_on(environment, "VLLM_USE_DEEP_GEMM")
    return is_on and (_is_installed("deep_gemm") or _is_installed("vllm", "third_party", "deep_gemm"))


def _vllm_gemm(layer: Layer, device: Device, environment: Mapping[str, str]) -> str:
    if device.backend == "hip":
        return "aiter" if _vllm_has_aiter(environment, "LINEAR") and layer.dims["block_k"] == 128 else ""
    if _generation(device) < 9:
        return "Marlin"
    if not _has_usual_blocks(layer):
        return ""
    return "DeepGEMM" if _fits_deep_gemm(layer) and _vllm_has_deep_gemm(device, environment) else "CUTLASS"


def _vllm_moe(layer: Layer, device: Device, environment: Mapping[str, str]) -> str:
    dtype, generation = layer.dims["dtype"], _generation(device)
    is_fp8, is_plain = dtype == "fp8_w8a8", dtype in ("bf16", "fp16")
    if is_fp8 and layer.dims["block_n"] and not _has_usual_blocks(layer):
        return "Marlin" if _has_no_fp8(device) else ""
    if device.backend == "hip":
        return "aiter" if (is_fp8 or is_plain) and _vllm_has_aiter(environment, "MOE") else ""
    if _is_grouped(layer):
        return _marlin(layer)
    flashinfer = "FlashInfer" if generation in (9, 10, 12) and _is_installed("flashinfer") else ""
    if not is_fp8:
        return flashinfer if is_plain else ""
    if _has_no_fp8(device):
        return "Marlin"
    if layer.dims["per_channel_quant"]:
        return "CUTLASS" if generation in (9, 10) else ""
    if not layer.dims["block_n"]:
        if flashinfer:
            return "FlashInfer if the activations' scales are static, and else CUTLASS for compressed-tensors"
        return "CUTLASS for a compressed-tensors or ModelOpt checkpoint" if generation in (9, 10) else ""
    has_deep_gemm = _vllm_has_deep_gemm(device, environment) and _is_on(environment, "VLLM_MOE_USE_DEEP_GEMM")
    if has_deep_gemm and {"VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM"} & environment.keys():
        return "DeepGEMM"  # setting either, even to its default, puts it first
    if generation not in (9, 10) or (generation == 9 and layer.dims["ep"] == 1):
        return ""
    return flashinfer or ("DeepGEMM" if has_deep_gemm else "")


def _sglang_has_aiter(device: Device, environment: Mapping[str, str]) -> bool:
    return device.backend == "hip" and _is_on(environment, "SGLANG_USE_AITER", False)


def _sglang_gemm(layer: Layer, device: Device, environment: Mapping[str, str]) -> str:
    generation = _generation(device)
    if _has_no_fp8(device):
        return "Marlin"
    has_deep_gemm = _is_on(environment, "SGLANG_ENABLE_JIT_DEEPGEMM") and _is_installed("deep_gemm")
    if layer.dims["block_k"] != 128:
        is_small = (layer.dims["block_n"], layer.dims["block_k"]) == (32, 32)
        return "DeepGEMM" if is_small and generation == 9 and has_deep_gemm else ""
    if generation in (9, 10) and has_deep_gemm:
        return "DeepGEMM" if _fits_deep_gemm(layer) else ""  # it falls back to Triton
    if generation == 12:
        return "CUTLASS"
    if generation == 10 and _is_installed("flashinfer"):
        return "FlashInfer"
    return "aiter" if _sglang_has_aiter(device, environment) else ""


def _sglang_moe(layer: Layer, device: Device, environment: Mapping[str, str]) -> str:
    if _is_grouped(layer):
        if _generation(device) == 10 and layer.dims["dtype"] == "int4_w4a16" and _marlin(layer):
            return "Marlin for AWQ and GPTQ, and FlashInfer for Kimi's int4"
        return _marlin(layer) if device.backend == "cuda" else ""
    dtype = layer.dims["dtype"]
    if dtype not in ("bf16", "fp16", "fp8_w8a8"):
        return ""
    if _generation(device) == 10 and not layer.dims["per_channel_quant"]:
        return "FlashInfer for most DeepSeek, Kimi, Qwen3 and GLM models"
    fits = dtype == "fp8_w8a8" or layer.dims["n"] % 128 == 0
    return "aiter" if fits and _sglang_has_aiter(device, environment) else ""
