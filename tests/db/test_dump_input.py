"""Dumps from outside: whatever one holds, it is refused with its line, or every reader can use it."""

import json
import os
import random
import tracemalloc
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import FORMATS, cli, refused

import autotune
from autotune.cli import main
from autotune.db.dump import read_dump

LINES = (FORMATS / "0004.jsonl").read_text().splitlines()
ODD = [
    *(
        None,
        True,
        -1,
        0,
        2**63,
        10**400,
        1e308,
        5e-324,
        float("nan"),
        [],
        {},
        "",
        " ",
        "\0",
        "\ud800",
        "@%ff",
        "a/b/c/d",
    ),
    *("{}", "[]", "null", "[[]]", '["a"]', "[{}]", '{"a":{}}', '{"a":NaN}', '{"": ""}', '{"a\\u0000": "1"}', "[1e999]"),
    *("m=0", "m=1.5", "m=None", "m=@%ff", "n=4,n=4", "batch=a,kv_len=0", "m=0,n=0,k=0", "m=" + "9" * 400, "=", "m"),
    *(
        "mla",
        "mxfp4",
        "cpp",
        "cpu",
        "sm90-132",
        "hot",
        "measured",
        "imported",
        "leaderboard",
        "wrong_result",
        "winners",
    ),
]
READERS = [
    *(f"show --table {name}" for name in ("winners", "history", "limits", "parameters", "variants", "trials")),
    *("show --toolchains", "show --table failures --csv", "best --task keyed --shape 20,False,0.5,a --device h200"),
    *("best --task mxfp4 --shape 16,256,512 --device cpu", "best --task mla --shape 8,1024 --device mi355x"),
]


def mutated(rng):
    lines = list(LINES)
    row = json.loads(lines[at := rng.randrange(1, len(lines) - 1)])
    row[rng.choice([*row, "ran"])] = rng.choice(ODD)
    lines[at] = json.dumps(row)
    return "\n".join(lines), at + 1


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOTUNE_FUZZ_SEEDS", "3"))))
def test_a_changed_field_is_refused_or_can_be_read(seed, db):
    rng = random.Random(seed)
    while True:
        text, line = mutated(rng)
        Path("dump").write_text(text)
        try:
            read_dump(Path("dump"))
            break
        except autotune.InputError as error:
            assert f"line {line}" in str(error)
    cli("db", "merge", "dump")
    for command in READERS:
        assert CliRunner().invoke(main, command.split(), catch_exceptions=False).exit_code in (0, 2)
    cli("db", "dump", "-o", "again")
    assert "Merged 0 new" in cli("db", "merge", "again").stdout


def test_the_newest_formats_dump_comes_back_the_same():
    cli("db", "merge", FORMATS / "0004.jsonl")
    assert cli("db", "dump").stdout.splitlines()[1:] == LINES[1:]


def with_field(name, value):
    return json.dumps(json.loads(LINES[-2]) | {name: value})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (lambda: "[" * 100_000, "nested more than"),
        (lambda: with_field("config", '{"a":' + "[" * 500 + "]" * 500 + "}"), "nested more than"),
        (lambda: with_field("note", "x" * 17_000_000), "more than 16 MB"),
        (lambda: with_field("shape", "m=" + "1" * 50), "40 digits"),
        (lambda: with_field("time_us", 10**400), "time_us can't be"),
        (lambda: with_field("note", "\ud800"), "surrogates"),
        (lambda: "\n" * 2000, "blank lines"),
    ],
)
def test_a_line_past_a_limit_is_refused_briefly(line, message, db):
    Path("dump").write_text("\n".join([LINES[0], line(), LINES[-1]]))
    said = refused("db", "merge", "dump")
    assert (message in said, len(said) < 400, db.exists()) == (True, True, False)


def test_a_dump_is_not_held_whole():
    with Path("dump").open("w") as file:
        file.write(f"{LINES[0]}\nnot JSON\n")
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(autotune.InputError, match="line 2"):
            read_dump(Path("dump"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
