"""The figures of a saved file or of a tracker's run: reads it, and hands it to the module for its kind."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlprof_tracking.analysis.arrays import profile_env_wrappers, track_gpu_utilization
from rlprof_tracking.records.folder import WINDOWS
from rlprof_tracking.records.user_files import MIB, TooLargeError, parse_json
from rlprof_tracking.saved_logs.clocks import align, with_pauses
from rlprof_tracking.saved_logs.columns import Sheet
from rlprof_tracking.saved_logs.contents import Content, read_content
from rlprof_tracking.saved_logs.figures import with_gpu_hours
from rlprof_tracking.saved_logs.formats.mlflow_run import read_mlflow_run
from rlprof_tracking.saved_logs.reading_figures import reading_figures, reading_phase_figures
from rlprof_tracking.saved_logs.readings import GpuLog, read_gpu_log
from rlprof_tracking.saved_logs.timings import PhaseIntervals, interval_figures, read_intervals, run_of, wrapper_figures
from rlprof_tracking.saved_logs.trace import trace_figures

#: The limit for JSON other than a trace, whose events are dropped as they are parsed.
MAX_CHARACTERS = 128 * MIB

_TRACE = re.compile(r'"traceEvents"|\A\s*\[\s*\{')


@dataclass(frozen=True)
class Hints:
    """What the user says about a file: the flags of `rlprof analyze`."""

    columns: Sequence[str] | None = None
    period_s: float | None = None
    gpu_count: int | None = None
    phases: Path | None = None
    phases_offset_s: float | None = None
    picks: Sequence[str] = ()  #: of `--phase`

    def check_apply_to(self, kind: str) -> None:
        if self.picks and kind != "trace":
            hint = "--phases adds intervals to a log"
            raise ValueError(f"--phase picks annotations of a trace, and this is not one; {hint}")
        for_logs = {"--period-s": self.period_s, "--gpu-count": self.gpu_count, "--phases": self.phases}
        for flag, value in for_logs.items():
            if value is not None and kind != "readings":
                raise ValueError(f"{flag} is for nvidia-smi logs and the like, and this is not one")
        if self.columns is not None and kind in ("trace", "arguments"):
            raise ValueError("--columns is for tables, and this is JSON")


def analyze(path: Path, hints: Hints, notes: list[str]) -> dict[str, Any]:
    """The result of `rlprof analyze --json`. Whatever was assumed or left out is added to `notes`.

    Raises:
        ValueError: For a file that is damaged, ambiguous or too large; the message names the cause and the line.
    """
    with _about(path):
        content = read_content(path, hints.columns, hints.period_s is not None, notes)
        kind = _kind(content)
        hints.check_apply_to(kind)
        if isinstance(content, str) and kind == "trace":
            return {"gpus": trace_figures(content, hints.picks, notes)}
        if isinstance(content, str):
            return _call_with_arguments(content)
        if isinstance(content, Sheet):
            return wrapper_figures(content, notes) if kind == "wrappers" else _of_intervals(path, content, notes)
        log = read_gpu_log(content, hints.period_s, hints.gpu_count, notes)
    del content  # a long log's rows take as much memory as all that follows
    return {"gpus": _of_log(path, log, hints, notes)}


def analyze_mlflow_run(run_id: str, tracking_uri: str | None, hints: Hints, notes: list[str]) -> dict[str, Any]:
    """As `analyze`, from the run's system metrics, and with its GPU hours."""
    source = f"mlflow:{run_id}"
    with _about(source):
        hints.check_apply_to("readings")
        if hints.columns is not None:
            raise ValueError("--columns is for tables, and this is a run")
        rows = read_mlflow_run(run_id, tracking_uri)
        log = read_gpu_log([rows], hints.period_s, hints.gpu_count, notes)
    gpus = _of_log(source, log, hints, notes)
    if unused := [gpu for gpu, figures in gpus.items() if figures["avg_gpu_util_pct"] == 0]:
        why = "MLflow logs every GPU of the machine, even one that the run did not hold"
        notes.append(f"never busy, and counted in the totals: GPU {', '.join(unused)}; {why}")
    return with_gpu_hours(gpus)


