"""What one process measured."""

import statistics
from dataclasses import dataclass, field

from benchmark.precisions import Precision

WARM_UP_STEPS = 6
LAPS = 7


@dataclass
class Laps:
    seconds: list[float]  # per step
    counters: dict[str, float]  # per step
    grow: bool = False  # whether the laps are different work, so that each has to count

    @property
    def step(self) -> float:
        return statistics.mean(self.seconds) if self.grow else statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The range of the middle laps, as a share of the step."""
        low, _, high = statistics.quantiles(self.seconds)
        return (high - low) / self.step


@dataclass
class Record:
    workload: str
    precision: Precision
    contender: str
    laps: Laps
    peak_mib: float
    steps: int  # all that it ran
    repeated: Laps | None = None  # in a workload of new sizes, the same steps after a restart
    warm_up_steps: list[float] = field(default_factory=list)  # seconds, from cold
    kernels: dict[str, float] = field(default_factory=dict)  # seconds per step, if profiled
    error: float | None = None  # against float32, as a share of the answer's norm

    @property
    def step(self) -> float:
        return self.laps.step

    @property
    def warm_up(self) -> float:
        """The time that the first steps took beyond steady ones."""
        return max(sum(self.warm_up_steps) - len(self.warm_up_steps) * self.step, 0)


@dataclass(frozen=True)
class Absence:
    """In place of the record of a contender that could not be started."""

    how: str
