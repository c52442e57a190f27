#!POPCORN leaderboard amd-mxfp4-mm
#!POPCORN gpu MI355X
"""A small submission whose table is deliberately poor. To mend it:

autotune run --submission examples/submission.py --shapes leaderboard
autotune export --into examples/submission.py -o tuned.py
"""

import torch
import triton
import triton.language as tl
from task import input_t, output_t

CONFIGS = {
    (4, 2880, 512): {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 2, "num_stages": 1},
    (16, 2112, 7168): {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 2, "num_stages": 1},
    (64, 7168, 2048): {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 2, "num_stages": 1},
}
DEFAULT = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 64, "num_warps": 2, "num_stages": 1}


@triton.jit
def gemm(
    a_ptr: tl.tensor, b_ptr: tl.tensor, scale_ptr: tl.tensor, out_ptr: tl.tensor, M: tl.tensor, N: tl.tensor,
    K: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = outputs[:, None] % N
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        pairs = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        blocks = start // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
        a = tl.load(a_ptr + rows * K + k, mask=(rows < M) & (k < K), other=0.0)
        b = tl.load(b_ptr + n * (K // 2) + pairs, mask=pairs < K // 2, other=0)
        shuffled = (n // 32 * tl.cdiv(K, 256) + blocks // 8) * 256 + blocks % 4 * 64 + n % 16 * 4
        b_scale = tl.load(scale_ptr + shuffled + blocks // 4 % 2 * 2 + n // 16 % 2, mask=blocks < K // 32, other=0)

        x = tl.reshape(a.to(tl.float32), (BLOCK_M, BLOCK_K // 32, 32))
        a_scale = tl.maximum(((tl.max(tl.abs(x), axis=2).to(tl.int32, bitcast=True) + 0x200000) >> 23) - 2, 0)
        size = tl.abs(x) * ((254 - a_scale) << 23).to(tl.float32, bitcast=True)[:, :, None]
        position = tl.minimum(tl.minimum(size * 2, size + 2), tl.minimum(size / 2 + 4, 7.0))
        codes = (position + 8388608.0).to(tl.int32, bitcast=True) & 7 | tl.where(x < 0, 8, 0)
        even, odd = tl.split(tl.reshape(codes, (BLOCK_M, BLOCK_K // 2, 2)))
        a_q = (even | odd << 4).to(tl.uint8)
        acc = tl.dot_scaled(a_q, a_scale.to(tl.uint8), "e2m1", tl.trans(b), b_scale, "e2m1", acc)
    tl.store(out_ptr + rows * N + outputs[None, :], acc, mask=(rows < M) & (outputs[None, :] < N))


def custom_kernel(data: input_t) -> output_t:
    a, _, b_q, _, b_scale = data
    (m, k), n = a.shape, b_q.shape[0]
    config = CONFIGS.get((m, n, k), DEFAULT)
    out = torch.empty((m, n), dtype=torch.bfloat16, device=a.device)
    grid = (triton.cdiv(m, config["BLOCK_M"]), triton.cdiv(n, config["BLOCK_N"]))
    gemm[grid](a, b_q.view(torch.uint8), b_scale.view(torch.uint8), out, m, n, k, **config)
    return out
