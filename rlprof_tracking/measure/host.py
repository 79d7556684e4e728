"""What this machine gives the process, and named facts about it. The environment as a whole is never recorded."""

from __future__ import annotations

import math
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from rlprof_tracking.measure import libraries
from rlprof_tracking.records.interruptions import ignoring

_BASE_LIBRARIES = ("rlprof_tracking", "numpy", "torch", "jax")
_MEMBERSHIP = Path("/proc/self/cgroup")
_QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # cgroup v2 has the first, v1 the others
_SLURM = {"job_id": "SLURM_JOB_ID", "partition": "SLURM_JOB_PARTITION", "array_task_id": "SLURM_ARRAY_TASK_ID"}


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def usable_cores(local_ranks: int = 1) -> float:
    """By affinity and cgroup quota. Ranks that may all use the same cores get an equal share each."""
    granted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    total = min(os.cpu_count() or 1, int(granted) if granted.isdecimal() else math.inf)
    allowed = len(allowed_cores())
    sharing = local_ranks if allowed * local_ranks > total else 1
    return min(allowed / sharing, cgroup_quota() / local_ranks)


def launched_ranks() -> int:
    """How many ranks torchrun, mpirun or srun says that it has started on this machine."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if (count := os.environ.get(name, "")).isdecimal():
            return int(count) or 1
    # As in "4(x2),3": two nodes with four tasks each, then one with three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "0")
    is_known = node.isdecimal() and int(node) < len(by_node)
    return max(by_node[int(node)], 1) if is_known else 1


def cgroup() -> str:
    return " ".join(_words(_MEMBERSHIP))


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = _MEMBERSHIP) -> float:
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
    with ignoring(OSError):
        return path.read_text().split()
    return []


def versions() -> dict[str, str]:
    """Of Python and of the libraries that the run has loaded."""
    names = (*_BASE_LIBRARIES, *libraries.known("packages"))
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    return {"python": platform.python_version(), **{name: str(value) for name, value in loaded.items() if value}}


def slurm() -> dict[str, str]:
    return {name: os.environ[variable] for name, variable in _SLURM.items() if variable in os.environ}


def library_settings() -> dict[str, int | str]:
    """How torch and JAX are set up, if the run uses them."""
    settings: dict[str, int | str] = {}
    if hasattr(torch := sys.modules.get("torch"), "get_num_threads"):
        settings["torch_threads"] = torch.get_num_threads()  # type: ignore[union-attr]
    if backends := started_jax_backends():
        settings["jax_backends"] = ",".join(sorted(backends))
    return settings


def started_jax_backends() -> dict[str, Any]:
    """By name. Asking JAX for them would start them, and many a library imports JAX without using it."""
    return dict(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}))
