import time

import pytest
import torch

from autotune.measure.timer import GpuTimer, Pace

pytestmark = pytest.mark.gpu


def sample(mode, call):
    pace, outputs = Pace(), []
    call()
    samples = GpuTimer(mode, torch.device("cuda")).sample_us(call, outputs.append, 5, pace)
    assert len(outputs) >= len(samples) == 5
    return min(samples), pace.synchronises


@pytest.mark.parametrize("mode", ["cold", "hot", "graph"])
def test_a_slow_launch_is_not_counted(mode):
    x = torch.ones(8, device="cuda")
    time_us, synchronises = sample(mode, lambda: time.sleep(0.003) or x + 1)
    assert time_us < 1000
    assert not synchronises


def test_a_call_that_synchronises_is_timed_with_its_host_cost():
    x = torch.ones(8, device="cuda")
    time_us, synchronises = sample("cold", lambda: (x.sum().item(), time.sleep(0.003), x + 1))
    assert time_us > 3000
    assert synchronises
    with pytest.raises(RuntimeError, match="can't be captured"):
        sample("graph", lambda: x.sum().item())
