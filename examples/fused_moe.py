"""A mixture-of-experts layer, with the parameter names of vLLM's and SGLang's config files.

autotune run --task examples/fused_moe.py --shape 64,8,3584,4096,2,bf16
autotune export --task examples/fused_moe.py --format vllm -o moe-configs

Each token goes to `topk` of the experts. An expert is two GEMMs with a gated SiLU between them, from the hidden size
`k` to twice the intermediate size `n`, and from `n` back to `k`. As in those runtimes, one config serves both.
"""

import os
from typing import Any

import torch
import triton
import triton.language as tl

from autotune import Space, Task, Variant

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def validate(shape: dict[str, Any]) -> None:
    if shape["dtype"] not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}")
    if not all(type(size) is int and size > 0 for dim, size in shape.items() if dim != "dtype"):
        raise ValueError("its sizes must be positive whole numbers")
    if shape["topk"] > shape["experts"]:
        raise ValueError("topk can't be more than experts")


def make_inputs(shape: dict[str, Any], device: torch.device, seed: int) -> tuple[torch.Tensor, ...]:
    """A pair is a token and one of its experts. `pairs` lists them expert by expert, each from its `starts`."""
    tokens, experts, n, k, topk, dtype = shape.values()
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=device, generator=generator, dtype=DTYPES[dtype])

    x, up, down = normal(tokens, k), normal(experts, 2 * n, k).mul_(k**-0.5), normal(experts, k, n).mul_(n**-0.5)
    scores, chosen = normal(tokens, experts).float().topk(topk)
    in_order, pairs = chosen.flatten().sort(stable=True)
    starts = (in_order < torch.arange(experts + 1, device=device)[:, None]).sum(dim=1)
    return x, up, down, scores.softmax(dim=1), pairs, starts


def gated(both: torch.Tensor) -> torch.Tensor:
    gate, value = both.chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * value


def reference(
    x: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    shares: torch.Tensor,
    pairs: torch.Tensor,
    starts: torch.Tensor,
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, own in enumerate(pairs.tensor_split(starts[1:-1].tolist())):
        token = own // shares.shape[1]
        hidden = gated(x[token].float() @ up[expert].float().T)
        out.index_add_(0, token, hidden @ down[expert].float().T * shares.flatten()[own, None])
    return out.to(x.dtype)


@triton.jit
def experts_kernel(
    x_ptr, weights_ptr, out_ptr, shares_ptr, pairs_ptr, starts_ptr, experts, row_tiles, width, depth,
    PAIRS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
):  # fmt: skip
    """For each pair, its row of x times its expert's weights. The rows of a tile all belong to one expert."""
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(0) // tl.cdiv(width, BLOCK_SIZE_N), tl.program_id(0) % tl.cdiv(width, BLOCK_SIZE_N),
        row_tiles, tl.cdiv(width, BLOCK_SIZE_N), GROUP_SIZE_M,
    )  # fmt: skip
    # Counting the tiles here saves the host from padding the list of pairs for each BLOCK_SIZE_M.
    each = tl.arange(0, EXPERTS)
    starts = tl.load(starts_ptr + each, mask=each < experts, other=0)
    tiles = tl.cdiv(tl.load(starts_ptr + each + 1, mask=each < experts, other=0) - starts, BLOCK_SIZE_M)
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int64), 0)
    if expert < experts:
        tile_of_expert = row_tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)
        place = tl.load(starts_ptr + expert) + tile_of_expert * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
        is_pair = place < tl.load(starts_ptr + expert + 1)
        pair = tl.load(pairs_ptr + place, mask=is_pair, other=0)
        column = column_tile * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
        along = tl.arange(0, BLOCK_SIZE_K)
        x_ptrs = x_ptr + (pair // PAIRS_PER_ROW * depth)[:, None] + along[None, :]
        weights_ptrs = weights_ptr + ((expert * width + column % width) * depth)[None, :] + along[:, None]

        total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
        for done in range(0, depth, BLOCK_SIZE_K):
            left = along < depth - done
            x = tl.load(x_ptrs + done, mask=is_pair[:, None] & left[None, :], other=0.0)
            total = tl.dot(x, tl.load(weights_ptrs + done, mask=left[:, None], other=0.0), total)
        if shares_ptr is not None:
            total *= tl.load(shares_ptr + pair)[:, None]
        inside = is_pair[:, None] & (column < width)[None, :]
        tl.store(out_ptr + pair[:, None] * width + column[None, :], total, mask=inside)


def run(
    x: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    shares: torch.Tensor,
    pairs: torch.Tensor,
    starts: torch.Tensor,
    config: dict[str, Any],
) -> torch.Tensor:
    def through(rows: torch.Tensor, weights: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        experts, width, depth = weights.shape
        out = rows.new_empty(len(pairs), width)
        row_tiles = min(len(pairs), len(pairs) // config["BLOCK_SIZE_M"] + experts)  # at the most
        experts_kernel[(row_tiles * triton.cdiv(width, config["BLOCK_SIZE_N"]),)](
            rows, weights, out, scale, pairs, starts, experts, row_tiles, width, depth,
            len(pairs) // len(rows), triton.next_power_of_2(experts), **config,
        )  # fmt: skip
        return out

    return through(gated(through(x, up, None)), down, shares).view(*shares.shape, -1).sum(dim=1)


def space(device: Any) -> Space:
    params = {
        "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
        "BLOCK_SIZE_N": [32, 64, 128, 256],
        "BLOCK_SIZE_K": [32, 64, 128, 256],
        "GROUP_SIZE_M": [1, 4, 8, 16, 32, 64],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4, 5],
    }
    if device.backend == "hip":
        params |= {"num_stages": [2, 1, 3], "waves_per_eu": [0, 1, 2, 4], "matrix_instr_nonkdim": [16, 32]}
    return Space(
        params,
        legal=lambda config, shape: True,  # every tile is masked, so a winner may serve other sizes
        default=lambda shape: {
            "BLOCK_SIZE_M": 16 if shape["tokens"] * shape["topk"] <= 16 * shape["experts"] else 64,
            "BLOCK_SIZE_N": 64,
            "BLOCK_SIZE_K": 64,
        },
    )


def unavailable(device: Any) -> str | None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return "needs a GPU, or TRITON_INTERPRET=1 and fp16" if device.backend == "cpu" and not is_interpreted else None


task = Task(
    name="fused_moe",
    dims=("tokens", "experts", "n", "k", "topk", "dtype"),
    make_inputs=make_inputs,
    reference=reference,
    validate=validate,
    variants=[Variant("triton", run, space, unavailable=unavailable)],
    shape_sets={"mixtral": [(tokens, 8, 3584, 4096, 2, "bf16") for tokens in (1, 16, 256, 2048)]},  # split four ways
)
