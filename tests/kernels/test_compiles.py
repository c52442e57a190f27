"""What is served with no tuning compiles for sm90 and gfx950, under the oldest Triton that we support and the newest.

Run as a script, it compiles one task's defaults and shipped winners for one GPU, and prints those that fail.
"""

import os
import sys

import pytest
import torch
from support import ROOT, python

from autotune.core.devices import named_device
from autotune.db.store import Store
from autotune.errors import summarise
from autotune.launches.standin.machine import StandInGpu
from autotune.tasks.library import find_library
from autotune.tasks.load import BUILT_IN, load_task

OLDEST = os.environ.get("AUTOTUNE_TEST_OLDEST_TRITON", "")
lacks_oldest = pytest.mark.skipif(not OLDEST, reason="AUTOTUNE_TEST_OLDEST_TRITON names no folder with Triton 3.6")


@pytest.mark.slow
@pytest.mark.parametrize("triton", ["", pytest.param(OLDEST, marks=lacks_oldest)], ids=["installed", "oldest"])
@pytest.mark.parametrize("device", ["h100", "mi355x"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_default_and_every_shipped_winner_compiles(name, device, triton):
    paths = os.pathsep.join(filter(None, [triton, str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    checkout = os.environ.get("AUTOTUNE_TEST_AITER", "").split(os.pathsep)[0]
    output = python(__file__, name, device, PYTHONPATH=paths, TRITON_INTERPRET="0", AUTOTUNE_AITER=checkout)
    *failures, summary = output.splitlines()
    version, count = summary.split()
    assert failures == []
    assert int(count) >= 3
    assert version.startswith("3.6." if triton else "3.")


def main(name, device_name):
    task, device = load_task(name), named_device(device_name)
    gpu, meta = StandInGpu(device), torch.device("meta")
    find_library("aiter").stand_in(device)
    variants = {v.name: v for v in task.variants if v.precompile and not v.why_unavailable(device)}
    shape = task.shape(task.shape_sets["leaderboard"][4])
    cases = [(variant, shape, variant.space_for(device).default_config(shape)) for variant in variants.values()]
    stored = [w for w in Store(ROOT / "configs.sqlite").winners(name) if w.series.device.startswith(device.key)]
    assert stored
    shipped = [winner for winner in stored if winner.series.variant in variants]  # aiter's need a checkout
    cases += [(variants[winner.series.variant], winner.series.shape, winner.config) for winner in shipped]
    for variant, shape, config in cases:
        try:
            assert gpu.record(variant.bind(shape, meta, config), task.make_inputs(shape, meta, 0)).compiled
        except Exception as error:
            print(variant.name, shape, config, summarise(error).splitlines()[0])
    print(sys.modules["triton"].__version__, len(cases))


if __name__ == "__main__":
    main(*sys.argv[1:])
