import ast
import json
import math
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import triton
from format_cases import put_failure, put_range, save
from support import ROOT, cli, put_winner, python, refused, write_task

from autotune import get_best_config
from autotune.db.store import Store
from autotune.records import Series, Shape, Winner
from autotune.tasks import mla, mxfp4
from autotune.tasks.entry import Entry, bound_names, reached_definitions

ALL_VARIANTS = [(task, variant.name) for task in (mxfp4.task, mla.task) for variant in task.variants]


def export_submission(task, device):
    cli("export", "--task", task, "--format", "submission", "--device", device, "--lossy", "-o", "out.py")
    return Path("out.py").read_text()


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="kernelguard needs Python 3.11")
@pytest.mark.parametrize("task", [mxfp4.task, mla.task], ids=["mxfp4", "mla"])
def test_the_leaderboards_filter_passes_a_submission_of_all_variants(task):
    for size, variant in enumerate(task.variants, 1):
        put_winner(task.name, (size, *task.shape_sets["leaderboard"][1][1:]), variant.name, device="mi355x")
    text = export_submission(task.name, "mi355x")
    assert all(repr(variant.name) in text for variant in task.variants)
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    verdict = subprocess.run(command, input=text, capture_output=True, text=True).stdout
    assert json.loads(verdict)["should_filter"] is False, verdict


@pytest.mark.parametrize("task", [mxfp4.task, mla.task], ids=["mxfp4", "mla"])
def test_kernels_can_share_one_file(task):
    entries = [variant.prepare or variant.run for variant in task.variants]
    assert all(isinstance(entry, Entry) for entry in entries)
    nodes = [
        found.node for found in reached_definitions(*entries) if not isinstance(found.node, ast.Import | ast.ImportFrom)
    ]
    assert max(Counter(name for node in nodes for name in bound_names(node)).values()) == 1


@pytest.mark.slow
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


def export(task, form, *options):
    return cli("export", "--task", task, "--format", form, "--device", "h100", *options).stdout


@pytest.mark.parametrize("form", ["dict", "json"])
def test_ranges_are_exported_without_the_sizes_that_failed_and_read_back(form):
    task = write_task()
    put_range(task, "1..8", "only", ms=6)
    put_failure(task, 20, "only", put_range(task, "9..64", "only", ms=1))
    assert export(task, form).count("low") == 3
    put_winner(task, 8, "only", ms=9)
    cli("import", save("exported", export(task, form)), "--db", "other.sqlite")
    found = [get_best_config(task, n, device="h100", db="other.sqlite") for n in (1, 8, 19, 21)]
    expected = [(6, "range", (1, 8)), (9, "exact", None), (1, "range", (9, 19)), (1, "range", (21, 64))]
    assert [(best["ms"], best.match, best.bounds) for best in found] == expected


def put_kernel(name, shape, config, variant="triton"):
    with Store().writing() as writer:
        writer.put_winner(Winner(Series(name, shape, "sm90-132", "cold", variant, toolchain="{}"), config, 5.0))


@pytest.mark.parametrize("form", ["dict", "json"])
def test_any_value_of_a_dim_reads_back(form):
    shape = Shape(a="1", b=-math.inf, c=None, d=False, e=0.5, f="two words\n'#", g="1..2", h=0)
    put_kernel("lib.kernel", shape, {"B": (1, "x")})
    cli("import", save("exported", export("lib.kernel", form)), "--db", "other.sqlite")
    assert [(w.series.shape, w.config) for w in Store("other.sqlite").winners()] == [(shape, {"B": (1, "x")})]


def pasted(text):
    return [config.all_kwargs() for config in eval(f"[\n{text}]", {"triton": triton, "__builtins__": {}})]


def test_every_kernels_winners_can_be_pasted_once_each():
    small = {"BLOCK": 64, "waves_per_eu": 2, "num_warps": 2, "num_stages": 1, "num_ctas": 1}
    large = small | {"BLOCK": 256, "maxnreg": 128}
    for n, config in [(1, small | {"maxnreg": None}), (2, large), (3, small)]:
        put_kernel("lib.ops.scan", Shape(n=n, dtypes="x.float16"), config)
    put_kernel("lib.norm#0a1b2c", Shape(causal=True), small)
    put_kernel("lib.norm#0a1b2c", Shape(causal=True, bias=None), large)
    put_winner(write_task(), 4, "only")
    text = cli("export", "--format", "triton", "--device", "h100").stdout
    assert pasted(text) == [large, small, small, large]
    assert "# lib.ops.scan on sm90-132\n#   n=1 dtypes=x.float16: 5.00 µs cold" in text
    assert (
        "triton.Config({'BLOCK': 256, 'waves_per_eu': 2}, num_warps=2, num_stages=1, num_ctas=1, maxnreg=128)," in text
    )
    assert pasted(export("scan", "triton", "--dim", "n=2")) == [large]
    assert "no winner of a Triton kernel on gfx950-256" in refused("export", "--format", "triton", "--device", "mi355x")


def test_a_tasks_triton_winner_is_printed_though_another_variant_won():
    task = str(ROOT / "examples/softmax.py")
    put_winner(task, "4,100,bf16", "torch", 1.0)
    put_range(task, "1..64,100,bf16", "triton", ROWS=2)
    text = export(task, "triton")
    assert "rows=1..64 cols=100 dtype=bf16" in text
    assert pasted(text) == [triton.Config({"ROWS": 2, "COLS": 128}, num_warps=4).all_kwargs()]


def test_text_stays_text_in_pasted_configs():
    odd = "'\"\\\n1 / 0,\r1 / 0,\x0c{x}"
    put_kernel(f"coding: utf-7 {odd}", Shape(mode=odd), {odd: odd, "dtype": "<exit>"})
    result = cli("export", "--format", "triton", "--device", "h100")
    assert pasted(result.stdout) == [triton.Config({odd: odd, "dtype": "<exit>"}).all_kwargs()]
    assert len(ast.parse(result.stdout_bytes).body) == 1
    assert "replace the <text> of dtype" in result.stderr
