"""The live GPU path, on a simulated NVML; and on real hardware where there is some."""

import json
import os
import random
import subprocess
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

from rlprof_tracking import Budget, Profiler, load_run
from rlprof_tracking.doctor import gpu_check
from rlprof_tracking.measure.gpu import kineto
from rlprof_tracking.sb3 import ProfilerCallback
from tests.planted import FakeClock, PlantedEnv, findings, real_clock, same_weights, small_ppo
from tests.simulated_gpu import COUNTERS, Driver

TRUTH = {"env_step": 0, "inference": 30, "update": 90}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture
def driver(clock, monkeypatch):
    driver = Driver(clock, monkeypatch)
    yield driver
    assert (driver.open, driver.samples) == (0, {})


def profiler(**options):
    return Profiler(**{"trackers": [], "verbose": 0, "device": "cuda:0", **options})


def train(driver, loop, seconds=60, **options):
    jitter, end = random.Random(1), driver.clock.now + seconds * 10**9
    with profiler(**options) as prof:
        while driver.clock.now < end and not prof.should_stop:
            for phase, ms in loop:
                with prof.phase(phase):
                    driver.spend(ms * jitter.uniform(0.9, 1.1), TRUTH[phase] / 100)
            prof.step(100)
    return prof


def utils(summary):
    return {name: stats["avg_util_pct"] for name, stats in summary["phase_stats"].items()}


@pytest.mark.parametrize("counter", COUNTERS)
def test_slow_phases_come_back_within_five_points(driver, counter):
    driver.cards[0].counter = counter
    prof = train(driver, [("env_step", 1500), ("inference", 2500), ("update", 3000)], price_per_hour=2, verbose=1)
    summary = prof.summary()
    assert utils(summary) == pytest.approx(TRUTH, abs=5)
    assert (summary["bottleneck_phase"], summary["bottleneck_basis"], summary["slowest_phase"]) == (
        "inference",
        "waste",
        "update",
    )
    assert summary["gpu_idle_fraction_pct"] == summary["idle_fraction_pct"] == pytest.approx(100 - 345 / 7, abs=2)
    hours, compute = summary["total_time_ms"] / 3.6e6, summary["compute"]
    assert (compute["gpu_model"], compute["gpu_count"], compute["peak_gpu_memory_mb"]) == ("Simulated A", 1, 2000)
    assert [
        compute[key] for key in ("gpu_hours", "idle_gpu_hours", "energy_kwh", "cost", "steps_per_gpu_hour")
    ] == pytest.approx(
        [hours, hours * summary["idle_fraction_pct"] / 100, 0.2 * hours, 2 * hours, summary["env_steps"] / hours],
        rel=1e-4,
    )
    assert findings(summary)["gpu_underused"]["subject"] == "inference"
    for update in list(load_run(prof.run_dir).updates())[:-1]:
        wasted = sum(value for key, value in update.metrics.items() if key.startswith("rlprof/wasted_pct/"))
        assert wasted == pytest.approx(update.metrics["rlprof/gpu_idle_fraction_pct"])
        assert update.metrics["rlprof/gpu_power_w"] == pytest.approx(200, rel=1e-3)


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize(("rollout_steps", "update_ms"), [(200, 1000), (13, 80), (1, 25)])
def test_fast_phases_claim_nothing_outside_their_stated_error(driver, counter, rollout_steps, update_ms):
    driver.cards[0].counter = counter
    summary = train(driver, [("env_step", 6), ("inference", 4)] * rollout_steps + [("update", update_ms)]).summary()
    for name, stats in summary["phase_stats"].items():
        assert stats["avg_util_pct"] is None or abs(stats["avg_util_pct"] - TRUTH[name]) <= stats["util_error_pct"]
    assert utils(summary)["inference"] is None
    if rollout_steps == 200:
        assert utils(summary)["update"] == pytest.approx(90, abs=5)
        assert summary["joint_util"]["phases"] == ["env_step", "inference"]
        assert summary["joint_util"]["avg_util_pct"] == pytest.approx(12, abs=summary["joint_util"]["util_error_pct"])
    elif rollout_steps == 1:
        assert (summary["bottleneck_phase"], summary["bottleneck_basis"]) == ("update", "time")
        assert "gpu_underused" not in findings(summary)


