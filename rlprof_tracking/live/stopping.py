"""Stops a loop that has no flag for it, when a budget is spent or an alert asks for that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlprof_tracking.live.hooks import Hooks

#: How long a loop with a profiler of its own gets to read `should_stop` for the first time.
GRACE_S = 5.0


def exit_at_a_step(hooks: Hooks, grace_s: float | None = None) -> None:
    """For a script that may not know of `should_stop`: it ends at an env step as by `sys.exit`.

    Args:
        grace_s: How long it first gets to ask. Once it has asked, it is left to stop by itself.
    """
    run = hooks.run
    options = run.options
    can_stop = options.budget or any(alert.stop for alert in options.alerts)
    if run.session is None or not can_stop or run.session.envs.records.before_step is not None:
        return
    records = run.session.envs.records
    own_stopwatch = run.session.stopwatch
    wait_s = GRACE_S if grace_s is None else grace_s
    cause = "the budget is spent" if options.budget else "an alert asks training to end"
    unless = " unless it reads should_stop," if wait_s else ""
    warning = f"when {cause},{unless} the script will be ended at an env step as by sys.exit()"
    run.faults.warn(warning, warning)
    due_s = None

    def exit_if_due() -> None:
        nonlocal due_s
        stopwatch = hooks.timers.stopwatch()
        if stopwatch is None or not (stopwatch is own_stopwatch or stopwatch.has_updated):
            return  # whoever waits for this thread's steps would wait for good
        if not hooks.is_asked and run.should_stop():
            due_s = due_s or run.clock.now() + wait_s
            if run.clock.now() >= due_s:
                records.before_step = None  # its `finally` blocks may step the env
                raise SystemExit

    records.before_step = exit_if_due


class _Stopped(BaseException):
    """Leaves a framework's loop."""


class Training:
    """One call of a framework's training, which ends the hooks when it returns.

    Args:
        wind_up: Does what the framework would have done after its loop, had that not been broken off.
    """

    def __init__(self, hooks: Hooks, wind_up: Callable[[], object] = lambda: None) -> None:
        self.is_broken_off = False
        self._hooks = hooks
        self._wind_up = wind_up
        self._is_under_way = False

    def should_stop(self) -> bool:
        """Never outside `run`, where the script's own loop calls the framework and has to be ended itself."""
        return self._is_under_way and self._hooks.should_stop()

    def break_off_if_asked(self, *_: object, **__: object) -> None:
        """From inside the loop. The call then returns as usual."""
        if self.should_stop():
            self.is_broken_off = True
            raise _Stopped

    def run(self, train: Callable[[], Any]) -> Any:
        self._is_under_way = True
        try:
            try:
                result = train()
            except _Stopped:
                result = self._wind_up()
        except BaseException as error:
            self._hooks.end(error)
            raise
        finally:
            self._is_under_way = False
        self._hooks.end()
        return result
