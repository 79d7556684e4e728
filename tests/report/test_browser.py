"""The pages in headless Chromium. Each test leaves its screenshots in its temporary folder."""

import json
import re
import shutil
import time
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import gymnasium as gym
import pytest

from rlprof_tracking import Profiler
from rlprof_tracking.report.html import render_report
from rlprof_tracking.trackers import MlflowTracker
from tests.made_runs import learning, make_run
from tests.report.board import tensorboard
from tests.report.runs import MARKUP, crowded_run

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")

expect = playwright.expect
PATIENCE_MS = 90_000
FLAGS = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip


class Sluggish(gym.Wrapper):
    def step(self, action):
        time.sleep(0.004)
        return self.env.step(action)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    contexts = []

    def is_outside(url):
        return urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname != "127.0.0.1"

    def open_page(width=1280, **options):
        context = browser.new_context(viewport={"width": width, "height": 900}, service_workers="block", **options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        context.route(is_outside, lambda route: route.abort())
        return context.new_page()

    yield open_page
    for context in contexts:
        context.close()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, mlflow_server):
    """The folder of two real runs, `wrapped` and `bare`, that also went to MLflow and TensorBoard."""
    folder = tmp_path_factory.mktemp("runs")
    for name, env in (("wrapped", Sluggish(gym.make("CartPole-v1"))), ("bare", gym.make("CartPole-v1"))):
        trackers = [MlflowTracker(tracking_uri=mlflow_server.uri, experiment="browser"), "tensorboard"]
        with Profiler(trackers=trackers, log_dir=folder, run_name=name, interval_s=0.2, device="cpu") as profiler:
            profiler.watch_env(env).reset(seed=0)
            for step in range(300):
                if any(env.step(step % 2)[2:4]):
                    env.reset()
                with profiler.phase("update"):
                    time.sleep(0.001)
    return folder


def sticks_out(page):
    return page.evaluate("[...document.querySelectorAll('html, .scroll')].some(e => e.scrollWidth > e.clientWidth)")


def brightness(locator, name):
    return int(locator.evaluate("(element, name) => getComputedStyle(element)[name].match(/\\d+/)[0]", name))


@pytest.mark.parametrize(("scheme", "width"), [("light", 1000), ("dark", 1000), ("light", 380)])
def test_the_report_reads_without_scripts_or_network(open_page, runs, scheme, width):
    page, requests = open_page(width, color_scheme=scheme, java_script_enabled=False), []
    page.on("request", lambda request: requests.append(request.url))
    address = (runs / "wrapped" / "report.html").as_uri()
    page.goto(address)
    page.screenshot(path="report.png", full_page=True)
    expect(page.locator("#verdict")).to_be_in_viewport()
    expect(page.locator("#findings")).to_contain_text("Sluggish slow_wrapper")
    assert page.locator(".shares path").first.bounding_box()["width"] > width / 2
    assert page.locator("#timeline rect").count() > 1
    assert requests == [address]
    assert not sticks_out(page)
    paper, ink = (brightness(page.locator("body"), name) for name in ("backgroundColor", "color"))
    assert (paper - ink if scheme == "light" else ink - paper) > 150


def test_long_names_with_markup_stay_text_and_fit_a_narrow_frame(open_page):
    run = crowded_run(lambda kind, index: f"{'W' * 30}{index}{MARKUP.replace('/', '')}", 8, 3, 3, 2, 4)
    page = open_page(420)
    page.set_content(render_report(run.summary(), run.meta, run.history, run.timeline))
    expect(page.locator("h1")).to_contain_text("<img src=x>")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_the_comparison_of_a_folder_with_an_mlflow_run(open_page, runs, mlflow_server, rlprof):
    flags = ["--tracking-uri", mlflow_server.uri, "--html", "comparison.html"]
    assert rlprof("compare", runs / "wrapped", f"mlflow:{mlflow_id(runs / 'bare')}", *flags)[0] == 0
    page = open_page(1000, java_script_enabled=False)
    page.goto(Path("comparison.html").resolve().as_uri())
    page.screenshot(path="comparison.png", full_page=True)
    expect(page.locator("#verdict")).to_contain_text("faster than wrapped")
    expect(page.locator("#layers")).to_contain_text("Sluggish")
    assert not sticks_out(page)


