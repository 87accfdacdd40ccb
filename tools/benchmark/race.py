"""Warms contenders up side by side, and times them in turns while nothing else runs."""

import contextlib
import functools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from benchmark.contenders import OURS, Machine
from benchmark.job import Failure, Job
from benchmark.measure import measure
from benchmark.record import WARM_UP_STEPS, Record
from benchmark.workloads import WORKLOADS

Row = dict[str, Record | Failure]  # by contender
Span = tuple[float, float]

# For the last contender's threads to stop spinning, and the GPU to finish what was issued.
SECONDS_BETWEEN_TURNS = 0.05


@dataclass(eq=False)
class Runner:
    workload: str
    contender: str
    job: Job
    started: float = field(default_factory=time.monotonic)
    warm_up_steps: list[float] = field(default_factory=list)
    outcome: Record | Failure | None = None

    @property
    def is_warming(self) -> bool:
        return self.outcome is None and not self.warm_up_steps


def traced_seconds(folder: Path, steps: int) -> dict[str, float]:
    """From the cpu executor's trace. A plan that ran only during the warm-up is left out."""
    seconds: dict[str, float] = defaultdict(float)
    for trace in folder.glob("*.json"):
        runs = defaultdict(list)
        for event in json.loads(trace.read_text(encoding="utf-8")):
            if event["name"].endswith("_kernel_time"):
                runs[event["name"], event["args"]["op_name"]].append(event["dur"] / 1e6)
        for (_, op), durations in runs.items():
            if len(durations) > WARM_UP_STEPS:
                seconds[op] += statistics.mean(durations[2:]) * round(len(durations) / steps)
    return seconds


@dataclass
class Race:
    machine: Machine
    jobs: int  # how many may warm up at once
    seconds: float  # the limit for one warm-up, and for one lap
    profile: bool = False  # of torch_ort's contenders
    cold: bool = True  # whether each starts with empty caches
    _runners: list[Runner] = field(default_factory=list)
    _pauses: list[Span] = field(default_factory=list)

    def run(self, workloads: Sequence[str], contenders: Sequence[str]) -> Iterator[tuple[str, Row]]:
        """Yields each workload's row as soon as it has been timed."""
        entries = {
            name: [each for each in contenders if self.machine.can_run(each, WORKLOADS[name])]
            for name in workloads
        }
        waiting = [(name, each) for name in workloads for each in entries[name]]
        try:
            while waiting or self._runners:
                while len(self._warming()) < self.jobs and (entry := self._next(waiting, entries)):
                    waiting.remove(entry)
                    self._start(*entry)
                self._await_warm_ups()
                for name in dict.fromkeys(runner.workload for runner in self._runners):
                    row = [r for r in self._runners if r.workload == name and not r.is_warming]
                    if len(row) == len(entries[name]):
                        yield name, self._time(row)
        finally:
            for runner in self._runners:
                runner.job.close()

    def _warming(self) -> list[Runner]:
        return [runner for runner in self._runners if runner.is_warming]

    def _next(
        self, waiting: Sequence[tuple[str, str]], entries: dict[str, list[str]]
    ) -> tuple[str, str] | None:
        """A workload begins only if there is memory for all of its contenders."""
        begun = {runner.workload for runner in self._runners}

        def fits(name: str) -> bool:
            if not begun or name in begun:
                return True
            if self.machine.native != "cuda":
                return len(begun) < self.jobs
            needed = sum(WORKLOADS[each].gpu_gib * len(entries[each]) for each in (*begun, name))
            return self.machine.has_room_for(needed)

        return next((entry for entry in waiting if fits(entry[0])), None)

    def _start(self, name: str, contender: str) -> None:
        profile = self.profile and contender in OURS
        job = Job(functools.partial(measure, name, contender, self.machine, profile), self.cold)
        self._runners.append(Runner(name, contender, job))

    def _unpaused(self, start: float, end: float) -> float:
        return end - start - sum(max(min(end, b) - max(start, a), 0) for a, b in self._pauses)

    def _await_warm_ups(self) -> None:
        wait([runner.job.connection for runner in self._warming()], timeout=1)
        for runner in self._warming():
            is_late = self._unpaused(runner.started, time.monotonic()) > self.seconds
            if is_late or runner.job.connection.poll():
                try:
                    spans = runner.job.receive(1)
                    runner.warm_up_steps = [self._unpaused(*span) for span in spans]
                except Failure as failure:
                    runner.outcome = failure
                    runner.job.close()

    @contextlib.contextmanager
    def _others_paused(self) -> Iterator[None]:
        start = time.monotonic()
        for runner in self._warming():
            runner.job.signal(psutil.Process.suspend)
        yield
        for runner in self._warming():
            runner.job.signal(psutil.Process.resume)
        self._pauses.append((start, time.monotonic()))

    def _time(self, row: Sequence[Runner]) -> Row:
        """A lap of each in turn, so that a change in the machine's speed meets them all."""
        with self._others_paused():
            while racing := [runner for runner in row if runner.outcome is None]:
                for runner in racing:
                    time.sleep(SECONDS_BETWEEN_TURNS)
                    runner.job.resume()
                    try:
                        runner.outcome = runner.job.receive(self.seconds)
                    except Failure as failure:
                        runner.outcome = failure
                        runner.job.close()
        for runner in row:
            if isinstance(record := runner.outcome, Record):
                record.warm_up_steps = runner.warm_up_steps
                if self.profile and self.machine.executor == "cpu":
                    record.kernels = traced_seconds(runner.job.folder, record.steps)
            runner.job.close()
            self._runners.remove(runner)
        return {runner.contender: runner.outcome for runner in row if runner.outcome is not None}
