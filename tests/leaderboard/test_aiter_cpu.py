"""aiter's compiled functions on the CPU: the models, the plans, and what is left to the emulator."""

import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gfx950.aiter_plans import plan_intra_batch
from gfx950.marks import needs_emulator, needs_hip_compiler
from support import python, with_aiter

from autotune.emulator.driver import emulating
from autotune.emulator.errors import Fault, Unsupported
from autotune.emulator.machine import Machine
from autotune.kernels.aiter_names import asm_symbol
from autotune.kernels.mxfp4_format import dequantise_mxfp4, quantise_mxfp4, shuffle_scales, shuffle_weights
from autotune.launches.standin.sample import Sample
from autotune.leaderboard.aiter_cpu.assembly import AssemblyCalls
from autotune.leaderboard.aiter_cpu.decode import CompiledDecode
from autotune.leaderboard.aiter_cpu.gemm import CompiledGemms
from autotune.leaderboard.aiter_cpu.plans import DecodePlanner
from autotune.leaderboard.aiter_cpu.quant import per_1x32_f4_quant_hip

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
PLAN = "work_metadata_ptrs work_indptr work_info_set reduce_indptr reduce_final_map reduce_partial_map"


def started(checkout=None, known=None, size=0, windows=(), seconds=math.inf):
    assembly = AssemblyCalls(checkout and Path(checkout, "hsa/gfx950"))
    assembly.start(Sample(0, size, list(windows)), time.monotonic() + seconds, known)
    return assembly


def error(found, right):
    return float((found.float() - right.float()).norm() / right.float().norm())


def gemm(assembly, tile="32x128", n=512, rows=32):
    """The result and the right answer."""
    torch.manual_seed(0)
    a, b = quantise_mxfp4(torch.randn(5, 256)), quantise_mxfp4(torch.randn(n, 256))
    out, scales = torch.full((rows, n), torch.nan, dtype=BF16), (shuffle_scales(a[1]), shuffle_scales(b[1]))
    CompiledGemms(assembly).gemm_a4w4_asm(a[0], shuffle_weights(b[0]), *scales, out, asm_symbol(tile))
    return out[:5], dequantise_mxfp4(*a) @ dequantise_mxfp4(*b).T


def planned(assembly, starts, splits, sized_for=None, block=16, page=1, fast=False):
    planner, batch = DecodePlanner(assembly, 256), len(starts) - 1
    modes = {"fast_mode": fast, "intra_batch_mode": not fast}
    sizes = planner.get_mla_metadata_info_v1(batch, 1, 16, FP8, FP8, False, num_kv_splits=sized_for or splits, **modes)
    plan = {name: torch.zeros(size, dtype=dtype) for name, (size, dtype) in zip(PLAN.split(), sizes, strict=True)}
    options = {"page_size": page, "kv_granularity": block, "max_split_per_batch": splits, **modes}
    planner.get_mla_metadata_v1(
        torch.arange(batch + 1), starts, torch.full((batch,), page), 16, 1, True, **plan, **options
    )
    return plan


def decode(assembly, length=400, splits=2, page=1, query=FP8, **options):
    """Of three sequences: the result, and attention over the first token of each page."""
    torch.manual_seed(0)
    q, kv = torch.randn(3, 16, 576).to(query), torch.randn(3 * length, page, 1, 576).to(FP8)
    queries, pages, scale = torch.arange(4).int(), torch.arange(3 * length).int(), torch.tensor([0.5])
    plan = planned(assembly, queries * length, splits, page=page, **options)
    out = torch.full((3, 16, 512), torch.nan, dtype=BF16)
    CompiledDecode(assembly).mla_decode_fwd(
        q, kv, out, queries, queries * length, pages, torch.full((3,), page).int(), 1, page,
        work_meta_data=plan.pop("work_metadata_ptrs"), q_scale=torch.ones(1), kv_scale=scale, **plan,
    )  # fmt: skip
    keys = kv[:, 0].float().view(3, length, 576) * scale
    return out, (q.float() @ keys.mT / 24).softmax(2) @ keys[..., :512]


def test_the_gemms_model_writes_only_the_windows():
    out, right = gemm(started(size=512, windows=[range(480, 512)]))
    assert error(out[:, 480:], right[:, 480:]) < 0.005
    assert out[:, :480].isnan().all()


@pytest.mark.parametrize("fast", [False, True])
def test_the_decodes_model_writes_only_the_windows(fast):
    out, right = decode(started(size=3, windows=[range(1), range(2, 3)]), fast=fast)
    assert error(out[::2], right[::2]) < 0.005
    assert out[1].isnan().all()


