import contextlib
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import INDICES
from support import copy_to, count, meaningful_strides, to_cpu
from support.fake_cuda import fake_cuda
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(
    params=[
        *itertools.product(["cpu", "cuda-host"], ["native", "ort"]),
        ("cuda-host", "fake-cuda"),
        *(pytest.param(("cuda", tensors), marks=pytest.mark.gpu) for tensors in ("native", "ort")),
    ],
    ids="-".join,
)
def target(request):
    """Where the tensors are, and how to compile for the executor there."""
    executor, tensors = request.param
    if tensors == "ort":
        yield (
            torch.device("ort", INDICES[executor]),
            functools.partial(torch.compile, backend="ort"),
        )
        return
    options = {"executor": "cuda" if tensors == "fake-cuda" else executor}
    with fake_cuda() if tensors == "fake-cuda" else contextlib.nullcontext():
        where = "cuda" if executor == "cuda" else "cpu"
        yield where, functools.partial(torch.compile, backend="ort", options=options)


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


def test_checks_run_ahead_of_a_long_graph(target, request):
    where, compile_for_it = target
    compiled = compile_for_it(lambda i, w, n: (F.embedding(i, w) @ w.t()).long() // n)
    weight, indices = torch.ones(3, 4).to(where), torch.tensor([0, 2]).to(where)
    assert compiled(indices, weight, indices[1]).tolist() == [[2, 2, 2]] * 2
    assert count("graphs_run") == (1 if request.node.callspec.params["target"][0] == "cpu" else 2)
    with pytest.raises(IndexError, match="aten::embedding"):
        compiled(indices + 1, weight, indices[1])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(indices, weight, indices[1] * 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": 9}, "unknown option 'speed'; the valid ones are executor, freeze"),
        ({"freeze": "yes"}, "'freeze' must be True or False"),
        ({"executor": "tpu"}, "unknown executor 'tpu'; the valid ones are cpu, cuda, cuda-host"),
        ({"executor": "cuda"}, "'cuda' cannot run a graph whose tensors are in cpu memory"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="ort", options=options)(torch.ones(2))


def test_a_changed_size_becomes_dynamic_by_itself(target):
    inputs = ([torch.rand(rows, 8)] for rows in (4, 6, 9, 30))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_compiled_like_eager(target, lambda x: (x * 2).softmax(0), *inputs)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 2


def test_inputs_are_mutated(target):
    def function(x, y):
        x[1:].mul_(y)
        return x.sum(0)

    where, compile_for_it = target
    arguments = [torch.rand(3, 4), torch.rand(4)]
    expected, actual = copy_to("cpu", arguments), copy_to(where, arguments)
    assert_close(compile_for_it(function)(*actual).cpu(), function(*expected))
    assert_close(to_cpu(actual), expected)
    assert count("fallbacks") == {}


def test_graph_breaks_and_data_dependent_values(target):
    def function(x):
        y = x * 2
        return y[: int(y.sum().item() > 0) + 1] + 1 if y.sum() > 1 else y - 1

    assert_compiled_like_eager(target, function, [torch.ones(3)], [-torch.ones(3)])
    assert count("fallbacks") == {}


@torch.library.custom_op("torch_ort_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous().t()


twice.register_fake(lambda x: x.t().new_empty(x.shape[::-1]).t())


def test_a_custom_op_runs_between_two_graphs(executor):
    options = {"executor": executor}
    compiled = torch.compile(lambda x: twice(x + 1).relu(), backend="ort", options=options)
    x = torch.randn(3, 4, device="cuda" if executor == "cuda" else "cpu")
    assert_close(compiled(x), ((x + 1) * 2).relu())
    assert (count("graphs_run"), count("fallbacks")) == (2, {"torch_ort_test::twice": 1})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.bool])
def test_an_empty_result_of_a_narrow_type(target, dtype):
    where, compile_for_it = target
    x = torch.ones(3, 2, dtype=dtype)
    empty, whole = compile_for_it(lambda x: (x[:0] * x[0], x * x))(x.to(where))
    assert_close((empty.cpu(), whole.cpu()), (x[:0], x))
    assert count("fallbacks") == {}


def test_a_view_of_an_input_is_not_copied(target):
    where, compile_for_it = target
    x = torch.rand(4, 4).to(where)
    view, _ = compile_for_it(lambda x: (x[1:].t(), x + 1))(x)
    assert view.data_ptr() == x[1:].data_ptr()


def test_a_changing_float_stops_compiling(target):
    inputs = ([torch.rand(4), scale] for scale in (0.5, 0.25, 0.125, 3.0))
    assert_compiled_like_eager(target, lambda x, scale: x * scale + 1, *inputs)
    assert count("fallbacks") == {}
    assert count("graphs_lowered") <= 3


def test_multi_head_attention_has_dynamic_sizes_on_the_device(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    inputs = [torch.randn(batch, 4, 8) for batch in (3, 5)]
    expected = [layer(x) for x in inputs]
    compiled = torch.compile(layer.to(device), backend="ort", dynamic=True)
    assert_close([compiled(x.to(device)).cpu() for x in inputs], expected)
    assert count("fallbacks") == {}


def test_ceil_of_a_size_over_a_negative_number(target):
    def function(x):
        return x.new_ones(10 + math.ceil(x.size(0) / -3) + math.ceil(x.size(0) / 4))

    inputs = ([torch.rand(size)] for size in (6, 7, 8))
    assert_compiled_like_eager(target, function, *inputs, dynamic=True)


def test_linear_layers_are_compiled_in_inference_mode(device):
    model, x = torch.nn.Linear(3, 2), torch.rand(5, 4, 3)
    expected = model(x).relu()
    model, x = model.to(device), x.to(device)
    with torch.inference_mode():
        actual = torch.compile(lambda x: model(x).relu(), backend="ort")(x)
        assert_close(actual.cpu(), expected)
    assert (count("ops_recorded"), count("fallbacks")) == (0, {})


def test_repeat(target):
    inputs = ([torch.rand(rows, 3).t()] for rows in (2, 5))
    repeats = [(2, 1, 3), (1, 1), (0, 2)]
    assert_compiled_like_eager(target, lambda x: [x.repeat(n) for n in repeats], *inputs)
    assert count("fallbacks") == {}
