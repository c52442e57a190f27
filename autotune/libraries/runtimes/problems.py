"""The runtimes' layers in torch: their weights, their inputs, and their right outputs.

A layer's weights are gigabytes, and the same at every size. So they are no part of the inputs, which end with the
layer's dims instead.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from autotune.kernels.fp8 import fp8_dtype
from autotune.libraries.runtimes.layers import SIZE
from autotune.records import Shape

Dims = tuple[tuple[str, Any], ...]
Block = tuple[int, int]
_UNEVENNESS = 0.6  # the busiest of 128 experts then gets about four times its share of the tokens
_ROUTINGS, _FEW_TOKENS = 7, 256
_LARGEST_ACTIVATION = 8.0  # what a static scale allows for


def dims_of(shape: Shape) -> Dims:
    return tuple((dim, value) for dim, value in shape.items() if dim != SIZE)


class _Draws:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(size, dtype=dtype, device=self._device, generator=self._generator)

    def uniform(self, *size: int) -> torch.Tensor:
        return torch.rand(size, device=self._device, generator=self._generator)

    def scales(self, *size: int) -> torch.Tensor:
        """Up to four times apart, so that one which is applied to the wrong block shows."""
        return 2 ** (2 * self.uniform(*size) - 1)


def _spread(scales: torch.Tensor, block: Block, rows: int, columns: int) -> torch.Tensor:
    """A scale for each element, from one for each block."""
    return scales.float().repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)[:, :columns]


class Weights(NamedTuple):
    """Of one GEMM, for each expert. block: the rows and columns that share a scale."""

    values: torch.Tensor
    scales: torch.Tensor | None
    block: Block
    zero: int = 0  # what is stored for it

    def of_expert(self, expert: int) -> torch.Tensor:
        values = self.values[expert]
        if self.zero == 8:  # two to a byte, the first in its low half
            values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
        if self.scales is None:
            return values.float()
        rows, columns = values.shape
        scales = self.scales[expert].reshape(-(-rows // self.block[0]), -1)
        return (values.float() - self.zero) * _spread(scales, self.block, rows, columns)


def _weights(draws: _Draws, dims: Shape, rows: int, columns: int, block: Block, device: torch.device) -> Weights:
    """Scaled so that the outputs are about as large as the inputs."""
    e, dtype, gain = dims["e"], dims["dtype"], columns**-0.5
    zero = 8 if dtype == "int4_w4a16" else 128 if dtype == "int8_w8a16" and block[1] else 0
    kinds = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8_w8a8": fp8_dtype(device)}
    stored, spread = kinds.get(dtype, torch.uint8 if zero else torch.int8), 3 if zero == 8 else 32
    values = torch.empty(e, rows, columns // 2 if zero == 8 else columns, dtype=stored, device=device)
    for expert in range(0 if values.is_meta else e):
        drawn = draws.normal(rows, columns) * (gain if stored.itemsize == 2 else spread)
        if not stored.is_floating_point:
            drawn = (drawn.round().clamp(-(limit := 7 if zero == 8 else 127), limit) + zero).to(stored)
        values[expert] = drawn[:, ::2] | drawn[:, 1::2] << 4 if zero == 8 else drawn
    if stored.itemsize == 2:
        return Weights(values, None, block)
    size: tuple[int, ...]
    if block[1]:
        block = (block[0] or 1, block[1])
        size = e, -(-rows // block[0]), -(-columns // block[1])
    elif dims["per_channel_quant"] or dtype == "int8_w8a16":
        block, size = (1, columns), (e, rows) if dtype == "int8_w8a16" else (e, rows, 1)
    else:
        block, size = (rows, columns), (e,)
    scales = draws.scales(*size) * gain / spread
    return Weights(values, scales.bfloat16() if zero else scales, block, zero)


class Experts(NamedTuple):
    """static_scale: of both GEMMs' activations, where they have one for the whole tensor.

    places: with expert parallelism, where each of the model's experts is on this GPU, or -1.
    """

    up: Weights
    down: Weights
    static_scale: torch.Tensor | None
    places: torch.Tensor | None


def down_block(dims: Shape) -> Block:
    """SGLang cuts the first GEMM's blocks across to fit a GPU's share of an expert, and so the second's along."""
    block_n, block_k = dims["block_n"], dims["block_k"]
    return (block_k, block_n) if 0 < block_n < block_k and dims["n"] % block_k else (block_n, block_k)