def test_sb3_on_a_gpu_with_sampled_phases(driver, monkeypatch):
    timer = SimpleNamespace(spend=lambda name, ms, cores=0: driver.spend(ms, 0))
    model = small_ppo(PlantedEnv(timer, step_ms=30))
    model.policy.optimizer.register_step_pre_hook(lambda *_: driver.spend(1000, 0.9))
    model.learn(640, callback=(profiled := ProfilerCallback(trackers=[], verbose=0, device="cuda:0")))
    assert utils(profiled.summary()) == pytest.approx({"env_step": 0, "update": 90}, abs=5)


def test_a_gpu_hour_budget_counts_every_gpu(driver):
    with profiler(device=["cuda:0", "cuda:1"], budget=Budget(gpu_hours=20 / 3600)) as prof:
        while not prof.should_stop:
            driver.spend(1000, 1.0, 0.5)
            driver.clock.window(prof)
    summary = prof.summary()
    assert (summary["total_time_ms"], summary["compute"]["gpu_count"]) == (pytest.approx(10_000, abs=1000), 2)
    assert summary["avg_gpu_util_pct"] == pytest.approx(75, abs=3)


def measure(driver, **options):
    with profiler(**options) as prof, prof.phase("work"):
        driver.spend(20_000, 0.1, 0.5, 0.9)
    return prof.summary()


@pytest.mark.parametrize(("new_driver", "used_mb"), [(True, 2000), (False, 2600)])
def test_memory_leaves_out_what_the_driver_reserves_if_it_tells(driver, new_driver, used_mb):
    driver.cards[0].knows_reserved_memory = new_driver
    assert measure(driver)["compute"]["peak_gpu_memory_mb"] == used_mb


@pytest.mark.parametrize(
    ("visible", "device", "util"), [("2,0", "cuda:0", 90), ("2, 0", "cuda:1", 10), ("GPU-11", "cuda", 50)]
)
def test_devices_are_mapped_under_cuda_visible_devices(driver, monkeypatch, visible, device, util):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert measure(driver, device=device)["avg_gpu_util_pct"] == pytest.approx(util, abs=2)


def test_auto_takes_torchs_gpus_by_uuid_once_torch_has_started_cuda(driver, monkeypatch):
    driver.cards[0].name = "Simulated B"
    started = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index == 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(name="", uuid="22aa-bb"))
    with profiler(device="auto") as prof:
        driver.spend(1000)
        assert not pynvml.nvmlInit.called
        started.append(True)
        driver.spend(30_000, 0.1, 0.5, 0.9)
    assert (prof.summary()["device"], prof.summary()["avg_gpu_util_pct"]) == ("cuda:0", pytest.approx(90, abs=2))


