import gzip
from pathlib import Path

import pytest
from support import cli, cli_json, refused, shared, write_task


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


def test_each_file_stands_alone_unless_warm_is_given():
    files = [shared(f"spaces/h100/mla-{shape}.csv.gz") for shape in ("32x8192", "64x8192")]

    def ratio(*arguments):
        return cli_json("replay", *arguments, "--trials", 4, "--seeds", 3)[0]["ratio"]

    assert ratio(*files) == ratio(files[0]) > ratio(*files, "--warm")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv.gz", "plain", "can't read"),
        ("t.csv", "a,b\n1,2", "not a recorded space"),
        ("t.csv", "a,status,time_us\n1,ok,fast", "line 2: bad row"),
        ("t.csv", "a,status,time_us\n1,fine,1", "line 2: bad row"),
        ("t.csv", "a,status,time_us\n1,run_failed,", "no row with the status ok"),
    ],
)
def test_a_bad_recording(name, text, cause):
    Path(name).write_text(text)
    assert cause in refused("replay", name)
