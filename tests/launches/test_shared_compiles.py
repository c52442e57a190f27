"""Real compile workers that are given the same kernel at once."""

import os
from pathlib import Path

import pytest
from support import compile_pool, write_task

from autotune.records import Candidate
from autotune.tasks.load import load_task

# Config 0 is caught in the middle of its compile, where it waits until config 1 has missed the cache too.
BODY = """
from pathlib import Path
from triton.compiler import ASTSource
from autotune.kernels.mxfp4_triton import quantise_activations

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)

def make_ir(*args, real=state.setdefault("real", ASTSource.make_ir)):
    with open("compiles", "a") as log:
        print(config["who"], file=log)
    if config["who"] == 0:
        wait_for("second")
        time.sleep(1)
        {ending}
    return real(*args)

ASTSource.make_ir = make_ir
if config["who"] == 1:
    wait_for("compiles")
    Path("second").touch()
return quantise_activations(x.bfloat16().view(1, -1), "scaled")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "compiled_by", "first_status"),
    [
        ("pass", "0", "ok"),
        ("raise KeyError", "0 1", None),
        ("os.abort()", "0 1", "compile_failed"),
        ("print('/triton/knobs.py:1: UserWarning', flush=True); os.kill(os.getpid(), 9)", "0 1", None),
    ],
)
def test_a_kernel_is_compiled_once_unless_that_fails(tmp_path, monkeypatch, ending, compiled_by, first_status):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    task = load_task(write_task(BODY.format(ending=ending), '{"who": [0, 1]}'))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    with compile_pool(task, spare_cores=0) as pool:
        shape = task.shape(64)
        layouts = pool.describe(shape)
        compiling = [pool.submit(shape, layouts, Candidate("only", {"who": who})) for who in (0, 1)]
        assert [each.result().status for each in compiling] == [first_status, "ok"]
    assert Path("compiles").read_text().split() == compiled_by.split()
