"""The spaces of aiter's kernels, held to its real source where AUTOTUNE_TEST_AITER lists checkouts, between colons."""

import csv
import itertools
import json
from pathlib import Path

import pytest
from support import cli_json, probe, put_winner, use_aiter, with_aiter

from autotune import get_best_config
from autotune.core.devices import MI355X
from autotune.kernels.aiter_names import asm_symbol
from autotune.spaces.aiter_files import CONFIGS_FOLDER, FAMILIES
from autotune.spaces.aiter_gemm import A4W4_SPACE, A16WFP4_SPACE, ASM_TILES, a4w4_seeds, why_tile_is_wrong
from autotune.tasks import mla
from autotune.tasks.mxfp4 import TESTED, TIMED, task

ASKED = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 128,
    "BLOCK_SIZE_K": 512,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 1,
    "waves_per_eu": 2,
    "matrix_instr_nonkdim": 16,
    "cache_modifier": ".cg",
    "NUM_KSPLIT": 7,
}


def splits_that_run(k, block_k, splits):
    config = ASKED | {"BLOCK_SIZE_K": block_k, "NUM_KSPLIT": splits}
    return A16WFP4_SPACE.what_runs(config, task.shape((16, 64, k)))["NUM_KSPLIT"]


@pytest.mark.parametrize(
    ("k", "asked", "ran"),
    [(7168, 3, 1), (7168, 4, 2), (7168, 8, 7), (7168, 16, 14), (2048, 3, 2), (2048, 7, 4), (1536, 4, 3), (512, 8, 1)],
)
def test_split_counts_are_rewritten_as_aiter_does(k, asked, ran):
    assert splits_that_run(k, 512, asked) == ran


def test_configs_that_run_the_same_have_one_identity():
    shape = task.shape("16,2112,7168")
    changes = [{}, {"NUM_KSPLIT": 8}, {"GROUP_SIZE_M": 4}, {"NUM_KSPLIT": 14}]
    identities = [A16WFP4_SPACE.identity(ASKED | change, shape) for change in changes]
    assert identities[0] == identities[1] == identities[2] != identities[3]
    assert A4W4_SPACE.what_runs({"tile": "32x128", "log2_k_split": 2}, shape)["log2_k_split"] == 0
    space = mla.task.variant("aiter_fp8_persistent").space_for(MI355X)
    asked = {"scheduler": "intra_batch", "num_splits": 16, "kv_granularity": 16}
    sizes = [(32, 8192), (64, 8192), (4, 1024)]
    assert [space.what_runs(asked, mla.task.shape(size))["num_splits"] for size in sizes] == [8, 4, 5]


@pytest.mark.slow
@with_aiter
def test_our_rule_for_splits_is_aiters(checkout):
    cases = list(itertools.product(range(1024, 16384 + 1, 1024), (256, 512, 1024), range(2, 17)))
    assert probe(checkout, ["split_counts", cases]) == [list(itertools.starmap(splits_that_run, cases))]


@pytest.mark.slow
@with_aiter
def test_the_constants_that_reach_the_compiler(checkout):
    cases = [
        ("aiter_a16wfp4", "16,2112,7168", {}, {"grid": 119, "launches": 2}),
        ("aiter_a16wfp4", "4,2112,7168", {"BLOCK_SIZE_M": 4, "NUM_KSPLIT": 16}, {"NUM_KSPLIT": 14, "grid": 238}),
        (
            "aiter_a16wfp4",
            "4,2880,512",
            {"BLOCK_SIZE_K": 1024, "BLOCK_SIZE_N": 16, "cache_modifier": None},
            {"BLOCK_SIZE_K": 512, "BLOCK_SIZE_N": 32, "NUM_KSPLIT": 1, "launches": 1},
        ),
        ("aiter_a16wfp4_plain", "4,70,1536", {"BLOCK_SIZE_N": 16, "NUM_KSPLIT": 4}, {"NUM_KSPLIT": 3, "grid": 15}),
        ("aiter_afp4wfp4_plain", "4,70,128", {}, {"BLOCK_SIZE_K": 128, "NUM_KSPLIT": 1, "launches": 2}),
        ("aiter_afp4wfp4", "16,2112,7168", {"NUM_KSPLIT": 1}, {"grid": 17, "launches": 2}),
        ("aiter_afp4wfp4", "64,7168,2048", {"BLOCK_SIZE_M": 32, "NUM_KSPLIT": 1}, {"grid": 112, "launches": 2}),
    ]
    results = probe(checkout, *(["gemm_constants", name, size, ASKED | asked] for name, size, asked, _ in cases))
    for (name, size, asked, expected), found in zip(cases, results, strict=True):
        assert (ASKED | asked | expected).items() <= found.items()
        assert task.variant(name).space.what_runs(ASKED | asked, task.shape(size)).items() <= found.items()


