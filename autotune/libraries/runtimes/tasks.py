"""The built-in tasks that call the installed runtime's own kernels: `vllm_moe` and the others."""

from dataclasses import replace
from functools import partial

from autotune.core.devices import Device
from autotune.libraries.runtimes import launching, problems, spaces
from autotune.libraries.runtimes.layers import DIMS, MOE_DTYPES, RUNTIMES, VARIANT
from autotune.libraries.runtimes.lookups import KERNELS, code_of
from autotune.records import Shape
from autotune.tasks.fingerprint import Fingerprint
from autotune.tasks.packages import locate
from autotune.tasks.task import Task, Variant

# Eight-bit activations are rounded between the two GEMMs, so a last bit's difference in the first becomes 6% or more.
_MOE_TOLERANCE = 0.04
_WORDS = {"dtype": MOE_DTYPES, "cache_dtype": ("float32", "float16", "bfloat16")}


def is_installed(runtime: str) -> bool:
    return bool(locate(runtime)[1])


def why_absent(task: str, device: Device | None = None) -> str | None:
    runtime = task.partition("_")[0]
    if not is_installed(runtime):
        return f"{RUNTIMES[runtime]} is not installed: run `pip install {runtime}`, or install autotune beside it"
    if not code_of(task):
        return f"this release of {RUNTIMES[runtime]} has no {KERNELS[task].entry}; install vLLM 0.36 or SGLang 1.0"
    return None


def _validate(shape: Shape) -> None:
    for dim, value in shape.items():
        least = 0 if dim == "per_channel_quant" or ("e" in shape and dim.startswith("block_")) else 1
        if dim in _WORDS and value not in _WORDS[dim]:
            raise ValueError(f"{dim} must be one of {', '.join(_WORDS[dim])}")
        if dim not in _WORDS and not (isinstance(value, int) and value >= least):
            raise ValueError(f"{dim} must be a whole number from {least} up")
    if shape.get("nheads", 1) % shape.get("ngroups", 1):
        raise ValueError("nheads must be a multiple of ngroups")
    if "e" in shape:
        _validate_experts(shape)


def _validate_experts(shape: Shape) -> None:
    dtype, block_n, block_k = shape["dtype"], shape["block_n"], shape["block_k"]
    if shape["topk"] > shape["e"] * shape["ep"]:
        raise ValueError("topk is more than the number of experts, which is e times ep")
    if dtype.endswith("w8a8"):
        if bool(block_n) != bool(block_k) or (block_k and shape["per_channel_quant"]):
            raise ValueError(f"{dtype} takes both block_n and block_k, or per_channel_quant, or none of them")
    elif block_n or (block_k and not dtype.endswith("a16")):
        raise ValueError(f"{dtype} has no blocks, so block_n must be 0, and block_k too but for integer groups")
    elif (dtype == "int4_w4a16" and not block_k) or shape["n"] % (block_k or 1) or shape["k"] % (block_k or 1):
        raise ValueError("block_k, the size of a group, must divide n and k")


def task_named(name: str) -> Task:
    runtime, _, kind = name.partition("_")
    variant = partial(
        Variant,
        VARIANT,
        unavailable=partial(why_absent, name),
        libraries=[runtime],
        preload=partial(launching.import_kernel, name),
        source=replace(code_of(name) or Fingerprint.of(""), code_only=True),
    )
    task = partial(Task, name, DIMS[kind], validate=_validate, footprint=problems.bytes_needed)
    if kind == "ssm":
        update = variant(partial(launching.run_ssm, name), spaces.ssm_space)
        return task(problems.ssm_inputs, problems.ssm_reference, [update], mutates=["state"])
    matmul = partial(variant, space=partial(spaces.matmul_space, name), seeds=spaces.matmul_seeds)
    if kind == "gemm":
        return task(problems.gemm_inputs, problems.gemm_reference, [matmul(partial(launching.run_gemm, name))])
    experts = matmul(prepare=partial(launching.prepare_moe, name))
    return task(problems.moe_inputs, problems.moe_reference, [experts], tolerance=_MOE_TOLERANCE)
