"""`tools/bench --ops` has a case for every row of the op table."""

import pytest
import torch
from benchmark import ops
from benchmark.op_cases import UNTIMED, Data
from support import count


@pytest.fixture(scope="module")
def cases():
    return ops.cases()


def test_each_row_has_a_case_or_a_reason(cases):
    timed = {name.partition(" ")[0] for name in cases}
    untimed = {row for rows in UNTIMED.values() for row in rows.split()}
    assert ops.families().keys() - timed == untimed


def test_each_case_runs_without_a_fallback(cases):
    for name, make in cases.items():
        result = make(Data(ops.SIDES["small"])).on("ort")()
        torch.ort.synchronize()
        assert (result is not None, count("fallbacks")) == (True, {}), name


def test_the_report_has_the_rows_that_match(monkeypatch):
    monkeypatch.setattr(ops, "SIDES", {"small": 64, "large": 64})
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    lines = ops.report(["^silu", "^alias"]).splitlines()
    named = {line.split("|")[1].strip() for line in lines if "`" in line}
    assert named == {"`silu`", "`silu_backward`"}
    assert "| alias | it only makes a view |" in lines
