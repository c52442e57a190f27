"""A config that is known to have failed at a shape is never the answer there."""

import json
from dataclasses import replace

import pytest
from support import cli, cli_json, put_winner, refused, run, statuses, write_task

import autotune
from autotune import Space, Task, Variant, get_best_config
from autotune.core.devices import resolve_device
from autotune.db.store import Store
from autotune.errors import Cause
from autotune.records import Origin, RangeWinner, Status, Trial, Winner
from autotune.serve.catalogue import Catalogue
from autotune.tasks.load import load_task
from autotune.tuning.jobs import make_job

pytestmark = pytest.mark.filterwarnings("ignore::autotune.errors.UnusableConfigWarning")
OTHER_TRITON = json.dumps({"triton": "0.1"})


def toy(run=lambda x, config: x, values=(1, 2), tolerance=None, **rules):
    return Task("toy", ("n",), print, print, [Variant("v", run, Space({"B": values}, **rules))], tolerance=tolerance)


TASK = toy()


def series(task=TASK, shape=8, variant="v", device="h100", timing="cold", **changes):
    task = load_task(task)
    job = make_job(task, task.shape(shape), resolve_device(device), [task.variant(variant)], timing)
    return replace(job.series[variant], **changes)


def verdict(value, status=Status.WRONG_RESULT, error="off by 3", cause=None, **where):
    with Store().writing() as writer:
        writer.put_trial(series(**where), Trial("v", {"B": value}, status, error=error, cause=cause))
    autotune.reload()


def served(task=TASK, n=8, **options):
    best = get_best_config(task, n, **{"device": "h100"} | options)
    return best["B"], best.match


def store(winner):
    with Store().writing() as writer:
        (writer.put_range if isinstance(winner, RangeWinner) else writer.put_winner)(winner)


ROADS = {
    "default": lambda: None,
    "nearest": lambda: store(Winner(series(shape=16), {"B": 1}, 1.0)),
    "range": lambda: store(RangeWinner(series(shape=16), {"B": 1}, 1.0, dim="n", low=4)),
    "exact, imported": lambda: store(Winner(series(timing="", origin=Origin.IMPORTED, source="rows"), {"B": 1})),
    "exact, in another mode": lambda: put_winner(TASK, 8, "v", timing="hot"),
    "exact, borrowed": lambda: store(Winner(series(device="h200"), {"B": 1}, 1.0)),
}


@pytest.mark.parametrize("status", [Status.WRONG_RESULT, Status.RUN_FAILED])
@pytest.mark.parametrize("road", ROADS)
def test_by_no_road(road, status):
    ROADS[road]()
    assert served() == (1, road.partition(",")[0])
    verdict(1, status)
    with pytest.warns(UserWarning, match=f"{status} at 8 under cold timing .off by 3"):
        assert served() == (2, "default")
    assert served(timing="hot") == (2, "default")
    verdict(2)
    with pytest.raises(LookupError, match=r"no usable config.*off by 3"):
        served()
    assert served(n=9, device="mi355x") == served(device="mi355x") == (1, "default")


