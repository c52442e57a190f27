"""`autotune try`."""

from pathlib import Path

import pytest
from support import cli, cli_json, refused, write_task

BODY = """
y = x * {0: 2, 1: 2}[config["ms"]]
y[77] += config["ms"]
return y
"""
OTHER = 'Variant("other", lambda x, config: x * 2, Space({"tile": [(1, 2)], "k": [1, 2]}, lambda c, s: c["k"] < 5))'


def options(config, *more):
    task = write_task(BODY, {"ms": [0, 1], "k": [1]}, OTHER)
    return "try", "--task", task, "--shape", 600, "--device", "cpu", "--timing", "hot", "--config", config, *more


def test_a_right_config_is_timed_and_nothing_is_stored(db):
    assert cli(*options("{}")).stdout.splitlines()[-1].startswith("ok: ")
    found = cli_json(*options('{"tile": [3, 4]}'))
    assert (found["variant"], found["config"], found["time_us"] > 0) == ("other", {"tile": [3, 4], "k": 1}, True)
    assert not db.exists()


def test_a_mismatch_is_given_with_its_place_and_size():
    verdict = cli(*options('{"ms": 1}'), expect=1).stdout.splitlines()[-1]
    assert verdict.startswith("wrong_result: in the output, ")
    assert "at [77], is" in verdict


def test_an_error_comes_with_its_own_traceback():
    result = cli(*options('{"ms": 2}'), expect=1)
    assert f'File "{Path("toy.py").resolve()}", line' in result.stderr
    assert result.stdout.splitlines()[-1] == "run_failed: KeyError: 2"


@pytest.mark.slow
def test_a_submissions_own_config():
    Path("my.py").write_text("""#!POPCORN leaderboard amd-mxfp4-mm
from autotune.kernels.mxfp4_problem import reference

def custom_kernel(data):
    rows = 4
    return reference(*data)[:rows]
""")
    command = ("try", "--submission", "my.py", "--param", "rows=2", "--shape", "4,64,512", "--device", "cpu")
    found = cli_json(*command)
    assert (found["variant"], found["config"], found["status"]) == ("submission:my", {"rows": 4}, "ok")
    assert cli_json(*command, "--config", '{"rows": 2}', expect=1)["status"] == "wrong_result"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["{ms: 1}"], "--config"),
        (["[1]"], "must be a JSON object"),
        (['{"k": 1}'], "suits only, other: give --variant"),
        (['{"tile": 1}', "--variant", "only"], "only has ms, k"),
        (['{"k": 9}', "--variant", "other"], "not a legal config"),
        (["{}", "--timing", "graph"], "needs a GPU"),
        (["{}", "--device", "mi355x"], "not there to run on"),
    ],
)
def test_bad_input(words, cause):
    assert cause in refused(*options(*words))
