"""The ops and strides that PyTorch chooses for cuda tensors, compiled and run without a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import count
from support.fake_cuda import fake_cuda
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_ort._fx.preparation import decompositions

aten = torch.ops.aten


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def images():
    return torch.randn(3, 4, 8, 8).to(memory_format=torch.channels_last)


def attend(x, layer):
    return layer(x, x, x, need_weights=False)[0]


def attend_causally(x):
    return F.scaled_dot_product_attention(x.sin(), x, x, is_causal=True)


def checkpointed(function):
    return lambda *arguments: checkpoint(function, *arguments, use_reentrant=False)


CASES = {
    "norms": lambda: (
        nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.LayerNorm(8)),
        torch.randn(3, 8),
    ),
    "batch norm": lambda: (nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)), images()),
    "frozen batch norm": lambda: (
        nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).eval(),
        images(),
    ),
    "other convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(4, 4, 3, groups=4), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 2)
        ),
        images(),
    ),
    "instance norm": lambda: (nn.InstanceNorm2d(4, affine=True), images()),
    "pooling": lambda: (
        nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)),
        images(),
    ),
    "lstm cell": lambda: (
        Calling(lambda x, cell: cell(x, cell(x))[0], nn.LSTMCell(8, 8)),
        torch.randn(3, 8),
    ),
    "attention": lambda: (Calling(attend_causally), torch.randn(2, 2, 8, 8)),
    "multi-head attention": lambda: (
        Calling(attend, nn.MultiheadAttention(16, 2)),
        torch.randn(5, 2, 16),
    ),
    "checkpointed attention": lambda: (
        Calling(checkpointed(attend_causally)),
        torch.randn(2, 2, 8, 8),
    ),
    "checkpointed multi-head attention": lambda: (
        Calling(checkpointed(attend), nn.MultiheadAttention(16, 2)),
        torch.randn(5, 2, 16),
    ),
}


def targets_in(graphs):
    return {node.target for graph in graphs for node in graph.nodes}


def assert_trains_like_eager(model, x, **tolerances):
    """Returns the ops that were compiled."""

    def results(run, module):
        leaf = x.clone().requires_grad_()
        output = run(leaf)
        grad = torch.linspace(-1, 1, output.numel()).view(output.shape)
        return output, torch.autograd.grad(output, [leaf, *module.parameters()], grad)

    torch.compiler.reset()
    compiled = copy.deepcopy(model)
    with fake_cuda() as graphs:
        actual = results(torch.compile(compiled, backend="ort", fullgraph=True), compiled)
    assert_close(actual, results(model, model), **tolerances)
    assert_close(compiled.state_dict(), model.state_dict())
    assert any(node.meta["val"].is_cuda for node in graphs[0].find_nodes(op="placeholder"))
    assert (len(graphs), count("fallbacks")) == (2, {})
    return targets_in(graphs)


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(name):
    ops = assert_trains_like_eager(*CASES[name](), rtol=1e-4, atol=1e-4)
    has_rule = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    assert (has_rule in ops) == ("attention" in name)


@pytest.mark.parametrize("softmax", [F.softmax, F.log_softmax])
def test_a_softmax_that_widens_float16(softmax):
    model = Calling(lambda x: softmax(x, -1, dtype=torch.float32))
    ops = assert_trains_like_eager(model, torch.randn(3, 8).half())
    assert softmax is F.log_softmax or aten._to_copy.default not in ops


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_on_the_device_is_one_graph(device, kind):
    cell, x = kind(4, 8), torch.randn(3, 4)
    expected = torch.autograd.grad(cell(x)[0].sum(), [*cell.parameters()])
    torch.compiler.reset()
    output = torch.compile(cell.to(device), backend="ort", fullgraph=True)(x.to(device))
    assert (count("graphs_run"), count("fallbacks")) == (1, {})
    actual = torch.autograd.grad(output[0].sum(), [*cell.parameters()])
    assert_close([gradient.cpu() for gradient in actual], expected)


def test_cudnns_grid_sampler_becomes_the_general_one():
    x, grid = images(), torch.rand(3, 5, 5, 2) * 2.4 - 1.2
    sample = decompositions()[aten.cudnn_grid_sampler.default]
    assert_close(sample(x, grid), F.grid_sample(x, grid, align_corners=True))


def test_the_executor_option_leaves_the_cpus_parts_to_the_cpu():
    def function(x, scale):
        return x * (scale.exp() + 1)

    torch.compiler.reset()
    x, scale = torch.rand(4), torch.tensor(0.5)
    with fake_cuda():
        compiled = torch.compile(function, backend="ort", options={"executor": "cuda"})
        assert_close(compiled(x, scale), function(x, scale))
    assert (count("graphs_run"), count("kernel_launches"), count("fallbacks")) == (2, 2, {})
