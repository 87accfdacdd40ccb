"""What one process measured."""

import statistics
from dataclasses import dataclass, field

WARM_UP_STEPS = 6
LAPS = 7
READY = "warmed up"  # what a process prints before it waits to be timed


@dataclass
class Record:
    workload: str
    contender: str
    warm_up_steps: list[float]  # seconds, from cold
    laps: list[float]  # seconds per step
    steps_per_lap: int
    peak_mib: float
    answers: list[list[float]]  # of the first step and of the last
    counters: dict[str, float] = field(default_factory=dict)  # per step, during the laps
    kernels: dict[str, float] = field(default_factory=dict)  # seconds per step, if profiled

    @property
    def step(self) -> float:
        return statistics.median(self.laps)

    @property
    def spread(self) -> float:
        """The range of the middle laps, as a share of the median."""
        low, _, high = statistics.quantiles(self.laps)
        return (high - low) / self.step

    @property
    def warm_up(self) -> float:
        """The time that the first steps took beyond steady ones."""
        return sum(self.warm_up_steps) - len(self.warm_up_steps) * self.step

    def agrees_with(self, eager: "Record", tolerance: float) -> bool:
        scale = max(abs(number) for number in eager.answers[0])
        return all(
            abs(ours - theirs) <= tolerance * scale
            for answer, expected in zip(self.answers, eager.answers, strict=True)
            for ours, theirs in zip(answer, expected, strict=True)
        )
