"""What a step would cost on an H100, estimated from a run that launches nothing."""

from collections.abc import Iterable

from benchmark.contenders import LABELS
from benchmark.ratios import IN_EAGER
from benchmark.record import Laps, Record
from benchmark.report import markdown, milliseconds
from benchmark.results import Row, in_order
from benchmark.workloads import WORKLOADS

# Assumed costs to the host, in seconds, by the counter of each. A replay issues no launch or call.
COSTS = {
    "launches_issued": (4e-6, "launch"),
    "calls_issued": (15e-6, "library call"),
    "graphs_replayed": (10e-6, "replay"),
    "launches_updated": (2e-6, "launch that is updated"),
    "kernels_compiled": (0.12, "new kernel"),
}

HEAD = (
    *(
        "workload",
        "contender",
        "host, ms",
        "measured, ms",
        "floor, ms",
        "launches",
        "library calls",
    ),
    *("graphs", "replays", "graphs lowered", "MiB", "GFLOP", "new sizes / seen"),
)


def host_seconds(laps: Laps) -> float:
    return laps.step + sum(laps.counters[name] * cost for name, (cost, _) in COSTS.items())


def moved_bytes(laps: Laps) -> float:
    return laps.counters["kernel_bytes"] + laps.counters["library_bytes"]


def floor_seconds(laps: Laps) -> float:
    return (laps.counters["kernel_nanoseconds"] + laps.counters["library_nanoseconds"]) / 1e9


def cells(record: Record) -> list[str]:
    laps, repeated = record.laps, record.repeated
    counts = "kernel_launches", "library_calls", "graphs_run", "graphs_replayed", "graphs_lowered"
    return [
        *map(milliseconds, (host_seconds(laps), laps.step, floor_seconds(laps))),
        *(f"{round(laps.counters[name], 1):,g}" for name in counts),
        f"{moved_bytes(laps) / 2**20:,.0f}",
        f"{laps.counters['library_flops'] / 1e9:,.1f}",
        "" if repeated is None else f"{host_seconds(laps) / host_seconds(repeated):.2f}",
    ]


def estimates(results: Iterable[Row]) -> str:
    rows = []
    for row in in_order(results):
        for contender, outcome in row.outcomes.items():
            name, label = row.workload, LABELS[contender]
            if contender == "compile" and not WORKLOADS[name].compiles:
                label += f" ({IN_EAGER})"
            if isinstance(outcome, Record):
                rows.append([name, label, *cells(outcome)])
            else:
                rows.append([name, label, outcome.how, *[""] * (len(HEAD) - 3)])
    costs = ", ".join(f"{cost * 1e6:,g} µs a {name}" for cost, name in COSTS.values())
    return (
        f"An estimate for one step on an H100. Nothing was launched.\n\n{markdown(HEAD, rows)}\n\n"
        f"Host time is the measured processor time of all threads, plus {costs}. The floor is the "
        "sum over the kernels and library calls, each at the longer of its bytes and its FLOPs by "
        "the data sheet. A step takes at least the longer of host and floor."
    )
