"""aiter's MXFP4 GEMMs that are not Triton: its assembly, and CK's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from autotune.emulator.errors import Unsupported
from autotune.kernels.mxfp4_format import dequantise_mxfp4, unshuffle_scales
from autotune.launches.standin.sample import OutOfSample, Sample
from autotune.leaderboard.aiter_cpu.assembly import AssemblyCalls, memory_of
from autotune.spaces.launch import ceil_div

_BAND = 32  # rows that are shuffled among themselves


@dataclass
class _TileSample(Sample):
    """The kernels deal tiles to workgroups in an order of their own. The first read of B shows a workgroup's."""

    weights: range = range(0)  # addresses, in steps of a tile
    tiles: frozenset[int] = frozenset()

    def read(self, low: int, high: int, spans_its_tile: bool = False) -> bool:
        if not self.weights.start <= low < self.weights.stop:
            return False
        if (low - self.weights.start) // self.weights.step not in self.tiles:
            raise OutOfSample
        return True


class CompiledGemms:
    def __init__(self, assembly: AssemblyCalls) -> None:
        self._assembly = assembly

    def gemm_a4w4_asm(
        self, A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, out: Tensor, kernelName: str = "",
        bias: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0, bpreshuffle: bool | None = True,
        log2_k_split: int | None = None,
    ) -> Tensor:  # fmt: skip
        assembly, (m, n, k) = self._assembly, (len(A), len(B), 2 * A.shape[1])
        kernels = {row["knl_name"]: row for row in assembly.table("f4gemm")}
        kernel = kernels.get(kernelName)
        if out.dtype != torch.bfloat16:
            raise RuntimeError(f"gemm_a4w4_asm writes bfloat16, not {out.dtype}")
        if kernels and kernelName and not kernel:
            raise RuntimeError(f"gemm_a4w4_asm has no kernel {kernelName}")
        if kernel:
            log2_k_split = (log2_k_split or 0) if kernel["splitK"] == "1" else 0
            bpreshuffle = kernel["bpreshuffle"] == "1"
            if k % (1 << log2_k_split):
                raise RuntimeError(f"gemm_a4w4_asm can't split K={k} into {1 << log2_k_split} parts")

        options = kernelName, bias, alpha, beta, bpreshuffle, log2_k_split
        if not assembly.is_new("gemm_a4w4_asm", A, B, A_scale, B_scale, out, *options):
            if bias is not None and beta:
                raise Unsupported("gemm_a4w4_asm is given a bias")
            return self._model(A, B, A_scale, B_scale, out, bpreshuffle is not False, alpha)
        assembly.require_kernels()
        if not kernel:
            raise Unsupported("gemm_a4w4_asm is given no kernel's name, and aiter's compiled code would choose one")

        if log2_k_split:
            out.zero_()
        width, share = int(kernel["tile_N"]), ceil_div(k >> (log2_k_split or 0), 256) * 256
        grid = ceil_div(n, width), ceil_div(m, int(kernel["tile_M"])), ceil_div(k, share)
        arguments = [out, bias, A, B, float(alpha), float(beta), 0, 0, out.stride(0), 0]
        arguments += [2 * A.stride(0), 0, 2 * B.stride(0), 0, m, n, k, A_scale, B_scale]
        arguments += [A_scale.stride(0), 0, B_scale.stride(0), 0, log2_k_split]
        weights = range(B.data_ptr(), B.data_ptr() + n * B.stride(0), width * B.stride(0))
        sample = _TileSample(weights=weights, tiles=frozenset(self._wanted(n, width)))
        assembly.launch(assembly.machine(sample=sample), f"f4gemm/{kernel['co_name']}", grid, arguments)
        return out

    def gemm_a4w4_blockscale(
        self, XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, Out: Tensor, splitK: int = 0,
        kernelName: str | int = "",
    ) -> Tensor:  # fmt: skip
        if self._assembly.is_new("gemm_a4w4_blockscale", XQ, WQ, x_scale, w_scale, Out, splitK, kernelName):
            raise Unsupported("it changes a call of a CK kernel, which only an AMD GPU can run")
        return self._model(XQ, WQ, x_scale, w_scale, Out)

    def gemm_a4w4_blockscale_tune(
        self, XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, Out: Tensor, kernelId: int, splitK: int = 0
    ) -> Tensor:
        return self.gemm_a4w4_blockscale(XQ, WQ, x_scale, w_scale, Out, splitK, kernelId)

    def _wanted(self, n: int, width: int) -> list[int]:
        """The tiles of that width that meet a window. All, if the windows are not along these columns."""
        sample = self._assembly.sample
        windows = sample.windows if sample.windows and sample.size == n else [range(n)]
        return sorted({column // width for window in windows for column in window})

    def _model(
        self, A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, out: Tensor, is_shuffled: bool = True,
        alpha: float = 1.0,
    ) -> Tensor:  # fmt: skip
        if not self._assembly.is_on:
            return out
        m, n, size = len(A), len(B), A.shape[1]
        a = dequantise_mxfp4(A.view(torch.uint8), _scales(A_scale, "A's scales", m, size // 16))
        weights, scales = memory_of(B, "B", n, size, dtype=torch.uint8), _scales(B_scale, "B's scales", n, size // 16)
        result = memory_of(out, "the output", m, out.stride(0)) if out.is_contiguous() else out[:m]
        for band in self._wanted(n, _BAND):
            rows = slice(band * _BAND, min(n, (band + 1) * _BAND))
            packed = weights[rows]
            if is_shuffled:
                packed = packed.view(-1, size // 16, 16, 16).transpose(1, 2).reshape(-1, size)
            result[:, rows] = alpha * (a @ dequantise_mxfp4(packed, scales[rows]).T)
        return out


def _scales(shuffled: Tensor, name: str, rows: int, columns: int) -> Tensor:
    padded = ceil_div(rows, _BAND) * _BAND, ceil_div(columns, 8) * 8
    return unshuffle_scales(memory_of(shuffled, name, *padded, dtype=torch.uint8), rows, columns)
