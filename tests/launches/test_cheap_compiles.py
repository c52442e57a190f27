"""Real compile workers for the MI355X, on kernels that need not be compiled or timed to the end."""

from pathlib import Path

import pytest
from support import compile_pool

from autotune.records import Candidate
from autotune.tasks.load import load_task

TASK = """
import torch, triton, triton.language as tl
from autotune import Space, Task, Variant

@triton.jit
def product(x, out, steps, M: tl.constexpr, K: tl.constexpr, UNUSED: tl.constexpr = False):
    rows, along = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros([M, M], tl.float32)
    for step in range(steps):
        at = x + step * M * K + rows[:, None] * K + along[None, :]
        total += tl.dot(tl.load(at), tl.load(at + M * K).T)
    tl.store(out + rows[:, None] * M + rows[None, :], total)

def run(x, config):
    product[(1,)](x, out := torch.empty(128 * 128, device=x.device), **config)
    return out

def make_inputs(shape, device, seed):
    return (torch.ones(1 << 20, dtype=torch.float16, device=device),)

task = Task("product", ("n",), make_inputs, torch.sum, [Variant("only", run, Space({}))])
"""


@pytest.mark.slow
def test_an_oversized_kernel_never_reaches_llvm_and_equal_machine_code_has_one_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    Path("product.py").write_text(TASK)
    with compile_pool(task := load_task("product.py")) as pool:
        layouts = pool.describe(shape := task.shape(1))

        def compiled(steps, rows, depth, stages, **more):
            config = {"steps": steps, "M": rows, "K": depth, "num_stages": stages, **more}
            return pool.submit(shape, layouts, Candidate("only", config)).result()

        for refused in (compiled(7, 128, 256, 4), compiled(7, 128, 256, 4)):
            assert refused.status == "compile_failed"
            assert "out of resource: shared memory" in refused.error and "Hardware limit: 163840" in refused.error
        assert [len(list(tmp_path.rglob(f"product.{stage}"))) for stage in ("ttgir", "llir")] == [1, 0]
        traces = {(steps, stages): compiled(steps, 16, 32, stages).trace for steps in (1, 7) for stages in (1, 2)}
        assert compiled(1, 16, 32, 1, UNUSED=True).trace == traces[1, 1]
    assert [len(list(tmp_path.rglob(name))) for name in ("product.hsaco", "output")] == [5, 2 * 3]
    assert traces[1, 1] == traces[1, 2]  # with one step there is no loop to pipeline
    assert len({*traces.values()} - {""}) == 3
