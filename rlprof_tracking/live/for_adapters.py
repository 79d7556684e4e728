"""All that an adapter may import of the profiler. `Hooks` has the calls by which it says what to measure."""

import rlprof_tracking.live.implicit_launch  # noqa: F401  (which follows forks)
from rlprof_tracking.job.member import Member, Report
from rlprof_tracking.job.ray_actors import RayActors
from rlprof_tracking.live.defaults import DEFAULT_LOG_DIR
from rlprof_tracking.live.exits import end_open_runs
from rlprof_tracking.live.handle import RunHandle
from rlprof_tracking.live.hooks import Hooks
from rlprof_tracking.live.hosts import Adapter, Host, register
from rlprof_tracking.live.launch import Launch
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.options import OptionArguments
from rlprof_tracking.live.stopping import Training
from rlprof_tracking.live.trainer.run import TrainerRun
from rlprof_tracking.live.trials import StudyTrial
from rlprof_tracking.measure.envs.layers import can_watch
from rlprof_tracking.measure.envs.search import find_envs
from rlprof_tracking.measure.libraries import Library, PoolClass
from rlprof_tracking.measure.patch.attributes import subclasses
from rlprof_tracking.measure.patch.hiding import calling_frames, compiled_as
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.stacks import outwards, variables_of
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.records.faults import Faults

__all__ = [  # noqa: RUF022
    # Declaring an adapter
    "Adapter", "Library", "PoolClass", "StudyTrial", "DEFAULT_LOG_DIR", "register",
    # Attaching it to a script, and giving it a callback
    "Host", "Launch", "PatchSet", "Original", "RunHandle", "OptionArguments", "end_open_runs",
    # Measuring one training
    "Hooks", "Loop", "Span", "Training", "RayActors", "Member", "Report", "TrainerRun", "Faults",
    # Looking at the user's objects and code without disturbing them
    "can_watch", "find_envs", "subclasses", "calling_frames", "outwards", "variables_of", "compiled_as",
]  # fmt: skip