def test_a_model_vouches_only_for_the_originals_calls():
    gemm(original := started())
    decode(original)
    gemm(same := started(known=original.calls))
    decode(same, splits=3, sized_for=2)  # too short for three, so the plan is the same
    for changed in (lambda: gemm(same, "64x128"), lambda: decode(same, splits=1), lambda: decode(same, block=64)):
        with pytest.raises(Unsupported, match="set AUTOTUNE_AITER"):
            changed()


def test_nothing_is_computed_between_runs():
    assembly = started(known=(), size=4, windows=[range(1)])
    assembly.is_on = False
    assert gemm(assembly)[0].isnan().all()
    assert decode(assembly)[0].isnan().all()


def test_a_buffer_that_is_too_small_is_a_fault():
    with pytest.raises(Fault, match="192 bytes of work_info_set, which has 96"):
        decode(started(), sized_for=1)
    with pytest.raises(Fault, match="of the output"):
        gemm(started(), rows=4)


def test_the_hip_quantiser_takes_the_next_scale_sooner_than_tritons():
    x = torch.tensor([[5.9, -1.0] * 16, [6.0, -1.0] * 16])
    packed, scales = (each.view(torch.uint8) for each in per_1x32_f4_quant_hip(x))
    assert scales.tolist() == [[127], [128]]
    assert torch.equal(dequantise_mxfp4(packed, scales), x.round())


@pytest.mark.slow
def test_a_refusal_is_kept_though_the_file_catches_it(tmp_path):
    code = f"""
import contextlib, pathlib
from autotune.core.devices import MI355X
from autotune.leaderboard.running_aiter import RunningAiter
running = RunningAiter(pathlib.Path({str(tmp_path)!r}), MI355X)
from aiter.fused_moe import fused_moe
with contextlib.suppress(Exception):
    fused_moe()
print(running.failure)"""
    assert python("-c", code).startswith("aiter's fused_moe does not run on the CPU")


@needs_emulator
@with_aiter
def test_a_changed_gemm_runs_the_tiles_of_the_windows(checkout):
    out, right = gemm(assembly := started(checkout, (), 512, [range(480, 512)]))
    assert assembly.emulated
    assert error(out[:, 384:], right[:, 384:]) < 0.005
    assert out[:, :384].isnan().all()
    edges = [*range(32), *range(256, 288)]
    out, right = gemm(started(checkout, (), 288, [range(32), range(256, 288)]), "256x256", n=288)
    assert error(out[:, edges], right[:, edges]) > 0.1  # its last tile spills into the next row


@needs_emulator
@with_aiter
@pytest.mark.parametrize(("query", "page"), [(FP8, 1), (FP8, 8), (BF16, 2)])
def test_a_changed_decode_runs_the_pieces_of_the_windows(checkout, query, page):
    out, right = decode(assembly := started(checkout, (), 3, [range(2, 3)]), 70, 8, page, query, fast=True, block=32)
    assert assembly.emulated
    assert error(out[2], right[2]) < 0.03
    assert out[:2].isnan().all()


@needs_emulator
@with_aiter
def test_the_middle_window_goes_when_time_is_short(checkout, monkeypatch):
    assembly = started(checkout, (), 3, [range(n, n + 1) for n in range(3)], seconds=1000)
    clock = iter(range(int(time.monotonic()), 1 << 62, 200))
    monkeypatch.setattr("autotune.leaderboard.aiter_cpu.decode.time", SimpleNamespace(monotonic=clock.__next__))
    out, right = decode(assembly, 20)
    assert assembly.sample.windows == [range(1), range(2, 3)]
    assert error(out[::2], right[::2]) < 0.03


@pytest.mark.slow
@needs_emulator
@needs_hip_compiler
@with_aiter
@pytest.mark.parametrize(
    ("lengths", "splits", "block"),
    [([1024] * 4, 32, 16), ([8192] * 64, 16, 64), ([1, 17, 128, 195, 500, 516], 2, 128), ([400] * 200, 8, 1)],
)
def test_the_plan_within_sequences_is_that_of_aiters_kernel(checkout, lengths, splits, block):
    starts = torch.tensor([0, *lengths]).cumsum(0).int()
    ours = planned(started(), starts, splits, block=block)
    theirs = {name: torch.zeros_like(buffer) for name, buffer in ours.items()}
    given = SimpleNamespace(**theirs, seqlens_kv_indptr=starts, max_split_per_batch=splits, kv_granularity=block)
    with emulating(Machine()):
        plan_intra_batch(Path(checkout), given)
    for name in PLAN.split()[1:]:
        assert torch.equal(ours[name], theirs[name]), name
