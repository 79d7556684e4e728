"""Gives a phase to a sample that no timer has claimed: by what is on its stack, else by its place in the loop."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable

from rlprof_tracking.measure.sampler.frames import Frame, Frames
from rlprof_tracking.measure.sampler.layout import BESIDE_UPDATE, generating_lines, lay_out, parse
from rlprof_tracking.measure.sampler.sources import Lines

_BUFFER = r".*(buffer|memory|replay|storage)[\w.]*\."

#: Matched against "module.Class.function" of each frame, outermost first, and against a native function.
_BY_NAME = {
    "warmup": r"importlib\._bootstrap.*",
    "logging": r"(mlflow|wandb|tensorboardx?|torch\.utils\.tensorboard|logging|tqdm|comet_ml|neptune|aim)\..*|print",
    "checkpoint": r"(orbax|safetensors)\..*|.*\.(save\w*|\w*_checkpoint)|_?(cloud)?pickle\.dump",
    "buffer_sample": _BUFFER + r"(sample|get_batch)\w*",
    "buffer_add": _BUFFER + r"(add|append|extend|push|store|insert|put|remember)\w*",
}
_PATTERNS = {phase: re.compile(pattern, re.IGNORECASE) for phase, pattern in _BY_NAME.items()}
_ACTING = re.compile(r"torch\.nn\.modules\.module\..*|.*\.(act|predict|(get|select|choose|sample)_actions?\w*)")
_TENSOR_WORK = ("torch", "jax", "jaxlib", "optax", "flax")
_NO_WORK = ("time.sleep", "gc.collect")


class Estimator:
    """`source_of` gives the lines of a frame's file."""

    def __init__(self, source_of: Callable[[Frame], Lines]) -> None:
        self._source_of = source_of
        # By file: the lines that lead to a step of the env, and those that lead to an update.
        self._leads: defaultdict[str, dict[str, set[int]]] = defaultdict(lambda: {"env_step": set(), "update": set()})
        self._layouts: dict[str, dict[int, str]] = {}
        self._generating: dict[str, dict[int, str]] = {}
        self._named: dict[str, str | None] = {}

    def learn(self, frames: Frames, phase: str) -> None:
        """From a sample in a phase that timers know: its callers' lines lead there."""
        if phase not in ("env_step", "update"):
            return
        for frame in frames:
            is_caller = frame.is_own and not (phase == "env_step" and frame.name == "step")
            if not is_caller and frame.name in ("step", "backward"):
                return
            if is_caller and frame.line not in self._leads[frame.path][phase]:
                self._leads[frame.path][phase].add(frame.line)
                self._layouts.pop(frame.path, None)

    def phase_of(self, frames: Frames) -> str | None:
        names = [f"{frame.module}.{frame.qualified}" for frame in frames]
        first_own = next((index for index, frame in enumerate(frames) if frame.is_own), 0)
        for name in (*names[first_own + 1 :], frames[-1].native):
            if phase := self._by_name(name):
                return phase
        for frame in frames:
            phase = self._by_place(frame) if frame.is_own and frame.native not in _NO_WORK else None
            if phase == BESIDE_UPDATE:
                if generating := self._generating_phase(frames):
                    return generating
                library = frames[-1].native.partition(".")[0] if frames[-1].is_own else frames[-1].package
                phase = "update" if library in _TENSOR_WORK or frame.line in self._leads[frame.path]["update"] else None
            if phase:
                return phase
        if generating := self._generating_phase(frames):
            return generating
        return "inference" if any(map(_ACTING.fullmatch, [*names[first_own:], frames[-1].native])) else None

    def _generating_phase(self, frames: Frames) -> str | None:
        """A loop without an env makes its own data, right beside its update."""
        for frame in frames:
            if frame.name == "generate" and frame.package == "transformers":
                return "generation"
            if frame.is_own and frame.path not in self._generating:
                self._generating[frame.path] = generating_lines(parse(self._source_of(frame)))
            if frame.is_own and (phase := self._generating[frame.path].get(frame.line)):
                return phase
        return None

    def _by_name(self, name: str) -> str | None:
        if name not in self._named:
            self._named[name] = next((phase for phase, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)
        return self._named[name]

    def _by_place(self, frame: Frame) -> str | None:
        if frame.path not in self._layouts:
            leads = self._leads[frame.path]
            self._layouts[frame.path] = lay_out(parse(self._source_of(frame)), leads["env_step"], leads["update"])
        return self._layouts[frame.path].get(frame.line)
