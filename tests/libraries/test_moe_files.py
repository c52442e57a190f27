"""The MoE config files of vLLM and SGLang, for a task of the user's own."""

import json
from pathlib import Path

import pytest
import triton
from format_cases import MOE_JSON, MOE_NAME, MOE_ROWS, MOE_TASK, files_below, moe_row, put_failure, put_range, save
from runtime_cases import install, rows_of
from support import cli, cli_json, put_winner, refused

from autotune import get_best_config
from autotune.tasks.load import load_task

LAYER = "4,64,128,2,bf16"
SGLANG = Path("configs", "triton_" + triton.__version__.partition("+")[0].replace(".", "_"))


@pytest.fixture(autouse=True)
def no_runtimes(monkeypatch):
    install(monkeypatch, {})


def take(path, *options):
    return cli("import", path, "--task", MOE_TASK, "--dim", "K=128", "--dim", "topk=2", *options)


def win(tokens, layer=LAYER, **changes):
    return put_winner(MOE_TASK, f"{tokens},{layer}", "triton", **changes)


def export(*options, task=MOE_TASK, device="h100"):
    return cli("export", "--task", task, "--format", "vllm", "--device", device, "-o", "out", *options).stderr


def runtimes_choice(tokens):
    rows = json.loads(Path("out", MOE_NAME).read_text())
    return rows[min(filter(str.isdecimal, rows), key=lambda key: abs(int(key) - tokens))]


def write_moe_task(dims, params='"GROUP_SIZE_M": [1]'):
    source = f"""
import time, torch
from autotune import Space, Task, Variant

def run(x, config):
    time.sleep(0.001 if config["BLOCK_SIZE_M"] == 48 else 0.004)
    return x * 2

space = Space({{"BLOCK_SIZE_M": [16], "BLOCK_SIZE_N": [32], "BLOCK_SIZE_K": [64], {params}}})
variants = [Variant("mine", run, space, precompile=False)]
task = Task("mine", {dims}, lambda shape, device, seed: (torch.full((9,), seed + 1.0),), lambda x: x * 2, variants)
"""
    return str(save("mine.py", source))


def test_a_file_is_served_and_goes_back_unchanged():
    path = save(f"out/{MOE_NAME}", MOE_JSON.replace('"num_warps"', '"kpack": 2,\n    "num_warps"'))
    assert "left out kpack" in take(path).stderr
    best = get_best_config(MOE_TASK, f"48,{LAYER}", device="h100")
    assert (best, best.match, best.origin) == (MOE_ROWS["48"], "exact", "imported")
    before = files_below("out")
    assert "No change" in export()
    assert files_below("out") == before


@pytest.mark.slow
def test_an_imported_config_is_raced_though_the_space_does_not_list_it():
    task = write_moe_task(("m", "e", "n"))
    cli(
        "import",
        save("E=4,N=64,device_name=Other_GPU.json", json.dumps({"8": moe_row(48)})),
        "--task",
        task,
        "--device",
        "cpu",
    )
    cli("run", "--task", task, "--shape", "8,4,64", "--device", "cpu", "--timing", "hot")
    assert {trial["config"]["BLOCK_SIZE_M"] for trial in cli_json("show", "--trials") if trial["time_us"]} == {16, 48}


def test_a_winner_changes_its_own_row_alone():
    take(save(f"out/{MOE_NAME}", MOE_JSON))
    rows = {"16": win(16, num_warps=8), "48": win(48, num_stages=5)}
    export()
    in_order = {key: (MOE_ROWS | rows)[key] for key in ("triton_version", "1", "16", "48", "512")}
    assert files_below("out") == {MOE_NAME: json.dumps(in_order, indent=2).encode()}


def test_the_nearest_key_gives_what_a_lookup_gives_throughout_a_range():
    save(f"out/{MOE_NAME}", MOE_JSON)
    put_range(MOE_TASK, f"1..10,{LAYER}", "triton", num_warps=8)
    large = put_range(MOE_TASK, f"11..100,{LAYER}", "triton", num_stages=4)
    win(64, num_stages=5)
    put_failure(MOE_TASK, f"30,{LAYER}", "triton", large)
    assert f"failed at 30,{LAYER}" in export()
    task = load_task(MOE_TASK)
    for tokens in set(range(1, 101)) - {30}:
        assert runtimes_choice(tokens) == get_best_config(task, f"{tokens},{LAYER}", device="h100")
    assert runtimes_choice(30) != large
    assert runtimes_choice(512) == MOE_ROWS["512"]


