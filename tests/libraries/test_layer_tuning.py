"""The runtimes' layers, from a model or a program to what is served and exported, with a mock of vLLM."""

import importlib
import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import cli, cli_json

from autotune.check.closeness import excess
from autotune.core.devices import CPU, resolve_device
from autotune.db.rows import read_ranges
from autotune.db.store import Store
from autotune.errors import InputError
from autotune.libraries.runtimes import launching, problems
from autotune.libraries.runtimes.layers import AS_IS, VARIANT, Layer
from autotune.libraries.runtimes.lookups import KERNELS
from autotune.libraries.runtimes.nearest_keys import nearest_row
from autotune.libraries.runtimes.tuned import LayerEvidence, stretches_by_layer
from autotune.libraries.runtimes.tuning import LayersResult, ours_to_tune
from autotune.records import RangeWinner, Series, Winner
from autotune.tasks.load import load_task
from autotune.tuning.buckets import buckets_of

MOE = "4,32,64,4,bf16,0,0,0,1"
PROGRAM = """
import json, torch
from vllm.model_executor.layers.fused_moe import fused_moe as moe
import vllm.model_executor.layers.fused_moe as package

def call(m, k=64, dtype=torch.bfloat16):
    x, w1, w2 = (torch.ones(size, dtype=dtype) for size in ((m, k), (4, 64, k), (4, k, 32)))
    moe.fused_experts_impl(x, w1, w2, torch.ones(m, 4), torch.zeros(m, 4, dtype=torch.int32))
    return moe.used[-1]["BLOCK_SIZE_M"]

found = {m: call(m) for m in range(8, 18)} | {"k": call(12, k=32), "dtype": call(12, dtype=torch.half)}
found["another kernel"] = moe.try_get_optimal_moe_config((4, 64, 64), (4, 64, 32), 4, None, 12)["BLOCK_SIZE_M"]
package.override = moe.override = {"BLOCK_SIZE_M": 8}
print(json.dumps(found | {"override": call(12)}))
"""
SSM_PROGRAM = """
import multiprocessing, torch

def serve(heads):
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
    state, x, b = torch.ones(2, heads, 32, 2), torch.ones(1, heads, 32), torch.ones(1, 1, 2)
    selective_state_update(state, x, x, state[0], b, b, x[0], x[0], torch.tensor([1]), x.clone())

if __name__ == "__main__":
    workers = [multiprocessing.get_context("fork").Process(target=serve, args=[heads]) for heads in (1, 2, 2)]
    [each.start() for each in workers], [each.join() for each in workers]
"""


