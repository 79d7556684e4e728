"""What one step of a run costs, in all and by phase and layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rlprof_tracking.analysis.compare.runs import Amounts, ComparedRun
from rlprof_tracking.analysis.noise import Noise, ratio_noise

#: What a step can be, and the amount that counts it. With the unit "run", a whole run is one step.
_COUNTERS = {"env_step": "env_steps", "update": "updates"}
#: Which time a step is taken to cost.
BASES = ("wall", "cpu")


class StepCost(NamedTuple):
    ms: float  #: of the time that is compared, per step of the job
    noise: Noise | None


def common_unit(runs: Iterable[ComparedRun]) -> str:
    """An env step, or an update if no run has env steps."""
    jobs = [run.whole.job for run in runs]
    has_env_steps = any(job.env_steps for job in jobs)
    has_updates = any(job.updates for job in jobs)
    return "update" if has_updates and not has_env_steps else "env_step"


class Pace:
    """The speed of a run's steady state, or of all of the run if that has no steps."""

    def __init__(self, run: ComparedRun, unit: str, basis: str = "wall") -> None:
        self.run = run
        self.name = run.name
        counter = _COUNTERS.get(unit)
        self.part = run.whole
        if counter and run.steady and getattr(run.steady.job, counter):
            self.part = run.steady
        self.is_steady = self.part is run.steady
        self.rate = self._rate(unit)
        if basis == "cpu":
            self._go_by_cpu_time()
        self._batches = self.part.batches if counter else []
        self._steps = [getattr(batch, counter) for batch in self._batches] if counter else []
        self.total = self._cost(lambda amounts: amounts.wall_ns)
        self.costs = {
            "phases": self._costs("phase_ns", sorted(self.part.job.phase_ns)),
            "layers": self._costs("layer_ns", self.part.layers),
        }

    def _go_by_cpu_time(self) -> None:
        wall_ns = self.part.wall_ns
        self.part = self.part.by_cpu()
        if self.rate and not self.part.wall_ns:
            raise ValueError(f"--basis cpu needs CPU time, and none was measured in {self.name}")
        if self.rate:
            self.rate *= wall_ns / self.part.wall_ns

    @property
    def relative_noise(self) -> Noise | None:
        if self.total is None or self.total.noise is None:
            return None
        return self.total.noise.relative_to(self.total.ms)

    def _rate(self, unit: str) -> float | None:
        """Steps a second."""
        if unit == "run":
            return 1e9 / self.part.wall_ns if self.part.wall_ns else None
        rate: float | None = self.part.figures["steps_per_s" if unit == "env_step" else "updates_per_s"]
        return rate

    def _cost(self, time_ns: Callable[[Amounts], int]) -> StepCost | None:
        if not self.rate:
            return None
        share = time_ns(self.part.job) / self.part.job.wall_ns
        ms = share * 1000 / self.rate
        times_ns = [time_ns(batch) for batch in self._batches]
        noise = ratio_noise(times_ns, self._steps)
        if noise is None or not sum(times_ns):
            return StepCost(ms, None)
        # The batches are rank 0's alone; their relative noise stands for the job's.
        relative_error = noise.error * sum(self._steps) / sum(times_ns)
        return StepCost(ms, Noise(relative_error * ms, noise.freedom))

    def _costs(self, table: str, names: Sequence[str]) -> dict[str, StepCost]:
        def cost_of(name: str) -> StepCost | None:
            return self._cost(lambda amounts: getattr(amounts, table).get(name, 0))

        return {name: cost for name in names if (cost := cost_of(name))}
