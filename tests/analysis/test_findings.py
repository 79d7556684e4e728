"""Each finding on constructed windows: its figures, both sides of each threshold, and its healthy control.

Most runs here last 10 s, so 100 ms is one point of share. Expected values are worked out by hand.
"""

from dataclasses import replace

import pytest

from rlprof_tracking.analysis.findings import find
from rlprof_tracking.analysis.history import History
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window


def ns(table):
    return {name: round(ms * 1e6) for name, ms in (table or {}).items()}


def window(wall_ms=10_000, cpu_pct=50, cores=2, parts=None, layers=None, fields=None, **phases):
    """Each phase is (ms, calls). The update takes the time that they leave."""
    phases.setdefault("update", (wall_ms - sum(ms for ms, _ in phases.values()), 100))
    steps = phases.get("env_step", (0, 0))[1]
    return Window(
        wall_ns=round(wall_ms * 1e6),
        core_ns=round(wall_ms * 1e6 * cores),
        env_steps=steps,
        env_calls=steps,
        updates=100,
        phase_ns=ns({name: ms for name, (ms, _) in phases.items()}),
        phase_calls={name: calls for name, (_, calls) in phases.items()},
        phase_cpu_ns=ns({name: ms * cores * cpu_pct / 100 for name, (ms, _) in phases.items()}),
        part_ns=ns(parts),
        layer_ns=ns(layers),
        **fields or {},
    )


def findings(*windows, **meta):
    return find(RunMeta(**{"framework": "sb3", "cores": 2.0, **meta}), History(windows))


def ids(found):
    return [finding["id"] for finding in found]


def check(found, name, subject, evidence, speedup, *phrases):
    """`found` is this one finding."""
    assert ids(found) == [name]
    (finding,) = found
    assert set(finding) == {"id", "subject", "evidence", "advice", "max_speedup", "line", "fix", "effect"}
    assert finding["subject"] == subject
    assert finding["evidence"] == pytest.approx(evidence)
    assert finding["max_speedup"] == (None if speedup is None else pytest.approx(speedup))
    for phrase in phrases:
        assert phrase in finding["advice"]


# The run as a whole


def test_a_run_that_mostly_learns_has_no_finding():
    healthy = window(env_step=(1000, 1000), inference=(2000, 1000), eval=(500, 2), logging=(100, 10))
    assert findings(*[healthy] * 6) == []


def test_warm_up_is_not_judged():
    slow_start = window(eval=(9000, 1), fields={"warmup": True})
    assert findings(slow_start) == findings(slow_start, window()) == []


@pytest.mark.parametrize(("wall_ms", "expected"), [(199, []), (201, ["eval_heavy"])])
def test_a_run_is_judged_from_a_fifth_of_a_second_on(wall_ms, expected):
    assert ids(findings(window(wall_ms, eval=(100, 1)))) == expected


def test_the_best_gain_comes_first_and_an_unknown_one_last():
    run = window(env_reset=(2000, 10), eval=(2500, 1), logging=(5000, 10))
    found = findings(run, settings={"torch_threads": 8})
    assert ids(found) == ["logging_heavy", "eval_heavy", "slow_reset", "thread_oversubscription"]
    assert [finding["max_speedup"] for finding in found[:3]] == pytest.approx([2, 4 / 3, 1.25])


def test_a_gain_is_at_most_a_thousandfold():
    assert findings(window(eval=(10_000, 1)))[0]["max_speedup"] == pytest.approx(1000)


# The env


def with_layers(layers, steps, kind="single", n_envs=1, parts=None, fields=None, cpu_pct=100, cores=2):
    """`layers` gives each one's own ms, outermost first. "Vec" is the vector layer and "Base" the env."""
    env = {"kind": kind, "n_envs": n_envs, "layers": list(layers), "base_layers": ["Base"], "vector_layer": "Vec"}
    run = window(10_000, cpu_pct, cores, parts, layers, fields, env_step=(sum(layers.values()), steps))
    return findings(run, env=env, cores=cores)


def test_slow_wrapper():
    found = with_layers({"Thin": 100, "Copies": 2000, "Base": 400}, steps=1000)
    evidence = {"time_fraction_pct": 20, "ms_per_step": 2}
    check(found, "slow_wrapper", "Copies", evidence, 1.25, "Copies takes 2 ms a step, 20 % of the run")


