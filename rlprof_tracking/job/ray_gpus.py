"""Reads the GPUs of a Ray job on every node, through one small actor for each node.

The job's GPUs are those that Ray has given to its actors, so other jobs on the same nodes do not count.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlprof_tracking.measure.timing.cpu_use import Floats

PERIOD_S = 0.1
_KEPT_S = 6 * 3600
_WAIT_S = 3.0
#: Otherwise Ray may hide the node's GPUs from an actor that holds none.
_SEE_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class GpuReadings(NamedTuple):
    """Of one GPU."""

    facts: dict[str, Any]
    problem: str | None
    times_s: Floats  #: increasing; in an actor's answer, relative to the moment of that
    util_pct: Floats


class NodeReader:
    """The actor. `indices` are Ray's numbers for the GPUs, which count within the node's CUDA_VISIBLE_DEVICES."""

    def __init__(self, indices: tuple[int, ...]) -> None:
        from rlprof_tracking.measure.gpu.nvml import Gpu

        self._gpus = [Gpu(f"cuda:{index}") for index in indices]
        self._rows: deque[list[float | None]] = deque(maxlen=round(_KEPT_S / PERIOD_S))
        threading.Thread(target=self._poll, name="rlprof-gpus", daemon=True).start()

    def _poll(self) -> None:
        while True:
            self._rows.append([time.monotonic(), *(gpu.util_pct() for gpu in self._gpus)])
            time.sleep(PERIOD_S)

    def latest(self, seconds: float) -> list[GpuReadings]:
        """Those of the last `seconds`; earlier ones are forgotten. Times are relative, since nodes' clocks differ."""
        now_s = time.monotonic()
        while self._rows and (self._rows[0][0] or 0) < now_s - seconds:
            self._rows.popleft()
        times_s, *columns = np.array(self._rows.copy(), float).reshape(-1, len(self._gpus) + 1).T
        readings = []
        for gpu, util_pct in zip(self._gpus, columns, strict=True):
            is_known = ~np.isnan(util_pct)
            readings.append(GpuReadings(gpu.facts, gpu.problem, times_s[is_known] - now_s, util_pct[is_known]))
        return readings


class RayGpus:
    """For one thread of any process of the job. Its calls wait, so that must not be the training thread."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._readers: dict[str, Any] = {}  # by the node's id
        self._indices: dict[str, tuple[int, ...]] = {}

    @property
    def count(self) -> int:
        return sum(map(len, self._indices.values()))

    def look_for_gpus(self) -> None:
        """The job may have started more actors since the last call."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if not ray.is_initialized():  # otherwise each of its calls would start a cluster
            return
        for node, indices in _gpus_by_node().items():
            if self._indices.get(node) != indices:
                on_node = NodeAffinitySchedulingStrategy(node, soft=False)
                reader = ray.remote(NodeReader).options(
                    num_cpus=0, scheduling_strategy=on_node, runtime_env=_SEE_ALL_GPUS
                )
                self._readers[node] = reader.remote(indices)
                self._indices[node] = indices

    def since(self, start_s: float) -> dict[str, GpuReadings]:
        """By the GPU's name in the job, with the times of this process's `time.monotonic`."""
        import ray

        if not ray.is_initialized():
            return {}
        asked_s = time.monotonic()
        requests = [reader.latest.remote(asked_s - start_s) for reader in self._readers.values()]
        found = {}
        for number, request in enumerate(requests):
            try:
                gpus = ray.get(request, timeout=max(asked_s + _WAIT_S - time.monotonic(), 0.01))
            except ray.exceptions.GetTimeoutError:
                continue  # it may still be starting
            except ray.exceptions.RayError as error:
                self._note(f"the GPUs of a node are not read ({type(error).__name__}); is rlprof_tracking on it?")
                continue
            for gpu in gpus:
                name = f"node{number}/{gpu.facts['device']}"
                found[name] = gpu._replace(times_s=gpu.times_s + asked_s)
                if gpu.problem:
                    self._note(f"the utilisation of {name} is unknown: {gpu.problem}")
        return found

    def close(self) -> None:
        """Ray ends an actor to which nobody has a handle."""
        self._readers = {}


def _gpus_by_node() -> dict[str, tuple[int, ...]]:
    """Only the table of actors says which GPUs each was given; the public views of it leave that out."""
    import ray
    from ray.core.generated.gcs_pb2 import ActorTableData

    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(job, "ALIVE")
    indices: defaultdict[str, set[int]] = defaultdict(set)
    for actor in map(ActorTableData.FromString, table):
        for resource in actor.resource_mapping:
            if resource.name == "GPU" or resource.name.startswith("GPU_group_"):  # the latter in a placement group
                indices[actor.address.node_id.hex()].update(each.index for each in resource.resource_ids)
    return {node: tuple(sorted(own)) for node, own in sorted(indices.items())}
