"""Samples as plain data: the stack with its names, and the frame on it whose line is the one to look at."""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import NamedTuple

from rlprof_tracking.measure.sampler.frames import FrameReader, Frames, line_index
from rlprof_tracking.measure.sampler.sampling import RawSample, RawStack, ThreadState
from rlprof_tracking.measure.timing.spans import Place

_MAX_REMEMBERED = 5000


class Sample(NamedTuple):
    time_ns: int
    weight_ns: float  #: the time that it stands for
    place: Place
    state: ThreadState
    frames: Frames
    line: int  #: the index of the frame to look at


class SampleReader:
    """A loop has few different stacks, so each is read only once."""

    def __init__(self) -> None:
        self.frames = FrameReader()
        self._stacks: dict[object, tuple[Frames, int]] = {}

    def read(self, raw_samples: Iterable[RawSample], env_packages: Set[str]) -> list[Sample]:
        """Without the samples of our own work. `env_packages` are those in which the base envs are defined."""
        if len(self._stacks) > _MAX_REMEMBERED or env_packages != self.frames.env_packages:
            self.frames = FrameReader(frozenset(env_packages))
            self._stacks = {}
        samples = []
        for time_ns, weight_ns, place, state, stack in raw_samples:
            key = (state, *map(id, stack[::3]), *stack[1::3])
            if key not in self._stacks:
                self._stacks[key] = self._read_stack(stack, state)
            frames, line = self._stacks[key]
            if frames:
                samples.append(Sample(time_ns, weight_ns, place, state, frames, line))
        return samples

    def _read_stack(self, stack: RawStack, state: ThreadState) -> tuple[Frames, int]:
        frames = self.frames.read(stack, state)
        line = line_index(frames, self.frames.env_packages)
        return self.frames.with_source(frames, line) if frames else frames, line
