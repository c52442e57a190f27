"""Several devices, several tuners, and a real Dask cluster on the loopback address."""

import gc
import itertools
import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import ROOT, calls, cli, cli_json, refused, run, run_options, start, statuses, wait_until, write_task

from autotune import get_best_config, reload
from autotune.db.store import Store

TIMES = [*range(10, 3, -1), 0]


def light(task):
    """The task's file, changed so that only the workers spend seconds on importing torch."""
    source = Path(task).read_text().replace("time, torch", "time").replace("torch.", "__import__('torch').")
    Path(task).write_text(source)
    return task


def pids(lines):
    return {line.split()[0] for line in lines}


def assert_spread_and_raced_on_one(result, workers):
    (shape,) = result["shapes"]
    assert (shape["new_trials"], shape["winner"]["config"]) == (len(TIMES), {"ms": 0})
    assert statuses("ms") == dict.fromkeys(TIMES, "ok")
    assert len(pids(calls())) == workers
    assert len(pids(calls()[-12:])) == 1


@pytest.mark.slow
def test_repeated_devices_share_the_search():
    assert_spread_and_raced_on_one(run(write_task(space={"ms": TIMES}), "--device", "cpu", "--device", "cpu"), 3)


@pytest.mark.slow
def test_all_devices():
    assert cli_json("run", "--task", write_task(), "--shape", 600, "--device", "all")["shapes"][0]["trials"] == 3


@pytest.mark.slow
def test_tuners_start_on_a_new_store_while_a_reader_looks_up():
    task, count = light(write_task(space={"ms": TIMES})), 3
    tuners = [
        start(*run_options(task), "--shape", n + 1, "--trials", 3, "--sampler", "random", "--seed", n)
        for n in range(count)
    ]
    matches = set()
    while any(tuner.poll() is None for tuner in tuners):
        reload()
        matches.add(get_best_config(task, 600, device="cpu").match)
        time.sleep(0.05)
    assert [(tuner.returncode, "Traceback" in tuner.stderr.read()) for tuner in tuners] == [(0, False)] * count
    assert {"default", "exact"} <= matches
    trials = Store().trials()
    assert [sum(series.shape["n"] == n + 1 for series, _ in trials) for n in range(count)] == [3] * count
    reload()
    assert get_best_config(task, 600, device="cpu")["ms"] in {t.config["ms"] for s, t in trials if s.shape["n"] == 600}


@pytest.mark.slow
def test_a_slower_tuner_that_ends_later_does_not_take_the_crown():
    body = """
    state["calls"] = state.get("calls", 0) + 1
    while os.environ.get("LATE") and state["calls"] == 25 and not os.path.exists("go"):
        open("racing", "w").close()
        time.sleep(0.02)
    return x * 2
    """
    task = light(write_task(body, {"ms": [3, 0]}))
    late = start(*run_options(task), "--trials", 1, env=os.environ | {"LATE": "1"})
    wait_until(Path("racing").exists)
    run(task)
    Path("go").touch()
    assert late.wait() == 0
    assert cli_json("best", "--task", task, "--shape", 600, "--device", "cpu")["config"] == {"ms": 0}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_tuners_take_turns_on_one_device(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("AUTOTUNE_LOCK", os.path.abspath("lock"))
    body = """
    started = time.monotonic()
    time.sleep(0.001)
    if not x.is_meta:
        print(started, time.monotonic(), os.getpid(), file=open("spans", "a"))
    return x * 2
    """
    task = light(write_task(body, '{"i": range(16)}'))
    with open(task, "a") as file:  # a worker loads the task before its first turn, and there waits for the other
        file.write("if 'fork_server' in ' '.join(__import__('sys').orig_argv):\n")
        file.write("    os.makedirs(f'here/{os.getpid()}', exist_ok=True)\n")
        file.write("    while len(os.listdir('here')) < 2:\n        time.sleep(0.01)\n")
    options = ["run", "--task", task, "--sampler", "grid", "--device", device, "--timing", "hot", "--shape"]
    other = start(*options, 5)
    cli(*options, 6)
    assert other.wait() == 0
    spans = sorted(tuple(map(float, line.split())) for line in Path("spans").read_text().splitlines())
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))
    assert sum(earlier[2] != later[2] for earlier, later in itertools.pairwise(spans)) > 4


@contextmanager
def cluster(*environments):
    """A scheduler, and a worker process with each of these additions to its environment."""
    distributed = pytest.importorskip("distributed")
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=no_dashboard) as local:
        address = local.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1"]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard"]
        workers = [psutil.Popen(command, env=os.environ | environment) for environment in environments]
        try:
            local.wait_for_workers(len(workers), timeout=120)
            yield address, workers
        finally:
            for worker in workers:
                if worker.poll() is None:
                    worker.kill()
                    worker.wait()
    # Dask's dead tasks log a traceback when collected. Inside a later test's ast.parse, Python 3.11 fails on that.
    gc.collect()


