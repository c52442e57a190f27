import ast

import pytest
from support import ROOT, cli, cli_json, put_winner, refused

from autotune import get_best_config
from autotune.db.store import Store
from autotune.serve.staleness import source_changed
from autotune.tasks.load import BUILT_IN, load_task

SHIPPED = ROOT / "configs.sqlite"
GEMM = ("mxfp4", (64, 7168, 2048))


@pytest.fixture(autouse=True)
def with_the_shipped_store(db, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")


def test_it_equals_its_dump_and_is_small():
    assert cli("db", "dump", "--db", SHIPPED).stdout == (ROOT / "benchmarks/configs.jsonl").read_text()
    assert SHIPPED.stat().st_size < 1_000_000


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_leaderboard_shape_is_there_and_is_of_todays_kernels(name):
    task = load_task(name)
    for shape in task.shape_sets["leaderboard"]:
        measured, imported = (get_best_config(name, shape, device=device) for device in ("h100", "mi355x"))
        assert (measured.match, measured.origin, measured.time_us > 0) == ("exact", "measured", True)
        assert (imported.match, imported.origin, imported.time_us) == ("exact", "imported", None)
    for winner in Store(SHIPPED).winners(name):
        if winner.series.device == "sm90-132-h200":
            assert source_changed(winner, task) is False
        else:
            assert winner.note.startswith(("GPU MODE submission ", "ROCm/aiter "))
    assert {row["unusable"] for row in cli_json("show", "--shipped", "--task", name)} == {None}


def test_the_users_results_come_first_but_not_before_a_nearer_shape():
    put_winner("mxfp4", (64, 7168, 1024), "torch_blocked", 999.0)
    assert get_best_config(*GEMM, device="h100").shipped
    put_winner(*GEMM, "torch_blocked", 999.0)
    assert get_best_config(*GEMM, device="h100").variant == "torch_blocked"
    assert len(ast.literal_eval(cli("export", "--task", "mxfp4", "--device", "h100").stdout)) == 2


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_export_for_the_leaderboard_straight_after_installing(name, db):
    text = cli("export", "--task", name, "--device", "mi355x", "--format", "submission").stdout
    (configs,) = [node.value for node in ast.parse(text).body if ast.unparse(node).startswith("CONFIGS =")]
    assert set(load_task(name).shape_sets["leaderboard"]) <= set(ast.literal_eval(configs))
    assert not db.exists()


def test_nothing_writes_to_it():
    before = SHIPPED.read_bytes()
    for command in (
        ["run", "--task", "mxfp4", "--shape", "4,64,64"],
        ["db", "merge", ROOT / "tests/formats/0002.jsonl"],
    ):
        assert "never written" in refused(*command, "--db", SHIPPED)
    assert SHIPPED.read_bytes() == before
