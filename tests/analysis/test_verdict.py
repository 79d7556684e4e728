"""The verdict and the findings about lines, on constructed windows of 10 s."""

import pytest

from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.summary import summarise
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.trails import Stall, Trail
from rlprof_tracking.records.window import Window, add_windows
from tests.analysis.test_findings import ns, window


def summary(*windows, **meta):
    return summarise(RunMeta(**{"framework": "sb3", "cores": 2.0, **meta}), History(windows))


def trail(ms, phase="other", part="", line=7, source="work()", calls=(), waiting=False, function="main", is_own=True):
    return Trail(phase, part, (), "train.py", line, function, source, is_own, calls, waiting), ms * 10**6


def with_trails(*trails, **phases):
    return window(fields={"trails": trails}, **phases)


def test_it_leads_with_the_time_even_where_another_phase_leaves_more_idle():
    busy = Window(
        wall_ns=10**10,
        core_ns=10**10,
        phase_ns=ns({"env_step": 9200, "other": 800}),
        phase_cpu_ns=ns({"env_step": 9200}),
    )
    result = summary(busy, cores=1.0)
    assert (result["bottleneck_phase"], result["bottleneck_basis"]) == ("env_step", "time")
    assert result["verdict"] == "Bottleneck: env_step, 92 % of the time; 0.9 of 1 core is in use."


def test_a_near_tie_is_called_a_tie():
    verdict = summary(window(env_step=(4400, 10**5), inference=(1000, 10)))["verdict"]
    assert verdict.startswith("Bottleneck: update, 46 % of the time, in a tie with env_step (44 %); 1.0 of 2 cores")


@pytest.mark.parametrize(("free_ms", "ready_ms", "speedup"), [(10_000, 0, 1 / 0.7), (500, 6000, None)])
def test_subprocesses_are_promised_only_the_cores_that_are_free(free_ms, ready_ms, speedup):
    threads = {"thread_ns": ns({"running": 10_000 - ready_ms, "ready": ready_ms, "free_cores": free_ms})}
    run = window(env_step=(6000, 1000), layers={"Vec": 0, "Env": 6000}, fields=threads)
    result = summary(run, env={"kind": "serial", "n_envs": 8, "vector_layer": "Vec", "base_layers": ["Env"]})
    gains = {finding["id"]: finding["max_speedup"] for finding in result["findings"]}
    assert gains.get("serial_envs") == (speedup and pytest.approx(speedup))  # two cores halve 60 %
    assert result["cpu_contention_pct"] == ready_ms / 100
    assert ("starved: it waits for a core 60 %" in result["verdict"]) == bool(ready_ms)


def test_a_released_finding_keeps_its_id_and_quotes_the_cause():
    slow = trail(5000, "env_step", "Env", source="row = data[day]  # why", calls=("pandas.DataFrame.__getitem__",))
    run = window(env_step=(6000, 1000), layers={"Env": 6000}, fields={"trails": (slow,)})
    result = summary(run, env={"base_layers": ["Env"]})
    (finding,) = result["findings"]
    assert (finding["id"], finding["line"], finding["max_speedup"]) == ("slow_env", "train.py:7", 2)
    assert "takes 50 % of the run, at train.py:7 (`row = data[day]`). Turn the DataFrame" in finding["advice"]
    assert "mostly in train.py:7;" in result["verdict"]
    assert "an estimated 2.0x faster" in result["verdict"]


@pytest.mark.parametrize(
    ("details", "name"),
    [
        ({"ms": 2000}, "hot_line"),
        ({"ms": 1900}, None),
        ({"ms": 5000, "is_own": False}, None),
        ({"ms": 5000, "phase": "warmup"}, None),
        ({"ms": 5000, "phase": "update", "calls": ("torch.Linear.forward",)}, None),
        ({"ms": 5000, "phase": "update", "calls": ("torch.linalg.svd",)}, "hot_line"),
        ({"ms": 1600, "calls": ("pygame.display.flip",)}, "rendering"),
        ({"ms": 1600, "function": "render"}, "rendering"),
        ({"ms": 1600, "function": "render", "phase": "eval"}, None),
        ({"ms": 1100, "calls": ("mlflow.log_metric", "sqlalchemy.Session.commit")}, "tracker_calls"),
        ({"ms": 1600, "calls": ("copy.deepcopy",), "phase": "env_step", "source": "deepcopy(infos)"}, "copied_info"),
        ({"ms": 1600, "calls": ("multiprocessing._ConnectionBase.recv",), "waiting": True, "is_own": False}, None),
        ({"ms": 1600, "calls": ("time.sleep",), "waiting": True}, "sleeping"),
    ],
)
def test_which_lines_are_findings(details, name):
    assert [finding["id"] for finding in summary(with_trails(trail(**details)))["findings"]] == [name] * bool(name)


def test_a_growing_backward_pass_is_a_graph_kept_alive():
    windows = [
        window(2000 + ms, env_step=(2000, 1000), parts={"update/backward": ms - 500}) for ms in (1000, 3000, 5000)
    ]
    (finding,) = summary(*windows)["findings"]
    assert finding["id"] == "slowdown"
    assert "a graph is kept alive" in finding["advice"]


def test_a_line_adds_up_over_windows_and_says_how_much_of_it_waits():
    first = with_trails(trail(3000, calls=("numpy.dot",)), trail(500, line=9))
    second = with_trails(trail(1000, calls=("time.sleep",), waiting=True))
    spot = summary(first, second)["hotspots"][0]
    assert (spot["line"], spot["inside"], spot["time_fraction_pct"], spot["waiting_pct"]) == (7, "numpy.dot", 20, 25)


def test_a_week_of_lines_and_stalls_stays_bounded_and_keeps_the_largest():
    windows = [
        Window(
            wall_ns=10**10,
            env_steps=10,
            step=10 * (number + 1),
            trails=(trail(1000), trail(1, line=100 + number)),
            stalls=(Stall((9 if number == 4 else 1) * 10**8, number, 3, "update", ()),),
        )
        for number in range(3000)
    ]
    assert len(add_windows(windows).trails) <= 1024
    result = summary(*windows)
    assert (len(result["hotspots"]), result["hotspots"][0]["time_fraction_pct"]) == (20, 10)
    assert (len(result["stalls"]), result["stalls"][0]["step"], result["stalls"][0]["duration_ms"]) == (20, 47, 900)


def test_the_cores_are_those_of_all_ranks():
    cpu = {"core_ns": 10**10, "phase_ns": ns({"update": 10_000}), "phase_cpu_ns": ns({"update": 6000})}
    ranks = [Window(rank=rank, wall_ns=10**10, **cpu) for rank in range(4)]
    assert "2.4 of 4 cores are in use" in summary(*ranks, cores=1.0, world_size=4)["verdict"]
