"""The part that runs inside an env's worker process."""

from __future__ import annotations

from dataclasses import dataclass

from rlprof_tracking.measure import layers
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.ledger import Floats, as_array
from rlprof_tracking.measure.places import Event
from rlprof_tracking.measure.recorder import Recorder

# A trainer that was interrupted mid-step cannot tell us to stop, so we do when nobody has fetched this many entries.
_ABANDONED_LOG = 2_000_000


@dataclass(frozen=True)
class WorkerLog:
    fresh: bool  #: this log does not continue the one before
    log: Floats
    events: list[Event]
    until_ns: int
    stacks: list[tuple[str, ...]]
    env_id: str | None


# A worker has one env, and nothing may be left on it.
_watching: dict[int, tuple[Recorder, layers.WatchedEnv]] = {}


def serve(env: object, token: int, event_ns: float, workers: int, last: bool) -> WorkerLog:
    """Start timing `env` if need be, and hand over the log so far. After the `last` call nothing is left."""
    for other in [other for other in _watching if other != token]:
        _forget(other)
    fresh = token not in _watching
    if fresh:
        recorder = Recorder(Clock(), event_ns, reads_cpu=False)
        recorder.on_full = lambda: len(recorder.log) > _ABANDONED_LOG and _forget(token)
        _watching[token] = recorder, layers.watch(recorder, env, exclusive=True)
        recorder.start(budget_share=1 / workers)
    recorder, watched = _watching[token]
    log = as_array(recorder.take())
    if last:
        _forget(token)
    return WorkerLog(fresh, log, recorder.events, recorder.clock.now_ns(), watched.stacks, watched.env_id)


def _forget(token: int) -> bool:
    _watching.pop(token)[0].stop()
    return True
