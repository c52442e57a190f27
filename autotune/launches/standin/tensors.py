"""Meta tensors that pass for a GPU's: they say that they are on it, have addresses, and may have values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from autotune.launches.standin.trace import GUESSED, MOST_KNOWN_VALUES, TRACE, by_name, described, tensors_in

_GPU, _META = torch.device("cuda", 0), torch.device("meta")
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like")
_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_MOST_POISONED_BYTES = 1 << 30
_LAYOUTS: dict[Any, tuple[Any, ...]] = {}  # of results, since torch works a meta tensor's out slowly


def with_values(values: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=_META)
    tensor.known_values = values  # type: ignore[attr-defined]
    return tensor


def _known(tensor: torch.Tensor) -> torch.Tensor | None:
    return getattr(tensor, "known_values", None) if tensor.is_meta else tensor


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if (values := _known(tensor)) is not None:
        return values
    TRACE.caveats.add(GUESSED)
    return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class PassForGpu(TorchFunctionMode):
    """Answers for a tensor in this place as a GPU's would, and puts there what is sent to a GPU.

    On the CPU, new memory holds NaN, so that what is never written shows.
    """

    def __init__(self, place: torch.device = _META) -> None:
        super().__init__()
        self._place = place

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = self._place
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        kwargs.pop("pin_memory", None)
        if args and isinstance(args[0], torch.Tensor) and args[0].device == place:
            match name:
                case "device":
                    return _GPU
                case "is_cuda":
                    return True
                case "get_device":
                    return 0
                case "data_ptr" if place == _META:
                    return TRACE.address(args[0])
                case "tolist":
                    return _on_host(args[0]).tolist()
                case "__format__":
                    return described(args[0])
        if name in ("cuda", "pin_memory"):
            return args[0].to(place) if name == "cuda" else args[0]
        if _is_gpu(kwargs.get("device")) or type(kwargs.get("device")) is int:
            if name in ("tensor", "as_tensor"):
                return func(*args, **kwargs | {"device": None}).to(place)
            kwargs["device"] = place
        result = func(*([place if _is_gpu(each) else each for each in args] if name == "to" else args), **kwargs)
        return _poisoned(result) if name in _EMPTY and place != _META else result


def _poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """Bytes and indices get zeros: padding of scales is never written, and an index would lead astray."""
    if tensor.nbytes <= _MOST_POISONED_BYTES and not tensor.is_meta:
        storage: Any = tensor.untyped_storage()
        storage.fill_(255 if tensor.is_floating_point() and tensor.itemsize > 1 else 0)
    return tensor


class RecordOperators(TorchDispatchMode):
    """Records torch's operators, and enters custom ones.

    What is computed from tensors whose values are known, such as the lengths of sequences, is known too.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace not in ("aten", "prims", "profiler"):
            return self._custom(op, args, kwargs or {})
        TRACE.step(str(op), args, kwargs or {})
        return self._perform(op, args, kwargs or {})

    def _custom(self, op: Any, args: Any, kwargs: Any) -> Any:
        """On meta tensors torch would run its fake body, which launches nothing. A compiled body can't run at all."""
        if any(f"{op.name().replace('::', '/')}/{key}" in torch.library._impls for key in ("CUDA", _COMPOSITE.name)):
            with self, PassForGpu():
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return op(*args, **kwargs)
        TRACE.opaque_launch(op._opname, by_name([each.name for each in op._schema.arguments], args, kwargs))
        return op(*args, **kwargs) if op._schema.returns else None

    def _perform(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors, target = list(tensors_in((args, kwargs))), kwargs.get("device")
        if not op.is_view:
            TRACE.touch(tensors)
        if target != _META and not any(tensor.is_meta for tensor in tensors):
            return op(*args, **kwargs)
        if op._opname in ("_local_scalar_dense", "equal", "allclose") or target not in (None, _META):
            return op(*tree_map_only(torch.Tensor, _on_host, args), **kwargs)
        if tensors and all(_known(each) is not None and each.numel() <= MOST_KNOWN_VALUES for each in tensors):
            args_here, kwargs_here = tree_map_only(torch.Tensor, _known, (args, kwargs))
            values = op(*args_here, **kwargs_here | ({"device": None} if target else {}))
            if not op._schema.is_mutable:
                return tree_map_only(torch.Tensor, with_values, values)
        elif op._schema.is_mutable:
            vars(kwargs.get("out", tensors[0])).pop("known_values", None)
        return _on_meta(op, args, kwargs) if op._schema.is_mutable or op.is_view else self._new(op, args, kwargs)

    def _new(self, op: Any, args: Any, kwargs: Any) -> Any:
        if layout := _LAYOUTS.get(key := TRACE.steps[-1]):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=_META)
        result = _on_meta(op, args, kwargs)
        if isinstance(result, torch.Tensor):
            _LAYOUTS[key] = (result.shape, result.stride(), result.dtype)
        return result


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    # On meta tensors values don't matter, and torch's own versions of these import sympy, which takes seconds.
    if op._opname in _LIKE and args[0].is_meta and kwargs.get("device") in (None, args[0].device):
        return torch.ops.aten.empty_like.default._op_dk(_COMPOSITE, args[0], **kwargs)
    if op._opname in ("zero_", "fill_") and args[0].is_meta:
        return args[0]
    return op(*args, **kwargs)
