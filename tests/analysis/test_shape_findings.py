"""The findings about the shape of the work, on constructed windows of 10 s. Expected values are worked out by hand."""

from dataclasses import replace

import pytest

from rlprof_tracking.analysis.figures import figures
from rlprof_tracking.analysis.verdict import verdict
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.shape import ACTING, LEARNING, Rounds
from rlprof_tracking.records.trails import CHECKING, Caller, Trail
from tests.analysis.test_findings import findings, ids, window

MS = 1_000_000


def run(n_envs=16, inference_ms=2000, acting=None, learning=None, steps=100, rollouts=10, fields=None, **meta):
    """1,000 calls of the env. Unless told otherwise, it is set up well, and its arithmetic costs nothing."""
    shape = {
        "gradient_steps": steps,
        "rollouts": rollouts,
        **Rounds(**{"rounds": 10, "calls": 10, "rows": 10 * n_envs, **(acting or {})}).to_shape(ACTING),
        **Rounds(**{"rounds": 10, "batches": 10, "batch_rows": 4000, **(learning or {})}).to_shape(LEARNING),
    }
    made = window(env_step=(1000, 1000), inference=(inference_ms, 1000), fields={"shape": shape, **(fields or {})})
    return findings(replace(made, env_steps=1000 * n_envs), **{"framework": "loop", "env": {"n_envs": n_envs}, **meta})


def test_a_run_that_is_set_up_well_gets_nothing():
    assert run() == run(n_envs=8, inference_ms=6000) == []


def test_few_envs():
    (finding,) = run(n_envs=2, inference_ms=4000)
    assert (finding["id"], finding["effect"]) == ("few_envs", "changes_learning")
    assert finding["max_speedup"] == pytest.approx(100 / (100 - 40.3 * 7 / 8))  # inference, and 30 µs of each step
    assert "16 envs at once instead of 2" in finding["fix"]
    assert "--target-return" in finding["advice"]


def test_more_envs_are_not_advised_where_they_would_gain_little():
    assert run(n_envs=1, inference_ms=1900) == []
    assert run(n_envs=1, inference_ms=4000, acting={"rows": 200}) == []  # an env of 20 agents
    assert run(n_envs=1, inference_ms=4000, acting={"multiplies": 10**9}) == []  # 3.5 of its 4 ms are arithmetic
    assert run(n_envs=1, inference_ms=4000, steps=0) == []  # it only plays


def test_small_batches():
    (finding,) = run(learning={"batch_rows": 1000}, steps=1600)  # rollouts of 1,600, in batches of 100
    assert (finding["id"], finding["effect"]) == ("small_batches", "changes_learning")
    assert finding["evidence"] == {"batch_size": 100, "gradient_steps_per_env_step": 0.1, "time_fraction_pct": 70}
    assert finding["max_speedup"] == pytest.approx(100 / 47.5)  # three quarters of 70 points go
    assert "400 samples instead of 100" in finding["fix"]


def test_larger_batches_are_not_advised_where_they_would_gain_little_or_leave_too_few():
    assert run(learning={"batch_rows": 2560}, steps=1600) == []
    assert run(learning={"batch_rows": 1000}, rollouts=40) == []  # four minibatches already
    assert run(learning={"batch_rows": 1000, "multiplies": 4 * 10**8}, steps=1600) == []  # 4.2 of its 4.4 ms


def test_on_a_gpu_the_gain_is_not_promised():
    gpu = {"gpu_held_ns": 10**10, "gpu_seen_ns": {"0": 10**10}, "gpu_busy_ns": {"0": 10**9}}
    found = run(n_envs=1, inference_ms=4000, fields=gpu, device="cuda:0")
    assert (ids(found), found[0]["max_speedup"]) == (["few_envs", "gpu_underused"], None)


