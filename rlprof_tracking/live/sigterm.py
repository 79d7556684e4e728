"""Hears SIGTERM before the script does, without the script's being able to tell.

A handler that is set later often calls the one before it, or else dies by the signal. It must find what it would have
found without us, so `signal.signal` and `signal.getsignal` give the script's own handler in place of ours.
"""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from rlprof_tracking.measure.patch.main_thread import Action, is_main_thread, native_action, on_main_thread
from rlprof_tracking.measure.patch.patching import PatchSet, unpatched
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.sampler.cpu_timer import own_wakeup_fds
from rlprof_tracking.records.interruptions import ignoring


class Sigterm:
    """One for the process.

    Args:
        on_fatal: Called if the script has no handler. Unless it returns false, the process then ends by the signal.
        on_handled: Called before the script's handler.
    """

    def __init__(self, on_fatal: Callable[[], bool], on_handled: Callable[[], None]) -> None:
        self._on_fatal = on_fatal
        self._on_handled = on_handled
        self._wanted = False
        self._is_pending = False  # at the last check, a fatal SIGTERM had come
        self._theirs: Any = signal.SIG_DFL
        self._pythons_own: int | None = None  # the C function through which Python gets its signals
        self._pipe: tuple[int, int] | None = None
        self._patches = PatchSet(liftable=False)

    def want(self, wanted: bool) -> None:
        """Any thread may call this. Only the main one can change Python's handlers, so it is told to."""
        if wanted == self._wanted:
            return
        self._wanted = wanted
        if is_main_thread():
            self._apply()
        elif not wanted and (self._pipe or self._is_installed()):
            if self._is_fatal() and native_action(signal.SIGTERM)[0] == self._pythons_own:
                _set_native_action(Action())  # at once, since the main thread may be stuck in C
            on_main_thread(self._apply)

    def _apply(self) -> None:
        self._uninstall()
        if self._wanted:
            self._patches.everywhere(signal.getsignal, self._get)
            self._patches.everywhere(signal.signal, self._set)
            self._install()

    def _get(self, original: Original, /, *args: Any) -> Any:
        handler = original(*args)
        return self._theirs if handler == self._handle else handler

    def _set(self, original: Original, number: int, handler: object) -> Any:
        previous = self._get(original, number, handler)
        if number == signal.SIGTERM:
            self._install()
        return previous

    def _is_installed(self) -> bool:
        return bool(unpatched(signal.getsignal)(signal.SIGTERM) == self._handle)

    def _is_fatal(self) -> bool:
        return self._is_installed() and not callable(self._theirs)

    def _install(self) -> None:
        handler = unpatched(signal.getsignal)(signal.SIGTERM)
        self._has_heard()
        if callable(handler):
            self._theirs = self._theirs if handler == self._handle else handler
            _replace_callable(self._handle)
        # A handler in C, such as faulthandler's, works when Python cannot, so nothing may come before it.
        elif handler == signal.SIG_DFL and not native_action(signal.SIGTERM)[0]:
            self._theirs = handler
            unpatched(signal.signal)(signal.SIGTERM, self._handle)
            self._pythons_own = native_action(signal.SIGTERM)[0]
            self._listen()

    def _uninstall(self) -> None:
        self._patches.undo()
        if self._is_installed():
            if callable(self._theirs):
                _replace_callable(self._theirs)
            # If faulthandler has come on top, it passes the signal on to Python, where ours stays to die by it.
            elif native_action(signal.SIGTERM)[0] in (self._pythons_own, None):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if pipe := self._pipe:
            self._pipe = None
            if (current := signal.set_wakeup_fd(-1)) != pipe[1]:
                signal.set_wakeup_fd(current)
            own_wakeup_fds.discard(pipe[1])
            for end in pipe:
                os.close(end)

    def _listen(self) -> None:
        """Python runs a handler only on the main thread, which may be stuck in C. The wake-up pipe hears at once."""
        if self._pipe is None and os.name == "posix":
            self._pipe = os.pipe()
            own_wakeup_fds.add(self._pipe[1])
            for end in self._pipe:
                os.set_blocking(end, False)
            if (theirs := signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(theirs)

    def _has_heard(self) -> bool:
        with ignoring(OSError):
            return self._pipe is not None and signal.SIGTERM in os.read(self._pipe[0], 4096)
        return False

    def check(self) -> None:
        """Call this now and then from another thread: it ends the process if SIGTERM has gone unhandled since."""
        was_pending = self._is_pending
        self._is_pending = self._has_heard() and self._is_fatal()
        if was_pending and self._on_fatal():
            os._exit(128 + signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if callable(theirs := self._theirs):
            self._on_handled()
            theirs(number, frame)
        elif self._on_fatal():
            die()


def die() -> None:
    """End the process as SIGTERM does by default, from any thread."""
    _set_native_action(Action())
    os.kill(os.getpid(), signal.SIGTERM)


def _set_native_action(action: Any) -> None:
    if os.name == "posix":
        ctypes.pythonapi.sigaction(signal.SIGTERM, action, None)


def _replace_callable(handler: Callable[..., Any]) -> None:
    """`signal.signal` alone would also throw out what C code has put in front of Python's handlers."""
    action = native_action(signal.SIGTERM)
    unpatched(signal.signal)(signal.SIGTERM, handler)
    _set_native_action(action)
