import json
import socket
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlprof_tracking import Alert, Profiler, load_run
from rlprof_tracking.analysis.rules import parse_rule
from rlprof_tracking.records.keys import WINDOW_KEYS
from tests.planted import PlantedEnv
from tests.servers import answering


def play(clock, idle_pcts, **options):
    """One window for each idle fraction."""
    with Profiler(**{"trackers": [], "verbose": 0, "interval_s": 10, **options}) as prof:
        for idle in idle_pcts:
            if prof.should_stop:
                break
            with prof.phase("work"):
                clock.spend("", 10_000, cores=2 * (1 - idle / 100))
            prof.step(1)
            clock.window(prof)
    return prof


def fired_at(prof):
    return [alert["step"] for alert in load_run(prof.run_dir).summary()["alerts"]]


@pytest.mark.parametrize(
    ("alert", "idle_pcts", "steps"),
    [
        ("idle_fraction_pct > 60", [10, 70, 80, 90, 10, 70], [2, 6]),
        ("rlprof/idle_fraction_pct>60%", [61, 59, 61, 59.5, 60.5, 40, 61], [1, 7]),
        ("idle_fraction_pct > 60", [61, *[59] * 6, 61], [1, 8]),
        (Alert("idle_fraction_pct > 60", for_s=25), [70, 70, 10, 70, 70, 70, 70], [6]),
        ("avg_util_pct < 99", [5, 0, 5], [1, 3]),
        ("time_fraction_pct/work >= 50", [0, 0], [1]),
        ("run/wall_hours > 0.008", [0] * 5, [3]),
    ],
)
def test_an_alert_fires_once_for_each_episode(clock, alert, idle_pcts, steps):
    assert fired_at(play(clock, idle_pcts, alerts=[alert])) == steps


def test_an_alert_names_value_step_and_bottleneck_and_can_stop_the_run(clock, warnings_of):
    heard = []
    prof = play(clock, [10, 75, 10], alerts=Alert("idle_fraction_pct > 60", stop=True), on_alert=heard.append)
    summary = prof.summary()
    assert heard == summary["alerts"]
    assert (heard[0]["value"], heard[0]["step"], heard[0]["bottleneck_phase"]) == (pytest.approx(75), 2, "work")
    assert (summary["status"], summary["env_steps"]) == ("stopped", 2)
    assert warnings_of() == [
        "rlprof: alert: idle_fraction_pct > 60 (it is 75 at step 2); stopping training. "
        "Bottleneck: work, 100 % of the time; 0.5 of 2 cores are in use."
    ]


def test_a_run_shorter_than_a_window_is_judged_too(clock):
    assert fired_at(play(clock, [90], alerts="idle_fraction_pct > 60", interval_s=3600)) == [1]


def test_a_stuck_env_step_fires_while_it_is_stuck():
    alerts, fired = [], threading.Event()
    env = PlantedEnv(step_ms=lambda step: 0 if step < 50 or fired.wait(60) else pytest.fail("no alert"))
    options = {
        "alerts": Alert("steps_per_s < 1", for_s=0.3),
        "on_alert": lambda alert: (alerts.append(alert), fired.set()),
    }
    with Profiler(trackers=[], verbose=0, interval_s=0.1, **options) as prof:
        prof.watch_env(env)
        for _ in range(50):
            env.step(0)
    assert (alerts[0]["value"], alerts[0]["bottleneck_phase"]) == (0, "env_step")


def test_a_rule_that_this_run_cannot_measure_warns_once(clock, warnings_of):
    prof = play(clock, [90] * 3, alerts=["gpu_idle_fraction_pct > 1", "wrapper_overhead_ms/Nope > 0"])
    assert fired_at(prof) == []
    assert [len(warnings_of(key)) for key in ("gpu_idle_fraction_pct", "Nope", "")] == [1, 1, 2]


def test_an_on_alert_that_raises_is_one_warning(clock, warnings_of):
    prof = play(clock, [90, 0, 90], alerts="idle_fraction_pct > 60", on_alert=lambda alert: 1 / 0)
    assert (fired_at(prof), len(warnings_of("on_alert (ZeroDivisionError"))) == ([1, 3], 1)


@pytest.mark.parametrize("status", [200, 500])
def test_the_webhook_gets_slacks_json_and_its_url_stays_secret(clock, status, warnings_of, capsys):
    with answering(lambda request: (status, {}, b"")) as (url, requests):
        url += "/hunter2"
        options = {"alert_webhook": url, "run_name": "<!channel>", "trackers": "tensorboard", "verbose": 1}
        prof = play(clock, [90], alerts="idle_fraction_pct > 60", **options)
    ((kind, body),) = [(request.headers["Content-Type"], json.loads(request.body)) for request in requests]
    assert (kind, body["alert"]["step"]) == ("application/json", 1)
    assert body["text"].startswith("&lt;!channel&gt;: alert: idle_fraction_pct &gt; 60")
    assert len(warnings_of("alert_webhook (OSError: HTTPError 500)")) == (status == 500)
    stored = b"".join(path.read_bytes() for path in prof.run_dir.rglob("*") if path.is_file())
    assert "hunter2" not in str([stored, warnings_of(), capsys.readouterr().out, prof._hooks.run.options])


