"""RLlib's new API stack, in the process that calls `Algorithm.train`."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any

from rlprof_tracking.adapters.rllib.actors import LEARNER, UPDATE, serve, time_runner
from rlprof_tracking.adapters.trainers import settings_of
from rlprof_tracking.live.for_adapters import Hooks, Launch, Loop, Member, Original, PatchSet, RayActors, Span

ALGORITHM_MODULE = "ray.rllib.algorithms.algorithm"

ADVICE = {
    "few_envs_per_runner": "Step more envs in each runner: env_runners(num_envs_per_env_runner=$count).",
    "few_runners": "Double the runners: env_runners(num_env_runners=$count).",
    "few_runners_and_cores": "Add cores, as these have none to spare, and then runners: num_env_runners=$count.",
    "idle_runners": "Rent fewer runners: env_runners(num_env_runners=$count).",
    "slow_runner": "Give runner $name the work and hardware of the others, or sample asynchronously, as APPO does.",
    "slow_learner": "Halve the learner's time: fewer num_epochs, a larger minibatch_size, more learners$or_gpu.",
    "slow_weight_sync": "Sync less often, with larger batches or a longer broadcast_interval, or send only the acting "
    "network.",
}
_GROUPS = {"env_runner": "env_runner_group", "learner": "learner_group", "evaluator": "eval_env_runner_group"}
_SETTINGS = (
    "seed", "lr", "gamma", "total_train_batch_size", "minibatch_size", "num_epochs", "num_env_runners",
    "num_envs_per_env_runner", "num_learners",
)  # fmt: skip
_DRIVER = {
    "env_runner_group.sync_weights": Span("weight_sync"),
    "env_runner_group.sync_env_runner_states": Span("weight_sync"),
    "local_replay_buffer.add": Span("buffer_add"),
    "local_replay_buffer.sample": Span("buffer_sample"),
    "evaluate": Span("eval"),
    "save_to_path": Span("checkpoint"),
    "save_checkpoint": Span("checkpoint"),
    "metrics.compile": Span("logging"),
    "get_auto_filled_metrics": Span("logging"),
}

_followed: weakref.WeakSet[Any] = weakref.WeakSet()


def follow_unless_followed(launch: Launch, algorithm: Any) -> None:
    with launch.guard("attach to the algorithm"):
        if algorithm not in _followed and (hooks := launch.hooks_for(algorithm, is_fresh=True)):
            follow(hooks, algorithm)


def follow(hooks: Hooks, algorithm: Any) -> None:
    if algorithm.config.enable_env_runner_and_connector_v2:
        _followed.add(algorithm)
        _Iterations(hooks, algorithm)
    else:
        hooks.note("RLlib's old API stack is not profiled")


class _Iterations:
    """The run begins with the first one, as an algorithm may be built only to act, and ends with `stop`.

    Only an open run holds the algorithm: one that the script drops has to give back its actors.
    """

    def __init__(self, hooks: Hooks, algorithm: Any) -> None:
        self._hooks = hooks
        self._algorithm = weakref.ref(algorithm)
        self._was_told = False
        self._between = contextlib.ExitStack()
        self._patches = patches = PatchSet(liftable=False)
        patches.everywhere(algorithm.step.__func__, self._step)
        patches.everywhere(algorithm.stop.__func__, self._stop)
        patches.everywhere(sys.modules[ALGORITHM_MODULE].Algorithm.setup, self._make_room)
        patches.everywhere(getattr(sys.modules["ray"].shutdown, "__wrapped__", None), self._shutdown)

    def _step(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        hooks = self._hooks
        algorithm = args[0]
        if algorithm is not self._algorithm():
            return original(*args, **kwargs)
        if self._was_told:  # the loop has passed over `done`
            hooks.end()
            raise SystemExit
        self._between.close()
        if not hooks.is_running:
            with hooks.guard("attach to the algorithm"):
                _start(hooks, algorithm)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hooks.end(error)
            raise
        if hooks.should_stop():
            self._was_told = result["done"] = True
        if getattr(algorithm, "_storage", None):  # a trial, which goes on when Tune has dealt with the result
            self._between.enter_context(hooks.phase(Span("wait", "tune")))
        return result

    def _stop(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if args[0] is self._algorithm():
            self._end()
        return original(*args, **kwargs)

    def _shutdown(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._end()
        return original(*args, **kwargs)

    def _make_room(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Another algorithm is being built, and may need this one's cores. If this one trains on, so does its run."""
        self._hooks.end()
        if self._algorithm() is None:
            self._patches.undo()
        return original(*args, **kwargs)

    def _end(self) -> None:
        """While the actors can still answer."""
        self._hooks.end(sys.exc_info()[1])
        self._patches.undo()


def _start(hooks: Hooks, algorithm: Any) -> None:
    config = algorithm.config
    learners = algorithm.learner_group
    has_learner_thread = learners.is_local and hasattr(learners._learner, "_learner_thread")
    local = {Member("learner", "0"): learners._learner} if has_learner_thread else {}
    actors = RayActors(functools.partial(_handles, algorithm), local, serve)
    loop = Loop("rllib", settings=settings_of(algorithm, config, _SETTINGS), advice=ADVICE, members=actors)
    with hooks.start(loop):
        _count_steps(hooks, algorithm)
        hooks.time(algorithm, _DRIVER)
        if config.num_env_runners:
            sampling = sys.modules["ray.rllib.execution.rollout_ops"].synchronous_parallel_sample
            hooks.time_function(sampling, Span("wait", "env_runner"))
        elif algorithm.env_runner is not None:
            time_runner(hooks, algorithm.env_runner)
        if hasattr(algorithm, "_sample_and_get_connector_states"):  # APPO and IMPALA only poll
            hooks.time(algorithm, {"_run_one_training_iteration": Span("wait", "any")})
        if learners.is_local and not has_learner_thread:
            hooks.time(learners, {"update": UPDATE})
            hooks.time(learners._learner, LEARNER)
        else:
            hooks.time(learners, {"update": Span("wait", "learner", updates=1)})


def _handles(algorithm: Any) -> dict[Member, Any]:
    handles = {}
    for role, name in _GROUPS.items():
        if manager := getattr(getattr(algorithm, name, None), "_worker_manager", None):
            handles.update({Member(role, str(index)): handle for index, handle in list(manager.actors().items())})
    return handles


def _count_steps(hooks: Hooks, algorithm: Any) -> None:
    """RLlib's metrics are read on its own thread only."""

    def peek() -> int:
        return int(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))

    steps = peek()

    def read_after(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal steps
        result = original(*args, **kwargs)
        if any(args[1:]) or kwargs.get("stats_dicts"):  # APPO polls a thousand times a second, mostly for nothing
            with hooks.guard("count the steps", note=True):
                steps = peek()
        return result

    hooks.around(algorithm, "metrics.aggregate", read_after, "count the steps")
    hooks.progress(steps, "env_steps", 0)
    hooks.count("env_steps", lambda: steps)
