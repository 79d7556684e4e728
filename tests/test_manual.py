"""The manual's examples run, its links lead somewhere, and its generated parts are current."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from rlprof_tracking import Profiler
from tests.planted import ROOT, PlantedEnv, python

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
TRAIN = """
import gymnasium as gym
env = gym.make("CartPole-v1")
env.reset()
for _ in range(5):
    env.step(0)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["quick-start.md", "results.md", "frameworks.md", "trackers.md", "reference.md"])
def test_the_python_examples_run(page):
    with Profiler(run_name="my-run", verbose=0) as prof:
        prof.watch_env(PlantedEnv()).step(0)
    examples = blocks(page, "python")
    assert examples
    for example in examples:
        exec(example.replace("4096", "64"), {})


@pytest.mark.parametrize(
    ("page", "shown"), [("quick-start.md", "CartPoleEnv"), ("trackers.md", "Bottleneck"), ("jobs.md", "env_runner")]
)
def test_the_first_commands_run(page, shown):
    Path("train.py").write_text(TRAIN)
    shutil.copytree(ROOT / "examples", "examples")
    commands = [shlex.split(line) for line in blocks(page, "sh")[0].splitlines()]
    assert shown in "".join(python("-m", "rlprof_tracking", *command[1:]).stdout for command in commands)


def test_the_example_of_placement_runs(rlprof):
    exec(blocks("placement.md", "python")[0].replace('"costs.json")', '"costs.json", seconds_per_option=0.01)'), {})
    status, output, _ = rlprof("place", "costs.json", "--code")
    assert (status, "placed(" in output) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_generated_parts_of_the_reference_are_current():
    page = (DOCS / "reference.md").read_text()
    assert runpy.run_path(str(DOCS / "reference.py"))["generated"](page) == page, "run make reference"


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 16_000
