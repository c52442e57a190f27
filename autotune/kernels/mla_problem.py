"""MLA decode's inputs, as the leaderboard gives them, and its right answers."""

import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autotune.kernels.fp8 import fp8_dtype, per_row_scale, per_tensor_scale, to_fp8
from autotune.kernels.mxfp4_format import dequantise_mxfp4, pad_scales, quantise_mxfp4
from autotune.kernels.random_inputs import standard_normal

HEADS, KEY_DIM, VALUE_DIM = 16, 576, 512
_SM_SCALE = KEY_DIM**-0.5
_CHUNK_TOKENS = 1 << 17  # bounds the float32 temporaries of quantising


def make_inputs(shape: Mapping[str, int], device: torch.device, seed: int) -> tuple[Any, ...]:
    return _inputs(shape, device, seed, [shape["kv_len"]] * shape["batch"], sharp=False)


def sharp_inputs(shape: Mapping[str, int], device: torch.device, seed: int) -> tuple[Any, ...]:
    """Random logits hide a wrong reduce or a dropped token among thousands. Here each head has one key that counts."""
    return _inputs(shape, device, seed, [shape["kv_len"]] * shape["batch"], sharp=True)


def ragged_inputs(shape: Mapping[str, int], device: torch.device, seed: int) -> tuple[Any, ...]:
    """Sharp inputs with the same number of tokens, in sequences of unequal lengths."""
    rng, lengths = random.Random(seed), [shape["kv_len"]] * shape["batch"]
    for first in range(0, len(lengths) - 1, 2):
        moved = min(lengths[first] - 1, rng.randint(1, max(1, lengths[first] * 3 // 4)))
        lengths[first] -= moved
        lengths[first + 1] += moved
    rng.shuffle(lengths)
    return _inputs(shape, device, seed, lengths, sharp=True)


def _telling_positions(length: int, rng: random.Random) -> list[int]:
    """The first and last tokens, and those on both sides of where splits and tiles tend to end."""
    edges = [length // 2, (length - 1) // 64 * 64]
    edges += [-(-length // parts) * rng.randrange(1, parts) for parts in (3, 4, 8, 16, 32)]
    return [0, length - 1, *(min(max(edge + side, 0), length - 1) for edge in edges for side in (-1, 0))]


def _inputs(shape: Mapping[str, int], device: torch.device, seed: int, lengths: list[int], sharp: bool) -> Any:
    batch, starts = shape["batch"], [0, *itertools.accumulate(lengths)]
    q, kv = standard_normal(device, seed, (batch, HEADS, KEY_DIM), (starts[-1], KEY_DIM))
    if sharp:
        rng = random.Random(seed)
        tokens = [start + at for start, n in zip(starts, lengths, strict=False) for at in _telling_positions(n, rng)]
        head_at = {token: head for head, token in enumerate(tokens)}
        kv[list(head_at)] = q.flatten(0, 1)[list(head_at.values())] / 2  # a logit of about 12

    dtype = fp8_dtype(kv.device)
    scale, chunks = per_tensor_scale(kv, dtype), kv.split(_CHUNK_TOKENS)
    fp8 = torch.cat([to_fp8(chunk, scale, dtype).view(torch.uint8) for chunk in chunks]).view(dtype)
    packed, scales = (torch.cat(parts) for parts in zip(*map(quantise_mxfp4, chunks), strict=True))
    kv_data = {
        "bf16": kv.unsqueeze(1),
        "fp8": (fp8.unsqueeze(1), scale),
        "mxfp4": (packed.view(torch.float4_e2m1fn_x2).unsqueeze(1), pad_scales(scales).view(torch.float8_e8m0fnu)),
    }
    config = {
        "batch_size": batch,
        "q_seq_len": 1,
        "kv_seq_len": shape["kv_len"],
        "num_heads": HEADS,
        "num_kv_heads": 1,
        "qk_head_dim": KEY_DIM,
        "kv_lora_rank": VALUE_DIM,
        "qk_rope_head_dim": KEY_DIM - VALUE_DIM,
        "v_head_dim": VALUE_DIM,
        "sm_scale": _SM_SCALE,
    }
    qo_indptr = torch.arange(batch + 1, dtype=torch.int32, device=device)
    return q, kv_data, qo_indptr, torch.tensor(starts, dtype=torch.int32, device=device), config


def _attend(q: torch.Tensor, keys_of: Callable[[slice], torch.Tensor], inputs: tuple[Any, ...]) -> torch.Tensor:
    kv_indptr, config = inputs[3:]
    outputs = []
    for heads, (start, end) in zip(q.float() * config["sm_scale"], itertools.pairwise(kv_indptr.tolist()), strict=True):
        keys = keys_of(slice(start, end))
        outputs.append((heads @ keys.T).softmax(-1) @ keys[:, :VALUE_DIM])
    return torch.stack(outputs).to(torch.bfloat16)


def reference(*inputs: Any) -> torch.Tensor:
    q, kv_data = inputs[:2]
    return _attend(q, lambda tokens: kv_data["bf16"][tokens, 0].float(), inputs)


def _fp8_reference(inputs: tuple[Any, ...], q_scale: torch.Tensor) -> torch.Tensor:
    kv, kv_scale = inputs[1]["fp8"]
    q = to_fp8(inputs[0], q_scale, kv.dtype).float() * q_scale
    return _attend(q, lambda tokens: kv[tokens, 0].float() * kv_scale, inputs)


def reference_fp8_per_head(*inputs: Any) -> torch.Tensor:
    return _fp8_reference(inputs, per_row_scale(inputs[0]))


def reference_fp8_per_tensor(*inputs: Any) -> torch.Tensor:
    return _fp8_reference(inputs, per_tensor_scale(inputs[0], inputs[1]["fp8"][0].dtype))


def reference_mxfp4(*inputs: Any) -> torch.Tensor:
    packed, scales = (tensor.view(torch.uint8) for tensor in inputs[1]["mxfp4"])
    return _attend(inputs[0], lambda at: dequantise_mxfp4(packed[at, 0], scales[at, : KEY_DIM // 32]), inputs)


def leaderboard_accepts(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Too loose to choose by: at kv_len 8192 it passes zeros."""
    return torch.isclose(output.float(), expected.float(), rtol=0.1, atol=0.1).float().mean() >= 0.95
