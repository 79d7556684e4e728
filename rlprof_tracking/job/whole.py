"""The whole job as the owner of the run sees it: its own windows, and the reports of the other members."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import psutil

from rlprof_tracking.job.children import Children
from rlprof_tracking.job.descendants import UNSEEN, Descendants
from rlprof_tracking.job.evaluators import Evaluators
from rlprof_tracking.job.member import NO_ROLE, RANK, Briefing, Hardware, Member, Report, Transport
from rlprof_tracking.job.programs import Programs, with_cpu_time
from rlprof_tracking.job.rank_shares import RankShares
from rlprof_tracking.job.roles import Roles
from rlprof_tracking.job.threads import Threads
from rlprof_tracking.measure.envs.watched_env import EnvRecords
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.sampler.waits import may_wait_in
from rlprof_tracking.measure.timing.spans import ENV_PHASES
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.roles import ENV_RUNNER, EVALUATOR, WORKER
from rlprof_tracking.records.window import Window

_FETCH_GAP_NS = 400_000_000
#: How long windows wait for every rank to say what it holds. A script may profile only some of its ranks.
_ROLL_CALL_S = 3.0


class Job(Probe):
    """A process that trains alone is a job too, with no news.

    Args:
        hardware: Gives that of this process.
        descendants: `None` if other processes are to be left out.
    """

    name = "the job's other processes"
    ours = False

    def __init__(
        self,
        hardware: Callable[[], Hardware],
        world_size: int,
        briefing: Briefing,
        records: EnvRecords,
        descendants: Descendants | None,
        faults: Faults,
    ) -> None:
        self.transports: list[Transport] = []
        self.threads: Threads | None = None
        self.children: Children | None = None
        self._briefing = briefing
        self._hardware = hardware
        self._records = records
        self._descendants = descendants
        self._faults = faults
        self._ranks = RankShares(world_size)
        self._rank_windows: list[Window] = []
        self._roles: Roles | None = None
        self._programs = Programs()
        self._evaluations = Evaluators(records)
        self._member_pids: set[int] = set()  # of those that have reported in the open window
        self._members_workers: set[int] = set()
        self._holds_reports = False
        self._updates = 0
        self._due_ns = 0
        self._now_ns = 0
        self._roll_call_ends_s = time.monotonic() + _ROLL_CALL_S
        self._lock = threading.RLock()

    def add_transport(self, transport: Transport, has_driver: bool = False) -> None:
        """With `has_driver`, its members are the actors of a framework, and this process is their driver."""
        transport.open(self._briefing)
        self.transports = [*self.transports, transport]
        self._roll_call_ends_s = time.monotonic() + _ROLL_CALL_S
        if has_driver:
            self._roles = Roles(has_driver=True)

    def follow_threads(self, threads: Threads) -> None:
        self.threads = threads
        self.add_transport(threads)

    def follow_children(self, children: Children) -> None:
        with self._faults.guard("follow child processes", ours=False, note=True):
            self.add_transport(children)
            self.children = children

    @property
    def has_runners(self) -> bool:
        """Whether a thread or a child has stepped an env."""
        return self._records.counts.has_runners

    @property
    def has_members(self) -> bool:
        """Whether a thread or a child is known to measure itself. That is known before its first report."""
        has_threads = self.threads is not None and self.threads.has_had_any
        return has_threads or (self.children is not None and self.children.has_had_any)

    @property
    def only_starts_runs(self) -> bool:
        """Whether it has children that are runs of their own, and no members."""
        has_threads = self.threads is not None and self.threads.has_had_any
        return self.children is not None and self.children.are_all_runs and not has_threads

    def look_for_children(self) -> None:
        """Sooner than the next poll would."""
        if self.children is not None:
            with self._faults.guard("follow child processes", ours=False, note=True):
                self.children.look()

    def may_wait_in(self, phase: str) -> bool:
        """Whether a wait in this phase is taken to be one for another part of the job."""
        if phase in ENV_PHASES:
            awaits_runners = self._roles is None and self.children is not None and bool(self.children.members)
            hands_steps_on = bool(self._records.workers) or not self._records.counts.envs_count
            return hands_steps_on and (self.has_runners or awaits_runners)
        if self.has_members:
            return may_wait_in(phase)
        return phase == "other" and not self._records.counts_steps and self._has_busy_children()

    def _has_busy_children(self) -> bool:
        return self._programs.has_any or (self._descendants is not None and self._descendants.are_busy)

    @contextlib.contextmanager
    def without_reports(self) -> Iterator[None]:
        """For a window that is thrown away."""
        self._holds_reports = True
        try:
            yield
        finally:
            self._holds_reports = False

    def processes(self) -> list[psutil.Process]:
        """The living ones below this one whose memory is the run's."""
        return [each.process for each in self._descendants.living() if each.counts] if self._descendants else []

    def count_elsewhere(self, pids: Iterable[int]) -> None:
        """For new processes whose CPU time and memory reach the window in another way."""
        if self._descendants is not None:
            self._descendants.look(search=True)
            self._descendants.mark(set(pids), "is_counted_elsewhere")

    # As a probe

    def start(self) -> None:
        if self._descendants is not None:
            self._descendants.take()  # what they used before the run
        self._fetch(is_last=False)  # so that members which wait to be asked are measured from their first work on

    def poll(self, window: OpenWindow, now_ns: int) -> None:
        self._now_ns = now_ns
        if now_ns >= self._due_ns:
            self._due_ns = now_ns + _FETCH_GAP_NS
            self._fetch(is_last=False)
            if self._descendants is not None:
                self._descendants.look_if_due()

    def call_for_reports(self, timeout_s: float) -> None:
        """Before a window closes, outside the meter's lock."""
        with self._faults.guard(f"measure {self.name}", ours=False, note=True):
            for transport in self.transports:
                transport.call_for_reports(timeout_s)

    def finish(self) -> None:
        self._fetch(is_last=True)

    def close_window(self, window: OpenWindow) -> None:
        for transport in self.transports:
            transport.close_windows()
        self._fetch(is_last=False, own_members_only=True)

    def close(self) -> None:
        for transport in self.transports:
            transport.close()

    # Taking reports

    def _fetch(self, is_last: bool, own_members_only: bool = False) -> None:
        transports = [transport for transport in self.transports if transport.is_local or not own_members_only]
        if self._holds_reports:
            return
        with self._lock:
            news = [(transport, transport.fetch(is_last)) for transport in transports]
            reports = [(each, member, report) for each, items in news for member, report in items.items() if report]
            for _, member, report in reports:
                self._learn_from(member, report)
            for transport, member, report in reports:
                if member.role == RANK:
                    self._take_from_rank(member, report)
                else:
                    self._take(self._evaluations.with_final_role(member, report), report, transport.is_local)
            if self._roles is not None and news:
                living = [member for _, items in news for member in items]
                self._roles.keep_only({*living, *(member._replace(role=EVALUATOR) for member in living)})

    def _take_from_rank(self, member: Member, report: Report) -> None:
        self._ranks.hardware[int(member.name)] = report.hardware
        self._rank_windows += [replace(window, rank=int(member.name)) for window in report.windows]
        for note in report.notes:
            self._faults.note(f"rank {member.name}: {note}")

    def _learn_from(self, member: Member, report: Report) -> None:
        """What bears on the other reports of the same round."""
        self._evaluations.add(member, report)
        self._members_workers.update(report.workers)
        self._member_pids.update(report.workers)

    def _take(self, member: Member, report: Report, is_local: bool) -> None:
        for note in report.notes:
            self._faults.note(f"{member.role or 'a child'}: {note}", quietly=True)
        if member.role != NO_ROLE:
            self._roles = self._roles or Roles(has_driver=False)
            self._roles.add(member, report)
            if is_local:
                self._take_counts(member, report)
        if member.role != EVALUATOR and (not is_local or self._adds_steps_of(report)):
            for episodes in report.episodes:
                self._records.returns.add_from_member(episodes._replace(time_ns=self._now_ns + episodes.time_ns))

    def _adds_steps_of(self, report: Report) -> bool:
        """Whether a member's steps and episodes are ones that the owner does not count itself."""
        records = self._records
        is_envs_worker = not {None, report.hardware.pid}.isdisjoint({*records.workers, *self._members_workers})
        return records.counts.envs_count and records.returns.envs_count and not is_envs_worker

    def _take_counts(self, member: Member, report: Report) -> None:
        self._member_pids.add(report.hardware.pid)
        self._updates += sum(window.updates for window in report.windows)
        if member.role not in (ENV_RUNNER, WORKER):
            return
        self._records.counts.has_runners = True
        is_own_thread = report.hardware.pid == self._hardware().pid
        if is_own_thread or self._adds_steps_of(report):
            self._records.counts.other_steps += sum(window.env_steps for window in report.windows)
            self._records.counts_steps = True

    # For the run

    def complete(self, window: Window) -> Window:
        """A window of this process, with what the rest of the job did meanwhile."""
        with self._lock:
            hardware = self._hardware()
            window = replace(window, updates=window.updates + self._updates)
            self._updates = 0
            if self._roles is not None:
                if self._descendants is not None and self._roles.has_driver:
                    self._descendants.mark(self._roles.pids_on(hardware.machine), "is_counted_elsewhere")
                window = self._roles.add_to(window, hardware)
            return self._with_descendants(window)

    def _with_descendants(self, window: Window) -> Window:
        if self._descendants is None:
            return window
        self._descendants.look()
        if self.children is not None:
            self._descendants.mark(self.children.runs, "is_apart")
            self._descendants.mark(self.children.members, "is_member")
        self._descendants.mark(self._member_pids, "is_member")
        self._member_pids = set()
        used_s = self._descendants.take()
        window = with_cpu_time(window, sum(used_s.values()))
        if self._roles is not None and self._roles.has_driver:  # the framework's own services need no names
            return window
        if window.roles:  # then those that came and went unseen were most likely members
            used_s = {descendant: seconds for descendant, seconds in used_s.items() if descendant.name != UNSEEN}
        programs = self._programs.roles(used_s, self._descendants.living(), window.wall_ns)
        return replace(window, roles={**window.roles, **programs})

    @property
    def is_assembled(self) -> bool:
        """Whether it is known what the ranks share, or will not be known."""
        return self._ranks.knows_all or time.monotonic() >= self._roll_call_ends_s

    def windows(self, own: Sequence[Window]) -> list[Window]:
        """The other ranks' new windows and then `own`, each with the hardware that it held."""
        self._ranks.hardware[0] = self._hardware()
        others = [self._rank_windows.pop(0) for _ in range(len(self._rank_windows))]
        return [self._ranks.with_hardware(window) for window in (*others, *own)]

    def describe(self, meta: RunMeta) -> None:
        """Set the job's hardware, and the env if only other members have one."""
        hardware = self._ranks.hardware[0] = self._hardware()
        roles = self._roles if len(self._ranks.hardware) == 1 else None
        gpus = self._ranks.gpus() if roles is None else roles.all_gpus(hardware)
        named = hardware.gpus if roles is None else gpus
        meta.gpus = list(gpus.values())
        meta.device = ",".join(dict.fromkeys(gpu["device"] for gpu in named.values())) or "cpu"
        meta.cores = self._ranks.mean_cores() if roles is None else roles.cores(hardware)
        if roles is not None:
            meta.env = roles.env or meta.env
