"""A split-K product in a custom op, as libraries for GPUs write it."""

import torch
import triton
import triton.language as tl


@triton.jit
def product_kernel(
    x, w, out, M, N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, SPLITS: tl.constexpr, STEP: tl.constexpr
):
    rows, columns = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, N)
    total = tl.zeros((BLOCK_M, N), tl.float32)
    for start in range(tl.program_id(1) * (K // SPLITS), (tl.program_id(1) + 1) * (K // SPLITS), STEP):
        inner = start + tl.arange(0, STEP)
        a = tl.load(x + rows[:, None] * K + inner, rows[:, None] < M, 0)
        total += tl.dot(a, tl.load(w + inner[:, None] * N + columns))
    tl.store(out + (tl.program_id(1) * M + rows[:, None]) * N + columns, total, rows[:, None] < M)


STEP = 32 if torch.cuda.is_available() else 16  # a compile worker must find the GPU too


def get_config(m):
    return {"BLOCK_M": 16, "SPLITS": 1, "num_warps": 4}


def _product(x, w, m):
    config, (k, n) = get_config(m), w.shape
    partial = x.new_empty(config["SPLITS"], m, n, dtype=torch.float32)
    product_kernel[triton.cdiv(m, config["BLOCK_M"]), config["SPLITS"]](x, w, partial, m, n, k, STEP=STEP, **config)
    return partial.sum(0).to(x.dtype)


@torch.library.custom_op("lookuplib::product", mutates_args=())
def product(x: torch.Tensor, w: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return _product(x, w, int(rows.sum()))


def needs_the_device(x, w):
    return _product(x, w, len(x[x[:, 0].isfinite()]))
