"""Runs PyTorch's OpInfo database against the "ort" device, and compares with the CPU.

A run with no filter, on the cpu executor, rewrites docs/operators.md."""

import argparse
import dataclasses
import fnmatch
import functools
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from torch.testing._internal.common_methods_invocations import op_db
from tqdm import tqdm

from op_suite import report
from op_suite.outcome import KINDS, Case, Outcome, run_case
from op_suite.pool import SECONDS_PER_TASK, run_all
from op_suite.selection import Selection, load_tests

DTYPES = "float32 float64 float16 bfloat16 int64 int32 uint8 bool complex64"
PAGE = Path(__file__).parents[2] / "docs/operators.md"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/opsuite", description=__doc__)
    add = parser.add_argument
    add(
        "--op", nargs="+", metavar="PATTERN", help="entries, such as sort or 'nn.functional.*pool*'"
    )
    add("--dtype", nargs="+", choices=DTYPES.split(), metavar="DTYPE", help=f"some of: {DTYPES}")
    add("--test", nargs="+", choices=KINDS, help="the kinds of test")
    add("--executor", default="cpu", help="cpu (the default), or another executor")
    add("--samples", type=int, metavar="N", help="at most N samples of each entry")
    add(
        "--extended", action="store_true", help="use the larger set of samples, with extreme values"
    )
    add("--every", type=int, metavar="N", help="a fixed slice: about one entry in N")
    add("--processes", type=int, default=os.cpu_count(), metavar="N")
    add("--seconds", type=float, default=SECONDS_PER_TASK, metavar="N", help="for each test")
    add("--json", type=Path, metavar="FILE", help="write every outcome here")
    add("--jsonl", type=Path, metavar="FILE", help="add each outcome here as it comes, a line each")
    return parser.parse_args()


def chosen_entries(options: argparse.Namespace) -> list[Any]:
    for pattern in options.op or []:
        if not fnmatch.filter((op.full_name for op in op_db), pattern):
            sys.exit(f"tools/opsuite: no entry of the database is named like '{pattern}'")
    return [
        op
        for op in op_db
        if any(fnmatch.fnmatch(op.full_name, pattern) for pattern in options.op or ["*"])
        and zlib.crc32(op.full_name.encode()) % (options.every or 1) == 0
    ]


def lost_lowerings(outcomes: list[Outcome]) -> list[str]:
    """The entries that fell back in float32, although the page says that they are lowered."""
    promised = PAGE.read_text(encoding="utf-8").partition("## Lowered in float32")[2]
    promised = promised.partition("Of those")[0]
    entries = report.by_column(outcomes).get("float32", {})
    return [
        f"{name} is listed as lowered, but fell back: {', '.join(report.fallbacks_of(each))}"
        for name, each in entries.items()
        if f"`{name}`" in promised and report.fallbacks_of(each)
    ]


def main() -> int:
    options = parse_arguments()
    entries = chosen_entries(options)
    dtypes = options.dtype or DTYPES.split()
    selection = Selection(
        frozenset(op.full_name for op in entries),
        tuple(dtypes),
        options.executor,
        options.samples,
        options.extended,
    )
    tests = load_tests(selection)
    cases = [
        Case(op.full_name, kind, dtype, method)
        for op in entries
        for dtype in dtypes
        for kind in options.test or KINDS
        if hasattr(tests, method := f"test_{kind}_{op.formatted_name}_ort_{dtype}")
    ]
    if not cases:
        sys.exit("tools/opsuite: these filters leave no test")

    outcomes = []
    run = functools.partial(run_case, selection)
    results = run_all(
        run,
        cases,
        options.processes,
        lambda case, how: Outcome(case, "failed", how),
        options.seconds,
    )
    for outcome in tqdm(results, total=len(cases), mininterval=0.2 if sys.stderr.isatty() else 30):
        outcomes.append(outcome)
        if options.jsonl:
            with options.jsonl.open("a", encoding="utf-8") as file:
                print(json.dumps(dataclasses.asdict(outcome)), file=file)
        if outcome.status == "failed":
            tqdm.write(f"FAILED {outcome.case.method}\n{outcome.detail}\n")
    print(report.summary(outcomes))
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(each) for each in outcomes]))

    problems = [f"{each.case.method} failed" for each in outcomes if each.status == "failed"]
    filters = options.op, options.dtype, options.test, options.samples, options.every
    if any(filters) or options.executor != "cpu":
        problems += [] if options.extended else lost_lowerings(outcomes)
    elif not (problems or options.extended):
        # The last section is written by tools/export-zoo.
        kept = PAGE.read_text(encoding="utf-8").partition("\n## Export\n")[1:]
        PAGE.write_text("".join([report.page(outcomes), *kept]), encoding="utf-8")
    print("\n".join(problems))
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
