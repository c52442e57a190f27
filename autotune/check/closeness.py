"""Whether a tensor is close enough to the reference's. The rules must refuse a quiet fault, and accept rounding.

docs/measuring.md lists them, each with its reason.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from autotune.check.tensors import as_bits, as_numbers

Grouping = Callable[[Tensor], Tensor]  # from [calls, rows, width] to [calls, groups, elements]
_SLAB = 1 << 26  # elements

Finding = tuple[str, Grouping, Tensor]  # what is judged, its elements, and each group's error over what is allowed

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_COARSE_TOLERANCE = 4e-2
# Formats in which one step is more than any tolerance: the step after 1, and the least step.
_COARSE = {
    "float8_e4m3fn": (2**-3, 2**-9),
    "float8_e4m3fnuz": (2**-3, 2**-10),
    "float8_e5m2": (2**-2, 2**-16),
    "float8_e5m2fnuz": (2**-2, 2**-17),
    "float4_e2m1fn_x2": (2**-1, 2**-1),
    "int8": (0, 1),
}
_NARROW = 16  # shorter rows are too noisy to judge alone, and are joined
_JOINED = 256
_TILE = 64
_NEIGHBOURS = 32  # rows on each side
_NOISE_ALLOWED = 16  # times the mean error of those rows
_LEEWAY = 2  # times the tolerance, for a row among noisy ones
_LEAST_MASK = 50
_MASK_GAP = 16
_SURE_MASK = 1000
_LEAST_FLOOR = 1e-3  # of the typical size
_CLEAR_STEPS = 2  # of the format; a smaller update may be lost in rounding
_NOTHING = 1e-30  # allowed where the right answer is zero, so that no error is divided by zero


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_tolerance(dtype: torch.dtype) -> float:
    is_coarse = dtype.is_floating_point and _name(dtype) in _COARSE
    return _COARSE_TOLERANCE if is_coarse else _TOLERANCES.get(dtype.to_real(), 0.0)


def _typical(sizes: Tensor) -> Tensor:
    """The median along the last dim, of those that are not zero."""
    middle = sizes.shape[-1] - 1 - sizes.count_nonzero(dim=-1).unsqueeze(-1) // 2
    return sizes.sort().values.gather(-1, middle)


def _nearby(by_row: Tensor) -> Tensor:
    return avg_pool1d(by_row, 2 * _NEIGHBOURS + 1, stride=1, padding=_NEIGHBOURS)


def _norms_and_peaks(sizes: Tensor) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(sizes, dim=-1), sizes.amax(dim=-1)], dim=-2)


def _rows(tensor: Tensor) -> Tensor:
    return tensor


def _columns(tensor: Tensor, width: int) -> Tensor:
    return tensor.reshape(len(tensor), -1, width).mT


def _tiles(tensor: Tensor) -> Tensor:
    return tensor[..., tensor.shape[-1] % _TILE :].reshape(len(tensor), -1, _TILE)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), 1, -1)


class ErrorBounds:
    """How much error each row, column and element may have, worked out once from the reference's values.

    Its tensors are laid out as [1, rows, width], and those of the calls that it judges as [calls, rows, width].
    """

    def __init__(self, values: Tensor, before: Tensor | None, dtype: torch.dtype, tolerance: float) -> None:
        lengths = [length for length in values.shape if length > 1]
        if dtype.is_complex or _name(dtype).endswith("_x2"):  # two numbers to an element
            lengths[-2:] = [math.prod(lengths[-2:])]
        self._width = lengths[-1] if len(lengths) > 1 else 1
        self._columns = partial(_columns, width=self._width)
        self._dtype, self._tolerance, self._steps = dtype, tolerance, _COARSE.get(_name(dtype))
        self.values = self.arrange(values[None])
        before = None if before is None else self.arrange(before[None])
        magnitudes = self.values.abs().nan_to_num_(0, 0, 0)
        sizes, top = self._set_apart(magnitudes, before)
        # Sizes are in units of the largest, since the squares of very large or small ones don't fit.
        self._unit = max(top, torch.finfo(sizes.dtype).tiny)
        self._sizes = sizes / self._unit
        self._slack = None if sizes is magnitudes else (magnitudes - sizes) * tolerance
        if self._steps:
            step = (magnitudes.log2().floor_().exp2_() * self._steps[0]).clamp_(min=self._steps[1])
            self._step = step / self._unit
        # Below its least normal number, a format has steps of a fixed size.
        self._least = _NOTHING if self._steps else max(_NOTHING, torch.finfo(dtype).tiny * tolerance / self._unit)
        self._measure_rows()
        self._before = None if self._steps else before
        self._most = None if self._before is None else self._share_of_update(self._before, dtype)

    def arrange(self, calls: Tensor) -> Tensor:
        rows = calls.reshape(len(calls), -1, self._width)
        if self._width >= _NARROW:
            return rows
        joined = min(_JOINED // self._width, rows.shape[1])
        if spare := rows.shape[1] % joined:  # the last overlaps the one before, so that none is short
            rows = torch.cat([rows[:, :-spare], rows[:, -joined:]], dim=1)
        return rows.reshape(len(calls), -1, joined * self._width)

    def _set_apart(self, sizes: Tensor, before: Tensor | None) -> tuple[Tensor, float]:
        """The sizes that count in norms, and the largest. Masks, and what a call leaves alone, would hide the rest."""
        if before is not None:
            sizes = sizes.masked_fill(self.values == before, 0)
        while True:
            largest = sizes.max()
            rest = sizes.masked_fill(sizes >= largest / 4, 0)
            top, below, total = torch.stack([largest, rest.max(), self.values.sum()]).tolist()
            self._is_finite = math.isfinite(total)
            if not self._is_mask(sizes, top, below):
                return sizes, top
            sizes = rest

    def _is_mask(self, sizes: Tensor, top: float, below: float) -> bool:
        if below:  # a few numbers may lie far apart by chance
            return top >= _LEAST_MASK and top > below * (_MASK_GAP if sizes.numel() >= _NARROW else _SURE_MASK)
        is_bare = top >= _SURE_MASK and (self.values == 0).any()  # as a mask that is to be added: zeros, or one value
        return bool(is_bare and not ((sizes > 0) & (self.values != -top)).any())

    def _measure_rows(self) -> None:
        sizes = _norms_and_peaks(self._sizes)
        typical = _typical(sizes)
        self._in_use = _nearby(sizes.sign()).clamp_(min=1 / (2 * _NEIGHBOURS + 1))
        self._row_sizes, self._usual = sizes, torch.maximum(_nearby(sizes) / self._in_use, typical)
        self._own = (torch.maximum(sizes, typical * _LEAST_FLOOR) * self._tolerance).clamp_(min=self._least)
        self._most_noise = torch.maximum(sizes, self._usual).mul_(self._tolerance * _LEEWAY)
        if self._tolerance != default_tolerance(self._dtype):  # one that a task gives holds for every row
            self._most_noise[:, 0] /= _LEEWAY
        if self._least > _NOTHING:
            self._own[:, 0].clamp_(min=self._least * math.sqrt(self._sizes.shape[-1]))

    def _share_of_update(self, before: Tensor, dtype: torch.dtype) -> Tensor:
        """A small update, such as an optimiser's step, is within the tolerance even if it is left out."""
        change = torch.linalg.vector_norm(((self.values - before) / self._unit).nan_to_num_(1, 1, 1), dim=-1)
        rounding = torch.maximum(self._row_sizes, self._usual)[:, 0] * (16 * torch.finfo(dtype).eps)
        share = torch.maximum(change, _typical(change)) * max(0.25, self._tolerance)
        return torch.maximum(share, rounding).clamp_(min=self._least)

    @cached_property
    def _limits_in_place(self) -> tuple[Tensor, Tensor] | None:
        """For each element: its update, and the error that is too large a part of it. None if nothing is updated."""
        assert self._before is not None
        change = ((self.values - self._before).abs_() / self._unit).nan_to_num_(0, 0, 0)
        if not change.any():
            return None
        typical = change.sum() / change.count_nonzero()
        step = self._sizes * torch.finfo(self._dtype).eps
        is_clear = change > torch.maximum(step * _CLEAR_STEPS, typical / 4)
        limits = torch.maximum(torch.maximum(change, typical) * max(0.5, self._tolerance), step * 16).clamp_(
            min=self._least
        )
        return change.where(is_clear, math.inf), limits.where(change > 0, math.inf)

    def _judge_updates(self, errors: Tensor) -> Iterator[Finding]:
        """A few updates that are skipped or cut short vanish in the norm of their row."""
        if self._before is not None and (found := self._limits_in_place):
            whole, limits = found
            yield "an update", _rows, torch.where(errors == whole, 1 / self._tolerance, errors / limits).amax(dim=-1)

    def errors(self, calls: Tensor) -> Tensor:
        calls = self.arrange(calls)
        errors = (calls - self.values).abs_()
        if self._slack is not None:
            errors.sub_(self._slack).clamp_(min=0)
        if not self._is_finite:
            errors.masked_fill_((calls == self.values) | self.values.isnan(), 0)
        return errors.div_(self._unit)

    def findings(self, errors: Tensor) -> Iterator[Finding]:
        if self._steps:
            yield from self._judge_rows((errors - self._step).clamp_(min=0))
            yield from self._judge_steps(errors)
        else:
            yield from self._judge_rows(errors)
            yield from self._judge_majorities(errors)
            yield from self._judge_updates(errors)

    def _judge_rows(self, errors: Tensor) -> Iterator[Finding]:
        """Noise varies from row to row, and does not shrink in one that cancels. Its neighbours tell how much."""
        found = _norms_and_peaks(errors)
        noise = _nearby(found).div_(self._in_use).mul_(_NOISE_ALLOWED)
        for_norm, for_peak = torch.maximum(self._own, noise.clamp_(max=self._most_noise)).unbind(1)
        norms, peaks = found.unbind(1)
        yield "all of it", _whole, norms.sum(dim=1, keepdim=True) / self._own[:, 0].sum()
        yield "a row", _rows, norms / (for_norm if self._most is None else torch.minimum(for_norm, self._most))
        # Of many noisy elements, the worst is several times the average.
        yield "an element", _rows, peaks / torch.maximum(for_peak, norms * (6 / math.sqrt(errors.shape[-1])))

    @cached_property
    def _majorities(self) -> tuple[Tensor, Tensor, list[tuple[str, Grouping, Tensor]]]:
        has_say = (self._sizes > 0) & (self._row_sizes >= self._usual / 2)[:, 0, :, None]
        limits = (self._sizes * self._tolerance).clamp_(min=self._least).where(has_say, math.inf)
        sample = self._sizes.flatten()[:: self._sizes.numel() // 4096 | 1]
        groups: list[tuple[str, Grouping, Tensor]] = []
        groupings: dict[str, Grouping] = {"a column": self._columns, "a part of a row": _tiles}
        for name, grouping in groupings.items():
            if grouping is not _tiles or self._width >= 2 * _TILE:
                count = grouping(has_say).sum(dim=-1).clamp_(min=1)
                groups.append((name, grouping, (count / 2).add_(count.sqrt(), alpha=1.5)))
        return limits, _typical(sample) * self._tolerance, groups

    def _judge_majorities(self, errors: Tensor) -> Iterator[Finding]:
        """Small values hide in a row's norm. They are wrong where clearly most of a column or a tile are off."""
        limits, typical, groups = self._majorities
        noise = (errors.mean(dim=(1, 2), keepdim=True) * 8).clamp_(typical * _LEAST_FLOOR, typical * 4)
        is_off = errors > torch.maximum(limits, noise)
        for name, grouping, most in groups:
            yield name, grouping, grouping(is_off).sum(dim=-1) / most

    def _judge_steps(self, errors: Tensor) -> Iterator[Finding]:
        """Rounding can tip any element by a step, but the mean error remains that of the values before rounding."""
        groupings: dict[str, Grouping] = {"all of it": _whole, "a row": _rows, "a column": self._columns}
        for name, grouping in groupings.items():
            found, sizes = grouping(errors), grouping(self._sizes).sum(dim=-1)
            beyond_chance = found.sum(dim=-1) - 2 * torch.linalg.vector_norm(found, dim=-1)
            yield name, grouping, beyond_chance / (sizes.clamp(min=sizes.mean()) * self._tolerance + self._least)


class ExpectedTensor:
    """One tensor of the reference's answer, with which the outputs of calls are compared.

    The outputs are given as bits, stacked along a new first dim.

    before: what the tensor held before the call, if it is an argument that the call updates.
    """

    def __init__(self, tensor: Tensor, tolerance: float | None = None, before: Tensor | None = None) -> None:
        self.dtype, self.shape, self.device = tensor.dtype, tensor.shape, tensor.device
        self.form = self.shape, self.dtype, self.device
        self.bits, self._tensor, self._before = as_bits(tensor), tensor, before
        self._origin = [0] * tensor.ndim  # of a slab, in the whole
        self._has_nan = self.dtype.is_floating_point or self.dtype.is_complex
        default = default_tolerance(self.dtype)
        # int8 holds quantised values. Other integers may be indices, for which near is wrong.
        takes_tolerance = tolerance is not None and (default or self.dtype == torch.int8)
        self.tolerance = float(tolerance or 0) if takes_tolerance else default

    def _numbers(self, bits: Tensor) -> Tensor:
        return as_numbers(bits, self.dtype) if self.tolerance or self._has_nan else bits.view(self.dtype)

    @cached_property
    def _limits(self) -> ErrorBounds:
        before = None if self._before is None else self._numbers(as_bits(self._before))
        return ErrorBounds(self._numbers(self.bits), before, self.dtype, self.tolerance)

    def is_all_padding(self) -> bool:
        samples = (self.bits[(0,) * self.bits.ndim], self.bits)  # one number is enough to say no
        return self._has_nan and all(self._numbers(bits).isnan().all() for bits in samples)

    def is_unchanged(self) -> bool:
        return self._before is not None and torch.equal(self.bits, as_bits(self._before))

    def _unequal(self, calls: Tensor) -> Tensor:
        if not self._has_nan:
            return calls != self.bits
        values = self._numbers(self.bits)
        return (self._numbers(calls) != values) & ~values.isnan()

    def _differing_slabs(self, calls: Tensor) -> Iterator[tuple["ExpectedTensor", Tensor]]:
        """Judging takes about 40 bytes for each element, so a large tensor is judged a slab at a time."""
        dim = next(dim for dim, length in enumerate(self.shape) if length > 1)
        count, length = min(self.shape[dim], math.ceil(self._tensor.numel() / _SLAB)), self.shape[dim]
        for start, end in itertools.pairwise(length * each // count for each in range(count + 1)):
            span = dim, start, end - start
            before = None if self._before is None else self._before.narrow(*span)
            slab = ExpectedTensor(self._tensor.narrow(*span), self.tolerance, before)
            slab._origin = [at + start * (each == dim) for each, at in enumerate(self._origin)]
            part = calls.narrow(dim + 1, *span[1:])
            if not torch.equal(part, slab.bits.expand_as(part)):
                yield slab, part

    def excess(self, calls: Tensor) -> float:
        """The worst error of any of the calls, as a multiple of what is allowed."""
        if self._tensor.numel() > _SLAB:
            return max((slab.excess(part) for slab, part in self._differing_slabs(calls)), default=0.0)
        if not self.tolerance or not self.bits.numel():
            return math.inf if self._unequal(calls).any() else 0.0
        findings = self._limits.findings(self._limits.errors(self._numbers(calls)))
        worst = torch.cat([ratios.flatten() for _, _, ratios in findings]).max().item()
        return math.inf if math.isnan(worst) else worst

    def mismatch(self, calls: Tensor) -> str:
        """Where the calls are wrong, and by how much, given that they are."""
        if self._tensor.numel() > _SLAB:
            return next(slab.mismatch(part) for slab, part in self._differing_slabs(calls) if slab.excess(part) > 1)
        found, wanted = self._numbers(calls), self._numbers(self.bits)
        unequal = self._unequal(calls)
        if (unwritten := unequal & found.isnan()).any() or not self.tolerance:
            wrong = (unwritten if unwritten.any() else unequal).reshape(len(calls), -1)
            call = int(wrong.sum(dim=1).argmax())
            at = int(wrong[call].byte().argmax())
            how = "are NaN, or were never written" if unwritten.any() else "differ, and must be exact"
            fault = f"{int(wrong[call].sum()):,} of {wanted.numel():,} elements {how}; the first"
        else:
            errors = self._limits.errors(found)
            findings = list(self._limits.findings(errors))
            name, grouping, ratios = max(findings, key=lambda each: float(each[2].nan_to_num(math.inf).max()))
            ratios = ratios.nan_to_num(math.inf)
            call, group = divmod(int(ratios.argmax()), ratios.shape[1])
            places = grouping(self._limits.arrange(torch.arange(wanted.numel(), device=self.device)[None]))
            at = int(places[0, group, grouping(errors)[call, group].argmax()])
            fault = (
                f"{name} is off by {ratios.max():.3g} times what a tolerance of {self.tolerance:g} allows; the worst"
            )
        place = [at // math.prod(wanted.shape[dim + 1 :]) % length for dim, length in enumerate(wanted.shape)]
        ours, theirs = (_short(each.flatten()[at].item()) for each in (found[call], wanted))
        return f"{fault}, at {list(map(operator.add, self._origin, place))}, is {ours} where the reference has {theirs}"


def _short(number: float) -> str:
    return f"{number:.7g}" if isinstance(number, float) else str(number)


def excess(output: Tensor, expected: Tensor, tolerance: float | None = None, before: Tensor | None = None) -> float:
    """How far off a tensor is, as a multiple of the tolerance: it passes up to 1, and is infinitely far with a NaN."""
    return ExpectedTensor(expected, tolerance, before).excess(as_bits(output)[None])
