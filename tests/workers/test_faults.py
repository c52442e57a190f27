"""Configs and machines that misbehave during a run."""

import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import (
    ROOT,
    calls,
    cli,
    cli_json,
    compile_pool,
    python,
    refused,
    run,
    run_options,
    start,
    statuses,
    verdicts,
    write_task,
)

from autotune.db.store import Store
from autotune.records import Candidate
from autotune.tasks.load import load_task

GRID = ("--sampler", "grid")


def winner(result):
    return result["shapes"][0]["winner"]["config"]


@pytest.mark.slow
def test_a_config_that_is_right_itself_but_breaks_the_others():
    body = """
    state["broken"] = state.get("broken") or config["ms"] == 0
    return x * (3 if state["broken"] and config["ms"] else 2)
    """
    run(write_task(body, {"ms": [2, 0, 1]}), *GRID)
    assert statuses("ms") == {2: "ok", 0: "run_failed", 1: "ok"}
    assert "breaks later calls" in verdicts("ms")[0]["error"]


@pytest.mark.slow
def test_what_a_failing_config_printed_is_stored_and_a_resume_leaves_it_alone():
    body = """
    how = config["how"]
    if how != "good":
        os.write(2, f"said by {how}".encode())
    if how == "abort":
        os.abort()
    if how == "hang":
        time.sleep(1000)
    if how == "asks too much":
        torch.empty(1 << 46).fill_(1)
    if how == "oom killer":
        os.kill(os.getpid(), 9)
    return x * (0 if how == "zeros" else 2)
    """
    expected = {"abort": "run_failed", "good": "ok", "hang": "timeout", "zeros": "wrong_result"}
    expected |= {"asks too much": "run_failed", "oom killer": "run_failed"}
    task = write_task(body, {"how": list(expected)})
    run(task, *GRID, "--timeout", 1)
    assert statuses("how") == expected
    assert all(f"said by {how}" in trial["error"] for how, trial in verdicts("how").items() if how != "good")
    before = calls()
    run(task, "--trials", 50)
    assert calls() == before


@pytest.mark.slow
def test_a_config_that_aborts_the_compiler():
    body = """
    from autotune.kernels.mxfp4_triton import quantise_activations
    import triton
    if config["ms"] == 1:
        triton.knobs.compilation.listener = lambda **_: (os.write(2, b"LLVM ERROR"), os.abort())
    return quantise_activations(x.bfloat16().view(1, -1), "scaled")
    """
    task = load_task(write_task(body))
    with compile_pool(task) as pool:
        shape = task.shape(64)
        layouts = pool.describe(shape)
        bad, good = (pool.submit(shape, layouts, Candidate("only", {"ms": ms})).result() for ms in (1, 2))
    assert (bad.status, good.status) == ("compile_failed", "ok")
    assert "LLVM ERROR" in bad.error


@pytest.mark.slow
def test_a_worker_killed_for_memory_in_the_race_blames_no_config():
    body = """
    state[config["ms"]] = state.get(config["ms"], 0) + 1
    kills = os.path.getsize("kills")
    if kills < 5 and (kills or (len(state) == 3 and state[3] > 25)):
        print(file=open("kills", "a"), flush=True)
        os.kill(os.getpid(), 9)
    return x * 2
    """
    Path("kills").touch()
    assert winner(run(write_task(body, {"ms": [3, 2, 0]}), *GRID))
    assert (Path("kills").stat().st_size, set(statuses("ms").values())) == (5, {"ok"})


@pytest.mark.slow
def test_with_no_memory_from_the_start_there_is_no_verdict():
    task = write_task("if not os.path.exists('gone'):\n    raise torch.OutOfMemoryError('no')\nreturn x * 2")
    assert "3 config(s) of 600 got no verdict" in cli(*run_options(task), *GRID, expect=1).stderr
    assert statuses("ms") == {}
    Path("gone").touch()
    run(task)
    assert list(statuses("ms").values()) == ["ok"] * 3


