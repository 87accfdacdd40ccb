"""explain() and TORCH_ORT_CHECK."""

import inspect

import onnx
import pytest
import torch
from support import run_python

import torch_ort


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_explain_says_where_and_why(device):
    def compute(size):
        return torch.ones(size).to(device).cos().exp().neg().cos()

    with torch_ort.explain() as report:
        for size in (4, 4, 8):
            read = next_line()
            compute(size).cpu()
        fell_back = next_line()
        compute(4).histogram(2)

    assert [graph.source_line for graph in report.graphs] == [read, read, read, fell_back]
    first, repeated, resized, last = report.graphs
    assert first.ops == "4 ops (2 aten::cos, 1 aten::exp, 1 aten::neg)"
    assert (first.why_cut, last.why_cut) == ("a value was read", "an op fell back to PyTorch")
    assert first.why_compiled.startswith("lowered and compiled")
    assert repeated.why_compiled == "reused from the cache"
    assert "not compiled again, since these ops had other sizes" in resized.why_compiled
    [fallback] = report.fallbacks
    assert (fallback.source_line, "histogram" in fallback.op) == (fell_back, True)
    assert f"fallback: {fallback.op}\n  at {fell_back}" in str(report)


def test_explain_saves_models_and_kernels(fused_device, tmp_path):
    with torch_ort.explain() as report:
        (torch.ones(4, 4).to(fused_device) * 2).softmax(0).cpu()
    report.save(tmp_path / "report")
    onnx.checker.check_model(tmp_path / "report/graph_0.onnx", full_check=True)
    assert "expf" in (tmp_path / "report/graph_0_kernel_0.cu").read_text()


def test_explain_sees_compiled_graphs():
    compiled = torch.compile(lambda x: torch.linalg.matrix_exp(x + 1), backend="ort")
    with torch_ort.explain() as report:
        compiled(torch.eye(2))
    assert [graph.ops for graph in report.graphs] == [
        "2 ops (1 aten::add.Tensor, 1 aten::linalg_matrix_exp)"
    ]
    assert [each.op for each in report.fallbacks] == ["aten::linalg_matrix_exp"]
    assert report.graphs[0].source_line.startswith(__file__)


CHECKED = """
    import warnings, torch, torch_ort.eager

    model = torch.nn.Sequential(
        torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Tanh()
    )
    model = {prepare}

    def warnings_of_a_step():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss = model(torch.randn(3, 2, 8).to("{where}")).exp().sum()
            loss.backward()
            loss.item()
        return [str(each.message) for each in caught if "TORCH_ORT_CHECK" in str(each.message)]

    print(warnings_of_a_step())
    # With a wrong tanh in PyTorch, ours is the first op to differ.
    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh", torch.sin, "CPU")
    print(warnings_of_a_step())
"""


@pytest.mark.parametrize(
    ("prepare", "where"),
    [('model.to("ort")', "ort"), ('torch.compile(model, backend="ort")', "cpu")],
)
def test_check_names_the_first_op_that_differs(prepare, where):
    program = CHECKED.format(prepare=prepare, where=where)
    agreeing, differing = run_python(
        program, TORCH_ORT_CHECK="1", TORCH_ORT_EXECUTOR="cpu"
    ).splitlines()
    assert agreeing == "[]"
    assert differing.startswith("['TORCH_ORT_CHECK: aten::tanh differs from PyTorch in ")
    assert differing.count("TORCH_ORT_CHECK") == 1


@pytest.mark.parametrize(
    ("executor", "op"), [("cpu", "Pointwise"), ("CPUExecutionProvider", "Mul")]
)
def test_a_run_leaves_a_profile(tmp_path, executor, op):
    program = """
        import torch, torch_ort.eager
        print((torch.ones(2).to("ort") * 3).tolist())
    """
    run_python(program, TORCH_ORT_EXECUTOR=executor, TORCH_ORT_PROFILE_DIR=str(tmp_path / "new"))
    [trace] = (tmp_path / "new").iterdir()
    assert op in trace.read_text()
