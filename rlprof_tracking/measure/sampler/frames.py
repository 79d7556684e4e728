"""Turns a raw stack into frames that have names, and frames into the trail of the line to look at."""

from __future__ import annotations

import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from rlprof_tracking.measure.libraries import training_packages
from rlprof_tracking.measure.patch.hiding import OUR_FILES, is_own_work
from rlprof_tracking.measure.sampler.bytecode import Instructions, full_name, has_just_begun, line_at
from rlprof_tracking.measure.sampler.layout import lines_in_short_loops
from rlprof_tracking.measure.sampler.sampling import RawStack, ThreadState
from rlprof_tracking.measure.sampler.sources import Lines, source_of
from rlprof_tracking.records.redaction import quote_line
from rlprof_tracking.records.trails import CHECKING, COLLECTING, Caller, Trail

_STARTS_TRAINING = re.compile(r"learn|fit|train|main|run(_training)?|execute_epoch|__iter__")
#: Library functions that only pass a call on.
_RELAYS = re.compile(
    r"_?(wrap\w*|\w*wrapper|inner\w*|decorat\w*|new_\w+|_?f(unc|n)?|reraise\w*|_call__|call_impl|_enter__|_exit__|"
    r"use_grad)"
)
#: Inside these the user's functions are traced, not run.
_COMPILERS = re.compile(r"jax\..*\.cache_miss|torch\._dynamo\.convert_frame\..*")
#: A call of one of these is a whole phase, and so no cause.
_WHOLE_PHASES = re.compile(r"step(_wait)?|reset|forward|<module>")
_CHECKS = re.compile(r"torch\.distributions\.(constraints\..*|distribution\.(__init__|_validate_sample))")
_INSTALLED = ("<frozen ", *{sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")})
_CHILDS_START = ("multiprocessing.process", "_bootstrap")
_MAX_CALLERS = 6
_MAX_VIA = 4
_MAX_CALLS = 4
_MAX_TEXT = 120


class Frame(NamedTuple):
    code_id: int
    path: str  #: as this machine knows it; never stored
    file: str
    line: int
    module: str
    name: str
    qualified: str  #: the name with its class
    package: str
    is_own: bool
    is_compiler: bool
    source: str = ""  #: for the frame to look at and those that lead straight to it: its line, as that may be stored
    repeats: bool = False  #: for the same frames: the line is in a short loop
    native: str = ""  #: for the innermost frame, the native function that it is in

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.name}"


Frames = tuple[Frame, ...]  #: outermost first


class FrameReader:
    """Remembers what it has read, by the ids of code objects, which it keeps alive meanwhile."""

    def __init__(self, env_packages: frozenset[str] = frozenset()) -> None:
        self.env_packages = env_packages
        self._shown_packages = training_packages() | env_packages
        self._sources: dict[int, Lines] = {}
        self._codes: dict[int, CodeType] = {}
        self._frames: dict[tuple[int, int], Frame | None] = {}
        self._instructions: dict[int, Instructions] = {}
        self._own_work: set[int] = set()

    def read(self, stack: RawStack, state: ThreadState) -> Frames:
        """Without our own frames. Empty where the thread was doing work of ours."""
        for code, offset, variables in zip(stack[:6:3], stack[1:6:3], stack[2:6:3], strict=True):
            self._frame(code, offset, variables)  # so that their ids stay theirs, also if they are left out below
        if state is ThreadState.IN_PYTHON and stack:
            stack = self._step_back(stack)
        frames = [frame for frame in map(self._frame, stack[-3::-3], stack[-2::-3], stack[::-3]) if frame]
        if not frames or not self._own_work.isdisjoint(map(id, stack[::3])):
            return ()
        frames = _within_process(frames)
        for index, frame in enumerate(frames):
            if frame.is_compiler:
                return tuple(frames[: index + 1])
        code, offset, variables = stack[:3]
        is_innermost = frames[-1].code_id == id(code) and self._may_be_shown(frames[-1])
        if is_innermost and (names := self._of(code).called(offset)):
            frames[-1] = frames[-1]._replace(native=full_name(names, variables))
        if state is ThreadState.COLLECTING and frames[-1].native != "gc.collect":
            frames[-1] = frames[-1]._replace(native=COLLECTING)
        return tuple(frames)

    def _step_back(self, stack: RawStack) -> RawStack:
        """From where Python noticed the signal to where the time most likely went."""
        entering = None
        if len(stack) > 3 and has_just_begun(*stack[:2]):
            entering = stack[0].co_name
            stack = stack[3:]
        if not self._may_be_shown(self._frame(*stack[:3])):
            return stack
        return [stack[0], self._of(stack[0]).culprit(stack[1], entering), *stack[2:]]

    def _may_be_shown(self, frame: Frame | None) -> bool:
        """Only such a frame is worth disassembling."""
        return frame is not None and (frame.is_own or frame.package in self._shown_packages)

    def _of(self, code: CodeType) -> Instructions:
        if id(code) not in self._instructions:
            self._instructions[id(code)] = Instructions(code)
        return self._instructions[id(code)]

    def _frame(self, code: CodeType, offset: int, variables: dict[str, Any]) -> Frame | None:
        key = (id(code), offset)
        if key not in self._frames:
            if is_own_work(code):
                self._own_work.add(id(code))
            frame = None if code.co_filename.startswith(OUR_FILES) else _describe(code, offset, variables)
            self._frames[key] = frame
            self._codes[id(code)] = code
        return self._frames[key]

    def with_source(self, frames: Frames, index: int) -> Frames:
        """With the text of one frame's line, and of those that lead straight to it."""
        result = list(frames)
        for number in (index, *_leading_straight(frames, index)):
            frame = frames[number]
            lines = self.source_of(frame)
            source = quote_line(lines, frame.line)[:_MAX_TEXT]
            repeats = number != index and frame.line in lines_in_short_loops(lines)
            result[number] = frame._replace(source=source, repeats=repeats)
        return tuple(result)

    def source_of(self, frame: Frame) -> Lines:
        if frame.code_id not in self._sources:
            self._sources[frame.code_id] = source_of(self._codes[frame.code_id], frame.path)
        return self._sources[frame.code_id]


def _within_process(frames: list[Frame]) -> list[Frame]:
    """A child of multiprocessing has on its stack the code that started it, which does none of its work."""
    starts = [index for index, frame in enumerate(frames) if (frame.module, frame.name) == _CHILDS_START]
    return frames[max(starts, default=0) :]


def _describe(code: CodeType, offset: int, variables: dict[str, Any]) -> Frame:
    # cloudpickle hides the file of what it sends to an env worker.
    path = str(variables.get("__file__")) if code.co_filename == "<dynamic-code>" else code.co_filename
    module = str(getattr(variables.get("__spec__"), "name", None) or variables.get("__name__"))
    parts = PurePath(path).parts or ("",)
    depth = module.count(".") + 1 + (parts[-1] == "__init__.py")
    file = "/".join(parts[-min(depth, max(len(parts) - 1, 1)) :])
    package = module.partition(".")[0]
    is_installed = path.startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(parts)
    # Code that a library generates, such as a dataclass's, has no file. A notebook's and `python -c`'s is `__main__`.
    is_generated = path.startswith("<") and package not in ("__main__", "__mp_main__")
    is_own = (
        package not in training_packages() and not is_generated and (not is_installed or package == _main_package())
    )
    qualified = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    is_compiler = not is_own and bool(_COMPILERS.fullmatch(f"{module}.{code.co_name}"))
    line = line_at(code, offset)
    return Frame(id(code), path, file, line, module, code.co_name, qualified, package, is_own, is_compiler)


def own_line(frames: Iterable[FrameType]) -> str:
    """The innermost line of the user's or of an RL library, as "file:number". `frames` come innermost first."""
    for live in frames:
        module = str(live.f_globals.get("__name__"))
        if not module.startswith("torch.") and not live.f_code.co_filename.startswith(OUR_FILES):
            frame = _describe(live.f_code, live.f_lasti, live.f_globals)
            if frame.is_own or frame.package in training_packages():
                return f"{frame.file[-_MAX_TEXT:]}:{frame.line}"
    return ""


def _main_package() -> str | None:
    """The user's project may itself be installed, and run with `-m`. A tool that is run so has a `__main__.py`."""
    name = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
    return name.partition(".")[0] if "." in name and not name.endswith(".__main__") else None


def line_index(frames: Frames, env_packages: Iterable[str]) -> int:
    """Which frame has the line to look at: the innermost of the user's own code, or of the env's."""
    own = [index for index, frame in enumerate(frames) if frame.is_own or frame.package in env_packages]
    after = own[-1] + 1 if own else 0
    libraries = training_packages()
    library = [index for index in range(after, len(frames)) if frames[index].package in libraries]
    if library and (not own or _STARTS_TRAINING.fullmatch(frames[library[0]].name)):
        return library[-1]
    return own[-1] if own else len(frames) - 1


def _leading_straight(frames: Frames, index: int) -> list[int]:
    """The user's frames around the one at `index`, innermost first, up to a library's or the start of the phase."""
    leading = []
    while index and frames[index].is_own and frames[index - 1].is_own:
        inner = frames[index]
        if _WHOLE_PHASES.fullmatch(inner.name) or _STARTS_TRAINING.fullmatch(inner.name):
            break
        index -= 1
        if not inner.name.endswith(("comp>", "<genexpr>")):  # a comprehension is part of its caller's line
            leading.append(index)
    return leading[:_MAX_VIA]


def _caller(frames: Frames, index: int) -> Caller:
    frame = frames[index]
    function = next((outer.name for outer in frames[index::-1] if not outer.name.endswith("comp>")), frame.name)
    return Caller(frame.file[-_MAX_TEXT:], frame.line, function[:_MAX_TEXT], frame.source, frame.repeats)


def make_trail(frames: Frames, index: int, phase: str, part: str, waiting: bool) -> Trail:
    frame = frames[index]
    libraries = training_packages()
    leading = [caller for caller in frames[:index] if caller.is_own or caller.package in libraries]
    callers = tuple(dict.fromkeys(caller.qualified[:_MAX_TEXT] for caller in leading))
    calls = _calls(frames[index + 1 :], frames[-1].native)
    return Trail(
        phase=phase,
        part=part,
        callers=callers[-_MAX_CALLERS:],
        file=frame.file[-_MAX_TEXT:],
        line=frame.line,
        function=frame.name[:_MAX_TEXT],
        source=frame.source,
        is_own=frame.is_own,
        calls=calls,
        waiting=waiting,
        via=tuple(_caller(frames, number) for number in _leading_straight(frames, index)),
    )


def _calls(inside: Sequence[Frame], native: str) -> tuple[str, ...]:
    by_package: dict[str, str] = {}
    for frame in inside:
        if frame.is_compiler:
            by_package["compiler"] = f"{frame.package}.compile"
        elif not _RELAYS.fullmatch(frame.name):
            by_package.setdefault(frame.package, f"{frame.package}.{frame.qualified}")
    calls = [*by_package.values()][:_MAX_CALLS]
    if native and (not calls or native == COLLECTING):
        calls.append(native.lstrip("."))
    elif any(_CHECKS.fullmatch(f"{frame.module}.{frame.name}") for frame in inside):
        calls.append(CHECKING)
    return tuple(call[:_MAX_TEXT] for call in calls)


def stack_text(frames: Frames, index: int) -> tuple[str, ...]:
    """The frames up to the line, and the innermost few after it."""
    first = next((number for number, frame in enumerate(frames[: index + 1]) if frame.is_own), 0)
    shown = (*frames[first : index + 1][-8:], *frames[index + 1 :][-4:])
    return tuple(str(frame)[-2 * _MAX_TEXT :] for frame in shown)