def test_cudas_own_word_on_a_device_prevails_over_the_variable_also_without_torch(driver, monkeypatch):
    """As under JAX, in a script that changes the variable after CUDA has read it."""
    driver.cards[2].uuid = "GPU-22222222-2222-2222-2222-222222222222"
    cuda = SimpleNamespace(
        cuDeviceGet=lambda device, ordinal: 0,
        cuDeviceGetUuid=lambda buffer, device: setattr(buffer, "raw", b"\x22" * 16),
    )
    monkeypatch.setattr("rlprof_tracking.measure.gpu.devices._loaded_driver", lambda: cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert measure(driver, device="cuda:0")["avg_gpu_util_pct"] == pytest.approx(90, abs=2)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("mig", "MIG"),
        ("mig id", "MIG"),
        ("wsl", "WSL"),
        ("no driver", "no NVML: Driver Not Loaded"),
        ("unsupported", "Not Supported"),
        ("mixed cards", "CUDA_DEVICE_ORDER"),
        ("hidden", "names no GPU"),
    ],
)
def test_what_cannot_be_read_is_unknown_with_the_reason(driver, monkeypatch, warnings_of, fault, reason):
    card = driver.cards[0]
    {
        "mig": lambda: setattr(card, "mig", 1),
        "mig id": lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-abc"),
        "wsl": lambda: monkeypatch.setattr("platform.release", lambda: "5.15-microsoft-standard-WSL2"),
        "no driver": lambda: setattr(
            pynvml.nvmlInit, "side_effect", pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        ),
        "unsupported": lambda: setattr(card, "error", pynvml.NVML_ERROR_NOT_SUPPORTED),
        "mixed cards": lambda: setattr(card, "name", "Simulated B"),
        "hidden": lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1"),
    }[fault]()
    summary = measure(driver, verbose=1)
    assert [summary[key] for key in ("avg_util_pct", "idle_fraction_pct", "gpu_idle_fraction_pct")] == [None] * 3
    assert (utils(summary), summary["bottleneck_basis"]) == ({"work": None}, "time")
    assert (summary["compute"]["gpu_hours"], "idle_gpu_hours" in summary["compute"]) == (
        pytest.approx(20 / 3600),
        False,
    )
    assert (len(warnings_of()), reason in summary["notes"][0]) == (1, True)


