"""A captured kernel's winner is served only on evidence that could have refuted it."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, refused, start

from autotune.capture.draws import draw_into, places_in_order
from autotune.capture.folder import DRAWS

FAULTS = [sys.executable, ROOT / "tests/programs/faults.py"]
TUNED = [
    *("warm_ups", "most_drop_the_tail", "round_size", "awkward_size", "most_skip_stores", "hidden_dtype"),
    *("slightly_off", "skipped_update", "race", "partial_sums", "late_sign"),
]
pytestmark = pytest.mark.xdist_group("evidence")
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it counts on the largest tile being the fastest")


def output_of(*command, status=0):
    process = start(*command)
    output, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (status, False), errors
    return json.loads(output)


def run(db, *launches, options=("--trials", 3), status=0):
    """Each kernel's rows."""
    result = output_of(
        "run", "--timing", "hot", *options, "--db", db, "--json", "--", *FAULTS, *launches, status=status
    )
    rows = {}
    for row in result["kernels"]:
        rows.setdefault(row["kernel"].partition("#")[0].removeprefix("faults.").removesuffix("_kernel"), []).append(row)
    return rows


def served(db, *launches):
    return output_of("exec", "--db", db, "--", *FAULTS, *launches)


def wrong_tiles(row):
    return [each["config"]["B"] for each in row["wrong"]]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    db = tmp_path_factory.mktemp("evidence") / "store.sqlite"
    return run(db, *TUNED, status=1), db


@pytest.mark.slow
def test_no_planted_fault_is_served(planted):
    assert served(planted[1], *TUNED, "real_sums")["wrong"] == []


@pytest.mark.slow
@on_the_cpu
@pytest.mark.parametrize(
    ("kernel", "wrong", "why"),
    [
        ("copy", 256, "never written"),
        ("unsigned", 256, "in another launch with the same key"),
        ("slightly_off", 256, "a tolerance of 0.0001"),
        ("update", 256, "an update is off"),
        ("racy", 256, "changes between calls"),
        ("partial_sums", 128, "add up to another total"),
    ],
)
def test_only_the_faulty_config_is_named_and_an_honest_one_wins(planted, kernel, wrong, why):
    (row,) = planted[0][kernel]
    assert (wrong_tiles(row), row["winner"]["config"]["B"] != wrong) == ([wrong], True)
    assert why in row["wrong"][0]["error"]


@pytest.mark.slow
def test_launches_on_zeros_nan_and_infinity_are_tuned_on_fresh_values(planted):
    rows = [row for row in planted[0]["sum"] if row["key"]["n"] != 144]
    assert [(wrong_tiles(row), bool(row["winner"])) for row in rows] == [([128], True)] * 3


@pytest.mark.slow
def test_a_majority_that_skips_stores_or_inputs_outvotes_nobody(planted):
    (summing,) = (row for row in planted[0]["sum"] if row["key"]["n"] == 144)
    for row, why in ((summing, "ignore a part of x"), (planted[0]["skipping"][0], "leave unwritten")):
        assert (row["winner"], row["wrong"], why in row["remark"]) == (None, [], True)


@pytest.mark.slow
@on_the_cpu
def test_each_dtype_inside_a_tuple_gets_its_own_winner(planted):
    assert served(planted[1], "hidden_dtype")["ran"] == {"pair_kernel": [128, 64]}


@pytest.mark.slow
@on_the_cpu
def test_a_later_run_overrules_a_winner_and_times_a_heavier_launch_anew(db):
    assert run(db, "round_size")["copy"][0]["winner"]["config"]["B"] == 256
    (row,) = run(db, "awkward_size", "large_size")["copy"]
    assert (wrong_tiles(row), row["winner"]["config"]["B"], row["new_trials"]) == ([256], 64, 2)


@pytest.mark.slow
def test_a_config_under_which_the_program_failed_is_avoided_and_nothing_rests_on_it(db):
    first = run(db, "checks_itself", status=1)
    assert [row["winner"] for rows in first.values() for row in rows] == [None, None]
    assert "ran after faults.one_block_kernel" in first["copy"][0]["remark"]
    second = run(db, "checks_itself", status=1)
    assert (second["one_block"][0]["wrong"], second["one_block"][0]["winner"]) == ([], None)
    assert second["copy"][0]["winner"]
    assert served(db, "checks_itself")["wrong"] == []


