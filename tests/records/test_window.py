import json

import pytest

from rlprof_tracking.records.returns import ReturnPoint
from rlprof_tracking.records.trails import Stall
from rlprof_tracking.records.window import Window, add_windows


def stored_and_read(window):
    return Window.from_json(json.loads(json.dumps(window.to_json())))


def test_suspended_time_adds_up_beside_the_wall_time():
    total = add_windows([Window(wall_ns=5, suspended_ns=70), Window(wall_ns=6, suspended_ns=30)])
    assert (total.wall_ns, total.suspended_ns) == (11, 100)


def test_a_sum_keeps_the_last_hundred_returns():
    first = Window(last_returns=tuple(map(float, range(80))))
    second = Window(last_returns=(None,) * 30)
    assert add_windows([first, second]).last_returns == (*range(10, 80), *[None] * 30)


def test_returns_that_were_no_number_are_stored():
    window = Window(wall_ns=5, returns=(ReturnPoint(3, 1, 0, 0.0),), last_returns=(1.5, None))
    assert stored_and_read(window) == window


def test_a_stall_keeps_its_step_in_a_sum():
    stall = Stall(duration_ns=9, began_ns=1, steps_ago=3, phase="update", stack=())
    total = add_windows([Window(env_steps=100), Window(env_steps=10, stalls=(stall,)), Window(env_steps=50)])
    assert total.stalls == (stall._replace(steps_ago=53),)


@pytest.mark.parametrize("window", [Window(), Window(wall_ns=5, layer_ns={"caf\udce9": 5})])
def test_a_line_is_read_as_it_was_written(window):
    assert Window.from_line(json.dumps(window.to_json()).encode()) == window


@pytest.mark.parametrize("line", [b"{}", b"[]", b'{"wall_ns": -1}', b'{"wall_ns": 1, "step_hist": {"x": 1}}'])
def test_a_line_that_is_no_window_is_refused(line):
    with pytest.raises(ValueError, match=r"not a window|wall_ns|step_hist"):
        Window.from_line(line)
