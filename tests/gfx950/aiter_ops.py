"""aiter on the emulator. Its Python, its Triton and its assembly are the real ones; its C++ is replaced here.

The launchers of the assembly kernels follow aiter's C++ ones. torch stands in for the HIP kernels that quantise Q and
merge the persistent decode's pieces. CK's kernels do not run.
"""

import csv
import itertools
import multiprocessing
import os
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from autotune.core.devices import MI355X
from autotune.emulator.code_object import load_code
from autotune.emulator.driver import active_machine
from autotune.kernels.aiter_standin import mount_aiter
from autotune.kernels.fp8 import per_tensor_scale, to_fp8
from autotune.kernels.mxfp4_format import shuffle_scales
from autotune.spaces.aiter_files import AITER_CHECKOUT
from autotune.spaces.launch import ceil_div
from gfx950.aiter_plans import plan_in_equal_pieces, plan_intra_batch
from gfx950.aiter_source import function_from_source, with_signature_of

_THREADS = 256


def _slot(value: torch.Tensor | float | None) -> bytes:
    """These kernels take each argument in a slot of 16 bytes."""
    if isinstance(value, float):
        return struct.pack("<f12x", value)
    return struct.pack("<Q8x", value.data_ptr() if isinstance(value, torch.Tensor) else value or 0)


def _launch(path: Path, grid: tuple[int, ...], arguments: Sequence[Any], *pointed_to: Any) -> None:
    tensors = [value for value in (*arguments, *pointed_to) if isinstance(value, torch.Tensor)]
    active_machine().launch(load_code(path.read_bytes()), grid, _THREADS, b"".join(map(_slot, arguments)), tensors)


class _Launchers:
    def __init__(self, checkout: Path) -> None:
        self._checkout, self._kernels = checkout, checkout / "hsa/gfx950"
        with (self._kernels / "f4gemm/f4gemm_bf16_per1x32Fp4.csv").open() as file:
            self._gemms = {row["knl_name"]: row for row in csv.DictReader(file)}

    def gemm_a4w4_asm(self, given: Any) -> None:
        kernel, out = self._gemms[given.kernelName], given.out
        m, n, k = len(given.A), len(given.B), 2 * given.A.shape[1]
        log2_split = (given.log2_k_split or 0) if kernel["splitK"] == "1" else 0
        if log2_split:
            out.zero_()
        share = ceil_div(k >> log2_split, 256) * 256
        grid = ceil_div(n, int(kernel["tile_N"])), ceil_div(m, int(kernel["tile_M"])), ceil_div(k, share)
        arguments = [out, given.bias, given.A, given.B, given.alpha, given.beta, 0, 0, out.stride(0), 0]
        arguments += [2 * given.A.stride(0), 0, 2 * given.B.stride(0), 0, m, n, k, given.A_scale, given.B_scale]
        arguments += [given.A_scale.stride(0), 0, given.B_scale.stride(0), 0, log2_split]
        _launch(self._kernels / "f4gemm" / kernel["co_name"], grid, arguments)

    def get_mla_metadata_v1(self, given: Any) -> None:
        if given.intra_batch_mode and not given.fast_mode:
            plan_intra_batch(self._checkout, given)
        else:
            plan_in_equal_pieces(given)

    def mla_decode_stage1_asm_fwd(self, given: Any) -> None:
        is_persistent, splits = given.num_kv_splits_indptr is None, given.splitData.shape[1]
        # The two supported commits differ here, and only the newer one takes `lse`.
        output, not_split = (
            (None, splits == 1) if hasattr(given, "lse") and not is_persistent else (given.output, splits)
        )
        plan = given.work_meta_data if is_persistent else given.num_kv_splits_indptr
        arguments = [given.splitData, given.splitLse, given.Q, given.KV, given.kv_indptr, given.kv_page_indices]
        arguments += [
            given.kv_last_page_lens,
            given.softmax_scale,
            16,
            splits,
            given.Q.stride(0),
            given.KV.stride(0),
            0,
        ]
        arguments += [given.qo_indptr, plan, output, given.q_scale, given.kv_scale, not_split, None, None, 1, 0]
        grid = (len(given.work_indptr) - 1, 1, 1) if is_persistent else (1, len(given.Q), splits)
        name = f"mla_a8w8_qh16_qseqlen1_gqaratio16{'_ps' * is_persistent}.co"
        _launch(self._kernels / "mla" / name, grid, arguments, given.work_indptr, given.work_info_set)


def _dynamic_per_tensor_quant(given: Any) -> None:
    given.scale.copy_(per_tensor_scale(given.input, given.out.dtype))
    given.out.copy_(to_fp8(given.input, given.scale, given.out.dtype))


def _mla_reduce_v1(given: Any) -> None:
    bounds = itertools.pairwise(given.reduce_indptr.tolist())
    for (first, last), (sequence, _) in zip(bounds, given.reduce_final_map.tolist(), strict=True):
        if last - first > 1:
            rows = given.reduce_partial_map[first:last]
            given.final_output[sequence] = (given.partial_output[rows] * given.partial_lse[rows].softmax(0)).sum(0)[0]


def mount(checkout: str | Path) -> None:
    """For a process of its own: this can't be undone."""
    folder, launchers = Path(checkout, "aiter"), _Launchers(Path(checkout))
    os.environ[AITER_CHECKOUT] = str(checkout)
    mount_aiter(folder, MI355X.arch, MI355X.cus)
    aiter = vars(sys.modules["aiter"])
    replaced: list[tuple[str, Callable[[Any], None]]] = [
        ("gemm_op_a4w4", launchers.gemm_a4w4_asm),
        ("attention", launchers.mla_decode_stage1_asm_fwd),
        ("attention", launchers.get_mla_metadata_v1),
        ("attention", _mla_reduce_v1),
        ("quant", _dynamic_per_tensor_quant),
    ]
    for module, body in replaced:
        name = body.__name__.lstrip("_")
        aiter[name] = with_signature_of(function_from_source(folder / f"ops/{module}.py", name), body)
    aiter["get_mla_metadata_info_v1"] = function_from_source(folder / "ops/attention.py", "get_mla_metadata_info_v1")
    modules: dict[str, Any] = sys.modules
    modules["aiter.ops.attention"] = SimpleNamespace(get_mla_decode_fwd_max_splits=None)  # imported, never called
    modules["aiter.utility.fp4_utils"] = SimpleNamespace(e8m0_shuffle=shuffle_scales)
    vars(torch.cuda).update(
        current_device=lambda: 0,
        get_device_properties=lambda device: SimpleNamespace(multi_processor_count=MI355X.cus),
    )


def mounted_process(checkout: str | Path) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), mount, (checkout,))
