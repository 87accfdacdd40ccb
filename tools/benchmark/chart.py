"""Draws our speed against the best peer's, row by row."""

from collections.abc import Iterable
from pathlib import Path

from benchmark.catalog import CATALOG
from benchmark.precisions import PRECISIONS
from benchmark.ratios import AGAINST_THE_BEST
from benchmark.results import Row, in_order

BAR_HEIGHT = 0.28


def draw_chart(rows: Iterable[Row], path: Path) -> None:
    """There is a panel for each precision. Bars start at 1, so a loss points to the left."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = [row for row in in_order(rows) if CATALOG[row.workload].group]
    names = list(dict.fromkeys(row.workload for row in rows))
    precisions = [each for each in PRECISIONS if any(row.precision == each for row in rows)]
    figure = Figure(figsize=(11, 1.3 + 0.42 * len(names)), layout="constrained")
    [panels] = figure.subplots(1, len(precisions) or 1, sharex=True, sharey=True, squeeze=False)
    for row in rows:
        panel = panels[precisions.index(row.precision)]
        for slot, ratio in enumerate(AGAINST_THE_BEST.values()):
            y, speed = names.index(row.workload) + (slot - 1) * BAR_HEIGHT, ratio.of(row)
            if isinstance(speed, str):
                panel.text(1.05, y, speed, fontsize=7, verticalalignment="center")
            else:
                bar = panel.barh(y, speed - 1, BAR_HEIGHT, left=1, color=f"C{slot}")
                panel.bar_label(bar, [f"{speed:.2f}"], fontsize=7, padding=2)
    for panel, precision in zip(panels, precisions, strict=False):
        panel.set_title(precision, fontsize=10)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:.2g}")
        panel.axvline(1, color="gray", linewidth=0.8)
        panel.use_sticky_edges = False
        panel.margins(x=0.25)
    panels[0].set_yticks(range(len(names)), names, fontsize=8)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    legend = [Patch(color=f"C{slot}", label=label) for slot, label in enumerate(AGAINST_THE_BEST)]
    figure.legend(handles=legend, ncols=len(legend), loc="outside upper center")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
