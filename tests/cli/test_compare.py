import html
import json
import os
from pathlib import Path

import pytest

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
    assert lines[-1].endswith("The largest change is env_step, +0.250 ms per env step.")


@pytest.mark.parametrize(("limit", "status"), [(0, 1), (19.9, 1), (20, 0)])
def test_a_slower_run_fails_the_check_and_the_results_are_still_written(rlprof, limit, status):
    result = rlprof("compare", "base", "slow", "--fail-slower-pct", limit, "--json", "--html", "out/page.html")
    assert result[0] == status
    assert json.loads(result[1])["passed"] is not bool(status)
    assert ("slow is 20.0 % slower than base" in result[2]) is bool(status)
    assert "slow runs at 0.80x the speed of base" in Path("out/page.html").read_text("utf-8")


def test_a_faster_run_passes(rlprof):
    assert rlprof("compare", "slow", "base", "--fail-slower-pct", 0)[0] == 0


def test_runs_with_one_name_go_by_their_paths(rlprof):
    store("other/base", [window()])
    runs = json.loads(rlprof("compare", "./base", "other/base", "./slow", "--json")[1])["runs"]
    assert [run["name"] for run in runs] == ["./base", "other/base", "slow"]


def test_an_empty_run_is_shown_without_figures(rlprof):
    status, out, _ = rlprof("compare", store("empty", []), "base", "--html", "page.html")
    assert status == 0
    assert "base cannot be compared with empty." in out
    assert "empty has no env steps" in Path("page.html").read_text("utf-8")


def test_names_stay_text(rlprof):
    store("odd", [window({MARKUP: 1000}, layer_ns={MARKUP: 5})], name=MARKUP, settings={MARKUP: MARKUP})
    _, out, err = rlprof("compare", "base", "odd", "--html", "page.html")
    page = Path("page.html").read_text("utf-8")
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert shown in out
    assert shown in html.unescape(page)
    assert "\x1b" not in out + err + page
    assert "<script" not in page
    assert "<img" not in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["base"], "required"),
        (["base", "missing"], "missing does not exist"),
        (["base", "slow", "--fail-slower-pct", "nan"], "--fail-slower-pct"),
        (["base", "slow", "--fail-slower-pct=-1"], "--fail-slower-pct"),
        (["base", "slow", "--html", "base"], "base"),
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
