"""A model is right at sizes of 0 and 1, and where resampling keeps a size, or refuses them."""

import onnx.parser
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import count
from support.exporting import assert_exported_like_eager, ops_in, run
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort.training import (
    OrtModuleGraphBuilder,
    OrtModuleGraphBuilderConfiguration,
    export_gradient_graph,
)

ROWS = {0: {0: "rows"}}


def rows(*counts):
    return [(torch.randn(n, 3),) for n in counts]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.new_zeros(3) if x.size(0) == 0 else x.mean(0),
        lambda x: x.amax(0) if x.numel() else x.new_ones(3),
        lambda x: x.new_ones(3) if 0 in x.shape else x[0],
        lambda x: x.sum(0) + (x.size(0) > 0),
        lambda x: x.sum(0) / max(x.size(0), 1),
        lambda x: x.sum(0) + min(1, x.size(0)),
        lambda x: x.sum(0) * x[1:].size(0) + x[-1:].sum(0),
        lambda x: x[None, None].mean((2, 3)),
        lambda x: x.sum(0) + abs(x.size(0) - 1),
        lambda x: x.std(0) if x.size(0) >= 2 else x.sum(0),
    ],
)
def test_code_that_treats_zero_apart_is_right_for_all_sizes(path, function):
    assert_exported_like_eager(path, function, rows(3, 0, 1, 5), ROWS)


def test_the_example_may_be_empty(path):
    function = lambda x: x.mean(0) if x.size(0) else x.new_ones(3)  # noqa: E731
    assert_exported_like_eager(path, function, rows(0, 1, 4), ROWS)


def test_a_question_that_changes_nothing_leaves_no_branch(path):
    function = lambda x: x * 2 if x.size(0) > 0 else 2 * x  # noqa: E731
    assert_exported_like_eager(path, function, rows(3, 0), ROWS)
    assert ops_in(path) == ["Mul"]


def test_an_empty_past_with_a_mask_for_past_and_present(path):
    def step(x, past, mask):
        return (torch.cat([past, x]) if past.size(0) > 0 else x) * mask

    examples = [(torch.randn(n), torch.randn(p), torch.randn(n + p)) for n, p in [(2, 3), (4, 0)]]
    assert_exported_like_eager(path, step, examples, {0: [0], 1: [0], 2: [0]})


def test_a_question_that_only_a_branch_asks(path):
    def function(x):
        if x.size(0) != 1:
            return x
        return x + 1 if x.size(1) == 1 else x + 2 if x.size(1) else x.new_ones(1, 1)

    examples = [(torch.randn(shape),) for shape in [(2, 3), (1, 3), (1, 1), (1, 0), (0, 1)]]
    assert_exported_like_eager(path, function, examples, {0: [0, 1]})


def long_with_a_slice(x):
    for _ in range(100):
        x = x.sin()
    return x.sum(0) * x[1:].size(0)


def needs_rows(x):
    assert x.size(0) > 0
    return x.sum(0)


@pytest.mark.parametrize(
    "function",
    [needs_rows, lambda x: x if x.size(0) else x.sum(), long_with_a_slice],
)
def test_a_size_of_zero_that_has_no_branch_is_refused(path, function):
    assert_exported_like_eager(path, function, rows(3, 1), ROWS)
    with pytest.raises(Exception, match=r"only for sizes with Ne\(rows, 0\)"):
        run(path, torch.ones(0, 3))


def test_a_recurrent_layer_refuses_an_empty_batch(path):
    torch_ort.export(nn.LSTM(3, 2), torch.ones(4, 2, 3), path, {0: [0, 1]}, verify=True)
    with pytest.raises(Exception, match="Reshape"):
        run(path, torch.ones(4, 0, 3))


def test_verify_tries_a_size_of_zero(path):
    def function(x):
        return x.sum(0) + (not torch.compiler.is_exporting() and len(x) == 0)

    with pytest.raises(RuntimeError, match="differs from PyTorch's at rows=0"):
        torch_ort.export(function, torch.ones(3, 3), path, ROWS, verify=True)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2 if gradient.size(0) == 1 else gradient


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, t: (y - t).square().sum() / max(y.size(0), 1),
        lambda y, t: ((y - y.mean(0) if y.size(0) > 1 else y) * t).sum(),
        lambda y, t: (Halved.apply(y) * t).sum(),
    ],
)
def test_a_gradient_graph_branches_too(path, loss_fn):
    model = nn.Linear(3, 3)
    export_gradient_graph(model, loss_fn, torch.ones(4, 3), torch.ones(4, 3), path)
    for n in (0, 1, 3):
        x, labels, weights = torch.randn(n, 3), torch.randn(n, 3), [*model.parameters()]
        loss = loss_fn(model(x), labels)
        actual = run(path, x, labels, *(each.detach() for each in weights))
        assert_close(actual[1:], [loss, *torch.autograd.grad(loss, weights)])


def test_a_built_graph_refuses_a_size_that_it_has_not_traced():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[n, 2] x) => (float y) <int64[1] start = {0}, int64[1] end = {2}> {
            first = Slice(x, start, end)
            y = ReduceMean<keepdims = 0>(first)
        }""")
    config = OrtModuleGraphBuilderConfiguration()
    config.input_names_require_grad = ["x"]
    builder = OrtModuleGraphBuilder()
    builder.initialize(model.SerializeToString(), config)
    builder.build()
    session = onnxruntime.InferenceSession(builder.get_forward_model())
    assert session.run(["y"], {"x": torch.ones(3, 2).numpy()}) == [1]
    with pytest.raises(Exception, match="only for sizes with"):
        session.run(["y"], {"x": torch.ones(1, 2).numpy()})


RESIZINGS = [
    ("linear", 1.3, [(3,), (8,)]),
    ("bilinear", 1.3, [(3, 8), (9, 2), (20, 7)]),
    ("trilinear", 1.1, [(4, 12, 3), (11, 2, 10)]),
    ("nearest", 1.1, [(4, 17), (4, 112), (4, 114), (30, 9)]),
    ("nearest", 2.02, [(20, 20), (20, 60), (51, 3)]),
]


@pytest.mark.parametrize("mode, factor, shapes", RESIZINGS)
def test_resampling_that_keeps_or_doubles_a_size(path, mode, factor, shapes):
    layer = nn.Upsample(scale_factor=factor, mode=mode)
    examples = [(torch.randn(1, 2, *shape),) for shape in shapes]
    assert_exported_like_eager(path, layer, examples[:1])
    assert_exported_like_eager(path, layer, examples, {0: [*range(2, 2 + len(shapes[0]))]})


@pytest.mark.parametrize("mode, factor, shapes", [RESIZINGS[1], RESIZINGS[3]])
def test_so_does_compiled_resampling(device, mode, factor, shapes):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    torch.compiler.reset()
    x = torch.randn(1, 2, *shapes[0], requires_grad=True)
    y = torch.compile(function, backend="ort")(x.to(device)).cpu()
    assert_close(y, function(x))
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, function(x))))
    assert count("fallbacks") == {}
