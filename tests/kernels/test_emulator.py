"""The emulator can fail: kernels with planted faults, and machine code that it does not know."""

import struct

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from gfx950.cases import Case
from gfx950.marks import needs_emulator

from autotune.emulator import driver, llvm
from autotune.emulator.code_object import CodeObject
from autotune.emulator.decode import decode
from autotune.emulator.errors import Fault, Unsupported
from autotune.emulator.floats import MINIFLOATS
from autotune.emulator.instruction import Line
from autotune.emulator.machine import Machine

pytestmark = needs_emulator
S_NOP, S_ENDPGM, S_BARRIER, S_TRAP, S_BRANCH_TO_ITSELF = 0xBF800000, 0xBF810000, 0xBF8A0000, 0xBF920002, 0xBF82FFFF


@triton.jit(do_not_specialize=["loaded", "stored"])
def subtract_sum(x_ptr, out_ptr, loaded, stored):
    """The sum crosses the waves through the LDS."""
    offsets = tl.arange(0, 256)
    x = tl.load(x_ptr + offsets, mask=offsets < loaded, other=0.0)
    tl.store(out_ptr + offsets, x - tl.sum(x), mask=offsets < stored)


def is_right(loaded=250, stored=250, **options):
    x, out = torch.arange(250.0), torch.full((250,), torch.nan)
    with driver.emulating(Machine(**options)):
        subtract_sum[(1,)](x, out, loaded, stored)
    return torch.equal(out, x - x.sum())


@pytest.fixture
def plant(monkeypatch):
    """`plant(kernel, edit)` has the kernel's machine code edited as it is loaded."""
    edited = []

    def plant(kernel, edit):
        kernel.device_caches.clear()
        edited.append(kernel)
        monkeypatch.setattr(driver, "load_code", lambda elf, name: CodeObject(edit(elf, name), name))

    yield plant
    for kernel in edited:
        kernel.device_caches.clear()


def replacing(old, new):
    return lambda elf, name: elf.replace(struct.pack("<I", old), struct.pack("<I", new))


@pytest.mark.parametrize("options", [{}, {"reverse_waves": True}, {"turn": 1}])
def test_the_kernel_is_right_before_a_fault_is_planted(options):
    assert is_right(**options)


def test_an_access_one_element_too_far_is_a_fault():
    with pytest.raises(Fault, match=r"read of bytes \d+ to 1003 of a tensor, which has 1000, by `buffer_load_dword"):
        is_right(loaded=251)
    with pytest.raises(Fault, match=r"write of bytes \d+ to 1003 .* of subtract_sum"):
        is_right(stored=251, stray_reads=True)


def test_a_tolerated_stray_read_spoils_what_uses_it():
    assert not is_right(loaded=251, stray_reads=True)


def test_a_dropped_element_shows():
    assert not is_right(loaded=249)
    assert not is_right(stored=249)


@pytest.mark.parametrize("reverse_waves", [False, True])
def test_a_missing_barrier_shows(plant, reverse_waves):
    plant(subtract_sum, replacing(S_BARRIER, S_NOP))
    assert not is_right(reverse_waves=reverse_waves)


@triton.jit
def take_tickets(x_ptr, largest_ptr, counts_ptr, tickets_ptr):
    program = tl.program_id(0)
    tl.atomic_max(largest_ptr, tl.load(x_ptr + program))
    tl.store(tickets_ptr + 2 * program, tl.atomic_add(counts_ptr, 2))
    tl.store(tickets_ptr + 2 * program + 1, tl.atomic_cas(counts_ptr + 1, 0, program + 7))


def test_atomics_return_the_old_value():
    largest, counts, tickets = torch.tensor([-9.0]), torch.zeros(2).int(), torch.zeros(6).int()
    with driver.emulating(Machine()):
        take_tickets[(3,)](torch.tensor([-3.0, 5.0, 1.0]), largest, counts, tickets)
    assert (largest.item(), counts.tolist(), tickets.tolist()) == (5.0, [6, 7], [0, 0, 2, 7, 4, 7])


def test_a_launch_ends_at_the_deadline():
    with pytest.raises(TimeoutError):
        is_right(deadline=0)


def test_a_missing_disassembler_comes_with_advice(monkeypatch):
    monkeypatch.setattr(llvm, "find_objdump", lambda: None)
    with pytest.raises(Unsupported, match="apt install llvm-22"):
        llvm.disassemble(b"")


def test_an_endless_loop_is_a_fault(plant):
    plant(subtract_sum, replacing(S_ENDPGM, S_BRANCH_TO_ITSELF))
    with pytest.raises(Fault, match="no end after 5000 instructions"):
        is_right(turn=100, most_steps=5000)


def test_an_unknown_instruction_is_an_error(plant):
    plant(subtract_sum, replacing(S_BARRIER, S_TRAP))
    with pytest.raises(Unsupported, match="lacks that instruction: `s_trap 2` in subtract_sum"):
        is_right()


@pytest.mark.parametrize(
    "text",
    [
        "v_add_f32_e64 v0, v1, v2 mul:2",
        "v_pk_add_f32 v[0:1], v[2:3], v[4:5] clamp",
        "v_mov_b32_dpp v0, v1 wave_shr:1 row_mask:0xf bank_mask:0xf",
        "v_mov_b32_e32 v0, src_shared_base",
        "v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], 0 cbsz:1 abid:1",
        "v_mfma_f32_16x16x128_f8f6f4 a[0:3], v[0:5], v[6:11], 0 cbsz:2 blgp:2",
        "global_atomic_add_x2 v[2:3], v[0:1], off",
    ],
)
def test_an_unknown_form_of_a_known_instruction_is_an_error(text):
    with pytest.raises(Unsupported):
        decode(Line(text, (), 0))


def test_a_matrix_instruction_that_takes_the_wrong_scale_fails_the_check(plant):
    from autotune.kernels.mxfp4_triton import _gemm_kernel

    def other_byte_of_the_scale(elf, name):
        for text, words, _ in CodeObject(elf, name).lines.values():
            if text.startswith("v_mfma_scale"):
                elf = elf.replace(struct.pack("<4I", *words), struct.pack("<4I", words[0] ^ 1 << 11, *words[1:]))
        return elf

    case = Case("mxfp4", "triton_fused", (16, 32, 128))
    assert not case.run().failure
    plant(_gemm_kernel, other_byte_of_the_scale)
    assert case.run().failure


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("bf8", torch.float8_e5m2)])
def test_the_8_bit_floats_are_torchs(name, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(MINIFLOATS[name].values, codes.view(dtype).double())
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = values[values.abs() <= torch.finfo(dtype).max]
    np.testing.assert_array_equal(MINIFLOATS[name].encode(values.numpy(), False), values.to(dtype).view(torch.uint8))
