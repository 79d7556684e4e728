"""Tells a member that only evaluates from one that trains by evaluating, as in an evolution strategy.

Both step their envs in a function with a name such as `evaluate`. What differs is whether anybody else trains.
"""

from __future__ import annotations

from rlprof_tracking.job.member import Member, Report
from rlprof_tracking.measure.envs.watched_env import EnvRecords
from rlprof_tracking.records.roles import ENV_RUNNER, EVALUATOR, WORKER

#: With fewer steps than this for each of theirs, the others have only checked their env.
_LEAST_TRAINING_SHARE = 0.1


class Evaluators:
    def __init__(self, records: EnvRecords) -> None:
        self._records = records
        self._unsure_steps = 0
        self._sure_steps = 0  # of members

    def add(self, member: Member, report: Report) -> None:
        if member.role in (ENV_RUNNER, WORKER):
            steps = sum(window.env_steps for window in report.windows)
            if report.may_evaluate:
                self._unsure_steps += steps
            else:
                self._sure_steps += steps

    def with_final_role(self, member: Member, report: Report) -> Member:
        counts = self._records.counts
        sure_steps = self._sure_steps + counts.own_steps
        others_train = not counts.envs_count or sure_steps > _LEAST_TRAINING_SHARE * self._unsure_steps
        is_evaluator = member.role == ENV_RUNNER and report.may_evaluate and others_train
        return member._replace(role=EVALUATOR) if is_evaluator else member
