"""What must also work where there are no signals, no fork and no /proc. `make test-windows` runs this under Wine."""

import sys

import pytest

from tests.job.test_members import line_of, share_of_line, truth_and_summary
from tests.planted import layers, real_clock


@real_clock
@pytest.mark.parametrize("job", ["trainer", "in_a_thread"])
def test_phases_layers_returns_and_the_slow_line(job):
    truth, summary = truth_and_summary(job, seconds=6)
    assert sys.platform == "win32"
    assert (summary["env_steps"], summary["episode_return"], list(layers(summary))) == (truth["steps"], 10, ["Walk"])
    assert summary["hotspots"][0]["line"] == line_of("# the slow step")
    assert share_of_line(summary, "# the slow step") == pytest.approx(truth["slow_pct"], abs=10)


def test_spawned_actors_give_their_steps_roles_and_line():
    truth, summary = truth_and_summary("actors", "spawn", seconds=4)
    assert (summary["env_steps"], summary["bottleneck_role"]) == (truth["steps"], "env_runner")
    assert f"jobs.py:{line_of('# the slow step')}" in summary["verdict"]
