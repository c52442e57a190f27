import pytest
import torch

import autotune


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
    monkeypatch.delenv("AUTOTUNE_AITER", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # tests run side by side, and spinning threads would swamp their times
    monkeypatch.chdir(tmp_path)
    autotune.reload()
    return path
