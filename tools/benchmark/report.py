"""Tables and a chart, from the records of one run."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmark.record import Record

Results = dict[str, dict[str, Record]]  # by workload, then by contender

LABELS = {
    "eager": "eager",
    "inductor": "Inductor",
    "inductor-graphs": "Inductor, reduce-overhead",
    "onnx": "torch.onnx.export",
    "device": '"ort" device',
    "compile": 'backend="ort"',
}


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def contenders_in(results: Results) -> list[str]:
    return [name for name in LABELS if any(name in row for row in results.values())]


def figures(results: Results) -> str:
    def cell(r: Record | None) -> str:
        if r is None:
            return ""
        first = r.warm_up_steps[0]
        return f"{r.step * 1e3:.1f} ±{r.spread / 2:.0%} · {first:.1f} · {r.peak_mib:,.0f}"

    names = contenders_in(results)
    rows = ([name, *(cell(row.get(each)) for each in names)] for name, row in results.items())
    table = markdown(["workload", *(LABELS[name] for name in names)], rows)
    return f"Step in ms with its spread · first step in s · peak MiB\n\n{table}"


def ratios(results: Results) -> str:
    def inductor(row: dict[str, Record]) -> Record:
        modes = [row["inductor"], row.get("inductor-graphs", row["inductor"])]
        return min(modes, key=lambda record: record.step)

    def warm_up(row: dict[str, Record], name: str) -> float:
        eager = row["eager"].warm_up
        return max(row[name].warm_up - eager, 0) / (inductor(row).warm_up - eager)

    columns: dict[str, Callable[[dict[str, Record]], float]] = {
        "device speed / eager": lambda row: row["eager"].step / row["device"].step,
        "compiled speed / Inductor": lambda row: inductor(row).step / row["compile"].step,
        "device warm-up / Inductor": lambda row: warm_up(row, "device"),
        "compiled warm-up / Inductor": lambda row: warm_up(row, "compile"),
        "device memory / eager": lambda row: row["device"].peak_mib / row["eager"].peak_mib,
        "compiled memory / eager": lambda row: row["compile"].peak_mib / row["eager"].peak_mib,
    }

    def cell(heading: str, rows: list[dict[str, Record]]) -> str:
        try:
            values = [columns[heading](row) for row in rows]
        except KeyError:  # a contender was left out
            return ""
        return f"{statistics.geometric_mean(values) if 'speed' in heading else max(values):.2f}"

    groups = {name: [row] for name, row in results.items()}
    for label, trains in (("**inference**", False), ("**training**", True)):
        groups[label] = [row for name, row in results.items() if name.endswith("train") == trains]
    rows = (
        [name, *(cell(each, group) for each in columns)] for name, group in groups.items() if group
    )
    table = markdown(["workload", *columns], rows)
    return f"A group has the geometric mean of its speeds, and its worst other ratios.\n\n{table}"


def breakdown(record: Record, most: int = 14) -> str:
    host = record.step - sum(record.kernels.values())
    slowest = sorted(record.kernels.items(), key=lambda item: -item[1])[:most]
    parts = [("the step", record.step), ("outside kernels", host), *slowest]
    counts = ", ".join(f"{count:g} {name}" for name, count in record.counters.items() if count)
    table = markdown(["part", "ms"], ([name, f"{seconds * 1e3:.2f}"] for name, seconds in parts))
    return f"{record.workload}, {LABELS[record.contender]}. Each step: {counts}\n\n{table}"


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = [name for name in contenders_in(results) if name != "eager"]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(names)
    for slot, name in enumerate(names):
        rows = [(x, row) for x, row in enumerate(results.values()) if name in row]
        places = [x - 0.4 + (slot + 0.5) * width for x, _ in rows]
        speeds = [row["eager"].step / row[name].step for _, row in rows]
        axes.bar_label(axes.bar(places, speeds, width, label=LABELS[name]), fmt="%.1f", fontsize=7)
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("speed, with eager as 1")
    axes.legend(ncols=len(names), loc="upper right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
