"""Lists and runs the tests of one file. This is what a worker process does."""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import os
import sys
import unittest
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch

import torch_ort
from upstream.old_names import restore_old_names

Status = Literal["passed", "failed", "skipped", "fails on the CPU too"]


@dataclass(frozen=True)
class Test:
    file: str
    suite: str
    method: str

    def __str__(self) -> str:
        return f"{self.file}::{self.suite.removesuffix('ORT')}.{self.method}"

    def on_cpu(self) -> "Test":
        """The device's name is the last one in a method's name, before its dtypes."""
        start, _, end = self.method.rpartition("_ort")
        return Test(self.file, self.suite.removesuffix("ORT") + "CPU", f"{start}_cpu{end}")


@dataclass(frozen=True)
class Outcome:
    test: Test
    status: Status
    detail: str = ""


@functools.cache
def _load(folder: Path, file: str) -> ModuleType:
    restore_old_names()
    torch.set_num_threads(1)
    path = folder / f"{file}.py"
    os.chdir(folder)
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spec.loader.exec_module(module)
    return module


def list_tests(folder: Path, file: str) -> list[Test]:
    """The tests that PyTorch's machinery has made for the device."""
    return [
        Test(file, name, method)
        for name, suite in vars(_load(folder, file)).items()
        if name.endswith("ORT") and isinstance(suite, type)
        for method in unittest.defaultTestLoader.getTestCaseNames(suite)
    ]


def run_alone(folder: Path, test: Test) -> Outcome:
    suite = getattr(_load(folder, test.file), test.suite, None)
    if suite is None or not hasattr(suite, test.method):
        return Outcome(test, "skipped")
    result, printed = unittest.TestResult(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        unittest.TestSuite([suite(test.method)]).run(result)
    with contextlib.suppress(RuntimeError, IndexError):
        torch.accelerator.synchronize()  # what a test left pending must not fail the next
    if problems := result.errors + result.failures:
        return Outcome(test, "failed", problems[0][1])
    if result.skipped or result.expectedFailures or result.unexpectedSuccesses:
        return Outcome(test, "skipped")
    return Outcome(test, "passed")


def judged(outcome: Outcome, on_cpu: Outcome) -> Outcome:
    """A failure counts only if the same test passes on the CPU."""
    if on_cpu.status == "passed":
        return outcome
    return dataclasses.replace(outcome, status="fails on the CPU too")


def run(folder: Path, test: Test) -> Outcome:
    torch_ort.reset_stats()
    outcome = run_alone(folder, test)
    if outcome.status == "failed" and torch_ort.stats()["fallbacks"]:
        outcome = run_alone(folder, test)  # an op's first fallback warns, and some tests count that
    if outcome.status != "failed":
        return outcome
    return judged(outcome, run_alone(folder, test.on_cpu()))
