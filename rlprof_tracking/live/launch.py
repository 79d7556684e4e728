"""The host for a script that knows nothing of the profiler: the work of `rlprof run`.

Each model that a framework trains gets a run. Until one does, the script's own loop is measured: see `script_run`.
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
from rlprof_tracking.live.options import overrides
from rlprof_tracking.live.script_run import ScriptRun
from rlprof_tracking.measure.patch.hiding import hide_patches
from rlprof_tracking.measure.patch.patching import PatchSet


class OwnLoop(Protocol):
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
        self._loop = self._make_loop()
        super().__init__(self._loop.hooks.run.faults)
        self._has_framework = bool(running)
        self._hiding = PatchSet(liftable=False)
        self._runs: weakref.WeakKeyDictionary[object, Hooks] = weakref.WeakKeyDictionary()
        self._has_named_run = False
        self._numbers = itertools.count(1)
        self._mailbox: mailbox.Mailbox | None = None
        self._has_started_runs = False
        on_start.append(self._notice_start)
        Launch.current = self

    def _make_loop(self) -> OwnLoop:
        overrides.update(self.options)
        return ScriptRun()

    def install(self, any_script: bool = True) -> None:
        """With `any_script`, this thread gets a run even if nothing in it is recognised."""
        hide_patches(self._hiding)
        self.wake(adapters)
        options = self._loop.hooks.run.options
        if options.children:
            with self._faults.guard("follow child processes", ours=False, note=True):
                briefing = mailbox.ChildBriefing(options.interval_s, options.hotspots, self.options, is_launch=True)
                self._mailbox = mailbox.hold(briefing)
        if any_script and not self._has_framework:
            self._loop.start()

    @property
    def has_profiled(self) -> bool:
        return self._has_framework or self._has_started_runs or self._loop.hooks.run.rank is not None

    def hooks_for_env(self) -> Hooks | None:
        return None if self._has_framework else self._loop.hooks_for_env()

    def _notice_start(self, hooks: Hooks) -> None:
        if hooks is not self._loop.hooks:
            self.hand_over()

    def hand_over(self) -> None:
        """A framework, or a profiler of the script's own, does the training from now on."""
        self._has_framework = True
        self._loop.hand_over()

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
        is_named = hooks.run.options.run_dir == self._loop.hooks.run.options.run_dir
        if not is_named or (self._has_named_run and not is_fresh):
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
        self._loop.end(error)
        exits.end_open_runs(exits.status_after(error))
        self._hiding.undo()
        if self._mailbox is not None:
            self._has_started_runs = self._mailbox.has_runs()
            mailbox.release(self._mailbox)
