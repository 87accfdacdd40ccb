"""How the cpu executor gains from threads, and how fast its products run.

Everything runs in turns in one process, so a change in the machine's speed meets all of it.
"""

import contextlib
import functools
import json
import math
import os
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmark.job import Job
from benchmark.record import LAPS, WARM_UP_STEPS
from benchmark.report import markdown
from benchmark.timing import seconds
from benchmark.workloads import WORKLOADS, Setup, Size, Step

# The steps whose multiplications `library_flops` counts.
PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "Recurrence")
THREADS = sorted({1, 2, len(os.sched_getaffinity(0))})


@dataclass
class Limits:
    workload: str
    speeds: list[float]  # against eager, for each of THREADS
    gains: list[float]  # against one thread
    # These are with all threads.
    outside: float  # the share of the step that is not in products
    rate: float  # of the products, in FLOP/s
    of_aten: float  # that rate, as a share of ATen's on a large square product


def _lap(step: Step, count: int) -> float:
    if step.restart is not None:
        step.restart()
    return seconds(lambda: [step.run().cpu() for _ in range(count)])


def _product_seconds(trace: Path, start: int) -> float:
    """Of the events that were added since the file had that size."""
    added = trace.read_bytes()[start:]
    events = json.loads(b"[" + added[added.index(b"{") :])
    return float(sum(e["dur"] for e in events if e["args"]["op_name"].startswith(PRODUCTS))) / 1e6


def _median_ratio(above: Iterable[float], below: Iterable[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def _measure(name: str, size: Size) -> Iterator[Limits]:
    os.environ["TORCH_ORT_PROFILE_DIR"] = str(Path.cwd())
    import torch_ort.eager

    torch_ort.set_device(0, "cpu")
    [trace] = Path.cwd().glob("*.json")
    setup = Setup("ort", size)
    eager, ours = (WORKLOADS[name].build(each) for each in (Setup("cpu", size), setup))
    _lap(eager, 1)
    warm = [_lap(ours, 1) for _ in range(WARM_UP_STEPS)][-1]
    count = WORKLOADS[name].new_steps or math.ceil(setup.pick(0.001, 0.1, 0.1) / warm)
    square = torch.randn(2 * [setup.pick(64, 1536, 1536)])

    theirs: list[list[float]] = [[] for _ in THREADS]
    own: list[list[float]] = [[] for _ in THREADS]
    products, rates, aten_rates = [], [], []
    for _ in range(LAPS):
        for i, threads in enumerate(THREADS):
            torch.set_num_threads(threads)
            theirs[i].append(_lap(eager, count))
            start = trace.stat().st_size - 1
            torch_ort.reset_stats()
            own[i].append(_lap(ours, count))
        aten_rates.append(
            2 * len(square) ** 3 / min(seconds(lambda: square @ square) for _ in "ab")
        )
        products.append(_product_seconds(trace, start))
        rates.append(torch_ort.stats()["library_flops"] / (products[-1] or math.inf))
    yield Limits(
        name,
        speeds=list(map(_median_ratio, theirs, own)),
        gains=[_median_ratio(own[0], each) for each in own],
        outside=1 - _median_ratio(products, own[-1]),
        rate=statistics.median(rates),
        of_aten=_median_ratio(rates, aten_rates),
    )


def limits_of(name: str, size: Size, timeout: float) -> Limits:
    with contextlib.closing(Job(functools.partial(_measure, name, size))) as job:
        limits: Limits = job.receive(timeout)
    return limits


def table(rows: Iterable[Limits]) -> str:
    head = [
        "workload",
        f"speed / eager, with {', '.join(map(str, THREADS))} threads",
        f"gain from 1 thread to {', '.join(map(str, THREADS[1:]))}",
        "outside products",
        "products, GFLOP/s",
        "of ATen's rate",
    ]

    def cells(row: Limits) -> list[str]:
        ratios = (", ".join(f"{x:.2f}" for x in each) for each in (row.speeds, row.gains[1:]))
        shares = f"{row.outside:.0%}", f"{row.rate / 1e9:.0f}", f"{row.of_aten:.0%}"
        return [row.workload, *ratios, *shares]

    return markdown(head, map(cells, rows))
