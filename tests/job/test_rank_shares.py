"""Ranks that share cores or a GPU."""

import pytest

from rlprof_tracking.job.member import Briefing, Hardware
from rlprof_tracking.job.rank_shares import RankShares
from rlprof_tracking.job.whole import Job
from rlprof_tracking.measure import host
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.window import Window


def hardware(machine, cores, uuids):
    gpus = {uuid: {"device": f"cuda:{index}", "uuid": uuid} for index, uuid in enumerate(uuids)}
    return Hardware(machine, 1, len(cores), gpus, tuple(cores))


def held(window):
    return window.core_ns, window.gpu_held_ns, window.gpu_energy_mj["cuda:0"]


def window_of(rank):
    return Window(rank=rank, wall_ns=12, gpu_energy_mj={"cuda:0": 60})


def test_what_ranks_share_is_counted_once():
    ranks = [("a", range(4), "x"), ("a", range(4), "xy"), ("a", [3, 4], "x"), ("b", range(4), "z")]
    shares = RankShares(world_size=4)
    shares.hardware = {rank: hardware(*facts) for rank, facts in enumerate(ranks)}
    windows = [shares.with_hardware(window_of(rank)) for rank in range(4)]
    assert list(map(held, windows)) == [(22, 4, 20), (22, 16, 20), (16, 4, 20), (48, 12, 60)]
    assert (list(shares.gpus()), shares.mean_cores()) == (["x", "y", "z"], pytest.approx(9 / 4))


def test_windows_wait_for_a_rank_that_has_not_said_what_it_holds(monkeypatch):
    monkeypatch.setattr("rlprof_tracking.job.whole._ROLL_CALL_S", 200)
    job = Job(lambda: hardware("a", range(4), "x"), 2, Briefing(10, False, pytest.fail), None, None, Faults())
    assert not job.is_assembled
    assert list(map(held, job.windows([window_of(0)]))) == [(48, 12, 60)]


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
    ],
)
def test_the_launchers_count_of_ranks(monkeypatch, variables, ranks):
    monkeypatch.setattr("os.environ", variables)
    assert host.launched_ranks() == ranks
