"""Seeded inputs that leave torch's global generator alone."""

import torch


def standard_normal(device: torch.device, seed: int, *sizes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = None if torch.device(device).type == "meta" else torch.Generator(device).manual_seed(seed)
    return [torch.randn(size, dtype=torch.bfloat16, device=device, generator=generator) for size in sizes]
