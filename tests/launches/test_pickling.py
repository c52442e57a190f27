"""Kernels that travel to a process which has never seen their files."""

from pathlib import Path

import pytest
from support import python

HELPERS = """
import triton, triton.language as tl

@triton.constexpr_function
def twice(value):
    return 2 * value

@triton.jit
def squared(values):
    return values * values
"""
SCRIPT = """
import triton, triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from autotune.launches.pickling import KernelPickler
from helpers import squared, twice

@triton.jit(do_not_specialize=["n"])
def plain(x, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, squared(tl.load(x + at)) * twice(1))

@gluon.jit
def laid_out(x, BLOCK: gl.constexpr):
    at = gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(x + at, gl.load(x + at) * 2)

with open("kernels.pickle", "wb") as file:
    KernelPickler(file, may_import=False).dump(lambda x: (plain[1,](x, 1, 128), laid_out[1,](x, 128), plain))
"""
WORKER = """
import pickle, torch
from autotune.core.devices import named_device
from autotune.launches.standin.machine import StandInGpu
gpu = StandInGpu(named_device("h100"))
launch, found = pickle.load(open("kernels.pickle", "rb")), []
trace = gpu.record(lambda x: found.append(launch(x)[-1]), (torch.empty(128, device="meta"),))
print(*[each.kernel for each in trace.compiled], *found[0].do_not_specialize)
"""


@pytest.mark.slow
def test_a_scripts_kernels_and_their_helpers_compile_elsewhere():
    Path("helpers.py").write_text(HELPERS)
    Path("script.py").write_text(SCRIPT)
    python("script.py", TRITON_INTERPRET="0")
    Path("helpers.py").unlink()
    Path("script.py").unlink()
    assert python("-c", WORKER, TRITON_INTERPRET="0").split() == ["plain", "laid_out", "n"]
