"""Holds the package against its layering."""

import ast
import doctest
import importlib.metadata
import re
from collections import Counter
from graphlib import TopologicalSorter

import pytest

import rlprof_tracking
from rlprof_tracking.analysis import arrays
from tests.planted import ROOT, python

PACKAGE = ROOT / "rlprof_tracking"
CORE = {"records", "analysis", "measure", "job", "trackers", "report", "trainer_logs"}
FEATURES = ("saved_logs", "placement", "sweep", "accounting", "doctor", "switches")
MAY_IMPORT = {
    "records": set(),
    "analysis": {"records"},
    "measure": {"records"},
    "job": {"records", "measure"},
    "trackers": {"records"},
    "report": {"records", "analysis"},
    "trainer_logs": {"records"},
    "live": CORE,
    **{feature: {*CORE, "live", "profiler"} for feature in FEATURES},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    paths = list((PACKAGE / layer).rglob("*.py"))
    used = {
        (path.name, name.split(".")[1])
        for path in paths
        for name in imports(path)
        if name.startswith("rlprof_tracking.")
    }
    assert paths
    assert {(file, other) for file, other in used if other not in {layer, *MAY_IMPORT[layer]}} == set()


def test_an_adapter_sees_the_profiler_through_one_module():
    allowed = ("rlprof_tracking.live.for_adapters.", "rlprof_tracking.adapters.", "rlprof_tracking.trainer_logs.")
    for path in (PACKAGE / "adapters").rglob("*.py"):
        ours = [name for name in imports(path) if name.startswith("rlprof_tracking")]
        assert [name for name in ours if not name.startswith(allowed)] == [], path
        assert not re.findall(r"(?:hooks|launch|host)\._\w+", path.read_text()), path


def test_no_imports_run_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def module_of(name):
        return name if name in paths else name.rpartition(".")[0]

    graph = {name: {module_of(other) for other in imports(path)} & paths.keys() for name, path in paths.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


def test_the_instruments_name_no_rl_framework_in_their_code():
    frameworks = re.compile(r"stable_baselines3|sb3|rllib|tianshou|torchrl|skrl|rsl_rl|envpool|gymnax|lightning")
    for path in (PACKAGE / "measure").rglob("*.py"):
        assert not frameworks.findall(path.read_text()), path


def test_only_the_entry_point_imports_the_command_line():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "cli"]
    users = {path.name for path in paths for name in imports(path) if name.startswith("rlprof_tracking.cli.")}
    assert users == {"__main__.py"}


def test_no_two_classes_have_one_name():
    modules = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["ProfilerCallback"]


def test_the_core_loads_no_framework_and_no_tracker():
    heavy = "torch jax gymnasium stable_baselines3 lightning pytorch_lightning mlflow wandb tensorboard scipy pynvml"
    script = f"""
import sys
from rlprof_tracking import *
with Profiler() as prof, phase("update"):
    prof.step()
print("loaded:", sorted(set({heavy.split()}) & sys.modules.keys()))
"""
    assert "loaded: []" in python("-c", script).stdout


@pytest.mark.parametrize(
    ("module", "hidden"),
    [
        ("sb3", ["stable_baselines3"]),
        ("lightning", ["lightning", "pytorch_lightning"]),
        ("transformers", ["transformers"]),
        ("rllib", ["ray"]),
    ],
)
def test_a_missing_framework_says_what_to_install(module, hidden):
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import rlprof_tracking.{module}"
    assert "pip install" in python("-c", script, check=False).stderr.splitlines()[-1]


def test_the_public_names_and_the_version():
    expected = {"Profiler", "phase", "Alert", "Budget", "load_run", "track_gpu_utilization", "profile_env_wrappers"}
    assert set(rlprof_tracking.__all__) == expected
    assert rlprof_tracking.__version__ == importlib.metadata.version("rlprof-tracking")


def test_the_docstrings_examples():
    result = doctest.testmod(arrays)
    assert (result.failed, result.attempted > 0) == (0, True)