def test_a_winner_that_nothing_vouches_for_serves_only_the_sizes_that_it_passed_between():
    task = write_moe_task(("m", "e", "n"), '"GROUP_SIZE_M": [1, 8]')
    for tokens in (32, 101, 301):
        put_winner(task, (tokens, 4, 64), "mine", GROUP_SIZE_M=8)
    assert "give the task's .py file" in refused(
        "export", "--task", "mine", "--format", "vllm", "--device", "h100", "-o", "out"
    )
    export(task=task)
    assert [m for m in range(1, 999) if runtimes_choice(m)["GROUP_SIZE_M"] == 8] == [32, *range(101, 302)]
    assert "No change" in export(task=task)


def test_each_runtime_gets_its_own_name_and_reads_back():
    task = write_moe_task(("batch", "num_experts", "N", "dtype", "block_n", "block_k"), '"UNROLL": [2]')
    put_winner(task, "8,256,512,fp8_w8a8,128,128", "mine", device="mi355x")
    assert "Can't express UNROLL" in export(task=task, device="mi355x")
    name = "E=256,N=512,device_name=AMD_Instinct_{},dtype=fp8_w8a8,block_shape=[128,{}128].json".format
    assert files_below("out").keys() == {name("MI355X", ""), name("MI355_OAM", ""), str(SGLANG / name("MI355X", " "))}
    for number, (path, text) in enumerate(files_below("out").items()):
        assert json.loads(text) == {
            "8": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
        }
        cli("import", Path("out", path), "--task", task, "--db", db := f"{number}.sqlite")
        assert get_best_config(task, "8,256,512,fp8_w8a8,128,128", device="mi355x", db=db).match == "exact"


def test_what_a_name_needs_and_the_task_lacks_is_asked_for():
    put_winner(task := write_moe_task(("rows",)), 8, "mine")
    assert "give --dim e=VALUE" in refused(
        "export", "--task", task, "--format", "vllm", "--device", "h100", "-o", "out"
    )
    export("--dim", "E=4,N=64", "--layout", "nested", task=task)
    assert list(files_below("out")) == [str(SGLANG / MOE_NAME)]


def test_shapes_that_would_share_a_file_must_be_chosen_among():
    win(8)
    other = win(8, "4,64,256,2,bf16", num_warps=8)
    message = refused("export", "--task", MOE_TASK, "--format", "vllm", "--device", "h100", "-o", "out")
    assert "choose with --dim k=128 or --dim k=256" in message
    export("--dim", "k=256")
    assert runtimes_choice(8) == other


def test_dims_that_a_file_does_not_say_come_from_known_shapes():
    path = save(MOE_NAME, MOE_JSON)
    assert "give --dim k=VALUE --dim topk=VALUE" in refused("import", path, "--task", MOE_TASK)
    win(8, "4,64,256,3,fp16")
    cli("import", path, "--task", MOE_TASK)
    assert get_best_config(MOE_TASK, "512,4,64,256,3,fp16", device="h100") == MOE_ROWS["512"]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("tuned.json", "", "", "only its name says which layer"),
        (MOE_NAME.replace(".json", ",dtype=int4_w4a16,backend=flydsl.json"), "", "", "not the name of a file"),
        (MOE_NAME.replace(".json", ",dtype=fp8_w8a8.json"), "", "", "does not suit task fused_moe"),
        (MOE_NAME.replace("80GB_HBM3", "PCIe"), "", "", "give --device"),
        (MOE_NAME, '"48"', '"many"', "bad row many: its key must be a number of tokens"),
        (MOE_NAME, '"num_warps": 4', '"num_warps": "4"', "bad row 1: num_warps must be a positive whole number"),
    ],
)
def test_a_bad_file_is_named(db, name, old, new, cause):
    assert cause in refused(
        "import", save(name, MOE_JSON.replace(old, new)), "--task", MOE_TASK, "--dim", "k=64,topk=1"
    )
    assert not db.exists()


def rows_written(pattern):
    return {path.name: rows_of(path) for path in Path("out").glob(pattern)}


