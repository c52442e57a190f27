"""aiter's MLA decode: the assembly that attends to each piece of a sequence, and the merge of the pieces."""

import itertools
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from autotune.emulator.errors import Fault, Unsupported
from autotune.leaderboard.aiter_cpu.assembly import AssemblyCalls, memory_of
from autotune.leaderboard.aiter_cpu.plans import HEADS, NOT_SPLIT, KvPiece, require_plain_decode
from autotune.spaces.launch import ceil_div

_VALUE_COLUMNS = 512
_LEAST_SPLIT = 64  # aiter's merge takes a split to be this long, and reads no more of them than the length then needs
_TURN = 1  # the kernels reuse LDS with no barrier, and count on their waves keeping pace
_TYPES = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "fp8"}


@dataclass
class _Stage1:
    """A call of `mla_decode_stage1_asm_fwd`, under aiter's names."""

    Q: Tensor
    KV: Tensor
    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_page_indices: Tensor
    kv_last_page_lens: Tensor
    num_kv_splits_indptr: Tensor | None
    work_meta_data: Tensor | None
    work_indptr: Tensor
    work_info_set: Tensor
    max_seqlen_q: int
    page_size: int
    nhead_kv: int
    softmax_scale: float
    splitData: Tensor
    splitLse: Tensor
    output: Tensor
    q_scale: Tensor | None = None
    kv_scale: Tensor | None = None

    @property
    def is_persistent(self) -> bool:
        return self.num_kv_splits_indptr is None

    @cached_property
    def pieces(self) -> list[KvPiece]:
        """Without a plan, they are the model's own: the kernel shares a sequence out in another way."""
        if self.num_kv_splits_indptr is None:
            count = int(self.work_indptr[-1])
            return [KvPiece(*row) for row in memory_of(self.work_info_set, "work_info_set", count, 8).tolist()]
        pieces, splits = [], self.num_kv_splits_indptr.diff().tolist()
        for sequence, (start, end) in enumerate(itertools.pairwise(self.kv_indptr.tolist()[: len(self.qo_indptr)])):
            if sequence >= len(splits) or not 0 < splits[sequence] <= self.splitData.shape[1]:
                raise Fault("num_kv_splits_indptr does not fit the buffer of partial results")
            share = ceil_div(end - start, splits[sequence] * _LEAST_SPLIT) * _LEAST_SPLIT
            for split in range(splits[sequence]):
                first, last = (min(end, start + n * share) for n in (split, split + 1))
                row = sequence * self.splitData.shape[1] + split
                pieces.append(KvPiece(sequence, row, sequence, sequence + 1, first, last, end - last))
        return pieces

    @cached_property
    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        """The partial results, their log-sum-exp and the output. Each must hold every piece, sampled or not."""
        rows = 1 + max(piece.row for piece in self.pieces)
        is_final = not self.is_persistent and self.splitData.shape[1] == 1 and self.Q.dtype != torch.bfloat16
        dtype = torch.bfloat16 if is_final else torch.float32
        return (
            memory_of(self.splitData, "the partial results", rows, HEADS, _VALUE_COLUMNS, dtype=dtype),
            memory_of(self.splitLse, "the partial log-sum-exp", rows, HEADS, dtype=torch.float32),
            memory_of(self.output, "the output", len(self.qo_indptr) - 1, HEADS, _VALUE_COLUMNS, dtype=torch.bfloat16),
        )

    def written_by(self, piece: KvPiece) -> list[Tensor]:
        partials, lse, output = self.results
        return [output[piece.first_query]] if piece.row == NOT_SPLIT else [partials[piece.row], lse[piece.row]]

    def keys(self, piece: KvPiece) -> Tensor:
        """As bytes. Whatever the size of a page, these kernels read only its first token."""
        pages = memory_of(self.kv_page_indices, "kv_indices", piece.last)[piece.first :].long()
        if len(pages) and not 0 <= int(pages.min()) <= int(pages.max()) < len(self.KV):
            raise Fault(f"kv_indices names page {int(pages.max())} of a cache that has {len(self.KV)}")
        return self.KV.view(torch.uint8)[pages, 0, 0]

    def model(self, piece: KvPiece) -> None:
        keys, query = self.keys(piece).view(self.KV.dtype).float(), self.Q[piece.first_query].float()
        for values, given, scale in ((keys, self.KV, self.kv_scale), (query, self.Q, self.q_scale)):
            if given.dtype != torch.bfloat16 and scale is not None:
                values *= scale.flatten()[0]
        scores = query @ keys.T * self.softmax_scale
        answers = scores.softmax(1) @ keys[:, :_VALUE_COLUMNS], scores.logsumexp(1)
        for place, answer in zip(self.written_by(piece), answers, strict=False):
            place.copy_(answer)


