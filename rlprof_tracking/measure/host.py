"""What this machine gives the process, and named facts about it. The environment as a whole is never recorded."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

import psutil

_LIBRARIES = (
    "rlprof_tracking", "numpy", "torch", "jax", "gymnasium", "pettingzoo", "stable_baselines3", "sb3_contrib", "sbx",
    "lightning", "pytorch_lightning",
)  # fmt: skip
_QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # cgroup v2 has the first, v1 the others
_SLURM = {"job_id": "SLURM_JOB_ID", "partition": "SLURM_JOB_PARTITION", "array_task_id": "SLURM_ARRAY_TASK_ID"}


def usable_cores(local_ranks: int = 1) -> float:
    """By affinity and cgroup quota. Ranks that may all use the same cores get an equal share each."""
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    sharing = local_ranks if allowed * local_ranks > total else 1
    return min(allowed / sharing, cgroup_quota() / local_ranks)


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota, in cores, of this process's cgroups and their parents."""
    quota = float("inf")
    for line in _words(membership):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / parent for parent in (group, *group.parents)):
            limit = [word for name in _QUOTA_FILES for word in _words(folder / name)]
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def memory_bytes() -> tuple[int, int]:
    """This process's resident memory: now, and at its peak."""
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return info.rss, max(info.rss, peak)


def versions() -> dict[str, str]:
    """Of Python and of the libraries that the run has loaded."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"python": platform.python_version(), **{name: str(value) for name, value in loaded.items() if value}}


def slurm() -> dict[str, str]:
    return {name: os.environ[variable] for name, variable in _SLURM.items() if variable in os.environ}


def torch_settings() -> dict[str, int]:
    torch = sys.modules.get("torch")
    return {"torch_threads": torch.get_num_threads()} if torch and hasattr(torch, "get_num_threads") else {}
