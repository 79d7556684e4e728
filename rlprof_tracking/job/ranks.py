"""The transport of ranks: carries reports to rank 0, and a stop to every rank, through torch.distributed's store.

All calls to the store are made by one daemon thread, so a dead or slow rank can hold up only that thread.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from typing import Any

from rlprof_tracking.job.member import RANK, Member, News, Report, Transport, decode_reports, encode_reports
from rlprof_tracking.records.faults import Faults

_POLL_S = 0.25
_LAST_POLL_S = 0.02
_AGREEMENT_TIMEOUT_S = 10.0
END_TIMEOUT_S = 5.0
_DONE = b"done"


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def find_rank() -> tuple[int, int]:
    """This process's rank and the world size. Under torchrun they are known before the process group exists."""
    if distributed := _distributed():
        return distributed.get_rank(), distributed.get_world_size()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


class Ranks(Transport):
    """Every rank has one. Rank 0 calls `fetch`, and the others `send` and `finish`."""

    def __init__(self, rank: int, world_size: int, faults: Faults) -> None:
        self._rank = rank
        self._faults = faults
        self._outbox: deque[bytes] = deque(maxlen=1000)
        self._inbox: deque[bytes] = deque()
        self._store: Any = None
        self._prefix = ""
        self._sent = 0
        self._seen = 0  # of all that the ranks have posted
        self._received = dict.fromkeys(range(1, world_size), 0)
        self._done: set[int] = set()
        self._stop = _StopAgreement(rank, world_size)
        self._ending = threading.Event()
        self._given_up = threading.Event()
        self._take_store()
        self._thread = threading.Thread(target=self._run, name="rlprof-ranks", daemon=True)
        self._thread.start()

    def send(self, report: Report) -> None:
        self._outbox.append(encode_reports([(Member(RANK, str(self._rank)), report)]))

    def fetch(self, is_last: bool) -> News:
        if is_last:
            self.finish()
        news: dict[Member, Report] = {}
        while self._inbox:
            ((member, report),) = decode_reports(self._inbox.popleft())
            news[member] = news[member].followed_by(report) if member in news else report
        return news

    def ask_all_to_stop(self) -> None:
        self._stop.is_wanted = True

    def should_stop(self) -> bool:
        """True at the same call on every rank, given that all call it equally often."""
        return self._stop.is_due(can_agree=self._thread.is_alive())

    def finish(self) -> None:
        """Send what is left; on rank 0, wait a little for the other ranks' last windows."""
        if self._ending.is_set():
            return
        if self._rank:
            self._outbox.append(_DONE)
        self._ending.set()
        self._thread.join(END_TIMEOUT_S)
        self._given_up.set()
        missing = sorted(self._received.keys() - self._done)
        if self._store is None:
            self._faults.note("torch.distributed was never initialised, so only rank 0 is in the profile")
        elif self._rank == 0 and missing:
            self._faults.note(f"no last window came from rank {', '.join(map(str, missing))}")

    def _take_store(self) -> None:
        if self._store is None and (distributed := _distributed()):
            self._store = distributed.distributed_c10d._get_default_store()

    def _run(self) -> None:
        with self._faults.guard("reach the other ranks", ours=False):
            while self._store is None and not self._ending.wait(_POLL_S):
                self._take_store()
            if self._store is None:
                return
            # A connection of our own, or we would queue behind training's waits on the store, and it behind ours.
            store = self._store.clone() if hasattr(self._store, "clone") else self._store
            starts = store.add(f"rlprof/starts/{self._rank}", 1)
            self._prefix = f"rlprof/{starts}/"
            store.add(self._prefix + "present", 1)
            while not self._given_up.is_set():
                is_ending = self._ending.is_set()
                self._post(store)
                if self._rank == 0:
                    self._collect(store)
                self._stop.negotiate(store, self._prefix)
                if not is_ending:
                    self._ending.wait(_POLL_S)
                elif self._rank or len(self._done) + 1 >= store.add(self._prefix + "present", 0):
                    return
                else:
                    self._given_up.wait(_LAST_POLL_S)

    def _post(self, store: Any) -> None:
        while self._outbox:
            store.set(f"{self._prefix}{self._rank}/{self._sent}", self._outbox.popleft())
            store.add(self._prefix + "posted", 1)
            self._sent += 1

    def _collect(self, store: Any) -> None:
        posted = store.add(self._prefix + "posted", 0)
        if posted == self._seen:
            return
        self._seen = posted
        for rank in self._received:
            while store.check([key := f"{self._prefix}{rank}/{self._received[rank]}"]):
                message = store.get(key)
                store.delete_key(key)
                self._received[rank] += 1
                if message == _DONE:
                    self._done.add(rank)
                else:
                    self._inbox.append(message)


class _StopAgreement:
    """Finds one call of `is_due` at which all ranks stop.

    On hearing of a stop, each rank's thread proposes that rank's next call, and the rank waits in that call for the
    other proposals. The latest one wins, so no rank has passed it.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self.is_wanted = False
        self._rank = rank
        self._world_size = world_size
        self._lock = threading.Lock()
        self._calls = 0
        self._proposal: int | None = None
        self._stop_at = 0
        self._agreed = threading.Event()

    def is_due(self, can_agree: bool) -> bool:
        with self._lock:
            self._calls += 1
            if self._proposal is None:
                return self.is_wanted and not can_agree
        if not self._agreed.wait(_AGREEMENT_TIMEOUT_S):
            self._agreed.set()
        return self._calls >= self._stop_at

    def negotiate(self, store: Any, prefix: str) -> None:
        if self._proposal is None and store.add(f"{prefix}stop", int(self.is_wanted)):
            with self._lock:
                self._proposal = self._calls + 1
            store.set(f"{prefix}stop/{self._rank}", str(self._proposal))
        if self._proposal is None or self._agreed.is_set():
            return
        keys = [f"{prefix}stop/{rank}" for rank in range(self._world_size)]
        proposals = [int(store.get(key)) for key in keys if store.check([key])]
        if len(proposals) >= store.add(f"{prefix}present", 0):
            self._stop_at = max(proposals)
            self._agreed.set()
