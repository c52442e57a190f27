"""Calls of aiter's fp8 assembly MLA decode.

They go through `mla_decode_fwd` and pass options by keyword: the functions beneath it differ between aiter versions.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from autotune.kernels.fp8 import fp8_dtype

# In the order of `get_mla_metadata_info_v1`, which is not the order that `get_mla_metadata_v1` takes.
_SCHEDULE = (
    "work_meta_data",
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)


class _AiterDecode:
    """The workspaces of one shape. None of them carries a value from one call to the next."""

    def __init__(self, shape: Mapping[str, int], device: torch.device, config: dict[str, Any]) -> None:
        self.batch, self.config = shape["batch"], config
        self.q = torch.empty((self.batch, 16, 576), dtype=fp8_dtype(device), device=device)
        self.q_scale = torch.zeros(1, dtype=torch.float32, device=device)
        self.pages = torch.arange(self.batch * shape["kv_len"], dtype=torch.int32, device=device)  # a token each
        self.last_page_lengths = torch.ones(self.batch, dtype=torch.int32, device=device)

    def schedule(self, qo_indptr: torch.Tensor, kv_indptr: torch.Tensor) -> dict[str, Any]:
        return {}

    def __call__(
        self, q: torch.Tensor, kv_data: Any, qo_indptr: torch.Tensor, kv_indptr: torch.Tensor, problem: Any
    ) -> torch.Tensor:
        import aiter
        from aiter.mla import mla_decode_fwd

        kv, kv_scale = kv_data["fp8"]
        aiter.dynamic_per_tensor_quant(self.q, q, self.q_scale)
        out = torch.empty((self.batch, 16, 512), dtype=torch.bfloat16, device=q.device)
        mla_decode_fwd(
            self.q, kv.view(-1, 1, 1, 576), out, qo_indptr, kv_indptr, self.pages, self.last_page_lengths,
            max_seqlen_q=1, sm_scale=problem["sm_scale"], num_kv_splits=self.config["num_splits"],
            q_scale=self.q_scale, kv_scale=kv_scale, **self.schedule(qo_indptr, kv_indptr),
        )  # fmt: skip
        return out


class _AiterPersistentDecode(_AiterDecode):
    def __init__(self, shape: Mapping[str, int], device: torch.device, config: dict[str, Any]) -> None:
        import aiter

        super().__init__(shape, device, config)
        self.modes = {f"{mode}_mode": config["scheduler"] == mode for mode in ("fast", "intra_batch")}
        sizes = aiter.get_mla_metadata_info_v1(
            self.batch, 1, 16, self.q.dtype, self.q.dtype, is_sparse=False, num_kv_splits=config["num_splits"],
            **self.modes,
        )  # fmt: skip
        buffers = (torch.zeros(size, dtype=dtype, device=device) for size, dtype in sizes)
        self.buffers = dict(zip(_SCHEDULE, buffers, strict=True))

    def schedule(self, qo_indptr: torch.Tensor, kv_indptr: torch.Tensor) -> dict[str, Any]:
        """It depends on the lengths, so it is made in every call and is part of the time."""
        import aiter

        buffers = dict(self.buffers)
        aiter.get_mla_metadata_v1(
            qo_indptr, kv_indptr, self.last_page_lengths, num_heads_per_head_k=16, num_heads_k=1, is_causal=True,
            work_metadata_ptrs=buffers.pop("work_meta_data"), **buffers, page_size=1,
            kv_granularity=self.config["kv_granularity"], max_seqlen_qo=1, uni_seqlen_qo=1,
            max_split_per_batch=self.config["num_splits"], dtype_q=self.q.dtype, dtype_kv=self.q.dtype, **self.modes,
        )  # fmt: skip
        return {**self.buffers, "intra_batch_mode": self.modes["intra_batch_mode"]}


def prepare_aiter_split(shape: Mapping[str, int], device: torch.device, config: dict[str, Any]) -> Callable[..., Any]:
    return _AiterDecode(shape, device, config)


def prepare_aiter_persistent(
    shape: Mapping[str, int], device: torch.device, config: dict[str, Any]
) -> Callable[..., Any]:
    return _AiterPersistentDecode(shape, device, config)
