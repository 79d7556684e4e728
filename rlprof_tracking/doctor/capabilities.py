"""What can be measured on this machine, and why the rest cannot."""

from __future__ import annotations

import importlib.metadata
import itertools
import platform
import time
from collections.abc import Iterator
from typing import Any

from rlprof_tracking.measure import host
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.gpu.nvml import Gpu
from rlprof_tracking.measure.timing.timers import timer_cost_ns

# What it enables, the distributions that provide it, and our extra.
_OPTIONAL = (
    ("Stable-Baselines3 callback", ("stable-baselines3",), "sb3"),
    ("Lightning callback", ("lightning", "pytorch-lightning"), "lightning"),
    ("MLflow tracker", ("mlflow", "mlflow-skinny"), "mlflow"),
    ("W&B tracker", ("wandb",), "wandb"),
    ("TensorBoard tracker", ("tensorboard",), "tensorboard"),
)


def capabilities() -> list[dict[str, Any]]:
    """Each has `what`, `available` and `detail`."""
    resolution_us = time.get_clock_info("process_time").resolution * 1e6
    timer = f"a timer costs {timer_cost_ns(Clock()):.0f} ns"
    rows = [
        ("phases and env layers", True, f"Python {platform.python_version()}; {timer}"),
        ("CPU utilisation", True, f"{host.usable_cores():g} usable cores; CPU clock resolution {resolution_us:g} us"),
        *_gpus(),
        _trace(),
    ]
    for what, distributions, extra in _OPTIONAL:
        versions = [_installed(distribution) for distribution in distributions]
        found = next(filter(None, versions), None)
        rows.append((what, bool(found), found or f"not installed; it comes with the extra [{extra}]"))
    return [{"what": what, "available": available, "detail": detail} for what, available, detail in rows]


def _installed(distribution: str) -> str | None:
    try:
        return f"{distribution} {importlib.metadata.version(distribution)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpus() -> Iterator[tuple[str, bool, str]]:
    for ordinal in itertools.count():
        gpu = Gpu(f"cuda:{ordinal}")
        if not gpu.exists:
            if ordinal == 0:
                yield "GPU utilisation", False, str(gpu.problem)
            gpu.close()
            return
        util = gpu.util_pct()
        name = gpu.facts.get("name") or "GPU"
        if util is None:
            state = str(gpu.problem)
        elif gpu.is_shared():
            state = f"{util} % now, shared with another process"
        else:
            state = f"{util} % now"
        yield f"{gpu.device} utilisation", util is not None, f"{name}: {state}"
        readings = {"memory": gpu.memory_bytes(), "energy": gpu.energy_mj()}
        for what, reading in readings.items():
            detail = "NVML does not report it" if reading is None else "NVML"
            yield f"{gpu.device} {what}", reading is not None, detail
        gpu.close()


def _trace() -> tuple[str, bool, str]:
    try:
        import torch
    except ImportError:
        return "gpu_trace", False, "torch is not installed"
    if not torch.cuda.is_available():
        return "gpu_trace", False, f"torch {torch.__version__} sees no CUDA device"
    supported = torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()
    return "gpu_trace", supported, f"torch {torch.__version__}" + ("" if supported else " was built without CUPTI")
