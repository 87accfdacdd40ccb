"""Runs the device-generic tests in PyTorch's own test files against the "ort" device.

It fails if a test fails that passes on the CPU and is not in expectations.py, or if one that is
listed there passes."""

import argparse
import dataclasses
import fnmatch
import functools
import json
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from op_suite.pool import run_all
from tqdm import tqdm

from upstream import report, running, source
from upstream.expectations import cause_of
from upstream.running import Outcome, Test

FILES = """test_ops test_torch test_nn nn/test_convolution nn/test_dropout nn/test_embedding
    nn/test_multihead_attention nn/test_parametrization nn/test_pooling test_modules test_optim
    test_autograd test_foreach test_indexing test_view_ops test_shape_ops test_reductions
    test_sort_and_select test_scatter_gather_ops test_unary_ufuncs test_binary_ufuncs
    test_type_promotion test_tensor_creation_ops"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/upstream-tests", description=__doc__)
    add = parser.add_argument
    add("--source", type=Path, metavar="CHECKOUT", help="of PyTorch; by default Debian's source")
    add("--file", nargs="+", default=FILES.split(), help="such as test_ops or nn/test_pooling")
    add("--test", nargs="+", default=["*"], metavar="PATTERN", help="such as '*test_out_sort*'")
    add("--most", type=int, metavar="N", help="a fixed sample of N tests from each file")
    add("--processes", type=int, default=os.cpu_count(), metavar="N")
    add("--seconds", type=float, default=600, metavar="N", help="for each test")
    add("--jsonl", type=Path, metavar="FILE", help="add each outcome here as it comes, a line each")
    return parser.parse_args()


def chosen_tests(folder: Path, options: argparse.Namespace) -> list[Test]:
    def unreadable(file: str, how: str) -> list[Test]:
        sys.exit(f"tools/upstream-tests: {file}.py could not be loaded: {how}")

    def is_wanted(test: Test) -> bool:
        return any(fnmatch.fnmatchcase(str(test), pattern) for pattern in options.test)

    def rank(test: Test) -> int:
        return zlib.crc32(str(test).encode())

    list_tests = functools.partial(running.list_tests, folder)
    lists = run_all(list_tests, options.file, options.processes, unreadable)
    samples = [sorted(filter(is_wanted, tests), key=rank)[: options.most] for tests in lists]
    return sorted((test for sample in samples for test in sample), key=str)


def run_tests(folder: Path, tests: list[Test], options: argparse.Namespace) -> Iterator[Outcome]:
    crashes: dict[Test, Outcome] = {}

    def crashed(test: Test, how: str) -> Outcome:
        return crashes.setdefault(test.on_cpu(), Outcome(test, "failed", how))

    def failed(test: Test, how: str) -> Outcome:
        return Outcome(test, "failed", how)

    run, processes, seconds = (
        functools.partial(running.run, folder),
        options.processes,
        options.seconds,
    )
    for outcome in run_all(run, tests, processes, crashed, seconds):
        if outcome.test.on_cpu() not in crashes:
            yield outcome
    run = functools.partial(running.run_alone, folder)
    for on_cpu in run_all(run, list(crashes), processes, failed, seconds):
        yield running.judged(crashes[on_cpu.test], on_cpu)


def main() -> int:
    options = parse_arguments()
    folder = (options.source or source.checkout()).resolve() / "test"
    for file in options.file:
        if not (folder / f"{file}.py").is_file():
            sys.exit(f"tools/upstream-tests: there is no {folder / file}.py")
    tests = chosen_tests(folder, options)
    if not tests:
        sys.exit("tools/upstream-tests: these filters leave no test")

    outcomes, problems = [], []
    interval = 0.2 if sys.stderr.isatty() else 30
    for outcome in tqdm(run_tests(folder, tests, options), total=len(tests), mininterval=interval):
        outcomes.append(outcome)
        if options.jsonl:
            with options.jsonl.open("a", encoding="utf-8") as file:
                print(json.dumps(dataclasses.asdict(outcome)), file=file)
        is_listed = cause_of(str(outcome.test)) is not None
        if outcome.status == "failed" and not is_listed:
            tqdm.write(f"FAILED {outcome.test}\n{outcome.detail}\n")
            problems.append(f"{outcome.test} failed")
        elif outcome.status == "passed" and is_listed:
            problems.append(f"{outcome.test} passed, although it is listed as a failure")
    print(report.tables(outcomes), *problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
