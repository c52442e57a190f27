import json
from pathlib import Path

import pytest
from support import cli, cli_json, python, refused

from autotune.core.devices import MI355X
from autotune.db.store import Store
from autotune.search.study import Search
from autotune.tasks.load import load_task
from autotune.tuning.jobs import make_job
from autotune.tuning.screen import screened_failures

TASK = """
import os, torch, triton, triton.language as tl
from autotune import Space, Task, Variant

@triton.jit
def kernel(x_ptr, out_ptr, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out_ptr + at, tl.load(x_ptr + at))

def run(x, config):
    out = torch.empty_like(x)
    if config["N"] == 8:
        x.sum().item()
    kernel[(1,)](x, out, N=min(config["N"], 32))
    return out

def make_inputs(shape, device, seed):
    return (torch.randn(shape["n"], device=device, generator=torch.Generator(device)),)

task = Task("copy", ("n",), make_inputs, torch.clone, [Variant("v", run, Space({"N": [32, 64, 24, 8]}))])
"""


@pytest.mark.slow
def test_screening_tables_fits_duplicates_and_failures():
    Path("copy_task.py").write_text(TASK)
    options = ("screen", "--task", "copy_task.py", "--shape", 1024, "--device", "mi355x")
    rows = {row["config"]["N"]: row for row in cli_json(*options)}
    assert {n: row["status"] for n, row in rows.items()} == {
        32: "ok",
        64: "ok",
        24: "compile_failed",
        8: "not_screened",
    }
    assert (rows[32]["spills"], rows[32]["occupancy"], rows[32]["registers"] > 0) == (0, 8, True)
    assert (rows[64]["duplicate_of"], rows[64]["ran"]) == (0, {"N": 32})
    assert "power of 2" in rows[24]["error"].splitlines()[0]
    assert {n: row["is_right"] for n, row in rows.items()} == {32: True, 64: None, 24: None, 8: False}
    again = cli(*options, "--no-run").stdout
    assert "1 fit (0 with spills), 1 duplicates, 1 failures" in again and "1 right" in again
    assert "1 fit (spills not known)" in cli(*options[:-1], "h100", "--trials", 1, "--no-run").stdout
    assert [(row["config"], row["status"]) for row in cli_json("show", "--trials")] == [({"N": 8}, "wrong_result")]
    assert cli_json("show") == []

    task = load_task("copy_task.py")
    job = make_job(task, task.shape(1024), MI355X, task.variants, "cold")
    search = Search(job.spaces, job.shape)
    search.rule_out(screened_failures(Store(), job))
    assert sorted(candidate.config["N"] for candidate in iter(search.ask, None)) == [8, 32, 64]


def test_screening_needs_a_gpus_name():
    assert "name one" in refused("screen", "--task", "mla", "--shape", "4,64", "--device", "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["mi355x", "h100"])
def test_mla_defaults_compile(device):
    rows = cli_json(
        "screen", "--task", "mla", "--shape", "32,8192", "--device", device, "--lossy", "--trials", 3, "--no-run"
    )
    assert {row["variant"]: row["status"] for row in rows} == dict.fromkeys(
        ["triton_bf16", "triton_fp8", "triton_mxfp4"], "ok"
    )


@pytest.mark.slow
def test_every_gemm_variant_uses_the_scaled_instruction_on_gfx950():
    code = """
import json, re, torch
from autotune.core.devices import MI355X
from autotune.launches.standin.driver import assembly
from autotune.launches.standin.machine import StandInGpu
from autotune.tasks.mxfp4 import task
driver, found = StandInGpu(MI355X), []
cases = [("64,7168,2048", {}), ("83,301,832", {"WEIGHTS_LEFT": True, "BLOCK_K": 128, "KSPLIT": 7, "LOAD_CACHE": ".cg",
                                               "STORE_CACHE": ".wt", "waves_per_eu": 2})]
for variant in (variant for variant in task.variants if variant.name.startswith("triton")):
    for size, changes in cases:
        shape = task.shape(size)
        call = variant.bind(shape, None, variant.space_for(MI355X).default_config(shape) | changes)
        launches = driver.record(call, task.make_inputs(shape, torch.device("meta"), 0)).compiled
        instructions = re.findall(r"v_mfma\\w+", "".join(map(assembly, launches)))
        found.append([len(launches), sorted(set(instructions))])
print(json.dumps(found))
"""
    scaled = ["v_mfma_scale_f32_16x16x128_f8f6f4"]
    assert json.loads(python("-c", code)) == [[launches, scaled] for launches in (1, 2, 2, 3, 2, 3)]


@pytest.mark.slow
def test_too_much_lds_is_a_failure():
    code = """
from autotune.core.devices import MI355X
from autotune.workers.compiler import Compiler
from autotune.workers.transport import pack
from autotune.records import Candidate
from autotune.tasks.load import load_task
task = load_task("mla")
shape, compiler = task.shape("4,1024"), Compiler(pack(task), MI355X)
config = task.variant("triton_bf16").space_for(MI355X).default_config(shape)
config |= {"BLOCK_N": 128, "num_stages": 4, "num_warps": 8}
compiled = compiler.compile(shape, compiler.describe(shape), Candidate("triton_bf16", config))
print(compiled.status, compiled.error)
"""
    assert python("-c", code).startswith("compile_failed OutOfResources")