@pytest.mark.parametrize(("settings", "width"), [(3, 390), (30, 390), (10, 800)])
def test_thirty_runs_with_long_names_fit_the_page_and_keep_apart(open_page, rlprof, tmp_path, settings, width):
    runs = []
    for index in range(30):
        setting, seed = index % settings, index // settings
        name = f"{'shared_start_' * 4}variant{setting}{'_shared_end' * 5}-seed{seed}"
        windows = learning(123_456 + 999 * setting + seed, 3000 + 400 * index, price=2.5, gpus=1)
        runs.append(make_run(tmp_path / name, windows, 1, settings={"seed": seed}))
    assert rlprof("compare", *runs, "--target-return", 100, "--html", "page.html")[0] == 0
    page = open_page(width)
    page.goto(Path("page.html").resolve().as_uri())
    page.screenshot(path="groups.png", full_page=True)
    assert not sticks_out(page)
    assert page.evaluate("[...document.querySelectorAll('td')].every(e => e.scrollWidth <= e.clientWidth + 1)")
    labels = page.locator("#speed td.name").all_inner_texts()
    assert [f"variant{index}" in label for index, label in enumerate(labels)] == [True] * settings
    assert page.locator(".curves path[stroke]").count() == (60 if settings == 3 else 30)


def test_long_phase_names_can_be_told_apart_in_the_timeline(open_page):
    run = crowded_run(lambda kind, index: f"{'rollout/' * 8}{kind}{index}{'/collect' * 7}", 4, 1, 1, 1, 2)
    page = open_page(390)
    page.set_content(render_report(run.summary(), run.meta, run.history, run.timeline))
    lanes = page.locator(".lanes > span")
    assert {re.search(r"phase\d", text)[0] for text in lanes.all_inner_texts()} == {f"phase{i}" for i in range(4)}
    assert lanes.evaluate_all("spans => spans.every(e => e.scrollWidth <= e.clientWidth + 1)")


def mlflow_id(folder):
    return json.loads((folder / "run.json").read_text())["trackers"]["mlflow"]["run_id"]


def test_mlflow_compares_two_runs_and_shows_the_report(open_page, runs, mlflow_server):
    from mlflow import MlflowClient

    experiment = MlflowClient(mlflow_server.uri).get_experiment_by_name("browser").experiment_id
    query = {
        "runs": json.dumps([mlflow_id(runs / name) for name in ("wrapped", "bare")]),
        "experiments": json.dumps([experiment]),
    }
    page = open_page(1600)
    page.goto(f"{mlflow_server.uri}/#/compare-runs?{urlencode(query)}")
    expect(page.get_by_role("row").filter(has_text="rlprof/run/bottleneck_wrapper")).to_contain_text("Sluggish")
    expect(page.get_by_role("link", name="rlprof/idle_fraction_pct")).to_be_visible()
    page.screenshot(path="mlflow-comparison.png")
    # The comparison lists no artifact that lies in a folder, so the report is reached through its run.
    page.get_by_role("link", name=mlflow_id(runs / "wrapped")).click()
    name = page.get_by_text("rlprof/verdict", exact=True).first
    expect(name).to_be_visible()
    assert name.evaluate("element => element.scrollWidth <= element.clientWidth")
    page.screenshot(path="mlflow-run.png")
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("rlprof", exact=True).first.click()
    page.get_by_text("report.html", exact=True).click()
    expect(page.frame_locator("iframe").locator("#findings")).to_contain_text("Sluggish")
    page.screenshot(path="mlflow-report.png")


def test_the_tensorboard_tab_shows_the_chosen_run_in_tensorboards_theme(open_page, runs):
    with tensorboard("--logdir", str(runs), runs=2) as url:
        page = open_page(color_scheme="null")  # an emulated scheme would override that of the frames
        page.goto(url)
        page.get_by_role("tab", name="rlprof").click()
        tab = page.frame_locator("iframe[src*='name=rlprof']")
        report = tab.frame_locator("iframe")
        expect(report.locator("h1")).to_contain_text("bare")  # the newest
        tab.get_by_label("Run").select_option("wrapped/tensorboard")
        expect(report.locator("#findings")).to_contain_text("Sluggish")
        page.screenshot(path="tensorboard.png")
        expect(report.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
        page.get_by_role("button", name="theme").click()
        page.get_by_role("menuitem", name="Dark").click()
        expect(report.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")
        page.screenshot(path="tensorboard-dark.png")
