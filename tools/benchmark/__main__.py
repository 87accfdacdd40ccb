"""Checks and times the workloads: on a GPU if there is one, and else at small sizes on the CPU.

Each contender runs in a fresh process, by default with empty compiler caches.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmark import dry, limits, report, results
from benchmark.catalog import CATALOG, GROUPS
from benchmark.chart import draw_chart
from benchmark.checking import check_answers
from benchmark.contenders import DRY, LABELS, OURS, Machine
from benchmark.entries import installed
from benchmark.job import Failure, Job
from benchmark.precisions import PRECISIONS
from benchmark.race import Race
from benchmark.record import Record
from benchmark.workloads import WORKLOADS

SHARED_IMPORTS = (
    "benchmark.measure",
    "timm",
    "sklearn.datasets",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
)
REPORTED_PACKAGES = "torch", "torchao", "onnxruntime", "openvino", "llama-cpp-python", "zentorch"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=[*GROUPS, *CATALOG], help="by group or by name")
    add("--precision", nargs="+", choices=PRECISIONS, help="float32 by default; bfloat16 on a GPU")
    add("--contender", nargs="+", choices=LABELS, help="race just these, even where that is slow")
    add("--jobs", type=positive, default=1, metavar="N", help="warm N up at once; time each alone")
    add("--lap", type=positive, metavar="MS", help="a lap's length: 500 by default; 200 on a GPU")
    add("--timeout", type=positive, default=900, metavar="SECONDS", help="for one warm-up")
    add("--keep-caches", action="store_true", help="reuse what compilers built in earlier runs")
    add("--profile", action="store_true", help="break each torch_ort step into its kernels")
    add("--json", type=Path, metavar="FILE", help="write every measurement here")
    add("--chart", type=Path, metavar="FILE", help="draw the speeds, in an .svg or .png file")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--report", nargs="+", type=Path, metavar="FILE", help="run nothing; report --json files")
    add("--answers", action="store_true", help="time nothing; with --contender, check peers too")
    add("--no-answers", action="store_true", help="skip the check that comes before the race")
    add("--dry", action="store_true", help="estimate the full sizes on an H100, with no GPU")
    add("--plans", action="store_true", help="time nothing; describe the CUDA executor's plans")
    add("--front-ends", action="store_true", help="time only ORTModule and ORTTrainer")
    add("--limits", action="store_true", help="the cpu executor by threads, and its products' rate")
    add("--ops", nargs="*", metavar="REGEX", help="time the op table's rows, or those that match")
    options = parser.parse_args()

    others = options.answers, options.dry, options.plans, options.front_ends, options.limits
    known = WORKLOADS if any(others) else CATALOG
    names = (name for each in options.workload or known for name in GROUPS.get(each, [each]))
    options.workload = list(dict.fromkeys(names))
    options.precision = list(dict.fromkeys(options.precision or ()))
    if unknown := [name for name in options.workload if name not in known]:
        parser.error(f"pretrained models are only raced: {', '.join(unknown)}")
    offered = {each for name in options.workload for each in CATALOG[name].precisions}
    if options.precision and not offered & {*options.precision}:
        parser.error(f"these workloads are raced only in {' and '.join(sorted(offered))}")
    if options.dry and (options.chart or options.profile or {*(options.contender or ())} - {*OURS}):
        parser.error("--dry runs only torch_ort's contenders, and has no chart and no profile")
    return options


def describe_machine() -> str:
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
    else:
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
        name = f"{next(iter(models), platform.machine())}, {torch.get_num_threads()} threads"
    versions = (f"{each} {version}" for each in REPORTED_PACKAGES if (version := installed(each)))
    return f"{name}; {', '.join(versions)}."


def answers_are_right(options: argparse.Namespace, contenders: list[str]) -> bool:
    """The pretrained models' answers are checked in the race."""
    names = [name for name in options.workload if name in WORKLOADS]
    arguments = Machine.at_hand(), options.jobs, options.timeout, options.precision
    verdicts = []
    for verdict in check_answers(names, contenders, *arguments):
        print(f"{verdict.check}: {verdict.detail}", file=sys.stderr)
        verdicts.append(verdict)
    if verdicts:
        rows = (verdict.cells() for verdict in verdicts)
        print(report.markdown(["answers", ""], rows), end="\n\n", flush=True)
    return all(verdict.passed for verdict in verdicts)


def log_progress(row: results.Row) -> None:
    for contender, outcome in row.outcomes.items():
        if isinstance(outcome, Failure):
            print(outcome.log, file=sys.stderr)
        if isinstance(outcome, Record):
            text = f"{outcome.step * 1e3:.2f} ms {report.error_text(outcome.error)}"
        else:
            text = outcome.how
        print(f"{row.workload}, {row.precision}, {contender}: {text}", file=sys.stderr)


def publish(options: argparse.Namespace, machines: list[str], rows: list[results.Row]) -> None:
    outcomes = (outcome for row in rows for outcome in row.outcomes.values())
    profiles = [report.breakdown(x) for x in outcomes if isinstance(x, Record) and x.kernels]
    tables = (dry.estimates if options.dry else report.summary)(rows)
    print(*dict.fromkeys(machines), tables, *profiles, sep="\n\n")
    if options.chart:
        draw_chart(rows, options.chart)


def race(options: argparse.Namespace, contenders: list[str]) -> bool:
    """Returns whether ours and eager PyTorch were right. Other peers' faults are only shown."""
    track = Race(
        DRY if options.dry else Machine.at_hand(),
        options.jobs,
        options.timeout,
        options.profile,
        cold=not options.keep_caches,
        lap_seconds=options.lap and options.lap / 1e3,
        skips_slow=not options.contender,
    )
    machine = describe_machine() + " The compilers' caches were kept." * options.keep_caches
    rows = []
    for row in track.run(options.workload, contenders, options.precision):
        log_progress(row)
        rows.append(row)
        if options.json:
            results.save(options.json, machine, rows)
    publish(options, [machine], rows)
    return not any(row.fault(contender) for row in rows for contender in ("eager", *OURS))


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
    if options.report:
        runs = [results.load(path) for path in options.report]
        publish(options, [each for each, _ in runs], [row for _, rows in runs for row in rows])
        return 0
    if options.ops is not None:
        from benchmark import ops  # it loads torch_ort, which the peers' processes must not

        tables = ops.report(options.ops)
        print(describe_machine(), tables, sep="\n\n")
        return 0
    if not torch.cuda.is_available():
        Job.share_imports(SHARED_IMPORTS)
    if options.plans or options.front_ends:
        print((describe_plans if options.plans else compare_front_ends)(options.workload))
        return 0
    if options.limits:
        measured = (limits.limits_of(name, "small", options.timeout) for name in options.workload)
        print(limits.table(measured))
        return 0
    chosen = [name for name in LABELS if name in (options.contender or LABELS)]
    ours = [name for name in chosen if name in OURS]
    if options.answers:
        checked = [name for name in chosen if name != "eager"] if options.contender else ours
        return int(not answers_are_right(options, checked))
    if options.dry:
        return int(not race(options, ours))
    are_right = options.no_answers or not ours or answers_are_right(options, ours)
    return int(not (race(options, chosen) and are_right))


if __name__ == "__main__":
    sys.exit(main())
