"""A member's role, which follows from what it does."""

from __future__ import annotations

from rlprof_tracking.records.window import Window

DRIVER = "driver"
ENV_RUNNER = "env_runner"
LEARNER = "learner"
WORKER = "worker"
INFERENCE_SERVER = "inference_server"
EVALUATOR = "evaluator"
HELPER = "helper"

ROLES = (DRIVER, ENV_RUNNER, LEARNER, WORKER, INFERENCE_SERVER, EVALUATOR, HELPER)
#: The roles that training has to wait for. The others may be busy beside it without holding it up.
TRAINING_ROLES = (ENV_RUNNER, LEARNER, WORKER, INFERENCE_SERVER)

#: Any script passes through these.
_NO_WORK = {"other", "wait", "warmup", "env_reset"}


def role_of(done: Window) -> str | None:
    """`done` is all that the member has done so far. `None` if that is no RL work."""
    if done.phase_calls.get("env_step") or done.env_steps:
        return WORKER if done.updates else ENV_RUNNER
    if done.updates:
        return LEARNER
    if done.phase_ns.get("eval"):
        return EVALUATOR
    if done.phase_ns.get("inference"):
        return INFERENCE_SERVER
    return HELPER if done.phase_calls.keys() - _NO_WORK else None


def is_program(role: Window) -> bool:
    """Whether it is the role of a program that cannot measure itself, and so has CPU time and memory only."""
    return bool(role.wall_ns) and not role.phase_ns
