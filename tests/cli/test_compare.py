import html
import json
import os
from pathlib import Path

import pytest

from tests.made_runs import learning, make_epochs, make_run
from tests.report.runs import MARKUP, ns, store, window
from tests.servers import free_port


@pytest.fixture(autouse=True)
def _runs():
    store("base", [window(layer_ns=ns({"Vec": 100, "Sim": 500}))] * 6, settings={"n_steps": 128})
    slow = window({"env_step": 680, "update": 320}, 800, layer_ns=ns({"Vec": 80, "Stack": 200, "Sim": 400}))
    store("slow", [slow] * 6, settings={"n_steps": 64})


def test_the_terminal_shows_speed_costs_and_settings(rlprof):
    status, out, _ = rlprof("compare", "base", "slow")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert "slow 800 0.80x 0.80x to 0.80x beyond noise 50.0 % env_step" in lines
    assert {"env_step 0.600 * 0.850", "update 0.400 0.400", "n_steps 128 64"} <= set(lines)
    assert lines[lines.index("Vec 0.100 0.100") + 1] == "Stack - 0.250"
    assert lines[-1].startswith("base is faster than slow (slow runs at 0.80x")
    assert lines[-1].endswith("because slow spends 0.250 ms more per env step in env_step (the layer Stack).")


@pytest.mark.parametrize(("limit", "status"), [(0, 1), (19.9, 1), (20, 0)])
def test_a_slower_run_fails_the_check_and_the_results_are_still_written(rlprof, limit, status):
    result = rlprof("compare", "base", "slow", "--fail-slower-pct", limit, "--json", "--html", "out/page.html")
    assert result[0] == status
    assert json.loads(result[1])["passed"] is not bool(status)
    assert ("slow is 20.0 % slower than base" in result[2]) is bool(status)
    assert "base is faster than slow (slow runs at 0.80x" in Path("out/page.html").read_text("utf-8")


def test_a_faster_run_passes(rlprof):
    assert rlprof("compare", "slow", "base", "--fail-slower-pct", 0)[0] == 0


def test_runs_with_one_name_go_by_their_paths(rlprof):
    store("other/base", [window()])
    runs = json.loads(rlprof("compare", "./base", "other/base", "./slow", "--json")[1])["runs"]
    assert [run["name"] for run in runs] == ["./base", "other/base", "slow"]


def test_an_empty_run_is_shown_without_figures(rlprof):
    status, out, _ = rlprof("compare", store("empty", []), "base", "--html", "page.html")
    assert status == 0
    assert "base cannot be compared with empty, which counted no steps." in out
    assert "empty has no env steps" in Path("page.html").read_text("utf-8")


