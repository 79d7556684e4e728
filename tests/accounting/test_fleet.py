"""Which runs wasted most: `usage --top`, from folders and from MLflow."""

import json
import shutil
from pathlib import Path

import pytest

from tests.made_runs import write_summary
from tests.planted import ROOT
from tests.report.runs import ns, store, window

VERL_LOG = ROOT / "examples/verl_logs/before.log"


def wrapped(name, hours, wrapper_pct, price=None, currency="EUR", **meta):
    """A run whose one finding is a wrapper that takes this share of it, after six minutes of warm-up."""
    ms = hours * 3.6e6 / 6
    phases = {"env_step": ms * (wrapper_pct + 2) / 100, "update": ms * (98 - wrapper_pct) / 100}
    layers = ns({"Slow": ms * wrapper_pct / 100, "Sim": ms * 0.02})
    cost = {} if price is None else {currency: price * hours / 6}
    windows = [window({"warmup": 360_000}, 0, warmup=True), *[window(phases, layer_ns=layers, cost=cost)] * 6]
    env = {"layers": ["Slow", "Sim"], "base_layers": ["Sim"], "n_envs": 1, "kind": "single"}
    return store(f"lab/{name}", windows, env=env, started_unix_ms=1000, **meta)


def usage(rlprof, *arguments):
    status, out, err = rlprof("usage", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def savings(result, key="recoverable_hours"):
    return [(row["name"], None if row[key] is None else round(row[key], 3)) for row in result["top"]]


def test_runs_are_ranked_by_what_their_best_finding_would_have_saved(rlprof):
    wrapped("short", 1, 80, price=10)
    write_summary(wrapped("long", 10, 50, price=1))
    wrapped("healthy", 20, 0, price=1)
    by_money = usage(rlprof, "lab", "--top", 2)
    assert savings(by_money, "recoverable_cost") == [("short", 8), ("long", 5)]
    assert (by_money["total"]["runs"], "mostly in Slow" in by_money["top"][0]["verdict"]) == (3, True)
    assert (
        " 1. short: 48.0 min of 66.0 min, 8.00 EUR\n    Bottleneck: env_step" in rlprof("usage", "lab", "--top", 1)[1]
    )

    wrapped("abroad", 2, 50, price=1000, currency="JPY")
    store("lab/empty", [])
    expected = [("long", 5), ("abroad", 1), ("short", 0.8), ("healthy", 0), ("empty", None)]
    assert savings(usage(rlprof, "lab", "--top", 9)) == expected


def test_a_summary_of_an_earlier_release_is_not_taken_for_no_waste(rlprof):
    path = wrapped("old", 10, 50) / "summary.json"
    write_summary(path.parent)
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if "recoverable" not in k}))
    assert savings(usage(rlprof, "lab", "--top", 1)) == [("old", 5)]


def test_a_trainers_log_beside_run_folders_is_ranked_too_and_counts_once(rlprof):
    wrapped("ours", 1, 80)
    shutil.copy(VERL_LOG, "lab/grpo.log")
    Path("lab/notes.log").write_text("nothing here\n")
    rows = {row["run"]: row for row in usage(rlprof, "lab", "--top", 9)["top"]}
    assert rows.keys() == {"lab/ours", "lab/grpo.log"}
    assert 0 < rows["lab/grpo.log"]["recoverable_hours"] < rows["lab/grpo.log"]["wall_hours"]
    assert rlprof("push", "lab/grpo.log", "--tracker", "tensorboard", "--log-dir", "lab")[0] == 0
    assert usage(rlprof, "lab")["total"]["runs"] == 2


def test_an_experiment_is_ranked_under_mlflows_names_without_a_download(rlprof, mlflow_client, monkeypatch):
    experiment = mlflow_client.create_experiment("lab")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "lab")
    for path in (wrapped("short", 1, 80, price=2, tags={"team": "a"}), wrapped("long", 10, 50, price=2)):
        assert rlprof("push", path, "--tracker", "mlflow")[0] == 0
    best, other = mlflow_client.search_runs(experiment, order_by=["metrics.`rlprof/run/recoverable_cost` DESC"])
    assert best.data.metrics["rlprof/run/recoverable_hours"] == pytest.approx(5)
    mlflow_client.update_run(best.info.run_id, name="brave-otter")
    mlflow_client.create_run(experiment, run_name="unprofiled")
    earlier = mlflow_client.create_run(experiment, run_name="earlier-release").info.run_id
    mlflow_client.log_metric(earlier, "rlprof/run/max_speedup", 2)
    mlflow_client.log_artifacts(earlier, str(wrapped("earlier", 4, 50, price=2)), "rlprof")
    for run in (best, other):
        shutil.rmtree(run.info.artifact_uri.removeprefix("file://"))

    result = usage(rlprof, "--experiment", "lab", "--by", "team")
    assert savings(result, "recoverable_cost") == [
        ("brave-otter", 10),
        ("earlier-release", 4),
        ("short", 1.6),
        ("unprofiled", None),
    ]
    assert (result["total"]["wall_hours"], result["total"]["cost"]) == (pytest.approx(15.3), {"EUR": pytest.approx(30)})
    assert [(group["value"], group["runs"]) for group in result["groups"]] == [("a", 1), (None, 2)]
    assert "slow_wrapper" in result["top"][0]["verdict"]
    assert savings(usage(rlprof, "--search", "tags.`rlprof/tag/team` = 'a'")) == [("short", 0.8)]
    assert usage(rlprof, "lab/short", "--search", "metrics.`rlprof/run/cost` > 0")["total"]["runs"] == 2
    assert "leave out 1 run" in rlprof("usage", "--experiment", "lab")[1]


def test_a_folder_goes_by_the_name_of_the_run_that_it_joined(rlprof, mlflow_client):
    import mlflow

    from rlprof_tracking import Profiler

    with mlflow.start_run(run_name="brave-otter"), Profiler(verbose=0):
        pass
    assert [row["name"] for row in usage(rlprof, "--top", 1)["top"]] == ["brave-otter"]
