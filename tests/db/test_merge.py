import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from support import FORMATS, cli, cli_json, refused

from autotune.db.store import Store
from autotune.records import Series, Shape, Status, Trial, Winner

SERIES = Series("toy", Shape(n=4), "cpu", "cold", "v", source="s", toolchain="{}")


def dump(db):
    return cli("db", "dump", "--db", db).stdout


def random_store(path, rng):
    """Few keys, so that stores collide."""
    with Store(path).writing() as writer:
        for _ in range(12):
            series = replace(SERIES, shape=Shape(n=rng.randint(1, 2)), source=rng.choice("ab"))
            config, time_us, at = {"i": rng.randrange(3)}, rng.choice([None, 1.5, 2.5, 3.5]), float(rng.randrange(6))
            trial = Trial("v", config, Status.OK if time_us else Status.WRONG_RESULT, time_us, created_at=at)
            writer.put_trial(series, trial)
            if time_us and rng.random() < 0.6:
                writer.add_finalists(series, [trial])
                writer.put_winner(Winner(series, config, time_us, created_at=at))
            elif not time_us:
                writer.withdraw_winner(series, config)


def rows_of(text):
    """Wherever they are kept."""
    rows = [json.loads(line) for line in text.splitlines()[1:-1]]
    rows = [json.loads(r["row"]) | {"table": r["table_name"]} if r["table"] == "superseded" else r for r in rows]
    return {json.dumps(row, sort_keys=True) for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_merging_is_idempotent_independent_of_order_and_loses_nothing(seed):
    rng = random.Random(seed)
    for name in "abc":
        random_store(name, rng)
    dumps = {name: dump(name) for name in "abc"}
    Path("b.jsonl").write_text(dumps["b"])
    results = set()
    for number, (first, *rest) in enumerate(itertools.permutations("abc")):
        Path(f"{number}").write_bytes(Path(first).read_bytes())
        for name in rest:
            cli("db", "merge", "b.jsonl" if name == "b" else name, "--db", number)
        results.add(dump(number))
    cli("db", "merge", "a", "b.jsonl", "c", "--db", "at once")
    assert results == {dump("at once")}
    assert "Merged 0 new" in cli("db", "merge", "c", "0", "at once", "--db", "at once").stdout
    assert rows_of(dump("at once")) == set.union(*map(rows_of, dumps.values()))
    assert {name: dump(name) for name in "abc"} == dumps


def crown(db, i, time_us, at, raced=(), series=SERIES):
    with Store(db).writing() as writer:
        writer.add_finalists(
            series, [Trial("v", {"i": each}, Status.OK, 9.0, created_at=at - 1) for each in (i, *raced)]
        )
        writer.put_winner(Winner(series, {"i": i}, time_us, created_at=at))


def merged_winners():
    cli("db", "merge", "a", "b")
    return [winner["config"]["i"] for winner in cli_json("show")]


@pytest.mark.parametrize(
    ("later", "expected"),
    [({}, 1), ({"raced": [1]}, 2), ({"series": replace(SERIES, source="edited")}, 2)],
    ids=["the faster stays", "unless it lost a later race", "or is of an older source"],
)
def test_which_winner_survives(later, expected):
    crown("a", 1, 10.0, at=100)
    crown("b", 2, 11.0, at=200, **later)
    assert merged_winners() == [expected]


def test_an_old_copy_does_not_bring_back_a_winner_that_has_failed():
    crown("a", 1, 10.0, at=100)
    with Store("b").writing() as writer:
        writer.put_trial(replace(SERIES, source="edited"), Trial("v", {"i": 1}, Status.WRONG_RESULT))
    assert merged_winners() == []


@pytest.mark.parametrize("command", [["db", "merge"], ["import"]])
def test_a_dump_as_windows_saves_it_comes_back_the_same(command, db):
    text = (FORMATS / "0002.jsonl").read_text()
    Path("dump.txt").write_text(f"\n{text}\n", encoding="utf-8-sig", newline="\r\n")
    cli(*command, "dump.txt")
    assert dump(db) == dump(FORMATS / "0002.sqlite")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"end": true}', "", "cut short"),
        ('"0002"', '"9999"', "newer autotune"),
        ('"status":"ok"', '"status":"fine"', "line 3"),
        ('"geomean_us":50.0', '"geomean_us":"fast"', "geomean_us can't be"),
        ('"table":"winners"', '"table":"losers"', "losers"),
        ('"shape":"n=4,dtype=bf16"', '"shape":"4"', "shape"),
        ('"lossy":false,', "", "it lacks lossy"),
        ("autotune_dump", "other", "neither"),
    ],
)
def test_a_bad_dump_merges_nothing(old, new, message, db):
    Path("bad").write_text((FORMATS / "0002.jsonl").read_text().replace(old, new, 1))
    assert message in refused("db", "merge", FORMATS / "0001.sqlite", "bad")
    assert not db.exists()
