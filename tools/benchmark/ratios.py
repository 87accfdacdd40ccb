"""Ratios of speeds within a row, and their means over rows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmark.catalog import CATALOG
from benchmark.contenders import COMPILERS, INDUCTOR, LABELS, OURS, PEERS
from benchmark.record import Absence
from benchmark.results import Row

IN_EAGER = "in eager"


@dataclass(frozen=True)
class Speed:
    """Of the fastest of some contenders, as a multiple of that of the fastest of others."""

    contenders: Sequence[str]
    others: Sequence[str]

    def contenders_in(self, row: Row) -> list[str]:
        """Without a compiler that leaves the workload to eager PyTorch."""
        compiles = CATALOG[row.workload].compiles
        return [name for name in self.contenders if compiles or name not in COMPILERS]

    def of(self, row: Row) -> float | str:
        """A number, or why there is none."""
        contenders = self.contenders_in(row)
        if not contenders:
            return IN_EAGER
        own, other = row.fastest(contenders), row.fastest(self.others)
        if own and other:
            return other.step / own.step
        if own:
            return next((f"peer {fault}" for fault in map(row.fault, self.others) if fault), "")
        absences = (x.how for x in map(row.outcomes.get, contenders) if isinstance(x, Absence))
        return next(filter(None, [*map(row.fault, contenders), *absences]), "")

    def text(self, row: Row) -> str:
        speed = self.of(row)
        if isinstance(speed, str):
            return speed
        left_out = [LABELS[name] for name in self.others if row.fault(name)]
        return f"{speed:.2f}" + (f" without {' and '.join(left_out)}" if left_out else "")

    def known(self, rows: Sequence[Row]) -> list[float]:
        """From the lowest to the highest."""
        return sorted(speed for speed in map(self.of, rows) if isinstance(speed, float))

    def mean(self, rows: Sequence[Row]) -> str:
        """The geometric mean, and in brackets the same without the best row."""
        if not (known := self.known(rows)):
            reasons = set(map(self.text, rows)) - {IN_EAGER}
            return reasons.pop() if len(reasons) == 1 else ""
        text = f"{statistics.geometric_mean(known):.2f}"
        if known[:-1]:
            text += f" ({statistics.geometric_mean(known[:-1]):.2f})"
        return text if len(known) == len(rows) else f"{text}, {len(known)} of {len(rows)} rows"


BEST = Speed(OURS, PEERS)
AGAINST_THE_BEST = {
    "our best / best peer": BEST,
    "jit / best peer": Speed(["jit"], PEERS),
    "device / best peer": Speed(["device"], PEERS),
}
AGAINST_PYTORCH = {
    "jit / eager": Speed(["jit"], ["eager"]),
    "device / eager": Speed(["device"], ["eager"]),
    "compiled / Inductor": Speed(["compile"], INDUCTOR),
}