def test_slow_env():
    found = with_layers({"Thin": 100, "Base": 6000}, steps=2000)
    check(found, "slow_env", "Base", {"time_fraction_pct": 60, "ms_per_step": 3}, 2.5, "simulator")


def test_a_layer_inside_serial_envs_is_judged_by_its_time_in_one_env():
    found = with_layers({"Vec": 100, "Copies": 2000, "Base": 100}, 1000, "serial", n_envs=4)
    evidence = {"time_fraction_pct": 20, "ms_per_step": 0.5}
    check(found, "slow_wrapper", "Copies", evidence, 1.25, "0.5 ms a step in each env")
    outside = with_layers({"Copies": 2000, "Vec": 100, "Base": 100}, 1000, "serial", n_envs=4)
    assert outside[0]["evidence"]["ms_per_step"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("layer", "ms", "steps", "expected"),
    [
        ("Wrapper", 1510, 1000, ["slow_wrapper"]),
        ("Wrapper", 1490, 1000, []),  # under 15 %
        ("Wrapper", 2020, 20_000, ["slow_wrapper"]),
        ("Wrapper", 1980, 20_000, []),  # under 0.1 ms
        ("Base", 3510, 1000, ["slow_env"]),
        ("Base", 3490, 1000, []),  # under 35 %
        ("Base", 4040, 10_000, ["slow_env"]),
        ("Base", 3960, 10_000, []),  # under 0.4 ms
        ("Vec", 9000, 1000, []),  # it holds the waiting for workers
    ],
)
def test_layer_thresholds(layer, ms, steps, expected):
    assert ids(with_layers({layer: ms}, steps)) == expected


def test_slow_reset():
    evidence = {"time_fraction_pct": 20, "ms_per_reset": 50}
    check(findings(window(env_reset=(2000, 40))), "slow_reset", "env_reset", evidence, 1.25, "takes 50 ms")


def test_serial_envs():
    # Four envs at once would leave 8 of the 32 points, and the run 76 % of its time.
    found = with_layers({"Vec": 100, "Base": 3200}, 400, "serial", n_envs=4, cpu_pct=25, cores=4)
    evidence = {"time_fraction_pct": 32, "ms_per_step": 2, "spare_cores": 3}
    check(found, "serial_envs", "Vec", evidence, 100 / 76, "4 envs of 2 ms", "SubprocVecEnv")


@pytest.mark.parametrize(
    ("ms", "steps", "n_envs", "cpu_pct", "expected"),
    [
        (3010, 100, 2, 50, ["serial_envs"]),
        (2990, 100, 2, 50, []),  # under 30 %
        (3030, 3000, 2, 50, ["serial_envs"]),
        (3030, 3060, 2, 50, []),  # under 0.5 ms in each env
        (3200, 100, 2, 69, ["serial_envs"]),
        (3200, 100, 2, 71, []),  # under 0.6 cores to spare
        (3200, 100, 1, 50, []),
    ],
)
def test_serial_envs_thresholds(ms, steps, n_envs, cpu_pct, expected):
    assert ids(with_layers({"Vec": 100, "Base": ms}, steps, "serial", n_envs, cpu_pct=cpu_pct)) == expected


def with_workers(simulation, straggler_wait, transport, steps=1000, n_envs=2, worker_ms=()):
    parts = {"simulation": simulation, "straggler_wait": straggler_wait, "transport": transport}
    layers = {"Vec": straggler_wait + transport, "Base": simulation}
    times = ns({str(worker): ms for worker, ms in enumerate(worker_ms)})
    fields = {"worker_ns": times, "worker_steps": dict.fromkeys(times, steps)}
    return with_layers(layers, steps, "subprocess", n_envs, {f"env_step/{k}": v for k, v in parts.items()}, fields)


def test_env_transport():
    evidence = {"time_fraction_pct": 50, "transport_ms": 5, "simulation_ms": 1}
    few, many = with_workers(1000, 0, 5000, n_envs=2), with_workers(1000, 0, 5000, n_envs=8)
    check(few, "env_transport", "Vec", evidence, 2, "about 2 ms a step, against 6 ms now", "DummyVecEnv")
    check(many, "env_transport", "Vec", evidence, 2, "Send less", "8 workers on 2 cores")
    assert "waiting for a core" not in few[0]["advice"]


