"""Measures what recording an op costs, and the memory of a loop that never reads."""

import resource
import statistics
import timeit

import torch

import torch_ort.eager

CALLS = 100  # fewer than the shortest trace, so that no graph runs while the clock does
LAPS = 500
LOOP_OPS = 100_000


def microseconds_per_call() -> dict[str, float]:
    names = {
        "x": torch.rand(8, 8),
        "a": torch.rand(8, 8).to("ort"),
        "b": torch.rand(8, 8).to("ort"),
    }
    statements = {"record a + b": "a + b", "x.transpose(0, 1) on cpu": "x.transpose(0, 1)"}
    timers = {label: timeit.Timer(code, globals=names) for label, code in statements.items()}
    laps: dict[str, list[float]] = {label: [] for label in timers}
    for _ in range(LAPS):
        for label, timer in timers.items():
            laps[label].append(timer.timeit(CALLS) / CALLS * 1e6)
        torch.accelerator.synchronize()
    return {label: statistics.median(times) for label, times in laps.items()}


def peak_mib_of_unread_loop() -> list[float]:
    """The process's peak memory after each fifth of the loop."""
    x = torch.zeros(16384, device="ort")
    peaks = []
    for _ in range(5):
        for _ in range(LOOP_OPS // 5):
            x = x + 1
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    assert x[0].item() == LOOP_OPS
    return peaks


def main() -> None:
    print(f"executor: {torch_ort.executor()}")
    times = microseconds_per_call()
    for label, time in times.items():
        print(f"{label:<26}{time:.2f} µs")
    recording, transposing = times.values()
    print(f"{'ratio':<26}{recording / transposing:.2f} (target: at most 1)")
    peaks = ", ".join(f"{peak:.0f}" for peak in peak_mib_of_unread_loop())
    print(f"peak MiB after each {LOOP_OPS // 5:,} unread ops on a 64 KiB tensor: {peaks}")


if __name__ == "__main__":
    main()
