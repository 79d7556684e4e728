import os

import pytest

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    # Faults that the profiler would turn into a warning raise instead.
    RLPROF_STRICT="1",
    # Spinning OpenMP threads would blur the CPU figures and slow small networks down.
    OMP_NUM_THREADS="1",
)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture
def rlprof(capsys):
    """Runs the command in this process and returns (exit status, stdout, stderr)."""
    from rlprof_tracking.cli import main

    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return (status, *capsys.readouterr())

    return run