def test_a_webhook_that_never_answers_times_out(clock, warnings_of, monkeypatch):
    monkeypatch.setattr("rlprof_tracking.live.sinks.webhook.WEBHOOK_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        play(clock, [90], alerts="idle_fraction_pct > 60", alert_webhook=f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert warnings_of("alert_webhook (OSError: TimeoutError)")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("idle_fraction > 60", "did you mean 'idle_fraction_pct'"),
        ("time_fraction/env_step > 60", "did you mean 'time_fraction_pct/env_step'"),
        ("time_fraction_pct/env_stp > 60", "did you mean 'time_fraction_pct/env_step'"),
        ("time_fraction_pct > 60", "did you mean"),
        ("steps_per_s < nan", "not a number"),
        ("steps_per_s == 1", "is not KEY"),
        ("1 < steps_per_s < 2", "is not KEY"),
        ("__import__('os').getpid() > 1", "unknown key"),
        (60, "is not KEY"),
    ],
)
def test_a_bad_rule_raises_at_construction(rule, message):
    with pytest.raises(ValueError, match=message):
        Profiler(alerts=[rule])


def test_quotes_name_a_phase_that_looks_like_a_typo():
    assert parse_rule('time_fraction_pct/"updates" > 1').key == "time_fraction_pct/updates"


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(WINDOW_KEYS),
    st.sampled_from([">", ">=", "<", "<="]),
    st.floats(-1e300, 1e300),
    st.text(" \t", max_size=2),
)
def test_a_rule_parses_to_what_was_written(key, comparison, threshold, space):
    rule = parse_rule(space.join(["", key, comparison, repr(threshold), ""]))
    assert (rule.key, rule.comparison, rule.threshold) == (key, comparison, threshold)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["util_pct", "run", "/", ">", "=", "1", "e", '"', " ", "cost"]) | st.text(max_size=3)))
def test_any_text_is_a_rule_or_a_value_error(pieces):
    try:
        rule = parse_rule("".join(pieces))
    except ValueError:
        return
    assert parse_rule(rule.text).threshold == rule.threshold


def test_check_applies_rules_to_the_whole_run(clock, rlprof):
    run = play(clock, [90, 10]).run_dir
    assert rlprof("check", run, "--rule", "idle_fraction_pct > 60", "--rule", "time_fraction_pct/eval > 5")[0] == 0
    status, output, _ = rlprof("check", run, "--rule", "idle_fraction_pct > 40", "--json")
    assert (status, json.loads(output)["rules"][0]["value"]) == (1, pytest.approx(50))
    assert "BREACHED  env_steps < 3" in rlprof("check", run, "--rule", "env_steps < 3")[1]
    status, _, error = rlprof("check", run, "--rule", "gpu_idle_fraction_pct > 40")
    assert (status, "did not measure gpu_idle_fraction_pct" in error) == (2, True)


def test_an_episode_and_a_stop_outlast_a_restart(clock):
    prof = Profiler(trackers=[], verbose=0, interval_s=1, alerts=Alert("idle_fraction_pct > 60", for_s=2.5, stop=True))
    stops = []
    for _ in range(5):
        with prof:
            stops.append(prof.should_stop)
            clock.spend("", 1000)
            prof.step()
    assert (fired_at(prof), stops) == ([3], [False, False, False, True, True])


def test_the_scrap_of_a_last_window_is_no_wild_point(clock):
    with Profiler(trackers=[], verbose=0, alerts="steps_per_s < 5") as prof:
        prof.step(100)
        clock.spend("", 10_000)
        clock.window(prof)
        clock.spend("", 1)
    rates = [update.metrics["rlprof/steps_per_s"] for update in load_run(prof.run_dir).updates()]
    assert (rates, fired_at(prof)) == (pytest.approx([10, 10], rel=0.01), [])


def paced(clock, steps, phase="work", **options):
    """A warm-up that is all `loading`, then one window of `phase` for each count of steps."""
    with Profiler(trackers=[], verbose=0, **options) as prof:
        with prof.phase("loading"):
            clock.spend("", 9000)
        with prof.phase("update"):
            clock.spend("", 1)
        for count in steps:
            with prof.phase(phase):
                clock.spend("", 10_000, cores=1)
            prof.step(count)
            clock.window(prof)
    return prof


def test_a_slowdown_is_judged_against_the_runs_own_pace(clock):
    (alert,) = paced(clock, [100, 100, 80, 100, 38, 100], alerts=["slowdown_pct > 30"]).summary()["alerts"]
    assert (alert["step"], alert["value"]) == (418, pytest.approx(60))  # 38 against a mean of 95


def test_an_alert_says_what_to_change_and_does_not_blame_the_warm_up(clock):
    (alert,) = paced(clock, [100], phase="eval", alerts=["max_speedup > 2"]).summary()["alerts"]
    assert alert["bottleneck_phase"] == "eval"
    assert "loading" not in alert["message"]
    assert "Bottleneck: eval, 100 %" in alert["message"]
    assert "Evaluate less often" in alert["message"]


@pytest.mark.parametrize(
    ("rule", "warning"),
    [
        ("idle_fraction_pct > 40", "one thread leaves 50 % of 2 cores idle"),
        ("cpu_util_pct < 70", "one thread leaves 50 % of 2 cores idle"),
        ("idle_fraction_pct > 100", "between 0 and 100"),
        ("idle_fraction_pct > 60", None),
    ],
)
def test_a_rule_that_cannot_help_gets_one_warning(clock, warnings_of, rule, warning):
    paced(clock, [1, 1, 1], alerts=[rule])
    assert [warning in text for text in warnings_of("the alert")] == [True] * bool(warning)
