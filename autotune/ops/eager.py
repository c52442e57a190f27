"""Choosing a variant for an op's arguments, and running it."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from autotune.core.devices import resolve_device
from autotune.core.text import config_text
from autotune.errors import InputError
from autotune.serve import memo
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.serve.choice import first_that_compiles
from autotune.tasks.load import load_task
from autotune.tasks.task import Variant

Tensor = Any  # torch is not imported until there is a tensor to work on
# Takes the task's inputs; the tensors among them that our Triton kernels read; and the other values that those read.
Call = Callable[[tuple[Any, ...], list[Tensor], Any], Tensor]

_MOST_CALLS = 1000  # each may hold workspaces
_MOST_DEFAULTS = 32  # that are tried when no stored config compiles; a space may have thousands
_calls: dict[Any, Call] = memo.new_memo()
_in_graphs: dict[int, Any] = {}  # never forgotten, since a CUDA graph goes on using their workspaces


def mxfp4_gemm(a: Tensor, b_q: Tensor, b_shuffle: Tensor, b_scale_sh: Tensor) -> Tensor:
    weights, device = b_shuffle if b_q is None else b_q, a.device
    key = (a.shape, a.dtype, device, weights.shape, b_scale_sh.shape, b_q is None, b_shuffle is None)
    if (call := _calls.get(key)) is None:
        _require(a, "a", "bfloat16", None, None)
        (m, k), n = a.shape, weights.shape[0]
        _require(weights, "the packed weights", None, n, k // 2)
        if b_scale_sh.numel() < -(-n // 256) * 256 * -(-k // 256) * 8:
            raise InputError("b_scale_sh is too small: it must be padded to 256 rows and 8 columns, and shuffled")
        given = [name for name, tensor in (("b_q", b_q), ("b_shuffle", b_shuffle)) if tensor is not None]
        call = partial(_first_call, key, "mxfp4", (m, n, k), device, given, False)
    return _on(device, call, (a, None, b_q, b_shuffle, b_scale_sh), [a, weights, b_scale_sh], None)


def mla_decode(
    q: Tensor, bf16: Tensor, fp8: Tensor, fp8_scale: Tensor, mxfp4: Tensor, mxfp4_scales: Tensor,
    qo_indptr: Tensor, kv_indptr: Tensor, sm_scale: float, lossy: bool,
) -> Tensor:  # fmt: skip
    kv_data, caches = ({}, []) if bf16 is None else ({"bf16": bf16}, [bf16])
    if lossy:
        for name, pair in (("fp8", (fp8, fp8_scale)), ("mxfp4", (mxfp4, mxfp4_scales))):
            if pair[0] is not None:
                kv_data[name] = pair
                caches += pair
    shape, device = q.shape, q.device
    length = _rounded_up(-(-caches[0].shape[0] // (shape[0] or 1)))
    key = (shape, q.dtype, device, kv_indptr.shape, length, *kv_data)
    if (call := _calls.get(key)) is None:
        _require(q, "q", "bfloat16", None, 16, 576)
        _require(kv_indptr, "kv_indptr", "int32", shape[0] + 1)
        if bf16 is not None:
            _require(bf16, "kv_data['bf16']", "bfloat16", None, 1, 576)
        call = partial(_first_call, key, "mla", (shape[0], length), device, kv_data, lossy)
    inputs = (q, kv_data, qo_indptr, kv_indptr, {"sm_scale": sm_scale})
    return _on(device, call, inputs, [q, kv_indptr, *caches], sm_scale)


def _rounded_up(length: int) -> int:
    """To 16 steps in each doubling, since the lengths grow with every call. Workspaces are made for this length."""
    step = 1 << max(0, length.bit_length() - 5)
    return -(-length // step) * step


def _require(tensor: Tensor, name: str, dtype: str | None, *sizes: int | None) -> None:
    fits = tensor.dim() == len(sizes) and all(
        size in (None, found) for size, found in zip(sizes, tensor.shape, strict=True)
    )
    if not fits or (str(tensor.dtype) != f"torch.{dtype}" if dtype else tensor.element_size() != 1):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise InputError(f"{name} must be {dtype or 'bytes'} [{wanted}], not {tensor.dtype} {list(tensor.shape)}")


def _first_call(key: Any, name: str, sizes: Any, where: Any, given: Collection[str], lossy: bool, *args: Any) -> Tensor:
    """Run the best config that compiles, and keep it for later calls with this key."""
    task, device = load_task(name), resolve_device(where)
    shape = task.shape(sizes)
    available = [v.name for v in task.variants if set(v.reads) <= set(given) and not v.why_unavailable(device)]
    if not available:
        raise InputError(f"no variant of {name} for these arguments is available on {device}: see `autotune doctor`")
    tried: list[BestConfig] = []

    def run(best: BestConfig) -> tuple[Call, Tensor]:
        tried.append(best)
        variant = task.variant(best.variant)
        call = _as_call(variant, variant.bind(shape, where, best), where)
        return call, call(*args)

    with memo.lock:
        by_match = groupby(Catalogue(task, device, lossy=lossy, only=available).in_order(shape), attrgetter("match"))
        configs = (
            best for match, group in by_match for best in islice(group, _MOST_DEFAULTS if match == "default" else None)
        )
        found = first_that_compiles(configs, run, lambda best: (best.variant, best))
        assert found
        best, (call, output) = found
        refused = f"The config {config_text(tried[0])} of {tried[0].variant} is not used: Triton can't compile it here."
        memo.warn_of([*best.passed_over, *[refused] * (best is not tried[0])])
        if len(_calls) >= _MOST_CALLS:
            _calls.clear()
        _calls[key] = call
    return output


def _as_call(variant: Variant, bound: Callable[..., Any], device: Any) -> Call:
    # A library may launch kernels in ways that a recording would not see.
    if variant.precompile and not variant.libraries:
        from autotune.ops.replay import Replayer

        return Replayer(bound, device)
    may_hold_workspaces = variant.prepare and device.type == "cuda"

    def call(inputs: tuple[Any, ...], tensors: list[Tensor], constants: Any) -> Tensor:
        if may_hold_workspaces and sys.modules["torch"].cuda.is_current_stream_capturing():
            _in_graphs[id(bound)] = bound
        return bound(*inputs)

    return call


def _on(device: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Triton launches on the current GPU, wherever the tensors are."""
    cuda = sys.modules["torch"].cuda
    if device.type != "cuda" or device.index == cuda.current_device():
        return function(*args)
    with cuda.device(device):
        return function(*args)
