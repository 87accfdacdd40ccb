"""Turns the outcomes into the last sections of docs/export-zoo.md and docs/operators.md."""

import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from export_zoo.trial import Outcome

VERDICTS = "right", "refused", "fails", "wrong", "not tried"


@dataclass
class Row:
    name: str
    ours: Outcome
    theirs: Outcome
    speed: float | None = None

    @property
    def are_both_right(self) -> bool:
        return self.ours.verdict == self.theirs.verdict == "right"

    @property
    def is_a_loss(self) -> bool:
        verdict = self.ours.verdict
        return verdict == "wrong" or (self.theirs.verdict == "right" and verdict != "right")


def _markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _spread(ratios: list[float], best_is_least: bool) -> list[str]:
    ordered = sorted(ratios, reverse=not best_is_least)
    means = (statistics.geometric_mean(each) for each in (ordered, ordered[1:] or ordered))
    return [f"{x:.2f}" for x in (*means, ordered[-1])]


def summary(parts: Mapping[str, Sequence[Row]]) -> str:
    counts, ratios = [], []
    for part, rows in parts.items():
        for exporter, side in ("torch_ort", "ours"), ("torch.onnx", "theirs"):
            verdicts = [getattr(row, side).verdict for row in rows]
            counts.append([part, f"`{exporter}`", *map(verdicts.count, VERDICTS)])
        both = [row for row in rows if row.are_both_right]
        measures = {
            "export time": [row.ours.seconds / row.theirs.seconds for row in both],
            "nodes": [max(row.ours.nodes, 1) / max(row.theirs.nodes, 1) for row in both],
            "speed": [row.speed for row in both if row.speed],
        }
        for name, values in measures.items():
            if values:
                ratios.append([f"{len(both)} {part}", name, *_spread(values, name != "speed")])
    header = "both right", "ours over theirs", "geometric mean", "without the best", "worst"
    return f"{_markdown(['', 'exporter', *VERDICTS], counts)}\n\n{_markdown(header, ratios)}\n"


def table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        sides = row.ours, row.theirs
        return [
            row.name,
            *(each.verdict for each in sides),
            " / ".join(str(each.nodes or "-") for each in sides),
            " / ".join(f"{each.seconds:.1f}" if each.seconds else "-" for each in sides),
            f"{row.speed:.2f}" if row.speed else "-",
        ]

    header = "architecture", "`torch_ort`", "`torch.onnx`", "nodes", "seconds", "speed"
    return _markdown(header, map(cells, rows)) + "\n"


def _operators(rows: Sequence[Row]) -> str:
    def named(*verdicts: str, only_theirs: bool = False) -> str:
        chosen = (
            x for x in rows if x.ours.verdict in verdicts and (x.is_a_loss or not only_theirs)
        )
        text = ", ".join(sorted(f"`{row.name}`" for row in chosen)) or "None."
        return textwrap.fill(text, 100, break_on_hyphens=False)

    right = sum(row.ours.verdict == "right" for row in rows)
    sections = [
        f"`tools/export-zoo` wrote this section. [Export](export-zoo.md) is right on {right} "
        "float32 entries,\nwhich are all but those below. It refuses some sample of these:",
        named("refused"),
        "For these it writes a model that ONNX Runtime cannot load or run:",
        named("fails"),
        "For these the model's result differs:",
        named("wrong"),
        "Of all those, `torch.onnx.export` is right on:",
        named("refused", "fails", "wrong", only_theirs=True),
        "These have no sample with dense tensors and a result that has elements:",
        named("no sample"),
    ]
    return "\n\n".join(sections) + "\n"


def _rewrite_from(page: Path, heading: str, text: str) -> None:
    before = page.read_text("utf-8").partition(f"\n{heading}\n")[0]
    page.write_text(f"{before}\n{heading}\n\n{text}", "utf-8")


def rewrite_pages(parts: Mapping[str, Sequence[Row]], docs: Path) -> None:
    results = f"{summary(parts)}\n{table(parts['architectures'])}"
    _rewrite_from(docs / "export-zoo.md", "## Results", results)
    _rewrite_from(docs / "operators.md", "## Export", _operators(parts["entries"]))