def measuring(workers):
    """The processes that the workers' fork servers have started. A fork server itself stays a while."""
    worker_pids = {worker.pid for worker in workers}
    processes = [each.info for each in psutil.process_iter(["pid", "ppid", "status"])]  # skips any that ends meanwhile
    servers = {each["pid"] for each in processes if each["ppid"] in worker_pids}
    return [each for each in processes if each["ppid"] in servers and each["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_cluster_spreads_a_task_and_outlasts_pauses_and_deaths(monkeypatch):
    """One cluster serves several runs, since its processes take seconds to start."""
    body = """
    import psutil, sqlite3
    fate = open("fate").read()
    # Both workers may still be reading the yardstick after the last trial. Only the racer runs the fastest again.
    is_watched = (fate, config["ms"]) == ("racer", 0)
    is_racing = is_watched and sqlite3.connect("racer").execute("SELECT count(*) FROM trials").fetchone() >= (8,)
    if is_racing or (fate, config["ms"]) == ("fork server", 8):
        open("fate", "w").close()
        psutil.Process().parents()[fate == "racer"].kill()
        os._exit(1)
    return my_kernel_library.double(x)
    """
    with cluster({}, {}) as (address, workers):
        Path("private").mkdir()
        Path("private/my_kernel_library.py").write_text("def double(x):\n    return x * 2\n")
        monkeypatch.syspath_prepend("private")
        task = light(write_task(body, {"ms": TIMES}))
        Path(task).write_text("import my_kernel_library\n" + Path(task).read_text())
        options = [*run_options(task), "--cluster", address, "--sampler", "grid"]

        Path("fate").touch()
        assert_spread_and_raced_on_one(cli_json(*options), 2)
        wait_until(lambda: not measuring(workers))
        assert cli_json("best", "--task", task, "--shape", 600, "--device", "cpu")["stale"] is False

        Path("fate").write_text("racer")
        assert cli(*options, "--db", "racer").stderr.count("dropped out") == 1
        assert [trial["status"] for trial in cli_json("show", "--trials", "--db", "racer")] == ["ok"] * len(TIMES)

        # The one worker that is left loses its processes, and must be taken back. The pauses must drop none.
        Path("fate").write_text("fork server")
        Path("calls.log").unlink()
        paths = os.pathsep.join(["private", os.environ.get("PYTHONPATH", "")])
        tuner = start(*options, "--db", "paused", env=os.environ | {"PYTHONPATH": paths})
        wait_until(calls)
        for _ in range(6):
            tuner.suspend()
            time.sleep(0.3)
            tuner.resume()
            time.sleep(0.05)
        assert (tuner.communicate()[1].count("dropped out"), tuner.returncode) == (1, 0)
        assert [trial["status"] for trial in cli_json("show", "--trials", "--db", "paused")] == ["ok"] * len(TIMES)

        slow = start(*run_options(light(write_task(space={"ms": [100_000]}, name="slow.py"))), "--cluster", address)
        wait_until(lambda: any("100000" in call for call in calls()))
        slow.kill()
        wait_until(lambda: not measuring(workers), 20)


@pytest.mark.slow
def test_unlike_workers_are_never_ranked_together(other_triton_build):
    task = write_task("time.sleep(0.02 * (config['ms'] == int(os.environ['SLOW'])))\nreturn x * 2", {"ms": [1, 2]})
    with cluster({"SLOW": "1"}, {"SLOW": "2", **other_triton_build}) as (address, _):
        result = run(task, "--cluster", address)
    assert sorted(each["shapes"][0]["winner"]["config"]["ms"] for each in [result, *result["others"]]) == [1, 2]
    assert len({series.toolchain for series, _ in Store().trials()}) == 2


def test_a_cluster_that_is_not_there(db):
    pytest.importorskip("distributed")
    assert "can't reach a Dask scheduler" in refused(*run_options(write_task()), "--cluster", "nonsense://127.0.0.1")
    assert "one worker for each GPU" in refused(*run_options(write_task()), "--device", "all", "--cluster", "x")
    assert not db.exists()


@pytest.mark.slow
def test_a_programs_kernels_are_tuned_on_a_cluster_that_is_sent_their_tensors():
    for name in ("here", "there"):
        Path(name).mkdir()
    Path("spy/sitecustomize.py").parent.mkdir()
    # The worker's processes may not read the coordinator's folder, as if they were on another machine.
    Path("spy/sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, args):\n"
        "    assert not (event == 'open' and '/here/' in str(args[0])), args\n"
        "sys.addaudithook(refuse)"
    )
    paths = os.pathsep.join(filter(None, [str(Path("spy").resolve()), os.environ.get("PYTHONPATH")]))
    with cluster({"TMPDIR": str(Path("there").resolve()), "PYTHONPATH": paths}) as (address, _):
        options = ["--cluster", address, "--trials", 4, "--timing", "hot", "--json"]
        program = [sys.executable, ROOT / "tests/programs/forms.py", "first_is_wrong", "summing"]
        process = start("run", *options, "--", *program, env=os.environ | {"TMPDIR": str(Path("here").resolve())})
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        rows = {row["kernel"]: row for row in json.loads(output)["kernels"]}
        assert [wrong["config"]["SKIPS"] for wrong in rows["forms.first_is_wrong_kernel"]["wrong"]] == [True]
        assert [(row["new_trials"], bool(row["winner"])) for row in rows.values()] == [(4, True)] * 2
        wait_until(lambda: not list(Path("there").rglob("*.bytes")))
