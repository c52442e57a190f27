"""The MXFP4 GEMM in Triton, for CUDA and ROCm.

With DOT="scaled" the tiles stay in FP4 and go to `tl.dot_scaled`, which is one matrix instruction on gfx950.
With DOT="bf16" both sides are widened by hand into four planes of every fourth column, which suits Hopper:
the order of K does not matter to a dot product, and no values have to be interleaved again.

Sizes and the split count are run-time arguments, so that shapes and split counts share compiled kernels.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from autotune.kernels.launch import compute_units, launch_options
from autotune.kernels.mxfp4_blocks import quantise_tile, quantise_to_planes, widen_to_planes


@triton.jit
def _load_columns(
    rows: tl.tensor, first: int, end: int, WIDTH: tl.constexpr, EVEN_K: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, WIDTH)[None, :]
    if EVEN_K:
        return tl.load(rows[:, None] + columns, cache_modifier=CACHE)
    else:
        return tl.load(rows[:, None] + columns, mask=columns < end, other=0.0, cache_modifier=CACHE)


@triton.jit
def _load_weight_scales(
    scale_ptr: tl.tensor, n0: int, step: int, N: int, K: int,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr, CACHE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Undo the shuffle, which keeps 32 rows by 8 scales in 256 adjacent bytes. Rows are padded to 256."""
    band_bytes = tl.cdiv(K, 256) * 256
    columns = step * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)[None, :]
    if BLOCK_K >= 256:
        bands = scale_ptr + (n0 // 32 + tl.arange(0, BLOCK_N // 32)) * band_bytes
        raw = _load_columns(bands, step * BLOCK_K, band_bytes, BLOCK_K, EVEN_K, CACHE)
        raw = tl.permute(tl.reshape(raw, (BLOCK_N // 32, BLOCK_K // 256, 4, 16, 2, 2)), (0, 5, 3, 1, 4, 2))
        scales = tl.reshape(raw, (BLOCK_N, BLOCK_K // 32))
    else:
        rows = n0 + tl.arange(0, BLOCK_N)[:, None]
        words = rows // 32 * (band_bytes // 4) + columns // 8 * 64 + columns % 4 * 16 + rows % 16
        raw = tl.load(scale_ptr.to(tl.pointer_type(tl.uint32)) + words, cache_modifier=CACHE)
        scales = (raw >> (columns // 4 % 2 * 16 + rows // 16 % 2 * 8)).to(tl.uint8)
    if not EVEN_K:
        scales = tl.where(columns < K // 32, scales, 0).to(tl.uint8)  # the padding may hold NaN
    return scales


@triton.jit
def _dot_plane(a: tl.tensor, b: tl.tensor, acc: tl.tensor, WEIGHTS_LEFT: tl.constexpr) -> tl.tensor:
    if WEIGHTS_LEFT:
        return tl.dot(b, tl.trans(a), acc)
    else:
        return tl.dot(a, tl.trans(b), acc)


@triton.jit
def _gemm_tile(
    tile: int, a_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_ptr: tl.tensor, b_scale_ptr: tl.tensor,
    out_ptr: tl.tensor, M: int, N: int, K: int, splits: int, group_m: int,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
    FUSED: tl.constexpr, DOT: tl.constexpr, WEIGHTS_LEFT: tl.constexpr,
    LOAD_CACHE: tl.constexpr, STORE_CACHE: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    split, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    first_m, in_group = tile // (group_m * tiles_n) * group_m, tile % (group_m * tiles_n)
    group_height = tl.minimum(tiles_m - first_m, group_m)
    n0 = in_group // group_height * BLOCK_N
    rows = (first_m + in_group % group_height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = n0 + tl.arange(0, BLOCK_N)

    # Rows past an edge read the last row again, which spares the loads a mask; the store drops them.
    a_rows, b_rows = tl.minimum(rows, M - 1).to(tl.int64), tl.minimum(columns, N - 1).to(tl.int64)
    K = K // 64 * 64  # changes nothing, and tells the compiler that rows are aligned
    if WEIGHTS_LEFT:
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

    steps = tl.cdiv(K, BLOCK_K)
    share = tl.cdiv(steps, splits)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        b_scale = _load_weight_scales(b_scale_ptr, n0, step, N, K, BLOCK_N, BLOCK_K, EVEN_K, LOAD_CACHE)
        if FUSED:
            a = _load_columns(a_ptr + a_rows * K, step * BLOCK_K, K, BLOCK_K, EVEN_K, "")
        if DOT == "scaled":
            half: tl.constexpr = BLOCK_K // 2
            b = _load_columns(b_ptr + b_rows * (K // 2), step * half, K // 2, half, EVEN_K, LOAD_CACHE)
            if FUSED:
                a_q, a_scale = quantise_tile(a)
            else:
                count: tl.constexpr = BLOCK_K // 32
                a_q = _load_columns(a_ptr + a_rows * (K // 2), step * half, K // 2, half, EVEN_K, "")
                a_scale = _load_columns(a_scale_ptr + a_rows * (K // 32), step * count, K // 32, count, EVEN_K, "")
            if WEIGHTS_LEFT:
                acc = tl.dot_scaled(b, b_scale, "e2m1", tl.trans(a_q), a_scale, "e2m1", acc)
            else:
                acc = tl.dot_scaled(a_q, a_scale, "e2m1", tl.trans(b), b_scale, "e2m1", acc)
        else:
            quarter: tl.constexpr = BLOCK_K // 4
            quads = b_ptr.to(tl.pointer_type(tl.uint16)) + b_rows * (K // 4)
            b_planes = widen_to_planes(
                _load_columns(quads, step * quarter, K // 4, quarter, EVEN_K, LOAD_CACHE), b_scale
            )
            if FUSED:
                a_planes = quantise_to_planes(a)
            for plane in tl.static_range(4):
                if FUSED:
                    a_plane = a_planes[plane]
                else:
                    plane_rows = a_ptr + a_rows * K + plane * (K // 4)
                    a_plane = _load_columns(plane_rows, step * quarter, K // 4, quarter, EVEN_K, "")
                acc = _dot_plane(a_plane, b_planes[plane], acc, WEIGHTS_LEFT)

    if WEIGHTS_LEFT:
        acc = tl.trans(acc)
    out = out_ptr + (split * M + rows[:, None]).to(tl.int64) * N + columns[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out, acc.to(out_ptr.dtype.element_ty), mask=inside, cache_modifier=STORE_CACHE)


@triton.jit(do_not_specialize=["M", "splits", "group_m", "tiles"])
def _gemm_kernel(
    a_ptr: tl.tensor, a_scale_ptr: tl.tensor, b_ptr: tl.tensor, b_scale_ptr: tl.tensor, out_ptr: tl.tensor,
    M: "tl.int32", N: "tl.int32", K: "tl.int32", splits: "tl.int32", group_m: "tl.int32", tiles: "tl.int32",
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr,
    FUSED: tl.constexpr, LOOP: tl.constexpr, DOT: tl.constexpr, WEIGHTS_LEFT: tl.constexpr,
    LOAD_CACHE: tl.constexpr, STORE_CACHE: tl.constexpr,
) -> None:  # fmt: skip
    if LOOP:
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            _gemm_tile(
                tile, a_ptr, a_scale_ptr, b_ptr, b_scale_ptr, out_ptr, M, N, K, splits, group_m,
                BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, FUSED, DOT, WEIGHTS_LEFT, LOAD_CACHE, STORE_CACHE,
            )  # fmt: skip
    else:
        _gemm_tile(
            tl.program_id(0), a_ptr, a_scale_ptr, b_ptr, b_scale_ptr, out_ptr, M, N, K, splits, group_m,
            BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, FUSED, DOT, WEIGHTS_LEFT, LOAD_CACHE, STORE_CACHE,
        )  # fmt: skip


@triton.jit(do_not_specialize=["M"])
def _quantise_kernel(
    a_ptr: tl.tensor, out_ptr: tl.tensor, scale_ptr: tl.tensor, M: "tl.int32", K: "tl.int32",
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DOT: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    K = K // 64 * 64
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    a = tl.load(a_ptr + rows * K + columns, mask=(rows < M) & (columns < K), other=0.0)
    if DOT == "scaled":
        packed, scale = quantise_tile(a)
        pairs = tl.program_id(1) * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        blocks = tl.program_id(1) * (WIDTH // 32) + tl.arange(0, WIDTH // 32)[None, :]
        tl.store(out_ptr + rows * (K // 2) + pairs, packed, mask=(rows < M) & (pairs < K // 2))
        tl.store(scale_ptr + rows * (K // 32) + blocks, scale, mask=(rows < M) & (blocks < K // 32))
    else:
        planes = quantise_to_planes(a)
        quads = tl.program_id(1) * (WIDTH // 4) + tl.arange(0, WIDTH // 4)[None, :]
        for plane in tl.static_range(4):
            tl.store(out_ptr + rows * K + plane * (K // 4) + quads, planes[plane], mask=(rows < M) & (quads < K // 4))


@triton.jit
def _sum_splits_kernel(
    partial_ptr: tl.tensor, out_ptr: tl.tensor, size: "tl.int64", SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partial_ptr + split * size + offsets, mask=offsets < size)
    tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), mask=offsets < size)


def quantise_activations(a: torch.Tensor, dot: str) -> tuple[torch.Tensor, torch.Tensor]:
    m, k = a.shape
    out = torch.empty((m, k // 2), dtype=torch.uint8, device=a.device) if dot == "scaled" else torch.empty_like(a)
    scale = torch.empty((m, k // 32), dtype=torch.uint8, device=a.device)
    _quantise_kernel[triton.cdiv(m, 4), triton.cdiv(k, 256)](a, out, scale, m, k, ROWS=4, WIDTH=256, DOT=dot)
    return out, scale


def _launch_gemm(
    inputs: tuple[torch.Tensor, ...], config: dict[str, Any], fused: bool, programs: int | None = None
) -> torch.Tensor:
    a, _, b_q, _, b_scale_sh = inputs
    (m, k), n, splits = a.shape, b_q.shape[0], config["KSPLIT"]
    a, b_q, b_scale_sh = a.contiguous(), b_q.view(torch.uint8).contiguous(), b_scale_sh.view(torch.uint8)
    out = torch.empty((m, n), dtype=torch.bfloat16, device=a.device)
    partials = out if splits == 1 else torch.empty((splits, m, n), dtype=torch.float32, device=a.device)
    a, a_scale = (a, b_scale_sh) if fused else quantise_activations(a, config["DOT"])  # fused reads no scales of A
    tiles = splits * triton.cdiv(m, config["BLOCK_M"]) * triton.cdiv(n, config["BLOCK_N"])
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "DOT", "WEIGHTS_LEFT", "LOAD_CACHE", "STORE_CACHE")
    # Without the loop around it, even one of a single pass, ptxas serialises this path's matrix instructions.
    loop = programs is not None or (config["DOT"] == "bf16" and not fused)
    _gemm_kernel[(min(tiles, programs or tiles),)](
        a, a_scale, b_q, b_scale_sh, partials, m, n, k, splits, config["GROUP_SIZE_M"], tiles,
        EVEN_K=k % config["BLOCK_K"] == 0, FUSED=fused, LOOP=loop,
        **{name: config[name] for name in names}, **launch_options(config),
    )  # fmt: skip
    if splits > 1:
        _sum_splits_kernel[(triton.cdiv(m * n, 512),)](partials, out, m * n, SPLITS=splits, BLOCK=512)
    return out


def gemm_fused(*inputs: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    return _launch_gemm(inputs, config, fused=True)


def gemm_prequant(*inputs: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    return _launch_gemm(inputs, config, fused=False)


def gemm_persistent(*inputs: torch.Tensor, config: dict[str, Any]) -> torch.Tensor:
    programs = compute_units(inputs[0].device) * config["PROGRAMS_PER_CU"]
    return _launch_gemm(inputs, config, fused=False, programs=programs)
