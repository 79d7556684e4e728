"""Finds the runs under some folders, each once, and reads what they used."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlprof_tracking.accounting.usage import AMOUNTS, RunUsage, add_up_usage, env_id
from rlprof_tracking.analysis.compare.grouping import seed_of
from rlprof_tracking.analysis.compare.learning import Attempt, shared_target
from rlprof_tracking.analysis.compute import compute_report
from rlprof_tracking.analysis.returns import SPENDING, LearningCurve, episode_return
from rlprof_tracking.live.run import Run, load_runs
from rlprof_tracking.live.sources import holds_runs, is_remote, logs_in
from rlprof_tracking.records import folder
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window, WindowSum
from rlprof_tracking.trainer_logs.gathering import NoTimersError

#: Windows that take less room than this are read about as fast as the summary that was derived from them.
_SMALL_BYTES = 16_384
#: A run's last window holds all the sampled stacks that no earlier one stored.
_MAX_LINE_BYTES = 2**18
_ALWAYS_REPORTED = ("wall_hours", "cpu_cores", "cpu_core_hours", "env_steps")


@dataclass(frozen=True)
class _Stored:
    path: Path
    meta: RunMeta
    size: int  #: of the windows


def usage_under(
    sources: Sequence[str],
    by: str | None,
    target: float | None,
    warn: Callable[[str], None],
    trainer: str | None = None,
    tracking_uri: str | None = None,
) -> dict[str, Any]:
    """The result of `rlprof usage --json`. By default the target is the runs' own, if they share it and an env."""
    skipped: dict[Path, str] = {}
    roots = []
    fetched: list[Run] = []  # their folders last as long as they do
    for source in sources:
        path = Path(source).expanduser()
        if not is_remote(source) and (holds_runs(path) or not logs_in(path)):
            roots.append(path)
            continue
        try:
            fetched += [run for _, run in load_runs(source, trainer=trainer, tracking_uri=tracking_uri)]
        except NoTimersError:
            if not path.is_dir():
                raise
    found = _find_runs([*roots, *(run.run_dir for run in fetched)], skipped)
    metas = [copies[0].meta for copies in found]
    if target is None and len({env_id(meta) for meta in metas}) == 1:
        target = shared_target(metas)
    runs, copies = _read_runs(found, target, skipped)
    for path, reason in skipped.items():
        warn(f"skipped {path}: {reason}")
    if not runs:
        what = "no readable run" if skipped else "no run"
        raise ValueError(f"there is {what} under {', '.join(sources)}")
    tags = sorted({tag for run in runs for tag in run.meta.tags})
    if by is not None and by not in tags:
        warn(f"no run has the tag {by!r}; their tags: {', '.join(tags) or 'none'}")
    unread = [{"path": str(path), "reason": reason} for path, reason in skipped.items()]
    return {**add_up_usage(runs, by, target), "copies": copies, "skipped": unread}


def _find_runs(roots: Sequence[Path], skipped: dict[Path, str]) -> list[list[_Stored]]:
    """The folders of each run."""
    # Trackers copy a run's files, at each stop of a run that is resumed. All copies begin alike.
    alike: defaultdict[tuple[str, int, bytes], list[_Stored]] = defaultdict(list)
    for path in _run_folders(roots, skipped):
        try:
            meta = folder.read_meta(path)
            if not folder.source_path(path, folder.WINDOWS).is_file():
                raise ValueError(f"it has no {folder.WINDOWS}")
            with folder.source_path(path, folder.WINDOWS).open("rb") as windows:
                first_line = windows.readline(_MAX_LINE_BYTES)
                size = windows.seek(0, os.SEEK_END)
            alike[meta.name, meta.started_unix_ms, first_line].append(_Stored(path, meta, size))
        except (ValueError, OSError) as error:
            skipped[path] = str(error)
    return list(alike.values())


def _read_runs(
    found: Sequence[list[_Stored]], target: float | None, skipped: dict[Path, str]
) -> tuple[list[RunUsage], int]:
    """The runs, and how many more folders repeat one of them."""
    runs = []
    repeats = 0
    for copies in found:
        # The longest is the latest. Among equals the run's own folder, which knows whether it is still going.
        copies.sort(key=lambda stored: (stored.size, stored.path.name == stored.meta.name))
        while copies:
            stored = copies.pop()
            try:
                runs.append(_usage(stored, target))
            except (ValueError, OSError) as error:
                skipped[stored.path] = str(error)
            else:
                repeats += len(copies)
                break
    return runs, repeats