@pytest.mark.parametrize("ending", ["_down", ",per_channel_quant=True", ",dtype=fp8_w8a8"])
def test_a_sibling_that_the_task_has_no_dim_for_does_not_replace_the_file(ending):
    task = write_moe_task(("m", "e", "n"))
    for name, block_m in ((MOE_NAME, 32), (MOE_NAME.replace(".json", f"{ending}.json"), 64)):
        save(f"triton_3_8_0/{name}", json.dumps({"16": moe_row(block_m)}))
    assert "passed over 1 file(s)" in cli("import", "triton_3_8_0", "--task", task).stderr
    assert get_best_config(task, (16, 4, 64), device="h100")["BLOCK_SIZE_M"] == 32


def test_foreign_files_are_passed_over_and_none_is_taken_for_the_given_gpu():
    other = json.dumps({"48": moe_row(128)})
    foreign = {
        MOE_NAME.replace("H100_80GB_HBM3", "L40S"): other,
        MOE_NAME.replace(".json", ",dtype=int8_w8a16.json"): other,
        MOE_NAME.replace(".json", ",dtype=int4_w4a16,backend=flydsl.json"): '{"16": {"tile_m": 16}}',
        MOE_NAME.replace(".json", ",dtype=nvfp4_emulation.json"): json.dumps({"16": {"fc1": moe_row(16)}}),
    }
    paths = [save(f"in/{name}", text) for name, text in (foreign | {MOE_NAME: MOE_JSON}).items()]
    said = take("in", "--device", "h100").stderr
    assert [said.count(f"passed over {count} file(s)") for count in (1, 2)] == [2, 1]
    assert get_best_config(MOE_TASK, f"48,{LAYER}", device="h100") == MOE_ROWS["48"]
    assert "is for NVIDIA_L40S" in refused("import", paths[0], "--task", MOE_TASK, "--device", "h100")


def test_a_winner_is_not_lent_to_sizes_that_the_runtime_ships_rows_for(monkeypatch):
    other = "E=9,N=9,device_name=NVIDIA_H200.json"
    shipped = {1: moe_row(16), 48: moe_row(32), 512: moe_row(64)}
    install(monkeypatch, {("vllm", "moe"): {MOE_NAME: shipped}, ("sglang", "moe"): {f"triton_3_1_0/{other}": shipped}})
    tuned = {}
    for tokens in (16, 300):
        tuned[tokens] = win(tokens, num_warps=8)
        export("--layout", "flat")
        for m in range(1, 600):
            assert runtimes_choice(m) == tuned.get(m, shipped[1 if m < 25 else 48 if m <= 280 else 512])
    assert "No change" in export()
    export("--layout", "nested")
    assert rows_written("configs/triton_3_1_0/*") == {other: shipped}


def test_each_runtime_gets_the_names_and_rows_of_quantised_layers_that_it_reads():
    task = write_moe_task(("m", "e", "n", "dtype", "block_n", "block_k"))
    for layer in ("int4_w4a16,0,128", "int8_w8a8,0,0", "fp8,32,32"):
        row = put_winner(task, f"16,8,512,{layer}", "mine")
    assert "vLLM has no name for int8_w8a8" in export(task=task)
    name = "E=8,N={},device_name=NVIDIA_H100_80GB_HBM3{}.json".format
    assert rows_written("*.json") == {
        name(512, ",dtype=int4_w4a16"): {16: row | {"SPLIT_K": 1}},
        name(512, ""): {16: row},
        name(512, ",dtype=fp8_w8a8,block_shape=[32,32]"): {16: row},
    }
    assert rows_written("configs/*/*") == {
        name(256, ",dtype=int4_w4a16"): {16: row},
        name(512, ",dtype=int8_w8a8"): {16: row},
        name(512, ",dtype=fp8_w8a8,block_shape=[32, 32]"): {16: row | {"BLOCK_SIZE_K": 32}},
    }
    cli("import", "out" / SGLANG / name(256, ",dtype=int4_w4a16"), "--task", task, "--db", "new.sqlite")
    assert get_best_config(task, "16,8,512,int4_w4a16,0,0", device="h100", db="new.sqlite").match == "exact"


def test_another_models_configs_neither_get_this_gpus_name_nor_hide_its_shipped_rows(monkeypatch):
    take(save("E=8,N=64,device_name=NVIDIA_H200.json", MOE_JSON))
    install(monkeypatch, {("vllm", "moe"): {MOE_NAME: MOE_ROWS}})
    win(48, device="h200", num_warps=8)
    export("--layout", "flat")
    assert files_below("out").keys() == {MOE_NAME}
    assert runtimes_choice(48) == MOE_ROWS["48"]
