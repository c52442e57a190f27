"""MXFP4 in torch: two E2M1 codes to a byte, even element low, and one E8M0 scale for 32 elements."""

from functools import cache

import torch


def quantise_mxfp4(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of `x` as packed codes and scale bytes, by the rule of aiter's `dynamic_mxfp4_quant`."""
    blocks = x.float().unflatten(-1, (-1, 32))
    magnitude = blocks.abs()
    # Adding a quarter of the mantissa range moves the step to the next scale from 2 down to 1.75.
    scale = (((magnitude.amax(-1, keepdim=True).view(torch.int32) + 0x200000) >> 23) - 2).clamp(min=0)
    magnitude.mul_(((254 - scale) << 23).view(torch.float32))
    # Codes are half a unit apart below 2, one below 4 and two above. The map is concave, so it is a minimum.
    position = torch.minimum(magnitude * 2, magnitude + 2)
    codes = torch.minimum(position, magnitude.mul_(0.5).add_(4), out=position).round_().clamp_(max=7).to(torch.uint8)
    codes = (codes | (blocks.signbit().to(torch.uint8) << 3)).flatten(-2)
    return codes[..., 0::2] | (codes[..., 1::2] << 4), scale.squeeze(-1).to(torch.uint8)


@cache
def _pair_values(device: torch.device) -> torch.Tensor:
    """The two values of each byte, as float32 pairs in one int64 so that one gather fetches both."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, byte = torch.cat([magnitudes, -magnitudes]), torch.arange(256)
    return torch.stack([values[byte & 15], values[byte >> 4]], dim=1).view(torch.int64).flatten().to(device)


def dequantise_mxfp4(packed: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    pairs = _pair_values(packed.device).index_select(0, packed.int().flatten())
    factor = (scale.int() << 23).clamp_(min=0x400000).view(torch.float32)  # byte 0 is the subnormal 2^-127
    return pairs.view(torch.float32).view(*scale.shape, 32).mul_(factor.unsqueeze(-1)).flatten(-2)


def shuffle_weights(packed: torch.Tensor) -> torch.Tensor:
    """Tiles of 16 rows by 16 bytes, as aiter's `shuffle_weight`. Rows are padded to a multiple of 16."""
    padded = torch.nn.functional.pad(packed, (0, 0, 0, -packed.shape[0] % 16))
    rows, width = padded.shape
    return padded.view(rows // 16, 16, width // 16, 16).transpose(1, 2).reshape(rows, width)


def pad_scales(scale: torch.Tensor) -> torch.Tensor:
    """aiter leaves the padding uninitialised. Here it is E8M0's NaN, so that a kernel that uses it fails."""
    return torch.nn.functional.pad(scale, (0, -scale.shape[1] % 8, 0, -scale.shape[0] % 256), value=255)


def shuffle_scales(scale: torch.Tensor) -> torch.Tensor:
    """The layout of aiter's `e8m0_shuffle`."""
    padded = pad_scales(scale)
    rows, width = padded.shape
    return padded.view(rows // 32, 2, 16, width // 8, 2, 4).permute(0, 3, 5, 2, 4, 1).reshape(rows, width)


def unshuffle_scales(shuffled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    height, width = shuffled.shape
    tiles = shuffled.view(torch.uint8).view(height // 32, width // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(height, width)[:rows, :columns]
