"""Memory that gives a faulty config away: NaN where it has not written, and guard bytes where it must not."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from autotune.check.tensors import as_bits, storage_bytes, writable_bits

_GUARD_BYTES = 4096  # a multiple of any allocator's alignment, for which kernels are specialised
_PATTERN = 0xA5
_MOST_HELD_BYTES = 64 << 20
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {
    *(form for name in ("zeros", "ones", "full") for form in (name, f"{name}_like", f"new_{name}")),
    *(form for name in ("rand", "randn", "randint") for form in (name, f"{name}_like")),
    *("clone", "contiguous", "to", "cuda", "float", "half", "bfloat16"),
}


def poison(tensor: torch.Tensor) -> None:
    """All bits set is NaN in most float formats, and -1 as an index."""
    is_plain = not (tensor.is_inference() or tensor.is_conj() or tensor.is_neg())
    bits = as_bits(tensor) if is_plain else writable_bits(tensor)
    bits.fill_(1 if tensor.dtype == torch.bool else 0x80 if "fnuz" in str(tensor.dtype) else -1)


def _is_new(result: Any, args: Any, kwargs: Any) -> bool:
    if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_meta or result.is_nested:
        return False
    if result.is_quantized or result.grad_fn or not result.numel() or kwargs.get("pin_memory") or "out" in kwargs:
        return False
    # What a graph captures would be timed ever after, and functorch's tensors have no memory of their own.
    if (result.is_cuda and torch.cuda.is_current_stream_capturing()) or torch._C._are_functorch_transforms_active():
        return False
    source = args[0] if args and isinstance(args[0], torch.Tensor) else None
    # A copy to the host may still be under way.
    return source is None or (result is not source and (source.is_cpu or not result.is_cpu))


class GuardedAllocations(TorchFunctionMode):
    """Inside it, new tensors lie between guard bytes, and uninitialised ones start as NaN.

    A tensor's storage is a slice of a larger one. So its size, offset and alignment are what they would have been,
    and Triton finds the kernel that it compiled for them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._guards: list[tuple[str, torch.Tensor]] = []  # of each tensor: the bytes before it, and those after
        self._held: dict[int, StorageWeakRef] = {}  # those guards that still keep a tensor's memory
        self._held_bytes = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if name in ("resize_", "resize_as_") and not (storage := args[0].untyped_storage()).resizable():
            args[0].set_(storage.clone(), args[0].storage_offset(), args[0].shape, args[0].stride())
        result = func(*args, **kwargs)
        if (name in _UNINITIALISED or name in _FILLED) and _is_new(result, args, kwargs):
            self._move(result, keep_values=name in _FILLED)
        return result

    def __enter__(self) -> "GuardedAllocations":
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._let_go(0)

    def _move(self, tensor: torch.Tensor, keep_values: bool) -> None:
        size = tensor.untyped_storage().nbytes()
        self._let_go(size)
        values = storage_bytes(tensor) if keep_values else None
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        with torch.no_grad():
            tensor.set_(tensor.new_empty(0).untyped_storage())  # lest its memory be taken twice
            block = torch.empty(size + 2 * _GUARD_BYTES, dtype=torch.uint8, device=tensor.device)
            storage = block.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size]
            tensor.set_(storage, *place)
        guards = block.as_strided((2, _GUARD_BYTES), (size + _GUARD_BYTES, 1)).fill_(_PATTERN)
        if values is None:
            poison(tensor)
        else:
            block[_GUARD_BYTES:-_GUARD_BYTES] = values
        self._held[len(self._guards)] = StorageWeakRef(storage)
        self._guards.append((f"{tensor.dtype} {list(tensor.shape)}", guards))

    def _let_go(self, wanted_bytes: int) -> None:
        """Copy the guards of dead temporaries, which would otherwise all keep their memory."""
        self._held_bytes += wanted_bytes
        if self._held_bytes > _MOST_HELD_BYTES:
            self._held_bytes = wanted_bytes
            for index in [index for index, storage in self._held.items() if storage.expired()]:
                del self._held[index]
                self._guards[index] = self._guards[index][0], self._guards[index][1].clone()

    def trespass(self) -> str | None:
        """What has been written outside its tensor, if anything."""
        for device in {guards.device for _, guards in self._guards}:
            here = [each for each in self._guards if each[1].device == device]
            changed = torch.stack([guards for _, guards in here]) != _PATTERN
            if changed.any():
                index, is_after, _ = changed.nonzero()[0].tolist()
                side = "past the end" if is_after else "before the start"
                return f"it wrote {int(changed[index, is_after].sum())} byte(s) {side} of a {here[index][0]} tensor"
        return None
