"""Jobs of ten seconds whose roles are known exactly."""

from dataclasses import replace

import pytest

from rlprof_tracking import load_run
from rlprof_tracking.adapters.rllib.iterations import ADVICE
from rlprof_tracking.records.window import Window
from tests.made_runs import make_run
from tests.planted import findings, shares


def role(processes=1, steps=0, parts=(), members=(), **seconds):
    """`seconds` are those of one process; it waits for the rest."""
    phases = {**seconds, "wait": 10 - sum(seconds.values())}
    return Window(
        wall_ns=processes * 10**10,
        core_ns=processes * 10**10,
        env_steps=steps,
        phase_ns={name: int(processes * time * 1e9) for name, time in phases.items()},
        part_ns={f"wait/{name}": int(time * 1e9) for name, time in dict(parts).items()},
        worker_ns={str(index): int(time * 1e9) for index, time in enumerate(members, 1)},
        worker_steps={str(index): steps // len(members) for index, _ in enumerate(members, 1)},
        peaks={"processes": processes},
    )


@pytest.fixture
def job(tmp_path):
    def summary(driver, n_envs=1, **roles):
        fields = {**vars(driver), "env_steps": 1000, "updates": 10, "roles": {"driver": driver, **roles}}
        meta = {"framework": "rllib", "advice": ADVICE, "settings": {"num_env_runners": 4}, "env": {"n_envs": n_envs}}
        return load_run(make_run(tmp_path / "job", [Window(**fields)] * 3, **meta)).summary()

    return summary


def test_the_drivers_waits_are_divided_like_the_work_that_it_waited_for(job):
    driver = role(weight_sync=1, parts={"env_runner": 7, "learner": 2})
    summary = job(driver, env_runner=role(4, 1000, env_step=5, inference=1), learner=role(update=2))
    assert shares(summary) == pytest.approx(
        {"env_step": 50, "inference": 10, "update": 20, "weight_sync": 10, "wait": 10}
    )
    assert {name: own["held_pct"] for name, own in summary["roles"].items()} == pytest.approx(
        {"driver": 10, "env_runner": 70, "learner": 20}
    )
    assert (summary["bottleneck_role"], summary["roles"]["env_runner"]["steps_per_s"]) == ("env_runner", 100)
    finding = findings(summary)["few_runners"]
    assert (finding["max_speedup"], "num_env_runners=8" in finding["fix"]) == (pytest.approx(1 / 0.65, abs=0.01), True)


@pytest.mark.parametrize(("update_s", "expected"), [(9, "learner"), (5, "env_runner")])
def test_a_polling_driver_waits_for_the_learner_only_if_that_is_full(job, update_s, expected):
    summary = job(role(parts={"any": 10}), env_runner=role(4, 1000, env_step=9.5), learner=role(update=update_s))
    assert summary["bottleneck_role"] == expected


@pytest.mark.parametrize(("n_envs", "expected"), [(1, "few_envs_per_runner"), (16, "few_runners")])
def test_runners_that_mostly_act_should_have_more_envs(job, n_envs, expected):
    runners = role(4, 1000, env_step=1, inference=4, connectors=3)
    assert list(findings(job(role(update=2, parts={"env_runner": 8}), n_envs, env_runner=runners))) == [expected]


@pytest.mark.parametrize(
    ("threads", "busy_cores", "fix"),
    [
        (1, 0.9, "Run 2 runners as processes"),
        (2, 0.9, "Run 2 runners as processes"),
        (8, 0.9, "Run 8 runners as processes"),
        (4, 0.1, "Double the runners, to 8"),  # they wait for a simulator
        (4, 3.6, "Double the runners, to 8"),  # their simulator lets go of the GIL
    ],
)
def test_more_threads_are_advised_only_where_they_can_work_at_once(tmp_path, threads, busy_cores, fix):
    cpu_ns = {"env_step": int(busy_cores * 1e10)}
    size = {"processes": 1, "threads": threads, "in_owner": 1}
    runners = replace(role(threads, 1000, env_step=10), phase_cpu_ns=cpu_ns, peaks=size)
    job = {"env_steps": 1000, "updates": 10, "core_ns": 16 * 10**10, "phase_cpu_ns": cpu_ns}
    window = replace(role(update=0.5), **job, roles={"env_runner": runners})
    summary = load_run(make_run(tmp_path / "job", [window] * 3, cores=16)).summary()
    assert findings(summary)["few_runners"]["fix"].startswith(fix)


def test_a_slow_runner_is_named(job):
    runners = role(4, 1000, env_step=3.5, members=[2, 2, 8, 2])
    finding = findings(job(role(update=2, parts={"env_runner": 8}), env_runner=runners))["slow_runner"]
    assert (finding["subject"], finding["max_speedup"]) == ("runner 3", pytest.approx(10 / 4))


def test_a_slow_learner_leaves_runners_to_spare(job):
    driver = role(parts={"env_runner": 1, "learner": 9})
    found = findings(job(driver, env_runner=role(4, 1000, env_step=1), learner=role(update=9)))
    assert set(found) == {"slow_learner", "idle_runners"}
    assert "num_env_runners=2" in found["idle_runners"]["fix"]


@pytest.mark.parametrize(("sync_s", "expected"), [(2, ["slow_weight_sync"]), (1, [])])
def test_weight_sync(job, sync_s, expected):
    driver = role(weight_sync=sync_s, other=2 - sync_s, parts={"env_runner": 3.5, "learner": 4.5})
    summary = job(driver, env_runner=role(4, 1000, env_step=3.5), learner=role(update=4.5))
    assert list(findings(summary)) == expected


def test_a_role_that_sends_no_report_still_holds_the_job_and_has_no_figures(job, rlprof, tmp_path):
    summary = job(role(update=2, parts={"env_runner": 8}))
    runners = summary["roles"]["env_runner"]
    assert (summary["bottleneck_role"], runners["held_pct"]) == ("env_runner", pytest.approx(80))
    assert (runners["processes"], runners["env_steps"], runners["phase_stats"]) == (None, None, {})
    assert shares(summary) == pytest.approx({"wait": 80, "update": 20})
    assert rlprof("report", tmp_path / "job")[0] == 0


@pytest.fixture
def starved_runners(tmp_path):
    """Three runners that never wait for the learner, but for a core 6 s of the 10. The learner gets one at once."""
    runners = replace(
        role(3, 1000, env_step=7, inference=3),
        phase_ns={"env_step": 20 * 10**9, "inference": 10**10},
        thread_ns={"running": 12 * 10**9, "ready": 18 * 10**9},
        peaks={"processes": 3, "threads": 3},
    )
    learner = replace(
        role(steps=1000, update=1),
        updates=10,
        phase_calls={"update": 10},
        thread_ns={"running": 10**9, "blocked": 9 * 10**9},
        roles={"env_runner": runners},
    )
    return load_run(make_run(tmp_path / "job", [learner])).summary()


def test_a_job_is_as_starved_as_the_role_that_holds_it(starved_runners):
    assert starved_runners["cpu_contention_pct"] == pytest.approx(60)
    assert "it waits for a core 60 % of the time" in starved_runners["verdict"]
    assert starved_runners["roles"]["learner"]["cpu_contention_pct"] == 0


def test_rounding_makes_no_wait(starved_runners):
    assert shares(starved_runners) == pytest.approx({"env_step": 200 / 3, "inference": 100 / 3})
