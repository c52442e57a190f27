"""What a new AMD machine puts in the way: stray lock files, a GPU that torch can't see, an old Triton."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import cli, run, run_options, statuses, wait_until, with_aiter, write_task

from autotune.core import devices
from autotune.core.devices import Device
from autotune.core.toolchain import package_folder
from autotune.report.diagnostics import differences_from_leaderboard
from autotune.tasks import availability, mla
from autotune.tuning import doctor

# A fork server in small. Its worker takes the lock with the real baton, and then does as it is told.
SERVER = """
import os, runpy, signal, sys, time
from autotune.workers.build_locks import BuildLocks
baton = runpy.run_path(sys.argv[1])["FileBaton"]("lock")
locks = BuildLocks()
if os.fork() == 0:
    locks.watch()
    print(baton.try_acquire(), flush=True)
    exec(sys.argv[2])
    os.kill(os.getpid(), signal.SIGKILL)
os.wait()
locks.remove_abandoned()
"""
TORCH_BATON = package_folder("torch") / "utils/file_baton.py"
LOCK = Path("lock")


def build(then="", baton=TORCH_BATON):
    return subprocess.run([sys.executable, "-c", SERVER, baton, then], capture_output=True, text=True, timeout=120)


def test_a_killed_build_leaves_no_lock():
    assert build().stdout == "True\n"
    assert not LOCK.exists()


@with_aiter
def test_a_killed_build_of_aiters_leaves_no_lock(checkout):
    assert build(baton=Path(checkout, "aiter/jit/utils/file_baton.py")).stdout == "True\n"
    assert not LOCK.exists()


def test_a_lock_that_another_took_after_ours_stays():
    assert build("baton.release(); open('lock', 'x')").stdout == "True\n"
    assert LOCK.exists()


def test_our_lock_is_taken_over_when_the_fork_server_was_killed_too():
    command = [sys.executable, "-c", SERVER, TORCH_BATON, "time.sleep(600)"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as server:
        try:
            wait_until(lambda: LOCK.exists() and LOCK.read_text())
            assert build().stdout == "False\n"
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert LOCK.exists()
    wait_until(lambda: build().stdout == "True\n", 30)


@pytest.mark.slow
def test_a_lock_that_someone_else_left_is_named_and_kept():
    LOCK.touch()
    assert f"a build would wait for ever on {LOCK.absolute()}" in build().stderr
    assert LOCK.exists()


@pytest.mark.parametrize("signature", ["", f"999999999\nnot-{socket.gethostname()}\n"])
def test_a_build_in_progress_here_or_on_another_machine_is_waited_for(signature):
    LOCK.write_text(signature)
    with open(os.devnull if signature else LOCK):
        result = build()
    assert (result.stdout, result.stderr) == ("False\n", f"Waiting for the build that holds {LOCK.absolute()}\n")
    assert LOCK.exists()


BUILDS = """
from torch.utils.file_baton import FileBaton
baton = FileBaton("lock")
if not baton.try_acquire():
    baton.wait()
if config["ms"] == 0:
    os.abort()
baton.release()
return x * 2
"""


def test_a_run_goes_on_after_a_worker_died_in_a_build():
    run(write_task(BUILDS, '{"ms": [0, 1]}'))
    assert statuses("ms") == {0: "run_failed", 1: "ok"}
    assert not LOCK.exists()


@pytest.mark.slow
def test_a_run_stops_at_anothers_lock_and_blames_no_config():
    LOCK.touch()
    task = write_task(BUILDS, '{"ms": [1]}')
    assert f"wait for ever on {LOCK.absolute()}" in cli(*run_options(task), expect=2).stderr
    LOCK.unlink()
    run(task)
    assert statuses("ms") == {1: "ok"}


def test_workers_write_no_core_dumps():
    body = """
    import resource
    assert resource.getrlimit(resource.RLIMIT_CORE) == (0, 0)
    assert os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] == "1"
    return x * 2
    """
    run(write_task(body, '{"ms": [1]}'))
    assert statuses("ms") == {1: "ok"}


def test_why_torch_sees_no_gpu(tmp_path, monkeypatch):
    versions = {"torch": "2.10.0+cu128"}
    monkeypatch.setattr(devices, "base_versions", lambda: versions)
    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)

    def why():
        return devices.why_gpu_is_unseen(tmp_path)

    assert why() is None
    (tmp_path / "kfd").touch()
    assert "torch 2.10.0+cu128 is not a ROCm build" in why()
    versions["hip"] = "7.1"
    assert "has no render node" in why()
    (tmp_path / "dri").mkdir()
    (tmp_path / "dri/renderD128").touch()
    assert "ROCm 7.1 may not suit" in why()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "9")
    assert "HIP_VISIBLE_DEVICES='9' may hide it" in why()
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "kfd")  # root may open anything
    assert f"may not open {tmp_path / 'kfd'}" in why()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where torch sees no GPU")
def test_doctor_fails_where_it_fell_back_on_the_cpu(monkeypatch):
    monkeypatch.setattr(doctor, "why_gpu_is_unseen", lambda: "the reason")
    command = ["doctor", "--task", write_task(), "--shape", 8]
    assert "Only the CPU was examined: the reason." in cli(*command, expect=1).stdout
    assert "the reason" not in cli(*command, "--device", "cpu").stdout


def test_an_mi350x_is_not_the_leaderboards_gpu():
    firsts = [differences_from_leaderboard({"gpu": key})[0] for key in ("gfx950-256", "gfx950-256-mi350x")]
    assert [first.partition(":")[0] for first in firsts] == ["torch", "gpu"]


@pytest.mark.parametrize(("version", "works"), [("3.4.0", False), ("3.5.1", False), ("3.6.0", True), ("3.10.0", True)])
def test_triton_fp8_says_which_triton_it_needs(version, works, monkeypatch):
    monkeypatch.setattr(availability, "base_versions", lambda: {"triton": f"{version}+0123456789"})
    device = Device("gfx950", 256, index=0)
    expected = None if works else f"needs Triton 3.6 or newer, and this is {version}"
    assert mla.task.variant("triton_fp8").why_unavailable(device) == expected
    assert mla.task.variant("triton_bf16").why_unavailable(device) is None
