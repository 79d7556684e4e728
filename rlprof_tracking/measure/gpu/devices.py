"""Which devices a run uses. Nothing here initialises CUDA or imports a framework."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import uuid
from typing import Any

from rlprof_tracking.measure.host import started_jax_backends
from rlprof_tracking.records.interruptions import ignoring


def parse_devices(option: Any) -> tuple[str, ...] | None:
    """The `device` option as names such as "cuda:0"; `None` for "auto", and empty for the CPU."""
    if isinstance(option, str) and option == "auto":
        return None
    names = [str(item) for item in (option if isinstance(option, (list, tuple)) else [option])]
    if not names or not all(re.fullmatch(r"(cpu|cuda|mps|xpu)(:\d+)?", name) for name in names):
        raise ValueError(f'device must be "auto", "cpu", "cuda:N" or a list of those, got {option!r}')
    return tuple(dict.fromkeys(name for name in names if not name.startswith("cpu")))


def started_cuda() -> Any:
    """`torch.cuda`, if the run itself has initialised it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def uuid_of(ordinal: int) -> str | None:
    """Of the device that CUDA has given this number, if the run has initialised CUDA by torch, JAX or other means."""
    cuda = started_cuda()
    if cuda is not None and ordinal < cuda.device_count():
        known = getattr(cuda.get_device_properties(ordinal), "uuid", None)
        if known is not None:
            return str(known).removeprefix("GPU-")
    driver = _loaded_driver()
    device = ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    # Both calls return an error code, and initialise nothing, if CUDA has not been initialised.
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid(raw, device):
        return None
    return str(uuid.UUID(bytes=raw.raw))


def _loaded_driver() -> Any:
    with ignoring(OSError, AttributeError):  # it is not loaded, or this is Windows
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    return None


def with_ordinal(name: str) -> str:
    if name != "cuda":
        return name
    cuda = started_cuda()
    return f"cuda:{cuda.current_device() if cuda else 0}"


def devices_in_use() -> list[str]:
    """The GPUs on which torch or JAX holds memory."""
    cuda = started_cuda()
    found = [index for index in range(cuda.device_count()) if cuda.memory_reserved(index)] if cuda else []
    backends = started_jax_backends()
    if "cuda" in backends:
        devices = backends["cuda"].local_devices()
        found += [item.local_hardware_id for item in devices if (item.memory_stats() or {}).get("peak_bytes_in_use")]
    return [f"cuda:{index}" for index in sorted(set(found))]
