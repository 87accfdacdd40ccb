"""Measures one workload on one contender. It runs in a process of its own."""

import dataclasses
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from workloads import WORKLOADS

from benchmark.contenders import set_up
from benchmark.record import LAPS, READY, WARM_UP_STEPS, Record

SECONDS_PER_LAP = 0.5


def counters() -> dict[str, int]:
    if "torch_ort" not in sys.modules:
        return {}
    stats = sys.modules["torch_ort"].stats()
    return {**stats, "fallbacks": sum(stats["fallbacks"].values())}


def peak_mib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def gpu_kernel_seconds(run: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    # Once the device is claimed, the profiler files the GPU's kernels under it.
    events = (event for event in profile.key_averages() if event.device_type.name != "CPU")
    return {event.key: event.self_device_time_total / 1e6 for event in events}


def measure(workload: str, contender: str, profile: bool) -> Record:
    on_gpu = torch.cuda.is_available()
    device, wrap = set_up(contender, "cuda" if on_gpu else "cpu")
    torch.manual_seed(0)
    step = WORKLOADS[workload](device, wrap, small=not on_gpu)
    answers = []

    def lap(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        answers.append(result.flatten().tolist())
        if device != "cpu":
            torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / steps

    warm_up = [lap(1) for _ in range(WARM_UP_STEPS)]
    steps_per_lap = int(input(f"{READY}\n")) or max(1, round(SECONDS_PER_LAP / warm_up[-1]))
    before = counters()
    laps = [lap(steps_per_lap) for _ in range(LAPS)]
    counted = {key: (n - before[key]) / (LAPS * steps_per_lap) for key, n in counters().items()}
    ends = [answers[0], answers[-1]]
    record = Record(workload, contender, warm_up, laps, steps_per_lap, peak_mib(), ends, counted)
    if profile and on_gpu:
        record.kernels = gpu_kernel_seconds(lambda: lap(1))
    return record


if __name__ == "__main__":
    workload, contender, profile, path = sys.argv[1:]
    record = measure(workload, contender, profile == "True")
    Path(path).write_text(json.dumps(dataclasses.asdict(record)), encoding="utf-8")
