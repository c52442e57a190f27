"""A submission that cleans up and leaves files about does so in a home and a folder of its own."""

import os
from pathlib import Path

import pytest
from submissions import TRITON, write
from support import cli

UNTIDY = """
import os, pathlib, shutil, subprocess
from helper import WARPS

assert open("notes.txt").read() == (pathlib.Path(__file__).parent / "notes.txt").read_text() == "mine"
for folder in ("~/.triton", os.environ["TRITON_CACHE_DIR"], triton.knobs.cache.dir, "HOME/.triton"):
    shutil.rmtree(os.path.expanduser(folder), ignore_errors=True)
subprocess.run('rm -rf ~/.triton "$XDG_CACHE_HOME" "$XDG_CONFIG_HOME"; echo > ~/left; echo > left', shell=True)
pathlib.Path(__file__).with_suffix(".log").write_text(os.getcwd())

def custom_kernel(data):
    open("called", "w")
    fill(data[0], 16, 256, WARPS)
"""


@pytest.mark.slow
def test_watching_and_compiling_leave_the_users_files_alone(tmp_path, monkeypatch):
    home, folder = tmp_path / "home", tmp_path / "folder"
    kept = [home / ".triton/cache/old/kernel", home / "cache/file", home / "config/file", folder / "notes.txt"]
    for path in kept:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    for name, place in {"HOME": "", "XDG_CACHE_HOME": "cache", "XDG_CONFIG_HOME": "config"}.items():
        monkeypatch.setenv(name, str(home / place))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(home / ".triton/cache"))
    monkeypatch.chdir(folder)
    Path("helper.py").write_text("WARPS = 4\n")
    path = write(TRITON + UNTIDY.replace('"HOME/', f'"{home}/'))
    cli("suggest", "--submission", path, "--shape", "4,2880,512", "-o", "next.py")
    assert [path.read_text() for path in kept] == ["mine"] * 4
    assert {each.name for each in folder.iterdir()} == {Path(path).name, "helper.py", "notes.txt", "next.py"}
    assert not (home / "left").exists()
    assert list(home.glob(".triton/cache/*/kernel.hsaco"))


def test_try_runs_the_file_in_a_scratch_home_and_gives_the_users_back(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("my.py").write_text("""#!POPCORN leaderboard amd-mxfp4-mm
import os
from autotune.kernels.mxfp4_problem import reference

open(os.path.expanduser("~/left"), "w").close()
open("left", "w").close()

def custom_kernel(data):
    rows = 4
    return reference(*data)[:rows]
""")
    for _ in range(2):
        cli("try", "--submission", "my.py", "--param", "rows=2", "--shape", "4,64,512", "--device", "cpu")
    assert os.environ["HOME"] == str(tmp_path) and not list(tmp_path.rglob("left"))
