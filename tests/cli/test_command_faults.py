"""Faults around a command or a lookup, rather than in what it was asked."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import put_winner, python, refused


def command(*words, stdout=subprocess.PIPE, **environment):
    words = [sys.executable, "-m", "autotune", *words]
    return subprocess.run(words, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment, encoding="ascii")


@pytest.mark.slow
def test_an_ascii_terminal_gets_plain_letters():
    put_winner("mla", (4, 64), "cpp", word="é")
    done = command("show", PYTHONIOENCODING="ascii")
    assert (done.returncode, "10.00 +/- 0.10 us" in done.stdout, r"word='\xe9'" in done.stdout) == (0, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["show --shipped", "--help"])
def test_a_full_disk_under_standard_output(words, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_SHIPPED")
    with Path("/dev/full").open("w") as full:
        done = command(*words.split(), stdout=full)
    assert (done.returncode, done.stderr) == (2, "Error: can't write the output: No space left on device\n")


@pytest.mark.parametrize("path", [".", "file/store", "/proc/none/store", "/proc/store", "x" * 300, "loop", "pipe"])
def test_a_store_that_cannot_be_made(path):
    Path("file").touch()
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    Path("dump").write_text('{"autotune_dump": "0002"}\n{"end": true}')
    assert "store" in refused("db", "merge", "dump", "--db", path)
    assert "store" in refused("db", "dump", "--db", path)


@pytest.mark.parametrize("module", ["sqlite3", "click"])
def test_ctrl_c_during_the_imports(module):
    Path(f"{module}.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    done = command("show")
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


def test_a_fork_while_another_thread_is_in_a_lookup():
    code = """
import os, signal, threading, time
from autotune import Space, Task, Variant, get_best_config
inside = threading.Event()
def slow(shape):
    inside.set()
    time.sleep(0.2 * (shape["n"] == 1))
    return {}
task = Task("t", ("n",), print, print, [Variant("v", print, Space({}, default=slow))])
threading.Thread(target=get_best_config, args=(task, 1, None, "cpu")).start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    get_best_config(task, 2, device="cpu")
    os._exit(0)
print(os.wait()[1], get_best_config(task, 3, device="cpu").match)
"""
    assert python("-c", code) == "0 default\n"
