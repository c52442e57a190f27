import ast
import json
import pickle
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import cli, cli_json, put_winner, python, refused, run, write_task

import autotune
from autotune import Space, Task, Variant, get_best_config
from autotune.lookup import UnusableConfigWarning
from autotune.tasks.load import load_task


def best(task, shape, **options):
    return get_best_config(task, shape, **{"device": "h100"} | options)


def test_exact_then_nearest_legal_then_default(db):
    assert best("mxfp4", (64, 7168, 2048)).match == "default"
    assert not db.exists()
    near = put_winner("mxfp4", (64, 7168, 2048), "triton_fused", KSPLIT=8)
    put_winner("mxfp4", (64, 7168, 2048), "triton_prequant", 20.0, KSPLIT=8)
    far = put_winner("mxfp4", (4, 2880, 512), "triton_fused", num_warps=8)

    exact = best("mxfp4", [64, 7168, 2048])
    assert (exact, exact.match, exact.variant, exact.time_us, exact.stale) == (near, "exact", "triton_fused", 10, False)
    assert best("mxfp4", "64x7168x2048", variant="triton_prequant").time_us == 20
    assert (best("mxfp4", (48, 7168, 2048)), best("mxfp4", (48, 7168, 2048)).match) == (near, "nearest")
    assert best("mxfp4", (64, 7168, 1024)) == far  # 8 splits need more K
    assert best("mxfp4", (64, 7168, 2048), device="mi355x").match == "default"
    with pytest.raises(LookupError, match="match is nearest"):
        best("mxfp4", (48, 7168, 2048), strict=True)


def test_timing_modes_are_never_ranked_together():
    put_winner("mla", (4, 1024), "triton_bf16", 5.0, timing="hot")
    assert best("mla", (4, 1024)).timing == "hot"
    assert best("mla", (4, 1024), timing="cold").match == "default"
    put_winner("mla", (4, 1024), "cpp", 50.0)
    assert best("mla", (4, 1024)).variant == "cpp"
    assert best("mla", (4, 1024), timing="hot").variant == "triton_bf16"


def test_lossy_variants_are_labelled_barred_and_opted_into():
    for time_us, variant in enumerate(["triton_mxfp4", "triton_fp8", "triton_bf16"], 1):
        put_winner("mla", (4, 1024), variant, time_us)
    answers = [best("mla", (4, 1024), lossy=lossy) for lossy in (True, None, False)]
    assert [(a.variant, a.lossy) for a in answers] == [
        ("triton_mxfp4", True),
        ("triton_fp8", True),
        ("triton_bf16", False),
    ]
    assert best("mla", (4, 1024), variant="triton_mxfp4").match == "exact"
    assert "lossy" in cli("export", "--task", "mla", "--device", "h100").stdout
    assert "triton_bf16" in cli("export", "--task", "mla", "--device", "h100", "--no-lossy").stdout


def test_a_batch_size_alone_means_its_longest_tuned_kv():
    assert best("mla", 32) == best("mla", (32, 8192))
    put_winner("mla", (32, 1024), "triton_bf16", num_splits=2)
    assert (best("mla", 32).match, best("mla", 32)["num_splits"]) == ("exact", 2)
    put_winner("mla", (32, 4096), "triton_bf16", num_splits=8)
    assert best("mla", 32).tuned_shape == {"batch": 32, "kv_len": 4096}
    assert best("mla", 33).match == "nearest"


def test_a_neighbours_derived_parameters_are_computed_again():
    space = '{"B": [4, 8]}, derived={"steps": lambda config, shape: shape["n"] // config["B"]}'
    task = load_task(write_task(space=space))
    put_winner(task, 64, "only")
    assert best(task, 128) == {"B": 4, "steps": 32}
    assert (best("toy", 64).match, best("toy", 64).stale) == ("exact", None)
    with pytest.raises(LookupError, match="pass the Task"):
        best("toy", 128)


@pytest.mark.slow
def test_a_stored_config_that_its_space_no_longer_has_is_reported():
    task = write_task(space={"ms": [2, 1], "old": [0]})
    run(task)
    write_task(space={"ms": [2, 1], "new": [0]})
    with pytest.warns(UnusableConfigWarning, match="no longer has old"):
        found = get_best_config(task, 600, device="cpu")
    assert (found, found.match) == ({"ms": 2, "new": 0}, "default")
    for command in (["best", "--shape", 600], ["show"], ["run", "--shape", 600, "--timing", "hot"]):
        assert "no longer has old" in cli(*command, "--task", task, "--device", "cpu").output
    assert cli_json("show", "--task", task)[0]["unusable"] is None


