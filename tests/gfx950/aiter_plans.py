"""aiter's own scheduler for `intra_batch_mode`, compiled from its source, to hold ours against."""

from pathlib import Path
from typing import Any

from autotune.core.devices import MI355X
from autotune.emulator.wave import LANES
from gfx950.hip import HipSource

# The little that the scheduler's kernel uses of its headers, which need a whole ROCm. It becomes a device function.
_PRELUDE = """
#include <hip/hip_runtime.h>
#include <stdint.h>
__device__ int integer_divide_ceil(int a, int b) { return (a + b - 1) / b; }
__device__ int integer_divide_ceil_power2(int a, int b, int log2_b) { return (a + b - 1) >> log2_b; }
namespace opus {
using ::integer_divide_ceil, ::min;
constexpr int get_warp_size() { return 64; }
__device__ int lane_id() { return threadIdx.x; }
__device__ int get_lane_id() { return threadIdx.x; }
}
namespace ck_tile = opus;
struct MlaWorkInfo { int batch_idx, partial_qo_loc, qo_start, qo_end, kv_start, kv_end, kv_offset, padding; };
struct MlaMetadataV1KernelParameter {
  uint64_t* p_work_metadata_ptrs;
  int *p_work_indptr, *p_work_info_set_raw, *p_reduce_indptr, *p_reduce_final_map, *p_reduce_partial_map;
  int *p_seqlens_kv_indptr, num_batches, fixed_num_batches, num_cu, num_splits, kv_granularity, kv_granularity_log2;
  int qk_batch_ratio = 1, uni_seqlen_qo = 1, ori_seqlen_qo = 1;
};
#define __syncthreads() __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup")  // it has one wave
#undef __launch_bounds__
#define __launch_bounds__(...)
"""
_ENTRY = """
__global__ void plan(uint64_t* pointers, int* work_indptr, int* work, int* reduce_indptr, int* final_map,
                     int* partial_map, int* kv_indptr, int batch, int cus, int splits, int granularity) {
  kn_get_mla_metadata_v1_0({pointers, work_indptr, work, reduce_indptr, final_map, partial_map, kv_indptr,
                            batch, batch, cus, splits, granularity, __builtin_ctz(granularity)});
}
"""


def plan_intra_batch(checkout: Path, given: Any) -> None:
    header = (checkout / "csrc/kernels/mla/metadata/v1_0_device.cuh").read_text()
    kernel = header[header.index("__device__") : header.index("void get_mla_metadata_v1_0_device")]
    tensors = [given.work_metadata_ptrs, given.work_indptr, given.work_info_set, given.reduce_indptr]
    tensors += [given.reduce_final_map, given.reduce_partial_map, given.seqlens_kv_indptr]
    batch = len(given.seqlens_kv_indptr) - 1
    source = HipSource(_PRELUDE + kernel.replace("__global__", "__device__") + _ENTRY, tensors, 16 * (batch + 1))
    sizes = batch, MI355X.cus, given.max_split_per_batch, given.kv_granularity
    source.launch("plan", 1, LANES, "QQQQQQQiiii", *(tensor.data_ptr() for tensor in tensors), *sizes)
