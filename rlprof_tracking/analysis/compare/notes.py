"""The reasons for caution that go with a comparison."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlprof_tracking.analysis.compare.grouping import Grouping, Settings, differing_but_for_seeds
from rlprof_tracking.analysis.compare.groups import RunGroup
from rlprof_tracking.analysis.compare.learning import Attempts
from rlprof_tracking.analysis.compare.pace import Pace
from rlprof_tracking.analysis.noise import MIN_WINDOWS

_MAX_LISTED = 4
#: Runs whose waits for a core differ by so many points of their time cannot be compared by wall time.
_UNEQUAL_PCT = 5.0


def _some(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED])
    rest = len(names) - _MAX_LISTED
    return f"{listed} and {rest} more" if rest > 0 else listed


def about_runs(paces: Sequence[Pace], unit: str) -> Iterator[str]:
    names_by_doubt: defaultdict[str, list[str]] = defaultdict(list)
    for pace in paces:
        if not pace.rate:
            names_by_doubt[f"no {unit.replace('_', ' ')}s"].append(pace.name)
        elif not pace.is_steady:
            names_by_doubt["no steady state, so {its} figures are those of {its} warm-up"].append(pace.name)
        status = pace.run.meta.status
        if status not in ("finished", "stopped"):
            names_by_doubt[f"the status {status}"].append(pace.name)
    for doubt, names in names_by_doubt.items():
        if len(names) == 1:
            yield f"{names[0]} has {doubt.replace('{its}', 'its')}"
        else:
            yield f"{_some(names)} have {doubt.replace('{its}', 'their')}"


def about_starving(paces: Sequence[Pace]) -> str | None:
    waits = {pace.name: pct for pace in paces if (pct := pace.part.figures["cpu_contention_pct"]) is not None}
    if not waits or max(waits.values()) - min(waits.values()) < _UNEQUAL_PCT:
        return None
    most = max(waits, key=waits.__getitem__)
    least = min(waits, key=waits.__getitem__)
    return (
        f"the runs were starved unequally: {most} waited for a core {waits[most]:.0f} % of the time and {least} "
        f"{waits[least]:.0f} %; if other jobs caused that, --basis cpu compares CPU time instead"
    )


def about_basis(paces: Sequence[Pace], basis: str) -> Iterator[str]:
    if basis == "cpu" and any(pace.run.meta.on_gpu for pace in paces):
        yield "CPU time leaves out the GPU's work, and any sleep or wait"


def about_grouping(grouping: Grouping, groups: Sequence[RunGroup], settings: Sequence[Settings]) -> Iterator[str]:
    mixed = []
    for (name, members), group in zip(grouping, groups, strict=True):
        if len(group.paces) < len(members):
            yield f"a run that was given more than once counts once in {name}"
        mixed += differing_but_for_seeds([settings[index] for index in members])
    if mixed:
        keys = list(dict.fromkeys(mixed))
        yield f"runs of one group also differ in {_some(keys)}, which counts as noise"


def about_noise(groups: Sequence[RunGroup], entries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    timed = [group for group in groups if group.timed]
    singles = [group for group in timed if len(group.timed) == 1]
    if len(timed) < 2 or not singles:
        return
    if len(singles) < len(timed):
        names = _some([group.name for group in singles])
        yield f"with a single run of {names}, the range cannot see how that varies, and takes it to be as the others do"
        return
    short = [group.name for group in singles if group.timed[0].part.window_count < MIN_WINDOWS]
    if short:
        yield (
            f"the noise of {_some(short)} is unknown: it takes several runs of a setting, "
            f"or {MIN_WINDOWS} windows after warm-up (run longer or lower interval_s)"
        )
    if any(entry["noise_from"] == "windows" for entry in entries):
        yield (
            "with single runs, the range cannot see what lasts a whole run, such as its seed or another job on the "
            "machine; compare three seeds of each setting"
        )


def about_returns(groups: Sequence[RunGroup], target: float | None) -> Iterator[str]:
    runs = [pace.run for group in groups for pace in group.paces]
    without_returns = [run.name for run in runs if not run.has_returns]
    if without_returns and target is not None:
        yield f"no returns were recorded for {_some(without_returns)}, so what the target costs there is unknown"
    if len(without_returns) == len(runs) or len(groups) < 2:
        return
    envs = sorted({str(run.meta.env["id"]) for run in runs if run.meta.env.get("id")})
    if len(envs) > 1:
        yield f"the returns are of different envs: {_some(envs)}"
    elif target is None:
        yield "a faster run is not always a better one; --target-return compares what it costs to learn"


def about_attempts(groups: Mapping[str, Attempts], cheapest: Mapping[str, Any] | None) -> Iterator[str]:
    if cheapest is not None:
        yield from _cut_short(groups, cheapest["name"], cheapest["measure"])
        if cheapest["currencies"]:
            compared = "GPU hours are" if cheapest["measure"] == "gpu_hours" else "time is"
            yield f"the prices are in {_some(cheapest['currencies'])}, which are not converted, so {compared} compared"
    alike = [name for name, attempts in groups.items() if attempts.repeats_a_seed]
    if alike:
        yield f"runs of {_some(alike)} share a seed, so they do not show how learning varies between seeds"


def _cut_short(groups: Mapping[str, Attempts], cheapest: str, measure: str) -> Iterator[str]:
    """Of groups that never reached the target, and were given less than the cheapest one needed."""
    needed = groups[cheapest].per_success(measure) or 0
    failed = [name for name, attempts in groups.items() if attempts.known and not attempts.reached]
    early = [name for name in failed if max(groups[name].amounts(measure)) < needed]
    if early:
        others = f" and {len(early) - 1} more" if len(early) > 1 else ""
        yield f"{early[0]}{others} ended before spending what {cheapest} needed, and might yet win if run longer"
