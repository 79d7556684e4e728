import sys
from pathlib import Path

import pytest

from rlprof_tracking import Alert, Budget, Profiler
from rlprof_tracking.live.options import OptionArguments
from tests.planted import ROOT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tracker": "mlflow"}, "did you mean 'trackers'"),
        ({"trackers": "MLFlow"}, "did you mean 'mlflow'"),
        ({"trackers": [object()]}, "is not a tracker"),
        ({"interval_s": 0}, "interval_s must be above 0"),
        ({"interval_s": "10"}, "interval_s must be a number"),
        ({"device": "gpu"}, "device must be"),
        ({"run_name": "../x"}, "run_name must be the name of one folder"),
        ({"log_dir": "file"}, "is a file"),
        ({"on_alert": 3}, "on_alert must be callable"),
        ({"alert_webhook": "file:///secret"}, "^alert_webhook must be an http or https URL$"),
        ({"budget": 5}, "budget must be a Budget"),
        ({"budget": Budget(cost=5)}, "needs price_per_hour"),
        ({"price_per_hour": float("nan")}, "price_per_hour"),
        ({"tags": ["a"]}, "tags must be a dict"),
    ],
)
def test_bad_options_raise_at_construction(options, message):
    Path("file").touch()
    with pytest.raises((TypeError, ValueError), match=message):
        Profiler(**options)


@pytest.mark.parametrize("make", [Budget, lambda: Budget(gpu_hours=-1), lambda: Alert("steps_per_s < 1", for_s=-1)])
def test_bad_budgets_and_alerts(make):
    with pytest.raises(ValueError, match=r"gpu_hours|for_s"):
        make()


@pytest.mark.parametrize("name", ["mlflow", "wandb", "tensorboard"])
def test_a_missing_extra_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        Profiler(trackers=[name])


def test_constructing_writes_nothing():
    prof = Profiler(run_name="x")
    assert prof.run_dir == Path("rlprof_runs/x").absolute()
    assert not Path("rlprof_runs").exists()
    with pytest.raises(RuntimeError, match="before the run starts"):
        prof.summary()


def test_every_option_is_documented():
    manual = (ROOT / "docs/reference.md").read_text()
    assert [name for name in OptionArguments.__annotations__ if f"`{name}`" not in manual] == []