@pytest.fixture
def vllm(monkeypatch):
    site = Path("site").absolute()
    modules = [KERNELS[f"vllm_{kind}"].users[0] for kind in ("moe", "gemm", "ssm")]
    for module in [*modules, "vllm.model_executor.layers.fused_moe.__init__"]:
        (path := site.joinpath(*module.split(".")).with_suffix(".py")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("mock_vllm") / "kernels.py", path)
    (site / "vllm" / "__init__.py").touch()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")]))
    yield site / "vllm"
    launching._imported.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def served():
    command = [sys.executable, "-m", "autotune", "exec", "--db", "store", "--log", "log"]
    ended = subprocess.run([*command, "--", sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    return json.loads(ended.stdout), ended.stderr


@pytest.mark.slow
def test_a_tuned_range_is_served_and_exported_but_no_config_that_is_wrong_within_it(vllm):
    options = "--device", "cpu", "--db", "store", "--trials", 10, "--json"
    (layer,) = json.loads(cli("run", "--task", "vllm_moe", "--shape", f"9..16,{MOE}", *options).stdout)["layers"]
    ((low, high, winner),) = (each.values() for each in layer["buckets"])
    assert (low, high) == (9, 16) and winner["time_us"] < winner["default_us"]
    found, _ = served()
    assert found["11"] == 32 and found["16"] in (32, 64)
    assert [found[each] for each in ("8", "17", "k", "dtype", "another kernel", "override")] == [16] * 5 + [8]
    summary = cli_json("show", "--log", "log")
    assert [(row["hit"], [key["m"] for key in row["keys"]]) for row in summary["served"]] == [
        (False, [8, 17, 12, 12]),
        (True, [*range(9, 17)]),
    ]
    assert summary["commands"] == [f"autotune run --db {Path('store').absolute()} --from log"]
    with mock.patch("autotune.cli.layers.tune_layers", return_value=LayersResult("cold", Path())) as tuned:
        cli("run", "--from", "log", "--device", "cpu", "--json", expect=1)
    asked = [(layer.dims["k"], layer.dims["dtype"]) for layer in tuned.call_args[0][0]]
    assert asked == [(64, "bf16"), (32, "bf16"), (64, "fp16")]

    h100, store = resolve_device("h100"), Store(Path("store").absolute())
    with store.writing() as writer:  # files are named after a GPU
        for put, winners in ((writer.put_winner, store.winners()), (writer.put_range, read_ranges(store.path))):
            for each in winners:
                put(replace(each, series=replace(each.series, device=h100.key)))
    cli("export", "--format", "vllm", "--db", "store", "--device", "h100", "-o", "out")
    written = json.loads(Path("out/E=4,N=32,device_name=NVIDIA_H100_80GB_HBM3.json").read_text())
    rows = {int(key): row for key, row in written.items()}
    assert [nearest_row(rows, m)["BLOCK_SIZE_M"] for m in range(8, 18)] == [found[str(m)] for m in range(8, 18)]
    assert [nearest_row(rows, m)["num_warps"] for m in (1, 5, 6, 17, 9000)] == [4, 4, 8, 8, 8]
    assert not any(AS_IS in row for row in rows.values())

    with (vllm / "model_executor/layers/fused_moe/fused_moe.py").open("a") as file:
        file.write("UPGRADED = True\n")
    found, said = served()
    assert found["11"] == 16 and "repeat the `autotune run`" in said


@pytest.mark.slow
def test_a_programs_layers_are_found_in_every_process_and_no_tensor_is_saved(vllm, monkeypatch):
    from autotune.capture.folder import CaptureFolder
    from autotune.libraries.runtimes import tuning

    saved, notes = [], CaptureFolder.notes
    monkeypatch.setattr(CaptureFolder, "notes", lambda self: saved.extend(self.launch_folders()) or notes(self))
    monkeypatch.setattr(tuning, "_MOST_SEQUENCES", 2)
    Path("serve.py").write_text(SSM_PROGRAM)
    ended = cli("run", "--device", "cpu", "--trials", 3, "--json", "--", sys.executable, "serve.py")
    layers = json.loads(ended.stdout)["layers"]
    dims = {"headdim": 32, "dstate": 2, "ngroups": 1, "cache_dtype": "float32"}
    assert [each["dims"] for each in layers] == [{"nheads": 1, **dims}, {"nheads": 2, **dims}]
    assert all(bucket["winner"] for each in layers for bucket in each["buckets"]) and not saved
    assert "2 of 2: vllm_ssm" in ended.stderr and " s left" in ended.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--task", "sglang_gemm", "--shape", "1,128,128,128,128"], "pip install sglang"),
        (["--task", "vllm_moe", "--shape", "1,4,32,64,2,fp4,0,0,0,1"], "dtype must be one of"),
        (["--task", "vllm_moe", "--shape", "1..9,4,32,64,9,bf16,0,0,0,1"], "topk is more"),
        (["--task", "vllm_moe", "--shape", "1,4,32,64,2,int4_w4a16,0,0,0,1"], "size of a group"),
        (["--task", "vllm_gemm", "--shape", "1,128..256,128,128,128"], "only m can be a range"),
        (["--task", "vllm_gemm", "--shape", "1..9999999,128,128,128,128"], "at most"),
        (["--task", "mla", "--tp", 2], "--tp needs --model"),
        (["--model", "config.json", "--task", "mla"], "--task does not go with --model"),
        (["--model", "config.json", "--", "python"], "--model does not go with a command"),
        (["--model", "config.json", "--runtime", "sglang"], "pip install sglang"),
        (["--model", "config.json", "--cluster", "tcp://127.0.0.1:1"], "can't go to a --cluster"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_the_cause(vllm, words, cause):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    Path("config.json").write_text(json.dumps({"architectures": ["MixtralForCausalLM"], **sizes}))
    if "sglang" in cause and importlib.util.find_spec("sglang"):
        pytest.skip("SGLang is installed")
    assert cause in cli("run", "--device", "cpu", "--db", "store", *words, expect=2).stderr
    assert not Path("store").exists()


@pytest.mark.parametrize("device", ["h100", "mi355x"])
@pytest.mark.parametrize("task", ["vllm_moe", "sglang_moe", "vllm_gemm", "sglang_gemm"])
def test_no_config_has_a_k_tile_across_blocks_or_an_option_that_its_kernel_lacks(task, device):
    task = load_task(task)
    shape = task.shape("64,8,256,512,2,fp8_w8a8,64,64,0,1" if "e" in task.dims else "64,256,512,64,64")
    configs = list(task.variants[0].space_for(resolve_device(device)).sample(shape, random.Random(0), 300))
    assert {config["BLOCK_SIZE_K"] for config in configs} == {64} and not any(each[AS_IS] for each in configs)
    assert {"SPLIT_K" in config for config in configs} == {task.name == "vllm_moe"}
    assert {"waves_per_eu" in config for config in configs} == {device == "mi355x"}


@pytest.mark.parametrize("form", ["fp8_w8a8,0,0,0", "fp8_w8a8,32,32,0", "int8_w8a8,0,0,1", "int4_w4a16,0,32,0"])
def test_quantised_experts_give_outputs_of_a_size_that_shows_a_wrong_scale(form):
    task = load_task("vllm_moe")
    *inputs, dims = task.make_inputs(task.shape(f"16,4,64,128,2,{form},1"), torch.device("cpu"), 0)
    right, scales = task.reference(*inputs, dims), problems.experts_of(dims, torch.device("cpu")).down.scales
    scales.copy_(scales.roll(1, -1 if scales.shape[-1] > 1 else 1))
    wrong = task.reference(*inputs, dims)
    problems.experts_of.cache_clear()
    assert 0.05 < right.float().std() < 5 and excess(wrong, right, task.tolerance) > 2


def test_sizes_whose_second_gemm_has_a_kernel_of_its_own_are_left_to_vllm(vllm):
    layer = Layer.of("vllm_moe", load_task("vllm_moe").shape("1,256,256,7168,8,fp8_w8a8,128,128,0,1"))
    (folder := vllm / "model_executor/layers/fused_moe/configs").mkdir()
    rows = {size: {"USE_TMA": size == 1024} for size in (512, 1024, 4096)}
    name = "E=256,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128]_down.json"
    (folder / name).write_text(json.dumps(rows))
    buckets = buckets_of({}, [512, 1024, 2048, 3072], 1, 4096, {})
    assert [each.high for each in ours_to_tune(buckets, layer, resolve_device("h200"))] == [512, 4096]
    assert ours_to_tune(buckets, layer, resolve_device("h100")) == buckets


def test_routing_is_uneven_and_always_reaches_this_gpu():
    task = load_task("vllm_moe")
    chosen = task.make_inputs(task.shape("2048,128,8,8,8,bf16,0,0,0,1"), torch.device("cpu"), 0)[2]
    counts = chosen.flatten().bincount()
    assert counts.max() > 2 * 128 > 4 * counts.min() and all(len(set(row)) == 8 for row in chosen.tolist())
    for seed in range(20):
        assert task.make_inputs(task.shape("1,2,8,8,1,bf16,0,0,0,64"), torch.device("cpu"), seed)[2].min() < 2


@pytest.mark.parametrize("ep", [1, 4])
def test_every_seed_gives_a_moe_the_same_work_on_other_experts(ep):
    task = load_task("vllm_moe")
    shape = task.shape(f"8,32,8,8,4,bf16,0,0,0,{ep}")
    loads = [
        task.make_inputs(shape, torch.device("cpu"), seed)[2].flatten().bincount(minlength=32)[:32] for seed in range(6)
    ]
    assert len({tuple(each.sort().values.tolist()) for each in loads}) == 1
    assert len({tuple(each.tolist()) for each in loads}) == 6


@pytest.mark.parametrize("is_last", [False, True])
def test_sizes_with_no_winner_keep_the_runtimes_configs_and_only_a_whole_layer_has_no_end(is_last):
    layer = Layer.of("vllm_gemm", load_task("vllm_gemm").shape("1,128,128,128,128"))
    small, large, ours = ({"BLOCK_SIZE_M": rows} for rows in (16, 64, 32))
    evidence = LayerEvidence([(1, small), (7, large)], is_last).as_stored()

    def at(size):
        return Series("vllm_gemm", layer.at(size), CPU.key, "cold", VARIANT)

    winners = [
        Winner(at(12), large | {AS_IS: True}, 1.0, evidence=evidence),
        RangeWinner(at(16), ours | {AS_IS: False}, 1.0, evidence=evidence, dim="m", low=9),
    ]
    end = [(13, None, ours, True)] if is_last else [(13, 16, ours, True), (17, None, large, False)]
    start = [(1, 6, small, False), (7, 8, large, False), (9, 11, ours, True), (12, 12, large, False)]
    assert stretches_by_layer(winners) == {layer: [*start, *end]}


def test_a_layer_is_known_by_its_dims_however_a_flag_is_typed():
    task = load_task("vllm_moe")
    typed = [task.shape(f"1,4,32,64,2,fp8_w8a8,0,0,{flag},1") for flag in ("1", "True")]
    assert len({Layer.of(task.name, each).at(1).key for each in typed}) == 1
    with pytest.raises(InputError, match="per_channel_quant"):
        task.shape("1,4,32,64,2,fp8_w8a8,128,128,1,1")
