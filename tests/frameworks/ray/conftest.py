"""By default Ray probes addresses outside the machine. These settings keep it on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.planted import python_env

JOBS = Path(__file__).with_name("jobs.py")
NO_NETWORK = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="session")
def run_job(tmp_path_factory):
    """Runs a function of `jobs.py` in a folder of its own, and returns the folder, its result and what it printed."""
    can_isolate = subprocess.run(["env", *NO_NETWORK, "true"], capture_output=True).returncode == 0

    def run(job, *rlprof_flags, script=JOBS):
        folder = tmp_path_factory.mktemp(job)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        variables = python_env(
            HOME=str(folder), RAY_ADDRESS="local", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"
        )
        under_rlprof = ["-m", "rlprof_tracking", "run", *rlprof_flags] if rlprof_flags else []
        command = [*NO_NETWORK * can_isolate, sys.executable, *under_rlprof, script, job]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=560)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return folder, json.loads((folder / "result.json").read_text()), done.stdout + done.stderr

    return run