def test_names_stay_text(rlprof):
    store("odd", [window({MARKUP: 1000}, layer_ns={MARKUP: 5})], name=MARKUP, settings={MARKUP: MARKUP})
    _, out, err = rlprof("compare", "base", "odd", "--html", "page.html")
    page = Path("page.html").read_text("utf-8")
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert shown in out
    assert shown in html.unescape(page)
    assert "\x1b" not in out + err + page
    assert "<script>alert" not in page
    assert "<img" not in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["base"], "required"),
        (["base", "missing"], "missing does not exist"),
        (["base", "slow", "--fail-slower-pct", "nan"], "--fail-slower-pct"),
        (["base", "slow", "--fail-slower-pct=-1"], "--fail-slower-pct"),
        (["base", "slow", "--html", "base"], "base"),
        (["base", "slow", "--by", "lr"], "no run has a tag or setting 'lr'; those that differ: n_steps"),
        (["base", "slow", "--target-return", "nan"], "--target-return"),
        (["--experiment", "e", "--tracking-uri", "sqlite:///none.db"], "no MLflow database"),
        (["base", "mlflow:"], "not an MLflow run id"),
        (["base", "mlflow:abc", "--tracking-uri", "sqlite:///none.db"], "no MLflow database"),
    ],
)
def test_bad_input_is_one_line(rlprof, arguments, cause):
    status, out, err = rlprof("compare", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_run_from_mlflow_equals_its_folder(rlprof, mlflow_client):
    assert rlprof("push", "slow", "--tracker", "mlflow")[0] == 0
    (run,) = mlflow_client.search_runs("0")
    fetched = rlprof("compare", "base", f"mlflow:{run.info.run_id}", "--json")
    assert fetched == rlprof("compare", "base", "slow", "--json")
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


def test_an_mlflow_run_that_is_missing_or_was_not_profiled_is_one_line(rlprof, mlflow_client):
    bare = mlflow_client.create_run("0").info.run_id
    for run_id, cause in ((bare, "has no artifact rlprof/run.json"), ("0" * 32, "not found")):
        status, _, err = rlprof("compare", "base", f"mlflow:{run_id}")
        assert (status, err.count("\n")) == (2, 1)
        assert cause in err


def test_a_dead_mlflow_server_is_one_line_without_its_password(rlprof):
    status, _, err = rlprof(
        "compare", "base", "mlflow:abc", "--tracking-uri", f"http://me:hush@127.0.0.1:{free_port()}"
    )
    assert status == 2
    assert "cannot fetch the MLflow run abc" in err
    assert "hush" not in err


def as_json(rlprof, *arguments):
    status, out, err = rlprof("compare", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_the_faster_setting_is_not_the_one_that_learns_cheaper(rlprof, tmp_path):
    result = as_json(rlprof, *make_epochs(tmp_path), "--by", "n_epochs", "--target-return", 100)
    one, ten = result["groups"]
    assert (one["name"], one["runs"], one["speedup"], one["beyond_noise"]) == ("n_epochs=1", 3, 1, None)
    assert (ten["steps_per_s"], ten["speedup"], ten["beyond_noise"]) == (pytest.approx(500), pytest.approx(0.25), True)
    # The seed that never got there counts with all that it spent: (18 + 20 + 20) / 2 seconds.
    wanted = {"reached_runs": 2, "env_steps": 58_000, "wall_hours": 29 / 3600, "gpu_hours": None, "cost": 29}
    assert {key: one["to_target"][key] for key in wanted} == pytest.approx(wanted)
    assert (ten["to_target"]["reached_runs"], ten["to_target"]["cost"]) == (3, pytest.approx(10))
    assert [run["to_target"]["reached"] for run in result["runs"]] == [True, True, False, True, True, True]
    assert result["verdict"] == (
        "n_epochs=1 is faster than n_epochs=10 (n_epochs=10 runs at 0.25x, range 0.25x to 0.25x) "
        "because n_epochs=10 spends 1.50 ms more "
        "per env step in update, but n_epochs=10 reaches a return of 100 cheaper than n_epochs=1 because it "
        "needs 7.73x fewer env steps (10.0 USD against 29.0 USD; 3 of 3 runs got there, against 2 of 3)."
    )


def test_the_terminal_shows_each_seed_and_the_runs_own_target_counts(rlprof, tmp_path):
    make_epochs(tmp_path / "lab", target_return=100.0)
    lines = [" ".join(line.split()) for line in rlprof("compare", "lab")[1].splitlines()]
    assert {"e1-s0 epochs=1 2,000 111 18.0 USD", "e1-s2 epochs=1 2,000 50.0 never"} <= set(lines)
    assert "epochs=1 87.0 2 of 3 58,000 29.0 s 29.0 USD" in lines


def test_without_a_target_a_faster_setting_that_learnt_less_is_not_praised(rlprof, tmp_path):
    result = as_json(rlprof, *make_epochs(tmp_path))
    assert result["verdict"].endswith(", but epochs=10 ends with a higher return (411 against 87.0).")
    assert [group["to_target"] for group in result["groups"]] == [None, None]


def test_a_target_that_is_out_of_reach_or_unknown_has_no_cost(rlprof, tmp_path):
    runs = make_epochs(tmp_path)
    assert as_json(rlprof, *runs, "--target-return", 1000)["verdict"].endswith("; no run reached a return of 1000.")
    result = as_json(rlprof, *runs, "--target-return", 300)
    assert "and epochs=1 never did (3 of 3 runs got there, against 0 of 3)" in result["verdict"]
    assert "epochs=1 ended before spending what epochs=10 needed" in result["notes"][0]
    assert [result["groups"][0]["to_target"][key] for key in ("reached_runs", "cost")] == [0, None]
    old = as_json(rlprof, "base", "slow", "--target-return", -5, "--html", "page.html")
    assert old["verdict"].endswith("; no run has returns, so what a return of -5 costs is unknown.")
    assert old["groups"][0]["to_target"]["reached_runs"] is None
    mixed = as_json(rlprof, "base", *runs, "--target-return", 100, "--html", "page.html")
    assert (mixed["cheapest"]["name"], mixed["groups"][0]["to_target"]["cost"]) == (mixed["groups"][2]["name"], None)


def test_the_check_holds_groups_against_each_other_and_a_lone_groups_runs(rlprof, tmp_path):
    rates = {"old-s0": 1200, "old-s1": 800, "new-s0": 1000, "new-s1": 960}
    for name, rate in rates.items():
        make_run(tmp_path / name, learning(rate, 1000), settings={"seed": int(name[-1])})
    assert rlprof("compare", *rates, "--fail-slower-pct", 10)[0] == 0
    assert rlprof("compare", "old-s0", "old-s1", "--fail-slower-pct", 10)[0] == 1


def test_runs_come_from_an_mlflow_experiment_or_search(rlprof, mlflow_client, tmp_path):
    experiment = mlflow_client.create_experiment("it's mine")
    runs = make_epochs(tmp_path)
    for start, path in enumerate(runs):
        run_id = mlflow_client.create_run(experiment, start + 1, {"team": "ab"[start % 2]}).info.run_id
        mlflow_client.log_artifacts(run_id, str(path), "rlprof")
    mlflow_client.create_run(experiment, tags={"team": "idle"})
    found = as_json(rlprof, "--experiment", "it's mine", "--target-return", 100)
    assert found["groups"] == as_json(rlprof, *runs, "--target-return", 100)["groups"]
    assert "1 of the 7 MLflow runs" in found["notes"][0]
    searched = as_json(rlprof, "base", "--search", "tags.team = 'b'", "--by", "team")
    assert [(group["name"], group["runs"]) for group in searched["groups"]] == [("(no team)", 1), ("team=b", 3)]
    for flags, cause in (
        (["--experiment", "other"], "no MLflow experiment 'other'; the latest: it's mine"),
        (["--search", "tags.team = 'z'"], "no MLflow run matches"),
        (["--search", "tags.team = 'idle'"], "has a stored profile"),
        (["--search", "what is this"], "cannot search"),
    ):
        status, _, err = rlprof("compare", *flags)
        assert (status, err.count("\n"), cause in err) == (2, 1, True)


def test_a_run_without_a_target_is_judged_by_that_of_the_others(rlprof, tmp_path):
    plain = make_run(tmp_path / "plain", learning(1000, 4000))
    aimed = make_run(tmp_path / "aimed", learning(1000, 2000), target_return=100.0)
    result = json.loads(rlprof("compare", plain, aimed, "--json")[1])
    assert [run["to_target"]["env_steps"] for run in result["runs"]] == [4000, 2000]


@pytest.mark.parametrize("status", ["failed", "interrupted", "running"])  # the last was killed, as nobody writes it
@pytest.mark.parametrize("windows", [0, 6])
def test_a_run_that_broke_fails_both_checks(rlprof, status, windows):
    store("broken", [window()] * windows, status=status)
    for order in (["base", "broken"], ["broken", "base"]):
        code, out, err = rlprof("compare", *order, "--fail-slower-pct", 50, "--json")
        assert (code, json.loads(out)["passed"], "broken did not finish" in err) == (1, False, True)
    code, out, _ = rlprof("check", "broken", "--rule", "steps_per_s < 1")
    assert (code, "did not finish" in out) == (1, True)
    assert rlprof("compare", "base", "broken")[0] == 0


def test_a_run_that_was_stopped_on_purpose_passes(rlprof):
    store("stopped", [window()] * 6, status="stopped")
    assert rlprof("check", "stopped", "--rule", "steps_per_s < 1")[0] == 0
    assert rlprof("compare", "base", "stopped", "--fail-slower-pct", 5)[0] == 0


def test_cpu_time_tells_a_crowded_machine_from_slower_code(rlprof):
    work = {"env_step": 600, "update": 400}
    store("calm", [window(work, thread_ns=ns({"running": 1000}))] * 6)
    waits = ns({"running": 1000, "ready": 250})
    store("crowded", [window({"env_step": 750, "update": 500}, phase_cpu_ns=ns(work), thread_ns=waits)] * 6)
    status, out, err = rlprof("compare", "calm", "crowded", "--fail-slower-pct", 10)
    assert (status, "--basis cpu" in err) == (1, True)
    assert "starved unequally: crowded waited for a core 20 % of the time and calm 0 %" in out
    assert rlprof("compare", "calm", "crowded", "--fail-slower-pct", 0, "--basis", "cpu")[0] == 0
    assert "starved" not in rlprof("compare", "calm", "slow")[1]

    store("heavy", [window(work, phase_cpu_ns=ns({"env_step": 600, "update": 1400}))] * 6)
    status, out, err = rlprof("compare", "calm", "heavy", "--fail-slower-pct", 10, "--basis", "cpu")
    assert (status, "50.0 % slower than calm by CPU time" in err) == (1, True)
    assert "heavy 500 0.50x" in " ".join(out.split())
    assert "1.00 ms more CPU time per env step in update" in out
    store("unread", [window(phase_cpu_ns={})])
    assert "none was measured in unread" in rlprof("compare", "calm", "unread", "--basis", "cpu")[2]


def test_a_baseline_that_is_named_before_its_folder_stays_in_its_group(rlprof, tmp_path):
    runs = make_epochs(tmp_path / "lab")
    result = as_json(rlprof, runs[3], "lab")
    assert [(group["name"], group["runs"]) for group in result["groups"]] == [("epochs=10", 3), ("epochs=1", 3)]
    assert [run["name"] for run in result["runs"]][:2] == ["e10-s0", "e1-s0"]


def test_a_range_that_says_nothing_is_not_printed(rlprof, tmp_path):
    rates = {"a-s0": 1000, "a-s1": 4000, "b": 2000, "c": 3000}
    runs = [make_run(tmp_path / name, learning(rate, 1000)) for name, rate in rates.items()]
    out = rlprof("compare", *runs)[1]
    assert ("too wide to tell" in out, "0.0000" in out) == (True, False)


def test_with_two_currencies_time_is_compared_and_called_so(rlprof, tmp_path):
    euros = make_run(tmp_path / "euros", learning(1000, 2000, price=900, currency="EUR"))
    dollars = make_run(tmp_path / "dollars", learning(1000, 8000, price=1))
    result = as_json(rlprof, euros, dollars, "--target-return", 100, "--html", "page.html")
    assert "euros seems to reach a return of 100 in less time than dollars" in result["verdict"]
    page = Path("page.html").read_text("utf-8")
    assert ("EUR, USD, which are not converted" in page, "cheaper" in page) == (True, False)


def test_a_large_target_is_written_out(rlprof, tmp_path):
    runs = make_epochs(tmp_path, target_return=1e6)
    texts = rlprof("compare", *runs, "--html", "page.html")[1] + rlprof("report", runs[0])[1]
    texts += Path("page.html").read_text("utf-8") + (runs[0] / "report.html").read_text("utf-8")
    assert ("1,000,000" in texts, "e+06" in texts) == (True, False)
