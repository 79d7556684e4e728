"""The pages under a mouse, a finger and a keyboard, in headless Chromium."""

import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from rlprof_tracking import Profiler
from rlprof_tracking.records.timeline import Interval, Timeline
from rlprof_tracking.records.trails import Trail
from rlprof_tracking.report.html import render_report
from rlprof_tracking.report.page import phase_colours
from rlprof_tracking.trackers import TensorBoardTracker
from tests.made_runs import learning, make_run
from tests.report.board import tensorboard
from tests.report.runs import MS, ns, run_of, store, window
from tests.report.test_browser import browser, expect, open_page, pytestmark, sticks_out  # noqa: F401
from tests.report.test_live_browser import tab_of

LONG_FILE = "a_file_with_a_very_long_name_that_fits_in_no_narrow_box.py"


def trail(phase, function, file, line, source):
    return Trail(phase, "", (), file, line, function, source, is_own=True, calls=(), waiting=False)


def sampled_window():
    trails = (
        (trail("env_step", "step", "env.py", 12, "scan(table)"), 590 * MS),
        (trail("env_step", "tiny_helper", "env.py", 99, "rare()"), 5 * MS),
        (trail("update", "learn", "agent.py", 40, "loss.backward()"), 330 * MS),
        (trail("update", "scan_batch", LONG_FILE, 1234, "copy()"), 70 * MS),
    )
    return window(trails=trails, layer_ns=ns({"Slow": 590, "Sim": 10}))


def show(page, run):
    page.set_content(render_report(run.summary(), run.meta, run.history, run.timeline))
    return page


def box(page, text):
    return page.locator(".flames b").filter(has_text=re.compile(f"^{re.escape(text)}$"))


def width_pct(page, text):
    return round(100 * box(page, text).bounding_box()["width"] / page.locator(".flames").bounding_box()["width"])


@pytest.mark.parametrize("way", ["click", "tap"])
def test_the_flame_graph_zooms_and_goes_back(open_page, way):  # noqa: F811
    page = show(open_page(800, has_touch=way == "tap"), run_of([sampled_window()]))
    line, number = box(page, f"{LONG_FILE}:1234"), page.locator(".flames em", has_text=":1234")
    assert (
        number.bounding_box()["x"] + number.bounding_box()["width"]
        <= line.bounding_box()["x"] + line.bounding_box()["width"]
    )
    for text in ("update", "scan_batch"):
        getattr(box(page, text), way)()
    assert (width_pct(page, "scan_batch"), box(page, "learn").is_visible()) == (100, False)
    expect(page.locator(".readout")).to_have_text(re.compile(r"scan_batch \(7.0\s%\)"))
    page.screenshot(path="zoomed.png")
    getattr(page.get_by_role("button", name="Back", exact=True), way)()
    assert (width_pct(page, "learn"), box(page, "env_step").is_visible()) == (pytest.approx(82.5, abs=1), False)
    getattr(page.get_by_role("button", name="Show all"), way)()
    assert width_pct(page, "learn") == 33


def test_the_flame_graph_is_searched_and_walked_by_key(open_page):  # noqa: F811
    page = show(open_page(800), run_of([sampled_window()]))
    page.get_by_role("searchbox").fill("SCAN")
    expect(page.locator(".controls output")).to_have_text("2 found, 66.0 % of the time")
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert width_pct(page, "tiny_helper") == 100
    page.keyboard.press("Escape")
    assert width_pct(page, "step") == 59


def test_without_scripts_the_boxes_are_a_list_and_no_dead_button_shows(open_page):  # noqa: F811
    page = show(open_page(380, java_script_enabled=False), run_of([sampled_window()]))
    expect(page.locator(".controls")).to_be_hidden()
    page.get_by_text("The widest boxes as a list").click()
    expect(page.locator(".outline code", has_text=f"{LONG_FILE}:1234: copy()")).to_be_visible()
    assert not sticks_out(page)