@pytest.mark.parametrize(
    ("worker_ms", "advice"),
    [((1000, 2010), "Worker 1 is slow throughout (2.01 ms)"), ((1000, 1990), "Some steps are far slower")],
)
def test_env_stragglers(worker_ms, advice):
    found = with_workers(1500, 2000, 100, worker_ms=worker_ms)
    evidence = {"time_fraction_pct": 20, "straggler_wait_ms": 2, "simulation_ms": 1.5}
    check(found, "env_stragglers", "Vec", evidence, 1.25, "waits 2 ms", advice)


@pytest.mark.parametrize(
    ("parts", "steps", "expected"),
    [
        ((3000, 100, 100), 1000, []),
        ((100, 0, 1510), 1000, ["env_transport"]),
        ((100, 0, 1490), 1000, []),  # under 15 %
        ((1990, 0, 2000), 1000, ["env_transport"]),
        ((2010, 0, 2000), 1000, []),  # less than the env itself
        ((100, 1510, 100), 1000, ["env_stragglers"]),
        ((100, 1490, 100), 1000, []),  # under 15 %
        ((100, 2020, 100), 4000, ["env_stragglers"]),
        ((100, 1980, 100), 4000, []),  # under 0.5 ms
    ],
)
def test_worker_thresholds(parts, steps, expected):
    assert ids(with_workers(*parts, steps)) == expected


# The loop

#: Finding, phase, least share in %, least ms a call
HEAVY = [
    ("eval_heavy", "eval", 20, 1),
    ("checkpoint_heavy", "checkpoint", 10, 1),
    ("logging_heavy", "logging", 10, 1),
    ("slow_buffer", "buffer_sample", 20, 0.5),
    ("slow_buffer", "buffer_add", 20, 0.5),
    ("data_bound", "data_wait", 25, 1),
]


@pytest.mark.parametrize(("name", "phase"), [row[:2] for row in HEAVY])
def test_a_heavy_phase(name, phase):
    found = findings(window(**{phase: (7500, 30)}))
    check(found, name, phase, {"time_fraction_pct": 75, "ms_per_call": 250}, 4, "250 ms a call, 75 % of the run")


@pytest.mark.parametrize(("name", "phase", "least_pct", "least_ms"), [*HEAVY, ("slow_reset", "env_reset", 15, 1)])
def test_a_phase_needs_both_a_share_and_a_cost(name, phase, least_pct, least_ms):
    def found(ms, calls):
        return ids(findings(window(**{phase: (ms, round(calls))})))

    assert (found(100 * least_pct + 10, 1), found(100 * least_pct - 10, 1)) == ([name], [])
    assert (found(5000, 4950 / least_ms), found(5000, 5050 / least_ms)) == ([name], [])


def with_callbacks(**ms):
    parts = {f"callbacks/{name}": time for name, time in ms.items()}
    return findings(window(parts=parts, callbacks=(sum(ms.values()), 100)))


def test_slow_callback():
    check(with_callbacks(Video=2000, Bar=500), "slow_callback", "Video", {"time_fraction_pct": 20}, 1.25)
    assert ids(with_callbacks(Video=1510)) == ["slow_callback"]
    assert with_callbacks(Video=1490, Bar=1490) == []


def with_ranks(*ranks):
    """Each rank is (ms in backward, its phases)."""
    windows = [
        window(parts={"update/backward": backward_ms}, fields={"rank": rank}, **phases)
        for rank, (backward_ms, phases) in enumerate(ranks)
    ]
    return findings(*windows, world_size=len(ranks))


def test_the_straggler_is_the_rank_that_waits_least():
    quick, slow = (5000, {"prepare": (1000, 10)}), (3000, {"prepare": (3000, 10)})
    evidence = {"rank": 1, "time_fraction_pct": 30, "excess_pct": 20}
    check(with_ranks(quick, slow, quick), "rank_straggler", "rank 1", evidence, 1.25, "in prepare")
    assert with_ranks(quick, quick) == []


@pytest.mark.parametrize(
    ("phase", "more_ms", "less_backward_ms", "expected"),
    [
        ("prepare", 1500, 1010, ["rank_straggler"]),
        ("prepare", 1500, 990, []),  # the others do not wait in backward, so this may be the waiting
        ("inference", 1010, 0, ["rank_straggler"]),  # no rank waits here
        ("inference", 990, 0, []),
    ],
)
def test_rank_thresholds(phase, more_ms, less_backward_ms, expected):
    slow = (5000 - less_backward_ms, {phase: (1000 + more_ms, 10)})
    assert ids(with_ranks((5000, {phase: (1000, 10)}), slow)) == expected


