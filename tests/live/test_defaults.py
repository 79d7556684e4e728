import json
import os
import subprocess
from pathlib import Path

import pytest

from rlprof_tracking import Alert, Profiler, __version__
from rlprof_tracking.live import options, provenance
from rlprof_tracking.live.options import OptionArguments, check_options
from rlprof_tracking.records.faults import Faults
from tests.planted import only_run, python

HOOK = "http://127.0.0.1:9/hush"
LOOP = """
import gymnasium as gym

def train():
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    for step in range(300):
        if any(env.step(step % 2)[2:4]):
            env.reset()
"""


@pytest.fixture
def lab(monkeypatch, tmp_path):
    """Writes the lab's file."""
    monkeypatch.setattr(options, "_defaults_faults", Faults())
    monkeypatch.setattr(options, "overrides", {})
    path = tmp_path / "lab.toml"
    path.touch()
    monkeypatch.setenv("RLPROF_CONFIG", str(path))
    return path.write_text


def test_each_source_outranks_those_before_it(lab, monkeypatch):
    def price(**arguments):
        return check_options(arguments).price_per_hour

    assert price() is None
    lab("price_per_hour = 1")
    assert price() == 1
    Path("pyproject.toml").write_text("[tool.rlprof]\nprice-per-hour = 2")
    assert price() == 2
    monkeypatch.setenv("RLPROF_PRICE_PER_HOUR", "3")
    assert (price(), price(price_per_hour=None), price(price_per_hour=4)) == (3, 3, 4)
    options.overrides["price_per_hour"] = 5
    assert price(price_per_hour=4) == 5


def test_alerts_and_tags_add_up(lab, monkeypatch):
    lab('alerts = [{rule = "slowdown_pct > 30", for_s = 60, stop = true}]\ntags = {lab = "a", user = "nobody"}')
    monkeypatch.setenv("RLPROF_ALERTS", "steps_per_s < 1; max_speedup > 2")
    monkeypatch.setenv("RLPROF_TAGS", "user=me")
    options.overrides.update(alerts=["max_speedup > 2", "waiting_pct > 9"], tags={"flag": 1})
    checked = check_options({"alerts": "cpu_util_pct < 5", "tags": {"own": 2}})
    rules = ["steps_per_s < 1", "max_speedup > 2", "cpu_util_pct < 5", "waiting_pct > 9"]
    assert checked.alerts == (Alert("slowdown_pct > 30", 60, True), *map(Alert, rules))
    assert checked.tags == {"lab": "a", "user": "me", "own": "2", "flag": "1"}


def test_an_override_of_none_turns_off_what_the_lab_and_the_script_ask_for(lab):
    lab(f'alerts = ["steps_per_s < 1"]\nalert_webhook = "{HOOK}"\nbudget = {{wall_hours = 1}}')
    options.overrides.update(alerts=None, alert_webhook=None, budget=None)
    checked = check_options({"alerts": "max_speedup > 2"})
    assert (checked.alerts, checked.alert_webhook, checked.budget) == ((), None, {})


def test_every_option_has_a_variable(monkeypatch):
    texts = {
        "trackers": "tensorboard,mlflow", "log_dir": "elsewhere", "run_name": "7", "interval_s": "2.5",
        "device": "cuda:0,cuda:1", "gpu_trace": "1", "hotspots": "false", "children": "no", "target_return": "-1e3",
        "alerts": "steps_per_s < 1", "on_alert": "json:dumps", "alert_webhook": HOOK, "budget": "wall_hours=2,cost=9",
        "price_per_hour": "3", "currency": "EUR", "tags": '{"a": "b,c"}', "verbose": "2",
    }  # fmt: skip
    assert texts.keys() == OptionArguments.__annotations__.keys()
    for name, text in texts.items():
        monkeypatch.setenv(f"RLPROF_{name.upper()}", text)
    assert vars(check_options({})) == {
        "trackers": ("tensorboard", "mlflow"), "run_dir": Path("elsewhere/7").absolute(), "is_named": True,
        "interval_s": 2.5, "devices": ("cuda:0", "cuda:1"), "gpu_trace": True, "hotspots": False, "children": False,
        "target_return": -1000, "alerts": (Alert("steps_per_s < 1"),), "on_alert": json.dumps, "alert_webhook": HOOK,
        "budget": {"wall_hours": 2, "cost": 9}, "enforces_budget": True, "price_per_hour": 3, "currency": "EUR",
        "tags": {"a": "b,c"}, "verbose": 2,
    }  # fmt: skip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_nearest_project_that_speaks_of_us_counts_and_its_folder_is_relative_to_it(tmp_path, monkeypatch, encoding):
    Path("pyproject.toml").write_bytes('[tool.rlprof]\r\nlog_dir = "profilé"\r\n'.encode(encoding))
    Path("inner").mkdir()
    Path("inner/pyproject.toml").write_text("[project\nbroken")
    monkeypatch.chdir("inner")
    assert check_options({}).run_dir.parent == tmp_path / "profilé"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('tracker = "mlflow"', r"unknown option 'tracker' in .*lab\.toml; did you mean 'trackers'\?"),
        ('interval_s = "ten"', r"lab\.toml: interval_s must be a number"),
        ("budget = {gpu_hour = 1}", r"lab\.toml: unknown key 'gpu_hour' of Budget; did you mean 'gpu_hours'"),
        ('alerts = ["idle > 5"]', r"lab\.toml: unknown key 'idle'"),
        ("interval_s = ", r"cannot read the defaults in .*lab\.toml"),
        (None, r"lab\.toml: No such file"),
    ],
)
def test_a_wrong_default_is_named_with_its_file(lab, content, message):
    lab(content) if content else os.remove("lab.toml")
    with pytest.raises(ValueError, match=message):
        Profiler()


