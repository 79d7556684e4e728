"""Turns the recorder's log into time, CPU time and calls by place.

Between bursts the log lacks the sampled spans, and their time lies with their anchor: all layers look like the
outermost, say. That time is exact in total, and is divided as the bursts divided *stretches of about the same
length*. So a rare slow step is counted whether or not a burst met it, and charged as the slow steps were that one did.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlprof_tracking.measure.places import Event, Place
from rlprof_tracking.measure.recorder import BURST, CPU, CPU_GAP_NS, OWN

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_LENGTHS = 64  # classes of stretch length, one per doubling
_WALL, _CPU, _CALLS = range(3)


@dataclass(frozen=True)
class Intervals:
    """The log as touching intervals. The profiler's own pauses belong to the interval after them."""

    edges_ns: Ints  #: one more than there are intervals
    place: Ints
    wall_ns: Floats  #: without the profiler's own time
    cpu_ns: Floats
    calls: Ints
    seen: Flags  #: in a burst
    mix_row: Ints  #: an interval's row of `mix`
    mix: Floats  #: rows of shares by place


@dataclass(frozen=True)
class EnvCalls:
    """Finished calls of the outermost env."""

    start_ns: Ints
    end_ns: Ints
    step_ns: Floats  #: resets left out


@dataclass(frozen=True)
class Sums:
    """Of one batch of the log. The arrays are indexed like `places`, whose first is the root."""

    places: Sequence[Place]
    wall_ns: Floats
    cpu_ns: Floats
    calls: Floats
    env_calls: int
    env_steps: int
    updates: int
    own_ns: float  #: pauses, booked to the root
    timer_ns: float  #: calibrated cost of the timers, booked to the root
    unexplained_ns: float  #: time in stretches longer than any that a burst has met
    intervals: Intervals
    steps: EnvCalls
    resets: tuple[Ints, Ints]  #: starts and ends


