import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlprof_tracking import Profiler, load_run

#: Each was stored by the release in its name. Never regenerate one: they stand for the folders that users have.
KEPT = Path(__file__).parent / "kept"
each_kept = pytest.mark.parametrize("run", sorted(path.name for path in KEPT.iterdir()), indirect=True)


@pytest.fixture
def run(request):
    return Path(shutil.copytree(KEPT / getattr(request, "param", "0.1.0"), "rlprof_runs/old"))


def stored_summary(run):
    return json.loads((run / "summary.json").read_text())


#: Judgements, which a later release may make better. All else is a figure.
JUDGEMENTS = {"findings", "verdict", "bottleneck_phase", "bottleneck_basis"}


def contains(figures, stored):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        same = [contains(figures[key], stored[key]) for key in stored.keys() - JUDGEMENTS if key in figures]
        return stored.keys() <= figures.keys() and all(same)
    if isinstance(stored, list):
        return len(figures) == len(stored) and all(map(contains, figures, stored))
    return figures == (pytest.approx(stored) if isinstance(stored, float) else stored)


@each_kept
def test_a_folder_of_any_release_opens_whole(run):
    stored, loaded = stored_summary(run), load_run(run)
    assert contains(loaded.summary(), stored)
    assert loaded.summary()["verdict"].partition(" Next")[0].startswith(stored.get("verdict", "").partition(" Next")[0])
    assert loaded.timeline.stretches


@each_kept
def test_a_folder_of_any_release_reports_and_compares(run, rlprof):
    stored = stored_summary(run)
    with Profiler(run_name="new", verbose=0) as prof:
        prof.step(5)
    assert rlprof("report", run)[0] == 0
    page = (run / "report.html").read_text()
    assert all(name in page for name in [*stored["phase_stats"], *stored.get("roles", ())])
    status, table, _ = rlprof("compare", run, prof.run_dir)
    assert (status, f"{stored['steady_steps_per_s']:,.0f}" in table) == (0, True)


@each_kept
def test_a_folder_of_any_release_resumes(run):
    stored = stored_summary(run)
    with Profiler(run_name="old", verbose=0) as prof:
        prof.step(5)
    resumed = load_run(run).summary()
    assert (resumed["env_steps"], resumed["alerts"]) == (stored["env_steps"] + 5, stored["alerts"])


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda run: (run / "run.json").unlink(), "has no run.json"),
        (lambda run: (run / "windows.jsonl").unlink(), "has no windows.jsonl"),
        (lambda run: edit(run / "run.json", lambda text: text[:100]), "cannot read"),
        (lambda run: edit(run / "run.json", lambda t: t.replace(b'version": 1', b'version": 2')), "upgrade rlprof"),
        (lambda run: edit(run / "run.json", lambda t: t.replace(b'"gpus": []', b'"gpus": [1]')), "$.gpus[0]"),
        (lambda run: edit(run / "windows.jsonl", lambda t: t.replace(b"\n", b"\n\xff{\n", 1)), "damaged at line 2"),
        (lambda run: edit(run / "windows.jsonl", lambda t: b'{"wall_ns":NaN}\n' + t), "damaged at line 1"),
        (lambda run: edit(run / "windows.jsonl", lambda t: t.replace(b"\n", b"\r")), "damaged at line 1"),
    ],
)
def test_a_damaged_or_newer_folder_gets_one_clear_line(run, rlprof, damage, message):
    damage(run)
    status, _, error = rlprof("report", run)
    assert (status, error.count("\n"), message in error) == (2, 1, True)


def test_the_folder_above_the_runs_gets_a_hint(run, rlprof):
    assert "it holds runs, such as rlprof_runs/old" in rlprof("report", "rlprof_runs")[2]


def test_a_run_is_never_written_over_a_folder_that_cannot_be_read(run, warnings_of):
    edit(run / "windows.jsonl", lambda text: b"?\n" + text)
    before = (run / "windows.jsonl").read_bytes()
    with Profiler(run_name="old", verbose=0) as prof:
        pass
    assert (prof.run_dir.name, (run / "windows.jsonl").read_bytes()) == ("old-2", before)
    assert warnings_of("damaged at line 1")
    edit(run / "run.json", lambda text: text.replace(b'version": 1', b'version": 2'))
    with pytest.raises(ValueError, match="format 2"):
        Profiler(run_name="old")


def test_files_that_passed_through_windows_read_the_same(run):
    expected = load_run(run).summary()
    for name in ("run.json", "windows.jsonl"):
        edit(run / name, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip())
    assert load_run(run).summary() == expected


def _places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from _places(value[key], (*path, key))


WRONG = [None, True, 0, -1, 0.5, 1e300, 10**30, "", "x", [], [0], {}, {"x": None}, {"x": 1}]


def damage_one_value(run, choose):
    """`choose` picks from a list."""
    meta = json.loads((KEPT / "0.1.0" / "run.json").read_text())
    windows = [json.loads(line) for line in (KEPT / "0.1.0" / "windows.jsonl").read_text().splitlines()]
    holder = choose([meta, choose(windows)])
    *way, key = choose(list(_places(holder))[1:])
    for step in way:
        holder = holder[step]
    if choose([True, False, False]):
        del holder[key]
    else:
        holder[key] = choose(WRONG)
    (run / "run.json").write_text(json.dumps(meta))
    (run / "windows.jsonl").write_text("".join(json.dumps(window) + "\n" for window in windows))


@settings(derandomize=True, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False))
def test_any_wrong_value_gives_a_report_or_one_line(run, rlprof, random):
    damage_one_value(run, random.choice)
    status, _, error = rlprof("report", run)
    assert (status, error.count("\n")) in ((0, 0), (2, 1))


@settings(derandomize=True, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.floats(0, 1))
def test_a_file_cut_anywhere_loses_only_its_last_window(run, share):
    text = (KEPT / "0.1.0" / "windows.jsonl").read_bytes()
    kept = text[: int(share * len(text))]
    (run / "windows.jsonl").write_bytes(kept)
    whole = [json.loads(line) for line in text.splitlines() if line in kept]
    assert load_run(run).summary()["env_steps"] == sum(window.get("env_steps", 0) for window in whole)


def test_a_long_run_is_summed_in_bounded_pieces(run):
    steps = load_run(run).summary()["env_steps"]
    edit(run / "windows.jsonl", lambda text: text * 700)
    loaded = load_run(run)
    assert 64 <= len(loaded.history.series()) <= 128
    assert sum(window.env_steps for window in loaded.history.series()) == loaded.summary()["env_steps"] == 700 * steps
