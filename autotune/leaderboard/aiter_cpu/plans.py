"""The work plan of aiter's persistent decode: the pieces of each sequence, and the workgroup that takes each."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.emulator.errors import Unsupported
from autotune.leaderboard.aiter_cpu.assembly import AssemblyCalls, memory_of
from autotune.spaces.launch import ceil_div

NOT_SPLIT = -1  # in place of a piece's row among the partial results
HEADS = 16
_LEAST_PAGES = 196  # of a piece, within a batch
_SHORT_TAIL = 4  # pages, which join the piece before them


class KvPiece(NamedTuple):
    """A row of the plan. `first` and `last` count pages, and `rest` is 0 in a sequence's last piece."""

    sequence: int
    row: int
    first_query: int
    last_query: int
    first: int
    last: int
    rest: int
    padding: int = 0


def require_plain_decode(heads: int, kv_heads: int, queries: int) -> None:
    if (heads, kv_heads, queries) != (HEADS, 1, 1):
        raise Unsupported(f"aiter's decode runs here only with {HEADS} heads, one KV head and one query a sequence")


class DecodePlanner:
    def __init__(self, assembly: AssemblyCalls, cus: int) -> None:
        self._assembly, self._cus = assembly, cus

    def get_mla_metadata_info_v1(
        self, batch_size: int, max_seqlen_qo: int, num_head_qo: int, q_dtype: torch.dtype, kv_dtype: torch.dtype,
        is_sparse: bool, fast_mode: bool = True, num_kv_splits: int = 32, intra_batch_mode: bool = False,
    ) -> tuple[tuple[Any, torch.dtype], ...]:  # fmt: skip
        require_plain_decode(num_head_qo, 1, max_seqlen_qo)
        pieces = partials = batch_size * (num_kv_splits if intra_batch_mode else self._cus)
        if fast_mode and not intra_batch_mode:
            pieces = batch_size + self._cus - 1
            partials = min(pieces, 2 * (self._cus - 1))
        sizes = self._cus + 1, (pieces, 8), batch_size + 1, (batch_size, 2), partials
        return (2, torch.uint64), *((size, torch.int32) for size in sizes)

    def get_mla_metadata_v1(
        self, seqlens_qo_indptr: Tensor, seqlens_kv_indptr: Tensor, kv_last_page_lens: Tensor,
        num_heads_per_head_k: int, num_heads_k: int, is_causal: bool, work_metadata_ptrs: Tensor,
        work_info_set: Tensor, work_indptr: Tensor, reduce_indptr: Tensor, reduce_final_map: Tensor,
        reduce_partial_map: Tensor, page_size: int = 1, kv_granularity: int = 16, max_seqlen_qo: int = -1,
        uni_seqlen_qo: int = -1, fast_mode: bool = True, topk: int = -1, max_split_per_batch: int = -1,
        intra_batch_mode: bool = False, dtype_q: torch.dtype | None = None, dtype_kv: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        require_plain_decode(num_heads_per_head_k, num_heads_k, int(seqlens_qo_indptr.diff().max()))
        if topk >= 0:
            raise Unsupported("aiter's sparse decode does not run here")
        if kv_granularity.bit_count() != 1 or page_size.bit_count() != 1:
            raise RuntimeError("get_mla_metadata_v1 needs powers of 2 for kv_granularity and page_size")
        bounds, most = list(itertools.pairwise(seqlens_kv_indptr.tolist())), max_split_per_batch
        if not most or (most < 0 and intra_batch_mode and not fast_mode):
            raise Unsupported(f"aiter's plan is undefined with max_split_per_batch={most}")

        self._assembly.stand_in_plans.pop(work_info_set.data_ptr(), None)
        if not (fast_mode or intra_batch_mode):  # for a model, any right plan will do in place of this scheduler's
            self._assembly.stand_in_plans[work_info_set.data_ptr()] = kv_granularity, most
        if fast_mode or not intra_batch_mode:
            workgroups = self._across_the_batch(bounds, kv_granularity, most, page_size, kv_last_page_lens.tolist())
            pieces = [piece for workgroup in workgroups for piece in workgroup]
            counts, merged = list(map(len, workgroups)), [piece for piece in pieces if piece.row != NOT_SPLIT]
        else:
            merged = pieces = self._within_sequences(bounds, kv_granularity, most)
            counts = [len(range(cu, len(pieces), self._cus)) for cu in range(self._cus)]

        sequences = [piece.sequence for piece in merged]
        parts = [sequences.count(sequence) for sequence in range(max(len(bounds), len(reduce_indptr) - 1))]
        _write(work_info_set, "work_info_set", [value for piece in pieces for value in piece])
        _write(work_indptr, "work_indptr", [0, *itertools.accumulate(counts)])
        _write(reduce_indptr, "reduce_indptr", [0, *itertools.accumulate(parts)])
        _write(reduce_final_map, "reduce_final_map", [n + end for n in range(len(bounds)) for end in (0, 1)])
        _write(reduce_partial_map, "reduce_partial_map", [piece.row for piece in merged])
        _write(work_metadata_ptrs, "the metadata", [work_indptr.data_ptr(), work_info_set.data_ptr()], torch.int64)

    def _across_the_batch(
        self, bounds: Sequence[tuple[int, int]], block: int, most: int, page_size: int, last_page_lengths: list[int]
    ) -> list[list[KvPiece]]:
        """`fast_mode`: each workgroup in turn takes an equal load, and starting a piece counts as some blocks."""
        overhead = ceil_div(16, page_size)
        total = sum(ceil_div(end - start, block) + overhead for start, end in bounds)
        load = ceil_div(total, self._cus if most < 0 else min(self._cus, most * len(bounds))) + overhead
        workgroups: list[list[KvPiece]] = [[] for _ in range(self._cus)]
        cu, room, rows = 0, load, itertools.count()
        for sequence, (start, end) in enumerate(bounds):
            first = start
            while first < end and cu < self._cus:
                blocks = min(ceil_div(end - first, block), room - overhead)
                last = min(end, first + max(blocks, 0) * block)
                if last > first:
                    rest = end - last
                    if rest and page_size > 1:
                        rest = (rest - 1) * page_size + last_page_lengths[sequence]
                    row = NOT_SPLIT if (first, last) == (start, end) else next(rows)
                    workgroups[cu].append(KvPiece(sequence, row, sequence, sequence + 1, first, last, rest))
                cu, room = (cu, room - blocks - overhead) if last == end else (cu + 1, load)
                first = last
        return workgroups

    def _within_sequences(self, bounds: Sequence[tuple[int, int]], block: int, most: int) -> list[KvPiece]:
        """`intra_batch_mode`: each sequence is cut by itself."""
        pieces: list[KvPiece] = []
        for sequence, (start, end) in enumerate(bounds):
            pages = max(end - start, 1)
            # With no split at all aiter divides by zero, which on this GPU leaves the sequence whole.
            splits = max(1, min(pages // _LEAST_PAGES, ceil_div(self._cus, len(bounds)), most))
            share, end = ceil_div(ceil_div(pages, block), splits) * block, start + pages
            firsts = [start, *range(start + share, end - _SHORT_TAIL, share)]
            for first, last in itertools.pairwise([*firsts, end]):
                row = len(pieces) if len(firsts) > 1 else NOT_SPLIT
                pieces.append(KvPiece(sequence, row, sequence, sequence + 1, first, last, end - last))
        return pieces


def _write(buffer: Tensor, name: str, values: list[int], dtype: torch.dtype = torch.int32) -> None:
    memory_of(buffer, name, len(values), dtype=dtype).copy_(torch.tensor(values, dtype=dtype))
