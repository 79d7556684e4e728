import re
from html.parser import HTMLParser

import pytest

from rlprof_tracking.analysis.gpu_fit import fit_phases
from rlprof_tracking.records.timeline import Interval, Timeline
from rlprof_tracking.report.html import render_report
from tests.report.runs import MARKUP, MS, crowded_run, gpu_window, ns, run_of, store, window


class Page(HTMLParser):
    """A page's elements, and each section's text and table rows."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.rows, self._section, self._in_cell = [], {"": ""}, {}, "", False
        self.feed(html)
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "script":
            self._section = tag
            self.text[tag] = ""
        elif tag == "section":
            self._section = dict(attrs)["id"]
            self.text[self._section], self.rows[self._section] = "", []
        elif tag == "tr":
            self.rows[self._section].append([])
        elif tag in ("td", "th"):
            self.rows[self._section][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text[self._section] += f" {data}"
        if self._in_cell:
            row = self.rows[self._section][-1]
            row[-1] = " ".join(f"{row[-1]} {data}".split())

    def find(self, tag, having):
        return [attrs for name, attrs in self.elements if name == tag and having in attrs]


def html_of(run, summary=None):
    return render_report(summary or run.summary(), run.meta, run.history, run.timeline)


def page_of(*args, **kwargs):
    return Page(html_of(run_of(*args, **kwargs)))


def test_a_run_reads_from_the_verdict_down_to_the_compute_figures():
    alert = {"rule": "idle_fraction_pct > 40", "value": 50.0, "step": 2000, "bottleneck_phase": "env_step"}
    fields = {"layer_ns": ns({"Stack": 500, "Sim": 100}), "part_ns": ns({"update/backward": 300}), "cost": {"EUR": 2.0}}
    page = page_of(
        [window(**fields), window(**fields, alerts=(alert,))],
        Timeline([Interval(0, 30, "env_step"), Interval(30, 40, "update")]),
        env={"layers": ["Stack", "Sim"], "base_layers": ["Sim"]},
        notes=["no workers were found"],
        budget={"cost": 16.0},
    )
    order = ["verdict", "findings", "over-time", "phases", "layers", "timeline", "alerts", "notes", "compute"]
    assert list(page.rows) == order
    assert "Bottleneck: env_step, 60 % of the time, mostly in Stack; 1.0 of 2 cores are in use." in page.text["verdict"]
    assert "Stack slow_wrapper an estimated 2.0x faster" in page.text["findings"]
    assert page.rows["phases"][1][:6] == ["env_step bottleneck", "", "60.0 %", "50.0 %", "30.0 %", "1.20 s"]
    assert [row[:3] for row in page.rows["phases"][3:]] == [["backward", "", "30.0 %"], ["forward", "", "10.0 %"]]
    assert page.rows["layers"][1:] == [
        ["Stack costliest", "", "83.3 %", "0.500", "0.600"],
        ["Sim", "", "16.7 %", "0.100", "0.100"],
    ]
    assert page.rows["alerts"][1] == ["idle_fraction_pct > 40", "50.0", "2,000", "env_step"]
    assert [(rect["x"], rect["width"]) for rect in page.find("rect", "x")] == [("0", "75"), ("75", "25")]
    assert "Cost 4.00 EUR" in page.text["compute"]
    assert "Budget spent 25.0 %" in page.text["compute"]
    assert "GPU" not in " ".join(page.text.values())


def test_shares_are_stacked_over_wall_time():
    page = page_of([window({"env_step": 800, "update": 200}, warmup=True), window({"env_step": 1500, "update": 1500})])
    assert [path["d"] for path in page.find("path", "fill")] == [
        "M0 100V20.0H25.00V50.0H100.00V100.0H25.00V100.0H0.00Z",
        "M0 100V0.0H25.00V0.0H100.00V50.0H25.00V20.0H0.00Z",
    ]
    assert {"class": "unknown", "style": "left:0%;width:25%"} in page.find("b", "style")


def test_an_empty_run_shows_no_figure_that_it_lacks():
    page = page_of([], status="running")
    assert list(page.rows) == ["verdict", "compute"]
    assert "Nothing has been measured yet." in page.text["verdict"]
    assert "%" not in page.text["verdict"] + page.text["compute"]


def test_a_run_in_warm_up_is_not_called_healthy():
    assert "after warm-up" in page_of([window(warmup=True)]).text["findings"]
    assert "stands out" in page_of([window()]).text["findings"]


def test_the_report_of_a_killed_run_is_rebuilt_and_says_so(rlprof):
    folder = store("killed", [window(), window()], status="running")
    with (folder / "windows.jsonl").open("a") as file:
        file.write('{"wall_ns": 12')
    assert rlprof("report", folder)[0] == 0
    verdict = Page((folder / "report.html").read_text("utf-8")).text["verdict"]
    assert "was interrupted" in verdict
    assert "Env steps 2,000" in verdict


def test_a_gpu_without_readings_is_unknown_and_not_idle():
    page = page_of([gpu_window({"env_step": 600, "update": 400}, None)], device="cuda:0")
    assert "GPU idle unknown" in page.text["verdict"]
    assert [row[3:5] for row in page.rows["phases"]] == [["GPU use", "Wasted"], *[["unknown", "unknown"]] * 2]
    assert "utilisation" not in page.text["over-time"]


def test_a_window_without_readings_is_a_gap_in_the_line():
    page = page_of([gpu_window({"update": 1000}, util) for util in (80, None, 40, 40)], device="cuda:0")
    assert "M0.00 20.0H25.00M50.00 60.0H75.00V60.0H100.00" in [path["d"] for path in page.find("path", "d")]


def test_traced_phases_have_an_error_and_the_others_a_joint_figure():
    trace = {"stretches": 2, "wall/update": 100 * MS, "during/update": 90 * MS, "launched/update": 95 * MS}
    phases = {"env_step": 300, "inference": 300, "update": 400}
    page = page_of([gpu_window(phases, 60, gpu_trace=trace)], device="cuda:0")
    assert [row[2:5] for row in page.rows["phases"][1:]] == [
        ["40.0 %", "90 % ± 1", "4.0 %"],
        ["30.0 %", "joint", "joint"],
        ["30.0 %", "joint", "joint"],
        ["60.0 %", "40 % ± 2", "36.0 %"],
    ]
    assert page.rows["trace"][1] == ["update", "100 ms", "90.0 ms", "95.0 ms"]


def test_the_gpu_fit_is_not_run_for_each_point(monkeypatch):
    run = run_of([gpu_window({"env_step": 600, "update": 400}, 50)] * 100, device="cuda:0")
    calls = []
    monkeypatch.setattr("rlprof_tracking.analysis.gpu_phases.fit_phases", lambda *a: calls.append(a) or fit_phases(*a))
    summary = run.summary()
    assert calls
    calls.clear()
    html_of(run, summary)
    assert not calls


def test_of_many_ranks_the_odd_one_is_shown():
    windows = [window({"data_wait": 100, "update": 900}, rank=rank) for rank in range(99)]
    page = page_of([*windows, window({"data_wait": 800, "update": 200}, rank=99)], world_size=100)
    assert page.rows["ranks"][-1] == ["99", "", "data_wait", "1,000", "50.0 %"]
    assert "68 more typical ranks are left out" in page.text["ranks"]


def test_a_second_stretch_is_shown_only_for_a_phase_that_the_first_lacks():
    rollouts = [Interval(0, 10, "env_step"), Interval(50, 60, "env_step")]
    assert page_of([window()], Timeline(rollouts)).text["timeline"].count("into the run") == 1
    both = Timeline([*rollouts, Interval(70, 90, "update")])
    assert page_of([window()], both).text["timeline"].count("into the run") == 2


def test_a_crowded_page_keeps_what_costs_most_and_says_what_it_leaves_out():
    page = Page(html_of(crowded_run(lambda kind, index: f"{kind}{index}", ranks=2, points=3)))
    assert sum(row[0].startswith("phase") for row in page.rows["phases"]) == 77
    assert page.rows["layers"][-1][0] == "layer299 costliest"
    assert page.rows["workers"][1][0] == "499"
    assert page.rows["alerts"][-1][0] == "rule999"
    for section, count in (("layers", 260), ("workers", 484), ("alerts", 970), ("notes", 180)):
        assert re.search(rf"{count} \w+ \w+ are left out", page.text[section])


@pytest.mark.parametrize("filler", ['"', "\U0001f600"])
def test_the_page_stays_under_a_megabyte(filler):
    run = crowded_run(lambda kind, index: f"{index}{filler * (2000 if kind in ('note', 'rule', 'value') else 120)}")
    summary = run.summary()
    texts = {"subject": filler * 999, "advice": filler * 9999, "fix": filler * 9999}
    summary["findings"] = [{"id": "x", "line": None, "max_speedup": 2, **texts}] * 300
    assert len(html_of(run, summary).encode()) < 1_000_000


def test_names_stay_text_and_nothing_is_loaded():
    def tags_and_attributes(page):
        return {(tag, name) for tag, attrs in page.elements for name in (None, *attrs)}

    sizes = {"phases": 4, "layers": 2, "workers": 2, "ranks": 2, "points": 2}
    html = html_of(crowded_run(lambda kind, index: f"{kind}{index}{MARKUP.replace('/', '')}\udc80", **sizes))
    page, plain = Page(html), Page(html_of(crowded_run(lambda kind, index: f"{kind}{index}", **sizes)))
    assert tags_and_attributes(page) == tags_and_attributes(plain)
    for section in ("verdict", "over-time", "phases", "trace", "layers", "ranks", "timeline", "alerts", "compute"):
        assert "<img src=x>[bold]{{7*7}}\\x1b[2J\\udc80" in page.text[section]
    assert not {name for pair in tags_and_attributes(page) for name in pair} & {"src", "href"}
    assert [tag for tag, _ in page.elements].count("script") == 1
    assert not re.search(r"url\(|@import|https?:|\x1b|\udc80", html)