def test_what_a_hover_shows_is_reached_by_key_and_by_touch(open_page):  # noqa: F811
    timeline = Timeline(
        [Interval(0, 1, "update", None), Interval(1, 7, "env_step", None), Interval(7, 9, "update", None)]
    )
    page = show(open_page(400, has_touch=True), run_of([sampled_window()] * 3, timeline))
    readout, lane = page.locator(".readout"), page.locator("svg[data-name=update]")
    lane.locator("rect").first.focus()
    page.keyboard.press("ArrowRight")
    expect(readout).to_have_text(re.compile(r"update: 2.00\sms"))
    lane.tap(position={"x": lane.bounding_box()["width"] * 0.3, "y": 5})  # beside the first mark
    expect(readout).to_have_text(re.compile(r"update: 1.00\sms"))
    page.locator(".shares").tap(position={"x": 20, "y": 5})
    expect(readout).to_have_text("update")
    hovers = "[title], svg :has(> title)"
    assert page.locator(hovers).evaluate_all("marks => marks.every(mark => mark.hasAttribute('tabindex'))")


def test_a_finding_shows_code_as_code(open_page):  # noqa: F811
    page = show(open_page(), run_of([replace(sampled_window(), layer_ns={})] * 6))
    expect(page.locator("#findings p code").first).to_have_text("scan(table)")
    assert "`" not in page.locator("main").inner_text()


def test_no_two_phases_share_a_colour():
    colours = phase_colours(["generation", "reward", "rollout", "other", *map(str, range(80))])
    assert len(set(colours.values())) == 84


@pytest.mark.parametrize("width", [240, 320, 640])
def test_tick_labels_keep_apart_and_curves_that_coincide_both_show(open_page, rlprof, tmp_path, width):  # noqa: F811
    runs = [make_run(tmp_path / name, learning(18, 3e-1, price=0.003)) for name in ("one", "other")]
    assert rlprof("compare", *runs, "--html", "page.html")[0] == 0
    page = open_page(width)
    for path in ("page.html", runs[0] / "report.html"):
        rlprof("report", runs[0])
        page.goto(Path(path).resolve().as_uri())
        for axis in page.locator(".axis").all():
            labels = [label.bounding_box() for label in axis.locator("span:visible").all()]
            assert len(labels) >= 2
            assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(labels))
        if path == "page.html":
            page.screenshot(path="curves.png", full_page=True)
            lower, upper = page.locator(".curves svg").first.locator("path[stroke]").all()
            assert lower.get_attribute("d") == upper.get_attribute("d")
            expect(upper).not_to_have_css("stroke-dasharray", "none")


def job():
    """Four runners that never wait, a learner that waits for them 70 % of its time, and a simulator of their own."""
    runner = window({"env_step": 3600, "inference": 400}, phase_calls={"env_step": 1000}, updates=0)
    learner = window({"wait": 700, "update": 300}, 0, phase_calls={"update": 1})
    roles = {
        "env_runner": replace(runner, peaks={"processes": 4, "threads": 4}),
        "learner": replace(learner, peaks={"processes": 1, "threads": 1}),
    }
    return window({"wait": 1000}, roles=roles, peaks={"members": 5}, updates=1)


@pytest.mark.parametrize("width", [1000, 380])
def test_the_sections_of_roles_and_of_env_workers(open_page, width):  # noqa: F811
    page = show(open_page(width, java_script_enabled=False), run_of([job()] * 3, framework="loop"))
    page.screenshot(path="roles.png", full_page=True)
    expect(page.locator(".waits .holder")).to_contain_text("env_runner × 4")
    arrows = page.locator(".waits title").all_text_contents()
    assert "learner waits 70\xa0% of its time, most likely for env_runner" in arrows
    assert not [arrow for arrow in arrows if arrow.startswith("env_runner")]
    page.get_by_text("Phase shares in figures").click()
    expect(page.locator("#roles details")).to_contain_text(re.compile(r"env_runner: env_step: 90.0\s%"))
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    workers = {"worker_ns": ns({"0": 100, "1": 580}), "worker_steps": {"0": 100, "1": 100}}
    show(page, run_of([window(layer_ns=ns({"Vec": 600}), **workers)], env={"n_envs": 2, "kind": "subprocess"}))
    page.screenshot(path="workers.png", full_page=True)
    expect(page.locator("#workers tbody tr").first).to_contain_text(re.compile(r"1\s*5.80"))
    assert not sticks_out(page)


