import json

import pytest
from support import calls, cli, cli_json, python, run, write_task

OTHER = 'Variant("other", lambda x, config: (time.sleep(0.02), x + x)[1], precompile=False)'


def stale(task, **environment):
    return {
        w["variant"]: w["stale"]
        for w in json.loads(python("-m", "autotune", "show", "--task", task, "--json", **environment))
    }


@pytest.mark.slow
def test_after_an_edit_only_its_finalists_are_timed_again():
    space = {"ms": [20, *range(1, 20)]}
    task = write_task(space=space, extra=OTHER)
    run(task, "--trials", 21)
    assert "nothing was timed" in cli("recheck", "--task", task, "--device", "cpu").stdout

    write_task("time.sleep(0.01 * (config['ms'] == 1))\nreturn x * 2", space, OTHER)
    assert stale(task) == {"only": True, "other": False}
    other, searched = cli_json("show", "--variant", "other"), len(calls())
    (result,) = cli_json("recheck", "--device", "cpu")
    assert result["shapes"][0]["winner"]["config"] == {"ms": 2}
    assert {call.split(" ", 1)[1] for call in calls()[searched:]} == {str({"ms": ms}) for ms in (1, 2, 3, 4, 20)}
    assert (stale(task), cli_json("show", "--variant", "other")) == ({"only": False, "other": False}, other)


@pytest.mark.slow
def test_a_recheck_withdraws_a_winner_that_has_become_wrong():
    run(write_task())
    cli("recheck", "--task", write_task("return x * 3"), "--device", "cpu", expect=1)
    assert cli_json("show") == []


@pytest.mark.slow
def test_another_build_of_the_same_triton(other_triton_build):
    task = write_task(extra=OTHER)
    run(task)
    assert stale(task, **other_triton_build) == {"only": True, "other": False}
    python("-m", "autotune", "recheck", "--task", task, "--device", "cpu", **other_triton_build)
    assert stale(task, **other_triton_build) == {"only": False, "other": False}
    (row,) = cli_json("show", "--toolchains")
    assert row["a_name"].split("+")[0] == row["b_name"].split("+")[0]
    assert (row["a_name"] != row["b_name"], row["change"], row["gain"]) == (
        True,
        "none",
        row["a_time_us"] / row["b_time_us"],
    )
