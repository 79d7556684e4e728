import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest
from tensorboard.summary import Writer

from tests.report.board import get, tensorboard

TAB = "/data/plugin/rlprof"


def log_run(folder, report=None):
    writer = Writer(folder)
    writer.add_scalar("loss", 1.0, 0)
    writer.close()
    Path(folder, "rlprof").mkdir()
    if report is not None:
        Path(folder, "rlprof", "report.html").write_text(report, "utf-8")


@pytest.mark.parametrize(
    ("flags", "prefix"), [(["--logdir", "logs"], ""), (["--logdir_spec", "mine:logs"], "mine/")], ids=["fast", "python"]
)
def test_the_tab_is_active_once_there_is_a_report_and_serves_nothing_else(flags, prefix):
    odd = "a/<b> & é?#"
    log_run("outside", "private")
    for name in (odd, "plain", "linked"):
        log_run(f"logs/{name}")
    Path("logs/linked/rlprof/report.html").symlink_to(Path("outside/rlprof/report.html").resolve())
    with tensorboard(*flags, runs=3) as url:
        assert get(f"{url}/data/plugins_listing")["rlprof"]["enabled"] is False
        Path("logs", odd, "rlprof/report.html").write_text("<p>± ready", "utf-8")
        assert get(f"{url}/data/plugins_listing")["rlprof"]["enabled"] is True
        assert [run["name"] for run in get(f"{url}{TAB}/runs")] == [prefix + odd]
        with urllib.request.urlopen(f"{url}{TAB}/report?{urlencode({'run': prefix + odd})}") as response:
            assert response.read().decode() == "<p>± ready"
            assert "sandbox" in response.headers["Content-Security-Policy"].split(";")
        for run in (f"{prefix}plain", f"{prefix}linked", f"{prefix}../outside", Path("outside").resolve(), ""):
            with pytest.raises(HTTPError, match="404"):
                get(f"{url}{TAB}/report?{urlencode({'run': run})}")


def test_tensorboard_starts_without_the_tab_if_our_code_is_broken():
    log_run("logs/run", "report")
    with tensorboard(
        "--logdir", "logs", runs=1, before="import sys; sys.modules['rlprof_tracking.records'] = None"
    ) as url:
        plugins = get(f"{url}/data/plugins_listing")
    assert plugins["scalars"]["enabled"]
    assert "rlprof" not in plugins
    assert "TensorBoard starts without our tab" in Path("tensorboard.log").read_text()


def test_the_tab_works_without_our_dependencies():
    log_run("logs", "report")
    missing = "import sys; sys.modules.update(dict.fromkeys(['jinja2', 'psutil', 'pynvml', 'rich', 'scipy']))"
    with tensorboard("--logdir", "logs", runs=1, before=missing) as url:
        assert get(f"{url}{TAB}/report?run=.") == "report"


def test_the_public_names_load_on_first_use():
    code = """
import sys, rlprof_tracking as package
assert not [name for name in sys.modules if name == "numpy" or name.startswith("rlprof_tracking.")]
assert set(package.__all__) <= set(dir(package)) and not hasattr(package, "Profile")
assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
"""
    subprocess.run([sys.executable, "-c", code], check=True)
