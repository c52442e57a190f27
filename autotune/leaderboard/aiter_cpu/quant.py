"""aiter's quantisers, under its names: the HIP kernels in torch, and the functions that allocate for them."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune.emulator.errors import Unsupported
from autotune.kernels.fp8 import per_tensor_scale, to_fp8
from autotune.kernels.mxfp4_format import pad_scales, quantise_mxfp4, shuffle_scales
from autotune.leaderboard.aiter_cpu.assembly import memory_of

QuantType = enum.IntEnum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0)
_FP4, _E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    if not out.dtype.is_floating_point:
        raise Unsupported(f"aiter's quantiser does not run here for {out.dtype}")
    memory_of(out, "the quantised tensor", *input.shape).copy_(to_fp8(input, scale.flatten()[0], out.dtype))


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    if out.dtype.is_floating_point:
        memory_of(scale, "the scale", 1).copy_(per_tensor_scale(input, out.dtype))
    static_per_tensor_quant(out, input, scale)


def per_tensor_quant_hip(x: Tensor, scale: Tensor | None = None, quant_dtype: Any = torch.int8) -> tuple[Tensor, ...]:
    out = torch.empty(x.shape, dtype=quant_dtype, device=x.device)
    if scale is None:
        dynamic_per_tensor_quant(out, x, scale := torch.empty(1, dtype=torch.float32, device=x.device))
    else:
        static_per_tensor_quant(out, x, scale)
    return out, scale.view(1)


def _static_as_in_triton(qx: Tensor, x_in: Tensor, scale_in: Tensor) -> Tensor:
    static_per_tensor_quant(qx, x_in, scale_in)
    return qx


def _dynamic_as_in_triton(qx: Tensor, x_in: Tensor, scale_out: Tensor) -> tuple[Tensor, Tensor]:
    if qx.dtype.is_floating_point:  # its atomic maximum starts from what the caller left there
        scale_out.clamp_(min=per_tensor_scale(x_in, qx.dtype))
    return _static_as_in_triton(qx, x_in, scale_out), scale_out


def _as_hip_does(x: Tensor) -> tuple[Tensor, Tensor]:
    """It steps to the next scale at 1.5 times a power of two, where aiter's Triton does so at 1.75."""
    blocks = x.float().unflatten(-1, (-1, 32))
    power = ((blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10).view(torch.int32) + 0x400000) >> 23) << 23
    # Each half of a block is filled up with that power of two, which then decides its scale.
    halves = blocks.unflatten(-1, (2, 16))
    filler = power.view(torch.float32).unsqueeze(-1).expand_as(halves)
    packed, scales = quantise_mxfp4(torch.cat([halves, filler], -1).flatten(-3))
    return packed.unflatten(-1, (-1, 16))[..., :8].flatten(-2), scales[..., ::2].contiguous()


def dynamic_per_group_scaled_quant_fp4(
    out: Tensor, input: Tensor, scales: Tensor, group_size: int = 32, shuffle_scale: bool = True,
    num_rows: Tensor | None = None, num_rows_factor: int = 1,
) -> None:  # fmt: skip
    if group_size != 32 or num_rows is not None:
        raise Unsupported("aiter's MXFP4 quantiser runs here only on whole tensors, in groups of 32")
    packed, exponents = _as_hip_does(input.flatten(0, -2))
    if shuffle_scale:
        exponents = shuffle_scales(exponents)[: len(packed) + -len(packed) % 32]
    memory_of(out, "the quantised tensor", *packed.shape, dtype=torch.uint8).copy_(packed)
    memory_of(scales, "the scales", *exponents.shape, dtype=torch.uint8).copy_(exponents)


def per_1x32_f4_quant_hip(x: Tensor, scale: None = None, quant_dtype: Any = _FP4, shuffle: bool = False) -> Any:
    packed, exponents = _as_hip_does(x)
    return packed.view(_FP4), (shuffle_scales(exponents) if shuffle else exponents).view(_E8M0)


def per_1x32_f4_quant_triton(x: Tensor, scale: None = None, quant_dtype: Any = _FP4, shuffle: bool = False) -> Any:
    return _in_the_assemblys_layout(x, shuffle=shuffle)


def _in_the_assemblys_layout(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Tensor, Tensor]:
    packed, scales = quantise_mxfp4(x)
    return packed.view(_FP4), (shuffle_scales if shuffle else pad_scales)(scales).view(_E8M0)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Where aiter's Triton is not at hand."""
    packed, scales = quantise_mxfp4(x)
    return packed, scales.T.contiguous().T


def e8m0_shuffle(scale: Tensor) -> Tensor:
    return shuffle_scales(scale.view(torch.uint8)).view(scale.dtype)


def _chooser(for_mxfp4: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    def choose(kind: Any) -> Callable[..., Any]:
        if kind.name not in ("per_Tensor", "per_1x32"):
            raise Unsupported(f"aiter's {kind.name} quantiser does not run here")
        return for_mxfp4 if kind.name == "per_1x32" else per_tensor_quant_hip

    return choose


_FUNCTIONS: list[Callable[..., Any]] = [static_per_tensor_quant, dynamic_per_tensor_quant, per_tensor_quant_hip]
_FUNCTIONS += [dynamic_per_group_scaled_quant_fp4, per_1x32_f4_quant_hip, per_1x32_f4_quant_triton]
_FUNCTIONS += [dynamic_mxfp4_quant, e8m0_shuffle]
QUANTISERS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _FUNCTIONS} | {
    "per_tensor_quant": per_tensor_quant_hip,
    "per_tensor_quant_triton": per_tensor_quant_hip,
    "per_1x32_f4_quant": per_1x32_f4_quant_hip,
    "get_hip_quant": _chooser(per_1x32_f4_quant_hip),
    "get_torch_quant": _chooser(per_1x32_f4_quant_hip),
    "get_triton_quant": _chooser(per_1x32_f4_quant_triton),
}
# Triton with nothing to tune, by module. It is replaced even where it is at hand.
INSTEAD_OF_TRITON: dict[str, dict[str, Callable[..., Any]]] = {
    "aiter.utility.fp4_utils": {"dynamic_mxfp4_quant": _in_the_assemblys_layout},  # newer Tritons refuse its kernel
    "aiter.ops.triton.quant.quant": {  # with a program for each of thousands of rows, these would take minutes
        "static_per_tensor_quant_fp8_i8": _static_as_in_triton,
        "dynamic_per_tensor_quant_fp8_i8": _dynamic_as_in_triton,
    },
}
