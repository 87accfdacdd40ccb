"""Times the seven workloads: on a GPU if there is one, and otherwise at small sizes on the CPU.

Each contender runs in a fresh process with empty caches, and must give eager's answers.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from workloads import WORKLOADS

from benchmark import report
from benchmark.record import LAPS, WARM_UP_STEPS, Record

CACHES = "TORCH_ORT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
ON_GPU = torch.cuda.is_available()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/bench", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--contender", nargs="+", choices=report.LABELS, help="eager always runs")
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


def onnx_kernel_seconds(folder: Path, steps: int) -> dict[str, float]:
    """From ONNX Runtime's traces. A session that ran only during the warm-up is left out."""
    seconds: dict[str, float] = defaultdict(float)
    for trace in folder.glob("onnxruntime*.json"):
        runs = defaultdict(list)
        for event in json.loads(trace.read_text(encoding="utf-8")):
            if event["name"].endswith("_kernel_time"):
                runs[event["name"], event["args"]["op_name"]].append(event["dur"] / 1e6)
        for (_, op), durations in runs.items():
            if len(durations) > WARM_UP_STEPS:
                seconds[op] += statistics.mean(durations[2:]) * round(len(durations) / steps)
    return seconds


def run(workload: str, contender: str, steps_per_lap: int, profile: bool) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "record.json")
        settings = {name: f"{folder}/{name}" for name in CACHES}
        if profile:
            settings["TORCH_ORT_PROFILE_DIR"] = folder
        arguments = map(str, (workload, contender, steps_per_lap, profile, path))
        command = [sys.executable, "-m", "benchmark.measure", *arguments]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"{done.stderr}\ntools/bench: {workload} failed on {contender}")
        record = Record(**json.loads(path.read_text(encoding="utf-8")))
        steps = WARM_UP_STEPS + LAPS * record.steps_per_lap
        record.kernels |= onnx_kernel_seconds(Path(folder), steps)
    print(f"{workload} on {contender}: {record.step * 1e3:.1f} ms", file=sys.stderr)
    return record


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
    results: report.Results = {}
    wrong = []
    for workload in options.workload:
        eager = run(workload, "eager", 0, False)
        results[workload] = {"eager": eager}
        # Each contender drops other elements in training, and a GPU computes in bfloat16.
        tolerance = 0.03 if ON_GPU or workload.endswith("train") else 1e-3
        for contender in options.contender or report.LABELS:
            if contender == "eager" or not applies(contender, workload):
                continue
            profile = options.profile and contender in ("device", "compile")
            record = run(workload, contender, eager.steps_per_lap, profile)
            results[workload][contender] = record
            if not record.agrees_with(eager, tolerance):
                wrong.append(
                    f"{workload} on {contender} gave {record.answers}, not {eager.answers}"
                )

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
