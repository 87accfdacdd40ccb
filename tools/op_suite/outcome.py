"""One test of one entry in one dtype, and how it went."""

import unittest
import warnings
from dataclasses import dataclass
from typing import Literal

import torch

import torch_ort
from op_suite.selection import Selection, load_tests

KINDS = ("values", "forms", "errors", "gradients")

Status = Literal["passed", "failed", "known failure", "skipped"]


@dataclass(frozen=True)
class Case:
    entry: str
    kind: str
    dtype: str
    method: str


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: Status
    detail: str = ""
    fallbacks: tuple[str, ...] = ()
    used_float64: bool = False  # whether some result was only as close as a float64 run allows


def run_case(selection: Selection, case: Case) -> Outcome:
    test, result = load_tests(selection)(case.method), unittest.TestResult()
    torch_ort.reset_stats()
    # By default, cuDNN computes float32 convolutions with 10 bits of mantissa.
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        test.run(result)
    status: Status = "passed"
    detail = ""
    if problems := result.errors + result.failures:
        status, detail = "failed", f"{problems[0][1]}\nThe call: {test.describe_call()}"
    elif result.unexpectedSuccesses:
        status, detail = "failed", "It passed, although it is listed as a known failure."
    elif result.expectedFailures:
        status = "known failure"
    elif result.skipped:
        status, detail = "skipped", result.skipped[0][1]
    fallbacks = tuple(sorted(torch_ort.stats()["fallbacks"]))
    return Outcome(case, status, detail, fallbacks, test.used_float64)