@pytest.mark.slow
@with_aiter
def test_the_default_is_aiters_own(checkout, monkeypatch):
    use_aiter(monkeypatch, checkout)
    modules = [family.function.removesuffix("_preshuffle") for family in FAMILIES]
    requests = (
        ["own_configs", m, TIMED + TESTED, None, m != f.function] for m, f in zip(modules, FAMILIES, strict=True)
    )
    for family, theirs in zip(FAMILIES, probe(checkout, *requests), strict=True):
        space = task.variant(family.variant).space
        for shape, config in zip(map(task.shape, TIMED + TESTED), theirs, strict=True):
            config = {key: config[key] for key in ASKED}
            assert space.default_config(shape) == (space.fit(config, shape) or config | {"NUM_KSPLIT": 1})


@with_aiter
def test_the_assembly_tiles_are_aiters(checkout):
    with Path(checkout, "hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4.csv").open() as file:
        kernels = {f"{r['tile_M']}x{r['tile_N']}": r for r in csv.DictReader(file) if r["bpreshuffle"] == "1"}
    assert {tile: asm_symbol(tile) for tile in ASM_TILES} == {tile: row["knl_name"] for tile, row in kernels.items()}
    splitting = {t for t in ASM_TILES if A4W4_SPACE.what_runs({"tile": t, "log2_k_split": 1}, None)["log2_k_split"]}
    assert splitting == {tile for tile, row in kernels.items() if row["splitK"] == "1"}


@pytest.mark.slow
@with_aiter
def test_calls_that_need_the_device_fit_aiters_signatures(checkout):
    auto, by_ck = probe(
        checkout,
        ["device_only_call", "gemm_a4w4", "4,2880,512", {"tile": "auto", "log2_k_split": 0}],
        ["device_only_call", "gemm_a4w4_blockscale", "4,2880,512", {"tile": "a4w4_blockscale_x", "log2_k_split": 0}],
    )
    assert (auto["A"], auto["A_scale"]) == (["torch.float4_e2m1fn_x2", 4, 256], ["torch.float8_e8m0fnu", 256, 16])
    assert by_ck["Out"] == ["torch.bfloat16", 32, 2880]


@pytest.mark.parametrize("tile", ["128x512", "192x256", "224x256", "256x256"])
def test_a_tile_is_neither_tried_nor_lent_where_it_is_wrong(tile):
    put_winner("mxfp4", "512,3072,512", "aiter_a4w4", device="mi355x", tile=tile)
    right, wrong = (
        get_best_config("mxfp4", (512, n, 512), device="mi355x", variant="aiter_a4w4") for n in (3584, 2880)
    )
    assert (right["tile"], right.match, wrong.match) == (tile, "nearest", "default")
    shape = task.shape("512,2880,512")
    assert tile not in {config["tile"] for config in [wrong, *A4W4_SPACE.configs(shape), *a4w4_seeds(shape)]}
    assert why_tile_is_wrong(tile, shape).endswith("does not divide N, and N is 2880")


@pytest.mark.parametrize("size", [(8, 144, 512), (8, 128, 384)])
def test_no_assembly_tile_suits_a_shape_whose_scales_are_padded(size):
    assert A4W4_SPACE.default_config(task.shape(size)) is None


@pytest.mark.parametrize(
    ("size", "first"),
    [
        ((4, 2880, 512), "32x128"),  # one round, so the smallest tile
        ((256, 7168, 2048), "64x128"),  # 32x128 would take a second round
        ((4096, 4096, 4096), "256x256"),
        ((4096, 4096 - 128, 4096), "128x256"),  # 256x256 is wrong here, so two rounds
    ],
)
def test_the_search_starts_from_the_prior(size, first):
    shape = task.shape(size)
    assert A4W4_SPACE.default_config(shape) == {"tile": first, "log2_k_split": 0}
    assert [seed["tile"] for seed in task.variant("aiter_a4w4").seeds(shape)][:2] == ["auto", first]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_layout_is_that_of_the_checkout_at_hand(family, tmp_path, monkeypatch):
    def put_default(configs, nested):
        (configs / family.path(nested, None)).parent.mkdir(parents=True, exist_ok=True)
        (configs / family.path(nested, None)).write_text(json.dumps({"any": ASKED | {"num_stages": 1 + nested}}))

    destination, installed = tmp_path / "out", tmp_path / "aiter" / CONFIGS_FOLDER
    assert family.nested_at_hand(destination) is None
    use_aiter(monkeypatch, str(tmp_path))
    for nested in (False, True):
        put_default(installed, nested)
        assert family.nested_at_hand(destination) is nested
        assert task.variant(family.variant).space.default_config(task.shape("16,2112,7168"))["num_stages"] == 1 + nested
    put_default(destination, nested=False)
    assert family.nested_at_hand(destination) is False


@pytest.mark.slow
@with_aiter
def test_screening_aiters_variants(checkout, monkeypatch):
    use_aiter(monkeypatch, checkout)
    options = ["--variant", "aiter_a16wfp4", "--variant", "aiter_afp4wfp4", "--trials", 4, "--no-run"]
    rows = cli_json("screen", "--task", "mxfp4", "--shape", "16,2112,7168", *options)
    assert all(row["status"] == "ok" and row["registers"] > 0 for row in rows[:2])
    assert {row["status"] for row in rows} <= {"ok", "compile_failed"}
