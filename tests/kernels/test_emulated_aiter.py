"""aiter's Triton and assembly kernels on the emulator, through our variants, for each of AUTOTUNE_TEST_AITER."""

from dataclasses import replace

import pytest
from gfx950.aiter_ops import mounted_process
from gfx950.cases import Case
from gfx950.choosing import shipped_cases, with_random_config
from gfx950.marks import needs_emulator
from support import use_aiter, with_aiter

from autotune.core.devices import MI355X
from autotune.spaces.aiter_files import FAMILIES
from autotune.spaces.aiter_gemm import ASM_TILES
from autotune.tasks import mla, mxfp4

pytestmark = [needs_emulator, with_aiter]


@pytest.fixture(scope="module")
def processes():
    started = {}
    yield started
    for process in started.values():
        process.shutdown()


@pytest.fixture
def emulate(checkout, processes, monkeypatch):
    use_aiter(monkeypatch, checkout)
    if checkout not in processes:
        processes[checkout] = mounted_process(checkout)
    return lambda case: processes[checkout].submit(case.run).result()


def is_legal(case):
    space, shape = mxfp4.task.variant(case.variant).space_for(MI355X), mxfp4.task.shape(case.size)
    return space.fit({**(space.default_config(shape) or {}), **case.changes}, shape) is not None


@pytest.mark.slow
@pytest.mark.parametrize("size", [(5, 96, 1536), (40, 80, 1024)])
@pytest.mark.parametrize("variant", [family.variant for family in FAMILIES])
def test_triton_gemms(emulate, variant, size):
    case = with_random_config(Case("mxfp4", variant, size, {"BLOCK_SIZE_N": 64}), f"{variant}{size}")
    assert not emulate(case).failure, case


@pytest.mark.slow
@pytest.mark.parametrize("variant", [family.variant for family in FAMILIES])
def test_a_split_is_legal_just_where_it_is_right(emulate, variant):
    case = Case("mxfp4", variant, (8, 64, 1024), {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 256, "NUM_KSPLIT": 2})
    assert is_legal(case) == (not emulate(case).failure)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["aiter_a16wfp4_plain", "aiter_afp4wfp4_plain"])
def test_the_plain_gemms_take_any_n_and_a_k_of_three_small_tiles(emulate, variant):
    assert not emulate(Case("mxfp4", variant, (3, 45, 384))).failure


@pytest.mark.slow
@pytest.mark.parametrize("tile", ASM_TILES)
def test_an_assembly_tile_is_legal_just_where_it_is_right(emulate, tile):
    case = Case("mxfp4", "aiter_a4w4", (40, 160, 768), {"tile": tile})
    assert is_legal(case) == (not emulate(case).failure)
    if not is_legal(case):
        assert not emulate(replace(case, size=(40, 512, 768))).failure


@pytest.mark.slow
@pytest.mark.parametrize("size", [(8, 144, 512), (8, 128, 384)])
def test_the_assembly_is_wrong_where_the_scales_are_padded(emulate, size):
    case = Case("mxfp4", "aiter_a4w4", size, {"tile": "32x128", "log2_k_split": 0})
    assert emulate(case).failure
    assert not is_legal(case)


@pytest.mark.slow
@pytest.mark.parametrize("tile", ["256x256", "128x512"])
def test_the_assembly_splits_k(emulate, tile):
    assert not emulate(Case("mxfp4", "aiter_a4w4", (40, 512, 1024), {"tile": tile, "log2_k_split": 1})).failure


@pytest.mark.slow
@pytest.mark.parametrize("splits", [None, 1, 2])
def test_the_fp8_decode_on_unequal_lengths(emulate, splits):
    case = Case("mla", "aiter_fp8", (2, 200), {"num_splits": splits})
    starts = mla.task.check_inputs[-1](mla.task.shape(case.size), "cpu", case.seed)[3]
    assert 64 < starts.diff().min() <= 128  # one split for aiter's newer kernel, but two for its merge
    outcome = emulate(case)
    assert not outcome.failure
    assert ("_merge_written_kernel" in outcome.kernels) == (splits != 1)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["fast", "intra_batch", "balanced"])
def test_the_persistent_fp8_decode(emulate, scheduler):
    changes = {"scheduler": scheduler, "num_splits": 1 if scheduler == "balanced" else 3, "kv_granularity": 32}
    outcome = emulate(Case("mla", "aiter_fp8_persistent", (2, 500), changes))
    assert not outcome.failure
    assert outcome.kernels == ["_ZN5aiter36mla_a8w8_qh16_qseqlen1_gqaratio16_psE"]


@pytest.mark.slow
def test_every_shipped_config(emulate, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    cases = shipped_cases()
    assert len(cases) > 50
    assert {repr(case): failure for case in cases if (failure := emulate(case).failure)} == {}
