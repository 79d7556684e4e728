"""What the timers book, exactly, on the injected clock."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlprof_tracking.measure.timing.laps import Suspension
from rlprof_tracking.measure.timing.phases import Phase
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from rlprof_tracking.measure.timing.timers import EnvStep, Timers, layer_timer
from tests.planted import FakeClock

INFERENCE = Span("inference")
EVAL = Span("eval")
RESET = Span("env_reset")
UPDATE = Span("update", updates=1)
BACKWARD = Span("update", "backward", within=("update",))
STEP = Span("env_step", layer="Outer")
INNER_STEP = Span("env_step", layer="Inner", is_inner=True)


class Loop:
    def __init__(self):
        self.clock = FakeClock()
        self.stopwatch = Stopwatch(self.clock.as_clock())
        self.stopwatch.start()
        self.timers = Timers()
        self.timers.stopwatches[self.stopwatch.thread] = self.stopwatch
        self.lap = self.stopwatch.lap

    def within(self, span):
        return Phase(self.timers, span)

    def work(self, ms, cores=0.0):
        self.clock.spend("", ms, cores)

    def call(self, span, ms, cores=0.0):
        self.timers.timer(span)(self.work, ms, cores)


@pytest.fixture
def loop():
    return Loop()


def in_ms(amounts_ns):
    return {name: round(amount / 1e6, 5) for name, amount in amounts_ns.items() if round(amount / 1e6, 5)}


def wall_ms(lap, timer_cost_ns=0):
    """By "phase", "phase/part" or "phase/layer"."""
    totals = Counter()
    for place, wall_ns in lap.wall_by_place(timer_cost_ns).items():
        totals["/".join(filter(None, place[:3]))] += wall_ns
    return in_ms(totals)


def cpu_ms(lap):
    totals = Counter()
    for phase, cpu_ns in zip(lap.intervals.phases, lap.intervals.cpu_ns.tolist(), strict=True):
        totals[lap.intervals.names[phase]] += cpu_ns
    return in_ms(totals)


def calls(lap):
    totals = Counter()
    for gain in lap.gains:
        totals[gain.place.phase] += gain.calls
    return +totals


def updates(lap):
    return sum(gain.updates for gain in lap.gains)


def test_a_phase_gets_its_own_time_and_the_rest_is_other(loop):
    loop.work(1)
    loop.call(INFERENCE, 2)
    with loop.within(UPDATE):
        loop.work(4)
        loop.call(INFERENCE, 8)
        loop.call(BACKWARD, 16)
    loop.work(32)
    lap = loop.lap()
    assert wall_ms(lap) == {"other": 33, "inference": 10, "update": 4, "update/backward": 16}
    assert (calls(lap), updates(lap)) == ({"inference": 2, "update": 1}, 1)


def test_a_lap_without_a_switch_belongs_to_the_phase_that_is_open(loop):
    with loop.within(UPDATE):
        loop.work(3, cores=1)
        first = loop.lap()
        loop.work(5, cores=2)
        second = loop.lap()
        loop.work(7)
    laps = [first, second, loop.lap()]
    assert list(map(wall_ms, laps)) == [{"update": 3}, {"update": 5}, {"update": 7}]
    assert list(map(cpu_ms, laps)) == [{"update": 3}, {"update": 10}, {}]
    assert list(map(updates, laps)) == [1, 0, 0]


def test_cpu_time_goes_to_the_phase_that_used_it(loop):
    loop.call(INFERENCE, 10, cores=1)
    loop.call(STEP, 20, cores=0)
    loop.call(UPDATE, 30, cores=2)
    loop.work(8, cores=0.5)
    assert cpu_ms(loop.lap()) == {"inference": 10, "update": 60, "other": 4}


def test_a_fast_loop_reads_the_cpu_clock_seldom_and_still_tells_its_phases_apart(loop):
    readings = []
    read = loop.stopwatch._log._cpu_ns
    loop.stopwatch._log._cpu_ns = lambda: readings.append(None) or read()
    for _ in range(10_000):
        loop.call(INFERENCE, 0.03, cores=2)
        loop.call(STEP, 0.07, cores=0.5)
    assert cpu_ms(loop.lap()) == pytest.approx({"inference": 600, "env_step": 350}, rel=0.001)
    assert len(readings) < 700  # of 20,000 changes


def test_one_long_wait_does_not_lend_its_idleness_to_the_short_calls(loop):
    for step in range(2000):
        loop.call(INFERENCE, 0.1, cores=1)
        loop.call(STEP, *((300, 0) if step == 1234 else (0.1, 1)))
    assert cpu_ms(loop.lap()) == pytest.approx({"inference": 200, "env_step": 199.9}, rel=0.001)


def test_spans_that_do_not_count_leave_the_time_where_it_is(loop):
    loop.call(BACKWARD, 1)
    loop.call(INNER_STEP, 8)
    with loop.within(EVAL):
        loop.call(INFERENCE, 2)
        loop.call(STEP, 4)
    assert wall_ms(loop.lap()) == {"other": 9, "eval": 6}


def test_an_exception_ends_the_phase(loop):
    with pytest.raises(ZeroDivisionError):
        loop.timers.timer(UPDATE)(lambda: loop.work(2) or 1 / 0)
    loop.work(3)
    assert wall_ms(loop.lap()) == {"update": 2, "other": 3}


def test_a_thread_without_a_stopwatch_is_not_timed(loop):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loop.call, UPDATE, 2).result()
    assert wall_ms(loop.lap()) == {"other": 2}


def test_a_step_is_timed_without_the_reset_inside_it(loop):
    with loop.within(STEP):
        loop.work(3)
        with loop.within(RESET):
            loop.call(INNER_STEP, 50)
        loop.work(4)
    assert wall_ms(loop.lap()) == {"env_step/Outer": 7, "env_reset": 50}


def test_every_step_of_a_layer_is_timed_so_a_rare_cost_stays_in_its_layer(loop):
    step = EnvStep()
    step.stopwatch = loop.stopwatch
    inner = layer_timer(INNER_STEP, step)
    for count in range(1, 3001):
        with loop.within(STEP):
            loop.work(40 if count % 997 == 0 else 1)
            inner(Loop.work, loop, 2)
    assert wall_ms(loop.lap()) == {"env_step/Outer": 3 * 40 + 2997, "env_step/Inner": 6000}


def test_the_cost_of_a_timer_is_taken_half_from_its_phase_and_half_from_the_one_around_it(loop):
    with loop.within(UPDATE):
        loop.work(1)
        loop.call(INFERENCE, 2)
    lap = loop.lap()
    assert wall_ms(lap, timer_cost_ns=2000) == {"inference": 1.999, "update": 0.998, "other": 0.003}
    assert lap.timer_calls == 2


def test_a_task_of_ours_is_in_no_phase_and_waits_for_the_end_of_a_step(loop):
    with loop.within(STEP):
        loop.stopwatch.tasks.append(lambda entering: bool(loop.work(5)))
        loop.stopwatch.hurry_tasks()
        loop.call(INNER_STEP, 1)
    assert loop.lap().own_work_ns == 0
    with loop.within(UPDATE):
        loop.call(INFERENCE, 2)
    lap = loop.lap()
    assert (wall_ms(lap), lap.own_work_ns) == ({"other": 5, "inference": 2}, pytest.approx(5e6))


def test_a_suspension_is_taken_from_the_phase_that_it_fell_in(loop):
    loop.call(INFERENCE, 100)
    noticed_from_ns = loop.clock.now - 50 * 10**6  # the watcher knows the start only roughly
    loop.call(UPDATE, 60_010)
    lap = loop.lap().without([Suspension(noticed_from_ns, loop.clock.now - 10 * 10**6)])
    assert (wall_ms(lap), lap.suspended_ns) == ({"inference": 100, "update": 10}, pytest.approx(60e9))


@pytest.mark.parametrize("seed", range(20))
def test_any_nesting_cut_anywhere_equals_a_stopwatch_on_each_phase(loop, seed):
    rng = random.Random(seed)
    spans = [Span(name) for name in "abcd"]
    cores = {"other": 1, "a": 0, "b": 1, "c": 2, "d": 3}
    planted_calls, booked_calls, booked_ms, booked_cpu_ms = Counter(), Counter(), Counter(), Counter()

    def take_lap():
        lap = loop.lap()
        booked_calls.update(calls(lap))
        booked_ms.update(wall_ms(lap))
        booked_cpu_ms.update(cpu_ms(lap))

    def run(phase, depth):
        for _ in range(rng.randint(1, 4) if depth else 60):
            loop.clock.spend(phase, rng.choice([0, 0.001, 0.03, 2, 90]), cores[phase])
            if rng.random() < 0.05:
                take_lap()
            if depth < 4 and rng.random() < 0.6:
                span = rng.choice(spans)
                planted_calls[span.phase] += span.phase != phase
                with loop.within(span):
                    run(span.phase, depth + 1)

    run("other", 0)
    take_lap()
    assert booked_ms == pytest.approx(loop.clock.ms, abs=0.001)
    assert booked_calls == planted_calls
    for phase, ms in loop.clock.ms.items():
        assert booked_cpu_ms[phase] / ms == pytest.approx(cores[phase], abs=0.02)
