"""What a source of amounts for the open window is."""

from __future__ import annotations

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.timing.laps import Lap


class Probe:
    """Adds amounts to the open window. One that raises is dropped with a note, and the window survives.

    The meter calls one method at a time, from any thread, and goes through the probes in the order of their adding.
    """

    name = "nothing"  #: completes "could not measure ..."
    ours = True  #: false if it runs the code of others, whose errors are no bugs of ours

    def start(self) -> None:
        """The first window opens."""

    def poll(self, window: OpenWindow, now_ns: int) -> None:
        """At least once a second."""

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        """The timers have added another stretch of time to the window."""

    def close_window(self, window: OpenWindow) -> None:
        """The window has had its last lap."""

    def forget_past(self) -> None:
        """The windows so far have been thrown away, and the run begins now."""

    def finish(self) -> None:
        """The window that is about to close is the last."""

    def close(self) -> None:
        """After the last window."""
