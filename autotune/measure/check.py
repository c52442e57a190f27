"""Whether an output is right, and the guards that keep a wrong one from looking right."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_ROW = 512  # longer rows are judged in pieces, so that a few wrong elements can't hide in one
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}


class WrongResult(Exception):
    pass


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor).flatten(-2)
    narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    rows = torch.atleast_2d(tensor).flatten(0, -2).to(torch.float32 if narrow else torch.float64)
    if rows.shape[1] <= _ROW:
        return rows
    if spare := rows.shape[1] % _ROW:  # the last piece overlaps the one before, so that none is short
        rows = torch.cat([rows[:, :-spare], rows[:, -_ROW:]], dim=1)
    return rows.reshape(-1, _ROW)


class _ExpectedTensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.rows = _as_rows(tensor)
        finite = self.rows.nan_to_num(0, 0, 0)
        # Norms are taken in units of the largest value, since squares of very large or small ones don't fit.
        self.unit = finite.abs().max().clamp(min=torch.finfo(finite.dtype).tiny)
        norms = (finite / self.unit).norm(dim=1)
        # A row that cancels to nearly nothing is judged against the typical row.
        self.norms = norms.clamp(min=1e-3 * norms.median()).clamp(min=torch.finfo(norms.dtype).tiny)
        self.finite = bool(self.rows.isfinite().all())
        is_exact = not (tensor.is_floating_point() or tensor.is_complex())
        self.tolerance = 0.0 if is_exact else _TOLERANCES.get(tensor.dtype.to_real(), 0.1)

    def error(self, output: torch.Tensor) -> torch.Tensor:
        wanted = self.tensor
        if (output.shape, output.dtype, output.device) != (wanted.shape, wanted.dtype, wanted.device):
            raise WrongResult(f"the output is {_describe(output)}, but the reference gives {_describe(wanted)}")
        rows = _as_rows(output)
        difference = rows - self.rows
        if not self.finite:
            difference.masked_fill_((rows == self.rows) | (rows.isnan() & self.rows.isnan()), 0)
        return (difference.div_(self.unit).norm(dim=1) / self.norms).max()


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


class Expected:
    """A reference's answer. The error of an output is that of its worst row, relative to the reference's row."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer
        self._parts = [_ExpectedTensor(tensor) for tensor in tensors_in(answer)]
        if not self._parts or not all(part.tensor.numel() for part in self._parts):
            raise TypeError(f"the reference must return tensors that are not empty, not {answer!r}")

    def errors(self, output: Any) -> list[torch.Tensor]:
        """One error for each output tensor, left on the device so that the host does not wait."""
        tensors = tensors_in(output)
        if len(tensors) != len(self._parts):
            raise WrongResult(f"it returned {len(tensors)} tensor(s), but the reference returns {len(self._parts)}")
        return [part.error(tensor.detach()) for part, tensor in zip(self._parts, tensors, strict=True)]

    def judge(self, calls: list[list[torch.Tensor]], tolerance: float | None) -> None:
        for part, errors in zip(self._parts, zip(*calls, strict=True), strict=True):
            worst, limit = torch.stack(errors).max().item(), part.tolerance if tolerance is None else tolerance
            if worst != worst:
                raise WrongResult("the output holds NaN, or has elements that were never written")
            if worst > limit:
                raise WrongResult(f"an output row is off by {worst:.3g} of its norm; the tolerance is {limit:g}")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def checksums(inputs: Any) -> list[torch.Tensor]:
    """Sums of every 2 KB of the inputs, which notice a change without a copy of inputs that may take gigabytes."""
    sums = []
    for data in map(_as_bytes, tensors_in(inputs)):
        whole = data.numel() // 2048 * 2048
        sums += [data[:whole].view(torch.int64).view(-1, 256).sum(1), data[whole:].long()]
    return sums


def poison(tensor: torch.Tensor) -> None:
    if tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool:
        tensor.detach().view(torch.uint8).fill_(0xFF)  # NaN in most 8-bit formats
    else:
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else -1)


def poison_output(output: Any, inputs: Any) -> None:
    """Spoil an output that was read, so that a later call which reuses its memory must write all of it."""
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(inputs)}
    for tensor in tensors_in(output):
        if tensor.untyped_storage().data_ptr() not in given:
            with torch.inference_mode(tensor.is_inference()):
                poison(tensor)


class PoisonedAllocations(TorchFunctionMode):
    """Uninitialised tensors start as NaN, rather than as whatever an earlier config left in their memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_uninitialised = getattr(func, "__name__", "") in ("empty", "empty_like", "empty_strided", "new_empty")
        # A fill that a graph captured would be timed ever after.
        if is_uninitialised and not (result.is_cuda and torch.cuda.is_current_stream_capturing()):
            poison(result)
        return result
