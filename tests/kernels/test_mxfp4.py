import numpy as np
import pytest
import torch
from gfx950.marks import needs_emulator
from kernel_cases import GEMM_CASES, check, run_cases
from support import shared

from autotune.core.devices import CPU, resolve_device
from autotune.emulator.driver import emulating
from autotune.emulator.machine import Machine
from autotune.kernels import mxfp4_format as fmt
from autotune.tasks.mxfp4 import TESTED, TIMED, task

TRITON = ["triton_fused", "triton_prequant", "triton_persistent"]


@pytest.fixture
def golden():
    arrays = np.load(shared("golden/mxfp4.npz"))
    tensors = {name: torch.from_numpy(arrays[name]) for name in arrays}
    return {name: value.view(torch.bfloat16) if name.endswith("bf16") else value for name, value in tensors.items()}


def golden_inputs(golden, device="cpu"):
    scales = golden["w_scale_shuffled"].masked_fill(~golden["w_scale_shuffled_valid"], 255)
    return golden["a_bf16"].to(device), None, golden["w_fp4"].to(device), None, scales.to(device)


@pytest.mark.parametrize("name", "xaw")
def test_quantising_gives_aiters_bytes(golden, name):
    packed, scale = fmt.quantise_mxfp4(golden[f"{name}_bf16"])
    assert torch.equal(packed, golden[f"{name}_fp4"])
    assert torch.equal(scale, golden[f"{name}_scale"])


def test_shuffles_give_aiters_bytes(golden):
    assert torch.equal(fmt.shuffle_weights(golden["w_fp4"]), golden["w_fp4_shuffled"])
    for name in "xw":
        scale, shuffled, valid = (golden[f"{name}_scale{part}"] for part in ("", "_shuffled", "_shuffled_valid"))
        assert torch.equal(fmt.shuffle_scales(scale)[valid], shuffled[valid])
        assert torch.equal(fmt.unshuffle_scales(shuffled, *scale.shape), scale)


def test_the_reference_matches_aiter_bit_for_bit(golden):
    assert torch.equal(task.reference(*golden_inputs(golden)).view(torch.int16), golden["y_bf16"].view(torch.int16))


def test_inputs_are_the_leaderboards():
    inputs = task.make_inputs(task.shape("4,48,320"), torch.device("cpu"), 0)
    assert [(tuple(tensor.shape), str(tensor.dtype)) for tensor in inputs] == [
        ((4, 320), "torch.bfloat16"),
        ((48, 320), "torch.bfloat16"),
        ((48, 160), "torch.float4_e2m1fn_x2"),
        ((48, 160), "torch.float4_e2m1fn_x2"),
        ((256, 16), "torch.float8_e8m0fnu"),
    ]


def test_blocked_torch_on_ragged_shapes():
    cases = [((1, 1, 64), {}), ((83, 301, 832), {"BLOCK_M": 32, "BLOCK_N": 128, "BLOCK_K": 256, "KSPLIT": 2})]
    assert run_cases(task, cases, ["torch_blocked"], CPU, torch.device("cpu")) == 2


@needs_emulator
def test_the_triton_quantiser_gives_aiters_bytes_on_the_emulator(golden):
    from autotune.kernels.mxfp4_triton import quantise_activations

    with emulating(Machine()):
        packed, scale = quantise_activations(golden["x_bf16"][:, :320].contiguous(), "scaled")
    assert torch.equal(packed, golden["x_fp4"][:, :160])
    assert torch.equal(scale, golden["x_scale"][:, :10])


@pytest.mark.gpu
def test_ragged_shapes_on_the_gpu():
    assert run_cases(task, GEMM_CASES, TRITON, resolve_device(None), torch.device("cuda")) >= 12


@pytest.mark.gpu
@pytest.mark.parametrize("size", TIMED + TESTED)
def test_leaderboard_shapes_on_the_gpu(size):
    shape, device = task.shape(size), torch.device("cuda")
    inputs = task.make_inputs(shape, device, 1)
    for variant in map(task.variant, [*TRITON, "torch_blocked"]):
        config = variant.space_for(resolve_device(None)).default_config(shape)
        check(task, variant, shape, config, device, inputs)
        assert task.accept(variant.bind(shape, device, config)(*inputs), task.reference(*inputs))


@pytest.mark.gpu
def test_both_gpu_quantisers_agree_with_torch_on_every_bf16_value():
    from autotune.kernels.mxfp4_triton import quantise_activations

    # Each block holds neighbouring bit patterns below 1.75 x 2^127, and one of several larger values.
    bits = torch.arange(0x7C00, dtype=torch.int16, device="cuda").view(-1, 32).repeat(6, 1)
    bits[:, 0] += torch.arange(6, dtype=torch.int16, device="cuda").repeat_interleave(0x7C00 // 32) * 100
    x = bits.view(torch.bfloat16).view(-1, 64)
    x = torch.cat([x, -x])
    packed, scale = fmt.quantise_mxfp4(x)
    assert all(map(torch.equal, quantise_activations(x, "scaled"), (packed, scale)))
    planes = quantise_activations(x, "bf16")[0].view(-1, 4, 16).mT.flatten(1)
    assert torch.equal(planes.float(), fmt.dequantise_mxfp4(packed, scale))
