"""`db forget`, and naming a captured kernel as its run did."""

import os
import shlex
from dataclasses import replace

import pytest
from support import FORMATS, cli, cli_json, refused

from autotune import InputError
from autotune.core.devices import CPU
from autotune.db.names import match_key, match_name
from autotune.db.store import Store
from autotune.errors import Cause
from autotune.records import RangeWinner, Series, Shape, Status, Trial, Winner
from autotune.serve.failures import KnownFailures

SERIES = Series(
    "pkg.mod.scale#jit", Shape(n=64, dtypes="x.float32"), "cpu", "cold", "triton", source="s", toolchain="{}"
)
NAMES = ["a.b.norm", "a.b.norm#jit", "a.b.add#1f", "a.b.add#2e", "a.mul#jit", "lib.ops:gemm", "c.gemm_split", "norm2"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *{"norm": "a.b.norm", "b.norm#jit": "a.b.norm#jit", "add#2e": "a.b.add#2e", "mul": "a.mul#jit"}.items(),
        *{"gemm": "lib.ops:gemm", "gem…lit": "c.gemm_split", "norm2": "norm2", "orm": None}.items(),
    ],
)
def test_a_name_may_be_short(typed, meant):
    assert match_name(typed, NAMES) == meant


def test_an_ambiguous_name_or_key_lists_the_candidates():
    with pytest.raises(InputError, match=r"a\.b\.add#1f, a\.b\.add#2e"):
        match_name("add", NAMES)
    keys = [Shape(n=1, at="(1, 2)"), Shape(n=1, at="(3, 4)"), Shape(n=2)]
    assert [match_key(typed, keys, "k") for typed in ("at=(3, 4)", "n=1 at=(1, 2)", "2")] == [keys[1], keys[0], keys[2]]
    with pytest.raises(InputError, match=r"3 keys.*n=2"):
        match_key(None, keys, "k")


def at(size):
    return replace(SERIES, shape=Shape(SERIES.shape, n=size))


@pytest.fixture
def tuned():
    with Store().writing() as writer:
        for size in (64, 128):
            writer.put_trial(at(size), Trial("triton", {"B": size}, Status.OK, 1.0))
            writer.put_trial(at(size), Trial("triton", {"B": 1}, Status.WRONG_RESULT, error="off"))
            writer.put_trial(at(size), Trial("triton", {"B": 2}, Status.RUN_FAILED, cause=Cause.NO_MEMORY))
            writer.put_winner(Winner(at(size), {"B": size}, 1.0))
        writer.put_range(RangeWinner(at(100), {"B": 8}, 1.0, dim="n", low=50))
        writer.put_range(unsound := RangeWinner(at(120), {"B": 4}, 1.0, dim="n", low=1))
        writer.withdraw_range(unsound)
        writer.put_winner(Winner(at(64), {"B": 3}, 0.5, created_at=1.0))  # it is faster, but fails in another mode
        writer.put_trial(replace(at(64), timing="hot"), Trial("triton", {"B": 3}, Status.WRONG_RESULT))
        writer.withdraw_winner(at(64))
        writer.put_winner(Winner(at(64), {"B": 64}, 1.0))


def best(*shape):
    return cli_json("best", "--task", "scale", "--device", "cpu", *shape)["config"]["B"]


def test_best_and_show_take_the_printed_name_and_key(tuned):
    assert [best("--shape", key) for key in ("n=128", "64,x.float32", "n=70")] == [128, 64, 8]
    assert "n=64,dtypes=x.float32" in refused("best", "--task", "scale", "--device", "cpu")
    assert [row["config"] for row in cli_json("show", "--task", "mod.scale#jit", "--shape", "n=128")] == [{"B": 128}]


def forget_and_get_back(*options, meanwhile=lambda: None):
    before = cli("db", "dump").stdout
    *said, command = cli("db", "forget", *options).stdout.splitlines()
    assert cli("db", "dump").stdout != before
    meanwhile()
    cli(*shlex.split(command)[1:])
    assert cli("db", "dump").stdout == before
    return "\n".join(said)


def test_a_shape_goes_with_its_intervals_and_its_wrong_configs_stay_barred(tuned):
    def meanwhile():
        assert [row["config"] for row in cli_json("show")] == [{"B": 128}]
        assert [trial.config["B"] for _, trial in Store().trials(shape=at(64).shape.key)] == [1, 3]
        assert KnownFailures(SERIES.task, CPU).why("triton", {"B": 1}, at(64).shape)

    said = forget_and_get_back("--kernel", "scale", "--shape", "n=64", meanwhile=meanwhile)
    assert "1 winner(s), 1 interval(s), 2 trial(s)" in said and "2 wrong result(s) or fault(s) are kept" in said


@pytest.mark.parametrize("options", ["--task mla", "--device cpu", "--task mxfp4 --shape 1..64,256,512"])
def test_the_printed_command_restores_every_row(options):
    cli("db", "merge", FORMATS / "0004.jsonl")
    forget_and_get_back(*options.split())


def test_a_vague_or_empty_selection_changes_nothing(tuned, db):
    before = db.read_bytes()
    for options in ([], ["--task", "", "--device", "cpu"], ["--shape", "64"], ["--task", "other"], ["--variant", "x"]):
        refused("db", "forget", *options)
    assert "3 keys like" in refused("db", "forget", "--task", "scale", "--shape", "dtypes=x.float32")
    assert (db.read_bytes(), os.listdir()) == (before, [db.name])
