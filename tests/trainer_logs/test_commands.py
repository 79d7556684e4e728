"""Every command that takes a run takes a log."""

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

from rlprof_tracking import load_run
from tests.planted import ROOT
from tests.trainer_logs.logs import VERL_SECONDS, json_lines, seconds_of, verl_log

GPU_HOURS = 8 * 800 / 3600
PAGE = (ROOT / "docs/unprofiled.md").read_text()


def test_report_gives_the_verdict_the_cost_and_the_switch(rlprof):
    status, output, _ = rlprof("report", verl_log(), "--html", "pages/verl.html")
    assert status == 0
    for text in (output, Path("pages/verl.html").read_text().replace("\xa0", " ")):
        assert all(part in text for part in ("eval, 50 % of the time", "0.889 GPU hours", "trainer.test_freq"))


def test_reading_leaves_nothing_behind(rlprof, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("scratch").absolute()))
    assert rlprof("report", verl_log())[0] == 0
    assert sorted(map(str, Path().rglob("*"))) == ["scratch", "verl.log"]


def test_compare_names_the_phase_that_differs(rlprof):
    verl_log("logs/slow.log", gen=120.0)
    verl_log("logs/fast.log")
    Path("logs/install.log").write_text("no timers here\n")
    verdict = json.loads(rlprof("compare", "logs", "--json")[1])["verdict"]
    assert "slow spends 60.0 s more per update in generation" in verdict


def test_compare_names_it_also_when_another_phase_makes_up_for_it(rlprof):
    for name, gen, update in (("a", 60, 30), ("b", 20, 69)):
        timers = {"timing_s/gen": gen, "timing_s/update_actor": update, "timing_s/step": 90}
        json_lines([(step, timers) for step in range(1, 21)], f"{name}.jsonl")
    verdict = json.loads(rlprof("compare", "a.jsonl", "b.jsonl", "--json")[1])["verdict"]
    assert "do not differ in speed" in verdict
    assert verdict.endswith("though a spends 40.0 s more per update in generation.")


def test_check(rlprof):
    assert rlprof("check", verl_log(), "--rule", "time_fraction_pct/eval > 49")[0] == 1
    assert rlprof("check", verl_log(), "--rule", "time_fraction_pct/eval > 51")[0] == 0


def test_usage_adds_up_logs_and_says_which_have_no_gpu_count(rlprof):
    verl_log("logs/a/output.log")
    verl_log("logs/b/output.log")
    other = json_lines([(1, {"Perf/collection_time": 3, "Perf/learning_time": 1})])
    total = json.loads(rlprof("usage", "logs", other, "--json")[1])["total"]
    assert (total["runs"], total["gpu_hours"]) == (3, pytest.approx(2 * GPU_HOURS))
    assert "leave out 1 run with no GPU count" in rlprof("usage", "logs", other, "--markdown")[1]


def test_runs_of_one_name_can_be_told_apart_in_the_ranking(rlprof):
    verl_log("logs/a/grpo.log")
    verl_log("logs/b/grpo.log", gen=61.0)
    ranking = rlprof("usage", "logs", "--top", 2)[1]
    assert "(logs/a/grpo.log)" in ranking
    assert "(logs/b/grpo.log)" in ranking


@pytest.mark.parametrize(("size", "steps"), [(["--steps", 400], 400), (["--target-return", 0.4], 4)])
def test_plan_counts_in_the_trainers_steps(rlprof, size, steps):
    plan = json.loads(rlprof("plan", verl_log(), *size, "--margin", 1, 1, "--json")[1])
    assert plan["gpu_hours"]["low"] == pytest.approx(GPU_HOURS * steps / 4)


def test_analyze(rlprof):
    assert seconds_of(json.loads(rlprof("analyze", verl_log(), "--json")[1])) == VERL_SECONDS


def test_the_docs_first_example(rlprof):
    shutil.copytree(ROOT / "examples/verl_logs", "examples/verl_logs")
    commands, shown = re.findall(r"```\w*\n(.*?)```", PAGE, re.DOTALL)[:2]
    output = "".join(rlprof(*shlex.split(command)[1:])[1] for command in commands.splitlines())
    for line in shown.splitlines():
        assert line.removesuffix(" ...") in output


def test_the_docs_table_for_another_trainer():
    Path("mine.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    row = {"time/step": 50, "time/sample": 30, "time/score": 8, "time/learn": 15, "time/test": 70, "world_size": 4}
    summary = load_run(json_lines([(1, row)]), trainer="mine.toml").summary()
    assert seconds_of(summary) == {"generation": 22, "reward": 8, "update": 15, "eval": 70, "other": 5}
    assert summary["compute"]["gpu_hours"] == pytest.approx(4 * 120 / 3600)
    assert "test.every" in summary["verdict"]
