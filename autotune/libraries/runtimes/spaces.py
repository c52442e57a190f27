"""The configs of the runtimes' kernels: what their own tuners walk, less what is wrong or can't fit."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from autotune.core.devices import Device
from autotune.libraries.runtimes.layers import AS_IS, SIZE
from autotune.records import Config, Shape
from autotune.spaces.launch import next_power_of_two
from autotune.spaces.space import Space

M, N, K, GROUP = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M"
_SIDES = (16, 32, 64, 128, 256)
_MOST_ACCUMULATORS = {"cuda": 128, "hip": 256}  # of one thread; more spill
_SHARED_KIB = {"sm80": 163, "sm86": 99, "sm89": 99, "sm120": 99, "sm121": 99, "gfx950": 160}


def _options(device: Device) -> dict[str, tuple[int, ...]]:
    if device.backend != "hip":
        return {GROUP: (1, 16, 32, 64), "num_warps": (4, 8), "num_stages": (3, 2, 4, 5)}
    options = {GROUP: (1, 4, 8, 16, 32), "num_warps": (4, 1, 2, 8), "num_stages": (2, 1, 3)}
    options |= {"waves_per_eu": (0, 1, 2, 4), "matrix_instr_nonkdim": (16, 32)}
    return options | ({} if device.arch == "gfx950" else {"kpack": (1, 2)})  # Triton ignores it there, and warns


def _operand_bytes(shape: Shape) -> tuple[int, int]:
    dtype = shape.get("dtype", "fp8_w8a8")
    return (1, 1) if dtype.endswith("w8a8") else (2, 1) if dtype.endswith("a16") else (2, 2)


def _is_legal(config: Config, shape: Shape) -> bool:
    """A K tile gets one scale, so it must lie within a block. Integer groups have a scale for each element."""
    return config[AS_IS] or not (shape["block_n"] and shape["block_k"] % config[K])


def _rows(shape: Shape) -> float:
    """Of one GEMM: for a MoE, an expert's share of the tokens."""
    return shape[SIZE] * shape["topk"] / (shape["e"] * shape["ep"]) if "e" in shape else shape[SIZE]


def _is_sensible(device: Device, config: Config, shape: Shape) -> bool:
    m, n, k, rows = config[M], config[N], config[K], _rows(shape)
    of_a, of_b = _operand_bytes(shape)
    is_amd = device.backend == "hip"
    threads = config["num_warps"] * (64 if is_amd else 32)
    shared = (m * of_a + n * of_b) * k * max(1, config["num_stages"] - 1)  # the least that it can need
    return (
        not config[AS_IS]
        and min(64, rows / 8) <= m <= max(64, next_power_of_two(min(shape[SIZE], math.ceil(4 * rows))))
        and (n > 16 or shape[SIZE] <= 256)
        and k * of_a >= min(64, shape["block_k"] or 64)
        and m * n <= threads * _MOST_ACCUMULATORS["hip" if is_amd else "cuda"]
        and shared <= _SHARED_KIB.get(device.arch, 64 if is_amd else 227) << 10
        and config.get("matrix_instr_nonkdim", 16) <= min(m, n)
    )


def _has_several_row_tiles(config: Config, shape: Shape) -> bool:
    return "e" in shape or shape[SIZE] > config[M]


def _no_split(config: Config, shape: Shape) -> int:
    return 1


def matmul_space(task: str, device: Device) -> Space:
    """Of a MoE or a block GEMM."""
    return Space(
        {M: _SIDES, N: (64, 16, 32, 128, 256), K: (64, 16, 32, 128, 256), **_options(device), AS_IS: (False,)},
        _is_legal,
        sensible=partial(_is_sensible, device),
        default={AS_IS: True},
        derived={"SPLIT_K": _no_split} if task == "vllm_moe" else None,  # its kernel for integer groups requires it
        when={GROUP: _has_several_row_tiles},
    )


def _fits_a_head(config: Config, shape: Shape) -> bool:
    return not config[AS_IS] and config[M] <= max(4, next_power_of_two(shape["headdim"]))


def ssm_space(device: Device) -> Space:
    params = {M: (4, 8, 16, 32, 64, 128, 256), "num_warps": (4, 1, 2, 8), AS_IS: (False,)}
    return Space(params, sensible=_fits_a_head, default={AS_IS: True})


def matmul_seeds(shape: Shape) -> Iterator[dict[str, Any]]:
    """A narrow tile that streams the weights, and a wide one that keeps the matrix cores busy."""
    m = min(128, max(16, next_power_of_two(math.ceil(2 * _rows(shape)))))
    k = shape["block_k"] if shape["block_n"] else 128
    yield {AS_IS: False, M: min(m, 64), N: 64, K: k, "num_warps": 4, "num_stages": 4}
    yield {AS_IS: False, M: m, N: 128, K: k, "num_warps": 4 if m <= 64 else 8, "num_stages": 3}
    if m == 128:
        yield {AS_IS: False, M: m, N: 256, K: k // _operand_bytes(shape)[0], GROUP: 16, "num_warps": 8, "num_stages": 4}
