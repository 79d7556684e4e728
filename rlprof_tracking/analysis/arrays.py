"""The two public functions on plain arrays: utilisation by phase, and the cost of each env wrapper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rlprof_tracking.analysis.gpu_busy import phase_codes
from rlprof_tracking.analysis.phases import layer_statistics, phase_statistics

Floats = NDArray[np.float64]


def track_gpu_utilization(
    timestamps_ms: ArrayLike, gpu_util_pct: ArrayLike, phase_labels: Sequence[str] | NDArray[Any]
) -> dict[str, Any]:
    """Time-weighted utilisation by phase, and the phase that wastes most GPU time.

    Args:
        timestamps_ms: N sorted boundaries.
        gpu_util_pct: The utilisation, 0 to 100, of each of the N-1 intervals.
        phase_labels: The phase of each interval.

    Raises:
        ValueError: For bad input; the message names the argument and the position.

    >>> result = track_gpu_utilization([0, 100, 150, 350], [10, 50, 90], ["env", "act", "learn"])
    >>> result["avg_gpu_util_pct"], result["bottleneck_phase"]
    (61.43, 'env')
    """
    times = _numbers("timestamps_ms", timestamps_ms)
    if len(times) < 2:
        raise ValueError(f"timestamps_ms needs at least 2 boundaries, got {len(times)}")
    utils = _numbers("gpu_util_pct", gpu_util_pct)
    labels = _names("phase_labels", phase_labels)
    for argument, length in (("gpu_util_pct", len(utils)), ("phase_labels", len(labels))):
        if length != len(times) - 1:
            raise ValueError(
                f"{argument} has {length} values, but {len(times)} timestamps_ms make {len(times) - 1} intervals"
            )
    goes_back = np.r_[False, times[1:] < times[:-1]]
    _refuse("timestamps_ms", times, goes_back, "is earlier than the one before it")
    _refuse("gpu_util_pct", utils, (utils < 0) | (utils > 100), "is outside 0-100")
    total = float(times[-1] - times[0])
    if total == 0:
        raise ValueError(f"timestamps_ms has no elapsed time: positions 0 to {len(times) - 1} are all {times[0]:g}")

    names, codes = phase_codes(labels)
    durations = np.diff(times)
    time_ms = np.bincount(codes, durations)
    busy = np.bincount(codes, durations * utils)
    mean_utils = np.divide(busy, time_ms, out=np.zeros_like(busy), where=time_ms > 0)
    phases = phase_statistics(
        dict(zip(names, time_ms.tolist(), strict=True)),
        dict(zip(names, mean_utils.tolist(), strict=True)),
        # Large timestamps, such as those since the epoch, carry fewer digits of each duration.
        resolution_ms=4 * float(np.spacing(np.abs(times).max())),
    )
    average = float(busy.sum()) / total
    return rounded(
        {
            "total_time_ms": total,
            "avg_gpu_util_pct": average,
            "phase_stats": phases.stats,
            "bottleneck_phase": phases.bottleneck,
            "gpu_idle_fraction_pct": 100 - average,
        }
    )


def profile_env_wrappers(
    wrapper_names: Sequence[str] | NDArray[Any], cumulative_step_times: Sequence[ArrayLike] | NDArray[Any]
) -> dict[str, Any]:
    """What each layer of an env adds to a step, and the layer that adds most.

    Args:
        wrapper_names: Outermost first, base env last.
        cumulative_step_times: For each layer, step times in ms that include all inner layers.

    Raises:
        ValueError: For bad input; the message names the argument and the position.

    >>> profile_env_wrappers(["Norm", "Stack", "Base"], [[5, 7], [4, 4], [1]])["bottleneck"]
    'Stack'
    """
    names = _names("wrapper_names", wrapper_names)
    rows = _items("cumulative_step_times", cumulative_step_times)
    if not names:
        raise ValueError("wrapper_names is empty")
    if len(rows) != len(names):
        raise ValueError(f"cumulative_step_times has {len(rows)} lists for {len(names)} wrapper_names")
    means = []
    for position, row in enumerate(rows):
        argument = f"cumulative_step_times[{position}]"
        times = _numbers(argument, row)
        if not len(times):
            raise ValueError(f"{argument} is empty")
        _refuse(argument, times, times < 0, "is negative")
        means.append(float(times.mean()))
    return rounded(layer_statistics(names, means))


def rounded(figures: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with every float, at any depth, rounded to 2 decimals."""

    def convert(value: Any) -> Any:
        if isinstance(value, Mapping):
            return rounded(value)
        if isinstance(value, list):
            return [convert(item) for item in value]
        # Adding 0.0 turns -0.0 into 0.0.
        return round(float(value), 2) + 0.0 if isinstance(value, float) else value

    return {key: convert(value) for key, value in figures.items()}


def _items(argument: str, values: Any) -> list[Any]:
    if isinstance(values, (str, bytes, Mapping, set)) or not np.iterable(values):
        raise ValueError(f"{argument} must be a list, tuple or array, got {type(values).__name__}")
    return list(values.tolist() if isinstance(values, np.ndarray) else values)


def _names(argument: str, values: Any) -> list[str]:
    names = _items(argument, values)
    if set(map(type, names)) <= {str}:
        return names
    for position, name in enumerate(names):
        if not isinstance(name, str):
            raise ValueError(f"{argument}[{position}] = {name!r} is not a string")
    return [str.__str__(name) for name in names]


def _numbers(argument: str, values: Any) -> Floats:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged; the loop below finds the position
        array = np.empty(0, object)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        items = _items(argument, values)
        array = np.array([_number(f"{argument}[{position}]", item) for position, item in enumerate(items)])
    numbers = array.astype(np.float64)
    _refuse(argument, numbers, ~np.isfinite(numbers), "is not a finite number")
    _refuse(argument, numbers, np.abs(numbers) > 1e100, "is too large")
    return numbers


def _number(where: str, item: Any) -> float:
    if not isinstance(item, (str, bytes, bool)) and not np.iterable(item):
        try:
            return float(item)
        except (TypeError, ValueError, OverflowError):
            pass
    raise ValueError(f"{where} = {item!r:.40} is not a number")


def _refuse(argument: str, values: Floats, wrong: NDArray[np.bool_], why: str) -> None:
    if wrong.any():
        position = int(wrong.argmax())
        raise ValueError(f"{argument}[{position}] = {values[position]:.15g} {why}")
