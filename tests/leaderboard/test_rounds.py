"""What `suggest` and `export --into` make of crashes, bare scores, noise and the two kinds of time."""

import json
import math
import random
import shlex
from pathlib import Path

import pytest
from submissions import GEMM_HEADER, opened, value_in, write
from support import cli

from autotune.core.devices import MI355X
from autotune.db.store import Store
from autotune.leaderboard.evidence import Evidence
from autotune.leaderboard.inplace import choose_rows
from autotune.leaderboard.request import Request
from autotune.records import Shape
from autotune.search.sums import LogTime, SumModel

SHAPES = [(4, 2880, 512), (16, 2112, 7168), (32, 4096, 512), (32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)]
OWN = dict.fromkeys(SHAPES, (4, 2))
CRASH = "> ❌ Running benchmarks failed (internal error 1)"
DESCRIPTION = """from autotune import Space, Table
tables = [Table("ROWS", ("tile", "stages"), Space({"tile": [1, 2, 4, 8, 16], "stages": [1, 2, 3]}))]
"""


def file_with(rows, name="next.py", header=GEMM_HEADER):
    Path("my tables.py").write_text(DESCRIPTION)
    return write(f"{header}ROWS = {OWN | rows}\ndef custom_kernel(data):\n    return ROWS\n", name=name)


def report(text, path="next.py"):
    Path("RESULT").write_text(text, encoding="utf-8")
    return cli("import", "RESULT", "--submission", path, "--describe", "my tables.py").stdout


def times(heading, time_us, error=0.01):
    return f"## {heading}:\n" + "".join(f"k: {k}; m: {m}; n: {n}\n ⏱ {time_us} ± {error} µs\n" for m, n, k in SHAPES)


def score(time_us):
    return f"Geomean score (public) on MI355X: {time_us * 1e-6} s"


def suggest(*options):
    said = cli(
        "suggest", "--submission=my.py", "--describe=my tables.py", "--no-screen", "-onext.py", "--force", *options
    )
    return {shape: row for shape, row in value_in("next.py", "ROWS").items() if row != OWN[shape]}, said.output


def exported():
    """The rows that `export --into` would change, and its notes; without the time that watching takes."""
    submission = opened("my.py", request=Request(describe=Path("my tables.py"))).submission
    choice = choose_rows(submission, Evidence(submission, Store(), MI355X, "cold"))
    return {key: row for (_, key), row in choice.edits.items()}, " ".join(choice.notes)


@pytest.fixture(autouse=True)
def own_file():
    file_with({}, "my.py")


def test_a_crash_is_narrowed_down_to_one_value_which_is_then_avoided():
    rows, counts = dict.fromkeys(SHAPES, (8, 3)), []
    file_with(rows)
    report(times("Benchmarks", 5))  # it is the fastest, and dies only in a later run
    for _ in range(5):
        has_crashed = rows.get(SHAPES[3], OWN[SHAPES[3]])[1] == 3
        report(CRASH if has_crashed else times("Benchmarks", 9))
        assert exported()[0].get(SHAPES[3], (0, 0))[1] != 3
        rows, said = suggest()
        if "Blamed" in said:
            break
        counts.append(len(rows))
    assert counts == [3, 1, 1]
    assert "Blamed for a file that crashed: stages=3 for 32,2880,512." in said
    assert len(rows) == len(SHAPES)
    assert rows[SHAPES[3]][1] != 3
    assert "crashed" in cli("show").stdout


def test_no_config_is_blamed_for_the_service_or_for_the_users_own_file():
    first, _ = suggest()
    assert "no config is blamed" in report("Error: Server returned status 502: ")
    assert suggest()[0] == first
    report(CRASH, "my.py")
    report(CRASH)
    rows, said = suggest()
    assert "my.py itself crashed" in said
    assert rows != first
    assert len(rows) == len(SHAPES)


def test_the_runners_last_spec_says_where_it_died():
    file_with(dict.fromkeys(SHAPES, (8, 2)))
    died = {"passed": False, "exit_code": -6, "result": {"benchmark.0.spec": "k: 512; m: 4; n: 2880"}}
    report(json.dumps({"runs": {"benchmark": {"run": died}}}))
    assert "tile=8 for 4,2880,512." in suggest()[1]


def test_scores_lead_on_and_the_best_is_exported_with_what_times_by_shape_add():
    def time_us(rows):
        return math.prod(10 + 5 * abs(math.log2(tile / 16)) for tile, _ in (OWN | rows).values()) ** (1 / 6)

    report(score(time_us({})), "my.py")
    tried = [{}]
    for _ in range(3):
        rows, _ = suggest()
        assert rows not in tried
        tried.append(rows)
        report(score(time_us(rows)))
    best, _ = exported()
    assert time_us(best) <= min(map(time_us, tried)) < 0.8 * time_us({})
    for row, each_us in (((OWN | best)[SHAPES[0]], 10), ((1, 3), 5)):
        file_with({SHAPES[0]: row})
        report(f"Benchmarks\nk: 512; m: 4; n: 2880\n ⏱ {each_us} µs")
    assert exported()[0][SHAPES[0]] == (1, 3)


def test_sums_teach_each_shape_its_own_best():
    shapes, rng = [Shape(n=n) for n in range(3)], random.Random(0)
    choices = [{shape: {"tile": rng.choice([1, 2, 4])} for shape in shapes} for _ in range(12)]
    values = [sum(abs(math.log2(choice[s]["tile"]) - s["n"]) for s in shapes) / 10 for choice in choices]
    model = SumModel(shapes, [LogTime("", *pair) for pair in zip(choices, values, strict=True)], {"tile": "tile"})
    assert [model.best_of([{s: {"tile": tile}} for tile in (1, 2, 4)])[s]["tile"] for s in shapes] == [1, 2, 4]


@pytest.mark.parametrize(
    ("own", "rival", "note"),
    [
        (times("Benchmarks", 10, 0.3), times("Benchmarks", 9.5, 0.3), "within the noise"),
        (score(10), score(9.9), "within the noise"),
        (times("Ranked Benchmark", 6.7), times("Benchmarks", 6.5), "not compared with ranked"),
        (times("Benchmarks", 6.2) + times("Ranked Benchmark", 6.7), times("Benchmarks", 6.5), ""),
        (times("Benchmarks", 6.2) + times("Ranked Benchmark", 6.7), times("Ranked Benchmark", 6.5), None),
    ],
    ids=["noise", "noisy score", "unlike", "slower", "faster"],
)
def test_only_a_gain_in_one_kind_of_time_and_beyond_the_noise_counts(own, rival, note):
    report(own, "my.py")
    report(rival, file_with(changed := dict.fromkeys(SHAPES, (8, 2))))
    rows, notes = exported()
    assert rows == (changed if note is None else {})
    assert (note or "") in notes


def test_the_printed_import_runs_as_printed():
    file_with({}, "my.py", header="")
    _, said = suggest("--task=mxfp4", "--db=other store", "--param", "tile=32", "--shape=4,2880,512")
    Path("RESULT").write_text(times("Benchmarks", 5), encoding="utf-8")
    cli(*shlex.split(said.partition("then: autotune")[2]))
    assert len(Store("other store").trials(device=MI355X.key)) == len(SHAPES)
