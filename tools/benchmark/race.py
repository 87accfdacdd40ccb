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

from benchmark.baseline import Baseline, baseline_of
from benchmark.catalog import CATALOG
from benchmark.contenders import OURS, Machine
from benchmark.entries import absence, enters, is_slow_to_race
from benchmark.job import Failure, Job
from benchmark.measure import Entry, measure
from benchmark.peaks import peak_rate
from benchmark.precisions import Precision
from benchmark.record import WARM_UP_STEPS, Record
from benchmark.results import Row

Span = tuple[float, float]

# For the last contender's threads to stop spinning, and the GPU to finish what was issued.
SECONDS_BETWEEN_TURNS = 0.05


@dataclass(eq=False)
class Runner:
    row: Row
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
    lap_seconds: float | None = None  # by default, what suits the machine
    skips_slow: bool = False  # whether to leave out the entries that `is_slow_to_race` names
    _runners: list[Runner] = field(default_factory=list)
    _pauses: list[Span] = field(default_factory=list)
    _baselines: dict[str, Baseline] = field(default_factory=dict)

    def run(
        self,
        workloads: Sequence[str],
        contenders: Sequence[str],
        precisions: Sequence[Precision] = (),
    ) -> Iterator[Row]:
        """Yields each row as soon as it has been timed."""
        precisions = precisions or [self.machine.precision]
        rows = [
            Row(name, precision, {})
            for name in workloads
            for precision in precisions
            if precision in CATALOG[name].precisions
        ]
        waiting = [(row, each) for row in rows for each in self._starters(row, contenders)]
        try:
            while rows:
                while len(self._warming()) < self.jobs and (entry := self._next(waiting)):
                    waiting.remove(entry)
                    self._start(*entry, precisions)
                self._await_warm_ups()
                for row in list(rows):
                    unready = [each for each, _ in waiting] + [r.row for r in self._warming()]
                    if row not in unready:
                        rows.remove(row)
                        self._time(row)
                        yield row
        finally:
            for runner in self._runners:
                runner.job.close()

    def _starters(self, row: Row, contenders: Sequence[str]) -> Iterator[str]:
        """Also notes in the row those that are absent."""
        for contender in contenders:
            entry = contender, row.workload, row.precision
            if not enters(*entry, self.machine) or (self.skips_slow and is_slow_to_race(*entry)):
                continue
            if absent := absence(*entry):
                row.outcomes[contender] = absent
            else:
                yield contender

    def _warming(self) -> list[Runner]:
        return [runner for runner in self._runners if runner.is_warming]

    def _next(self, waiting: Sequence[tuple[Row, str]]) -> tuple[Row, str] | None:
        """A row begins only if there is memory for all of its contenders."""
        begun = {runner.row for runner in self._runners}
        processes = [runner.row for runner in self._runners] + [row for row, _ in waiting]

        def fits(row: Row) -> bool:
            if not begun or row in begun:
                return True
            if self.machine.native != "cuda":
                return len(begun) < self.jobs
            needed = sum(CATALOG[x.workload].gpu_gib for x in processes if x in (*begun, row))
            return self.machine.has_room_for(needed)

        return next((entry for entry in waiting if fits(entry[0])), None)

    def _baseline(self, name: str, precisions: Sequence[Precision]) -> Baseline | None:
        """Errors and peaks are measured only on a CPU."""
        if self.machine.executor == "cpu" and name not in self._baselines:
            self._baselines[name] = baseline_of(name, self.machine.size, precisions, self.seconds)
        return self._baselines.get(name)

    def _start(self, row: Row, contender: str, precisions: Sequence[Precision]) -> None:
        try:
            baseline = self._baseline(row.workload, precisions)
        except Failure as failure:
            row.outcomes[contender] = failure
            return
        entry = Entry(row.workload, row.precision, contender)
        profile = self.profile and contender in OURS
        work = functools.partial(measure, entry, self.machine, self.lap_seconds, baseline, profile)
        self._runners.append(Runner(row, contender, Job(work, self.cold)))

    def _unpaused(self, start: float, end: float) -> float:
        return end - start - sum(max(min(end, b) - max(start, a), 0) for a, b in self._pauses)

    def _await_warm_ups(self) -> None:
        if self._warming():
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

    def _time(self, row: Row) -> None:
        """A lap of each in turn, so that a change in the machine's speed meets them all."""
        runners = [runner for runner in self._runners if runner.row is row]
        with self._others_paused():
            if baseline := self._baselines.get(row.workload):
                row.flops, row.peak = baseline.flops, peak_rate(row.unit)
                row.noise = baseline.noise.get(row.precision, 0)
            while racing := [runner for runner in runners if runner.outcome is None]:
                for runner in racing:
                    time.sleep(SECONDS_BETWEEN_TURNS)
                    runner.job.resume()
                    try:
                        runner.outcome = runner.job.receive(self.seconds)
                    except Failure as failure:
                        runner.outcome = failure
                        runner.job.close()
        for runner in runners:
            if isinstance(record := runner.outcome, Record):
                record.warm_up_steps = runner.warm_up_steps
                if self.profile and self.machine.executor == "cpu":
                    record.kernels = traced_seconds(runner.job.folder, record.steps)
            assert runner.outcome is not None
            row.outcomes[runner.contender] = runner.outcome
            runner.job.close()
            self._runners.remove(runner)
