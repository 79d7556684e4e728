"""A run that is going, is killed and is resumed, as Chromium shows it in MLflow and TensorBoard."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from rlprof_tracking import Profiler
from rlprof_tracking.report.html import render_report
from tests.planted import python_env
from tests.report.board import tensorboard
from tests.report.runs import MS, gpu_window, run_of
from tests.report.test_browser import browser, expect, mlflow_id, open_page, pytestmark, sticks_out  # noqa: F401
from tests.servers import wait_until

# Each line that it reads is so many seconds of training, on an injected clock.
JOB = """
import sys
from rlprof_tracking import Profiler
from rlprof_tracking.live.hooks import Hooks
from tests.planted import FakeClock, PlantedEnv, Slow

clock = FakeClock()
Hooks.clock = clock.as_clock()
with Profiler(trackers=["mlflow", "tensorboard"], run_name="watched", interval_s=1, verbose=0) as prof:
    env = prof.watch_env(Slow(PlantedEnv(clock, length=10**6), 90))
    env.reset()
    for line in sys.stdin:
        for _ in range(10 * int(line)):
            env.step(0)
            with prof.phase("update"):
                clock.spend("", 10)
            clock.window(prof)
        clock.window(prof)
        print(flush=True)
"""


@contextlib.contextmanager
def job(uri):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", JOB], env=python_env(MLFLOW_TRACKING_URI=uri), **pipes) as process:

        def train(seconds):
            process.stdin.write(b"%d\n" % seconds)
            assert process.stdout.readline()

        try:
            yield process, train
        finally:
            process.kill()


def tab_of(page):
    tab = page.frame_locator("iframe[src*='name=rlprof']")
    return tab, tab.frame_locator("iframe")


def test_a_run_is_watched_while_it_goes_is_killed_and_is_resumed(open_page, mlflow_server):  # noqa: F811
    client, run_dir = MlflowClient(mlflow_server.uri), Path("rlprof_runs/watched")
    in_mlflow, in_board = open_page(1500), open_page()
    tab, report = tab_of(in_board)

    def mlflow_shows(status, steps):
        def has_arrived():
            stored = mlflow_server.folder / "artifacts/0" / mlflow_id(run_dir) / "artifacts/rlprof/summary.json"
            return stored.exists() and re.search(rf'(?s)"{status}".*"env_steps": {steps},', stored.read_text())

        wait_until(lambda: mlflow_id(run_dir) and has_arrived(), f"a report that says {status}")
        address = f"{mlflow_server.uri}/#/experiments/0/runs/{mlflow_id(run_dir)}"
        in_mlflow.goto("about:blank")
        in_mlflow.goto(address)
        heading = "rlprof (running as of " if status == "running" else f"rlprof ({status}):"
        expect(in_mlflow.get_by_text(heading)).to_contain_text("env_step")
        expect(in_mlflow.locator("p", has_text="slow_wrapper (Slow")).to_be_visible()
        expect(in_mlflow.get_by_role("link", name="rlprof/").first).to_contain_text("rlprof/run/")
        in_mlflow.screenshot(path=f"mlflow-{status}.png")
        in_mlflow.goto(f"{address}/artifacts/rlprof/report.html")
        expect(in_mlflow.frame_locator("iframe").locator("h1")).to_have_text(f"watched {status}")

    def board_shows(status, steps):
        tab.get_by_role("button", name="Refresh").click()
        expect(report.locator("h1")).to_have_text(f"watched {status}")
        expect(report.locator("#verdict")).to_contain_text(re.compile(rf"Env steps\s*{steps}\s"))
        expect(report.locator("#findings")).to_contain_text("Slow slow_wrapper")
        in_board.screenshot(path=f"tensorboard-{status}.png")

    with contextlib.ExitStack() as stack:
        process, train = stack.enter_context(job(mlflow_server.uri))
        train(15)
        in_board.goto(stack.enter_context(tensorboard("--logdir", "rlprof_runs", runs=2)))
        in_board.get_by_role("tab", name="rlprof").click()
        board_shows("running", r"(9\d|10\d)")
        mlflow_shows("running", r"(9\d|10\d)")

        report.locator("#compute").scroll_into_view_if_needed()
        train(5)  # too short for another refresh
        process.kill()
        process.wait()
        board_shows("interrupted", r"(19\d|200)")
        expect(report.locator("#compute")).to_be_in_viewport()
        mlflow_shows("running", r"(9\d|10\d)")  # the last refresh

        with job(mlflow_server.uri) as (process, train):
            train(10)
            process.stdin.close()
            assert process.wait() == 0
        board_shows("finished", r"(29\d|300)")
        mlflow_shows("finished", r"\d+")

        with job(mlflow_server.uri) as (process, train):
            train(0)
            board_shows("running", r"(29\d|300)")
            mlflow_shows("running", r"\d+")
            assert client.get_run(mlflow_id(run_dir)).info.status == "RUNNING"


def test_the_tab_keeps_its_run_and_hparams_sorts_ours_beside_the_users(open_page, clock):  # noqa: F811
    for name, cores in (("busy", 1.8), ("lazy", 0.2), ("newest", 1.0)):
        with Profiler(trackers="tensorboard", log_dir="logs", run_name=name, verbose=0) as prof:
            with prof.phase("update"):
                clock.spend("", 1000, cores)
            prof.step(10)
    with SummaryWriter("logs/mine") as writer:
        writer.file_writer.add_summary(hparams_pb({"seed": 1, "tau": 0.5, "v_max": 3, "width": 64}))
        writer.add_scalar("my_reward", 3)
    page = open_page(1600)
    tab, report = tab_of(page)
    with tensorboard("--logdir", "logs", runs=7) as url:
        page.goto(url)
        page.get_by_role("tab", name="rlprof").click()
        expect(report.locator("h1")).to_contain_text("newest")
        for name in ("busy", "lazy"):
            tab.get_by_label("Run").select_option(f"{name}/tensorboard")
            expect(report.locator("h1")).to_contain_text(name)
        link = page.url
        page.go_back()
        expect(report.locator("h1")).to_contain_text("busy")
        page.reload()
        expect(report.locator("h1")).to_contain_text("busy")

        page.get_by_role("tab", name="hparams").click()
        table = page.locator("tf-hparams-table-view")
        for column in ("seed", "width", "my_reward", "rlprof/run/idle_fraction_pct", "rlprof/run/steps_per_s"):
            expect(table).to_contain_text(column)
        page.locator("tf-hparams-query-pane").get_by_label("Sort by").first.click()
        page.get_by_role("option", name="rlprof/run/idle_fraction_pct").click()
        page.locator("tf-hparams-query-pane").get_by_label("Direction").first.click()
        page.get_by_role("option", name="Ascending").click()
        expect(table).to_contain_text(re.compile("busy.*newest.*lazy", re.DOTALL))
        page.screenshot(path="hparams.png")
        page.get_by_role("tab", name="rlprof").click()
        expect(report.locator("h1")).to_contain_text("busy")
        page.reload()
        expect(report.locator("h1")).to_contain_text("busy")

        colleague = open_page()
        colleague.goto(link)
        expect(tab_of(colleague)[1].locator("h1")).to_contain_text("lazy")
        colleague.goto(link.replace("lazy", "gone"))
        expect(tab_of(colleague)[0].get_by_role("status")).to_contain_text("no report of gone/tensorboard")


@pytest.mark.parametrize("width", [1000, 380])
def test_the_sections_of_a_gpu_and_of_many_ranks(open_page, width):  # noqa: F811
    trace = {"wall/update": 400 * MS, "during/update": 300 * MS, "launched/update": 320 * MS}
    windows = [gpu_window({"data_wait": 100, "update": 900}, 80, gpu_trace=trace)]
    windows += [gpu_window({"data_wait": 100, "update": 900}, 80, rank=rank) for rank in range(1, 63)]
    windows += [gpu_window({"data_wait": 700, "update": 300}, 16, rank=63)]
    run = run_of(windows, device="cuda:0", world_size=64, gpus=[{"name": "H100"}] * 64)
    page = open_page(width, java_script_enabled=False)
    page.set_content(render_report(run.summary(), run.meta, run.history, run.timeline))
    page.screenshot(path="ranks.png", full_page=True)
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"GPU is idle 21\s%"))
    expect(page.locator("#phases")).to_contain_text("GPU use")
    expect(page.locator("#trace tr", has_text="update")).to_contain_text(re.compile(r"400\sms\s*300\sms\s*320\sms"))
    straggler = page.locator("#ranks tr", has_text="data_wait")
    expect(straggler).to_contain_text(re.compile("63.*84", re.DOTALL))
    expect(page.locator("#ranks")).to_contain_text("32 more typical ranks")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert width < 1000 or not sticks_out(page)
