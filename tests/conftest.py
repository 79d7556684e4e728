import gc
import os
import shutil
import signal
import sys
import threading

import pytest

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    HF_HUB_OFFLINE="1",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    # Faults that the profiler would turn into a warning raise instead.
    RLPROF_STRICT="1",
    # Spinning OpenMP threads would blur the CPU figures and slow small networks down.
    OMP_NUM_THREADS="1",
)
# A shell makes its background jobs ignore Ctrl-C, and their children too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture(autouse=True)
def _alone_when_retried(request, tmp_path_factory):
    """A test on the real clock that was starved by its neighbour gets the machine to itself for its next try."""
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.platform == "win32":
        yield
        return
    import fcntl

    is_retry = getattr(request.node, "execution_count", 1) > 1
    shared = tmp_path_factory.getbasetemp().parent
    with open(shared / "cores.lock", "a") as cores:
        with open(shared / "queue.lock", "a") as queue:  # so that no new test starts while a retry waits
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(cores, fcntl.LOCK_EX if is_retry else fcntl.LOCK_SH)
            fcntl.flock(queue, fcntl.LOCK_UN)
        yield
        fcntl.flock(cores, fcntl.LOCK_UN)  # closing is not enough while a forked child has the file


@pytest.fixture(autouse=True)
def _short_collections():
    """With every framework loaded, a full garbage collection takes a second, which would land in some phase."""
    gc.freeze()


@pytest.fixture
def rlprof(capsys):
    """Runs the command in this process and returns (exit status, stdout, stderr)."""
    from rlprof_tracking.cli import main

    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _nothing_left_behind():
    yield
    if hooks := sys.modules.get("rlprof_tracking.live.hooks"):
        left = list(hooks.running.values())
        sys.modules["rlprof_tracking.live.exits"].end_open_runs(None)
        assert not left, "a profiler is still running"
        patches = sys.modules["rlprof_tracking.measure.patch.patching"]._patches
        patched = [function.__qualname__ for function in patches]
        for owner in {owner for patch in patches.values() for owner in patch.owners}:
            owner.undo()  # or every later test would fail too
        assert not patched
        ours = {"rlprof-monitor", "rlprof-sampler", "rlprof-sleeper"}
        assert not ours & {thread.name for thread in threading.enumerate()}


@pytest.fixture(scope="session")
def _empty_mlflow_db(tmp_path_factory):
    """Making the database takes seconds, and copying it does not."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("mlflow-empty") / "mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def mlflow_client(_empty_mlflow_db, tmp_path, monkeypatch):
    """A client of `mlflow.db` in the working directory, the default store."""
    import mlflow

    shutil.copy(_empty_mlflow_db, tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    yield mlflow.MlflowClient()
    mlflow.end_run()
    mlflow.set_tracking_uri(None)  # Lightning's logger sets it for the process


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from tests.servers import MlflowServer

    server = MlflowServer(tmp_path_factory.mktemp("mlflow-server"))
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def clock(monkeypatch):
    """Profilers read this clock, which moves only when told to."""
    from rlprof_tracking.live.hooks import Hooks
    from tests.planted import FakeClock

    clock = FakeClock()
    monkeypatch.setattr(Hooks, "clock", clock.as_clock())
    monkeypatch.setattr("rlprof_tracking.measure.host.usable_cores", lambda local_ranks=1: 2.0)
    return clock


@pytest.fixture
def warnings_of(caplog):
    """The profiler's logged warnings that contain a text."""
    return lambda text="": [
        r.getMessage() for r in caplog.records if r.name == "rlprof_tracking" and text in r.getMessage()
    ]


def pytest_unconfigure():
    gc.unfreeze()