def test_a_wrong_variable_is_named(lab, monkeypatch, warnings_of):
    monkeypatch.setenv("RLPROF_TRACKER", "mlflow")
    monkeypatch.setenv("RLPROF_AUTO", "0")
    Profiler()
    assert warnings_of() == ["rlprof: RLPROF_TRACKER is no option; did you mean RLPROF_TRACKERS?"]
    monkeypatch.setenv("RLPROF_HOTSPOTS", "maybe")
    with pytest.raises(ValueError, match="RLPROF_HOTSPOTS must be 1 or 0"):
        Profiler()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_project_brings_neither_a_webhook_nor_code(lab, monkeypatch, warnings_of, is_named):
    Path("pyproject.toml").write_text(f'[tool.rlprof]\nalert_webhook = "{HOOK}"\non_alert = "json:dumps"')
    if is_named:
        monkeypatch.setenv("RLPROF_CONFIG", "pyproject.toml")
    checked = check_options({})
    assert (checked.alert_webhook, checked.on_alert) == (None, None)
    (warning,) = warnings_of("RLPROF_ALERT_WEBHOOK")
    assert "hush" not in warning


def test_the_doctor_shows_each_origin_and_no_secret(lab, monkeypatch, rlprof, tmp_path):
    lab(f'alert_webhook = "{HOOK}"\ncurrency = "EUR"\ntags = {{lab = "a", api_key = "hush"}}\nprice = 3')
    monkeypatch.setenv("RLPROF_CURRENCY", "CHF")
    status, out, err = rlprof("doctor", "--json")
    entries = [tuple(entry.values()) for entry in json.loads(out)["options"]]
    assert ("currency", "CHF", "RLPROF_CURRENCY") in entries
    assert ("tags", {"lab": "a"}, str(tmp_path / "lab.toml")) in entries
    assert ("interval_s", 10, "built in") in entries
    assert (status, "did you mean 'price_per_hour'" in err) == (1, True)
    text = rlprof("doctor")[1]
    assert "RLPROF_CURRENCY" in text
    assert "hush" not in out + err + text


def test_under_the_variable_a_wrong_key_is_one_warning_and_children_say_nothing(lab):
    lab('tags = {lab = "a"}\ntracker = "mlflow"')
    main = """
import multiprocessing, rlprof_tracking.startup
rlprof_tracking.startup.arm()
train()
child = multiprocessing.get_context("fork").Process(target=train)
child.start()
child.join()
assert child.exitcode == 0
"""
    Path("train.py").write_text(LOOP + main)
    done = python("train.py", RLPROF_AUTO="1")
    assert ["did you mean 'trackers'" in line for line in done.stderr.splitlines()] == [True]
    assert (done.stdout.count("folder is"), done.stdout.count("Report:")) == (1, 1)
    assert only_run().summary()["tags"] == {"lab": "a"}


def test_a_run_records_its_script_and_commit_and_prints_its_folder_first():
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()

    Path("train.py").write_text(f"{LOOP}\nimport rlprof_tracking\nwith rlprof_tracking.Profiler(): print('go')")
    git("init")
    git("add", "train.py")
    git("commit", "-m", "Train")
    lines = python("train.py", "--password=hush").stdout.splitlines()
    run = only_run()
    assert (run.summary()["script"], run.summary()["git_commit"]) == ("train.py", git("rev-parse", "HEAD"))
    assert lines[:2] == [f"rlprof: the run's folder is {run.run_dir.absolute()}", "go"]
    git("worktree", "add", "second")
    git("pack-refs", "--all")
    assert provenance._commit_at(Path("second").resolve()) == git("rev-parse", "HEAD")


def test_the_version(rlprof, capsys):
    with pytest.raises(SystemExit, match="0"):
        rlprof("--version")
    assert capsys.readouterr().out == f"rlprof {__version__}\n"
