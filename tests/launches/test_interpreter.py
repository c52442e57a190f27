"""Launches in the interpreter, whole and in samples."""

import math

import pytest
import torch
import triton
import triton.language as tl

from autotune.kernels.mxfp4_format import dequantise_mxfp4, quantise_mxfp4
from autotune.launches.launch import Launch
from autotune.launches.standin.interpreter import Accesses, interpret
from autotune.launches.standin.sample import OutOfSample, Sample


def run(kernel, grid, *args, sample=None, deadline=math.inf, **kwargs):
    accesses = Accesses(sample or Sample(), deadline)
    interpret(Launch.of(kernel, args, kwargs), grid, accesses)
    return accesses


@triton.jit
def tile(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def products(a, b, packed, scales, plain, scaled, sums):
    left, right = tl.load(tile(a, 16, 64)), tl.load(tile(b, 64, 16))
    tl.atomic_add(tile(plain, 16, 16), tl.dot(-left * 2, right.to(tl.bfloat16)).to(tl.bfloat16))
    weights, factors = tl.trans(tl.load(tile(packed, 16, 32))), tl.load(tile(scales, 16, 2))
    tl.store(tile(scaled, 16, 16), tl.dot_scaled(left, None, "bf16", weights, factors, "e2m1"))
    tl.store(sums + tl.arange(0, 16), tl.sum(tl.where(left > 0, left, 0), 1))


def test_narrow_formats_are_numbers():
    torch.manual_seed(0)
    a, b, weights = torch.randn(16, 64).bfloat16(), torch.randn(64, 16).to(torch.float8_e4m3fn), torch.randn(16, 64)
    plain, scaled, sums = torch.ones(16, 16).bfloat16(), torch.zeros(16, 16), torch.zeros(16)
    run(products, (1,), a, b, *quantise_mxfp4(weights), plain, scaled, sums)
    assert torch.equal(plain, (-2 * a.float() @ b.float()).bfloat16() + 1)
    torch.testing.assert_close(scaled, a.float() @ dequantise_mxfp4(*quantise_mxfp4(weights)).T)
    torch.testing.assert_close(sums, a.float().relu().sum(1), rtol=1e-2, atol=0)
    with pytest.raises(RuntimeError, match="outside of the scope"):  # Triton is as it was
        tile(a, 1, 1)


@triton.jit
def logic(out, missing):
    at = tl.arange(0, 4)
    odd, high = at % 2 == 1, at > 1
    tl.store(out + at, not odd)
    tl.store(out + 4 + at, odd and high)
    tl.store(out + 8 + at, missing is not None or odd or high)
    if missing is not None and tl.load(missing) > 0:
        tl.store(out, 7)


def test_logic_acts_on_each_element():
    run(logic, (1,), out := torch.zeros(3, 4, dtype=torch.int32), None)
    assert out.tolist() == [[1, 0, 1, 0], [0, 0, 0, 1], [0, 1, 1, 1]]


@triton.jit
def copy(source, target, B: tl.constexpr):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(target + at, tl.load(source + at))


def test_what_lies_outside_the_tensors_is_nan_to_read_and_is_never_written():
    target = torch.zeros(8)
    assert not run(copy, (1,), torch.ones(6), target, 8).stray_writes and target.isnan().tolist() == [0] * 6 + [1] * 2
    assert run(copy, (1,), torch.ones(8), torch.zeros(6), 8).stray_writes == {"copy"}
    with pytest.raises(TimeoutError):
        run(copy, (1,), torch.ones(8), target, 8, deadline=0)


def test_a_sample_has_both_edges_and_a_later_launch_skips_what_was_not_computed():
    source, (middle, target) = torch.randn(64, 256), torch.full((2, 64, 256), math.nan).unbind()
    sample = Sample.along(0, 8, [source.view(256, 64)])
    middle, accesses = middle.clone(), Accesses(sample, math.inf)
    for pair in ((source, middle), (middle, target.zero_())):
        interpret(Launch.of(copy, (*pair, 512), {}), (32,), accesses)
    assert (target == source).view(8, -1).all(1).nonzero().flatten().tolist() == [0, 4, 7]
    assert not target.isnan().any() and sample.skipped < 20


@pytest.mark.parametrize(
    "part_of", [lambda n: n // 16, lambda n: n % 64, lambda n: n // 4 % 64, lambda n: 63 - n // 16]
)
def test_every_program_of_a_window_runs_once_however_they_are_numbered(part_of):
    data, ran = torch.zeros(64 * 32), []
    sample = Sample.along(0, 64, [data])

    def is_kept(number):
        sample.start_program()
        try:
            sample.read(*[data[part_of(number) * 32].data_ptr()] * 2)
        except OutOfSample:
            return False
        return not ran.append(number)

    sample.go_through(1024, is_kept)
    assert sorted(ran) == [number for number in range(1024) if part_of(number) in (0, 32, 63)]
