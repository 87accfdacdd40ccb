"""Tables and a chart, from the records of one run."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark.contenders import LABELS
from benchmark.job import Failure
from benchmark.race import Row
from benchmark.record import Record
from benchmark.workloads import WORKLOADS

Results = dict[str, Row]  # by workload

INDUCTOR = ("inductor", "inductor-graphs")
PEERS = ("eager", *INDUCTOR, "onnx")
COMPILERS = (*INDUCTOR, "compile")
IN_EAGER = "in eager"


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def in_order(results: Results) -> Results:
    return {name: results[name] for name in WORKLOADS if name in results}


def contenders_in(results: Results) -> list[str]:
    return [name for name in LABELS if any(name in row for row in results.values())]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1}f}"


def fastest(row: Row, contenders: Sequence[str]) -> Record | None:
    records = [record for name in contenders if isinstance(record := row.get(name), Record)]
    return min(records, key=lambda record: record.step, default=None)


def table_of(results: Results, describe: Callable[[Record], str]) -> str:
    def cell(outcome: Record | Failure | None) -> str:
        if isinstance(outcome, Record):
            return describe(outcome)
        return "" if outcome is None else outcome.how

    names = contenders_in(results)
    rows = ([name, *(cell(row.get(each)) for each in names)] for name, row in results.items())
    return markdown(["workload", *(LABELS[name] for name in names)], rows)


def figures(results: Results) -> str:
    def describe(r: Record) -> str:
        text = (
            f"{milliseconds(r.step)} ±{r.laps.spread / 2:.0%} · {r.warm_up:.1f} · {r.peak_mib:,.0f}"
        )
        is_compiled = WORKLOADS[r.workload].compiles or r.contender not in COMPILERS
        return text if is_compiled else f"{text} ({IN_EAGER})"

    return f"Step in ms with its spread · warm-up in s · peak MiB\n\n{table_of(results, describe)}"


def new_sizes(results: Results) -> str:
    def describe(record: Record) -> str:
        assert record.repeated is not None
        ratio = f"{record.step / record.repeated.step:.2f}"
        if not record.laps.counters:
            return ratio
        lowered = (laps.counters["graphs_lowered"] for laps in (record.laps, record.repeated))
        return "{} ({:.3g}, {:.3g})".format(ratio, *lowered)

    rows = {name: row for name, row in results.items() if WORKLOADS[name].new_steps}
    head = "A step of new sizes / the same step again (graphs lowered in each)"
    return f"{head}\n\n{table_of(rows, describe)}" if rows else ""


@dataclass(frozen=True)
class Speed:
    """Of a contender, as a multiple of that of the fastest of some others."""

    contender: str
    others: Sequence[str]

    def of(self, name: str, row: Row) -> float | str:
        """A number, or why there is none."""
        if self.contender in COMPILERS and not WORKLOADS[name].compiles:
            return IN_EAGER
        own, other = row.get(self.contender), fastest(row, self.others)
        if isinstance(own, Record) and other is not None:
            return other.step / own.step
        if isinstance(own, Failure):
            return own.how
        failures = (each for name in self.others if isinstance(each := row.get(name), Failure))
        return next((f"peer {failure.how}" for failure in failures), "")

    def text(self, name: str, row: Row) -> str:
        speed = self.of(name, row)
        if isinstance(speed, str):
            return speed
        absent = [LABELS[each] for each in self.others if isinstance(row.get(each), Failure)]
        return f"{speed:.2f}" + (f" without {' and '.join(absent)}" if absent else "")

    def mean(self, results: Results, group: str, without_best: bool) -> str:
        speeds = (
            self.of(name, row)
            for name, row in results.items()
            if WORKLOADS[name].group == group and WORKLOADS[name].counts
        )
        known = sorted(speed for speed in speeds if isinstance(speed, float))
        known = known[:-1] if without_best else known
        return f"{statistics.geometric_mean(known):.2f} ({len(known)})" if known else ""


SPEEDS = {
    "device / eager": Speed("device", ["eager"]),
    "compiled / eager": Speed("compile", ["eager"]),
    "compiled / Inductor": Speed("compile", INDUCTOR),
    "device / best peer": Speed("device", PEERS),
    "compiled / best peer": Speed("compile", PEERS),
}


def speeds(results: Results) -> str:
    columns = SPEEDS.values()
    rows = [[name, *(each.text(name, row) for each in columns)] for name, row in results.items()]
    for group in ("inference", "training"):
        for label, without_best in ((f"**{group}**", False), ("without its best row", True)):
            means = [each.mean(results, group, without_best) for each in columns]
            rows += [[label, *means]] if any(means) else []
    head = "Speed. A group has the geometric mean of its rows, and their number."
    return f"{head}\n\n{markdown(['workload', *SPEEDS], rows)}"


def summary(results: Results) -> str:
    results = in_order(results)
    return "\n\n".join(filter(None, [speeds(results), figures(results), new_sizes(results)]))


def breakdown(record: Record, most: int = 14) -> str:
    host = record.step - sum(record.kernels.values())
    slowest = sorted(record.kernels.items(), key=lambda item: -item[1])[:most]
    parts = [("the step", record.step), ("outside kernels", host), *slowest]
    counts = ", ".join(f"{count:g} {name}" for name, count in record.laps.counters.items() if count)
    table = markdown(["part", "ms"], ([name[:100], f"{time * 1e3:.2f}"] for name, time in parts))
    return f"{record.workload}, {LABELS[record.contender]}. Each step: {counts}\n\n{table}"


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = {name: row for name, row in in_order(results).items() if WORKLOADS[name].group}
    names = [name for name in contenders_in(results) if name != "eager"]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(names)
    for slot, name in enumerate(names):
        bars = {
            x - 0.4 + (slot + 0.5) * width: speed
            for x, (workload, row) in enumerate(results.items())
            if isinstance(speed := Speed(name, ["eager"]).of(workload, row), float)
        }
        drawn = axes.bar(list(bars), list(bars.values()), width, label=LABELS[name])
        axes.bar_label(drawn, fmt="%.1f", fontsize=6)
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set_xticks(range(len(results)), [name.replace("_", "\n") for name in results], fontsize=8)
    axes.set_ylabel("speed, with eager as 1")
    figure.legend(ncols=len(names), loc="outside upper center")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