def test_acting_env_by_env():
    (finding,) = run(inference_ms=8000, acting={"calls": 160})
    assert (finding["id"], finding["effect"], finding["max_speedup"]) == ("unbatched_inference", "rounding", 4)
    assert run(inference_ms=8000, acting={"calls": 160, "rows": 2560}) == []  # a planner's 16 calls on all envs


@pytest.mark.parametrize(("ready_s", "cpu_pct", "expected"), [(5, 25, [2]), (2.9, 25, []), (5, 90, [])])
def test_starved(ready_s, cpu_pct, expected):
    threads = {"ready": round(ready_s * 1e9), "running": round((10 - ready_s) * 1e9)}
    found = findings(window(cpu_pct=cpu_pct, fields={"thread_ns": threads}))
    assert [finding["max_speedup"] for finding in found if finding["id"] == "starved"] == expected


@pytest.mark.parametrize(
    ("threads", "multiplies", "cpu_pct", "expected"),
    [(2, 300_000, 95, True), (1, 300_000, 95, False), (2, 30_000_000, 95, False), (2, 300_000, 50, False)],
)
def test_more_threads_than_the_network_can_use(threads, multiplies, cpu_pct, expected):
    fields = {"peaks": {"layer_multiplies": multiplies}, "shape": {"learning/batches": 1}}
    found = findings(window(cpu_pct=cpu_pct, fields=fields), settings={"torch_threads": threads})
    assert ["set_num_threads(1)" in finding["fix"] for finding in found] == [True] * expected


@pytest.mark.parametrize(
    ("changes", "kept_graphs", "expected"),
    [
        ({"higher": 9, "others": 1, "gained_bytes": 9e7, "reserved_bytes": 9e7}, 0, "never cleared"),
        ({"higher": 2, "others": 8, "gained_bytes": 9e7, "reserved_bytes": 9e7}, 0, None),  # a jump
        ({"higher": 9, "others": 1, "gained_bytes": 9e7}, 0, None),  # an array that fills
        ({"higher": 9, "others": 1, "gained_bytes": 2e7, "reserved_bytes": 2e7}, 0, None),
        ({"higher": 9, "others": 1, "gained_bytes": 2e7, "reserved_bytes": 2e7}, 6, "item() or detach()"),
        ({"others": 10}, 6, None),
    ],
)
def test_memory_growth_within_one_window(changes, kept_graphs, expected):
    fields = {"memory_changes": changes, "peaks": {"kept_graphs": kept_graphs, "host_memory_bytes": 10**9}}
    assert [expected in finding["fix"] for finding in findings(window(fields=fields))] == [True] * bool(expected)


# Lines


def trail(line, ms, calls=(), via=(), phase="other", waiting=False, part=""):
    return Trail(phase, part, (), "train.py", line, "inner", f"line {line}", True, calls, waiting, via), ms * MS


def caller(line, repeats=False):
    return Caller("train.py", line, f"outer{line}", f"line {line}", repeats)


def hot(*trails, **meta):
    return findings(window(fields={"trails": trails}), **meta)


def blamed(*trails, **meta):
    return [finding["line"] for finding in hot(*trails, **meta)]


@pytest.mark.parametrize(("insert_ms", "line"), [(5000, "train.py:1"), (3000, "train.py:1"), (1000, None)])
def test_a_copied_argument_is_on_the_line_that_stores_unless_its_time_lands_later(insert_ms, line):
    def assignment(number, ms, phase, source):
        made, time_ns = trail(number, ms, phase=phase)
        return made._replace(source=source), time_ns

    trails = (
        assignment(1, insert_ms, "buffer_add", "table = insert(table, row)"),
        assignment(2, 4000, "update", "weights = update(weights, table)"),
    )
    found = run(acting={"copied_bytes": 200_000_000}, fields={"trails": trails})
    assert [finding["line"] for finding in found if finding["id"] == "copied_argument"] == [line]


