"""Finds where the iterations of somebody else's training loop begin, and what that loop uses.

An iteration begins with the first env step after a gradient step. Without an env that we know, it begins after a
gradient step: after each, or if they come in groups, after the first of a group.
"""

from __future__ import annotations

import gc
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rlprof_tracking.measure.libraries import class_names
from rlprof_tracking.measure.patch.hiding import calling_frames
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.stacks import variables_of
from rlprof_tracking.switches.table import Found

_ENV_CLASSES = frozenset((
    "gymnasium.Env", "gymnasium.VectorEnv", "gym.Env", "stable_baselines3.VecEnv", "pettingzoo.AECEnv",
    "pettingzoo.ParallelEnv", "torchrl.EnvBase", "rsl_rl.VecEnv",
))  # fmt: skip
#: Without an env, gradient steps come in groups if gaps of so many usual ones hold this share of the time.
_LONG_GAP = 5
_GROUPED_SHARE = 0.15


class Iterations:
    """
    Args:
        on_first_step: Called within the first gradient step.
        on_iteration: Called on the training thread as one begins.
        on_error: Given what an optimizer's step has raised. Returns whether to try that step again.
    """

    def __init__(
        self,
        on_first_step: Callable[[], object],
        on_iteration: Callable[[Found], object],
        on_error: Callable[[Exception], bool],
    ) -> None:
        self.work = 0  #: grows in step with the training
        self._on_first_step = on_first_step
        self._on_iteration = on_iteration
        self._on_error = on_error
        self._patches = PatchSet()
        self._first_uses = PatchSet()
        self._has_env = False
        self._has_learned = False
        self._stepped_s = 0.0
        self._gaps_s: deque[float] = deque(maxlen=400)
        self._patches.on_import("torch", self._follow_torch)

    def _follow_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._found = Found(torch, [])
        register_optimizer_step_post_hook(self._after_gradient_step)
        self._first_uses.everywhere(torch.distributions.Distribution.__init__, self._noting("makes_distributions"))
        self._first_uses.everywhere(torch.no_grad.__enter__, self._noting("uses_no_grad"))

    def _noting(self, use: str) -> Callable[..., Any]:
        def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            setattr(self._found, use, True)
            return original(*args, **kwargs)

        return around

    def _after_gradient_step(self, optimizer: Any, *_: object) -> None:
        optimizers = self._found.optimizers
        if not optimizers:
            self._look_around()
            self._on_first_step()
        if optimizer not in optimizers:
            optimizers.append(optimizer)
            self._patches.everywhere(type(optimizer).step, self._step_again_on_error)
        self._has_learned = True
        if not self._has_env and optimizer is optimizers[0]:
            self.work += 1
            if self._starts_group():
                self._begin_iteration()

    def _look_around(self) -> None:
        """Envs are looked for among all objects, since few scripts say where they keep theirs."""
        was_frozen = gc.get_freeze_count() > 0
        gc.unfreeze()
        everything = gc.get_objects()
        if was_frozen:
            gc.freeze()
        one_of_each = {type(item): item for item in everything}
        classes = {cls for cls, item in one_of_each.items() if not _ENV_CLASSES.isdisjoint(class_names(item))}
        for cls in classes:
            self._has_env |= self._patches.function(cls.step, self._env_step)
        # A profiler in the script patches single envs, and a patch for an object comes before one for its class.
        for env in everything:
            if type(env) in classes:
                self._patches.method(env, "step", self._env_step)
        self._found.model = _learning_model()

    def _step_again_on_error(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if not self._on_error(error):
                raise
        return original(*args, **kwargs)

    def _env_step(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_learned:
            self._has_learned = False
            self._begin_iteration()
        self.work += 1
        return original(*args, **kwargs)

    def _starts_group(self) -> bool:
        before_s = self._stepped_s
        self._stepped_s = time.perf_counter()
        if not before_s:
            return False
        self._gaps_s.append(self._stepped_s - before_s)
        long_s = _LONG_GAP * statistics.median_low(self._gaps_s)
        long_gaps_s = [gap_s for gap_s in self._gaps_s if gap_s > long_s]
        is_grouped = len(long_gaps_s) > 1 and sum(long_gaps_s) > _GROUPED_SHARE * sum(self._gaps_s)
        return self._gaps_s[-1] > long_s or not is_grouped

    def _begin_iteration(self) -> None:
        self._first_uses.undo()
        self._on_iteration(self._found)


def _learning_model() -> Any:
    """Stable-Baselines3's, if the caller is within its `learn`."""
    for frame in calling_frames():
        if frame.f_code.co_name == "learn":
            model = variables_of(frame).get("self")
            if "stable_baselines3.BaseAlgorithm" in class_names(model):
                return model
    return None