def test_nan_on_one_call_in_five_never_wins():
    body = """
    state[config["ms"]] = state.get(config["ms"], 0) + 1
    return x * (torch.nan if config["ms"] < 1 and state[config["ms"]] % 5 == 0 else 2)
    """
    assert winner(run(write_task(body, {"ms": [0, 1, 0.1]}), *GRID)) == {"ms": 1}


TIMES = [2, 2.54, 2.7, 2.8, 2.9, 3, 3.1, 3.2, 3.3, 3.4, 3.5, 3.6]
SPEEDS = {  # what a call takes, given its config's time `t`, and how many calls its config and its process have made
    "the best config's first calls are slow": "t * 7 if t == 2 and mine <= 8 else t",
    "the process is five times slower at first": "t * 5 if total <= 70 else t",
    "each call is delayed at first": "t + 40 if total <= 70 else t",
    "slowing": "t * (1 + total / 100)",
    "speeding up": "t * (1 + max(0, 3 - total / 100))",
    "a slow spell": "t * 3 if 90 < total < 170 else t",
}


@pytest.mark.slow
@pytest.mark.parametrize("speed", SPEEDS)
@pytest.mark.parametrize("place", [1, 6, 11])
def test_the_winner_does_not_depend_on_the_order(speed, place):
    # The timer's clock is the task's own, so that the host's stalls are no part of the test.
    body = f"""
    t = config["t"]
    total = state["total"] = state.get("total", 0) + 1
    mine = state[t] = state.get(t, 0) + 1
    state["ns"] = state.get("ns", 0) + round(({SPEEDS[speed]}) * 1000)
    time.perf_counter_ns = lambda: state["ns"]
    return x * 2
    """
    order = [TIMES[-1], *TIMES[1:-1]]
    order.insert(place, TIMES[0])
    assert winner(run(write_task(body, {"t": order}), *GRID)) == {"t": TIMES[0]}


def test_noise_too_large_to_rank_is_named_as_the_reason_for_the_default():
    body = """
    import random
    state["ns"] = state.get("ns", 0) + round(1e4 * state.setdefault("rng", random.Random(0)).lognormvariate(0, 1))
    time.perf_counter_ns = lambda: state["ns"]
    return x * 2
    """
    (shape,) = run(write_task(body, {"i": [0, 1]}), *GRID)["shapes"]
    assert shape["winner"]["config"] == {"i": 0}
    assert shape["winner"]["note"].endswith("so the default was kept")


@pytest.mark.slow
def test_slow_calls_are_few():
    run(write_task(space={"ms": [400, 130]}), *GRID)
    assert sum("400" in call.partition(" ")[2] for call in calls()) <= 12


@pytest.mark.slow
def test_a_hang_does_not_hold_up_the_end_of_the_seconds():
    task = write_task(space={"ms": [1, 1_000_000]})
    assert run(task, *GRID, "--seconds", 4, "--timeout", 1000)["shapes"][0]["ended"] == "time is up"
    assert statuses("ms") == {1: "ok"}


def test_fifty_trials_of_twelve_configs_and_a_space_that_is_mostly_illegal():
    (result,) = run(write_task(space={"a": [1, 2, 3], "b": [1, 2, 3, 4]}), "--trials", 50)["shapes"]
    assert (result["new_trials"], result["ended"], len(cli_json("show", "--trials"))) == (12, "exhausted", 12)

    sparse = '{"a": range(20), "b": range(40)}, lambda c, shape: c["a"] == c["b"] // 2'
    assert run(write_task(space=sparse), "--trials", 30, "--db", "other")["shapes"][0]["new_trials"] == 30
    assert "the space is empty" in refused(*run_options(write_task(space='{"a": [1]}, lambda c, shape: False')))


@pytest.mark.slow
def test_a_worker_that_keeps_growing_is_replaced():
    body = """
    if config["i"] not in state:
        state[config["i"]] = torch.ones(8 << 20)
        print(len(state), file=open("held", "a"))
    return x * 2
    """
    run(write_task(body, '{"i": range(34)}'), *GRID, "--trials", 34)
    assert 10 < max(map(int, Path("held").read_text().split())) < 30


