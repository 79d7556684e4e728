"""Reads one GPU through NVML. Whatever it cannot tell is `None`, with the reason."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Callable, Container, Iterable
from typing import Any

import psutil
import pynvml

from rlprof_tracking.measure.gpu.devices import started_cuda, uuid_of
from rlprof_tracking.measure.gpu.sm_activity import SmActivity
from rlprof_tracking.records.interruptions import ignoring, is_from_handler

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
            if is_from_handler(error):
                raise
            self.exists &= not isinstance(error, _Missing)
            self.problem = str(error) if self._initialised or isinstance(error, _Unknown) else f"no NVML: {error}"
        if self.problem == _MIG and device.startswith("cuda:"):
            self.sm_activity = _sm_activity_of_instance(int(device.partition(":")[2]))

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
        self.sm_activity = _sm_activity_of(self._handle)

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        with ignoring(*_ERRORS):
            return None if self._handle is None else query(self._handle, *arguments)
        return None

    def util_pct(self) -> int | None:
        if self._handle is None or (self.problem and not self.problem.startswith(_FAILED)):
            return None
        try:
            return int(pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)
        except _ERRORS as error:  # asked again next time, as it may pass
            if is_from_handler(error):
                raise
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
            with ignoring(*_ERRORS):
                pynvml.nvmlShutdown()


def _sm_activity_of(handle: Any) -> SmActivity | None:
    with ignoring(*_ERRORS):
        if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            return SmActivity(functools.partial(pynvml.nvmlGpmSampleGet, handle))
    return None


def _sm_activity_of_instance(ordinal: int) -> SmActivity | None:
    """Under MIG, which has no other figure of its use."""
    with ignoring(_Unknown, *_ERRORS):
        uuid = uuid_of(ordinal)
        instance = pynvml.nvmlDeviceGetHandleByUUID(_visible_entry(ordinal) if uuid is None else f"MIG-{uuid}")
        card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
        if pynvml.nvmlGpmQueryDeviceSupport(card).isSupportedDevice:
            number = pynvml.nvmlDeviceGetGpuInstanceId(instance)
            return SmActivity(functools.partial(pynvml.nvmlGpmMigSampleGet, card, number))
    return None


def used_by(pids: Iterable[int], known: Container[object]) -> list[Gpu] | None:
    """The cards on which any of these processes runs, but for those with a `known` UUID. `None` without a driver."""
    try:
        pynvml.nvmlInit()
    except _ERRORS as error:
        if is_from_handler(error):
            raise
        return None
    wanted = set(pids)
    found = []
    with ignoring(*_ERRORS):
        for index in range(pynvml.nvmlDeviceGetCount()):
            if _runs_on(index, wanted, known):
                found.append(Gpu(f"gpu:{index}"))
        pynvml.nvmlShutdown()
    return found


def _runs_on(index: int, pids: set[int], known: Container[object]) -> bool:
    with ignoring(*_ERRORS):  # a container may be shown cards that it is not allowed to open
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        if pynvml.nvmlDeviceGetUUID(handle) in known:
            return False
        queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
        return any(process.pid in pids for query in queries for process in query(handle))
    return False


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
        with ignoring(*_ERRORS):  # a container may be shown cards that it is not allowed to open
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