class Ledger:
    def __init__(self, events: Sequence[Event], event_ns: float, cpu_ns: int = 0) -> None:
        self._events = events
        self._event_ns = event_ns
        self._index = {Place(): 0}
        self._columns = np.zeros((5, 0), np.int64)
        self._open: list[int] = []  # the last event, whose interval goes on into the next batch
        self._seen = True
        self._cpu_ns = cpu_ns
        self._open_step = (0, 0.0)  # start and time so far of an env call that is under way
        self._rates = np.zeros((2, 0, _LENGTHS))  # wall and CPU time in bursts, by anchor and length
        self._samples: dict[int, tuple[float, Floats]] = {}  # by kind: stretches, and their amounts by place

    def add(self, log: Sequence[int] | Ints, until_ns: int, cpu_ns: int = 0) -> Sums:
        """Account for everything up to `until_ns`, when the process had used `cpu_ns`."""
        pairs = np.concatenate([np.array(self._open, np.int64), np.asarray(log, np.int64)]).reshape(-1, 2)
        places = self._learn_events()
        all_codes, values = pairs[:, 0], pairs[:, 1]
        timed = all_codes >= 0
        # The training thread may log a time that it read just before the last batch was cut.
        times = np.maximum.accumulate(np.append(values[timed], until_ns))
        codes = all_codes[timed]
        real = codes != OWN
        real[0] = True
        spans = np.diff(times).astype(np.float64)
        # A mark belongs to the next interval, which is also where the pause that made it is counted.
        following = np.cumsum(all_codes > OWN) + (codes[0] == OWN)
        count = int(real.sum())
        own = np.bincount(np.cumsum(real)[~real], spans[~real], count + 1).astype(np.float64)
        edges = np.append(times[0], times[1:][real])
        edges[-1] = times[-1]
        place, calls, env_calls, env_steps, updates = self._columns[:, codes[real]]
        wall = np.maximum(spans[real] - self._event_ns, 0)

        marks = np.flatnonzero(all_codes == BURST)
        states = np.append(self._seen, values[marks] > 0)
        seen = states[np.searchsorted(following[marks], np.arange(count), side="right")]
        self._seen = bool(states[-1])
        last = self._events[int(codes[real][-1])].place
        self._open = [self._resume_code[last], int(times[-1])]

        anchors = np.array([self._index[item.anchor or item] for item in places])
        first, kind = _stretches(anchors[place], wall, seen)
        marks = np.flatnonzero(all_codes == CPU)
        cpu = self._spread_cpu(following[marks], np.append(values[marks], cpu_ns), kind, wall, own, seen)
        amounts, mix_row, mix, unexplained = self._unfold(
            anchors, place, first, kind, np.array([wall, cpu, calls]), seen
        )

        total = float(times[-1] - times[0])
        amounts[_WALL, 0] += total - wall.sum()
        amounts[_CPU, 0] += max(cpu_ns - self._cpu_ns - cpu.sum(), 0)
        self._cpu_ns = cpu_ns
        starts = times[:-1][real]
        ends = times[1:][real]
        resetting = np.array([item.resetting for item in places])[place]
        return Sums(
            places,
            wall_ns=amounts[_WALL],
            cpu_ns=amounts[_CPU],
            calls=amounts[_CALLS],
            env_calls=int(env_calls.sum()),
            env_steps=int(env_steps.sum()),
            updates=int(updates.sum()),
            own_ns=float(own.sum()),
            timer_ns=float(total - wall.sum() - own.sum()),
            unexplained_ns=unexplained,
            intervals=Intervals(edges, place, wall, cpu, calls, seen, mix_row, mix),
            steps=self._env_calls(places, place, env_calls, starts, ends, wall),
            resets=(starts[resetting], ends[resetting]),
        )

    def _learn_events(self) -> list[Place]:
        events = self._events[:]  # the training thread may add to them
        if len(events) > self._columns.shape[1]:
            for event in events:
                self._index.setdefault(event.place, len(self._index))
            self._columns = np.array([(self._index[event.place], *event[1:]) for event in events]).T
            self._resume_code = {event.place: code for code, event in enumerate(events) if not any(event[1:])}
            grow = ((0, 0), (0, len(self._index) - self._rates.shape[1]))
            self._rates = np.pad(self._rates, (*grow, (0, 0)))
            self._samples = {key: (count, np.pad(sample, grow)) for key, (count, sample) in self._samples.items()}
        return list(self._index)

    def _spread_cpu(
        self, positions: Ints, readings: Ints, kind: Ints, wall: Floats, own: Floats, seen: Flags
    ) -> Floats:
        """Each interval's CPU time. `readings` were taken before the intervals at `positions`, and at the end."""
        reading = np.searchsorted(positions, np.arange(len(wall) + 1), side="right")
        size = len(readings)
        used = np.diff(readings, prepend=self._cpu_ns) - np.bincount(reading, own, size)
        reading = reading[:-1]
        used = np.maximum(used - np.bincount(reading, minlength=size) * self._event_ns, 0)
        rate = (used / np.maximum(np.bincount(reading, wall, size), 1))[reading]

        # In a burst every change of phase has a reading, so there that rate is the rate of the interval's phase.
        learnt = np.array([np.bincount(kind, amount * seen, self._rates[0].size) for amount in (wall, wall * rate)])
        learnt = learnt.reshape(self._rates.shape)
        self._rates = self._rates * np.where(learnt[0] > 0, 0.5, 1.0) + learnt
        # A kind that no burst has met is taken to be like the rest of its anchor.
        taught = np.where(self._rates[0] > 0, self._rates, self._rates.sum(axis=2, keepdims=True)).reshape(2, -1)
        known = (taught[0] > 0)[kind] & ~seen
        expected = wall * np.where(known, (taught[1] / np.maximum(taught[0], 1))[kind] + 1e-3, rate)
        # A long interval always ends at a reading, and gets what the short ones before it leave.
        long = wall >= CPU_GAP_NS
        short_cpu = np.bincount(reading, expected * ~long, size)
        long_wall = np.bincount(reading, wall * long, size)
        to_short = np.where(long_wall > 0, np.minimum(short_cpu, used), used)
        long_rate = (used - to_short) / np.maximum(long_wall, 1)
        return np.where(long, wall * long_rate[reading], expected * (to_short / np.maximum(short_cpu, 1e-9))[reading])

    def _unfold(
        self, anchors: Ints, place: Ints, first: Flags, kind: Ints, amounts: Floats, seen: Flags
    ) -> tuple[Floats, Ints, Floats, float]:
        """Amounts by place, with the time between bursts handed to the sampled places."""
        size = len(anchors)
        stretch = np.cumsum(first) - 1
        hides = np.bincount(anchors, minlength=size)[anchors[place]] > 1

        # The first and last stretches are cut off by the batch's ends, so their lengths would mislead.
        teaches = np.flatnonzero(seen & hides & (stretch > 0) & (stretch < stretch[-1]))
        for key in np.unique(kind[teaches]).tolist():
            rows = teaches[kind[teaches] == key]
            sample = np.array([np.bincount(place[rows], amount, size) for amount in amounts[:, rows]])
            count = float(first[rows].sum())
            old_count, old = self._samples.get(key, (0.0, sample))
            keep = 1 / (1 + count / 16) if old_count else 0.0
            self._samples[key] = (old_count * keep + count, old * keep + sample)

        blind = ~seen & hides
        known = (amounts[_WALL] * ~blind, amounts[_CPU] * ~blind, amounts[_CALLS])
        totals = np.array([np.bincount(place, amount, size) for amount in known], np.float64)
        keys, row = np.unique(kind[blind], return_inverse=True)
        hidden = [np.bincount(row, amount[blind], len(keys)) for amount in (amounts[_WALL], amounts[_CPU], first)]
        mix = np.vstack([np.eye(size), np.zeros((len(keys), size))])
        unexplained = 0.0
        for index, (key, wall, cpu, stretches) in enumerate(zip(keys.tolist(), *hidden, strict=True)):
            home = key // _LENGTHS
            like = [other for other, (_, sample) in self._samples.items() if other // _LENGTHS == home]
            nearest = min(like, key=lambda other: abs(other - key - 0.1), default=None)
            shares = cpu_shares = mix[home]
            if nearest is not None and self._samples[nearest][1][_WALL].any():
                count, sample = self._samples[nearest]
                shares = sample[_WALL] / sample[_WALL].sum()
                cpu_shares = sample[_CPU] / sample[_CPU].sum() if sample[_CPU].any() else shares
                totals[_CALLS] += sample[_CALLS] * (stretches / count) * (1 - mix[home])
            if nearest is None or key > nearest + 1:
                unexplained += wall
            totals[_WALL] += wall * shares
            totals[_CPU] += cpu * cpu_shares
            mix[size + index] = shares
        mix_row = place.copy()
        mix_row[blind] = size + row
        return totals, mix_row, mix, unexplained

    def _env_calls(
        self, places: Sequence[Place], place: Ints, entries: Ints, starts: Ints, ends: Ints, wall: Floats
    ) -> EnvCalls:
        inside = np.array([item.stepping for item in places])[place]
        stepping = np.array([item.stepping and not item.resetting for item in places])[place]
        begins = inside & ~np.append(False, inside[:-1])
        finishes = inside & ~np.append(inside[1:], True)
        start = starts[begins]
        step = np.bincount(np.cumsum(begins), wall * stepping, len(start) + 1)[1:]
        counted = entries[begins] > 0  # not the first half of a step that is made in two calls
        if inside[0] and self._open_step[0]:
            start[0], step[0], counted[0] = self._open_step[0], step[0] + self._open_step[1], True
        self._open_step = (int(start[-1]), float(step[-1])) if inside[-1] and counted[-1] else (0, 0.0)
        done = int(finishes.sum())
        keep = counted[:done]
        return EnvCalls(start[:done][keep], ends[finishes][keep], step[:done][keep])


def _stretches(anchor: Ints, wall: Floats, seen: Flags) -> tuple[Flags, Ints]:
    """For each interval: whether it begins a stretch with one anchor, and that stretch's kind (anchor and length)."""
    first = np.append(True, (anchor[1:] != anchor[:-1]) | (seen[1:] != seen[:-1]))
    stretch = np.cumsum(first) - 1
    lengths = np.log2(np.bincount(stretch, wall) + 1).astype(np.int64)
    return first, anchor * _LENGTHS + lengths[stretch]
