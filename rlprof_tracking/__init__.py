"""See where a reinforcement-learning run wastes its hardware."""

from rlprof_tracking.analysis.arrays import profile_env_wrappers, track_gpu_utilization
from rlprof_tracking.options import Alert, Budget
from rlprof_tracking.profiler import Profiler, phase
from rlprof_tracking.run import load_run

__version__ = "0.1.0"
__all__ = ["Alert", "Budget", "Profiler", "load_run", "phase", "profile_env_wrappers", "track_gpu_utilization"]
