import importlib.metadata
import os
import signal

import pytest
import torch
from support import forget_versions

import autotune
from autotune.core.toolchain import package_folder


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test sends Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _state_folder(tmp_path_factory):
    """What is noted of a user's files stays out of the home folder, for fixtures of any scope."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.xdist_group("gpu"))  # one at a time
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Every test has a store of its own, which does not exist yet, and works in its own folder."""
    path = tmp_path / "store.sqlite"
    monkeypatch.setenv("AUTOTUNE_DB", str(path))
    monkeypatch.setenv("AUTOTUNE_SHIPPED", "")
    monkeypatch.delenv("AUTOTUNE_AITER", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # tests run side by side, and spinning threads would swamp their times
    monkeypatch.chdir(tmp_path)
    forget_versions()
    autotune.reload()
    return path


@pytest.fixture
def other_triton_build(tmp_path):
    """The environment of a process whose Triton has the same version and files, but another list of their hashes."""
    real, site = package_folder("triton"), tmp_path / "site-packages"
    (site / "triton-0.dist-info").mkdir(parents=True)
    (site / "triton").symlink_to(real)
    (site / "triton-0.dist-info/METADATA").write_text(
        f"Name: triton\nVersion: {importlib.metadata.version('triton')}\n"
    )
    (site / "triton-0.dist-info/RECORD").write_text("triton/_C/libtriton.so,sha256=other,1\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
