"""The forms in which trainers print their figures and their config. Each gives the keys that a tracker would get."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator

from rlprof_tracking.trainer_logs.log import LogRow, TrainerLog, flattened

_REST_OF_LINE = re.compile(r".*\n?")


class EntryForm:
    """An entry reaches from `start` to the next `end`."""

    sign: str  #: a text that every start holds, which is far quicker to search for than the start
    start: re.Pattern[str]
    end = _REST_OF_LINE

    def __init__(self, log: TrainerLog) -> None:
        self.log = log

    def rows(self, start: re.Match[str], body: str) -> Iterable[LogRow]:
        raise NotImplementedError


def console_forms(log: TrainerLog) -> list[EntryForm]:
    rows = (VerlRow, SkyRlDict, SlimeDict, SlimeRolloutDict, OpenRlhfDict, RslRlIteration, RlGamesRates)
    return [form(log) for form in (CommandLine, VerlConfig, *rows)]


def _before(start: re.Match[str]) -> str:
    """What stands on the line before the entry."""
    line_start = start.string.rfind("\n", 0, start.start()) + 1
    return start.string[line_start : start.start()]


class CommandLine(EntryForm):
    """`python -m verl.trainer.main_ppo trainer.test_freq=5`, as `set -x` and `ray job submit` echo it."""

    sign = "-m "
    start = re.compile(r" -m +[\w.]*main\w* ")
    _OVERRIDE = re.compile(r"""\s['"]?\+*(\w+(?:\.\w+)+)=([^\s'"]+)""")

    def rows(self, start: re.Match[str], body: str) -> Iterable[LogRow]:
        self.log.config.update(self._OVERRIDE.findall(f" {body}"))
        return ()


class VerlConfig(EntryForm):
    """The whole config as `pprint` lays it out, with Ray's prefix on each line and others' lines in between."""

    sign = "{'actor_rollout_ref"
    start = re.compile(r"\{'actor_rollout_ref': ")
    # Keys are sorted, and no section after the trainer's holds a switch of ours.
    end = re.compile(r"'trainer': \{(?s:.*?)\}(?=\}\s*\n|,\s*\n(?:[^\n]*\) )? '\w+': )")
    _RAY_PREFIX = re.compile(r".*?\(\w+ pid=\d+[^)]*\)")
    _CONTINUATION = re.compile(r" +['\"\[{\d]")

    def rows(self, start: re.Match[str], body: str) -> Iterable[LogRow]:
        first, *later = body.split("\n")
        has_prefix = bool(self._RAY_PREFIX.match(_before(start)))
        lines = [self._RAY_PREFIX.sub("", line, count=1) if has_prefix else line for line in later]
        own_lines = [line for line in lines if self._CONTINUATION.match(line)]
        # If it is torn, the command line may still tell the values.
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
            config = ast.literal_eval("\n".join([start[0] + first, *own_lines, "}"]))
            self.log.config.update(flattened(config, "."))
        return ()


class VerlRow(EntryForm):
    """`step:3 - timing_s/gen:24.7 - perf/throughput:59.1`"""

    sign = "step:"
    start = re.compile(r"step:(?<!\wstep:)(\d{1,12})(?= - )")
    _FIELD = re.compile(r" - ([^:\n]+):(\S+)")
    _SAMPLE = re.compile(r"\[(?:prompt|response|ground_truth)\]")

    def rows(self, start: re.Match[str], body: str) -> Iterator[LogRow]:
        fields = self._FIELD.findall(body)
        if not fields or self._SAMPLE.search(_before(start)):
            return
        if not body.endswith("\n"):
            # The last value may have lost digits. If it is a timer's, more timers may have followed.
            last_key, _ = fields.pop()
            if last_key.startswith(("timing_s/", "timing/")):
                self.log.notes.append(f"the last line is cut off, so step {start[1]} is left out")
                return
        yield LogRow(int(start[1]), dict(fields))


class _PrintedDict(EntryForm):
    end = re.compile(r"\}[^\n,]*(?:\n|\Z)")
    _ITEM = re.compile(r"'([^'\n]+)': ([^,}\n]+)")

    def rows(self, start: re.Match[str], body: str) -> Iterator[LogRow]:
        yield LogRow(int(start[1]), dict(self._ITEM.findall(body)))


class SkyRlDict(_PrintedDict):
    """`Step 3:`, and then a dict with a line for each key."""

    sign = "Step "
    start = re.compile(r"Step (\d{1,12}):[ \t]*\n")
    end = re.compile(r"'[^'\n]+/[^'\n]+': [^,{}\n]+\}")


class SlimeDict(_PrintedDict):
    sign = "{"
    start = re.compile(r"perf (\d{1,12}): \{")


class SlimeRolloutDict(_PrintedDict):
    sign = "{"
    start = re.compile(r"rollout (\d{1,12}): \{")


class OpenRlhfDict(_PrintedDict):
    sign = "Global step "
    start = re.compile(r"Global step (\d{1,12}): \{")


class RslRlIteration(EntryForm):
    """A block of labelled lines under `Learning iteration 3/1500`."""

    sign = "Learning iteration "
    start = re.compile(r"Learning iteration (\d{1,12})/")
    end = re.compile(r"Iteration time:")
    _FIGURES = (
        ("Perf/collection_time", re.compile(r"ollection(?: time)?: *([\d.]+)s")),
        ("Perf/learning_time", re.compile(r"earning(?: time:)? *([\d.]+)s")),
        ("Perf/total_fps", re.compile(r"(?:Computation|Steps per second): *(\d+)")),
        ("Train/mean_reward", re.compile(r"Mean (?:total )?reward: *(\S+)")),
    )

    def rows(self, start: re.Match[str], body: str) -> Iterator[LogRow]:
        found = {key: pattern.search(body) for key, pattern in self._FIGURES}
        yield LogRow(int(start[1]), {key: figure[1] for key, figure in found.items() if figure})


class RlGamesRates(EntryForm):
    """A line of rates. The seconds follow from the frames of an epoch, which take two lines to tell."""

    sign = "fps step and policy inference: "
    start = re.compile(
        r"fps step: (\d+\.?\d*) fps step and policy inference: (\d+\.?\d*) +fps total: (\d+\.?\d*) "
        r"epoch: (\d{1,12})\S* frames: (\d+)"
    )

    def __init__(self, log: TrainerLog) -> None:
        super().__init__(log)
        self._previous: tuple[int, float] | None = None  # epoch and frames
        self._epoch_frames = 0.0
        self._waiting: list[tuple[int, list[float]]] = []

    def rows(self, start: re.Match[str], body: str) -> Iterator[LogRow]:
        *rates, _, frames = map(float, start.groups())
        epoch = int(start[4])
        is_whole = body.endswith("\n")  # or the frames may have lost digits
        if self._previous and is_whole and epoch == self._previous[0] + 1 and frames > self._previous[1]:
            self._epoch_frames = frames - self._previous[1]
        self._previous = (epoch, frames)
        if all(rates):
            self._waiting.append((epoch, rates))
        while self._epoch_frames and self._waiting:
            yield self._row(*self._waiting.pop(0))

    def _row(self, epoch: int, rates: list[float]) -> LogRow:
        env_s, acting_s, total_s = (self._epoch_frames / rate for rate in rates)
        metrics = {
            "performance/step_fps": rates[0],
            "performance/step_time": env_s,
            "performance/step_inference_time": acting_s,
            "performance/rl_update_time": total_s - acting_s,
        }
        return LogRow(epoch, metrics)