@pytest.mark.slow
def test_a_wrong_config_that_made_the_program_fail_costs_only_the_later_kernels_and_only_once(db):
    first = run(db, "fails_by_a_minority", status=1)
    assert (wrong_tiles(first["smallest_is_wrong"][0]), first["copy"][0]["winner"]) == ([32], None)
    assert all(row["winner"] for rows in run(db, "fails_by_a_minority").values() for row in rows)


@pytest.mark.slow
@on_the_cpu
def test_widened_tiles_hold_only_for_checked_sizes_and_a_whole_list_and_never_for_a_page_size(db):
    rows = run(db, "widened", "pages_in_order", options=("--widen", "--trials", 5))
    tile = rows["widened"][0]["winner"]["config"]["B"]
    assert (tile > 32, rows["pages"][0]["winner"]["config"]["BLOCK"]) == (True, 16)
    result = served(db, "widened", "widened_elsewhere", "widened", "cut_list", "scattered_pages")
    assert result == {"wrong": [], "ran": {"widened_kernel": [tile, 32, tile, 16]}}


@pytest.mark.slow
def test_a_wrong_tile_in_a_long_list_is_named_with_all_its_configs(db):
    (row,) = run(db, "long_list", options=("--trials", 9))["long_list"]
    assert (wrong_tiles(row), row["winner"]["config"]["B"] < 128) == ([128] * 3, True)


@pytest.mark.slow
def test_a_program_outlives_the_loss_of_its_capture_folder(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    program = "import faults, os; faults.round_size(); os.system('rm -r $TMPDIR/*'); print(faults.race())"
    paths = os.pathsep.join([str(ROOT / "tests/programs"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": paths}
    output, errors = start("run", "--", sys.executable, "-c", program, env=environment).communicate()
    assert (output, "Traceback" in errors, "can't be saved" in errors) == ("True\n", False, True)


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_fresh_values_vary_and_keep_to_the_sign_and_range_that_were_seen(draw, dtype):
    torch.manual_seed(0)
    for seen in (-torch.rand(8, 64) - 1, torch.ones(8, 64), torch.rand(8, 64).where(torch.rand(64) < 0.5, torch.nan)):
        tensor = seen.to(dtype).T
        finite = tensor.float()[tensor.float().isfinite()]
        draw_into("x", tensor := tensor.clone(), draw, seed=1)
        drawn = tensor.float()
        assert (drawn * finite.sum().sign() >= 0).all()
        assert drawn.abs().max() <= finite.abs().max()
        assert len(drawn.unique()) > 4


def test_indices_in_order_are_shuffled_but_neither_padding_nor_boundaries():
    table = torch.tensor([[1, 2, 3, 0, 0], [4, 5, 6, 7, 0]])
    draw_into("block_table", shuffled := table.clone(), DRAWS[0], seed=0)
    assert sorted(shuffled.flatten().tolist()) == sorted(table.flatten().tolist())
    assert (shuffled[:, :3] != table[:, :3]).all()
    assert shuffled[:, -1].tolist() == [0, 0]
    assert places_in_order("cu_seqlens", torch.arange(9)) is None
    assert places_in_order("table", torch.tensor([5, 1, 2, 9, 7, 3, 8, 0])) is None


@pytest.mark.slow
def test_changed_code_is_neither_served_nor_exported_until_the_named_command_has_run(db):
    text = f"import sys; sys.path.append({str(ROOT / 'tests/programs')!r})\nfrom faults import *\n"
    text += "@tuned(64, 256)\ndef mine(x, out, B: tl.constexpr):\n    at = tl.program_id(0) * B + tl.arange(0, B)\n"
    text += "    tl.store(out + at, tl.load(x + at) * 1)\nprint(copies(mine, 256), RAN['mine'])\n"
    Path("mine.py").write_text(text)
    cli("run", "--timing", "hot", "--trials", 2, "--", sys.executable, "mine.py")
    assert "triton.Config" in cli("export", "--format", "triton").stdout
    Path("mine.py").write_text(text.replace("* 1)", "+ 0)"))
    assert "autotune run -- COMMAND" in refused("export", "--format", "triton")
    output, errors = start("exec", "--", sys.executable, "mine.py").communicate()
    assert (output, errors.count("`autotune run "), "mine.py`" in errors) == ("True [64]\n", 1, True)