def _run_folders(roots: Sequence[Path], skipped: dict[Path, str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        skipped[Path(error.filename)] = error.strerror or str(error)

    seen: set[str] = set()
    for root in roots:
        if not root.is_dir():
            raise ValueError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}")
        for path, folders, files in os.walk(root, onerror=note, followlinks=True):
            real = os.path.realpath(path)
            if real in seen:
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            if folder.META in files or folder.WINDOWS in files:
                yield Path(path)


def _usage(stored: _Stored, target: float | None) -> RunUsage:
    if stored.size > _SMALL_BYTES and (usage := _from_summary(stored, target)):
        return usage
    # A `History` would also make series, which cost more than all the rest in a short run.
    sums: defaultdict[int, WindowSum] = defaultdict(WindowSum, {0: WindowSum()})
    curve = LearningCurve()
    for window in folder.read_windows(stored.path):
        sums[window.rank].add(window, returns=window.returns[-1:])
        if target is not None and window.rank == 0:
            curve.add(window)
    ranks = [sums[rank].total() for rank in sorted(sums)]
    attempt = None if target is None else Attempt.of(curve, ranks, target, seed_of(stored.meta))
    return RunUsage(stored.meta, compute_report(ranks, stored.meta), episode_return(ranks), attempt)


def _summarised(meta: RunMeta, summary: Mapping[str, Any], target: float | None) -> RunUsage:
    """Raises `LookupError` if the summary does not tell of `target`, and `ValueError` if it is not sound."""
    compute = summary["compute"]
    mean = summary.get("episode_return")
    attempt = None
    if target is not None and mean is None:
        attempt = Attempt(None, {}, None)
    elif target is not None:
        result = summary["to_target"]
        if result["target_return"] != target:
            raise LookupError(target)
        if result["reached"]:
            spent = {name: result[name] for name in SPENDING}
        else:
            spent = {name: compute.get(name) or None for name in SPENDING}
        currency = compute.get("currency", "") if "cost" in compute else None
        attempt = Attempt(bool(result["reached"]), spent, currency, seed_of(meta))
    figures = [mean, *attempt.spent.values()] if attempt else [mean]
    if not all(figure is None or math.isfinite(figure) for figure in figures):
        raise ValueError("a figure is not finite")
    return RunUsage(meta, compute, mean, attempt)


def _from_summary(stored: _Stored, target: float | None) -> RunUsage | None:
    """From `summary.json`, if that is sound and covers every window."""
    summary_path = stored.path / folder.SUMMARY
    windows_path = folder.source_path(stored.path, folder.WINDOWS)
    try:
        summary = json.loads(summary_path.read_bytes())
        compute: dict[str, Any] = summary["compute"]
        amounts = [compute[name] for name in _ALWAYS_REPORTED]
        amounts += [compute.get(name, 0) for name in (*AMOUNTS, "cost")]
        amounts += compute.get("cost_by_currency", {}).values()
        is_sound = all(0 <= amount < math.inf for amount in amounts)
        if not is_sound or stored.meta.status == "running" or summary["status"] != stored.meta.status:
            return None
        usage = _summarised(stored.meta, summary, target)
        is_newer = summary_path.stat().st_mtime_ns >= windows_path.stat().st_mtime_ns
        has_last_step = _last_window(windows_path, stored.size).step == compute["env_steps"] > 0
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # it is only derived; the windows decide whether the run is damaged
    # Either sign can be missing from a good summary: copying changes file times, and the steps of a loaded model or
    # of many ranks are not the run's. But a run that was resumed and killed keeps an old summary, so it needs both.
    if stored.meta.status == "interrupted":
        return usage if is_newer and has_last_step else None
    return usage if is_newer or has_last_step else None


def _last_window(path: Path, size: int) -> Window:
    with path.open("rb") as file:
        file.seek(max(size - _MAX_LINE_BYTES, 0))
        _, _, last_line = file.read().rstrip().rpartition(b"\n")
    return Window.from_line(last_line)