def _largest(dtype: torch.dtype) -> float:
    if dtype == torch.float8_e4m3fnuz:
        return 224.0  # both runtimes stop short of its 240
    return float(torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)


@lru_cache(maxsize=1)
def experts_of(layer: Dims, device: torch.device) -> Experts:
    dims, draws = Shape(layer), _Draws(device, 0)
    up = _weights(draws, dims, 2 * dims["n"], dims["k"], (dims["block_n"], dims["block_k"]), device)
    down = _weights(draws, dims, dims["k"], dims["n"], down_block(dims), device)
    is_static = dims["dtype"].endswith("w8a8") and not (dims["block_k"] or dims["per_channel_quant"])
    scale = torch.full((1,), _LARGEST_ACTIVATION / _largest(up.values.dtype), device=device) if is_static else None
    places = torch.arange(dims["e"] * dims["ep"], dtype=torch.int32, device=device)
    return Experts(up, down, scale, places.where(places < dims["e"], -1) if dims["ep"] > 1 else None)


def routing(shape: Shape, device: torch.device, seed: int) -> torch.Tensor:
    """Each token's experts. Some are far more popular than others, as with real tokens."""
    draws, count = _Draws(device, seed), shape["e"] * shape["ep"]
    luck = draws.uniform(shape[SIZE], count).clamp(1e-9, 1 - 1e-7).log().neg().log()
    scores = _UNEVENNESS * draws.normal(count) - luck
    scores[0, 0] = math.inf  # so that even one token gives this GPU something to do
    return scores.topk(shape["topk"]).indices.int()


def _typical_routing(shape: Shape, device: torch.device) -> torch.Tensor:
    """With few tokens, the time follows the number of experts that are read."""
    drawn = [routing(shape, device, seed) for seed in range(_ROUTINGS if shape[SIZE] <= _FEW_TOKENS else 1)]
    return (
        drawn[0]
        if device.type == "meta"
        else sorted(drawn, key=lambda each: (each.unique() < shape["e"]).sum().item())[len(drawn) // 2]
    )


def moe_inputs(shape: Shape, device: torch.device, seed: int) -> tuple[Any, ...]:
    """A seed changes which experts are busy, but not how busy, since trials on different seeds are ranked together."""
    draws, m, e = _Draws(device, seed), shape[SIZE], shape["e"]
    x = draws.normal(m, shape["k"], dtype=torch.float16 if shape["dtype"] == "fp16" else torch.bfloat16)
    renamed = torch.cat([draws.uniform(e).argsort(), torch.arange(e, e * shape["ep"], device=device)]).int()
    chosen = renamed[_typical_routing(shape, device)[draws.uniform(m).argsort()]]
    return x, (draws.normal(m, shape["topk"]) / 2).softmax(-1), chosen, dims_of(shape)


def _quantised(x: torch.Tensor, experts: Experts, weights: Weights) -> torch.Tensor:
    """Activations as a kernel sees them, once they are rounded to the weights' type."""
    dtype, group = weights.values.dtype, weights.block[1]
    scale = experts.static_scale
    if scale is None:
        padded = functional.pad(x.abs(), (0, -x.shape[1] % group)).unflatten(1, (-1, group))
        scale = _spread(padded.amax(-1).clamp(min=1e-10) / _largest(dtype), (1, group), *x.shape)
    scaled = (x / scale).clamp(-_largest(dtype), _largest(dtype))
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype).float() * scale


