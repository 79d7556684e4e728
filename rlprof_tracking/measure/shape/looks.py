"""Decides when to look at the loop's network calls, and adds what was seen to the open window.

Between two looks nothing is patched, so the calls cost nothing.
"""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections import Counter, deque
from typing import Any

import numpy as np

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.shape.arrays import LargeArrays
from rlprof_tracking.measure.shape.networks import GraphMark, NetworkCalls
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.shape import ACTING, GRADIENT_STEPS, LEARNING, ROLLOUTS, Rounds

#: A look lasts so many rounds, unless it has met so many calls of modules, or spans that end no round.
_ROUNDS = 5
_MAX_CALLS = 1000
_MAX_SPANS = 100
#: The first few looks follow each other closely, so that a short run has some. Later ones take this share of the time.
_EARLY_LOOKS = 6
_COST_SHARE = 0.001
#: Nor are there more than about so many while the run's age doubles.
_LOOKS_PER_AGE = 20
_GRAPHS_FOLLOWED = 8


class _Look:
    """Begins where one round ends."""

    def __init__(self, stopwatch: Stopwatch, called_twice: set[int], patches: PatchSet) -> None:
        self._patches = patches
        self.rounds = 0
        self.networks: NetworkCalls | None = None
        self._arrays = LargeArrays() if LargeArrays.can_be_seen() else None
        if self._arrays is not None:
            self._arrays.replaced_bytes()
        torch = sys.modules.get("torch")
        if torch is not None and hasattr(torch, "nn"):
            self.networks = NetworkCalls(torch, stopwatch, called_twice)
            patches.function(torch.nn.Module._call_impl, self._around)

    def _around(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        assert self.networks is not None
        if self.networks.count >= _MAX_CALLS:
            self._patches.undo()
        return self.networks.around(original, *args, **kwargs)

    def end_round(self, stage: str) -> Counter[str]:
        self.rounds += 1
        amounts = self.networks.end_round(stage) if self.networks else Counter(Rounds(rounds=1).to_shape(stage))
        if self._arrays is not None:
            amounts.update(Rounds(copied_bytes=self._arrays.replaced_bytes()).to_shape(stage))
        return amounts

    @property
    def is_over(self) -> bool:
        return self.rounds >= _ROUNDS or (self.networks is not None and self.networks.count >= _MAX_CALLS)


class Shape(Probe):
    """`follow` is a task for the stopwatch.

    Args:
        age_s: Of the run, if this start carries it on.
    """

    name = "the shape of the work"

    def __init__(self, stopwatch: Stopwatch, age_s: float, faults: Faults) -> None:
        self._stopwatch = stopwatch
        self._faults = faults
        self._born_s = time.perf_counter() - age_s
        self._due_s = time.perf_counter() + age_s / _LOOKS_PER_AGE
        self._look: _Look | None = None
        self._patches = PatchSet()  # not the look's own, which a signal handler may cut off as it begins or ends
        self._looks = 0
        self._spans_waited = 0
        self._cost_s = 0.0  # of the look under way
        self._called_twice: set[int] = set()
        self._graphs: deque[weakref.ref[GraphMark]] = deque(maxlen=_GRAPHS_FOLLOWED)
        self._seen: deque[Counter[str]] = deque()  # on their way to the thread that closes windows
        self._ended: deque[NetworkCalls] = deque()
        self._was_stepping = False

    # On the training thread

    def follow(self, entering: Section) -> bool:
        began_s = time.perf_counter()
        if began_s < self._due_s:
            return False
        with self._faults.guard(f"measure {self.name}", note=True):
            goes_on = self._advance(entering)
            self._cost_s += time.perf_counter() - began_s
            if not goes_on:
                self._rest()
            return goes_on
        self.close()
        return False

    def hurry(self) -> None:
        """Look as often as at the start. Findings leave out what was seen in warm-up."""
        if self._due_s < math.inf:
            self._looks = 0
            self._born_s = self._due_s = time.perf_counter()

    def _advance(self, entering: Section) -> bool:
        """Returns whether the look goes on."""
        stage = _stage_ended_by(entering)
        if entering.place.in_evaluation:
            return False
        if stage is None:
            self._spans_waited += 1
            return self._spans_waited < _MAX_SPANS
        self._spans_waited = 0
        if self._look is None:
            self._look = _Look(self._stopwatch, self._called_twice, self._patches)
            return True
        self._seen.append(self._look.end_round(stage))
        if self._look.networks and self._look.networks.error:
            raise self._look.networks.error
        return not self._look.is_over

    def _rest(self) -> None:
        look = self._look
        self._look = None
        self._patches.undo()
        if look is not None and look.networks is not None:
            self._cost_s += look.networks.own_ns / 1e9
            self._ended.append(look.networks)
        self._looks += 1
        now_s = time.perf_counter()
        gap_s = (now_s - self._born_s) / _LOOKS_PER_AGE
        if self._looks >= _EARLY_LOOKS:
            gap_s = max(gap_s, self._cost_s / _COST_SHARE)
        self._due_s = now_s + gap_s
        self._cost_s = 0.0
        self._spans_waited = 0

    # On any thread

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        steps = sum(gain.entries for gain in lap.gains if gain.place.part == "optimizer" != gain.outer.part)
        if steps:
            window.shape[GRADIENT_STEPS] += steps
        if rollouts := self._count_rollouts(lap):
            window.shape[ROLLOUTS] += rollouts
        while self._seen:
            for key, amount in self._seen.popleft().items():
                window.shape[key] += amount
        while self._ended:
            networks = self._ended.popleft()
            window.overhead_ns += networks.own_ns
            window.peak("layer_multiplies", networks.largest_layer)
            if networks.graph is not None:
                window.peak("kept_graphs", sum(graph() is not None for graph in self._graphs))
                self._graphs.append(networks.graph)

    def _count_rollouts(self, lap: Lap) -> int:
        names = np.array(lap.intervals.names)
        phases = lap.intervals.phases
        work = phases[np.isin(names, ("env_step", "update"))[phases]]
        stepping = np.append(self._was_stepping, (names == "env_step")[work])
        self._was_stepping = bool(stepping[-1])
        return int(np.count_nonzero(stepping[:-1] & ~stepping[1:]))

    def close(self) -> None:
        self._due_s = math.inf
        self._patches.undo()


def _stage_ended_by(entering: Section) -> str | None:
    if entering.span.part == "optimizer" != entering.outer.part:
        return LEARNING
    return ACTING if entering.is_call and entering.phase == "env_step" else None
