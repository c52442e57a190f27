from pathlib import Path

import pytest
from support import cli, cli_json, refused, sample, use_aiter, with_aiter

GEMM = """submission 123

import time
from task import input_t, output_t
from utils import make_match_reference
from autotune.kernels.mxfp4_problem import reference

PAUSE = 0
TABLE = {rows}
_cache = {{}}

def custom_kernel(data: input_t) -> output_t:
    key = (data[0].shape[0], data[2].shape[0], data[0].shape[1])
    if key not in _cache:
        _cache[key] = TABLE.get(key)
    row = _cache[key]
    time.sleep(({ms} + PAUSE) / 1000)
    return reference(*data) * ({ms} != 1) if not data[0].is_cuda else None
"""
OPTIONS = ("--submission", "my.txt", "--device", "cpu", "--timing", "hot")


def write(rows='{(4, 32, 64): {"ms": 20}}  # tuned', ms='(row["ms"] if row else 12)'):
    Path("my.txt").write_text(text := GEMM.format(rows=rows, ms=ms))
    return text


def export(*options):
    return cli("export", "--into", *OPTIONS[1:], *options)


@pytest.mark.slow
def test_tuning_in_place_and_writing_back():
    before = write()
    run = cli_json("run", "--task", "mxfp4", *OPTIONS, "--shape", "4,32,64", "--shape", "8,32,64", "--param", "ms=1,3")
    assert Path("my.txt").read_text() == before
    with_row, without = (result["winner"] for result in run["shapes"])
    assert with_row["config"] == without["config"] == {"ms": 3}
    assert with_row["default_us"] > 20_000  # the unmodified file
    assert without["default_us"] > 12_000
    assert [result["failures"] for result in run["shapes"]] == [{"wrong_result": 1}] * 2

    export()
    assert Path("my.txt").read_text() == before.replace('{"ms": 20}', '{"ms": 3}, (8, 32, 64): {"ms": 3}')
    lookup = ("best", "--task", "mxfp4", "--shape", "4,32,64", "--device", "cpu")
    assert cli_json(*lookup)["match"] == "default"
    assert cli_json(*lookup, "--variant", "submission:my")["stale"] is False
    Path("my.txt").write_text(before.replace("1000", "999"))
    assert "autotune recheck --submission" in refused(*lookup, "--variant", "submission:my")


@pytest.mark.slow
def test_a_constant_that_shapes_share_is_timed_on_them_all():
    before = write(
        '{(4, 32, 64): {"ms": 10}}', ms='((row["ms"] if row else 0) + abs(PAUSE - key[0]) * (key[0] - 3) ** 2)'
    )
    shapes = ("--shape", "4,32,64", "--shape", "6,32,64")
    said = cli("run", *OPTIONS, *shapes, "--table", "PAUSE", "--param", "PAUSE=4,6", "--sampler", "grid").stderr
    assert "4,32,64 shares PAUSE with 6,32,64, which costs it" in said
    assert "no cold times, so its hot ones are used" in cli("export", "--into", *OPTIONS[1:4]).stderr
    assert Path("my.txt").read_text() == before.replace("PAUSE = 0", "PAUSE = 6")


@pytest.mark.slow
def test_a_described_tuple_form_with_a_derived_field():
    before = write("{(4, 32, 64): (16, 4)}", "(row[0] if row[0] * row[1] == 64 else 1)")
    Path("tables.py").write_text("""
from autotune import Space, Table
space = Space({"ms": [4, 5, 16]}, lambda c, s: s["k"] % c["ms"] == 0, derived={"KI": lambda c, s: s["k"] // c["ms"]})
tables = [Table("TABLE", ("ms", "KI"), space)]
""")
    assert "nothing tuned" in refused("run", *OPTIONS, "--shape", "4,32,64")
    (result,) = cli_json("run", *OPTIONS, "--shape", "4,32,64", "--describe", "tables.py")["shapes"]
    assert (result["trials"], result["failures"]) == (2, {})
    export("--describe", "tables.py")
    assert Path("my.txt").read_text() == before.replace("(16, 4)", "(4, 16)")


@pytest.mark.parametrize("lookup", ["TABLE.get(key)", "None"])
def test_a_table_that_changes_nothing_is_reported(lookup):
    Path("my.txt").write_text(before := write(ms="0").replace("TABLE.get(key)", lookup))
    result = cli("run", *OPTIONS, "--shape", "4,32,64", "--param", "ms=2,3")
    assert "changes nothing that runs" in result.stderr
    export()
    assert Path("my.txt").read_text() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--table NOPE", "no readable table NOPE"),
        ("--param nope=1", "--param nope is neither"),
        ("--param ms", "must read NAME=value"),
        ("--task mla", "is for amd-mxfp4-mm, not for task mla"),
    ],
)
def test_bad_requests(db, options, cause):
    Path("my.txt").write_text(write().replace("\n\n", "\n#!POPCORN leaderboard amd-mxfp4-mm\n", 1))
    assert cause in refused("run", *OPTIONS, "--shape", "4,32,64", *options.split())
    assert not db.exists()


@pytest.mark.slow
@with_aiter
@pytest.mark.parametrize(("number", "shape"), [(714256, "16,2112,7168"), (719665, "64,7168,2048")])
def test_the_gemm_samples_are_screened_for_gfx950(checkout, number, shape, monkeypatch):
    use_aiter(monkeypatch, checkout)
    rows = cli_json("screen", "--submission", sample(number), "--shape", shape, "--trials", 2, "--no-run")
    assert (rows[0]["status"], rows[0]["registers"] > 0) == ("ok", True)
    assert {row["status"] for row in rows} <= {"ok", "compile_failed"}
    assert rows[0]["kernels"] != rows[1]["kernels"]


@pytest.mark.slow
def test_a_row_edited_after_the_search_is_timed_and_kept():
    options = ("run", *OPTIONS, "--shape", "4,32,64", "--trials", 1)
    write()
    cli(*options)
    edited = write('{(4, 32, 64): {"ms": 2}}')
    assert cli_json(*options)["shapes"][0]["winner"]["config"] == {"ms": 2}
    export()
    assert Path("my.txt").read_text() == edited
