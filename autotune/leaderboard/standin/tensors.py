"""Meta tensors that pass for a GPU's: they say that they are on it, have addresses, and may have values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from autotune.launches.standin_driver import RecordOps
from autotune.leaderboard.boards import Blank
from autotune.leaderboard.standin.recorder import RECORDER, described, tensors_in

_GPU, _META = torch.device("cuda", 0), torch.device("meta")
_MOST_KNOWN_VALUES = 4096
_ONE = "It reads values of a tensor on the host; they were taken to be 1."
_LAYOUTS: dict[Any, tuple[Any, ...]] = {}  # of results, since torch works a meta tensor's out slowly


def on_stand_in(blank: Blank) -> torch.Tensor:
    dtype = getattr(torch, blank.dtype)
    if blank.values is None:
        return torch.empty(blank.size, dtype=dtype, device=_META)
    return _with_values(torch.tensor(blank.values, dtype=dtype))


def _with_values(values: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=_META)
    tensor.known_values = values  # type: ignore[attr-defined]
    return tensor


def _known(tensor: torch.Tensor) -> torch.Tensor | None:
    return getattr(tensor, "known_values", None) if tensor.is_meta else tensor


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if (values := _known(tensor)) is not None:
        return values
    RECORDER.caveats.add(_ONE)
    return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class PassForGpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        kwargs.pop("pin_memory", None)
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            match name:
                case "device":
                    return _GPU
                case "is_cuda":
                    return True
                case "get_device":
                    return 0
                case "data_ptr":
                    return RECORDER.address(args[0])
                case "tolist":
                    return _on_host(args[0]).tolist()
                case "__format__":
                    return described(args[0])
        if name in ("cuda", "pin_memory"):
            return args[0].to(_META) if name == "cuda" else args[0]
        if _is_gpu(kwargs.get("device")) or type(kwargs.get("device")) is int:
            if name in ("tensor", "as_tensor"):
                return func(*args, **kwargs | {"device": None}).to(_META)
            kwargs["device"] = _META
        return func(*([_META if _is_gpu(each) else each for each in args] if name == "to" else args), **kwargs)


class CarryValues(RecordOps):
    """What is computed from tensors whose values are known, such as the lengths of sequences, is known too."""

    def __init__(self) -> None:
        super().__init__(RECORDER.step)

    def perform(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors, target = list(tensors_in((args, kwargs))), kwargs.get("device")
        if not op.is_view:
            RECORDER.touch(tensors)
        if target != _META and not any(tensor.is_meta for tensor in tensors):
            return op(*args, **kwargs)
        if op._opname in ("_local_scalar_dense", "equal", "allclose") or target not in (None, _META):
            return op(*tree_map_only(torch.Tensor, _on_host, args), **kwargs)
        if tensors and all(_known(each) is not None and each.numel() <= _MOST_KNOWN_VALUES for each in tensors):
            args_here, kwargs_here = tree_map_only(torch.Tensor, _known, (args, kwargs))
            values = op(*args_here, **kwargs_here | ({"device": None} if target else {}))
            if not op._schema.is_mutable:
                return tree_map_only(torch.Tensor, _with_values, values)
        elif op._schema.is_mutable:
            vars(kwargs.get("out", tensors[0])).pop("known_values", None)
        return super().perform(op, args, kwargs) if op._schema.is_mutable or op.is_view else self._new(op, args, kwargs)

    def _new(self, op: Any, args: Any, kwargs: Any) -> Any:
        if layout := _LAYOUTS.get(key := RECORDER.steps[-1]):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=_META)
        result = super().perform(op, args, kwargs)
        if isinstance(result, torch.Tensor):
            _LAYOUTS[key] = (result.shape, result.stride(), result.dtype)
        return result
