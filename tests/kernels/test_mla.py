import itertools
import re
import subprocess

import pytest
import torch
from gfx950.cpp_decode import hipified_source
from gfx950.hip import CLANG
from gfx950.marks import needs_hip_compiler
from kernel_cases import DECODE_CASES, check, run_cases
from support import cli_json

from autotune.check.closeness import excess
from autotune.core.devices import CPU, resolve_device
from autotune.kernels import mla_problem
from autotune.tasks.mla import task

TRITON = ["triton_bf16", "triton_fp8", "triton_mxfp4"]
HOST = torch.device("cpu")


def layout(tensor):
    return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")


def test_inputs_are_the_leaderboards():
    q, kv, qo_indptr, kv_indptr, config = task.make_inputs(task.shape("3,100"), HOST, 0)
    assert layout(q) == ((3, 16, 576), "bfloat16")
    assert layout(kv["bf16"]) == ((300, 1, 576), "bfloat16")
    assert list(map(layout, kv["fp8"])) == [((300, 1, 576), "float8_e4m3fn"), ((1,), "float32")]
    assert list(map(layout, kv["mxfp4"])) == [((300, 1, 288), "float4_e2m1fn_x2"), ((512, 24), "float8_e8m0fnu")]
    assert (qo_indptr.tolist(), kv_indptr.tolist(), kv_indptr.dtype) == ([0, 1, 2, 3], [0, 100, 200, 300], torch.int32)
    assert (config["batch_size"], config["kv_seq_len"], config["sm_scale"]) == (3, 100, pytest.approx(1 / 24))


def test_the_reference_is_attention():
    inputs = mla_problem.ragged_inputs(task.shape("3,40"), HOST, 0)
    q, kv, starts = inputs[0].double(), inputs[1]["bf16"][:, 0].double(), inputs[3].tolist()
    assert len({end - start for start, end in itertools.pairwise(starts)}) == 3
    for row, output in enumerate(task.reference(*inputs)):
        keys = kv[starts[row] : starts[row + 1]]
        exact = torch.nn.functional.scaled_dot_product_attention(q[row], keys, keys[:, :512])
        torch.testing.assert_close(output.double(), exact, rtol=5e-3, atol=1e-5)


def test_lossy_references_are_as_far_from_bf16_as_their_formats():
    inputs = task.make_inputs(task.shape("2,512"), HOST, 0)
    exact = task.reference(*inputs).float()
    errors = (task.variant(name).reference(*inputs) - exact for name in TRITON[1:])
    fp8, mxfp4 = ((error.norm(dim=-1) / exact.norm(dim=-1)).max() for error in errors)
    assert 0.02 < fp8 < 0.08 < mxfp4 < 0.3


def split_attention(q, kv_data, qo_indptr, kv_indptr, problem, fault):
    """Flash decoding in four splits, with the faults that the check must catch."""
    outputs = []
    for heads, (start, end) in zip(q.float(), itertools.pairwise(kv_indptr.tolist()), strict=True):
        if fault == "equal lengths":
            start, end = (problem["kv_seq_len"] * (len(outputs) + side) for side in (0, 1))
        parts = kv_data["bf16"][start : end - (fault == "dropped tail"), 0].float().chunk(4)
        scores = [heads @ keys.T * problem["sm_scale"] for keys in parts]
        values = torch.stack([s.softmax(-1) @ keys[:, :512] for s, keys in zip(scores, parts, strict=True)])
        weights = torch.stack([s.logsumexp(-1, keepdim=True) for s in scores]).softmax(0)
        outputs.append(values.mean(0) if fault == "plain mean" else (values * weights).sum(0))
    out = torch.stack(outputs).bfloat16()
    if fault == "one zero head":
        out[-1, 5] = 0
    return out * (fault != "zeros")


@pytest.mark.slow
def test_the_check_rejects_what_the_leaderboards_rule_passes():
    loosest = max(variant.tolerance or 0 for variant in task.variants)
    problems = [make(task.shape("2,8192"), HOST, 0) for make in (task.make_inputs, *task.check_inputs)]
    answers = [task.reference(*inputs) for inputs in problems]
    for fault in ["none", "zeros", "one zero head", "dropped tail", "plain mean", "equal lengths"]:
        outputs = [split_attention(*inputs, fault) for inputs in problems]
        assert task.accept(outputs[0], answers[0])
        assert (max(map(excess, outputs, answers, [loosest] * 3)) <= 1) == (fault == "none"), fault


@pytest.mark.slow
def test_the_cpu_tunes_the_torch_variants():
    run = cli_json("run", "--task", "mla", "--shape", "5,33", "--device", "cpu", "--timing", "hot")
    assert run["shapes"][0]["failures"] == {}
    assert {row["variant"] for row in cli_json("show")} == {"torch_bmm", "torch_sdpa"}


def test_torch_variants_on_the_cpu():
    assert run_cases(task, DECODE_CASES, ["torch_bmm", "torch_sdpa"], CPU, HOST) == 18


def test_the_cpp_source_passes_through_hipify():
    text = hipified_source()
    assert not re.search(r"cuda\w|<<<", text)
    assert text.count("hipLaunchKernelGGL") == 4


@needs_hip_compiler
def test_the_cpp_sources_host_code_compiles_for_hip():
    subprocess.run([*CLANG, "--cuda-host-only", "-fsyntax-only", "-"], input=hipified_source().encode(), check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [*TRITON, "cpp"])
def test_odd_and_ragged_shapes_on_the_gpu(variant):
    assert run_cases(task, DECODE_CASES, [variant], resolve_device(None), torch.device("cuda")) >= 9


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*TRITON, "cpp", "torch_bmm"])
def test_an_empty_sequence_gives_zeros(name):
    shape, device, variant = task.shape("3,200"), torch.device("cuda"), task.variant(name)
    inputs = task.make_inputs(shape, device, 0)
    inputs[3][1] = 0
    config = variant.space_for(resolve_device(None)).default_config(shape) | {"num_splits": 3}
    check(task, variant, shape, config, device, inputs)
    assert not variant.bind(shape, device, config)(*inputs)[0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch_bmm", "torch_sdpa"])
def test_a_replay_sees_new_inputs_and_new_lengths(name):
    shape, device = task.shape("4,256"), torch.device("cuda")
    call = task.variant(name).bind(shape, device, {"batch_chunk": 4, "graph": True})
    for seed, make in enumerate([task.make_inputs, task.make_inputs, mla_problem.ragged_inputs, task.make_inputs]):
        inputs = make(shape, device, seed)
        assert excess(call(*inputs), task.reference(*inputs), task.tolerance) <= 1
