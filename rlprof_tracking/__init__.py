"""See where a reinforcement-learning run wastes its hardware."""

# The public names load on first use: TensorBoard imports this package at every start, for our tab, and must start
# even if one of our dependencies is broken.

import importlib

TYPE_CHECKING = False  # a job's children load this as Python starts, and `typing` would double that time

__version__ = "0.3.0"
__all__ = ["Alert", "Budget", "Profiler", "load_run", "phase", "profile_env_wrappers", "track_gpu_utilization"]

if TYPE_CHECKING:
    from rlprof_tracking.analysis.arrays import profile_env_wrappers, track_gpu_utilization
    from rlprof_tracking.live.options import Alert, Budget
    from rlprof_tracking.live.run import load_run
    from rlprof_tracking.profiler import Profiler, phase
else:  # hidden from type checkers, which would otherwise accept any name
    _MODULES = {
        "Alert": "live.options",
        "Budget": "live.options",
        "Profiler": "profiler",
        "load_run": "live.run",
        "phase": "profiler",
        "profile_env_wrappers": "analysis.arrays",
        "track_gpu_utilization": "analysis.arrays",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