@contextmanager
def _about(source: Path | str) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        raise TooLargeError(f"{source}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except MemoryError:
        raise TooLargeError(f"{source}: there is not enough memory to read it; cut out a shorter stretch") from None


def _kind(content: Content) -> str:
    if isinstance(content, str):
        return "trace" if _TRACE.search(content) else "arguments"
    return content.kind if isinstance(content, Sheet) else "readings"


def _of_intervals(path: Path, table: Sheet, notes: list[str]) -> dict[str, Any]:
    gpu_notes: defaultdict[str, list[str]] = defaultdict(list)
    gpus = {gpu: interval_figures(own, gpu_notes[gpu]) for gpu, own in read_intervals(table, notes).items()}
    run = run_of(path)
    if run and not run.on_gpu:
        notes.append("this run trained on the CPU, so what is shown as GPU 0 is the CPU's utilisation")
    notes += _by_gpu(gpu_notes)
    return {"gpus": gpus}


def _of_log(source: Path | str, log: GpuLog, hints: Hints, notes: list[str]) -> dict[str, dict[str, Any]]:
    gpu_notes: defaultdict[str, list[str]] = defaultdict(list)
    phases = _read_phases(hints.phases, notes) if hints.phases else {}
    with _about(source):
        gpus = {gpu: reading_figures(own.time_ms, own.util_pct, gpu_notes[gpu]) for gpu, own in log.gpus.items()}
        if hints.phases:
            aligned = align(log, phases, run_of(hints.phases), hints.phases_offset_s, notes)
            for gpu, (time_ms, intervals) in aligned.items():
                gpus[gpu] |= reading_phase_figures(time_ms, log.gpus[gpu].util_pct, intervals, gpu_notes[gpu])
    notes += _by_gpu(gpu_notes)
    return gpus


def _by_gpu(gpu_notes: dict[str, list[str]]) -> list[str]:
    return [f"GPU {gpu}: {note}" for gpu, own in gpu_notes.items() for note in own]


def _read_phases(path: Path, notes: list[str]) -> dict[str, PhaseIntervals]:
    own_notes: list[str] = []
    with _about(path):
        table = read_content(path, names=None, has_period=False, notes=own_notes)
        if not isinstance(table, Sheet) or table.kind != "intervals":
            raise ValueError("--phases needs a table with the columns start_ms, end_ms and phase")
        phases = read_intervals(table, own_notes)
    if run_of(path) and (path.parent / WINDOWS).is_file():
        phases = {gpu: with_pauses(intervals, path.parent) for gpu, intervals in phases.items()}
    notes += [f"{path}: {note}" for note in own_notes]
    return phases


def _call_with_arguments(text: str) -> dict[str, Any]:
    """Calls the array function whose arguments this JSON holds. The function checks their values."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the JSON is over the limit of {MAX_CHARACTERS // MIB} MiB for anything but a trace")
    document = parse_json(text)
    items = document.items() if isinstance(document, dict) else ()
    given = {re.sub(r"[ -]", "_", key.strip().lower()): value for key, value in items}
    functions = (track_gpu_utilization, profile_env_wrappers)
    needs = {function: inspect.signature(function).parameters for function in functions}
    meant = [function for function, names in needs.items() if given.keys() & names]
    if len(meant) != 1:
        choices = "; or ".join(map(", ".join, needs.values()))
        raise ValueError(f"the JSON must hold one of: traceEvents; or {choices}")
    (function,) = meant
    if missing := [name for name in needs[function] if name not in given]:
        raise ValueError(f"the JSON has no {' and no '.join(missing)}")
    figures = function(*(given[name] for name in needs[function]))
    return figures if function is profile_env_wrappers else {"gpus": {"0": figures}}
