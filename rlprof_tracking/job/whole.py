"""The whole job as the owner of the run sees it: its own windows, and the reports of the other members."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from rlprof_tracking.job.member import RANK, Briefing, Hardware, Transport
from rlprof_tracking.job.rank_shares import RankShares
from rlprof_tracking.job.roles import Roles
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.returns import Returns
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window

_FETCH_GAP_NS = 400_000_000
#: How long windows wait for every rank to say what it holds. A script may profile only some of its ranks.
_ROLL_CALL_S = 3.0


class Job(Probe):
    """A process that trains alone is a job too, with no transport.

    Args:
        hardware: Gives that of this process.
    """

    name = "the job's other processes"
    ours = False

    def __init__(
        self, hardware: Callable[[], Hardware], world_size: int, briefing: Briefing, returns: Returns, faults: Faults
    ) -> None:
        self._briefing = briefing
        self.transports: list[Transport] = []
        self._hardware = hardware
        self._returns = returns
        self._faults = faults
        self._ranks = RankShares(world_size)
        self._rank_windows: list[Window] = []
        self._roles: Roles | None = None
        self._due_ns = 0
        self._now_ns = 0
        self._roll_call_ends_s = time.monotonic() + _ROLL_CALL_S

    def add_transport(self, transport: Transport, has_roles: bool) -> None:
        """With `has_roles`, its members are not like this process."""
        transport.open(self._briefing)
        self.transports = [*self.transports, transport]
        self._roll_call_ends_s = time.monotonic() + _ROLL_CALL_S
        if has_roles:
            self._roles = self._roles or Roles()

    def start(self) -> None:
        """So that members which wait to be asked are measured from their first work on."""
        self._fetch(is_last=False)

    def poll(self, window: OpenWindow, now_ns: int) -> None:
        self._now_ns = now_ns
        if now_ns >= self._due_ns:
            self._due_ns = now_ns + _FETCH_GAP_NS
            self._fetch(is_last=False)

    def finish(self) -> None:
        self._fetch(is_last=True)

    def _fetch(self, is_last: bool) -> None:
        news = {member: report for each in self.transports for member, report in each.fetch(is_last).items()}
        if self._roles is not None:
            self._roles.keep_only(news)
        for member, report in news.items():
            if report is None:
                continue
            if member.role == RANK:
                self._ranks.hardware[int(member.name)] = report.hardware
                self._rank_windows += [replace(window, rank=int(member.name)) for window in report.windows]
                for note in report.notes:
                    self._faults.note(f"rank {member.name}: {note}")
            elif self._roles is not None:
                self._roles.add(member, report)
                for note in report.notes:
                    self._faults.note(f"{member.role}: {note}", quietly=True)
                for episodes in report.episodes if member.role != "evaluator" else ():
                    self._returns.add_from_member(episodes._replace(time_ns=self._now_ns + episodes.time_ns))

    @property
    def is_assembled(self) -> bool:
        """Whether it is known what the ranks share, or will not be known."""
        return self._ranks.knows_all or time.monotonic() >= self._roll_call_ends_s

    def windows(self, own: Sequence[Window]) -> list[Window]:
        """The other ranks' new windows and then `own`, each with the hardware that it held."""
        hardware = self._ranks.hardware[0] = self._hardware()
        others = [self._rank_windows.pop(0) for _ in range(len(self._rank_windows))]
        windows = [self._ranks.with_hardware(window) for window in (*others, *own)]
        if self._roles is None:
            return windows
        return [window if window.rank else self._roles.add_to(window, hardware) for window in windows]

    def describe(self, meta: RunMeta) -> None:
        """Set the job's hardware, and the env if only other members have one."""
        hardware = self._ranks.hardware[0] = self._hardware()
        gpus = self._ranks.gpus() if self._roles is None else self._roles.gpus(hardware)
        named = hardware.gpus if self._roles is None else gpus
        meta.gpus = list(gpus.values())
        meta.device = ",".join(dict.fromkeys(gpu["device"] for gpu in named.values())) or "cpu"
        meta.cores = self._ranks.mean_cores() if self._roles is None else self._roles.cores(hardware)
        if self._roles is not None:
            meta.env = self._roles.env or meta.env
