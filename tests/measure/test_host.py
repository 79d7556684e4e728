import pytest

from rlprof_tracking.measure import host


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        (
            "3:cpu,cpuacct:/a\n2:memory:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.cgroup_quota(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(("allowed", "ranks", "cores"), [(16, 1, 16), (4, 1, 4), (16, 4, 4), (4, 4, 4)])
def test_ranks_share_cores_unless_each_is_pinned(monkeypatch, allowed, ranks, cores):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(allowed)), raising=False)
    monkeypatch.setattr(host, "cgroup_quota", lambda: float("inf"))
    assert host.usable_cores(ranks) == cores
