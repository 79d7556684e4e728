"""A signal for the main thread when it has used a given amount of CPU time. Linux only.

A timer on a thread's CPU clock fires only while the thread runs, so it cuts no sleep or read short, and it ends at
`fork` and `exec`. SIGURG does nothing by default, so a stray one is harmless.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from rlprof_tracking.measure.patch.hiding import never_compile, own_work
from rlprof_tracking.measure.patch.main_thread import is_main_thread, native_action, on_main_thread
from rlprof_tracking.measure.patch.patching import PatchSet, unpatched
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.stacks import outwards

_SIGEV_THREAD_ID = 4
_TIMER_ABSTIME = 1
_Times = ctypes.c_long * 4  # the interval and the expiry, each as seconds and ns

#: Wake-up descriptors that are ours, and so do not mind hearing of every sample.
own_wakeup_fds: set[int] = set()


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("unused", ctypes.c_int * 12),
    )


@functools.cache
def _librt() -> Any:
    return ctypes.PyDLL("librt.so.1")  # unlike CDLL, it keeps the GIL


class CpuTimer:
    """Made on the main thread. When it is due, that thread calls `on_due`, and `listener` gets SIGURG as well.

    Args:
        clock: The main thread's CPU clock.
        on_lost: Called if the timer cannot run or has to give way.
    """

    def __init__(
        self,
        clock: int,
        listener: threading.Thread,
        on_due: Callable[[Iterable[FrameType]], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.on_due = on_due
        self._on_lost = on_lost
        self._ids: list[ctypes.c_void_p] = []
        if self._create(clock, listener):
            _handler.add(self)
        else:
            self.give_way()

    @staticmethod
    def is_possible() -> bool:
        """Whether the calling thread may have one."""
        if not is_main_thread():  # Python handles signals only there
            return False
        if not _handler.is_installed() and native_action(signal.SIGURG)[0]:  # the program handles the signal itself
            return False
        if type(getattr(sys.gettrace(), "__self__", None)).__module__.endswith(("pdb", "bdb", "debugger")):
            return False  # a debugger would step into the sampler
        if (descriptor := _set_wakeup_fd(-1)) != -1:  # there is no other way to read it
            _set_wakeup_fd(descriptor, warn_on_full_buffer=descriptor not in own_wakeup_fds)
        return descriptor in (-1, *own_wakeup_fds)

    @property
    def is_on(self) -> bool:
        return bool(self._ids)

    def _create(self, clock: int, listener: threading.Thread) -> bool:
        # After a raw fork, the id that Python keeps of the main thread is still the parent's.
        for thread_id in (threading.get_native_id(), listener.native_id):
            event = _SignalEvent(None, signal.SIGURG, _SIGEV_THREAD_ID, thread_id)
            made = ctypes.c_void_p()
            if _librt().timer_create(clock, ctypes.byref(event), ctypes.byref(made)):
                return False
            self._ids.append(made)
        return True

    def set(self, cpu_ns: int) -> None:
        """Fire once, when the clock reads `cpu_ns`."""
        times = _Times(0, 0, *divmod(cpu_ns, 1_000_000_000))
        for made in self._ids:
            _librt().timer_settime(made, _TIMER_ABSTIME, times, None)

    def give_way(self) -> None:
        self.close()
        self._on_lost()

    def close(self) -> None:
        ids = self._ids
        self._ids = []
        for made in ids:
            _librt().timer_delete(made)
        _handler.remove(self)

    def forget(self) -> None:
        """In a forked child, which has none of the timers."""
        self._ids = []


def is_in_handler(frames: Iterable[FrameType]) -> bool:
    return any(frame.f_code is _Handler._handle.__code__ for frame in frames)


class _Handler:
    """The process's handler of SIGURG. It gives way to whatever the program does that its signals would disturb."""

    def __init__(self) -> None:
        self._timers: list[CpuTimer] = []
        self._patches = PatchSet(liftable=False)

    def is_installed(self) -> bool:
        return bool(unpatched(signal.getsignal)(signal.SIGURG) == self._handle)

    @own_work
    def _handle(self, number: int, frame: FrameType | None) -> None:
        for timer in self._timers:
            timer.on_due(outwards(frame))

    def add(self, timer: CpuTimer) -> None:
        if not self._timers:
            never_compile(_Handler._handle)
            unpatched(signal.signal)(signal.SIGURG, self._handle)
            signal.siginterrupt(signal.SIGURG, False)
            signal.set_wakeup_fd = self._set_wakeup_fd
            self._patches.everywhere(signal.signal, self._set_handler)
            self._patches.on_import("bdb", lambda bdb: self._patches.everywhere(bdb.Bdb.reset, self._debug))
        self._timers = [*self._timers, timer]

    def remove(self, timer: CpuTimer) -> None:
        if timer in self._timers:
            self._timers = [other for other in self._timers if other is not timer]
            if not self._timers:
                self._patches.undo()
                signal.set_wakeup_fd = _set_wakeup_fd
                on_main_thread(self._uninstall)

    def _uninstall(self) -> None:
        if not self._timers and self.is_installed():
            unpatched(signal.signal)(signal.SIGURG, signal.SIG_DFL)

    def _give_way(self) -> None:
        for timer in self._timers:
            timer.give_way()

    def _set_handler(self, original: Original, number: int, handler: object) -> Any:
        if number == signal.SIGURG:
            if handler in (signal.SIG_DFL, self._handle):  # a framework may put back all the handlers that it found
                return signal.SIG_DFL
            self._give_way()
        return original(number, handler)

    def _set_wakeup_fd(self, descriptor: int, /, **options: bool) -> int:
        """Our signals would fill a descriptor that is not being read, and the program's own would then be lost."""
        if descriptor not in (-1, *own_wakeup_fds):
            self._give_way()
        return _set_wakeup_fd(descriptor, **options)

    def _debug(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._give_way()
        return original(*args, **kwargs)

    def forget_in_child(self) -> None:
        for timer in self._timers:
            timer.forget()
            self.remove(timer)


# Signals belong to the whole process.
_handler = _Handler()
_set_wakeup_fd = signal.set_wakeup_fd

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handler.forget_in_child)
