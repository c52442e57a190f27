"""A program goes on while another process holds its store, and is served again afterwards."""

import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing, contextmanager

import pytest
import triton
from test_install import TRITONS, put, write  # noqa: F401
from triton_support import block_for, write_module  # noqa: F401

from autotune.serve import reading
from autotune.serve.install import install

pytestmark = pytest.mark.usefixtures("_short_waits")


@pytest.fixture
def _short_waits(monkeypatch):
    monkeypatch.setattr(reading, "LOCK_WAIT_S", 0.01)
    monkeypatch.setattr(reading, "_RETRY_S", 0)


@contextmanager
def locked(db):
    """Gives the warnings."""
    with closing(sqlite3.connect(db)) as holder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        holder.execute("BEGIN EXCLUSIVE")
        yield caught


@pytest.mark.parametrize("installed_first", [True, False])
def test_one_warning_and_then_the_store_is_picked_up(write, db, installed_first):  # noqa: F811
    tuned, single = write(TRITONS), write('triton.autotune(sizes(16), ["n"])', "single")
    for n in (100, 200, 300):
        put(tuned.kernel, n, tuned.kernel.configs[2])
        put(single.kernel, n, triton.Config({"B": 16}, num_warps=8))
    if installed_first:
        install()
    with locked(db) as caught:
        if not installed_first:
            install()
        assert [block_for(module, n) for module in (tuned, single) for n in (100, 200)] == [16] * 4
        assert single.kernel.best_config.num_warps == 4
    assert [str(each.message) for each in caught if each.filename == "autotune"] == [reading.locked_warning(db)]
    assert (block_for(tuned, 300), block_for(single, 300), single.kernel.best_config.num_warps) == (64, 16, 8)


def test_the_decorator_does_not_keep_what_it_ran_without_the_store(write, db):  # noqa: F811
    module = write('autotune(sizes(16, 32), ["n"])')
    put(module.kernel, 100, module.kernel.configs[0], status="wrong_result")
    with locked(db) as caught:
        assert block_for(module, 100) == 16
    assert [each.filename for each in caught].count("autotune") == 1
    assert block_for(module, 100) == 32


@pytest.mark.slow
def test_exec_warns_once_for_all_its_processes(write, db):  # noqa: F811
    module = write(TRITONS)
    put(module.kernel, 100, module.kernel.configs[2])
    program = [sys.executable, "-c", "import triton; print('ran')"]
    with locked(db):
        command = [sys.executable, "-m", "autotune", "exec", "--", "sh", "-c", '"$@" && "$@"', "sh", *program]
        result = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (result.stdout, result.stderr) == ("ran\nran\n", f"Warning: {reading.locked_warning(db)}\n")
