import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT, calls, cli, cli_json, compile_pool, python, refused, run, verdicts, write_task

from autotune import get_best_config, tune
from autotune.records import Candidate
from autotune.tasks.load import load_task


@pytest.mark.slow
def test_the_main_command_without_a_gpu(db, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    result = cli("run", "--task", "mxfp4", "--shape", "40x300x512", "--trials", 5)
    assert "No GPU found: tuning on the CPU" in result.stderr
    assert "best so far" in result.stderr
    assert all(word in result.stdout for word in ("torch_blocked", "±", "gain over default", "failures"))
    assert result.stdout.splitlines()[-1] == f"Stored in {db}"
    best = cli_json("best", "--task", "mxfp4", "--shape", "m=40,n=300,k=512", "--device", "cpu")
    assert (best["variant"], best["match"], best["stale"], best["device"]) == ("torch_blocked", "exact", False, "cpu")
    assert best["config"] in [trial["config"] for trial in cli_json("show", "--trials")]


@pytest.mark.slow
def test_repeating_a_command_resumes_it():
    task = write_task(space='{"ms": [12, 9, 6, 1]}')
    assert run(task, "--trials", 2)["shapes"][0]["new_trials"] == 2
    first = verdicts("ms")

    before = calls()
    assert run(task, "--trials", 2)["shapes"][0]["new_trials"] == 0
    assert calls() == before

    (result,) = run(task, "--trials", 50)["shapes"]
    assert (result["new_trials"], result["ended"], result["winner"]["config"]) == (2, "exhausted", {"ms": 1})
    assert result["winner"]["default_us"] > 12_000
    assert first.items() <= verdicts("ms").items()


@pytest.mark.slow
def test_each_failure_is_blamed_on_its_own_config():
    body = """
    how = config["how"]
    state["calls", how] = state.get(("calls", how), 0) + 1
    if state.get("broken"):
        raise RuntimeError("sticky fault")
    if how == "breaks process":
        state["broken"] = True
    if how == "segfault":
        os.write(2, b"last words")
        os.kill(os.getpid(), 11)
    if how == "hang":
        time.sleep(1000)
    if how == "changes inputs":
        return x.mul_(2)
    out = state.setdefault("out", torch.empty_like(x))
    if how != "leaves old output":
        out.copy_(x * 2)
    if how == "skips tail":
        out[-1] = 0
    if how == "remembers":
        return state.setdefault("memo", x * 2).clone()
    if how == "sometimes nan" and state["calls", how] % 30 == 0:
        out[0] = torch.nan
    if how.startswith("good"):
        time.sleep(0.003)
    return out
    """
    expected = {
        "good": "ok",
        "leaves old output": "wrong_result",
        "breaks process": "run_failed",
        "good too": "ok",
        "segfault": "run_failed",
        "hang": "timeout",
        "changes inputs": "wrong_result",
        "skips tail": "wrong_result",
        "remembers": "wrong_result",
        "sometimes nan": "wrong_result",
    }
    task = write_task(body, {"how": list(expected)})
    (result,) = run(task, "--sampler", "grid", "--timeout", 3)["shapes"]
    found = verdicts("how")
    assert {how: trial["status"] for how, trial in found.items()} == expected
    assert result["winner"]["config"]["how"].startswith("good")
    assert result["failures"] == {"wrong_result": 5, "run_failed": 2, "timeout": 1}
    assert "SIGSEGV" in found["segfault"]["error"]
    assert "last words" in found["segfault"]["error"]
    assert "final race" in found["sometimes nan"]["error"]


@pytest.mark.slow
def test_a_failure_is_retried_only_when_asked_or_after_an_edit():
    body = 'assert config["ms"] > 1 or os.path.exists("mended")\nreturn x * 2'
    task = write_task(body)
    run(task)
    Path("mended").touch()
    assert run(task)["shapes"][0]["winner"]["config"] == {"ms": 6}
    assert run(task, "--retry-failed", "--trials", 3)["shapes"][0]["winner"]["config"] == {"ms": 1}

    write_task(body.replace("x * 2", "x + x"))
    assert cli_json("best", "--task", task, "--shape", 600, "--device", "cpu")["match"] == "default"
    assert run(task)["shapes"][0]["new_trials"] == 3


@pytest.mark.slow
def test_a_winner_that_an_edit_breaks_is_no_longer_served():
    run(write_task())
    task = write_task("return x * 3")
    assert run(task, expect=1)["shapes"][0]["winner"] is None
    assert "wrong_result at 600" in cli("best", "--task", task, "--shape", 600, "--device", "cpu", expect=2).stderr


@pytest.mark.slow
def test_one_shape_without_a_valid_config_does_not_stop_the_rest():
    task = write_task("return x * (2 if len(x) < 600 else 0)")
    shapes = run(task, "--shape", 8, expect=1)["shapes"]
    assert [bool(result["winner"]) for result in shapes] == [False, True]


@pytest.mark.slow
def test_a_build_in_a_child_process_is_no_timeout():
    body = """
    import subprocess, sys
    if not state:
        state["built"] = subprocess.run([sys.executable, "-c", "import time\\\\nwhile time.process_time() < 3: pass"])
    return x * 2
    """.replace("\\\\n", "\\n")
    assert run(write_task(body, '{"ms": [1]}'), "--timeout", 2)["shapes"][0]["failures"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_keeps_its_trials_and_leaves_no_worker(how):
    task = write_task(space='{"ms": [1, 2, 3, 100000]}')
    options = ["run", "--task", task, "--shape", "600", "--device", "cpu", "--timing", "hot", "--sampler", "grid"]
    process = psutil.Popen([sys.executable, "-m", "autotune", *options], stderr=subprocess.PIPE, text=True)
    while not (Path("calls.log").exists() and "100000" in calls()[-1]):
        assert process.poll() is None
        time.sleep(0.05)
    children = process.children(recursive=True)
    process.send_signal(how)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert len(children) == 2
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    (result,) = cli_json(*options, "--trials", 3)["shapes"]
    assert (result["new_trials"], result["winner"]["config"]) == (0, {"ms": 1})


def test_the_example_is_keyed_by_dtype():
    example = ROOT / "examples/softmax.py"
    assert tune(example, ["64,100,bf16", (64, 100, "fp32")], device="cpu", timing="hot", trials=2).succeeded
    matches = [
        get_best_config(example, shape, device="cpu").match for shape in ("64,100,bf16", "60,99,fp32", "64,100,fp16")
    ]
    assert matches == ["exact", "nearest", "default"]
    assert "dtype must be one of" in refused("run", "--task", example, "--shape", "64,100,int4")


OWN_KERNEL = """
import torch, triton, triton.language as tl
from autotune import Space, Task, Variant, get_best_config, tune
print("cell ran")

@triton.jit
def doubled(x):
    return x * 2

@triton.jit
def kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, doubled(tl.load(x_ptr + at)))

def run(x, config):
    out = torch.empty_like(x)
    kernel[(x.numel() // config["BLOCK"],)](x, out, **config)
    return out

task = Task("scale", ("n",), lambda shape, device, seed: (torch.randn(shape["n"], device=device),), lambda x: x * 2,
            [Variant("triton", run, Space({"BLOCK": [128, 256, 512]}))])
result = tune(task, (768,), device=DEVICE, timing=TIMING)
best = get_best_config(task, (768,), device=DEVICE)
print(sorted((t.config["BLOCK"], str(t.status)) for t in result.shapes[0].trials), best.match, best.stale)
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["script", "notebook"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_tune_with_a_kernel_defined_in_place(where, device):
    source = OWN_KERNEL.replace("DEVICE", repr(device)).replace("TIMING", "'hot'" if device == "cpu" else "'graph'")
    if where == "notebook":
        pytest.importorskip("IPython")
        source = f"import IPython\nIPython.InteractiveShell.instance().run_cell({source!r}).raise_error()"
    Path("unguarded.py").write_text(source)
    output = python("unguarded.py", TRITON_INTERPRET=str(int(device == "cpu")), IPYTHONDIR=os.getcwd())
    assert output.splitlines() == ["cell ran", "[(128, 'ok'), (256, 'ok'), (512, 'wrong_result')] exact False"]


@pytest.mark.slow
def test_json_output_stays_json_when_the_task_prints():
    task = write_task("print('noise')\nreturn x * 2", extra="*(print('more noise') or ())")
    output = python("-m", "autotune", "run", "--task", task, "--shape", 4, "--device", "cpu", "--trials", 1, "--json")
    assert json.loads(output)["shapes"][0]["trials"] == 1


@pytest.mark.slow
def test_a_search_learns_from_the_neighbouring_shape_in_the_store():
    task = write_task(space='{"ms": [12, 11, 10, 9, 8, 7, 6, 1]}')
    run(task)
    (result,) = tune(task, 601, device="cpu", timing="hot", trials=2).shapes
    assert [trial.config["ms"] for trial in result.trials] == [12, 1]


@pytest.mark.slow
def test_a_compile_far_slower_than_its_kin_is_given_up():

    body = """
    from autotune.kernels.mxfp4_triton import quantise_activations
    return quantise_activations(x.bfloat16().view(1, -1), "scaled")
    """
    task = load_task(write_task(body))
    with compile_pool(task) as pool:
        shape = task.shape(64)
        layouts = pool.describe(shape)
        results = [pool.submit(shape, layouts, Candidate("only", {"ms": ms})).result() for ms in [120] * 8 + [30_000]]
    assert [result.status for result in results] == ["ok"] * 8 + ["timeout"]
