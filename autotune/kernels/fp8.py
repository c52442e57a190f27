"""FP8 as each GPU has it, and the two ways in which our variants quantise to it."""

import torch


def fp8_dtype_for(arch: str) -> torch.dtype:
    """gfx942 has only the FNUZ encoding. gfx950, like NVIDIA's GPUs, has the OCP one."""
    return torch.float8_e4m3fnuz if arch.startswith("gfx942") else torch.float8_e4m3fn


def fp8_dtype(device: torch.device) -> torch.dtype:
    if device.type == "meta":  # compiling for a GPU that is not here
        import triton

        return fp8_dtype_for(str(triton.runtime.driver.active.get_current_target().arch))
    on_rocm = device.type == "cuda" and torch.version.hip
    return fp8_dtype_for(torch.cuda.get_device_properties(device).gcnArchName if on_rocm else "")


def per_tensor_scale(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    low, high = torch.aminmax(x)
    return (torch.maximum(high, -low).float().clamp(min=1e-12) / torch.finfo(dtype).max).reshape(1)


def per_row_scale(x: torch.Tensor) -> torch.Tensor:
    """The power of two that brings each row's largest value to between 64 and 128, which both encodings hold."""
    exponent = (x.float().abs().amax(-1, keepdim=True).view(torch.int32) >> 23).clamp(min=7)
    return ((exponent - 6) << 23).view(torch.float32)


def to_fp8(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp_(-largest, largest).to(dtype)