def test_the_median_step_of_a_pool_is_said_to_be_a_workers():
    workers = {"worker_ns": ns({"0": 100}), "worker_steps": {"0": 100}, "step_hist": {"80": 100}}
    run = run_of([window(layer_ns=ns({"Vec": 600}), **workers)], env={"n_envs": 2, "kind": "subprocess"})
    assert "A worker&#39;s median step" in render_report(run.summary(), run.meta, run.history, run.timeline)


def test_the_section_of_ranks_fits_a_phone(open_page):  # noqa: F811
    ranks = [window({"inference": 600, "update": 400}, 123_456, rank=rank) for rank in range(2)]
    page = show(open_page(380), run_of(ranks, world_size=2))
    page.screenshot(path="ranks.png", full_page=True)
    expect(page.locator("#verdict")).to_contain_text("2.0 of 4 cores are in use")
    assert not sticks_out(page)


def test_a_trackers_description_has_the_roles(rlprof, mlflow_client):
    assert rlprof("push", store("job", [job()] * 3, framework="loop"), "--tracker", "mlflow")[0] == 0
    (run,) = mlflow_client.search_runs("0")
    assert "Role env_runner: 4 processes, holds the job" in run.data.tags["mlflow.note.content"]
    assert "learner: 1 process" in run.data.tags["rlprof/run/roles"]


def test_the_tab_lists_each_run_once_compares_those_ticked_and_keeps_the_readers_place(open_page, clock):  # noqa: F811
    long_name = "killed-" + "early" * 30
    with SummaryWriter("elsewhere") as writer:
        for name, tracker, ms in (("joined", writer, 1000), ("own", TensorBoardTracker(), 2000)):
            with Profiler(trackers=tracker, run_name=name, interval_s=1, verbose=0) as prof:
                prof.step(10)
                clock.spend("", ms)
                clock.window(prof)
    store(f"rlprof_runs/{long_name}", [], status="running")
    sampled = store("rlprof_runs/sampled", [sampled_window()], tags={"team": "a"})
    page = open_page(700)
    tab, report = tab_of(page)
    with tensorboard("--logdir", "rlprof_runs", runs=1) as url:
        page.goto(f"{url}/#rlprof")
        expected = [
            "joined (finished)",
            f"{long_name} (interrupted)",
            "own/tensorboard (finished)",
            "sampled (finished)",
        ]
        expect(tab.locator("option")).to_have_text(expected)
        tab.get_by_label("Run", exact=True).select_option(long_name)
        expect(report.locator("#verdict")).to_contain_text("Nothing has been measured")
        assert tab.locator("nav").evaluate("bar => bar.scrollWidth <= bar.clientWidth && bar.clientHeight < 60")

        tab.get_by_label("Run", exact=True).select_option("sampled")
        report.get_by_text("Tags", exact=True).click()
        box(report, "update").click()
        expect(box(report, "env_step")).to_be_hidden()
        with (sampled / "windows.jsonl").open("r+") as file:
            file.write(file.read())
        tab.get_by_role("button", name="Refresh").click()
        expect(report.locator("#verdict")).to_contain_text("2,000")
        expect(report.get_by_text("team", exact=True)).to_be_visible()
        expect(box(report, "env_step")).to_be_hidden()

        tab.locator("summary").click()
        for name in ("own/tensorboard", "joined"):
            tab.get_by_role("checkbox", name=name).click()
            expect(tab.get_by_role("checkbox", name=name)).to_be_checked()
        expect(report.locator("#verdict")).to_contain_text("joined looks faster than own (2.00x")
        page.screenshot(path="tab.png")
        page.reload()
        expect(report.locator("h1")).to_have_text("own vs joined")
