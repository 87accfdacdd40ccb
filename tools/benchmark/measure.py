"""Measures one workload on one contender, as a job that yields whenever it is another's turn."""

import math
import os
import re
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmark.baseline import Baseline
from benchmark.catalog import CATALOG
from benchmark.contenders import Machine, set_up
from benchmark.precisions import Precision
from benchmark.record import LAPS, WARM_UP_STEPS, Laps, Record
from benchmark.workloads import Setup, Step

WAKING_STEPS = 2


def counters() -> dict[str, int]:
    if "torch_ort" not in sys.modules:
        return {}
    stats = sys.modules["torch_ort"].stats()
    del stats["not_replayed"]
    return {
        **stats,
        **torch.ops.torch_ort.dry_totals(),
        "fallbacks": sum(stats["fallbacks"].values()),
    }


def resident_mib(field: str) -> float:
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 2**10


@dataclass(frozen=True)
class Entry:
    workload: str
    precision: Precision
    contender: str


class Stopwatch:
    def __init__(self, step: Step, setup: Setup, machine: Machine) -> None:
        self._step, self._setup, self._machine = step, setup, machine
        self.steps = 0

    def _now(self) -> float:
        if not self._machine.is_dry:
            return time.perf_counter()
        return time.process_time() - counters()["computing_nanoseconds"] / 1e9

    def lap(self, steps: int) -> float:
        """The seconds for a step."""
        start = self._now()
        for _ in range(steps):
            result = self._step.run()
        result = result.cpu()
        if self._setup.device != "cpu":
            torch.get_device_module(self._setup.device).synchronize()
        seconds = self._now() - start
        self.steps += steps
        if not (self._machine.is_dry or result.isfinite().all()):
            raise ArithmeticError(f"the answer of step {self.steps} is not finite")
        return seconds / steps

    def laps(self, steps: int, grow: bool) -> Generator[None, None, Laps]:
        """The counters are those of the last lap, or if they grow, of all."""
        seconds: list[float] = []
        for _ in range(LAPS):
            if not (grow and seconds):
                before, first = counters(), self.steps
            seconds.append(self.lap(steps))
            yield
        counted = {key: (n - before[key]) / (self.steps - first) for key, n in counters().items()}
        return Laps(seconds, counted, grow)

    def kernel_seconds(self) -> dict[str, float]:
        """On cuda-host, these are the library calls."""
        is_gpu = self._machine.native == "cuda"
        kind = (
            torch.profiler.ProfilerActivity.CUDA if is_gpu else torch.profiler.ProfilerActivity.CPU
        )
        with torch.profiler.profile(activities=[kind]) as profile:
            self.lap(1)
        if not is_gpu:
            return {event.key: event.self_cpu_time_total / 1e6 for event in profile.key_averages()}
        # Once the device is claimed, the profiler files the GPU's kernels under it.
        events = (event for event in profile.key_averages() if event.device_type.name != "CPU")
        return {event.key: event.self_device_time_total / 1e6 for event in events}


def measure(
    entry: Entry,
    machine: Machine,
    lap_seconds: float | None,
    baseline: Baseline | None,
    profile: bool,
) -> Iterator[Any]:
    """Yields when each warm-up step began and ended, None after each lap, and then the record."""
    workload, is_gpu = CATALOG[entry.workload], machine.native == "cuda"
    if profile and machine.executor == "cpu":
        os.environ["TORCH_ORT_PROFILE_DIR"] = str(Path.cwd())
    imports = resident_mib("VmRSS")
    with set_up(entry.contender, workload, machine, entry.precision) as setup:
        step = workload.build(setup)
        if is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if machine.is_dry:
            torch.set_num_threads(1)  # idle threads would spin, and their time would count
        watch = Stopwatch(step, setup, machine)
        spans = []
        for _ in range(WARM_UP_STEPS):
            start = time.monotonic()
            watch.lap(1)
            spans.append((start, time.monotonic()))
        yield spans

        lap_seconds = lap_seconds or setup.pick(0.01, 0.5, 0.2)
        # The process may have waited for minutes, and its first steps after that can be slow.
        usual = watch.lap(WAKING_STEPS)
        steps = workload.new_steps or math.ceil(lap_seconds / usual)
        laps, repeated = (yield from watch.laps(steps, grow=step.restart is not None)), None
        if step.restart is not None:
            step.restart()
            watch.lap(WARM_UP_STEPS + WAKING_STEPS)
            repeated = yield from watch.laps(steps, grow=True)
        peak = (
            torch.cuda.max_memory_reserved() / 2**20 if is_gpu else resident_mib("VmHWM") - imports
        )
        record = Record(
            entry.workload, entry.precision, entry.contender, laps, peak, watch.steps, repeated
        )
        if profile and machine.executor != "cpu":
            record.kernels = watch.kernel_seconds()
        # After the laps, so that it comes from the code that was timed, with frozen weights.
        if baseline is not None and step.answer is not None:
            record.error = baseline.error_of(step.answer())
    yield record
