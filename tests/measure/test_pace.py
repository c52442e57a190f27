import pytest

from autotune.measure.timer import Pace


def test_one_late_launch_lengthens_only_the_next_lead():
    pace = Pace()
    pace.note(100e-6, was_ahead=True)
    usual_s = pace.lead_s
    pace.note(5e-3, was_ahead=False)
    assert pace.lead_s > usual_s > 100e-6
    pace.note(100e-6, was_ahead=True)
    assert (pace.lead_s, pace.synchronises) == (usual_s, False)


@pytest.mark.parametrize("host_s", [20e-6, 3e-3, 0.2])
def test_a_call_that_waits_for_the_device_is_soon_known(host_s):
    pace = Pace()
    for _ in range(8):
        pace.note(host_s + pace.lead_s, was_ahead=False)
    assert (pace.synchronises, pace.lead_s) == (True, 0)