def test_a_shipped_winner_that_failed_here_is_neither_served_nor_exported(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    shape = (64, 7168, 2048)
    shipped = get_best_config("mxfp4", shape, device="h100")
    with Store().writing() as writer:
        writer.put_trial(series("mxfp4", shape, shipped.variant), Trial("", dict(shipped), Status.WRONG_RESULT))
    rows = json.loads(cli("export", "--task", "mxfp4", "--device", "h100", "--format", "json").stdout)["winners"]
    (row,) = [row for row in rows if tuple(row["shape"].values()) == shape]
    assert row["variant"] == get_best_config("mxfp4", shape, device="h100").variant != shipped.variant


def test_a_failure_on_a_leaderboard_counts_whatever_passed_here():
    put_winner(TASK, 8, "v")
    verdict(1, origin=Origin.LEADERBOARD, source="", toolchain="")
    assert served() == (2, "default")


def test_with_only_the_tasks_name():
    put_winner(TASK, 8, "v", timing="hot")
    assert len(Catalogue("toy", "h100").winners) == 1
    verdict(1)
    assert "off by 3" in refused("best", "--task", "toy", "--shape", 8, "--device", "h100")
    assert "off by 3" in cli_json("show")[0]["unusable"]
    assert Catalogue("toy", "h100").winners == []


def test_a_failure_belongs_to_the_code_and_outlasts_other_edits():
    verdict(1)
    assert served(toy(lambda x, config: x + 0))[0] == 1
    looser = toy(tolerance=0.5)
    assert served(toy(values=(1, 2, 3)))[0] == served(looser)[0] == 2
    verdict(1, Status.OK, "", task=looser)
    assert (served(looser)[0], served()[0]) == (1, 2)


def test_a_config_that_runs_the_same_is_barred_too():
    task = toy(values=(1, 2, 3), effective=lambda config, shape: {"B": max(2, config["B"])})
    verdict(2, task=task)
    assert served(task)[0] == 3


def test_a_pass_overrules_a_failure_only_under_another_toolchain_or_as_a_retry():
    verdict(1, toolchain=OTHER_TRITON)
    assert served()[0] == 2
    verdict(1, Status.OK, "")
    assert served()[0] == 1
    verdict(1)
    verdict(1, Status.OK, "", timing="hot")
    assert served()[0] == 2
    verdict(1, Status.OK, "", Cause.RETRIED, timing="hot")
    assert served()[0] == 1


@pytest.mark.parametrize(
    ("status", "error", "where", "alone"),
    [
        (Status.COMPILE_FAILED, "", {}, 2),
        (Status.COMPILE_FAILED, "", {"toolchain": OTHER_TRITON}, 1),
        (Status.TIMEOUT, "", {}, 2),
        (Status.RUN_FAILED, "", {"cause": Cause.NO_MEMORY}, 2),
        (Status.RUN_FAILED, "", {"cause": Cause.NOT_CAPTURABLE, "timing": "graph"}, 1),
    ],
)
def test_a_failure_of_circumstance_does_not_bar_a_config_that_has_passed(status, error, where, alone):
    verdict(1, status, error, **where)
    assert served()[0] == alone
    verdict(1, Status.OK, "", timing="hot")
    assert served()[0] == 1


@pytest.mark.slow
def test_a_run_knows_the_faults_of_another_mode_until_they_are_retried(tmp_path):
    task = write_task("return x * (3 if config['ms'] == 0 and os.path.exists('broken') else 2)", '{"ms": [9, 0]}')
    options = {"device": "cpu", "timing": "hot"}
    (tmp_path / "broken").touch()
    autotune.tune(task, 600, device="cpu", timing="cold")
    (tmp_path / "broken").unlink()
    assert autotune.tune(task, 600, **options).shapes[0].winner.config == {"ms": 9}
    autotune.tune(task, 600, retry_failed=True, **options)
    assert get_best_config(task, 600, **options) == {"ms": 0}


@pytest.mark.slow
def test_a_wider_space_keeps_its_trials_and_a_narrower_one_loses_only_those_of_its_value():
    body = "return x * (3 if config['ms'] == 1 else 2)"
    run(write_task(body, '{"ms": [9, 1]}'))
    (shape,) = run(write_task(body, '{"ms": [9, 1, 0]}'))["shapes"]
    assert (shape["trials"], shape["new_trials"], shape["winner"]["config"]) == (3, 1, {"ms": 0})
    assert (statuses("ms"), cli_json("show")[0]["trials"]) == ({9: "ok", 1: "wrong_result", 0: "ok"}, 3)
    ((shape,),) = [
        each["shapes"] for each in cli_json("recheck", "--task", write_task(body, '{"ms": [9, 4]}'), "--device", "cpu")
    ]
    assert (shape["new_trials"], shape["winner"]["config"]) == (0, {"ms": 9})
