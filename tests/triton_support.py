"""Small Triton kernels that the interpreter runs, written as a user's module."""

import importlib.util
import linecache
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import triton

from autotune.core.devices import named_device
from autotune.launches.standin.driver import StandInDriver

MODULE = """
import enum, torch, triton, triton.language as tl
from triton import Config
from autotune import Space, autotune

benchmarks = []

def bench(call, quantiles):
    call()
    benchmarks.append(1)
    return [float(len(benchmarks))] * 3  # so Triton takes the first config

def sizes(*blocks, **options):
    return [Config({{"B": block}}, **options) for block in blocks]

{before}

@{decorator}
@triton.jit
def kernel(src, dst, n, B: tl.constexpr{parameters}):
    at = tl.program_id(0) * B + tl.arange(0, B)
    {body}
    tl.store(dst + at, tl.load(src + at, mask=at < n) * 2, mask=at < n)

def launch(x, kernel=kernel, **more):
    y, n = torch.ones_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(n, meta["B"]),)](x, y, n, **more)
    return y

def make_inputs(shape, device, seed):
    return (torch.randn(shape["n"], generator=torch.Generator().manual_seed(seed)),)

def reference(x):
    return x * 2

{after}
"""


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    """Writes a module and imports it afresh, as a new process would."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)

    def write(decorator, name="doubling", *, before="", parameters="", body="", after=""):
        parts = {"before": textwrap.dedent(before), "after": textwrap.dedent(after)}
        path = Path(f"{name}.py").absolute()
        path.write_text(MODULE.format(decorator=decorator, parameters=parameters, body=body, **parts))
        linecache.cache.pop(str(path), None)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return write


def stand_in_for(device, monkeypatch):
    """Kernels compile for a GPU. The list gets each launch's metadata, grid and arguments, as one row."""
    launches = []

    class Listing(StandInDriver):
        def launcher_cls(self, source, metadata):
            return lambda *args: launches.append((metadata, *args[:3], *args[-len(source.fn.arg_names) :]))

        def load_binary(self, *args):
            return None, *super().load_binary(*args)[1:]  # a module would be unloaded when this driver is gone

    monkeypatch.setattr(triton.runtime.driver, "_active", Listing(named_device(device)))
    return launches


def block_for(module, n, kernel=None, dtype=torch.float32, **more):
    """The B that a launch runs with. Its output is checked."""
    kernel, x = kernel or module.kernel, torch.arange(n, dtype=dtype)
    assert torch.equal(module.launch(x, kernel, **more), x * 2)
    return kernel.best_config.kwargs["B"]
