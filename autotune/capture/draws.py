"""Whether a tensor's values could tell a wrong config from a right one, and fresh values that can."""

import re

import torch

from autotune.capture.folder import Draw
from autotune.check.tensors import as_bits, as_numbers, writable_bits

_SAMPLED = 4096
_PERIOD = 1_048_573  # a prime, so that no tile lines up with the repeats in a larger tensor
_NEGLIGIBLE = 1e-30
_SMALL = 0.5
_FEWEST_QUANTISED = 64  # bytes; fewer are more likely flags
_MOST_INDICES = 1 << 24
# Such integers mark where sequences begin, and mean nothing out of order.
_BOUNDARIES = re.compile(r"(^|_)cu_|cum|indptr|offs|start|bound", re.IGNORECASE)


def holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int16, torch.int32, torch.int64)


def is_drawn(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not str(tensor.dtype).endswith("_x2")


def sampled_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A few thousand of its elements, from end to end."""
    count = tensor.numel()
    return as_bits(tensor.detach()).take(torch.arange(0, count, count // _SAMPLED | 1, device=tensor.device))


def sampled_numbers(tensor: torch.Tensor) -> torch.Tensor:
    return as_numbers(sampled_bits(tensor).cpu(), tensor.dtype).flatten()


def is_constant(tensor: torch.Tensor) -> bool:
    """False for a single element, however it is expanded."""
    bits = writable_bits(tensor)
    return bits.numel() > 1 and bool((bits == bits[(0,) * bits.ndim]).all())


def places_in_order(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
    """Where most indices, padding aside, count up by one: the flat places of those that do."""
    if not holds_indices(tensor) or not 1 < tensor.numel() <= _MOST_INDICES or _BOUNDARIES.search(name):
        return None
    indices = tensor.flatten()
    counts_up = torch.zeros(len(indices), dtype=torch.bool, device=indices.device)
    counts_up[1:] = steps = indices.diff() == 1
    counts_up[:-1] |= steps
    places = counts_up.nonzero().flatten()
    return places if len(places) and 4 * len(places) >= 3 * int((indices != indices[-1]).sum()) else None


def draw_into(name: str, tensor: torch.Tensor, draw: Draw, seed: int) -> None:
    """Indices keep their values, and at most change places."""
    random, bits = torch.Generator(tensor.device).manual_seed(seed), writable_bits(tensor)
    if not bits.numel():
        return
    if is_drawn(tensor):
        values = _fresh_values(tensor, draw, min(bits.numel(), _PERIOD), random)
        bits.copy_(values.repeat(-(-bits.numel() // len(values)))[: bits.numel()].view(bits.shape))
    elif draw.is_bold and (places := places_in_order(name, bits.view(tensor.dtype))) is not None:
        shuffled, indices = places[torch.randperm(len(places), generator=random, device=tensor.device)], bits.flatten()
        indices[shuffled] = indices[shuffled.roll(1)]  # none stays where it was
        bits.copy_(indices.view(bits.shape))
    elif draw.is_bold and _is_quantised(tensor) and is_constant(tensor):
        bits ^= torch.randint(4, bits.shape, generator=random, device=tensor.device, dtype=bits.dtype)


def _is_quantised(tensor: torch.Tensor) -> bool:
    return tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool and tensor.numel() >= _FEWEST_QUANTISED


def _fresh_values(tensor: torch.Tensor, draw: Draw, count: int, random: torch.Generator) -> torch.Tensor:
    """As bits. Gates must stay negative and scales positive, so they keep to the signs and the range that were seen."""
    seen, device = sampled_bits(tensor), tensor.device
    numbers = as_numbers(seen, tensor.dtype)
    usable = numbers[numbers.isfinite() & (numbers.abs() > _NEGLIGIBLE)]
    if draw.is_bold and 2 * len(usable) > len(seen) and usable.min() < usable.max():
        pool = seen[numbers.isfinite()]
        return pool[torch.randint(len(pool), (count,), generator=random, device=device)]
    signs = usable.sign().unique().tolist() or ([draw.sign] if draw.sign else [-1, 1])
    largest = min(_SMALL, float(usable.abs().max())) if len(usable) else _SMALL
    sizes, flips = torch.rand(2, count, generator=random, device=device)
    values = (0.25 + 0.75 * sizes) * largest * torch.where(flips < 0.5, signs[0], signs[-1])
    return as_bits(values.to(tensor.dtype))
