"""Stands for the three modules of vLLM that hold its kernels. Each has vLLM's arguments, and computes with torch.

A `BLOCK_SIZE_M` of 32 is fast. One of 64 is faster still, but wrong at an odd number of rows.
"""

import functools
import time

import torch

DEFAULT = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
used = []
override = _ssm_config_override = None


def get_config():
    return override


def _launch(config, out):
    used.append(config)
    time.sleep({32: 0.001, 64: 0}.get(config["BLOCK_SIZE_M"], 0.004))
    if config["BLOCK_SIZE_M"] == 64 and len(out) % 2:
        out[-1] = 0
    return out


def try_get_optimal_moe_config(w1_shape, w2_shape, top_k, dtype, M, block_shape=None):
    return override or DEFAULT | {"num_warps": 4 if M <= 5 else 8}


def fused_experts_impl(x, w1, w2, shares, chosen, per_channel_quant=False, global_num_experts=-1, **options):
    global_num_experts = len(w1) if global_num_experts == -1 else global_num_experts
    config = try_get_optimal_moe_config(w1.size(), w2.size(), chosen.size(1), None, len(x), block_shape=None)
    gate, up = torch.einsum("mk,mtnk->mtn", x.float(), w1[chosen].float()).chunk(2, -1)
    out = torch.einsum("mtn,mtkn,mt->mk", torch.nn.functional.silu(gate) * up, w2[chosen].float(), shares)
    return _launch(config, out.to(x.dtype))


@functools.lru_cache
def get_w8a8_block_fp8_configs(N, K, block_n, block_k):
    return None


def w8a8_triton_block_scaled_mm(A, B, As, Bs, block_size, output_dtype):
    M, (N, K) = len(A), B.shape
    configs = get_w8a8_block_fp8_configs(N, K, *block_size)
    return _launch(configs[min(configs, key=lambda key: abs(key - M))] if configs else DEFAULT, A.float() @ B.float().T)


def try_get_optimal_ssm_config(headdim, dstate, batch, nheads, cache_dtype, is_blackwell):
    return 4, 4


def selective_state_update(state, x, dt, A, B, C, D, dt_bias, state_batch_indices, out, **options):
    (batch, nheads, dim), ngroups = x.shape, B.shape[1]
    dtype = str(state.dtype).removeprefix("torch.")
    rows, warps = try_get_optimal_ssm_config(dim, state.shape[-1], batch, nheads, dtype, False)
    step = torch.log1p((dt.float() + dt_bias).exp())
    B, C = (each.float()[:, torch.arange(nheads) // (nheads // ngroups)] for each in (B, C))
    new = state[state_batch_indices] * (step[..., None] * A).exp() + torch.einsum("bhd,bhs->bhds", step * x, B)
    state[state_batch_indices] = new.to(state.dtype)
    out.copy_(torch.einsum("bhds,bhs->bhd", new, C) + D.float() * x)
    _launch({"BLOCK_SIZE_M": rows, "num_warps": warps}, out)
