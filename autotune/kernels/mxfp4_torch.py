"""The MXFP4 GEMM in plain torch, a tile at a time so that the widened weights stay in cache."""

from typing import Any

import torch

from autotune.kernels.mxfp4_format import dequantise_mxfp4, quantise_mxfp4, unshuffle_scales


def gemm_blocked(*inputs: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    a, _, b_q, _, b_scale_sh = inputs
    (m, k), n = a.shape, b_q.shape[0]
    block_m, block_n, block_k, splits = (config[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "KSPLIT"))
    activations = dequantise_mxfp4(*quantise_mxfp4(a))
    packed, scale = b_q.view(torch.uint8), unshuffle_scales(b_scale_sh, n, k // 32)
    share = -(-k // (block_k * splits)) * block_k
    out = torch.empty((m, n), dtype=torch.bfloat16, device=a.device)
    for n0 in range(0, n, block_n):
        columns = slice(n0, n0 + block_n)
        partials = torch.zeros((splits, m, min(block_n, n - n0)), device=a.device)
        for k0 in range(0, k, block_k):
            k1 = k0 + block_k
            weights = dequantise_mxfp4(packed[columns, k0 // 2 : k1 // 2], scale[columns, k0 // 32 : k1 // 32])
            for m0 in range(0, m, block_m):
                rows = slice(m0, m0 + block_m)
                partials[k0 // share, rows].addmm_(activations[rows, k0:k1], weights.T)
        out[:, columns] = partials.sum(0)
    return out
