"""The rows of a run, and their JSON file."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.answers import NOISE_FACTOR
from benchmark.catalog import CATALOG
from benchmark.job import Failure
from benchmark.precisions import PRECISIONS, Precision, Unit
from benchmark.record import Absence, Laps, Record

Outcome = Record | Failure | Absence


@dataclass(eq=False)
class Row:
    """One workload at one precision. Its contenders were timed in turns."""

    workload: str
    precision: Precision
    outcomes: dict[str, Outcome]  # by contender
    flops: float = 0  # of a step
    noise: float = 0  # the error that rounding alone causes in this model
    peak: float | None = None  # the rate of `unit`, measured with this row

    @property
    def unit(self) -> Unit:
        """The part of the processor that bounds the step."""
        streams = CATALOG[self.workload].streams_weights
        return "memory" if streams else PRECISIONS[self.precision].unit

    def share_of_peak(self, record: Record) -> float | None:
        if not (self.peak and self.flops) or CATALOG[self.workload].new_steps:
            return None
        # Where the weights are streamed, each is read for one multiplication and one addition.
        weight_bytes = self.flops / 2 * PRECISIONS[self.precision].bits / 8
        return (weight_bytes if self.unit == "memory" else self.flops) / record.step / self.peak

    def is_wrong(self, record: Record) -> bool:
        limit = PRECISIONS[self.precision].most_error + NOISE_FACTOR * self.noise
        return record.error is not None and not record.error <= limit

    def fault(self, contender: str) -> str | None:
        """Why a contender that was started does not count."""
        outcome = self.outcomes.get(contender)
        if isinstance(outcome, Failure):
            return outcome.how
        return "wrong" if isinstance(outcome, Record) and self.is_wrong(outcome) else None

    def fastest(self, contenders: Sequence[str]) -> Record | None:
        """Among those with a right answer."""
        outcomes = (self.outcomes.get(name) for name in contenders if not self.fault(name))
        records = (each for each in outcomes if isinstance(each, Record))
        return min(records, key=lambda record: record.step, default=None)


def in_order(rows: Iterable[Row]) -> list[Row]:
    """Of two rows for the same work, the later stays. Times from two runs are never compared."""
    latest = {(row.workload, row.precision): row for row in rows}
    return [latest[name, p] for name in CATALOG for p in PRECISIONS if (name, p) in latest]


def save(path: Path, machine: str, rows: Sequence[Row]) -> None:
    def encode(value: Any) -> Any:
        return vars(value) if isinstance(value, Failure) else dataclasses.asdict(value)

    path.write_text(json.dumps({"machine": machine, "rows": rows}, default=encode), "utf-8")


def _outcome(fields: dict[str, Any]) -> Outcome:
    if "laps" not in fields:
        return Failure(**fields) if "log" in fields else Absence(**fields)
    laps: dict[str, Any] = {key: Laps(**fields[key]) for key in ("laps", "repeated") if fields[key]}
    return Record(**fields | laps)


def load(path: Path) -> tuple[str, list[Row]]:
    """The machine's description, and the rows."""
    run = json.loads(path.read_text("utf-8"))
    for row in run["rows"]:
        row["outcomes"] = {name: _outcome(each) for name, each in row["outcomes"].items()}
    return run["machine"], [Row(**row) for row in run["rows"]]