def test_a_gpu_lost_mid_run_is_not_idle(driver, warnings_of):
    with profiler() as prof:
        driver.spend(19_000, 0.8)
        driver.cards[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
        driver.spend(30_000, 0.8)
    assert prof.summary()["avg_gpu_util_pct"] == pytest.approx(80, abs=2)
    assert "rlprof/idle_fraction_pct" not in list(load_run(prof.run_dir).updates())[-1].metrics
    assert len(warnings_of("GPU is lost")) == 1


@pytest.mark.parametrize(("pids", "shared"), [(["own"], 0), ([1], 0), (["own", 1], 1), ([1, 2], 1)])
def test_a_shared_gpu_is_noted(driver, pids, shared):
    driver.cards[0].pids = [os.getpid() if pid == "own" else 10**8 + pid for pid in pids]
    assert sum("another process shares cuda:0" in note for note in measure(driver)["notes"]) == shared


@pytest.mark.parametrize("query", ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses"])
def test_a_query_that_an_old_driver_lacks_costs_nothing_else(driver, query):
    getattr(pynvml, query).side_effect = pynvml.NVMLLibraryMismatchError("Unversioned function called")
    summary = measure(driver)
    assert (summary["total_time_ms"], summary["avg_gpu_util_pct"]) == (20_000, pytest.approx(10, abs=2))


def test_a_gpu_that_may_not_be_opened_hides_no_other(driver, rlprof):
    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return driver.cards[index]

    pynvml.nvmlDeviceGetHandleByIndex.side_effect = handle
    summary = measure(driver, device=["cuda:0", "cuda:2"])
    assert (summary["avg_gpu_util_pct"], "Permissions" in summary["notes"][0]) == (pytest.approx(90, abs=2), True)
    rows = {row["what"]: row for row in json.loads(rlprof("doctor", "--json")[1])["capabilities"]}
    assert [rows[f"cuda:{index} utilisation"]["available"] for index in range(3)] == [False, True, True]


class AsGpuEvent:
    """One of the real profiler's CPU events, presented as a kernel or as its launch."""

    def __init__(self, event, kernel):
        self.start_ns, self.duration_ns, self.correlation_id = event.start_ns, event.duration_ns, event.correlation_id
        self.name = lambda: "sgemm" if kernel else "cudaLaunchKernel"
        self.device_type = lambda: SimpleNamespace(name="CUDA" if kernel else "CPU")
        self.activity_type = lambda: "kernel" if kernel else "cuda_runtime"
        self.device_index = lambda: 0


@pytest.fixture
def cpu_kineto(monkeypatch):
    """The real torch profiler on the CPU, where matrix products stand in for kernels."""
    lose, stop = SimpleNamespace(kernels=0), kineto.stop_profile

    def stop_profile(*arguments):
        products = [event for event in stop(*arguments) if event.name() == "aten::mm"]
        return [AsGpuEvent(event, False) for event in products] + [
            AsGpuEvent(event, True) for event in products[lose.kernels :]
        ]

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(kineto, "started_cuda", lambda: torch.cuda)
    monkeypatch.setattr(
        kineto, "start_profile", lambda *_: torch.autograd.profiler.profile(use_kineto=True).__enter__()
    )
    monkeypatch.setattr(kineto, "stop_profile", stop_profile)
    monkeypatch.setattr(kineto, "WAITS_S", (0.0,) * 4)
    monkeypatch.setattr(kineto, "MIN_STRETCH_S", 0.1)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: (_ for _ in ()).throw(pynvml.NVMLError(9)))
    return lose


def traced_loop(iterations=120, each=lambda index: None):
    matrix, busy_s = torch.ones(500, 500), 0.0
    with profiler(gpu_trace=True, interval_s=0.07) as prof:
        for index in range(iterations):
            with prof.phase("env_step"):
                time.sleep(0.002)
            with prof.phase("update"):
                began = time.perf_counter()
                matrix @ matrix
                busy_s += time.perf_counter() - began
                time.sleep(0.003)
            each(index)
    return prof.summary(), busy_s


@real_clock
def test_a_trace_gives_busy_time_by_phase(cpu_kineto):
    summary, busy_s = traced_loop()
    trace = summary["gpu_trace"]
    update, env = trace["phases"]["update"], trace["phases"]["env_step"]
    assert (trace["stretches"], trace["discarded"], trace["cost_ms"] > 0) == (3, 0, True)
    assert update["busy_during_ms"] == pytest.approx(update["busy_launched_ms"], rel=0.02)
    assert env["busy_during_ms"] < 0.02 * env["traced_ms"]
    expected = 1000 * busy_s / summary["phase_stats"]["update"]["total_time_ms"]
    assert update["busy_during_ms"] / update["traced_ms"] == pytest.approx(expected, abs=0.15)
    assert utils(summary)["env_step"] < 3 < utils(summary)["update"]
    assert summary["avg_gpu_util_pct"] is None


@real_clock
def test_a_slow_start_of_a_trace_is_booked_as_the_profilers_own(cpu_kineto, monkeypatch):
    start = kineto.start_profile
    monkeypatch.setattr(kineto, "start_profile", lambda *arguments: time.sleep(0.2) or start(*arguments))
    summary, _ = traced_loop()
    spent = {name: stats["total_time_ms"] for name, stats in summary["phase_stats"].items()}
    assert spent["other"] < 600 < spent["gpu_trace"]
    assert summary["profiler_overhead_pct"] >= summary["phase_stats"]["gpu_trace"]["time_fraction_pct"]
    assert "gpu_trace" not in summary["gpu_trace"]["phases"]


def test_a_trace_leaves_out_the_first_update(cpu_kineto, monkeypatch):
    model, began = small_ppo("CartPole-v1"), []
    monkeypatch.setattr(kineto.Tracer, "_begin", lambda self: began.append(model._n_updates))
    model.learn(192, callback=ProfilerCallback(trackers=[], verbose=0, device="cuda:0", gpu_trace=True))
    assert began[0] == 1


def test_a_trace_does_not_start_cuda(cpu_kineto, monkeypatch):
    monkeypatch.setattr(kineto, "started_cuda", lambda: None)
    assert any("gpu_trace took no trace" in note for note in traced_loop(5)[0]["notes"])


def test_a_stretch_that_lost_kernels_is_discarded(cpu_kineto):
    cpu_kineto.kernels = 1
    summary, _ = traced_loop(50)
    assert (summary["gpu_trace"]["stretches"], summary["gpu_trace"]["discarded"] > 0) == (0, True)
    assert "a GPU trace was discarded: it lost 1 kernels" in summary["notes"]
    assert utils(summary)["update"] is None


@pytest.mark.parametrize("starts_at", [0, 3])
def test_the_users_profiler_keeps_its_events(cpu_kineto, starts_at):
    theirs = []

    def each(index):
        if index == starts_at:
            schedule = torch.profiler.schedule(wait=2, warmup=1, active=4, repeat=1)
            theirs.append(torch.profiler.profile(schedule=schedule).__enter__())
        elif theirs:
            theirs[0].step()

    summary, _ = traced_loop(14, each)
    theirs[0].__exit__(None, None, None)
    assert sum(event.name == "aten::mm" for event in theirs[0].events()) == 4
    assert starts_at or summary["gpu_trace"]["stretches"] == 0  # on a slow machine, one may be over by then
    assert any("another torch profiler" in note for note in summary["notes"])


@pytest.mark.parametrize("starts_at", [0, 3])
def test_tracing_goes_on_after_the_users_profiler_has_stopped(cpu_kineto, starts_at, monkeypatch):
    monkeypatch.setattr(kineto, "RETRY_S", 0.0)
    monkeypatch.setattr(kineto, "STRETCHES", 1)
    monkeypatch.setattr(kineto, "MIN_STRETCH_S", 1000)
    monkeypatch.setattr(kineto, "_CLOCK_SLACK_NS", 10**9)
    theirs = torch.profiler.profile()
    actions = {starts_at: theirs.start, starts_at + 10: theirs.stop}
    summary, _ = traced_loop(40, lambda index: actions.get(index, bool)())
    torch.autograd.profiler.KinetoStepTracker.erase_step_count("ProfilerStep")
    assert (summary["gpu_trace"]["stretches"], sum(event.name == "aten::mm" for event in theirs.events())) == (1, 10)


def test_gpu_trace_on_the_cpu_says_that_it_took_none():
    with profiler(device="cpu", gpu_trace=True) as prof:
        pass
    assert "gpu_trace took no trace" in prof.summary()["notes"][0]


@pytest.mark.parametrize(("sm_share", "is_underused"), [(0.1, True), (1.0, False)])
def test_a_gpu_that_only_waits_is_not_busy(driver, sm_share, is_underused):
    driver.cards[0].sm_share = sm_share
    prof = train(driver, [("inference", 1000), ("update", 9000)])
    summary = prof.summary()
    assert (summary["avg_gpu_util_pct"], summary["gpu_sm_active_pct"]) == pytest.approx((84, 84 * sm_share), abs=2)
    by_phase = {name: stats["gpu_sm_active_pct"] for name, stats in summary["phase_stats"].items()}
    assert by_phase == pytest.approx({"inference": 30 * sm_share, "update": 90 * sm_share}, abs=0.1)
    assert ("gpu_underused" in findings(summary)) == is_underused
    assert "rlprof/gpu_sm_active_pct" in next(load_run(prof.run_dir).updates()).metrics


def test_short_phases_and_cards_without_gpm_get_no_sm_activity(driver):
    assert "gpu_sm_active_pct" not in train(driver, [("update", 3000)], seconds=5).summary()
    driver.cards[0].sm_share = 0.5
    summary = train(driver, [("env_step", 20), ("update", 20)], seconds=10).summary()
    assert summary["gpu_sm_active_pct"] == pytest.approx(22.5, abs=1)
    assert ["gpu_sm_active_pct" in stats for stats in summary["phase_stats"].values()] == [False, False]


def test_under_mig_the_sms_are_all_that_is_known(driver, monkeypatch):
    driver.cards[0].uuid, driver.cards[0].sm_share = "MIG-1234", 0.5
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1234")
    summary = train(driver, [("update", 3000)], seconds=5).summary()
    assert (summary["avg_gpu_util_pct"], summary["gpu_sm_active_pct"]) == (None, pytest.approx(45, abs=1))


def test_a_gpu_that_only_a_child_holds_is_the_jobs(monkeypatch):
    driver = Driver(FakeClock(), monkeypatch)
    with subprocess.Popen(["sleep", "60"]) as child:
        driver.cards[1].pids, driver.cards[2].pids = [child.pid], [1]
        with profiler(device="auto") as prof:
            prof.summary()
        child.kill()
    assert [gpu["uuid"] for gpu in load_run(prof.run_dir).meta.gpus] == [driver.cards[1].uuid]
    assert (prof.summary()["compute"]["gpu_hours"] > 0, driver.open, torch.cuda.is_initialized()) == (True, 0, False)


@pytest.mark.parametrize(("share_while_waiting", "marks"), [(0.01, ["ok", "ok"]), (1.0, ["WRONG", "ok"])])
def test_doctor_checks_the_activity_of_the_sms(driver, rlprof, monkeypatch, share_while_waiting, marks):
    driver.cards[0].sm_share = 1.0
    kernels = SimpleNamespace(
        name="Simulated A",
        slice=lambda duty: driver.spend(2, duty * share_while_waiting) or (2 * duty * share_while_waiting, 2),
        multiply=lambda: driver.spend(10, 0.95),
        launch_us=lambda traced=False: 4.0,
    )
    monkeypatch.setattr(gpu_check, "Kernels", lambda device: kernels)
    monkeypatch.setattr(gpu_check, "_SCENARIOS", gpu_check._SCENARIOS[:1])
    status, output, _ = rlprof("doctor", "--gpu")
    assert [line.split()[-1] for line in output.splitlines() if line.startswith("SM activity")] == marks
    assert status == ("WRONG" in marks)


def test_doctor_lists_each_gpu(driver, rlprof):
    driver.cards[1].mig = 1
    rows = {row["what"]: row for row in json.loads(rlprof("doctor", "--json")[1])["capabilities"]}
    assert [rows[f"cuda:{index} utilisation"]["available"] for index in range(3)] == [True, False, True]
    assert ("MIG" in rows["cuda:1 utilisation"]["detail"], rows["MLflow tracker"]["available"]) == (True, True)


def test_doctor_sets_truth_beside_our_figures_and_fails_on_a_missing_trace(driver, rlprof, monkeypatch):
    kernels = SimpleNamespace(
        name="Simulated A",
        slice=lambda duty: driver.spend(2, duty) or (2 * duty, 2),
        launch_us=lambda traced=False: 6.0 if traced else 4.0,
    )
    monkeypatch.setattr(gpu_check, "Kernels", lambda device: kernels)
    monkeypatch.setattr(kineto.Tracer, "_begin", lambda self: None)
    status, output, _ = rlprof("doctor", "--gpu")
    slow, fast, traced = output.split("phases of")[1:]
    assert (slow.count(" ok"), fast.count("withheld"), fast.count(" ok"), traced.count("MISSING")) == (4, 3, 1, 3)
    assert (status, "+50 % during a trace" in output) == (1, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_doctor_without_a_gpu(rlprof):
    status, output, error = rlprof("doctor", "--gpu")
    assert (status, "sees none" in error, "no NVML" in output) == (2, True, True)


@needs_gpu
def test_planted_kernels_on_real_hardware():
    check = gpu_check.check_gpu("cuda:0")
    assert check["passed"], json.dumps(check, indent=1)


@needs_gpu
def test_sb3_on_real_hardware():
    profiled = ProfilerCallback(trackers=[], gpu_trace=True)
    models = [small_ppo("CartPole-v1", device="cuda").learn(4096, callback=item) for item in (None, profiled)]
    summary = profiled.summary()
    assert same_weights(*(model.policy for model in models))
    assert 0 <= summary["avg_gpu_util_pct"] <= 100
    assert summary["gpu_trace"]["phases"]["update"]["busy_launched_ms"] > 0
