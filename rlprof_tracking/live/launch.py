"""The host for a script that knows nothing of the profiler: the work of `rlprof run`.

Each model that a framework trains gets a run. Until one does, the script's own loop is measured: see `script_run`.
Each trial of a study is a run, as if it were a script of its own.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any, ClassVar, Protocol

from rlprof_tracking.job import mailbox
from rlprof_tracking.live import exits
from rlprof_tracking.live.hooks import Hooks, on_start, running
from rlprof_tracking.live.hosts import Host, adapters
from rlprof_tracking.live.options import CARRIED_DEFAULTS, checked_defaults, overrides
from rlprof_tracking.live.script_run import ScriptRun
from rlprof_tracking.live.trials import current_trial
from rlprof_tracking.measure.patch.hiding import hide_patches
from rlprof_tracking.measure.patch.patching import PatchSet


class OwnRun(Protocol):
    """What measures the process while no framework trains in it."""

    hooks: Hooks

    def start(self) -> None: ...

    def hooks_for_env(self) -> Hooks | None: ...

    def hand_over(self) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


class Launch(Host):
    """A process has one at a time.

    Args:
        options: They take precedence over those of any profiler in this process.
        command: The command line that starts the script under the profiler, for ranks that a framework starts.
    """

    current: ClassVar[Launch | None] = None

    def __init__(self, options: Mapping[str, Any], command: Sequence[str] = ()) -> None:
        if Launch.current is not None:
            Launch.current.hand_over()
            Launch.current.end(None)
        self.command = list(command)
        self.options = dict(options)
        overrides.clear()
        self._own_run = self._make_own_run()
        super().__init__(self._own_run.hooks.run.faults)
        self._has_framework = bool(running)
        self._hiding = PatchSet(liftable=False)
        self._runs: weakref.WeakKeyDictionary[object, Hooks] = weakref.WeakKeyDictionary()
        self._has_named_run = False
        self._numbers = itertools.count(1)
        self._mailbox: mailbox.Mailbox | None = None
        self._has_started_runs = False
        self._exits = exits.ExitWatch(self._release_mailbox, flush=lambda: None, forget=lambda: None)
        self._takes_any_script = False
        self._trials_runs: dict[int, ScriptRun | None] = {}  # by thread; `None` where a framework trains
        on_start.append(self._notice_start)
        Launch.current = self

    def _make_own_run(self) -> OwnRun:
        overrides.update(self.options)
        return ScriptRun()

    def _make_trials_run(self) -> ScriptRun | None:
        return ScriptRun()

    def options_for_elsewhere(self) -> dict[str, Any]:
        """For a process that starts in another folder or on another machine, and so cannot find the lab's defaults."""
        log_dir = self._own_run.hooks.run.options.run_dir.parent
        return {CARRIED_DEFAULTS: checked_defaults().values, **self.options, "log_dir": log_dir}

    def install(self, any_script: bool = True) -> None:
        """With `any_script`, this thread gets a run even if nothing in it is recognised."""
        hide_patches(self._hiding)
        self.wake(adapters)
        options = self._own_run.hooks.run.options
        if options.children:
            with self._faults.guard("follow child processes", ours=False, note=True):
                briefing = mailbox.ChildBriefing(options.interval_s, options.hotspots, self.options, is_launch=True)
                self._mailbox = mailbox.hold(briefing)
                self._exits.open(hears_sigterm=False)
        self._takes_any_script = any_script
        if any_script and (own_run := self._own_run_here()) is not None:
            own_run.start()

    @property
    def has_profiled(self) -> bool:
        return self._has_framework or self._has_started_runs or self._own_run.hooks.run.rank is not None

    def _own_run_here(self) -> OwnRun | None:
        """The one that measures the calling thread. A trial's side threads are its own if no other trial runs."""
        if not self._has_framework:
            return self._own_run
        if get_ident() in self._trials_runs:
            return self._trials_runs[get_ident()]
        started = [own_run for own_run in list(self._trials_runs.values()) if own_run and own_run.hooks.is_running]
        return started[0] if len(started) == 1 else None

    def hooks_for_env(self) -> Hooks | None:
        return None if (own_run := self._own_run_here()) is None else own_run.hooks_for_env()

    def _notice_start(self, hooks: Hooks) -> None:
        own_runs = [self._own_run, *self._trials_runs.values()]
        if not any(own_run and own_run.hooks is hooks for own_run in own_runs):
            self.hand_over()

    def hand_over(self) -> None:
        """A framework, or a profiler of the script's own, does the training from now on."""
        own_run = self._own_run_here()
        self._has_framework = True
        for thread, trials_run in list(self._trials_runs.items()):
            if trials_run is own_run:
                self._trials_runs[thread] = None
        if own_run is not None:
            own_run.hand_over()

    def begin_trial(self) -> None:
        """On the trial's thread. A profiler of the script's own that is around the whole study keeps it."""
        self._trials_runs.setdefault(get_ident(), None)  # or it would take another trial's run for its own
        if get_ident() not in running or self._own_run_here() is not None:
            if (own_run := self._make_trials_run()) is None:
                return
            self.hand_over()
            self._trials_runs[get_ident()] = own_run
            if self._takes_any_script:
                own_run.start()

    def end_trial(self, status: str, thread: int) -> None:
        """What the thread does next is a run again, from its first env on."""
        if (own_run := self._trials_runs.get(thread)) is not None:
            own_run.end_as(status)
        if thread in self._trials_runs and Launch.current is self:
            self._trials_runs[thread] = None if thread in running else self._make_trials_run()

    def hooks_for(self, subject: object, is_fresh: bool) -> Hooks | None:
        """Each model is a run, however often it trains."""
        self.hand_over()
        if get_ident() in running:
            return None
        if subject not in self._runs:
            self._runs[subject] = self._new_hooks(is_fresh)
        return self._runs[subject]

    def _new_hooks(self, is_fresh: bool) -> Hooks:
        """Under `--run-name`, a fresh model gets the next number, and any other continues the run of that name."""
        hooks = Hooks({})
        is_named = hooks.run.options.run_dir == self._own_run.hooks.run.options.run_dir
        if not is_named or current_trial() is not None or (self._has_named_run and not is_fresh):
            return hooks
        self._has_named_run = True
        number = next(self._numbers) if self._mailbox is None else self._mailbox.take_run_number()
        return hooks if number == 1 else Hooks(hooks.run.options.numbered(number))

    def end(self, error: BaseException | None) -> None:
        if Launch.current is not self:  # as in a forked child that runs on to the script's end
            return
        Launch.current = None
        self.patches.undo()
        on_start.remove(self._notice_start)
        for own_run in filter(None, [self._own_run, *self._trials_runs.values()]):
            own_run.end(error)
        exits.end_open_runs(exits.status_after(error))
        self._hiding.undo()

    def _release_mailbox(self, status: str) -> None:
        """With the last of the open runs, also when SIGTERM ends those."""
        self._exits.close()
        if self._mailbox is not None:
            self._has_started_runs = self._mailbox.has_runs()
            mailbox.release(self._mailbox)
            self._mailbox = None