def assert_sound(db):
    with closing(sqlite3.connect(db)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
def test_a_store_that_cannot_grow(db):
    task = write_task(space='{"i": range(300)}', body="return x * 2")
    Path(task).write_text(Path(task).read_text().replace('"calls.log"', "os.devnull"))
    run(task, "--trials", 2, *GRID)
    limit = db.stat().st_size + 8192
    process = start(
        *run_options(task),
        *GRID,
        "--trials",
        300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    errors = process.communicate()[1]
    assert (process.returncode, "disk is full" in errors, "Traceback" in errors) == (2, True, False)
    assert_sound(db)
    kept = verdicts("i")
    assert 2 < len(kept) < 300
    run(task, "--trials", len(kept) + 2, *GRID)
    assert kept.items() <= verdicts("i").items()


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=140k", "none", disk], capture_output=True).returncode:
        pytest.skip("can't mount a small file system")
    try:
        errors = cli(
            *run_options(write_task(space='{"i": range(999)}')), *GRID, "--trials", 999, "--db", disk / "db", expect=2
        ).stderr
        assert "database or disk is full" in errors
        assert_sound(disk / "db")
        assert cli_json("show", "--trials", "--db", disk / "db")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_no_config_is_blamed_for_a_full_disk_under_the_compiler():
    task = write_task("if config['ms'] == 6:\n    os.write(os.open('/dev/full', os.O_WRONLY), b'x')\nreturn x * 2")
    assert "a disk is full" in cli(*run_options(task), *GRID, expect=2).stderr
    assert statuses("ms") == {9: "ok"}


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing():
    assert "2 kills, 0 problems" in python(ROOT / "benchmarks/soak.py", "--kills", 2)


@pytest.mark.gpu
def test_a_real_illegal_memory_access():
    result = cli_json("run", "--task", ROOT / "tests/faulting_task.py", "--shape", 1 << 24, *GRID)
    found = {tuple(sorted(t["config"].items())): t for t in cli_json("show", "--trials")}
    for (block, (_, overshoot)), trial in found.items():
        assert trial["status"] == ("run_failed" if overshoot else "ok"), block
        assert ("illegal memory access" in trial["error"]) == bool(overshoot)
    assert (len(found), winner(result)) == (6, {"BLOCK": 2048, "OVERSHOOT": 0})
    print(cli("show", "--trials").stdout, cli("show").stdout)


@pytest.mark.gpu
def test_another_program_really_takes_the_gpus_memory():
    body = """
    if config["ms"] == 1 and not os.path.exists("reached"):
        open("reached", "w").close()
        while not os.path.exists("taken"):
            time.sleep(0.01)
    workspace = torch.zeros((8 if config["ms"] == 1 else 4) << 30, dtype=torch.uint8, device=x.device)
    return x * 2
    """
    hog = """
import os, time, torch
torch.cuda.init()
print(flush=True)
while not os.path.exists("reached"):
    time.sleep(0.01)
held = torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
open("taken", "w").close()
time.sleep(1.5)
"""
    with subprocess.Popen([sys.executable, "-c", hog], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        task = write_task(body, {"ms": [2, 1, 3]})
        cli("run", "--task", task, "--shape", 600, *GRID)
    cli("run", "--task", task, "--shape", 600, *GRID)
    assert statuses("ms") == {1: "ok", 2: "ok", 3: "ok"}


@pytest.mark.slow
def test_a_worker_that_dies_of_a_signal_with_no_name():
    run(write_task("config['ms'] == 1 and os.kill(os.getpid(), __import__('signal').SIGRTMIN + 3); return x * 2"))
    assert statuses("ms") == {9: "ok", 6: "ok", 1: "run_failed"}
    assert f"killed by signal {signal.SIGRTMIN + 3}" in verdicts("ms")[1]["error"]


@pytest.mark.slow
def test_a_cause_is_read_from_the_error_and_never_from_its_log():
    body = """
    if config["ms"] == 1:
        print("out of memory while it was captured; No space left on device", flush=True)
        raise RuntimeError("an illegal memory access")
    return x * 2
    """
    run(write_task(body))
    assert [(trial.status, trial.cause) for _, trial in Store().failures()] == [("run_failed", None)]
