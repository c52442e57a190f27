"""A user's own task with the dims and parameters of a MoE layer. Only its files are tested, so it computes little."""

import torch

from autotune import Space, Task, Variant


def validate(shape):
    if shape["dtype"] not in ("bf16", "fp16"):
        raise ValueError("dtype must be bf16 or fp16")


space = Space(
    {
        "BLOCK_SIZE_M": [16, 32, 64, 128],
        "BLOCK_SIZE_N": [64, 32],
        "BLOCK_SIZE_K": [64, 32],
        "GROUP_SIZE_M": [1, 8],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4, 5],
    },
    legal=lambda config, shape: True,  # so a winner may serve other sizes
)
task = Task(
    name="fused_moe",
    dims=("tokens", "experts", "n", "k", "topk", "dtype"),
    make_inputs=lambda shape, device, seed: (torch.full((shape["tokens"],), seed + 1.0),),
    reference=lambda x: x * 2,
    validate=validate,
    variants=[Variant("triton", lambda x, config: x + x, space)],
)