def moe_reference(x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor, layer: Dims) -> torch.Tensor:
    dims, experts = Shape(layer), experts_of(layer, x.device)

    def product(rows: torch.Tensor, weights: Weights, expert: int) -> torch.Tensor:
        rows = _quantised(rows.float(), experts, weights) if dims["dtype"].endswith("w8a8") else rows.float()
        return (rows @ weights.of_expert(expert).T).to(x.dtype)

    total = torch.zeros(x.shape, device=x.device)
    counts = chosen.flatten().bincount()[: dims["e"]].tolist()
    for expert, slots in enumerate(chosen.flatten().argsort()[: sum(counts)].split(counts)):
        if len(slots):
            gate, up = product(x[(tokens := slots // chosen.shape[1])], experts.up, expert).chunk(2, -1)
            found = product(functional.silu(gate) * up, experts.down, expert)
            total.index_add_(0, tokens, found.float() * shares.flatten()[slots, None])
    return total.to(x.dtype)


def gemm_inputs(shape: Shape, device: torch.device, seed: int) -> tuple[Any, ...]:
    draws, dtype = _Draws(device, seed), fp8_dtype(device)
    m, n, k, block_n, block_k = (shape[dim] for dim in (SIZE, "n", "k", "block_n", "block_k"))
    a, b = (draws.normal(rows, k, dtype=torch.bfloat16).to(dtype) for rows in (m, n))
    groups = -(-k // block_k)
    return a, b, draws.scales(m, groups), draws.scales(-(-n // block_n), groups) * k**-0.5, (block_n, block_k)


def gemm_reference(
    a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor, block: Block
) -> torch.Tensor:
    a, b = a.float() * _spread(a_scales, (1, block[1]), *a.shape), b.float() * _spread(b_scales, block, *b.shape)
    return (a @ b.T).bfloat16()


def ssm_inputs(shape: Shape, device: torch.device, seed: int) -> tuple[Any, ...]:
    """A decoding step of Mamba-2, where a head has one `dt`, `A` and `D`. The state's first slot is never used."""
    draws, half = _Draws(device, seed), torch.bfloat16
    m, heads, dim, dstate, groups = (shape[dim] for dim in (SIZE, "nheads", "headdim", "dstate", "ngroups"))
    state = draws.normal(m + 1, heads, dim, dstate, dtype=getattr(torch, shape["cache_dtype"]))
    x, dt = draws.normal(m, heads, dim, dtype=half), draws.normal(m, heads, dtype=half)
    b, c = (draws.normal(m, groups, dstate, dtype=half) for _ in range(2))
    a, d, bias = -draws.scales(heads), draws.normal(heads, dtype=half), draws.normal(heads, dtype=half)
    return state, x, dt, a, b, c, d, bias, draws.uniform(m).argsort().int() + 1


def ssm_reference(
    state: torch.Tensor, x: torch.Tensor, dt: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor,
    d: torch.Tensor, bias: torch.Tensor, slots: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    step = functional.softplus(dt.float() + bias.float())[..., None, None]
    b, c = (each.float().repeat_interleave(x.shape[1] // each.shape[1], 1)[:, :, None] for each in (b, c))
    new = state[slots].float() * (step * a[:, None, None]).exp() + step * b * x.float()[..., None]
    state[slots] = new.to(state.dtype)
    return ((new * c).sum(-1) + d.float()[:, None] * x.float()).to(x.dtype)


def bytes_needed(shape: Shape) -> int:
    """Roughly, with the copies that checking makes."""
    m = shape[SIZE]
    if "dstate" in shape:
        return 32 * m * shape["nheads"] * shape["headdim"] * shape["dstate"]
    n, k = shape["n"], shape["k"]
    if "e" not in shape:
        return 16 * (m * k + n * k + m * n)
    width = {"bf16": 2, "fp16": 2, "int4_w4a16": 0.5}.get(shape["dtype"], 1)
    return int(3 * n * k * (shape["e"] * width + 12) + m * (shape["topk"] * (2 * k + 6 * n) + 32 * k))
