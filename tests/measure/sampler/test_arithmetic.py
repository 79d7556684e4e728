"""What a sample weighs, and how often one is taken."""

import pytest

from rlprof_tracking.measure.sampler.sampling import RawSample, ThreadState, gap_at, reweigh
from rlprof_tracking.measure.thread_times import Spent
from rlprof_tracking.measure.timing.spans import Place

MS = 10**6


def weights_ms(samples, running=0, ready=0, blocked=0, longest_look_gap_s=1.0):
    raw = [RawSample(0, ms * MS, Place(), state, []) for state, ms in samples]
    spent = Spent(running=running * MS, ready=ready * MS, blocked=blocked * MS)
    return [sample.weight_ns / MS for sample in reweigh(raw, spent, longest_look_gap_s)]


@pytest.mark.parametrize(("age_s", "gap_s"), [(0, 0.008), (1, 0.008), (10, 0.05), (40, 0.2), (86_400, 0.2)])
def test_the_gap_grows_with_the_runs_age_between_two_bounds(age_s, gap_s):
    assert gap_at(age_s) == pytest.approx(gap_s)


def test_time_without_a_core_is_spread_over_the_samples_on_a_cpu():
    samples = [(ThreadState.IN_PYTHON, 10), (ThreadState.IN_NATIVE_CODE, 30)]
    assert weights_ms(samples, running=40, ready=20) == pytest.approx([15, 45])


def test_the_waits_add_up_to_the_time_blocked():
    samples = [(ThreadState.WAITING, 10), (ThreadState.IN_PYTHON, 50), (ThreadState.WAITING, 30)]
    assert weights_ms(samples, running=50, blocked=100) == pytest.approx([25, 50, 75])


def test_one_wait_cannot_stand_for_more_than_the_time_between_two_looks():
    assert weights_ms([(ThreadState.WAITING, 10)], blocked=5000, longest_look_gap_s=0.3) == pytest.approx([300])
