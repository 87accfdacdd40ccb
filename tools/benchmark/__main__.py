"""Times the seven workloads: on a GPU if there is one, and otherwise at small sizes on the CPU.

Each contender runs in a fresh process with empty caches, and must give eager's answers.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from workloads import WORKLOADS

from benchmark import report
from benchmark.process import Process

ON_GPU = torch.cuda.is_available()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--contender", nargs="+", choices=report.LABELS, help="eager always runs")
    add("--jobs", type=int, default=1, metavar="N", help="warm N up at once; each is timed alone")
    add("--profile", action="store_true", help="break each torch_ort step into its kernels")
    add("--plans", action="store_true", help="time nothing; describe the CUDA executor's plans")
    add("--front-ends", action="store_true", help="time only ORTModule and ORTTrainer")
    add("--json", type=Path, metavar="FILE", help="write every measurement here")
    add("--chart", type=Path, metavar="FILE", help="draw the speeds, in an .svg or .png file")
    return parser.parse_args()


def applies(contender: str, workload: str) -> bool:
    if contender == "onnx":  # a plain export has neither a backward pass nor a growing cache
        return not ON_GPU and workload in ("add_div_argmax", "bert_infer", "resnet_infer")
    return ON_GPU or contender != "inductor-graphs"


def measure(options: argparse.Namespace) -> tuple[report.Results, list[str]]:
    """The records, and what went wrong."""
    others = [name for name in options.contender or report.LABELS if name != "eager"]
    runs = [(w, c) for w in options.workload for c in ("eager", *others) if applies(c, w)]
    results: report.Results = {}
    wrong = []
    for first in range(0, len(runs), options.jobs):
        processes = [
            Process(workload, contender, options.profile and contender in ("device", "compile"))
            for workload, contender in runs[first : first + options.jobs]
        ]
        for process in processes:
            process.wait_until_warm()
        for process in processes:
            workload, contender = process.workload, process.contender
            row = results.setdefault(workload, {})
            record = process.time(row["eager"].steps_per_lap if "eager" in row else 0)
            if record is None:
                wrong.append(f"{workload} failed on {contender}")
                continue
            row[contender] = record
            # Each contender drops other elements in training, and a GPU computes in bfloat16.
            tolerance = 0.03 if ON_GPU or workload.endswith("train") else 1e-3
            eager = row.get("eager", record)
            if not record.agrees_with(eager, tolerance):
                wrong.append(
                    f"{workload} on {contender} gave {record.answers}, not {eager.answers}"
                )
    return results, wrong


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
        if (front_end, workload) == ("ORTTrainer", "resnet_train"):  # its SGD has no momentum
            return ""
        command = [sys.executable, "-m", "benchmark.front_ends", front_end, workload]
        return subprocess.check_output(command, text=True).strip()

    trained = [name for name in workloads if name.endswith("train")]
    rows = ([name, cell("ORTModule", name), cell("ORTTrainer", name)] for name in trained)
    head = "workload", 'ORTModule\'s step / backend="ort"', "ORTTrainer's step / the device's loop"
    return report.markdown(head, rows)


def main() -> int:
    options = parse_arguments()
    if options.plans or options.front_ends:
        print((describe_plans if options.plans else compare_front_ends)(options.workload))
        return 0
    results, wrong = measure(options)
    records = [record for row in results.values() for record in row.values()]
    profiles = [report.breakdown(record) for record in records if record.kernels]
    print(report.figures(results), report.ratios(results), *profiles, *wrong, sep="\n\n")
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(each) for each in records]))
    if options.chart:
        report.draw_chart(results, options.chart)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
