import warnings
from collections import defaultdict

import pytest
import torch
import triton
import triton.language as tl
from support import put_winner
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves
from triton_support import stand_in_for

from autotune import InputError, ops
from autotune.check.closeness import excess
from autotune.core.devices import named_device
from autotune.errors import UnusableConfigWarning
from autotune.kernels import mla_torch, mla_triton
from autotune.ops import eager
from autotune.ops.replay import Replayer
from autotune.tasks.load import load_task

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs_of(name, shape, device="cpu"):
    task = load_task(name)
    return task.make_inputs(task.shape(shape), torch.device(device), 0)


def assert_right(output, expected):
    assert excess(output, expected, 2e-2) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(64, 7168, 2048), (5, 80, 192)])
def test_the_gemm_is_right_with_the_shipped_winners(device, shape, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    a, _, b_q, _, scales = inputs = inputs_of("mxfp4", shape, device)
    assert_right(ops.mxfp4_gemm(*inputs), load_task("mxfp4").reference(*inputs))
    assert torch.equal(ops.mxfp4_gemm(a, b_q=b_q, b_scale_sh=scales), ops.mxfp4_gemm(*inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(4, 1024), (3, 777)])
def test_the_decode_is_lossy_only_when_asked(device, shape, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    task = load_task("mla")
    put_winner(task, shape, "triton_fp8", 0.1, device=device, DOT="fp16") if device == "cuda" else None
    inputs = inputs_of("mla", shape, device)
    assert_right(ops.mla_decode(*inputs), task.reference(*inputs))
    lossy_reference = task.variant("triton_fp8").reference if device == "cuda" else task.reference
    assert_right(ops.mla_decode(*inputs, lossy=True), lossy_reference(*inputs))
    assert torch.equal(ops.mla_decode(*inputs), ops.mla_decode(*inputs, lossy=True)) == (device == "cpu")


def test_the_best_available_winner_runs_and_a_reload_changes_it(monkeypatch):
    ran = []
    for name in ("bmm", "sdpa"):
        real = getattr(mla_torch, f"{name}_attention")
        monkeypatch.setattr(
            mla_torch, f"{name}_attention", lambda *a, name=name, real=real: ran.append(name) or real(*a)
        )
    inputs = inputs_of("mla", (4, 64))
    put_winner("mla", (4, 64), "cpp", 1.0, device="cpu")  # which can't run there
    put_winner("mla", (4, 64), "torch_sdpa", 2.0, device="cpu", batch_chunk=1)
    ops.mla_decode(*inputs)
    put_winner("mla", (4, 64), "torch_bmm", 1.5, device="cpu", batch_chunk=4)
    ops.mla_decode(*inputs)
    assert ran == ["sdpa"] * 4 + ["bmm"]


def test_arguments_that_no_variant_can_take():
    a, _, b_q, b_shuffle, scales = inputs_of("mxfp4", (4, 64, 128))
    q, kv_data, *rest = inputs_of("mla", (2, 8))
    for message, call in {
        "a must be bfloat16": lambda: ops.mxfp4_gemm(a.float(), b_q=b_q, b_scale_sh=scales),
        "packed weights": lambda: ops.mxfp4_gemm(a[:, :64], b_q=b_q, b_scale_sh=scales),
        "too small": lambda: ops.mxfp4_gemm(a, b_q=b_q, b_scale_sh=scales[:4]),
        "no variant": lambda: ops.mxfp4_gemm(a, b_shuffle=b_shuffle, b_scale_sh=scales),
        "lossy=True": lambda: ops.mla_decode(q, {"fp8": kv_data["fp8"]}, *rest),
        "q must be": lambda: ops.mla_decode(q[:, :8], kv_data, *rest),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("device", DEVICES)
def test_one_compiled_graph_serves_every_size(device):
    def model(gemm, decode):
        return ops.mxfp4_gemm(*gemm) * 2, ops.mla_decode(*decode, lossy=True) * 2

    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    compiles = []
    for m, batch in ((5, 3), (7, 6)):
        inputs = inputs_of("mxfp4", (m, 96, 192), device), inputs_of("mla", (batch, 40), device)
        assert all(map(torch.equal, compiled(*inputs), model(*inputs)))
        compiles.append(counter.frame_count)  # the first call may start again, once it finds a float to be constant
    assert compiles[0] == compiles[1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("mxfp4", (64, 7168, 2048)), ("mla", (4, 1024))])
def test_in_a_cuda_graph(name, shape, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    op, inputs = {"mxfp4": ops.mxfp4_gemm, "mla": ops.mla_decode}[name], inputs_of(name, shape, "cuda")
    op(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = op(*inputs)
    inputs[0].neg_()
    graph.replay()
    assert_right(output, load_task(name).reference(*inputs))
    shifted = torch.cat([inputs[0].new_zeros(1), inputs[0].flatten()])[1:].view_as(inputs[0])
    assert_right(op(shifted, *inputs[1:]), output)


@pytest.fixture
def stand_in(monkeypatch):
    """Kernels compile for an H100, and their launches on CPU tensors are recorded."""
    monkeypatch.setattr(eager, "resolve_device", lambda where: named_device("h100"))
    for kernel in (mla_triton._decode_kernel, mla_triton._merge_kernel):  # which other tests run on the real GPU
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    return stand_in_for("h100", monkeypatch)


def launches_of(launches, call, *inputs):
    """Each launch's kernel, grid and arguments, with the tensors numbered in the order in which they appear."""
    launches.clear()
    output = call(*inputs)
    numbers = {each.data_ptr(): f"input {n}" for n, each in enumerate(tree_leaves(inputs)) if torch.is_tensor(each)}

    def numbered(value):
        value = value.data_ptr() if torch.is_tensor(value) else value
        is_address = isinstance(value, int) and value > 2**20
        return numbers.setdefault(value, f"new {len(numbers)}") if is_address else value

    return [list(map(numbered, launch)) for launch in launches], numbered(output), output.shape, output.dtype


@triton.jit
def scale_kernel(source, out, factor, BLOCK: tl.constexpr = 16):
    tl.store(out + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)) * factor)


def test_a_replay_makes_the_same_launches_or_is_not_used(stand_in):
    python_calls = []

    def scale_twice(x, factor, allocate=torch.empty):
        python_calls.append(1)
        between, out = allocate(32), torch.empty(4, 4)
        scale_kernel[(1,)](x.contiguous(), between, factor)
        scale_kernel[2, 3](between, out=out.view(-1), factor=factor)
        return out

    def is_replayed(replayer, x, factor, *more):
        def call(x):
            return replayer((x, factor, *more), [x], factor)

        expected = launches_of(stand_in, scale_twice, x, factor, *more)
        assert launches_of(stand_in, call, x) == expected
        python_calls.clear()
        assert launches_of(stand_in, call, x) == expected
        return not python_calls

    replayer, values = Replayer(scale_twice, torch.device("cpu")), torch.ones(64)
    assert is_replayed(replayer, values[:16], 2.0)
    assert is_replayed(replayer, values[16:32], 2.0)
    assert is_replayed(replayer, values[:16], 3.0)
    assert is_replayed(replayer, values[1:17], 2.0)  # another kernel, which does not assume alignment
    assert not is_replayed(replayer, values[:32:2], 2.0)  # the copy is no launch
    assert not is_replayed(Replayer(scale_twice, torch.device("cpu")), values[:16], 2.0, torch.zeros)


def test_a_warm_decode_launches_what_its_variant_would(stand_in, monkeypatch):
    task = load_task("mla")
    config = put_winner(task, (2, 128), "triton_bf16", num_splits=2, BLOCK_N=16)
    ops.mla_decode(*inputs_of("mla", (2, 128)))
    inputs = inputs_of("mla", (2, 127))
    expected = launches_of(stand_in, task.variant("triton_bf16").bind(None, None, config), *inputs)
    monkeypatch.delattr(triton.JITFunction, "run")
    assert (launches_of(stand_in, ops.mla_decode, *inputs), len(expected[0])) == (expected, 2)
    *_, (partials, lse, *_) = [launch[4:] for launch in stand_in]
    assert lse - partials >= 2 * 2 * 16 * 512 * 4


def test_a_winner_that_does_not_compile_gives_way_to_the_next(stand_in):
    inputs = inputs_of("mla", (4, 64))
    put_winner("mla", (4, 64), "triton_bf16", 1.0, BLOCK_N=48)  # `tl.arange` takes only powers of two
    put_winner("mla", (4, 64), "torch_bmm", 2.0)
    with pytest.warns(UnusableConfigWarning, match="BLOCK_N=48.*can't compile"):
        assert_right(ops.mla_decode(*inputs), load_task("mla").reference(*inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ops.mla_decode(*inputs)
    assert stand_in == []
