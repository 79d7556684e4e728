import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlprof_tracking.analysis.gpu_busy import PhaseBusy, busy_by_phase, union_ns

EPOCH_NS = 1_712_195_495_537_248_299  # a float would round this to 256 ns


def columns(rows, count):
    return np.array(rows, np.int64).reshape(-1, count).T


def test_overlapping_streams_count_once():
    assert union_ns(*columns([(30, 40), (0, 10), (5, 20), (6, 7)], 2) + EPOCH_NS) == 30
    assert union_ns(*columns([], 2)) == 0


def test_work_that_runs_late_belongs_to_the_phase_that_launched_it():
    ops = columns([(5, 25, 2), (25, 28, -1)], 3)
    assert busy_by_phase(*ops, *columns([(0, 10), (10, 30)], 2), ["update", "env_step"]) == {
        "update": PhaseBusy(wall_ns=10, during_ns=5, launched_ns=20),
        "env_step": PhaseBusy(wall_ns=20, during_ns=18, launched_ns=0),
    }


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    ops=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12), st.integers(-1, 40)), max_size=10),
    pieces=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.sampled_from("abc")), max_size=8),
    origin=st.sampled_from([0, EPOCH_NS]),
)
def test_agrees_with_counting_each_nanosecond(ops, pieces, origin):
    ops = [(origin + start, origin + start + length, -1 if at < 0 else origin + at) for start, length, at in ops]
    intervals, instants, now = [], {}, origin
    for gap, length, name in pieces:
        intervals.append((now + gap, now + gap + length))
        instants.setdefault(name, set()).update(range(*intervals[-1]))
        now = intervals[-1][1]
    busy = {t for start, end, _ in ops for t in range(start, end)}

    result = busy_by_phase(*columns(ops, 3), *columns(intervals, 2), [name for _, _, name in pieces])

    assert union_ns(*columns(ops, 3)[:2]) == len(busy)
    assert list(result) == list(instants)
    for name, own in instants.items():
        launched = {t for start, end, launch in ops if launch in own for t in range(start, end)}
        assert result[name] == PhaseBusy(len(own), len(own & busy), len(launched))
