"""Reads one GPU through NVML. Whatever it cannot tell is `None`, with the reason."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Callable, Container, Iterable
from typing import Any

import psutil
import pynvml

from rlprof_tracking.measure.gpu.devices import started_cuda, uuid_of

# Only the first is NVML's own. The others come from a driver that is older or newer than pynvml.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, AttributeError, OSError, ValueError)


class _Unknown(Exception):
    """Why a GPU cannot be read."""


class _Missing(_Unknown):
    pass


class Gpu:
    """`device` is the name that CUDA gives it, such as "cuda:0", which need not be NVML's index.

    One that only other processes of the job use has no such name here, and is called "gpu:" and NVML's index.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.facts: dict[str, Any] = {"device": device}
        self.problem: str | None = None
        self.exists = False
        self.sm_activity: SmActivity | None = None
        self._handle: Any = None
        self._initialised = False
        try:
            self._open()
        except (_Unknown, *_ERRORS) as error:
            self.exists &= not isinstance(error, _Missing)
            self.problem = str(error) if self._initialised or isinstance(error, _Unknown) else f"no NVML: {error}"

    def _open(self) -> None:
        if not self.device.startswith(("cuda", "gpu:")):
            raise _Unknown("only NVIDIA GPUs report it")
        ordinal = int(self.device.partition(":")[2])
        is_of_cuda = self.device.startswith("cuda")
        cuda = started_cuda() if is_of_cuda else None
        if cuda and ordinal < cuda.device_count():
            self.facts["name"] = cuda.get_device_properties(ordinal).name
        pynvml.nvmlInit()
        self._initialised = True
        self.exists = True
        self._handle = _find(ordinal) if is_of_cuda else pynvml.nvmlDeviceGetHandleByIndex(ordinal)
        self.facts.update(name=self._ask(pynvml.nvmlDeviceGetName), uuid=self._ask(pynvml.nvmlDeviceGetUUID))
        if (self._ask(pynvml.nvmlDeviceGetMigMode) or (0,))[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            self._handle = None  # its memory and energy would be those of the whole card
            raise _Unknown(_MIG)
        if "microsoft" in platform.release().lower():
            raise _Unknown("under WSL, NVML's figure is missing or stuck at 0")
        pynvml.nvmlDeviceGetUtilizationRates(self._handle)
        self.sm_activity = SmActivity.of(self._handle)

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        try:
            return None if self._handle is None else query(self._handle, *arguments)
        except _ERRORS:
            return None

    def util_pct(self) -> int | None:
        if self._handle is None or (self.problem and not self.problem.startswith(_FAILED)):
            return None
        try:
            return int(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)
        except _ERRORS as error:  # asked again next time, as it may pass
            self.problem = f"{_FAILED}: {error}"
            return None

    def memory_bytes(self) -> int | None:
        """What nvidia-smi shows as used. The first version of the query also counts what the driver reserves."""
        info = self._ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
        info = self._ask(pynvml.nvmlDeviceGetMemoryInfo) if info is None else info
        return None if info is None else int(info.used)

    def energy_mj(self) -> int | None:
        energy = self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if energy is None else int(energy)

    def is_shared(self) -> bool:
        """Whether a process outside this run computes on it."""
        pids = {process.pid for process in self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()}
        if not pids - {os.getpid()}:
            return False
        ours = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
        # In a container NVML may give the host's process ids; then one of the strangers is this process.
        return len(pids - ours) > (0 if pids & ours else 1)

    def close(self) -> None:
        if self.sm_activity is not None:
            self.sm_activity.close()
            self.sm_activity = None
        self._handle = None
        if self._initialised:
            self._initialised = False
            with contextlib.suppress(*_ERRORS):
                pynvml.nvmlShutdown()


class SmActivity:
    """How much of the time a card's SMs had work, by the counters (GPM) of Hopper and later cards.

    Utilisation only says that some kernel was running, be it one that waits for another rank.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]  # the last one, and a spare
        self._sampled_ns: int | None = None

    @classmethod
    def of(cls, handle: Any) -> SmActivity | None:
        with contextlib.suppress(*_ERRORS):
            return cls(handle) if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice else None
        return None

    def read(self, now_ns: int) -> tuple[int, float] | None:
        """When it was last read, and the active share since then."""
        since_ns = self._sampled_ns
        if since_ns is not None and now_ns - since_ns <= _GPM_GAP_NS:
            return None
        earlier, later = self._samples
        self._sampled_ns = None
        with contextlib.suppress(*_ERRORS):
            pynvml.nvmlGpmSampleGet(self._handle, later)
            self._samples.reverse()
            self._sampled_ns = now_ns
            if since_ns is not None and (share := _sm_share(earlier, later)) is not None:
                return since_ns, share
        return None

    def close(self) -> None:
        with contextlib.suppress(*_ERRORS):
            while self._samples:
                pynvml.nvmlGpmSampleFree(self._samples.pop())


def _sm_share(earlier: Any, later: Any) -> float | None:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    query.numMetrics = 1
    query.sample1 = earlier
    query.sample2 = later
    metric = query.metrics[0]
    metric.metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
    pynvml.nvmlGpmMetricsGet(query)
    is_valid = metric.nvmlReturn == pynvml.NVML_SUCCESS and metric.value >= 0  # it may also be NaN
    return min(float(metric.value) / 100, 1.0) if is_valid else None


def used_by(pids: Iterable[int], known: Container[object]) -> list[Gpu] | None:
    """The cards on which any of these processes runs, but for those with a `known` UUID. `None` without a driver."""
    try:
        pynvml.nvmlInit()
    except _ERRORS:
        return None
    wanted = set(pids)
    found = []
    with contextlib.suppress(*_ERRORS):
        for index in range(pynvml.nvmlDeviceGetCount()):
            if _runs_on(index, wanted, known):
                found.append(Gpu(f"gpu:{index}"))
        pynvml.nvmlShutdown()
    return found


def _runs_on(index: int, pids: set[int], known: Container[object]) -> bool:
    with contextlib.suppress(*_ERRORS):  # a container may be shown cards that it is not allowed to open
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        if pynvml.nvmlDeviceGetUUID(handle) in known:
            return False
        queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
        return any(process.pid in pids for query in queries for process in query(handle))
    return False


_GPM_GAP_NS = 100_000_000  # two samples must be further apart than this
_MIG = "it is split by MIG, for which NVML has no utilisation"
_FAILED = "NVML stopped answering"


def _find(ordinal: int) -> Any:
    """CUDA reads CUDA_VISIBLE_DEVICES only once, so the variable is asked only while CUDA itself cannot be."""
    uuid = uuid_of(ordinal)
    return _find_by_entry(_visible_entry(ordinal)) if uuid is None else _find_by_uuid(uuid)


def _visible_entry(ordinal: int) -> str:
    """What CUDA_VISIBLE_DEVICES calls the device: an index or a UUID."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [str(index) for index in range(pynvml.nvmlDeviceGetCount())] if visible is None else visible.split(",")
    if ordinal >= len(entries):
        raise _Missing("there is no such GPU" + ("" if visible is None else f" under CUDA_VISIBLE_DEVICES={visible}"))
    return entries[ordinal].strip()


def _find_by_uuid(uuid: str) -> Any:
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        if "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):  # the UUID may be that of the instance
            raise _Unknown(_MIG) from None
        raise


def _find_by_entry(entry: str) -> Any:
    if entry.startswith("MIG-"):
        raise _Unknown(_MIG)
    cards = {}
    for index in range(count := pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(*_ERRORS):  # a container may be shown cards that it is not allowed to open
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            cards[index] = (handle, pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle))
    if entry.startswith("GPU-"):  # CUDA accepts any unique prefix
        handles = [handle for handle, _, card_uuid in cards.values() if card_uuid.startswith(entry)]
        if len(handles) == 1:
            return handles[0]
    elif entry.isdecimal() and int(entry) < count:
        # NVML counts by PCI bus. CUDA puts the fastest first, which is the same order only among equal cards.
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len({name for _, name, _ in cards.values()}) > 1:
            raise _Unknown("the cards differ, so CUDA's order is not known; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
        return pynvml.nvmlDeviceGetHandleByIndex(int(entry))
    raise _Missing(f"{entry!r} in CUDA_VISIBLE_DEVICES names no GPU")
