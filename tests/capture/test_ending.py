"""However the tuner ends, it leaves no process and no file."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import run_options, start, wait_until, write_task

TUNER = """
import sys
from autotune.capture.folder import Wanted
from autotune.capture.program import capture_folder, started_program

with capture_folder(Wanted()) as folder, started_program(["sh", "-c", sys.argv[1]], folder, False) as wait:
    (folder.path / "tensor").write_text("secret")
    ending = wait(lambda: None)
print("ended", ending.status, ending.was_interrupted)
"""
# Its parent has gone, and it has another session and no environment.
DAEMON = """(env -i setsid sh -c '%s echo $$ > pid.part; mv pid.part pid; exec sleep 60' &) >/dev/null 2>&1
while [ ! -e pid ]; do sleep 0.02; done;"""


def tuner(script, **options):
    Path("tmp").mkdir()
    environment = os.environ | {"TMPDIR": os.path.abspath("tmp")}
    command = [sys.executable, "-c", TUNER, script]
    return psutil.Popen(command, env=environment, start_new_session=True, stdout=subprocess.PIPE, text=True, **options)


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGKILL), (os.killpg, signal.SIGHUP)]
)
def test_a_killed_tuner_leaves_nothing(send, number):
    process = tuner(DAEMON % 'trap "" TERM;' + "sleep 60; :")
    wait_until(Path("pid").exists)
    started = [*process.children(recursive=True), psutil.Process(int(Path("pid").read_text()))]
    send(process.pid, number)
    process.communicate(timeout=20)
    wait_until(lambda: have_ended(started) and not os.listdir("tmp"), 20)


def test_what_the_program_leaves_running_is_ended_before_the_tuning():
    assert tuner(DAEMON % "" + "exit 3").communicate(timeout=20)[0] == "ended 3 False\n"
    assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_the_first_interrupt_reaches_a_server_inside_a_wrapper():
    process = tuner("sh -c 'echo up; exec sleep 60'; :", stdin=subprocess.DEVNULL)
    assert process.stdout.readline() == "up\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20)[0] == f"ended {-signal.SIGINT} True\n"


def test_the_program_has_the_terminal():
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)  # a session's leader gets the first terminal that it opens
    process = tuner("read line; echo $line; exec sleep 60", stdin=theirs, preexec_fn=lambda: os.open(name, os.O_RDWR))
    os.write(ours, b"typed\n")
    assert process.stdout.readline() == "typed\n"
    os.write(ours, b"\x03")
    assert process.communicate(timeout=20)[0] == f"ended {-signal.SIGINT} True\n"
    os.close(ours)
    os.close(theirs)


@pytest.mark.slow
def test_a_compiler_that_left_its_workers_group_ends_with_the_tuner():
    process = start(*run_options(write_task(f"os.system({DAEMON % ''!r}); time.sleep(60)")))
    wait_until(Path("pid").exists)
    started = [*process.children(recursive=True), psutil.Process(int(Path("pid").read_text()))]
    process.kill()
    process.communicate(timeout=20)
    wait_until(lambda: have_ended(started), 20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_write_leaves_no_temporary_file(number):
    code = f"""
import os, pathlib
from autotune.core.files import write_atomically
os.fsync = lambda file: os.kill(os.getpid(), {number:d})
write_atomically(pathlib.Path("out"), "new")
"""
    Path("out").write_text("old")
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -number
    wait_until(lambda: os.listdir() == ["out"], 20)
    assert Path("out").read_text() in ("old", "new")
