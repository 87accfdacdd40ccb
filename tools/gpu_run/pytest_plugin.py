"""Sends each test's outcome as it comes, and keeps one test's fault from spoiling the others."""

import faulthandler
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", help="a file to which a line of JSON is added for each test")
    parser.addoption("--seconds-per-test", type=float, default=60)


class Reporter:
    def __init__(self, path: str) -> None:
        self.path = path

    def send(self, report: Any) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        cause = crash.message.partition("\n")[0] if crash else ""
        outcome = {"name": report.nodeid, "status": report.outcome}
        with Path(self.path).open("a", encoding="utf-8") as file:
            print(json.dumps(outcome | {"detail": f"{report.longreprtext}\n{cause}"}), file=file)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.send(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.send(report)


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config.getoption("outcomes")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    """A worker that hangs ends, and xdist replaces it."""
    seconds = item.config.getoption("seconds_per_test")
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    """After a kernel's fault, every later call of CUDA fails, so that worker ends too."""
    if torch.cuda.is_available() and hasattr(item.config, "workerinput"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
