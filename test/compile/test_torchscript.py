import pytest
import torch
from support import count, run_python
from torch.testing import assert_close

import torch_ort

pytestmark = [
    pytest.mark.filterwarnings("ignore:.torch.jit"),
    pytest.mark.every_version,
]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="PyTorch has no TorchScript")

# Registration lasts as long as the process, so each of these has its own.
PRELUDE = """
import copy, torch, torch_ort
from torch import nn
from torch.testing import assert_close

torch.manual_seed(0)
torch_ort.register_ort_as_torch_jit_executor()


def check(plain, jitted, make_inputs, weights=((), ())):
    for _ in range(5):
        inputs = [x.requires_grad_() for x in make_inputs()]
        torch_ort.reset_stats()
        expected, actual = plain(*inputs), jitted(*inputs)
        forward_runs = torch_ort.stats()["graphs_run"]
        assert_close(actual, expected)
        assert_close(
            torch.autograd.grad(actual.sin().sum(), [*inputs, *weights[1]]),
            torch.autograd.grad(expected.sin().sum(), [*inputs, *weights[0]]),
            atol=1e-4,
            rtol=1e-4,
        )
    assert torch_ort.stats()["graphs_run"] > forward_runs > 0
    assert torch_ort.stats()["fallbacks"] == {}
    graph = str(jitted.graph_for(*inputs))
    assert "ort::graph" in graph, graph
    return graph
"""


def run_with_executor(program, tmp_path):
    script = tmp_path / "program.py"  # TorchScript reads the source
    script.write_text(PRELUDE + program)
    assert run_python(f"import runpy; runpy.run_path({str(script)!r}); print('ok')") == "ok\n"


@needs_torchscript
def test_an_elementwise_function_runs_as_a_graph(tmp_path):
    program = """
def function(a, b):
    return ((a + b) * a).sigmoid() - b.tanh() / 3

sizes = iter([4, 4, 4, 7, 1] * 2)
def make_inputs():
    size = next(sizes)
    return torch.randn(size, 5), torch.randn(5)

check(function, torch.jit.script(function), make_inputs)
check(function, torch.jit.trace(function, (torch.ones(4, 5), torch.ones(5))), make_inputs)
"""
    run_with_executor(program, tmp_path)


@needs_torchscript
def test_a_cnn_runs_as_graphs(tmp_path):
    program = """
model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
    nn.Linear(2304, 32), nn.ReLU(), nn.Linear(32, 10), nn.LogSoftmax(1),
)
x = torch.randn(4, 1, 28, 28)
for jitted in torch.jit.script(copy.deepcopy(model)), torch.jit.trace(copy.deepcopy(model), x):
    weights = list(model.parameters()), list(jitted.parameters())
    check(model, jitted, lambda: [torch.randn_like(x)], weights)

class Frozen(nn.Sequential):  # Modules of one class share their optimized graph.
    pass

frozen = torch.jit.script(Frozen(*copy.deepcopy(model)).requires_grad_(False))
for _ in range(5):
    torch_ort.reset_stats()
    assert_close(frozen(x), model(x))
assert torch_ort.stats()["graphs_run"] == 1
"""
    run_with_executor(program, tmp_path)


@needs_torchscript
def test_the_rest_stays_in_torchscript(tmp_path):
    program = """
def function(a, b):
    c = torch.linalg.matrix_exp((a * b).tanh())
    c.add_(1)
    for i in range(3):
        c = (c * a + i).sin()
    return (c + b).relu() * 2

graph = check(function, torch.jit.script(function), lambda: torch.randn(2, 3, 3).unbind())
assert "aten::linalg_matrix_exp" in graph and "aten::add_" in graph
"""
    run_with_executor(program, tmp_path)


@needs_torchscript
def test_a_scripted_module_runs_on_ort_tensors_without_it(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.Linear(4, 2))
    x = torch.randn(3, 4)
    expected = model(x)
    gradients = torch.autograd.grad(expected.sum(), list(model.parameters()))
    scripted = torch.jit.script(model).to(device)
    for _ in range(5):
        y = scripted(x.to(device))
        actual = torch.autograd.grad(y.sum(), list(scripted.parameters()))
        assert_close([each.cpu() for each in (y, *actual)], [expected, *gradients])
    assert count("fallbacks") == {}


def test_a_pytorch_without_torchscript_is_named(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    with pytest.raises(RuntimeError, match=r"PyTorch 2\.\S+ has no TorchScript"):
        torch_ort.register_ort_as_torch_jit_executor()
