"""The process that runs verl's loop. A run begins when verl opens its trackers, and gets each row that it logs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from rlprof_tracking.live.for_adapters import Faults, Launch, Original, PatchSet, TrainerRun, outwards, variables_of

TRACKING = "verl.utils.tracking"
_CHECKPOINT = "timing_s/save_checkpoint"


def follow_tracking(module: ModuleType, options: Mapping[str, Any], launch: Launch | None) -> None:
    """`launch` is `None` in a Ray actor, where the patch lasts as long as the process."""
    patches = PatchSet(liftable=False) if launch is None else launch.patches
    faults = Faults()

    def init(original: Original, tracking: Any, /, *args: Any, **kwargs: Any) -> None:
        original(tracking, *args, **kwargs)
        with faults.guard("attach to verl"):
            if launch is not None:
                launch.hand_over()
            config = kwargs.get("config", args[3] if len(args) > 3 else None)
            VerlLoop(tracking, config if isinstance(config, dict) else {}, options, may_exit=launch is not None)

    patches.everywhere(module.Tracking.__init__, init)


class VerlLoop:
    """Its patches keep it alive. It does not keep `tracking`, which closes verl's trackers when it is dropped.

    Args:
        may_exit: The loop is the script's own. Leaving an actor so would make the job fail.
    """

    def __init__(self, tracking: Any, config: dict[str, Any], options: Mapping[str, Any], may_exit: bool) -> None:
        trainer = _calling_trainer()
        self._trainer = weakref.ref(trainer) if trainer is not None else lambda: None
        self._is_fully_async = "async_training" in config
        self._is_stopping = False
        self._tracking_id = id(tracking)
        cannot_stop = _why_unstoppable(config, has_way_out=trainer is not None or may_exit)
        writers = [tracking.logger["tensorboard"].writer] if "tensorboard" in tracking.logger else []
        self._run = TrainerRun(options, "verl", config, writers, cannot_stop)

        self._patches = PatchSet(liftable=False)
        self._run.on_end.append(self._patches.undo)
        self._patches.everywhere(type(tracking).log, self._log)
        self._patches.everywhere(getattr(type(tracking), "finish", None), self._finish)
        self._patches.everywhere(getattr(type(tracking), "__del__", None), self._drop)
        self._follow_timers()

    def _follow_timers(self) -> None:
        """Trainers import `marked_timer` by name. Each variant of that calls `_timer`, also imported by name."""
        original = getattr(sys.modules.get("verl.utils.profiler.performance"), "_timer", None)
        if original is None:
            self._run.faults.note("GPU use is not told by phase, which takes verl 0.5 or later", quietly=True)
            return

        def timer(name: str, *args: Any, **kwargs: Any) -> Iterator[None]:
            with self._run.timer(f"timing_s/{name}"):
                yield from original(name, *args, **kwargs)

        for name, module in list(sys.modules.items()):
            if name.startswith("verl.utils.profiler.") and vars(module).get("_timer") is original:
                self._patches.variable(vars(module), "_timer", timer)

    def _log(self, original: Original, tracking: Any, /, data: Any, step: int, *args: Any, **kwargs: Any) -> Any:
        result = original(tracking, data, step, *args, **kwargs)
        if id(tracking) == self._tracking_id:
            with self._run.faults.guard("read verl's timers", note=True):
                self._take_row(data, step)
        return result

    def _take_row(self, row: Mapping[str, Any], step: int) -> None:
        run = self._run
        last_step = self._last_step()
        if not run.add_row(row, step, last_step):
            if any(key.startswith("val") for key in row):
                run.first_phase = "eval"
        elif last_step is not None and step >= last_step:  # some trainers never close their trackers
            run.end("stopped" if self._is_stopping else "finished")
        elif run.should_stop():
            self._stop(row, step)

    def _last_step(self) -> int | None:
        """A fully asynchronous trainer numbers its rows in another unit."""
        return None if self._is_fully_async else getattr(self._trainer(), "total_training_steps", None)

    def _stop(self, row: Mapping[str, Any], step: int) -> None:
        trainer = self._trainer()
        if trainer is not None:
            # verl saves a checkpoint in its last step, and then returns as from any training.
            trainer.total_training_steps = step + 1
            self._is_stopping = True
            self._run.faults.note(f"step {step + 1} is made the last, so that verl saves a checkpoint and ends")
        elif _CHECKPOINT in row:
            self._run.end("stopped")
            raise SystemExit

    def _finish(self, original: Original, tracking: Any, /, exit_code: int = 0) -> Any:
        if id(tracking) == self._tracking_id:
            self._run.end("failed" if exit_code else "finished")
        return original(tracking, exit_code)

    def _drop(self, original: Original, tracking: Any, /) -> Any:
        """A run that reaches its last step has ended before this."""
        if id(tracking) == self._tracking_id:
            self._run.end("finished" if self._last_step() is None else "interrupted")
        return original(tracking)


def _calling_trainer() -> Any:
    selves = (variables_of(frame).get("self") for frame in outwards(sys._getframe()))
    return next((each for each in selves if isinstance(getattr(each, "total_training_steps", None), int)), None)


def _why_unstoppable(config: Mapping[str, Any], has_way_out: bool) -> str:
    if config.get("trainer", {}).get("save_freq", -1) <= 0:
        return "verl saves no checkpoints, since trainer.save_freq is not set"
    if "async_training" in config:
        return "a fully asynchronous job is never between steps"
    if config.get("actor_rollout_ref", {}).get("actor", {}).get("checkpoint", {}).get("async_save"):
        return "with async_save, a checkpoint may still be on its way to the disk"
    return "" if has_way_out else "this loop is not one of verl's trainers, so nothing tells it to end"
