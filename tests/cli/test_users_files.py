"""Nothing of the user's is replaced, or executed, unasked."""

import json
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, cli, put_winner, refused, write_task

from autotune.db.store import Store
from autotune.tasks.source import LOADABLE

OWN = "# three weeks of work\ndef custom_kernel(data):\n    return data[0]\n"
EXPORT = ("export", "--task", "mxfp4", "--device", "h100")
FORMS = ["dict", "json", "triton", "submission"]
SHAPE = "64,7168,2048"


def as_another_user(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("other-state"))


@pytest.mark.parametrize("command", [*((*EXPORT, "--format", form) for form in FORMS), ("db", "dump"), ("report",)])
def test_only_our_own_output_is_replaced_unasked(command, monkeypatch):
    put_winner("mxfp4", SHAPE, "triton_fused")
    (file := Path("my.py")).write_text(OWN)
    assert "--force" in refused(*command, "-o", file)
    assert file.read_text() == OWN
    cli(*command, "-o", file, "--force")

    as_another_user(monkeypatch)
    put_winner("mxfp4", SHAPE, "triton_fused", 7.25)
    cli(*command, "-o", file)
    assert "7.25" in file.read_text()


@pytest.mark.parametrize("form", FORMS)
def test_an_edited_export_is_kept(form):
    put_winner("mxfp4", SHAPE, "triton_fused")
    cli(*EXPORT, "--format", form, "-o", "out")
    text = Path("out").read_text()
    Path("out").write_text(text.replace("7168", "7169"))
    Path("copy").write_text(text.replace("7168", "7169") if form == "submission" else f"{text}mine = 1\n")
    for name in ("out", "copy"):
        assert "--force" in refused(*EXPORT, "--format", form, "-o", name)


@pytest.mark.slow
def test_suggest_and_into_keep_a_file_that_is_not_theirs():
    shutil.copy(ROOT / "examples/submission.py", "my.py")
    suggest = ("suggest", "--submission", "my.py", "--no-screen", "--shape", SHAPE, "-o")
    assert "--force" in refused(*suggest, "my.py")
    for seed in (1, 2):
        cli(*suggest, "next.py", "--seed", seed)
    Path("next.py").write_text(edited := Path("next.py").read_text() + "# mine\n")
    assert "edited" in refused(*suggest, "next.py")
    assert "edited" in cli("export", "--into", "my.py", "-o", "next.py", expect=2).stderr
    assert Path("next.py").read_text() == edited


def test_a_named_store_must_exist_for_an_export():
    assert "no store at" in refused(*EXPORT, "--db", "typo.sqlite")


@pytest.mark.parametrize("form", FORMS)
def test_shipped_configs_do_not_replace_an_export_of_tuned_ones(form, db, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    for _ in range(2):
        cli(*EXPORT, "--format", form, "-o", "out")
    put_winner("mxfp4", SHAPE, "triton_fused", 0.5)
    cli(*EXPORT, "--format", form, "-o", "out")
    db.unlink()
    assert "shipped" in refused(*EXPORT, "--format", form, "-o", "out")


@pytest.mark.slow
def test_shipped_configs_replace_aiters_rows_only_when_forced(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    export = ("export", "--task", "mxfp4", "--format", "aiter", "--device", "mi355x", "--layout", "flat", "-o", ".")
    row = "256,1,2112,7168,29,0,6.25,_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_64x128E,42.9,190.0,0.0\n"
    (csv := Path("a4w4_blockscale_tuned_gemm.csv")).write_text(
        f"cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n{row}"
    )
    cli(*export)
    file = min(Path().rglob("*.json"))
    rows = {key: config | {"num_stages": 7} for key, config in json.loads(file.read_text()).items()}
    file.write_text(json.dumps(rows))
    assert "--force" in cli(*export).stderr
    assert (row in csv.read_text(), json.loads(file.read_text())) == (True, rows)
    cli(*export, "--force")
    assert row not in csv.read_text() and json.loads(file.read_text()) != rows


@pytest.mark.parametrize("store", ["file/db.sqlite", "file/below/db.sqlite", "/proc/db.sqlite", "/dev/null"])
def test_a_store_that_cannot_be_written_is_reported_before_the_program_starts(store):
    Path("file").touch()
    assert store in refused("run", "--db", store, "--", "touch", "started")
    assert os.listdir() == ["file"]


def with_a_winner_of_a_file():
    put_winner(write_task(), "600", "only", device="cpu")
    (winner,) = Store().winners()
    with Store().writing() as writer:
        writer.put_winner(replace(winner, defined_in=f"{os.path.abspath('toy.py')}{LOADABLE}"))
    Path("toy.py").write_text(f"open('executed', 'w')\n{Path('toy.py').read_text()}")
    return winner


def executes(*command):
    Path("executed").unlink(missing_ok=True)
    cli(*command)
    return Path("executed").exists()


@pytest.mark.slow
def test_recheck_executes_only_a_file_that_this_user_ran_on_this_store(db, monkeypatch):
    with_a_winner_of_a_file()
    assert not any(executes(command) for command in ("recheck", "show", "report"))
    assert executes(*shlex.split(cli("recheck").stderr.split("`")[1])[1:])
    assert executes("recheck")

    cli("db", "dump", "-o", "team.jsonl")
    shutil.copy(db, "sent.sqlite")
    cli("import", "team.jsonl", "--db", "imported.sqlite")
    assert not any(executes("recheck", "--db", store) for store in ("sent.sqlite", "imported.sqlite"))
    with monkeypatch.context() as patch:
        as_another_user(patch)
        assert not executes("recheck")
    db.unlink()
    cli("db", "merge", "team.jsonl")
    assert not executes("recheck")


def test_an_export_does_not_execute_a_stored_name():
    winner = with_a_winner_of_a_file()
    with Store().writing() as writer:
        writer.put_winner(replace(winner, series=replace(winner.series, task="toy.py", variant="triton")))
    assert "no winner" in refused("export", "--format", "triton", "--device", "cpu")
    assert not Path("executed").exists()
