"""What a role does while it does not wait for the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from rlprof_tracking.records.window import Window

#: A role that is this busy never waits for another.
SATURATED = 0.85


def busy_share(role: Window) -> float:
    waits_ns = role.phase_ns.get("wait", 0) + sum(role.waited_ns.values())
    return max(1 - waits_ns / role.wall_ns, 0.0) if role.wall_ns else 0.0


def scaled_work(role: Window, time_ns: float) -> Window:
    """So much of the role's work. Its CPU time is that of all its members at once."""
    factor = time_ns / max(role.wall_ns * busy_share(role), 1)

    def scaled(table: Mapping[str, int], times: float = 1) -> dict[str, int]:
        return {key: int(amount * factor * times) for key, amount in table.items() if key != "wait"}

    # Calls are few, so the layers follow their count as it is rounded.
    calls = round(role.env_calls * factor)
    return Window(
        phase_ns=scaled(Counter(role.phase_ns) - Counter(role.waited_ns)),
        phase_calls=scaled(role.phase_calls),
        phase_cpu_ns=scaled(role.phase_cpu_ns, role.peaks.get("threads", 1)),
        estimated_ns=scaled(role.estimated_ns),
        part_ns=scaled(role.part_ns),
        layer_ns={name: time * calls // role.env_calls for name, time in role.layer_ns.items() if calls},
        env_calls=calls,
        overhead_ns=int(role.overhead_ns * factor),
        trails=tuple((trail, int(time * factor)) for trail, time in role.trails if trail.phase != "wait"),
    )