@pytest.mark.slow
def test_lookups_from_threads_while_another_process_writes_and_this_one_reloads():
    def look(number):
        seen = set()
        while not done.is_set():
            seen.add(best("mla", (4, 1024 + number))["num_splits"])
        return seen

    put_winner("mla", (4, 1024), "cpp", num_splits=1)
    done = threading.Event()
    with ThreadPoolExecutor(4) as threads:
        looking = [threads.submit(look, number) for number in range(4)]
        try:
            python("-c", "from support import *; put_winner('mla', (4, 1024), 'cpp', num_splits=2)")
            assert best("mla", (4, 1024))["num_splits"] == 1
            for _ in range(20):
                autotune.reload()
                assert [best("mla", (4, 1024 + number))["num_splits"] for number in range(4)] == [2] * 4
        finally:
            done.set()
    assert all(each.result() <= {1, 2} for each in looking)


@pytest.mark.parametrize("way", ["directly", "directly, already looked up", "in a custom op"])
def test_inside_torch_compile_each_size_gets_its_own_config(way):
    task = Task(
        "t",
        ("m",),
        print,
        print,
        [Variant("v", print, Space({"B": range(99)}, default=lambda shape: {"B": shape["m"]}))],
    )
    sizes = [*range(2, 14), 2, 13]

    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * get_best_config(task, (x.shape[0],), device="cpu")["B"]

    if way == "in a custom op":
        scale = torch.library.custom_op("test::scale", scale, mutates_args=())
        scale.register_fake(torch.empty_like)
    for m in sizes if "already" in way else ():
        scale(torch.ones(m))
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: scale(x) + 1, dynamic=True, backend="aot_eager", fullgraph="custom" in way)
    assert [compiled(torch.ones(m))[0].item() - 1 for m in sizes] == sizes


def test_another_toolchain_makes_a_winner_stale(db):
    put_winner("mla", (4, 1024), "triton_bf16")
    with sqlite3.connect(db) as connection:
        connection.execute("UPDATE winners SET toolchain = json_set(toolchain, '$.triton', '3.0.0+other')")
    autotune.reload()
    assert (best("mla", (4, 1024)).match, best("mla", (4, 1024)).stale) == ("exact", True)
    assert "fresh" in refused("best", "--task", "mla", "--shape", "4,1024", "--device", "h100", "--strict")


def test_an_answer_is_a_frozen_dict():
    answer = best("mla", (4, 1024))
    with pytest.raises(TypeError):
        answer["num_splits"] = 1
    with pytest.raises(TypeError):
        answer.match = "exact"
    copy = pickle.loads(pickle.dumps(answer))
    assert (dict(**copy), copy.variant) == (answer, "triton_bf16")


def test_a_lookup_loads_nothing_heavy():
    put_winner("mxfp4", (4, 64, 64), "triton_fused")
    code = """
import sys, autotune
print(autotune.get_best_config("mxfp4", (4, 64, 64), device="h100").stale)
print({"torch", "triton", "sqlalchemy", "optuna", "click", "numpy", "rich"} & set(sys.modules))
"""
    assert python("-c", code).split() == ["False", "set()"]


def test_exports_hold_the_winners(db):
    assert "no such winner" in refused("export", "--task", "mxfp4", "--device", "h100")
    config = put_winner("mxfp4", (4, 64, 64), "triton_fused")
    literal = cli("export", "--task", "mxfp4", "--device", "h100", "--format", "dict").stdout
    assert ast.literal_eval(literal) == {(4, 64, 64): {"variant": "triton_fused", "config": config}}
    cli("export", "--task", "mxfp4", "--device", "h100", "--format", "json", "-o", "out.json")
    assert json.loads(Path("out.json").read_text())["winners"][0]["config"] == config
    assert "can't write" in refused("export", "--task", "mxfp4", "--device", "h100", "-o", "no/such/folder")
    assert "not overwritten" in refused("export", "--task", "mxfp4", "--device", "h100", "-o", db)


def test_users_text_stays_text():
    word = "[bold]'\"\n); DROP TABLE winners; --"
    task = write_task(space=repr({"word": [word], "pair": [(1, 2)]}))
    put_winner(task, 4, "only")
    assert "[bold]" in cli("show").stdout
    assert cli_json("show")[0]["config"]["word"] == word
    exported = ast.literal_eval(cli("export", "--task", task, "--device", "h100").stdout)
    assert exported[4,]["config"] == {"word": word, "pair": (1, 2)}


def test_the_first_dim_counts_double_in_nearness():
    put_winner("mla", (64, 1024), "triton_bf16")
    put_winner("mla", (32, 3000), "triton_bf16")
    assert best("mla", (32, 1024)).tuned_shape == {"batch": 32, "kv_len": 3000}