# Trends


def in_thirds(costs_ms, update_ms=(1, 1, 1), phase="inference", calls=100):
    """Three windows, with these costs of one call."""
    pairs = zip(costs_ms, update_ms, strict=True)
    thirds = [{phase: (cost * calls, calls), "update": (update * 100, 100)} for cost, update in pairs]
    return findings(*(window(sum(ms for ms, _ in third.values()), **third) for third in thirds))


def test_slowdown():
    # In the last third the phase takes 4 of every 5 ms, and 3 of them are growth.
    evidence = {"early_ms_per_call": 1, "late_ms_per_call": 4, "growth_factor": 4}
    check(in_thirds((1, 2, 4)), "slowdown", "inference", evidence, 2.5, "from 1 to 4 ms a call")


@pytest.mark.parametrize(
    ("costs_ms", "others", "expected"),
    [
        ((1, 1, 1), {}, False),
        ((1, 1.5, 1.82), {}, True),
        ((1, 1.5, 1.78), {}, False),  # under 1.8 times
        ((1, 2, 2.83), {"update_ms": (1, 1, 2)}, True),
        ((1, 2, 2.77), {"update_ms": (1, 1, 2)}, False),  # under 1.4 times the growth of the rest
        ((1, 1.16, 4), {}, True),
        ((1, 1.14, 4), {}, False),  # one pause near the end
        ((1, 4.36, 4), {}, True),
        ((1, 4.44, 4), {}, False),  # one pause in the middle
        ((1, 2, 4), {"update_ms": (10.8,) * 3}, True),
        ((1, 2, 4), {"update_ms": (11.2,) * 3}, False),  # the growth is under 20 % of the time
        ((100, 200, 400), {"calls": 3}, True),
        ((100, 200, 400), {"calls": 2}, False),
        ((1, 2, 4), {"phase": "eval"}, False),  # a better agent plays longer
    ],
)
def test_slowdown_thresholds(costs_ms, others, expected):
    assert ("slowdown" in ids(in_thirds(costs_ms, **others))) == expected


def with_memory(host_mb, buffer_mb=(0, 0, 0, 0), base=None, **meta):
    """A window of 10 s and 100 steps for each reading."""
    windows = []
    for index, (host, buffer) in enumerate(zip(host_mb, buffer_mb, strict=False)):
        peaks = {"host_memory_bytes": host * 10**6, "buffer_bytes": buffer * 10**6}
        windows.append(replace(base or window(), step=100 * (index + 1), peaks=peaks))
    return findings(*windows, **meta)


def test_memory_growth():
    # 300 MB in 30 s
    evidence = {"growth_mb": 300, "mb_per_hour": 36_000}
    check(with_memory((500, 600, 700, 800)), "memory_growth", "host_memory", evidence, None, "by 300 MB")


def test_a_short_last_window_hides_no_memory_growth():
    readings = [(10_000, 500), (10_000, 600), (10_000, 700), (10_000, 800), (100, 801)]
    windows = [replace(window(wall_ms), peaks={"host_memory_bytes": mb * 10**6}) for wall_ms, mb in readings]
    assert ids(findings(*windows)) == ["memory_growth"]


@pytest.mark.parametrize(
    ("host_mb", "buffer_mb", "expected"),
    [
        ((500, 500, 500, 500), (0, 0, 0, 0), []),
        ((500, 520, 540, 551), (0, 0, 0, 0), ["memory_growth"]),
        ((500, 520, 540, 549), (0, 0, 0, 0), []),  # under 50 MB
        ((4000, 4070, 4140, 4202), (0, 0, 0, 0), ["memory_growth"]),
        ((4000, 4070, 4140, 4198), (0, 0, 0, 0), []),  # under 5 %
        ((500, 531, 700, 800), (0, 0, 0, 0), ["memory_growth"]),
        ((500, 529, 700, 800), (0, 0, 0, 0), []),  # not steady
        ((500, 900, 1300, 1700), (0, 400, 800, 1200), []),  # a replay buffer fills
        ((500, 1000, 1500, 2003), (0, 400, 800, 1200), ["memory_growth"]),
        ((500, 1000, 1500, 1997), (0, 400, 800, 1200), []),  # under a quarter of the buffer's growth
        ((500, 700, 900), (0, 0, 0), []),  # too few windows
    ],
)
def test_memory_thresholds(host_mb, buffer_mb, expected):
    assert ids(with_memory(host_mb, buffer_mb)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, []), ({"buffer_size": 100}, []), ({"buffer_size": 99}, ["memory_growth"])]
)
def test_a_buffer_of_unknown_bytes_may_grow_until_it_is_full(settings, expected):
    filling = window(buffer_add=(100, 100))
    assert ids(with_memory((500, 600, 700, 800), base=filling, framework="loop", settings=settings)) == expected


