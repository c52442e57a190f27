"""Our kernels' gfx950 machine code, on the emulator. benchmarks/emulate.py is the longer sweep."""

import pytest
from gfx950.cases import Case
from gfx950.choosing import shipped_cases, with_random_config
from gfx950.marks import needs_emulator, needs_hip_compiler

pytestmark = needs_emulator
SCALED_16, SCALED_32 = "v_mfma_scale_f32_16x16x128_f8f6f4", "v_mfma_scale_f32_32x32x64_f8f6f4"

# A shape, the parameters that pick a path, and an instruction that shows it was taken. The rest are drawn at random.
GEMM_PATHS = {
    "one element": ((1, 1, 64), {"matrix_instr_nonkdim": 16, "WEIGHTS_LEFT": False}, SCALED_16),
    "split, ragged K": ((3, 70, 320), {"BLOCK_K": 128, "KSPLIT": 3, "WEIGHTS_LEFT": True}, "s_endpgm"),
    "grouped rows": ((83, 45, 576), {"BLOCK_M": 16, "BLOCK_K": 512, "KSPLIT": 2, "GROUP_SIZE_M": 4}, "s_endpgm"),
    "whole tiles": ((33, 96, 512), {"BLOCK_M": 32, "BLOCK_K": 256, "KSPLIT": 1, "matrix_instr_nonkdim": 32}, SCALED_32),
}
DECODE_PATHS = {
    "unsplit": ((2, 37), {"num_splits": 1, "BLOCK_N": 32, "KV_LEFT": True, "num_warps": 4}),
    "split": ((2, 50), {"num_splits": 4, "BLOCK_N": 16, "KV_LEFT": False, "num_warps": 4}),  # some get no tokens
}


def run(case):
    outcome = case.run()
    assert not outcome.failure, case
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize("path", GEMM_PATHS)
@pytest.mark.parametrize("variant", ["triton_fused", "triton_prequant", "triton_persistent"])
def test_gemm(variant, path):
    size, changes, instruction = GEMM_PATHS[path]
    case = with_random_config(Case("mxfp4", variant, size, changes), variant + path)
    outcome = run(case)
    assert instruction in outcome.instructions
    assert outcome.instructions & {SCALED_16, SCALED_32}
    assert ("_sum_splits_kernel" in outcome.kernels) == (case.changes["KSPLIT"] > 1)
    assert ("_quantise_kernel" in outcome.kernels) == (variant != "triton_fused")


@pytest.mark.slow
@pytest.mark.parametrize("path", DECODE_PATHS)
@pytest.mark.parametrize("variant", ["triton_bf16", "triton_fp8", "triton_mxfp4"])
def test_decode(variant, path):
    outcome = run(with_random_config(Case("mla", variant, *DECODE_PATHS[path]), variant + path))
    assert ("_merge_kernel" in outcome.kernels) == (path == "split")
    in_fp8 = any(name.startswith("v_mfma") and name.endswith(("fp8", "f8f6f4")) for name in outcome.instructions)
    assert in_fp8 == (variant == "triton_fp8")


def test_decode_of_one_token_as_compiled_for_a_cache_over_2_gib():
    outcome = run(Case("mla", "triton_bf16", (1, 1), {"BLOCK_N": 16}, inputs=0, large_tensors=True))
    assert {name.partition("_")[0] for name in outcome.instructions} & {"global", "buffer"} == {"global"}


@pytest.mark.slow
@needs_hip_compiler
@pytest.mark.parametrize(("size", "splits", "heads_per_wave"), [((1, 1), 1, 1), ((2, 9), 2, 2), ((2, 5), 6, 4)])
def test_cpp_decode(size, splits, heads_per_wave):
    run(Case("mla", "cpp", size, {"num_splits": splits, "heads_per_wave": heads_per_wave}))


@pytest.mark.slow
def test_the_shipped_configs_of_our_triton_kernels(monkeypatch, db):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    cases = {repr(case.changes): case for case in shipped_cases() if case.variant.startswith("triton")}
    assert len({case.variant for case in cases.values()}) == 3
    for case in cases.values():
        run(case)
    assert not db.exists()
