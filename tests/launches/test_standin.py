"""What the stand-in GPU sees through, in real compile workers."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import compile_pool

from autotune.records import Candidate, Status
from autotune.tasks.load import load_task

# What pybind11 makes of `void clear(torch::Tensor x)`, which would crash on a tensor with no memory.
EXTENSION = r"""
#include <Python.h>
static PyObject *clear(PyObject *self, PyObject *args) { abort(); }
static PyMethodDef methods[] = {{"clear", clear, METH_VARARGS, "clear(x: torch.Tensor) -> None\n"}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "built", 0, -1, methods};
PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&module); }
"""
TASK = """
import torch, triton, triton.language as tl
import built
from autotune import Space, Task, Variant

@triton.jit
def kernel(x, B: tl.constexpr):
    tl.store(x + tl.arange(0, B), 1.0)

def fill(x: torch.Tensor, block: int) -> None:
    assert x.is_cuda and torch.cuda.get_device_properties(x.device).multi_processor_count == 256
    kernel[1,](x, block)

custom = torch.library.custom_op("standin::custom", fill, mutates_args=["x"])
library = torch.library.Library("standin", "FRAGMENT")
library.define("for_cuda(Tensor(a!) x, int block) -> ()")
library.impl("for_cuda", fill, "CUDA")
library.impl("for_cuda", lambda x, block: None, "Meta")
library.define("compiled(Tensor(a!) x, int block) -> ()")  # with no body in Python, as if it were written in C++

WAYS = {
    "custom op": custom,
    "op for CUDA": lambda x, block: torch.ops.standin.for_cuda(x, block),
    "compiled op": lambda x, block: (torch.ops.standin.compiled(x, block), fill(x, 16)),
    "extension": lambda x, block: (built.clear(x, block), fill(x, 16)),
    "reads a value": lambda x, block: fill(x, 16 * int(x.sum())),
}
space = Space({"way": list(WAYS), "B": [16, 32]})
variant = Variant("v", lambda x, config: WAYS[config["way"]](x, config["B"]), space)
task = Task("t", ("n",), lambda shape, device, seed: (torch.empty(64, device=device),), print, [variant])
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_kernels_compile_behind_custom_ops_and_after_compiled_extensions(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    Path("built.c").write_text(EXTENSION)
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "built.c", "-obuilt.so"], check=True
    )
    Path("standing_in.py").write_text(TASK)
    task = load_task("standing_in.py")
    with compile_pool(task) as pool:
        layouts = pool.describe(shape := task.shape(1))
        for way in task.variants[0].space.params["way"]:
            both = [pool.submit(shape, layouts, Candidate("v", {"way": way, "B": b})).result() for b in (16, 32)]
            if way == "reads a value":  # a guess decides nothing
                assert [(each.status, each.trace) for each in both] == [(None, "")] * 2
                continue
            assert [(each.status, len(each.kernels)) for each in both] == [(Status.OK, 1)] * 2, (way, both[0].error)
            assert both[0].trace != both[1].trace  # or only one of them would be timed
