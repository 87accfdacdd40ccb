"""Checks and times torch_ort on the GPU at hand. It needs no network, and builds nothing.

OUT gets report.md, failures.txt, profiles.md and results.jsonl, which are kept up to date.
"""

import argparse
import contextlib
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from benchmark.contenders import EMULATED, GPU
from benchmark.workloads import WORKLOADS

from gpu_run.parts import CORES, PARTS, ROOT, Run
from gpu_run.results import Part, Results, Row

REHEARSAL_SECONDS = 1200  # for each part, since g++ compiles every kernel


class OutOfTime(BaseException):
    pass


def parse_arguments() -> argparse.Namespace:
    usage = "%(prog)s OUT [--only PART ...] [--workload NAME ...] [--seconds N] [--rehearse]"
    parser = argparse.ArgumentParser("gpu-bundle/run", usage, __doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a folder for the results")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="run only these parts")
    add("--workload", nargs="+", choices=WORKLOADS, metavar="NAME", help="take only these")
    add("--seconds", type=float, metavar="N", help="the time limit for each part")
    add("--rehearse", action="store_true", help="take the same steps on cuda-host, at tiny sizes")
    options = parser.parse_args()
    if options.seconds is not None and not options.seconds > 0:
        parser.error("--seconds must be above 0")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU. Without one, pass --rehearse")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"OUT cannot be a folder: {error}")
    return options


def describe_machine(rehearses: bool) -> str:
    where = "A rehearsal on cuda-host" if rehearses else torch.cuda.get_device_name()
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "transformers"))
    commit = (ROOT / "commit").read_text(encoding="utf-8").strip()
    return f"{where}, {CORES} cores, torch {torch.__version__}, {packages}; torch_ort {commit}."


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_part(run: Run, part: Part, seconds: float) -> None:
    print(f"== {part.name}, within {seconds:.0f} s", flush=True)
    start, part.state = time.monotonic(), "running"
    run.results.write_report()
    try:
        with contextlib.closing(PARTS[part.name][0](run, part)) as rows, time_limit(seconds):
            for row in rows:
                part.seconds = time.monotonic() - start
                run.results.add(part, row)
        part.state = "finished" if part.rows else "had nothing to run"
    except OutOfTime:
        part.state = "out of time"
        for name in part.missing():
            run.results.add(part, Row(name, "failed", "It had not ended when the time was up."))
    except Exception:
        part.state = "broke off"
        run.results.add(part, Row("the part itself", "failed", traceback.format_exc()))
    part.seconds = time.monotonic() - start
    run.results.write_report()


def main() -> int:
    options = parse_arguments()
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit("Terminated; the report is as far as it got.")
    )
    parts = [Part(name) for name in PARTS if name in options.only]
    results = Results(options.out.resolve(), describe_machine(options.rehearse), parts)
    run = Run(EMULATED if options.rehearse else GPU, options.workload, results)
    spare = 0.0
    for part in parts:
        planned = REHEARSAL_SECONDS if options.rehearse else PARTS[part.name][1] + spare
        run_part(run, part, options.seconds or planned)
        spare = max(planned - part.seconds, 0)
    print(results.report())
    return int(not results.is_green)


if __name__ == "__main__":
    sys.exit(main())