class CompiledDecode:
    def __init__(self, assembly: AssemblyCalls) -> None:
        self._assembly = assembly

    def mla_decode_stage1_asm_fwd(self, *args: Any, **kwargs: Any) -> None:
        call, assembly = _bound(args, kwargs), self._assembly
        require_plain_decode(call.Q.shape[1], call.nhead_kv, call.max_seqlen_q)
        if not {call.Q.dtype, call.KV.dtype} <= _TYPES.keys():
            raise Unsupported(f"aiter's decode does not run here on {call.Q.dtype} and {call.KV.dtype}")
        if not call.Q.is_contiguous() or call.Q.shape[2] != call.KV.shape[3]:
            raise RuntimeError("mla_decode_stage1_asm_fwd needs a contiguous Q whose rows are as long as KV's")
        kernel = self._kernel_for(call)
        if not assembly.is_on:
            return
        stand_in = call.is_persistent and assembly.stand_in_plans.get(call.work_info_set.data_ptr())
        indices = call.qo_indptr, call.kv_indptr, call.kv_page_indices, call.kv_last_page_lens
        plan = stand_in, tuple(call.pieces), _digest(*indices, *[call.work_indptr] * call.is_persistent)
        is_new = assembly.is_new(
            "mla_decode_stage1_asm_fwd", *(getattr(call, each.name) for each in fields(call)), plan
        )
        windows = self._windows(len(call.qo_indptr) - 1)
        if not is_new:
            for piece in (piece for window in windows for piece in call.pieces if piece.sequence in window):
                call.model(piece)
            return

        assembly.require_kernels()
        if stand_in:
            raise Unsupported("it changes a decode whose plan is neither fast_mode nor intra_batch_mode")
        seconds = 0.0
        for position, window in enumerate(dict.fromkeys([windows[-1], *windows])):
            started = time.monotonic()
            if position > 1 and started + 2 * seconds > assembly.deadline and window in assembly.sample.windows:
                assembly.sample.windows.remove(window)
                continue
            self._emulate_once(call, kernel, [piece for piece in call.pieces if piece.sequence in window], plan)
            seconds = max(seconds, time.monotonic() - started)

    def _windows(self, batch: int) -> list[range]:
        sample = self._assembly.sample
        if sample.windows and sample.size != batch:
            raise Unsupported(f"it gives aiter's decode {batch} sequences, where the problem has {sample.size}")
        return list(sample.windows) or [range(batch)]

    def _kernel_for(self, call: _Stage1) -> dict[str, str]:
        """Its row of aiter's table, or an empty one if that is not at hand."""
        rows = self._assembly.table("mla")
        wanted = {"qType": _TYPES[call.Q.dtype], "kvType": _TYPES[call.KV.dtype], "Gqa": HEADS, "qSeqLen": 1}
        wanted |= {"ps": int(call.is_persistent), "prefill": 0, "lse": 0, "cprr": 0}
        if call.is_persistent and call.Q.dtype == torch.bfloat16:
            is_wide = call.KV.dtype == torch.bfloat16 and rows and "lse" in rows[0]  # the newer commit's choice
            wanted |= {"Gqa": 64} if is_wide else {"qSeqLen": 4}
        fitting = [row for row in rows if all(row.get(key, "0") == str(value) for key, value in wanted.items())]
        if rows and not fitting:
            raise RuntimeError(f"aiter has no decode kernel for {wanted}")
        return fitting[0] if fitting else {}

    def _emulate_once(self, call: _Stage1, kernel: dict[str, str], pieces: list[KvPiece], plan: Any) -> None:
        scales = [scale for scale in (call.q_scale, call.kv_scale) if scale is not None]
        data = _digest(call.Q, *scales, *map(call.keys, pieces))
        key = kernel["co_name"], plan, tuple(pieces), call.page_size, call.softmax_scale, data
        places = [place for piece in pieces for place in call.written_by(piece)]
        if key not in self._assembly.results:
            self._emulate(call, kernel, pieces)
            self._assembly.results[key] = [place.clone() for place in places]
        for place, result in zip(places, self._assembly.results[key], strict=True):
            place.copy_(result)

    def _emulate(self, call: _Stage1, kernel: dict[str, str], pieces: list[KvPiece]) -> None:
        splits, plan = call.splitData.shape[1], call.num_kv_splits_indptr
        pointed_to: list[Tensor] = []
        if call.is_persistent:
            # Each workgroup keeps just the wanted pieces of its own.
            before = [0, *itertools.accumulate(piece in pieces for piece in call.pieces)]
            starts = [before[start] for start in call.work_indptr.tolist()]
            pointed_to = [torch.tensor(values, dtype=torch.int32) for values in (starts, pieces)]
            plan = torch.tensor([tensor.data_ptr() for tensor in pointed_to])
            grid = len(starts) - 1, 1, 1
            workgroups = [(x, 0, 0) for x in range(grid[0]) if starts[x] < starts[x + 1]]
        else:
            grid = 1, len(call.qo_indptr) - 1, splits
            workgroups = [(0, y, z) for y in sorted({piece.sequence for piece in pieces}) for z in range(splits)]
        # The two supported commits differ here, and only the newer one has kernels that write `lse`.
        output, not_split = (None, splits == 1) if "lse" in kernel and not call.is_persistent else (call.output, splits)
        arguments: list[Any] = [call.splitData, call.splitLse, call.Q, call.KV, call.kv_indptr, call.kv_page_indices]
        arguments += [call.kv_last_page_lens, float(call.softmax_scale), HEADS, splits]
        arguments += [each.stride(0) * each.itemsize for each in (call.Q, call.KV)] + [call.page_size.bit_length() - 1]
        arguments += [call.qo_indptr, plan, output, call.q_scale, call.kv_scale, not_split, None, None, 1, 0]
        machine = self._assembly.machine(turn=_TURN)
        self._assembly.launch(machine, f"mla/{kernel['co_name']}", grid, arguments, pointed_to, workgroups)

    def mla_reduce_v1(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("num_kv_splits", None)  # only the newer commit takes it
        self._reduce(*(each for n, each in enumerate(args) if n != 6 or not isinstance(each, int)), **kwargs)

    def _reduce(
        self, partial_output: Tensor, partial_lse: Tensor, reduce_indptr: Tensor, reduce_final_map: Tensor | None,
        reduce_partial_map: Tensor, max_seqlen_q: int, final_output: Tensor, final_lse: Tensor | None = None,
    ) -> None:  # fmt: skip
        require_plain_decode(partial_output.shape[-2], 1, max_seqlen_q)
        if not self._assembly.is_on:
            return
        bounds, windows = reduce_indptr.tolist(), self._windows(len(final_output))
        rows = memory_of(reduce_partial_map, "reduce_partial_map", max(bounds)).long()
        count = 1 + max(rows.tolist(), default=0)
        for tile, (first, last) in enumerate(itertools.pairwise(bounds)):
            if last - first < 2:  # the assembly has written a whole sequence to the output
                continue
            partials = memory_of(partial_output, "the partial results", count, HEADS, final_output.shape[-1])
            lse = memory_of(partial_lse, "the partial log-sum-exp", count, HEADS, 1)[rows[first:last]]
            sequence = tile if reduce_final_map is None else int(reduce_final_map.flatten()[2 * tile])
            if any(sequence in window for window in windows):
                final_output[sequence] = (partials[rows[first:last]] * lse.softmax(0)).sum(0)
                if final_lse is not None:
                    final_lse[sequence] = lse.logsumexp(0).flatten()

    def mla_decode_fwd(
        self, q: Tensor, kv_buffer: Tensor, o: Tensor, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor,
        kv_last_page_lens: Tensor, max_seqlen_q: int, page_size: int = 1, nhead_kv: int = 1,
        sm_scale: float | None = None, logit_cap: float = 0.0, num_kv_splits: int | None = None,
        num_kv_splits_indptr: Tensor | None = None, work_meta_data: Tensor | None = None, work_indptr: Any = None,
        work_info_set: Any = None, reduce_indptr: Any = None, reduce_final_map: Any = None,
        reduce_partial_map: Any = None, q_scale: Tensor | None = None, kv_scale: Tensor | None = None,
        intra_batch_mode: bool = False, return_logits: bool = False, return_lse: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Where aiter's own is not at hand. With no plan, each sequence is one piece."""
        if work_meta_data is None and self._assembly.is_new("mla_decode_fwd", num_kv_splits, num_kv_splits_indptr):
            self._assembly.require_kernels()
        whole = torch.arange(len(qo_indptr), dtype=torch.int32, device=q.device) if work_meta_data is None else None
        rows = len(o) if work_meta_data is None else len(reduce_partial_map)
        dtype = torch.bfloat16 if work_meta_data is None and q.dtype != torch.bfloat16 else torch.float32
        partials = torch.empty((rows, 1, *o.shape[1:]), dtype=dtype, device=q.device)
        lse = torch.empty((rows, 1, o.shape[1], 1), dtype=torch.float32, device=q.device)
        self.mla_decode_stage1_asm_fwd(
            q, kv_buffer, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, whole, work_meta_data, work_indptr,
            work_info_set, max_seqlen_q, page_size, nhead_kv, sm_scale or q.shape[-1] ** -0.5, partials, lse, o,
            q_scale, kv_scale,
        )  # fmt: skip
        if work_meta_data is None:
            o.copy_(partials[:, 0])
        else:
            self._reduce(partials, lse, reduce_indptr, reduce_final_map, reduce_partial_map, max_seqlen_q, o)
        return partials, lse


_BEFORE_THE_SCALES = 17
_NEWER_OPTIONS = (
    "g_kv_indptr",
    "cp_world_size",
    "cp_rank",
    "valid_split_count",
    "use_valid_split_count_reduce",
    "causal",
)


def _bound(args: Sequence[Any], kwargs: dict[str, Any]) -> _Stage1:
    """The newer commit takes `lse` before the scales, and after them options that one GPU's plain decode ignores."""
    first, rest = args[:_BEFORE_THE_SCALES], list(args[_BEFORE_THE_SCALES:])
    lse = rest.pop(0) if len(rest) > 2 or (rest and "q_scale" in kwargs) else kwargs.get("lse")
    if lse is not None:
        raise Unsupported("aiter's decode does not write a final log-sum-exp here")
    named = {name: value for name, value in kwargs.items() if name not in ("lse", *_NEWER_OPTIONS)}
    return _Stage1(*first, *rest[:2], **named)


def _digest(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().data) for tensor in tensors)
