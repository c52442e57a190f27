import ast
import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import ROOT, cli, put_winner, python, refused, use_aiter, with_aiter
from test_aiter import probe

from autotune.tasks import mla, mxfp4
from autotune.tasks.entry import Entry, bound_names, reached_definitions

ALL_VARIANTS = [(task, variant.name) for task in (mxfp4.task, mla.task) for variant in task.variants]


def export_submission(task, device):
    cli("export", "--task", task, "--format", "submission", "--device", device, "--lossy", "-o", "out.py")
    return Path("out.py").read_text()


@pytest.mark.parametrize(("task", "variant"), ALL_VARIANTS, ids=[name for _, name in ALL_VARIANTS])
def test_a_submission_of_each_variant_obeys_the_rules(task, variant):
    put_winner(task.name, task.shape_sets["leaderboard"][0], variant, device="mi355x")
    text = export_submission(task.name, "mi355x")
    board = {"mxfp4": "amd-mxfp4-mm", "mla": "amd-mixed-mla"}[task.name]
    assert text.splitlines()[:2] == [f"#!POPCORN leaderboard {board}", "#!POPCORN gpu MI355X"]
    assert "stream" not in text.lower()
    imports = [ast.unparse(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [line for line in imports if "autotune" in line]
    assert ("MLA_SOURCE" in text) == (variant == "cpp")
    assert ("_decode_kernel" in text) == (task is mla.task and "triton" in variant)
    if shutil.which("ruff"):
        subprocess.run(["ruff", "check", "--isolated", "--select", "F821,F811", "out.py"], check=True)
    guard = subprocess.run(
        [sys.executable, "-m", "kernelguard", "--api-mode"], input=text, capture_output=True, text=True
    )
    assert json.loads(guard.stdout)["should_filter"] is False, guard.stdout


@pytest.mark.parametrize("task", [mxfp4.task, mla.task], ids=["mxfp4", "mla"])
def test_kernels_can_share_one_file(task):
    entries = [variant.prepare or variant.run for variant in task.variants]
    assert all(isinstance(entry, Entry) for entry in entries)
    nodes = [
        found.node for found in reached_definitions(*entries) if not isinstance(found.node, ast.Import | ast.ImportFrom)
    ]
    assert max(Counter(name for node in nodes for name in bound_names(node)).values()) == 1


@pytest.mark.parametrize(
    ("task", "variant", "changes", "shapes"),
    [
        ("mxfp4", "torch_blocked", {"BLOCK_K": 256, "KSPLIT": 2}, ["8,64,512", "3,20,64"]),
        ("mla", "torch_sdpa", {}, ["4,64", "3,5"]),
    ],
)
def test_a_submission_runs_without_our_package(task, variant, changes, shapes):
    put_winner(task, shapes[0], variant, device="cpu", **changes)
    export_submission(task, "cpu")
    output = python(ROOT / "benchmarks/exported.py", task, "out.py", "--device", "cpu", "--shape", *shapes)
    assert output.count("correct") == 2


def test_only_built_in_tasks_have_a_leaderboard():
    put_winner(task := str(ROOT / "examples/softmax.py"), "4,4,bf16", "torch")
    assert "only the built-in" in refused("export", "--task", task, "--format", "submission", "--device", "h100")


TUNED = {
    "aiter_a16wfp4": {1: {"num_warps": 2}, 24: {"num_warps": 8}, 64: {"num_stages": 3}, 10_000: {"waves_per_eu": 8}},
    "aiter_afp4wfp4": {4: {"num_warps": 2}, 24: {"num_warps": 8}, 32: {"num_stages": 3}},
}


def tune_aiter():
    return {
        (variant, m): put_winner("mxfp4", (m, 2112, 7168), variant, device="mi355x", **changes)
        for variant, by_m in TUNED.items()
        for m, changes in by_m.items()
    }


def export_aiter(*options):
    return cli("export", "--task", "mxfp4", "--format", "aiter", "--device", "mi355x", "-o", "configs", *options)


@with_aiter
def test_aiters_own_lookup_returns_our_configs(checkout, monkeypatch):
    use_aiter(monkeypatch, checkout)
    shutil.copytree(Path(checkout, "aiter/ops/triton/configs"), "configs", ignore=shutil.ignore_patterns("aot", "moe"))
    configs = tune_aiter()
    export_aiter()
    requests = [
        ["own_configs", v.replace("aiter", "gemm"), [(m, 2112, 7168)], str(Path("configs").resolve())]
        for v, m in configs
    ]
    assert [found for (found,) in probe(checkout, *requests)] == list(configs.values())


def test_what_aiters_files_cannot_express_is_said():
    configs = tune_aiter()
    put_winner("mxfp4", (20, 2112, 7168), "aiter_a16wfp4", device="mi355x", num_stages=2)
    put_winner("mxfp4", (64, 7168, 2048), "aiter_a4w4", device="mi355x", tile="128x512", log2_k_split=1)
    put_winner("mxfp4", (4, 2880, 512), "triton_fused", device="mi355x")
    warnings = export_aiter("--layout", "nested").stderr
    assert "Can't express aiter_a16wfp4 at 20,2112,7168" in warnings
    assert "Can't express the winner of 4,2880,512" in warnings

    rows = json.loads(Path("configs/gemm/gfx950-GEMM-A16WFP4_PRESHUFFLED-N=2112-K=7168.json").read_text())
    assert list(rows) == ["M_LEQ_4", "M_LEQ_32", "M_LEQ_64", "M_GEQ_8192", "any"]
    assert rows["M_LEQ_32"] == configs["aiter_a16wfp4", 24]
    assert Path("configs/gfx950/triton/gemm/gemm_afp4wfp4_preshuffled").is_dir()
    (row,) = csv.DictReader(Path("configs/a4w4_blockscale_tuned_gemm.csv").read_text().splitlines())
    assert [row[name] for name in ("gfx", "cu_num", "M", "splitK")] == ["gfx950", "256", "64", "1"]
    assert row["kernelName"] == "_ZN5aiter42f4gemm_bf16_per1x32Fp4_BpreShuffle_128x512E"
    assert "imported" in cli("import", *Path("configs").rglob("*.*"), "--db", "other.sqlite").stdout
