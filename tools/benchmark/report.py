"""Markdown tables, from the rows of a run."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from benchmark.catalog import CATALOG
from benchmark.contenders import COMPILERS, LABELS, OURS, PEERS
from benchmark.precisions import PRECISIONS
from benchmark.ratios import AGAINST_PYTORCH, AGAINST_THE_BEST, BEST, IN_EAGER
from benchmark.record import Absence, Record
from benchmark.results import Row, in_order

GROUP_LABELS = {
    "pretrained": "pretrained models",
    "inference": "inference, random weights",
    "training": "training",
}


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1}f}"


def error_text(error: float | None) -> str:
    if error is None:
        return ""
    return f"{error:.0e}".replace("e-0", "e-") if error < 1e-3 else f"{error:.1%}"


def _by_row(rows: Sequence[Row], head: Iterable[str], cells: Callable[[Row], list[str]]) -> str:
    lines = ([row.workload, row.precision, *cells(row)] for row in rows)
    return markdown(["workload", "precision", *head], lines)


def _by_contender(rows: Sequence[Row], describe: Callable[[Row, Record], str]) -> str:
    """A peer that is absent from every row has no column: `absent_peers` names it."""

    def has_column(name: str) -> bool:
        outcomes = [row.outcomes[name] for row in rows if name in row.outcomes]
        return any(name in OURS or not isinstance(each, Absence) for each in outcomes)

    def cell(row: Row, name: str) -> str:
        outcome = row.outcomes.get(name)
        if isinstance(outcome, Record):
            return describe(row, outcome)
        return "" if outcome is None else outcome.how

    names = list(filter(has_column, LABELS))
    head = [LABELS[name] for name in names]
    return _by_row(rows, head, lambda row: [cell(row, name) for name in names])


def headline(rows: Sequence[Row]) -> str:
    lines = []
    for group, label in GROUP_LABELS.items():
        members = [row for row in rows if CATALOG[row.workload].group == group]
        for precision in PRECISIONS:
            chosen = [r for r in members if r.precision == precision and CATALOG[r.workload].counts]
            if not chosen:
                continue
            best, *ours = (speed.mean(chosen) for speed in AGAINST_THE_BEST.values())
            known = BEST.known(chosen)
            extremes = f"{known[0]:.2f} to {known[-1]:.2f}" if known else ""
            losses = f"{sum(speed < 1 for speed in known)} of {len(known)}" if known else ""
            others = (speed.mean(chosen) for speed in AGAINST_PYTORCH.values())
            lines.append([label, precision, best, extremes, losses, *ours, *others])
    best, *ours = AGAINST_THE_BEST
    head = "workloads", "precision", best, "range", "losses", *ours, *AGAINST_PYTORCH
    caption = "Speed as a geometric mean, with the mean without the best row in brackets."
    return f"{caption} Below 1, we are slower.\n\n{markdown(head, lines)}" if lines else ""


def absent_peers(rows: Sequence[Row]) -> str:
    notes = dict.fromkeys(
        f"{LABELS[name]} ({outcome.how})"
        for row in rows
        for name, outcome in row.outcomes.items()
        if name in PEERS and isinstance(outcome, Absence)
    )
    return f"The best peer is without {', '.join(notes)}." if notes else ""


def against_the_best(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        pair = row.fastest(BEST.contenders_in(row)), row.fastest(PEERS)
        errors = [error_text(each.error) if each else "" for each in pair]
        shares = [row.share_of_peak(each) if each else None for each in pair]
        percents = " / ".join(f"{share:.0%}" if share else "-" for share in shares)
        return [
            *(speed.text(row) for speed in AGAINST_THE_BEST.values()),
            *(f"{LABELS[x.contender]}, {milliseconds(x.step)}" if x else "" for x in pair),
            " / ".join(error or "-" for error in errors) if any(errors) else "",
            f"{percents} of {row.unit}" if any(shares) else "",
        ]

    pairs = "error, ours / peer's", "share of the peak, ours / peer's"
    return _by_row(rows, [*AGAINST_THE_BEST, "our best, ms", "best peer, ms", *pairs], cells)


def against_pytorch(rows: Sequence[Row]) -> str:
    speeds = AGAINST_PYTORCH.values()
    rows = [row for row in rows if any(speed.known([row]) for speed in speeds)]
    table = _by_row(rows, AGAINST_PYTORCH, lambda row: [speed.text(row) for speed in speeds])
    return table if rows else ""


def peaks(rows: Sequence[Row]) -> str:
    rates: dict[str, list[float]] = {}
    for row in rows:
        if row.peak:
            rates.setdefault(row.unit, []).append(row.peak / 1e9)
    parts = [
        f"{unit} {statistics.median(each):,.0f} {'GB/s' if unit == 'memory' else 'GOP/s'}"
        for unit, each in rates.items()
    ]
    return f"The measured peaks, as medians over the rows: {', '.join(parts)}." if parts else ""


def steps(rows: Sequence[Row]) -> str:
    def describe(row: Row, record: Record) -> str:
        text = f"{milliseconds(record.step)} ±{record.laps.spread / 2:.0%}"
        if record.error is not None and (row.precision != "float32" or row.is_wrong(record)):
            text += f" · {error_text(record.error)}" + " (wrong)" * row.is_wrong(record)
        is_compiled = CATALOG[row.workload].compiles or record.contender not in COMPILERS
        return text if is_compiled else f"{text} ({IN_EAGER})"

    return f"Step in ms with its spread · error against float32\n\n{_by_contender(rows, describe)}"


def costs(rows: Sequence[Row]) -> str:
    table = _by_contender(rows, lambda _, record: f"{record.warm_up:.1f} · {record.peak_mib:,.0f}")
    return f"Warm-up in s · peak MiB\n\n{table}"


def new_sizes(rows: Sequence[Row]) -> str:
    def describe(_: Row, record: Record) -> str:
        assert record.repeated is not None
        ratio = f"{record.step / record.repeated.step:.2f}"
        if not record.laps.counters:
            return ratio
        lowered = (laps.counters["graphs_lowered"] for laps in (record.laps, record.repeated))
        return "{} ({:.3g}, {:.3g})".format(ratio, *lowered)

    rows = [row for row in rows if CATALOG[row.workload].new_steps]
    head = "A step of new sizes / the same step again (graphs lowered in each)"
    return f"{head}\n\n{_by_contender(rows, describe)}" if rows else ""


def summary(rows: Iterable[Row]) -> str:
    rows = in_order(rows)
    parts = (
        headline,
        absent_peers,
        against_the_best,
        peaks,
        against_pytorch,
        steps,
        costs,
        new_sizes,
    )
    return "\n\n".join(filter(None, (part(rows) for part in parts)))


def breakdown(record: Record, most: int = 14) -> str:
    host = record.step - sum(record.kernels.values())
    slowest = sorted(record.kernels.items(), key=lambda item: -item[1])[:most]
    parts = [("the step", record.step), ("outside kernels", host), *slowest]
    counts = ", ".join(f"{count:g} {name}" for name, count in record.laps.counters.items() if count)
    table = markdown(["part", "ms"], ([name[:100], f"{time * 1e3:.2f}"] for name, time in parts))
    title = f"{record.workload}, {record.precision}, {LABELS[record.contender]}"
    return f"{title}. Each step: {counts}\n\n{table}"