# The machine


def with_threads(threads, cores, cpu_pct, workers=0):
    env = {"kind": "subprocess", "n_envs": workers} if workers else {}
    return findings(window(cpu_pct=cpu_pct, cores=cores), cores=cores, env=env, settings={"torch_threads": threads})


@pytest.mark.parametrize(("busy_threads", "cpu_pct", "is_found"), [(8, 95, True), (2, 95, False), (8, 30, False)])
def test_a_blas_pool_that_is_too_large_is_no_starvation(busy_threads, cpu_pct, is_found):
    fields = {"peaks": {"busy_threads": busy_threads}, "thread_ns": ns({"running": 4000, "ready": 6000})}
    subjects = [finding["subject"] for finding in findings(window(cpu_pct=cpu_pct, fields=fields))]
    assert ("blas_threads" in subjects) == is_found


def test_thread_oversubscription():
    evidence = {"torch_threads": 8, "env_workers": 1, "usable_cores": 4, "cpu_util_pct": 90}
    found = with_threads(8, cores=4, cpu_pct=90, workers=1)
    check(found, "thread_oversubscription", "torch_threads", evidence, None, "set_num_threads(3)")


@pytest.mark.parametrize(
    ("threads", "cores", "cpu_pct", "workers", "expected"),
    [
        (3, 2, 36, 0, True),
        (3, 2, 34, 0, False),  # the threads rest
        (2, 2, 100, 0, False),
        (2, 1.5, 100, 0, False),  # a part of a core takes a thread
        (2, 2, 86, 2, True),
        (2, 2, 84, 2, False),
        (2, 2, 100, 1, False),
        (2, 4, 100, 4, False),
        (1, 1, 100, 4, False),  # there are no fewer threads to be had
    ],
)
def test_thread_thresholds(threads, cores, cpu_pct, workers, expected):
    assert bool(with_threads(threads, cores, cpu_pct, workers)) == expected


def on_gpu(busy_pct, **phases):
    fields = {"gpu_held_ns": 10**10}
    if busy_pct is not None:
        fields.update(gpu_seen_ns={"0": 10**10}, gpu_busy_ns={"0": busy_pct * 10**8})
    return findings(window(fields=fields, **phases), device="cuda:0")


def test_gpu_underused():
    evidence = {"avg_gpu_util_pct": 30, "time_fraction_pct": 80}
    check(on_gpu(30, prepare=(8000, 10)), "gpu_underused", "prepare", evidence, None, "Shorten prepare first")
    check(on_gpu(30, prepare=(2000, 10)), "gpu_underused", "update", evidence, None, "larger batches")


def test_gpu_thresholds():
    assert (ids(on_gpu(54)), on_gpu(56), on_gpu(None)) == (["gpu_underused"], [], [])
    assert ['device="cpu"' in on_gpu(busy_pct)[0]["advice"] for busy_pct in (19, 21)] == [True, False]


# Language models


def generating(ms, slots, **others):
    return window(generation=(ms, 10), fields={"tokens": 1000, "token_slots": slots}, **others)


def test_generation_that_waits_for_long_completions():
    evidence = {"time_fraction_pct": 60, "longest_to_mean": 4}
    # Three quarters of 60 points would go.
    check(findings(generating(6000, 4000)), "long_completions", "generation", evidence, 100 / 55, "4.0 times the mean")
    assert ids(findings(generating(2500, 2000))) == ["long_completions"]
    assert findings(generating(2400, 4000)) == findings(generating(6000, 1900)) == []
    assert findings(generating(6000, 4000, parts={"generation/tools": 5000})) == []


def test_a_slow_reward_function():
    slow = window(reward=(5100, 10), parts={"reward/run_tests": 5000, "reward/format": 100})
    check(findings(slow), "slow_reward", "run_tests", {"time_fraction_pct": 50}, 2, "run_tests takes 50 %")
    assert findings(window(reward=(3800, 10), parts={"reward/run_tests": 1900, "reward/format": 1900})) == []
