"""Real jobs of two ranks, over gloo on loopback."""

import json
from pathlib import Path

import pytest

from tests.planted import ROOT, findings, only_run, python, real_clock, shares
from tests.servers import free_port

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}

LIGHTNING = """
import json, sys
import lightning.pytorch as pl
from tests.lightning_modules import BARE, Module

if __name__ == "__main__":
    callbacks = []
    if sys.argv[1] == "ddp_spawn":
        from rlprof_tracking.lightning import ProfilerCallback
        callbacks.append(ProfilerCallback(trackers="mlflow", interval_s=0.3))
    settings = dict(devices=2, strategy=sys.argv[1], max_epochs=1, limit_val_batches=0, **BARE)
    trainer = pl.Trainer(callbacks=callbacks, **settings)
    trainer.fit(Module(size=100, data_ms=30, slow_rank=1))
    if callbacks:
        json.dump(callbacks[0].summary(), open("parent.json", "w"))
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
@real_clock
def test_a_slow_loader_names_its_rank_in_one_tracker_run(strategy, mlflow_client):
    Path("train.py").write_text(LIGHTNING)
    launcher = (
        ["-m", "rlprof_tracking", "run", "--tracker", "mlflow", "--interval-s", "0.3"] if strategy == "ddp" else []
    )
    output = python(*launcher, "train.py", strategy, **LOOPBACK).stdout
    summary = only_run().summary()
    finding = findings(summary)["rank_straggler"]
    assert (finding["subject"], "data_wait" in finding["advice"]) == ("rank 1", True)
    assert output.count("Bottleneck:") == 1
    assert [rank["env_steps"] for rank in summary["ranks"].values()] == [50, 50]
    assert (summary["env_steps"], summary["updates"], summary["notes"]) == (100, 50, [])
    fast, slow = summary["ranks"].values()
    assert slow["phase_stats"]["data_wait"]["total_time_ms"] >= 50 * 30
    assert fast["phase_stats"]["update"]["parts"]["backward"] > 50 * 15
    (run,) = mlflow_client.search_runs(["0"])
    assert run.data.metrics["rlprof/run/env_steps"] == 100
    spread = shares(slow)["data_wait"] - shares(fast)["data_wait"]
    assert run.data.metrics["rlprof/run/ranks/time_fraction_spread_pct/data_wait"] == pytest.approx(spread)
    if strategy == "ddp_spawn":
        assert json.loads(Path("parent.json").read_text()) == summary


def torchrun(*arguments, check=True):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return python(*launcher, f"--master-port={free_port()}", *arguments, check=check, **LOOPBACK)


@real_clock
def test_the_torchrun_example_names_the_slow_rank_and_stops_on_all_ranks_together():
    example = [ROOT / "examples/torchrun_reinforce.py", "--slow-rank", "1", "--updates", "100000"]
    torchrun("-m", "rlprof_tracking", "run", "--budget-wall-hours", 3 / 3600, *example)
    summary = only_run().summary()
    finding = findings(summary)["rank_straggler"]
    assert (finding["subject"], "env_step" in finding["advice"]) == ("rank 1", True)
    assert summary["status"] == "stopped"
    assert summary["ranks"]["0"]["updates"] == summary["ranks"]["1"]["updates"] > 1


DYING = """
import os, sys, time
import torch.distributed as dist
from rlprof_tracking import Alert, Profiler
from rlprof_tracking.job import ranks

ranks.END_TIMEOUT_S = ranks._AGREEMENT_TIMEOUT_S = 1
with Profiler(interval_s=0.2, alerts=[Alert("time_fraction_pct/alone > 50", stop=True)]) as prof:
    dist.init_process_group("gloo")
    time.sleep(1.5)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    while not prof.should_stop:
        with prof.phase("alone"):
            time.sleep(0.05)
"""


def test_a_dead_rank_does_not_hang_the_others():
    Path("train.py").write_text(DYING)
    torchrun("train.py")
    summary = only_run().summary()
    assert (summary["status"], list(summary["ranks"])) == ("stopped", ["0", "1"])
    assert summary["notes"] == ["no last window came from rank 1"]
