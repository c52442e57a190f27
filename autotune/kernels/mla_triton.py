"""Flash decoding for MLA in Triton: one program for each sequence and split, with all 16 heads in one tile.

A KV row is 512 latent columns, which are also the values, and 64 rotary ones. Packed formats are widened into two
planes, the even and the odd columns, each with its own dot products, so that nothing is interleaved in the loop.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from autotune.kernels.launch import launch_options
from autotune.kernels.mxfp4_blocks import scale_factor

_SPLIT_FP8_PTX = tl.constexpr("""{
.reg .b32 sorted; .reg .b16 even, odd;
prmt.b32 sorted, $2, $2, 0x3120; mov.b32 {even, odd}, sorted;
cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@triton.jit
def _split_fp8(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Hopper transposes 16-bit tiles on their way out of shared memory, but not 8-bit ones. NVIDIA only."""
    return tl.inline_asm_elementwise(_SPLIT_FP8_PTX, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)


@triton.jit
def _widen_fp4(codes: tl.tensor, factor: tl.tensor) -> tl.tensor:
    # A code's bits, moved to a float16's sign and lowest exponent bits, give its value times 2^-14.
    small = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True)
    return (small.to(tl.float32) * 16384.0 * factor).to(tl.bfloat16)


@triton.jit
def _load_keys(
    kv_ptr: tl.tensor, scale_ptr: tl.tensor, tokens: tl.tensor, scale_stride: int,
    FIRST: tl.constexpr, WIDTH: tl.constexpr, FORMAT: tl.constexpr, CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Some columns of a tile, as two planes; a format with one plane gives it twice."""
    halves = tokens[:, None] * 288 + (FIRST // 2 + tl.arange(0, WIDTH // 2))[None, :]
    if FORMAT == "fp8_pairs":
        even = tl.load(kv_ptr.to(tl.pointer_type(tl.uint16)) + halves, cache_modifier=CACHE)
        odd = even
    elif FORMAT == "mxfp4":
        codes = tl.load(kv_ptr + halves, cache_modifier=CACHE).to(tl.int32)
        scale = tl.load(scale_ptr + tokens[:, None] * scale_stride + (FIRST // 32 + tl.arange(0, WIDTH // 32))[None, :])
        factor = tl.broadcast_to(scale_factor(scale)[:, :, None], (tokens.shape[0], WIDTH // 32, 16))
        factor = tl.reshape(factor, codes.shape)
        even, odd = _widen_fp4(codes, factor), _widen_fp4(codes >> 4, factor)
    else:
        even = tl.load(kv_ptr + tokens[:, None] * 576 + (FIRST + tl.arange(0, WIDTH))[None, :], cache_modifier=CACHE)
        odd = even
    return even, odd


@triton.jit
def _oriented(planes: tl.tuple, TRANSPOSE: tl.constexpr, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    even, odd = planes
    if TRANSPOSE:
        even, odd = tl.trans(even), tl.trans(odd)
    if FORMAT == "fp8_pairs":
        even, odd = _split_fp8(even)
    return even, odd


@triton.jit
def _query_planes(
    q: tl.tensor, fp8: tl.constexpr, FORMAT: tl.constexpr, KV_LEFT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FORMAT == "fp8":
        q = q.to(fp8)
    elif FORMAT == "fp8_pairs":
        q = q.to(fp8).to(tl.float16)
    if FORMAT == "fp8_pairs" or FORMAT == "mxfp4":
        even, odd = tl.split(tl.reshape(q, (16, q.shape[1] // 2, 2)))
    else:
        even, odd = q, q
    return _oriented((even, odd), KV_LEFT, "")


@triton.jit
def _dot(heads: tl.tensor, kv: tl.tensor, acc: tl.tensor, KV_LEFT: tl.constexpr) -> tl.tensor:
    if KV_LEFT:
        return tl.dot(kv, heads, acc)
    else:
        return tl.dot(heads, kv, acc)


@triton.jit(do_not_specialize=["splits"])
def _decode_kernel(
    q_ptr: tl.tensor, kv_ptr: tl.tensor, scale_ptr: tl.tensor, indptr: tl.tensor, out_ptr: tl.tensor,
    lse_ptr: tl.tensor, sm_scale: "tl.float32", scale_stride: "tl.int32", splits: "tl.int32",
    FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, KV_LEFT: tl.constexpr, LOAD_CACHE: tl.constexpr,
    STORE_CACHE: tl.constexpr,
) -> None:  # fmt: skip
    PLANES: tl.constexpr = 2 if FORMAT == "fp8_pairs" or FORMAT == "mxfp4" else 1
    TOKENS: tl.constexpr = 0 if KV_LEFT else 1  # the axis of the scores that runs over tokens
    program = tl.program_id(0)
    sequence, split = program // splits, program % splits
    start = tl.load(indptr + sequence)
    length = tl.load(indptr + sequence + 1) - start
    share = tl.cdiv(tl.cdiv(length, splits), BLOCK_N) * BLOCK_N
    count = tl.minimum(share, length - split * share)
    first = (start + split * share).to(tl.int64)
    kv_ptr += first * (288 if FORMAT == "mxfp4" else 576)

    heads = tl.arange(0, 16)
    q_rows = q_ptr + (sequence * 16 + heads[:, None]) * 576
    q_latent, q_rotary = tl.load(q_rows + tl.arange(0, 512)[None, :]), tl.load(q_rows + 512 + tl.arange(0, 64)[None, :])
    to_log2 = tl.full((16,), 1.4426950408889634, tl.float32) * sm_scale
    value_scale = 1.0
    if FORMAT == "mxfp4":
        scale_ptr += first * scale_stride
    elif FORMAT != "bf16":
        # A power of two for each head, which brings its largest value to between 64 and 128.
        q_latent, q_rotary = q_latent.to(tl.float32), q_rotary.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(q_latent), axis=1), tl.max(tl.abs(q_rotary), axis=1))
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 7) - 6
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        q_latent, q_rotary = q_latent * inverse, q_rotary * inverse
        value_scale = tl.load(scale_ptr)
        to_log2 *= (exponent << 23).to(tl.float32, bitcast=True) * value_scale
    queries = _query_planes(q_latent, kv_ptr.dtype.element_ty, FORMAT, KV_LEFT)
    rotary_queries = _query_planes(q_rotary, kv_ptr.dtype.element_ty, FORMAT, KV_LEFT)

    highest = tl.full((16,), -float("inf"), tl.float32)
    weight_sums = tl.zeros((BLOCK_N, 16) if KV_LEFT else (16, BLOCK_N), tl.float32)
    acc_even = tl.zeros((512 // PLANES, 16) if KV_LEFT else (16, 512 // PLANES), tl.float32)
    acc_odd = acc_even
    for offset in range(0, count, BLOCK_N):
        tokens = offset + tl.arange(0, BLOCK_N)
        rows = tl.minimum(tokens, count - 1)  # past the end the last token is read again, and given no weight
        latent = _load_keys(kv_ptr, scale_ptr, rows, scale_stride, 0, 512, FORMAT, LOAD_CACHE)
        rotary = _load_keys(kv_ptr, scale_ptr, rows, scale_stride, 512, 64, FORMAT, LOAD_CACHE)
        keys, rotary_keys = _oriented(latent, TOKENS, FORMAT), _oriented(rotary, TOKENS, FORMAT)
        scores = tl.zeros_like(weight_sums)
        for plane in tl.static_range(PLANES):
            scores = _dot(queries[plane], keys[plane], scores, KV_LEFT)
            scores = _dot(rotary_queries[plane], rotary_keys[plane], scores, KV_LEFT)
        scores *= tl.expand_dims(to_log2, TOKENS)
        scores = tl.where(tl.expand_dims(tokens < count, 1 - TOKENS), scores, -float("inf"))

        new_highest = tl.maximum(highest, tl.max(scores, axis=TOKENS))
        weights = tl.exp2(scores - tl.expand_dims(new_highest, TOKENS))
        fade = tl.expand_dims(tl.exp2(highest - new_highest), TOKENS)
        highest = new_highest
        weight_sums = weight_sums * fade + weights
        even, odd = _oriented(latent, KV_LEFT, FORMAT)
        if FORMAT == "fp8":
            even = even.to(tl.float16)  # weights in fp8 would cost another 3% of accuracy
        weights = weights.to(even.dtype)
        acc_even = _dot(weights, even, acc_even * fade, KV_LEFT)
        if PLANES == 2:
            acc_odd = _dot(weights, odd, acc_odd * fade, KV_LEFT)

    total = tl.maximum(tl.sum(weight_sums, axis=TOKENS), 1.0)  # below 1 only with no tokens
    if KV_LEFT:
        acc_even, acc_odd = tl.trans(acc_even), tl.trans(acc_odd)
    values = tl.interleave(acc_even, acc_odd) if PLANES == 2 else acc_even
    out_rows = (program * 16 + heads).to(tl.int64)
    result = (values * (value_scale / total)[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + out_rows[:, None] * 512 + tl.arange(0, 512)[None, :], result, cache_modifier=STORE_CACHE)
    tl.store(lse_ptr + out_rows, highest + tl.log2(total))


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(
    partial_ptr: tl.tensor, lse_ptr: tl.tensor, out_ptr: tl.tensor, splits: "tl.int32",
    MOST_SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each split counts by its share of the softmax's denominator."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    split = tl.arange(0, MOST_SPLITS)
    rows = (row // 16 * splits + split) * 16 + row % 16
    lse = tl.load(lse_ptr + rows, mask=split < splits, other=-float("inf"))
    partials = tl.load(partial_ptr + rows[:, None] * 512 + columns[None, :], mask=split[:, None] < splits, other=0.0)
    weights = tl.exp2(lse - tl.maximum(tl.max(lse, axis=0), -1e30))
    merged = tl.sum(partials * weights[:, None], axis=0) / tl.maximum(tl.sum(weights, axis=0), 1.0)
    tl.store(out_ptr + row * 512 + columns, merged.to(out_ptr.dtype.element_ty))


def _launch_decode(
    inputs: tuple[Any, ...], kv: torch.Tensor, scale: torch.Tensor, kv_format: str, config: dict[str, Any]
) -> torch.Tensor:
    q, _, _, kv_indptr, problem = inputs
    batch, splits = q.shape[0], config["num_splits"]
    out = torch.empty((batch, 16, 512), dtype=torch.bfloat16, device=q.device)
    partials = out if splits == 1 else torch.empty((batch * splits, 16, 512), dtype=torch.float32, device=q.device)
    lse = torch.empty((batch * splits, 16), dtype=torch.float32, device=q.device)
    _decode_kernel[(batch * splits,)](
        q.contiguous(), kv.contiguous(), scale, kv_indptr, partials, lse, problem["sm_scale"], scale.stride(0), splits,
        FORMAT=kv_format, **{name: config[name] for name in ("BLOCK_N", "KV_LEFT", "LOAD_CACHE", "STORE_CACHE")},
        **launch_options(config),
    )  # fmt: skip
    if splits > 1:
        most = triton.next_power_of_2(splits)
        width = min(512, max(32, 4096 // most))
        _merge_kernel[batch * 16, 512 // width](partials, lse, out, splits, MOST_SPLITS=most, WIDTH=width)
    return out


def decode_bf16(*inputs: Any, config: dict[str, Any]) -> torch.Tensor:
    kv = inputs[1]["bf16"]
    return _launch_decode(inputs, kv, kv, "bf16", config)  # it has no scale, and none is read


def decode_fp8(*inputs: Any, config: dict[str, Any]) -> torch.Tensor:
    kv, scale = inputs[1]["fp8"]
    return _launch_decode(inputs, kv, scale, "fp8_pairs" if config["DOT"] == "fp16" else "fp8", config)


def decode_mxfp4(*inputs: Any, config: dict[str, Any]) -> torch.Tensor:
    kv, scale = (tensor.view(torch.uint8) for tensor in inputs[1]["mxfp4"])
    return _launch_decode(inputs, kv, scale, "mxfp4", config)
