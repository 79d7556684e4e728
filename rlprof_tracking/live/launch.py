"""The host for a script that knows nothing of the profiler: the work of `rlprof run`.

Each model that a framework trains gets a run. Until one does, the script itself is measured as a provisional run,
which is dropped if the script turns out to have been only loading data, checking its env or filling a buffer.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any

from rlprof_tracking.live import exits
from rlprof_tracking.live.hooks import Hooks, on_start, running
from rlprof_tracking.live.hosts import Host, adapters
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.options import overrides
from rlprof_tracking.live.states import State
from rlprof_tracking.live.stopping import exit_at_a_step
from rlprof_tracking.measure.patch.hiding import hide_patches
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.timing.stopwatch import Section

#: A loop around an env is kept from its first optimizer step, or after this long. Without an env it needs both.
_PROVISIONAL_S = 10.0
#: A script that does nothing which we know is kept once it has worked this long, or at its end, the second figure.
_UNKNOWN_KEPT_AFTER_S = 120.0
_UNKNOWN_LEAST_S = 1.0
_UNKNOWN = "no framework or env was recognised, so steps are not counted; Profiler's watch_env() or step() counts them"


class _ScriptRun:
    """The run of a script in which no framework has begun to train."""

    def __init__(self) -> None:
        self.hooks = Hooks({})
        self.has_env = False
        self._is_in_set_up = False
        self._due_s = 0.0

    def start(self) -> None:
        hooks = self.hooks
        self._due_s = hooks.clock.now() + _PROVISIONAL_S
        hooks.run.on_tick = self._keep_after_long_work
        with hooks.start(Loop(is_hand_written=True), provisional=True):
            session = hooks.run.session
            assert session is not None
            session.begins_within_loop()
            session.stopwatch.tasks.append(self._look)

    def notice_env(self) -> None:
        if not self.hooks.is_running:
            self.start()
        if not self.has_env:
            self.has_env = True
            self._is_in_set_up = self.hooks.run.state is State.PROVISIONAL
            exit_at_a_step(self.hooks, grace_s=0)
            assert self.hooks.run.session is not None
            self.hooks.run.session.stopwatch.hurry_tasks()

    def _look(self, entering: Section) -> bool:
        run = self.hooks.run
        if run.state is not State.PROVISIONAL or run.session is None:
            return False
        if self._is_in_set_up:
            if entering.phase == "env_reset":
                return True
            # Scripts reset their env before they build their networks, so the run begins only with the first work.
            self._is_in_set_up = False
            run.session.meter.forget_past()
            self._due_s = run.clock.now() + min([_PROVISIONAL_S, *self._budgets_s()])
        signs = (run.session.stopwatch.has_updated, run.clock.now() > self._due_s)
        if any(signs) if self.has_env else all(signs):
            self._keep()
        return False

    def _budgets_s(self) -> list[float]:
        """A budget is followed only once the run is stored."""
        options = self.hooks.run.options
        price = options.price_per_hour or 1
        return [3600 * (limit / price if name == "cost" else limit) for name, limit in options.budget.items()]

    def _worked_s(self) -> float:
        """The time so far, less imports."""
        session = self.hooks.run.session
        windows = list(session.meter.closed) if session else []
        return sum(window.wall_ns - window.phase_ns.get("warmup", 0) for window in windows) / 1e9

    def _keep_after_long_work(self) -> None:
        if self.hooks.run.state is State.PROVISIONAL and self._worked_s() >= _UNKNOWN_KEPT_AFTER_S:
            self._keep()

    def _keep(self) -> None:
        self._note_if_unknown()
        self.hooks.run.keep()

    def _note_if_unknown(self) -> None:
        if not self.has_env:
            self.hooks.note(_UNKNOWN, quietly=True)

    def end(self, error: BaseException | None) -> None:
        """With the script."""
        run = self.hooks.run
        is_empty = False
        if run.state is State.PROVISIONAL and run.session is not None and not self.has_env:
            run.session.meter.close_window(partial=True)
            is_empty = self._worked_s() < _UNKNOWN_LEAST_S
            self._note_if_unknown()
        run.end(exits.status_after(error), drop=is_empty)


class Launch(Host):
    """
    Args:
        options: They take precedence over those of any profiler in this process.
        command: The command line that starts the script under the profiler, for ranks that a framework starts.
    """

    def __init__(self, options: Mapping[str, Any], command: Sequence[str] = ()) -> None:
        self.command = list(command)
        self.options = dict(options)
        overrides.clear()
        overrides.update(options)
        self._script = _ScriptRun()
        super().__init__(self._script.hooks.run.faults)
        self._has_framework = False
        self._hiding = PatchSet(liftable=False)
        self._runs: weakref.WeakKeyDictionary[object, Hooks] = weakref.WeakKeyDictionary()
        self._named_runs = 0
        on_start.append(self._notice_start)

    def install(self, any_script: bool = True) -> None:
        """With `any_script`, this thread gets a run even if nothing in it is recognised."""
        hide_patches(self._hiding)
        self.wake(adapters)
        if any_script:
            self._script.start()

    @property
    def has_profiled(self) -> bool:
        return self._has_framework or self._script.hooks.run.rank is not None

    def hooks_for_env(self) -> Hooks | None:
        if self._has_framework:
            return None
        self._script.notice_env()
        return self._script.hooks

    def _notice_start(self, hooks: Hooks) -> None:
        if hooks is not self._script.hooks:
            self.hand_over()

    def hand_over(self) -> None:
        """A framework, or a profiler of the script's own, does the training from now on."""
        self._has_framework = True
        self._script.hooks.run.end("finished", drop=True)

    def hooks_for(self, subject: object, is_fresh: bool) -> Hooks | None:
        """Each model is a run, however often it trains. Under `--run-name`, one that is not fresh continues it."""
        self.hand_over()
        if get_ident() in running:
            return None
        if subject not in self._runs:
            hooks = Hooks({})
            is_named = hooks.run.options.run_dir == self._script.hooks.run.options.run_dir
            if is_named and (is_fresh or not self._named_runs):
                self._named_runs += 1
                if self._named_runs > 1:
                    hooks = Hooks(hooks.run.options.numbered(self._named_runs))
            self._runs[subject] = hooks
        return self._runs[subject]

    def end(self, error: BaseException | None) -> None:
        self.patches.undo()
        on_start.remove(self._notice_start)
        self._script.end(error)
        exits.end_open_runs(exits.status_after(error))
        self._hiding.undo()