def test_time_that_is_spread_over_a_function_is_its_callers():
    via = (caller(20), caller(30))
    (finding,) = hot(trail(1, 2000, ("math.sin",), via), trail(2, 1500, via=via), trail(3, 1500, via=via))
    assert (finding["line"], finding["max_speedup"], finding["effect"]) == ("train.py:20", 2, None)
    assert "call of inner" in finding["fix"]
    assert "math.sin" not in finding["advice"]


def test_a_line_that_has_most_of_its_function_keeps_the_blame_and_names_its_caller():
    (finding,) = hot(trail(1, 4000, ("numpy.linalg.svd",), (caller(20, repeats=True),)))
    assert finding["line"] == "train.py:1"
    assert "reached from train.py:20" in finding["advice"]


def test_something_cheap_that_a_loop_calls_often_is_the_loops():
    assert blamed(trail(1, 4000, ("math.sin",), (caller(20, repeats=True),))) == ["train.py:20"]
    assert blamed(trail(1, 4000, ("math.sin",), (caller(20),))) == ["train.py:1"]


def test_a_call_that_also_holds_a_network_or_another_phase_is_no_specific_cause():
    spread = [trail(line, 2100, via=(caller(20),)) for line in (1, 2)]
    assert blamed(*spread) == ["train.py:20"]
    assert blamed(*spread, trail(3, 2000, ("torch.Linear.forward",), (caller(20),))) == ["train.py:1", "train.py:2"]
    assert blamed(*spread, trail(3, 1000, via=(caller(20),), phase="inference")) == ["train.py:1", "train.py:2"]


def test_a_call_that_is_all_of_acting_is_no_specific_cause():
    spread = [trail(line, 1500, via=(caller(20),), phase="inference") for line in (1, 2, 3)]
    assert blamed(*spread) == []
    assert blamed(*spread, trail(4, 1500, phase="inference")) == ["train.py:20"]


def test_the_gain_is_that_of_the_line_and_not_of_its_phase():
    trails = (trail(1, 2500, ("copy.deepcopy",), phase="eval"), trail(2, 1500, phase="eval"))
    (finding,) = findings(window(eval=(5000, 1), fields={"trails": trails}))
    assert (finding["id"], finding["max_speedup"]) == ("eval_heavy", pytest.approx(4 / 3))


@pytest.mark.parametrize(
    ("meta", "calls", "waiting", "expected"),
    [
        ({"device": "cuda:0"}, ("numpy.linalg.svd",), False, True),
        ({"device": "cuda:0"}, (), False, True),
        ({"device": "cuda:0"}, ("item",), False, False),
        ({"device": "cuda:0"}, ("torch.sort",), False, False),
        ({"settings": {"jax_backends": "cpu"}}, ("numpy.linalg.svd",), False, True),
        ({"settings": {"jax_backends": "cpu"}}, ("numpy.asarray",), True, False),
        ({"settings": {"jax_backends": "cpu"}}, ("jaxlib.update",), False, False),
    ],
)
def test_work_on_the_cpu_is_blamed_also_within_an_update(meta, calls, waiting, expected):
    assert blamed(trail(1, 4000, calls, phase="update", waiting=waiting), **meta) == ["train.py:1"] * expected


@pytest.mark.parametrize(("ms", "expected"), [(410, [("distribution_checks", "same_weights")]), (390, [])])
def test_distribution_checks(ms, expected):
    found = hot(trail(1, ms, ("torch.Normal.__init__", CHECKING)))
    assert [(finding["id"], finding["effect"]) for finding in found] == expected


@pytest.mark.parametrize(("warmup_ms", "expected"), [(5100, "update"), (7000, "warmup")])
def test_warm_up_is_the_bottleneck_only_if_it_is_most_of_the_run(warmup_ms, expected):
    result = figures([window(warmup=(warmup_ms, 1))], RunMeta())
    assert result["bottleneck_phase"] == expected
    assert "tie" not in verdict(result, 2, [], [])[0]
