"""The examples with which the pages on a lab and on comparing begin."""

import re
import shlex
from pathlib import Path

from rlprof_tracking import Profiler
from tests.made_runs import learning, make_run
from tests.planted import ROOT


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)[1]


def outputs(rlprof, page):
    results = [rlprof(*shlex.split(line)[1:]) for line in first_block(page, "sh").splitlines()]
    assert [(status, err) for status, _, err in results] == [(0, "")] * len(results)
    return [out for _, out, _ in results]


def test_a_labs_file_sends_a_plain_profiler_to_its_experiment(rlprof, mlflow_client, monkeypatch):
    Path("lab.toml").write_text(first_block("lab.md", "toml"))
    monkeypatch.setenv("RLPROF_CONFIG", "lab.toml")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "lab")
    with Profiler(run_name="plain") as prof:
        prof.step()
    doctor, usage = outputs(rlprof, "lab.md")
    assert re.search(r"currency +EUR +/", doctor)
    assert ("cost EUR" in usage, " 1. plain:" in usage) == (True, True)


def test_the_comparisons(rlprof):
    for started, (name, epochs, rate) in enumerate([("before", 10, 500), ("after", 1, 2000)]):
        make_run(
            Path("rlprof_runs", name), learning(rate, 4000), settings={"n_epochs": epochs}, started_unix_ms=started
        )
    plain, by_epochs, by_cpu = outputs(rlprof, "comparing.md")
    assert "after is faster than before (4.00x" in plain
    assert "n_epochs=1 seems to reach a return of 100 cheaper" in by_epochs
    assert "By CPU time, after is faster" in by_cpu
