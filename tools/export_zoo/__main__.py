"""Exports tiny architectures and OpInfo's entries with torch_ort.export and torch.onnx.export.

Outcomes are kept in build/export-zoo, and those of torch.onnx.export are reused. `--again` with no
name reuses all, and so resumes a run. A run with no filter rewrites the tables in
docs/export-zoo.md and docs/operators.md."""

import argparse
import dataclasses
import fnmatch
import functools
import importlib
import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from op_suite.pool import run_all

from export_zoo import report
from export_zoo.subject import Subject
from export_zoo.trial import EXPORTERS, OPSETS, Outcome, relative_speed, try_subject, try_subjects

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / f"build/export-zoo/torch-{torch.__version__}-ort-{onnxruntime.__version__}"
PARTS = {"architectures": "BUILDERS", "entries": "ENTRIES"}


class Task(NamedTuple):
    part: str
    name: str
    exporter: str

    def path(self, suffix: str) -> Path:
        return FOLDER / self.exporter / self.part / f"{self.name}{suffix}"

    def subjects(self) -> list[Subject]:
        return list(importlib.import_module(f"export_zoo.{self.part}").subjects_of(self.name))


@functools.cache
def warm_up(exporter: str) -> None:
    """Imports are not timed."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    subject = Subject(torch.nn.Linear(2, 2), [((torch.ones(3, 2),), {})], {0: {0: "batch"}})
    try_subject(subject, exporter, FOLDER / "warm-up.onnx", OPSETS[exporter])


def run(task: Task) -> tuple[Task, Outcome]:
    warm_up(task.exporter)
    return task, try_subjects(task.subjects(), task.exporter, task.path(".onnx"))


def outcomes_of(tasks: list[Task], again: list[str], processes: int) -> dict[Task, Outcome]:
    due = [task for task in tasks if task.exporter in again or not task.path(".json").exists()]
    for task in due:
        task.path("").parent.mkdir(parents=True, exist_ok=True)
    for task, outcome in run_all(
        run, due, processes, lambda t, why: (t, Outcome("fails", why)), 300
    ):
        task.path(".json").write_text(json.dumps(dataclasses.asdict(outcome)), "utf-8")
        task._replace(exporter="torch_ort").path(".speed").unlink(missing_ok=True)
        print(
            task.name,
            task.exporter,
            outcome.verdict,
            outcome.nodes or "",
            outcome.detail,
            flush=True,
        )
    return {task: Outcome(**json.loads(task.path(".json").read_text("utf-8"))) for task in tasks}


def speed_of(ours: Task, theirs: Task) -> float:
    kept = ours.path(".speed")
    if not kept.exists():
        speed = relative_speed(ours.subjects()[0], ours.path(".onnx"), theirs.path(".onnx"))
        kept.write_text(str(speed), "utf-8")
    return float(kept.read_text("utf-8"))


def rows_of(part: str, options: Any) -> list[report.Row]:
    known = getattr(importlib.import_module(f"export_zoo.{part}"), PARTS[part])
    names = [x for x in known if any(fnmatch.fnmatch(x, each) for each in options.only or ["*"])]
    pairs = [[Task(part, name, exporter) for exporter in EXPORTERS] for name in names]
    outcomes = outcomes_of([ours for ours, _ in pairs], options.again, options.processes)
    step = options.every if part == "entries" else 1
    rivals = [
        theirs
        for index, (ours, theirs) in enumerate(pairs)
        if index % step == 0 or outcomes[ours].verdict != "right"
    ]
    outcomes |= outcomes_of(rivals, options.again, options.processes)
    rows = []
    for ours, theirs in pairs:
        row = report.Row(ours.name, outcomes[ours], outcomes.get(theirs, Outcome("not tried")))
        if part == "architectures" and row.are_both_right:
            row.speed = speed_of(ours, theirs)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("tools/export-zoo", description=__doc__)
    add = parser.add_argument
    add("--part", choices=PARTS)
    add("--only", nargs="+", metavar="PATTERN", help="names, such as bert or 'fft.*'")
    add("--again", nargs="*", choices=EXPORTERS, default=["torch_ort"], help="what is not reused")
    add(
        "--every",
        type=int,
        default=1,
        metavar="N",
        help="torch.onnx.export takes only every Nth entry, and all that torch_ort.export misses",
    )
    add("--processes", type=int, default=1, metavar="N")
    options = parser.parse_args()
    if min(options.every, options.processes) < 1:
        parser.error("--every and --processes must be 1 or more")
    rows = {part: rows_of(part, options) for part in PARTS if options.part in (None, part)}
    if not any(rows.values()):
        sys.exit(f"tools/export-zoo: nothing is named like {options.only}")
    print(report.summary(rows))
    if "architectures" in rows:
        print(report.table(rows["architectures"]))
    if not options.part and not options.only:
        report.rewrite_pages(rows, ROOT / "docs")
    sys.exit(any(row.is_a_loss for each in rows.values() for row in each))


if __name__ == "__main__":
    # A worker finds its function by the module's real name.
    importlib.import_module("export_zoo.__main__").main()
