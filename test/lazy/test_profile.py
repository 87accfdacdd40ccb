"""A profile names the lines, ops and shapes that took the time. No test here compares times."""

import sys

import pytest
import torch
from conftest import INDICES
from support import count

from torch_ort._diagnostics.profile import Kind, Phase, Profile, Row, profile
from torch_ort._diagnostics.report import describe_profile, describe_tally


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def rows_of(times, op):
    return [row for row in times.rows if row.op == f"aten::{op}"]


def test_a_product_has_its_line_shapes_and_flops(device):
    a, b = torch.rand(24, 16).to(device), torch.rand(16, 40).to(device)
    with profile() as times:
        for _ in range(6):
            line = next_line()
            y = a @ b
            y.exp().neg().cumsum(0).cpu()
    [row] = rows_of(times, "mm")
    assert (row.line, row.shapes, row.is_backward) == (line, [[24, 16], [16, 40]], False)
    assert (row.calls, row.flops) == (6, 6 * 2 * 24 * 16 * 40)
    assert count("graphs_replayed") == 0
    assert sum(times.phases.values()) <= times.seconds


def test_a_product_of_one_row_has_its_flops_too(device):
    a, b = torch.rand(1, 64).to(device), torch.rand(64, 40).to(device)
    with profile() as times:
        (a @ b).cpu()
        (b * b).sum().cpu()
    assert count("library_calls") == 0
    assert {row.op: row.flops for row in times.rows if row.flops} == {"aten::mm": 2 * 64 * 40}


def test_a_plan_that_was_made_earlier_serves_several_lines(device):
    x = torch.rand(5, 7).to(device)
    x.erf().cpu()
    lowered = count("graphs_lowered")
    with profile() as times:
        first = next_line()
        x.erf().cpu()
        second = next_line()
        x.erf().cpu()
    assert count("graphs_lowered") == lowered
    assert {row.line for row in rows_of(times, "erf")} == {first, second}


def test_a_fused_body_is_charged_to_its_costliest_op(device):
    x = torch.rand(6, 33).to(device)
    with profile() as times:
        x = x * 3
        line = next_line()
        x = x.softmax(-1)
        (x := x + 1).cpu()
    [row] = [row for row in times.rows if row.kind == Kind.COMPUTE]
    assert (row.line, row.op, row.fused) == (line, "aten::_softmax", ["aten::add", "aten::mul"])


COPIES = {
    "clone": lambda x: x.clone(),
    "contiguous": lambda x: x.t().contiguous(),
    "cat": lambda x: torch.cat([x[2:], x[:2]]),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_kernel_that_only_copies_is_marked(name, device):
    x = torch.rand(6, 10).to(device)
    with profile() as times:
        y, z = COPIES[name](x), x.new_ones(7)
        y.cpu(), z.cpu()
    copies = [row for row in times.rows if row.kind == Kind.COPY]
    assert {row.line for row in copies} == {f"{__file__}:{COPIES[name].__code__.co_firstlineno}"}
    assert sum(row.copied_bytes for row in copies) == x.nbytes


def test_a_backward_op_names_its_forward_line(device):
    a, b = (torch.rand(12, 12).to(device).requires_grad_() for _ in range(2))
    with profile() as times:
        first = next_line()
        y = a @ b
        second = next_line()
        y = y.sin() @ b.detach()
        y.sum().backward()
        a.grad.cpu()
    backward = {row.line: row.calls for row in rows_of(times, "mm") if row.is_backward}
    assert backward == {first: 2, second: 1}


def test_onnx_runtime_has_a_row_for_each_graph():
    x = torch.rand(4, 4).to(torch.device("ort", INDICES["standard"]))
    with profile() as times:
        line = next_line()
        (x @ x).relu().cpu()
    [row] = [row for row in times.rows if row.kind != Kind.TRANSFER]
    assert (row.kind, row.line) == (Kind.WHOLE_GRAPH, line)
    assert row.op == "2 ops (1 aten::mm, 1 aten::relu)"


def test_torch_profiler_has_a_row_for_each_step(device):
    a, b = torch.rand(50, 100).to(device), torch.rand(100, 200).to(device)
    pending = b.cos()
    with torch.profiler.profile(record_shapes=True) as profiler:
        line = next_line()
        (a @ pending).cpu()
    name = f"aten::mm @ {line.rpartition('/')[2]} (2 MFLOP)"
    rows = {row.key: row for row in profiler.key_averages(group_by_input_shape=True)}
    assert (rows[name].count, rows[name].input_shapes) == (1, [[50, 100], [100, 200]])
    assert "aten::cos @ ?" in rows and "torch_ort::user_line" not in rows
    [event] = [event for event in profiler.events() if event.name == name]
    assert (event.kwinputs["line"], event.kwinputs["flops"]) == (line, 2_000_000)


def test_a_profile_ends_with_an_error_and_another_can_start():
    with pytest.raises(RuntimeError, match="already being taken"), profile(), profile():
        pass
    with profile() as times:
        pass
    assert times.rows == [] and "nothing ran" in describe_profile(times, 8)


def test_the_report_is_sorted_and_short():
    rows = [
        Row("a.py:1", False, Kind.COPY, "aten::clone", [[9]], 1, 0.1, 0, 2_000_000, []),
        Row("a.py:2", True, Kind.COMPUTE, "aten::mm", [[2, 3], [3, 4]], 5, 0.5, 10**10, 0, []),
        Row("a.py:2", False, Kind.COMPUTE, "aten::exp", [[4]], 5, 0.3, 0, 0, ["aten::add"]),
        Row("a.py:3", False, Kind.FALLBACK, "aten::svd", [[4, 4]], 1, 0.1, 0, 0, []),
    ]
    phases = dict.fromkeys(Phase, 0.0) | {Phase.STEPS: 0.9, Phase.FALLBACKS: 0.1}
    report = describe_profile(Profile(4.5, 2.0, phases | {Phase.PROFILING: 0.5}, rows), 1)
    assert [" ".join(line.split()) for line in report.splitlines() if line] == [
        "Time: 4.00 s, not counting 2.00 s before the first op and 500.0 ms of profiling",
        "3.00 s 75% Python and PyTorch, including imports and torch.compile's tracing",
        "900.0 ms 22% running kernels",
        "100.0 ms 2% fallbacks to PyTorch's kernels",
        "Slowest lines, of 1.00 s in kernels, fallbacks and copies:",
        "800.0 ms 80% a.py:2",
        "500.0 ms mm [2, 3] [3, 4]: backward, 5 kernels, 20 GFLOP/s",
        "300.0 ms exp [4]: 5 kernels, fused with add",
        "200.0 ms 20% 2 more",
        "The time of fused ops, which may be on other lines, counts for the costliest one.",
        "Hidden copies: 2.0 MB, with 100.0 ms in kernels that only copy",
        "2.0 MB a.py:1: clone",
    ]
    tally = [("cut", f"a.py:{n}", "a value was read", n) for n in (1, 3, 2)]
    assert describe_tally(tally, 1).splitlines()[-3:] == [
        "Cuts: 6",
        "       3  a.py:3: a value was read",
        "       3  of 2 more kinds",
    ]
