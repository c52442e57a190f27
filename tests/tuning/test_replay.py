import gzip
import itertools
from pathlib import Path

import pytest
from support import cli, cli_json, refused, write_task


@pytest.mark.slow
def test_a_recorded_space_can_be_replayed():
    task = write_task('return x * (2 if config["ms"] > 1 else 0)', '{"ms": [8, 1, 4], "hint": [None, ".cg"]}')
    cli("record", "--task", task, "--shape", 8, "--device", "cpu", "--timing", "hot")
    header, *rows = gzip.decompress(Path("toy-8.csv.gz").read_bytes()).decode().splitlines()
    assert header == "hint,ms,status,time_us,compile_s"
    assert sorted(row.rsplit(",", 2)[0] for row in rows) == sorted(
        f"{hint},{ms},{'ok' if ms > 1 else 'wrong_result'}" for hint in ("none", ".cg") for ms in (8, 1, 4)
    )
    (result,) = cli_json("replay", "toy-8.csv.gz", "--trials", 50, "--seeds", 2)
    assert (result["file"], result["ratio"], result["trials"]) == ("toy-8.csv.gz", 1, 6)


def test_the_ratio_is_the_best_found_over_the_optimum():
    Path("t.csv").write_text("a,b,status,time_us,compile_s\n2,2,ok,5,1\n1,1,ok,15,1\n1,2,run_failed,,1\n")
    assert cli_json("replay", "t.csv", "--sampler", "grid", "--trials", 2)[0]["ratio"] == pytest.approx(3)
    assert cli_json("replay", "t.csv", "--sampler", "grid", "--trials", 3, "--in-flight", 15)[0]["ratio"] == 1


def write_space(name, centre=3, compile_s=lambda a, b, c: 0.5 + a / 10 + b / 100):
    """A bowl of 8 x 8 x 6 configs. By default `c` is a run-time argument."""
    rows = [
        f"{a},{b},{c},ok,{10 + (a - centre) ** 2 + (b - 5) ** 2 + (c - 2) ** 2},{compile_s(a, b, c)}"
        for a, b, c in itertools.product(range(1, 9), range(1, 9), range(1, 7))
    ]
    Path(name).write_text("\n".join(["a,b,c,status,time_us,compile_s", *rows]))
    return name


def test_each_file_stands_alone_unless_warm_is_given():
    files = [write_space("t-8.csv"), write_space("t-16.csv", centre=4)]

    def ratio(*arguments):
        return cli_json("replay", *arguments, "--trials", 4, "--seeds", 3)[0]["ratio"]

    assert ratio(*files) == ratio(files[0]) > ratio(*files, "--warm")


@pytest.mark.slow
def test_a_search_stops_by_itself_and_the_next_shape_sooner():
    files = [write_space("t-8.csv"), write_space("t-16.csv", centre=4)]
    first, second = cli_json("replay", *files, "--until-stop", "--in-turn", "--in-flight", 15, "--seeds", 1)
    assert first["ratios"] == second["ratios"] == [1]
    assert second["trials"] < first["trials"] < 8 * 8 * 6
    assert second["simulated_s"] < first["simulated_s"] / 2
    assert "not both" in refused("replay", *files, "--until-stop", "--trials", 5)


@pytest.mark.parametrize(
    ("compile_s", "compiles", "seconds"),
    [
        (lambda a, b, c: a + b / 8, 64, 324 + 320 * 0.01),
        (lambda a, b, c: a + b / 8 if c == 1 else c / 100, 64, 324 + 320 * 0.01),  # as `record` meets the cache
        (lambda a, b, c: 2, 384, 768),
    ],
)
def test_simulated_time_charges_each_kernel_once(compile_s, compiles, seconds):
    options = ["replay", write_space("t.csv", compile_s=compile_s), "--sampler", "grid", "--trials", 999, "--seeds", 1]
    (serial,), (pooled,) = cli_json(*options), cli_json(*options, "--in-flight", 4)
    assert (serial["compiles"], serial["simulated_s"]) == (compiles, pytest.approx(seconds + 384 * 0.018))
    assert pooled["compile_s"] / 4 < pooled["simulated_s"] < serial["simulated_s"]


def test_a_recording_that_unpacks_past_the_limit():
    Path("t.csv.gz").write_bytes(gzip.compress(b"a,status,time_us\n" + b"1,ok,1\n" * 3_000_000, 1))
    assert "MB" in refused("replay", "t.csv.gz")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv.gz", "plain", "can't read"),
        ("t.csv", "a,b\n1,2", "not a recorded space"),
        ("t.csv", "a,status,time_us\n1,ok,fast", "line 2: bad row"),
        ("t.csv", "a,status,time_us\n1,fine,1", "line 2: bad row"),
        ("t.csv", "a,status,time_us,compile_s\n1,ok,1,-2", "line 2: bad row"),
        ("t.csv", "a,status,time_us\n1,run_failed,", "no row with the status ok"),
    ],
)
def test_a_bad_recording(name, text, cause):
    Path(name).write_text(text)
    assert cause in refused("replay", name)
