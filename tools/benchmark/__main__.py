"""Checks and times the workloads: on a GPU if there is one, and else at small sizes on the CPU.

Each contender runs in a fresh process with empty caches.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmark import dry, limits, report
from benchmark.checking import check_answers
from benchmark.contenders import DRY, LABELS, OURS, Machine
from benchmark.job import Failure
from benchmark.race import Race
from benchmark.record import Record
from benchmark.workloads import WORKLOADS

FORMER_NAMES = {"llama_decode": "llama_chat"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    add = parser.add_argument
    add(
        "--workload",
        nargs="+",
        type=lambda name: FORMER_NAMES.get(name, name),
        choices=WORKLOADS,
        default=list(WORKLOADS),
    )
    add("--contender", nargs="+", choices=LABELS, help="eager always runs")
    add(
        "--jobs",
        type=positive,
        default=1,
        metavar="N",
        help="warm N up at once; each is timed alone",
    )
    add(
        "--timeout", type=positive, default=900, metavar="SECONDS", help="for a contender's warm-up"
    )
    add("--profile", action="store_true", help="break each torch_ort step into its kernels")
    add("--json", type=Path, metavar="FILE", help="write every measurement here")
    add("--chart", type=Path, metavar="FILE", help="draw the speeds, in an .svg or .png file")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--answers", action="store_true", help="time nothing; with --contender, check peers too")
    add("--no-answers", action="store_true", help="time without checking the answers")
    add("--dry", action="store_true", help="estimate the full sizes on an H100, with no GPU")
    add("--plans", action="store_true", help="time nothing; describe the CUDA executor's plans")
    add("--front-ends", action="store_true", help="time only ORTModule and ORTTrainer")
    add("--limits", action="store_true", help="the cpu executor by threads, and against the peak")
    options = parser.parse_args()
    options.workload = list(dict.fromkeys(options.workload))
    if options.dry and (options.chart or options.profile or {*(options.contender or ())} - {*OURS}):
        parser.error("--dry runs only torch_ort's contenders, and has no chart and no profile")
    return options


def answers_are_right(options: argparse.Namespace, contenders: list[str]) -> bool:
    verdicts = []
    arguments = options.workload, contenders, Machine.at_hand(), options.jobs, options.timeout
    for verdict in check_answers(*arguments):
        print(f"{verdict.check}: {verdict.detail}", file=sys.stderr)
        verdicts.append(verdict)
    rows = (verdict.cells() for verdict in verdicts)
    print(report.markdown(["answers", ""], rows), end="\n\n", flush=True)
    return all(verdict.passed for verdict in verdicts)


def race(options: argparse.Namespace, contenders: list[str]) -> bool:
    """Returns whether all but the peers finished. Those are only shown as failed."""
    machine = DRY if options.dry else Machine.at_hand()
    results: report.Results = {}
    records, finished = [], True
    rows = Race(machine, options.jobs, options.timeout, options.profile)
    for name, row in rows.run(options.workload, contenders):
        results[name] = row
        for contender, outcome in row.items():
            if isinstance(outcome, Failure):
                print(f"{outcome.log}\n{name} on {contender} {outcome.how}", file=sys.stderr)
                finished &= contender not in ("eager", *OURS)
            else:
                print(f"{name} on {contender}: {outcome.step * 1e3:.2f} ms", file=sys.stderr)
        records += [outcome for outcome in row.values() if isinstance(outcome, Record)]
        if options.json:
            options.json.write_text(json.dumps([dataclasses.asdict(each) for each in records]))
    profiles = [report.breakdown(record) for record in records if record.kernels]
    print((dry.estimates if options.dry else report.summary)(results), *profiles, sep="\n\n")
    if options.chart:
        report.draw_chart(results, options.chart)
    return finished


def describe_plans(workloads: list[str]) -> str:
    def row(workload: str) -> list[str]:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmark.plans", workload, cache]
            environment = os.environ | {"TORCH_ORT_CACHE_DIR": cache}
            return [workload, *subprocess.check_output(command, env=environment, text=True).split()]

    per_step = "ops", "launches", "library calls", "MiB through kernels"
    head = "workload", *per_step, "kernels", "most registers", "most stack bytes"
    return report.markdown(head, map(row, workloads))


def compare_front_ends(workloads: list[str]) -> str:
    def cell(front_end: str, workload: str) -> str:
        if front_end == "ORTTrainer" and workload in (
            "resnet_train",
            "efficientnet_train",
        ):  # its SGD has no momentum
            return ""
        command = [sys.executable, "-m", "benchmark.front_ends", front_end, workload]
        return subprocess.check_output(command, text=True).strip()

    trained = [name for name in workloads if WORKLOADS[name].trains and WORKLOADS[name].compiles]
    rows = ([name, cell("ORTModule", name), cell("ORTTrainer", name)] for name in trained)
    head = "workload", 'ORTModule\'s step / backend="ort"', "ORTTrainer's step / the device's loop"
    return report.markdown(head, rows)


def main() -> int:
    options = parse_arguments()
    if options.plans or options.front_ends:
        print((describe_plans if options.plans else compare_front_ends)(options.workload))
        return 0
    if options.limits:
        measured = (limits.limits_of(name, "small", options.timeout) for name in options.workload)
        print(limits.table(measured))
        return 0
    chosen = [name for name in LABELS if name in (options.contender or LABELS) and name != "eager"]
    ours = [name for name in chosen if name in OURS]
    if options.answers:
        return int(not answers_are_right(options, chosen if options.contender else ours))
    if options.dry:
        return int(not race(options, ours))
    are_right = options.no_answers or not ours or answers_are_right(options, ours)
    return int(not (race(options, ["eager", *chosen]) and are_right))


if __name__ == "__main__":
    sys.exit(main())
