"""What `exec` and `install` say and do about a key with no winner, and several stores at once."""

import json
import os
import shlex
import warnings
from pathlib import Path

import pytest
import torch
import triton
from support import cli, cli_json, parse, refused
from test_install import TRITONS, put
from triton_support import block_for, write_module  # noqa: F401

from autotune import install
from autotune.launches import hook
from autotune.serve import log
from autotune.serve.settings import Serving, serving

PRUNED = TRITONS.replace("do_bench", "prune_configs_by={'early_config_prune': lambda c, *_, **k: c}, do_bench")
OURS = 'autotune(sizes(16, 32, 64), ["n"])'


@pytest.fixture
def write(write_module, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hook, "_listeners", [])
    monkeypatch.setattr(serving, "__dict__", vars(Serving()))
    monkeypatch.setattr(log, "_logged", {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield write_module


def logged():
    lines = map(json.loads, Path("log").read_text().splitlines())
    return [(line["name"], line["key"]["n"], line["config"] and line["config"]["B"], line["why"]) for line in lines]


def test_each_new_key_gets_one_line_with_its_config_or_the_reason_for_its_miss(write):
    module, plain = write(TRITONS), write("(lambda fn: fn)", "plain")
    put(module.kernel, 100, triton.Config({"B": 64}))
    put(module.kernel, 300, triton.Config({"B": 32}))
    put(module.kernel, 300, triton.Config({"B": 32}), status="wrong_result", timing="hot")
    put(plain.kernel, 100, {"B": 16, "num_warps": 2}, B=16)
    install(log="log")
    for n in (100, 100, 200, 200, 300):
        block_for(module, n)
        plain.launch(torch.ones(n), B=16)
        write("(lambda fn: fn)", "untuned").launch(torch.ones(n), B=16)
    block_for(write(TRITONS, "vendored"), 100)
    log._logged.clear()  # as in another process
    block_for(write(TRITONS, body="at += 0"), 100)
    block_for(write(OURS, "decorated"), 100)
    assert "run" not in vars(module.kernel)  # so warm launches meet none of our code
    assert [(*line[:3], line[3][:28]) for line in logged()] == [
        ("doubling.kernel", 100, 64, ""),
        ("plain.kernel#jit", 100, 16, ""),
        ("doubling.kernel", 200, None, "this key has no winner"),
        ("plain.kernel#jit", 200, None, "this key has no winner"),
        ("doubling.kernel", 300, None, "its winner is refused: wrong"),
        ("plain.kernel#jit", 300, None, "this key has no winner"),
        ("vendored.kernel", 100, None, "this kernel has no winners, "),
        ("doubling.kernel", 100, None, "its code has changed"),
        ("decorated.kernel", 100, 16, "this kernel has no winners, "),
    ]

    with open("log", "a") as file:
        file.write('{"kind": "kernel", "na')
    summary = cli("show", "--log", "log")
    assert "7 key(s) missed, and 2 hit" in summary.stdout and "line 10" in summary.stderr
    found = cli_json("show", "--log", "log")
    assert [row["hit"] for row in found["served"]] == [False] * 6 + [True] * 2
    (words,) = map(shlex.split, found["commands"])
    parse(words[1:])
    assert words[2:5] == ["--widen", "--kernel", "doubling.kernel"]
    assert "need the program's tensors" in refused("run", "--from", "log")


def test_processes_share_a_log_that_only_its_owner_reads_and_that_holds_no_secret(write):
    module = write(TRITONS)
    install(log="log", no_benchmark=True)
    serving.command = log.without_secrets(["serve", "--api-key", "k", "--max-tokens", "9", "HF_TOKEN=t"])
    children = []
    while len(children) < 3 and children[-1:] != [0]:
        children.append(os.fork())
    if not children[-1]:
        try:
            [block_for(module, n) for n in range(1, 9)]
        finally:
            os._exit(0)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    assert sorted(n for _, n, _, _ in logged()) == sorted([*range(1, 9)] * 3)
    assert Path("log").stat().st_mode & 0o077 == 0
    (command,) = cli_json("show", "--log", "log")["commands"]
    assert command.endswith("-- serve --api-key SECRET --max-tokens 9 HF_TOKEN=SECRET")


def test_a_file_that_is_no_log_is_refused(write, db):
    put(write(TRITONS).kernel, 100, triton.Config({"B": 64}))
    Path("notes").write_text("hello\n")
    assert "is a store" in refused("exec", "--log", db, "--", "true")
    assert "can't write" in refused("exec", "--log", "nowhere/log", "--", "true")
    assert "is not a log" in refused("show", "--log", "notes")


def test_with_no_benchmark_a_winner_is_lent_only_where_something_vouches_for_it(write, db):
    pruned, bare = write(PRUNED, "pruned"), write(TRITONS)
    for n in (101, 301):
        put(pruned.kernel, n, triton.Config({"B": 64}))
        put(bare.kernel, n, triton.Config({"B": 64}))
    put(bare.kernel, 700, triton.Config({"B": 16}), status="wrong_result")
    install(no_benchmark=True)
    assert [block_for(pruned, 500), block_for(pruned, 500, dtype=torch.float16)] == [64, 16]
    assert [block_for(bare, n) for n in (201, 500, 700)] == [64, 32, 32]  # 16 was wrong, so it comes last
    db.write_text("damaged")
    other = write(TRITONS, "other", body="tl.static_assert(B > 16)")
    with pytest.raises(
        Exception, match=r"(?i)assert"
    ):  # the interpreter compiles nothing, so no config is known to misfit
        block_for(other, 100)
    assert pruned.benchmarks == bare.benchmarks == other.benchmarks == []


@pytest.mark.parametrize(("decorator", "more"), [(TRITONS, {}), (OURS, {}), ("(lambda fn: fn)", {"B": 16})])
def test_under_strict_each_miss_is_an_error_that_names_the_key(write, decorator, more):
    module = write(decorator)
    put(module.kernel, 100, {"B": 16, "num_warps": 2} if more else triton.Config({"B": 32}), **more)
    install(strict=True)
    assert module.launch(torch.ones(100), **more).sum() == 200
    for _ in range(2):
        with pytest.raises(LookupError, match=r"doubling.kernel\S* has no winner for n=101,"):
            module.launch(torch.ones(101), **more)
    assert module.benchmarks == []


def test_each_install_adds_a_store_and_what_any_knows_to_be_wrong_counts(write, monkeypatch):
    one, two = write(TRITONS, "one"), write(TRITONS, "two")
    monkeypatch.setenv("AUTOTUNE_DB", "first")
    for n in (100, 200):
        put(one.kernel, n, triton.Config({"B": 64}))
    monkeypatch.setenv("AUTOTUNE_DB", "second")
    put(one.kernel, 100, triton.Config({"B": 32}))
    put(one.kernel, 200, triton.Config({"B": 64}), status="wrong_result")
    put(two.kernel, 100, triton.Config({"B": 32}))
    cli("db", "dump", "--winners", "-o", "second.jsonl")
    monkeypatch.delenv("AUTOTUNE_DB")
    install(db="first")
    install(db="second.jsonl")
    assert [block_for(one, 100), block_for(two, 100), block_for(one, 200)] == [64, 32, 16]
