import pytest
import torch
import torch.nn.functional as F
from support import copy_to, count, meaningful_strides, to_cpu
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(params=["native", "ort"])
def target(request, executor, device):
    """Where the tensors are, and how to compile for the executor there."""
    native = "cuda" if executor == "cuda" else "cpu"
    options = {"executor": executor} if request.param == "native" else {}

    def compile_for_it(function, **settings):
        return torch.compile(function, backend="ort", options=options, **settings)

    return native if request.param == "native" else device, compile_for_it


def assert_compiled_like_eager(target, function, *argument_lists, **settings):
    where, compile_for_it = target
    compiled = compile_for_it(function, **settings)
    for arguments in argument_lists:
        expected = function(*copy_to("cpu", arguments))
        actual = compiled(*copy_to(where, arguments))
        assert_close(to_cpu(actual), to_cpu(expected))
        assert meaningful_strides(actual) == meaningful_strides(expected)


def test_symbolic_sizes_in_views_and_values(target):
    def function(x):
        rows = x.size(0)
        steps = torch.arange(rows - 1, device=x.device)[:, None]
        first, second = x[1:, -4:].chunk(2, 1)
        return torch.cat([first * steps, second / rows], 1).t().softmax(0), x[-1].mean(), rows * 2

    shapes = [(5, 8), (9, 12), (33, 6)]
    assert_compiled_like_eager(target, function, *([torch.rand(s)] for s in shapes), dynamic=True)
    assert (count("graphs_run"), count("fallbacks")) == (3, {})


def test_strided_inputs_and_outputs(target):
    def function(x, y):
        total = x + y
        return total, total[1:].t(), y.t()

    x, y = torch.rand(6, 4).t(), torch.rand(4, 13)[:, 1::2]
    assert_compiled_like_eager(target, function, [x, y])
    assert (count("graphs_run"), count("fallbacks")) == (1, {})


def test_layers(target):
    def function(x, w):
        y = F.max_pool2d(F.conv2d(x, w, padding=1).relu(), 2).flatten(2)
        return F.layer_norm(y @ y.transpose(1, 2), (4,))

    w = torch.randn(4, 3, 3, 3) / 4
    inputs = ([torch.randn(n, 3, s, s), w] for n, s in [(2, 8), (5, 10)])
    assert_compiled_like_eager(target, function, *inputs, dynamic=True)
    assert count("fallbacks") == {}


def test_an_op_without_a_rule_is_counted(target):
    def function(x):
        return torch.linalg.matrix_exp(x / 2) + x

    assert_compiled_like_eager(target, function, [torch.rand(3, 3)], [torch.rand(3, 3)])
    assert count("fallbacks") == {"aten::linalg_matrix_exp": 2}


def test_an_index_out_of_range_raises(target):
    where, compile_for_it = target
    compiled = compile_for_it(lambda i, w: F.embedding(i, w) + 1)
    with pytest.raises(IndexError, match="aten::embedding"):
        compiled(torch.tensor([0, 3], device=where), torch.ones(3, 4, device=where)).cpu()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": 9}, "unknown option 'speed'; the valid ones are executor"),
        ({"executor": "tpu"}, "unknown executor 'tpu'; the valid ones are cpu, cuda, cuda-host"),
        ({"executor": "cuda"}, "'cuda' cannot run a graph whose tensors are in cpu memory"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="ort", options=options)(torch.ones(2))
