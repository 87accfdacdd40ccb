"""Corners that ONNX's node tests leave out, against ONNX Runtime."""

import itertools

import pytest
import torch
from support import count
from support.loading import (
    ORT,
    answers,
    assert_gives,
    assert_like_onnxruntime,
    check_node,
    model_of,
    node_model,
)
from torch import randn, tensor
from torch.testing import assert_close

import torch_ort
from torch_ort.training import OrtModuleGraphBuilder, OrtModuleGraphBuilderConfiguration


def rebuilt(model):
    """Traced with sizes that are symbols."""
    builder = OrtModuleGraphBuilder()
    builder.initialize(model, OrtModuleGraphBuilderConfiguration())
    builder.build()
    return builder.get_forward_model()


@pytest.mark.parametrize("step", [-(2**62), -2, -1, 1, 3, 2**62])
def test_slices_from_every_side(step):
    bounds, x = (-(2**63), -9, -5, -4, -1, 0, 2, 3, 4, 9), torch.arange(4.0)
    pairs = list(itertools.product(bounds, bounds))
    body = " ".join(f"y{i} = Slice(x, s{i}, e{i}, axis, step)" for i in range(len(pairs)))
    given = {
        f"{k}{i}": tensor([x])
        for i, pair in enumerate(pairs)
        for k, x in zip("se", pair, strict=True)
    }
    signature = f"(float[4] x) => ({', '.join(f'float[?] y{i}' for i in range(len(pairs)))})"
    model = model_of(signature, body, axis=tensor([0]), step=tensor([step]), **given)
    assert_like_onnxruntime(model, x)


@pytest.mark.parametrize("size", [0, 1, 2])
def test_a_dynamic_size_is_compared_when_the_model_runs(size):
    body = "s = Shape(x) is = Equal(s, size) f = Cast<to=1>(is) y = Add(x, f)"
    model = model_of("(float[n] x) => (float[n] y)", body, size=tensor([size]))
    for length in (1, 2, 5):
        expected = torch.full([length], float(length == size))
        assert_close(answers(rebuilt(model), torch.zeros(length)), expected)


def test_a_size_that_may_be_negative_is_divided_towards_zero():
    body = "s = Shape(x) d = Sub(s, two) q = Div(d, two) f = Cast<to=1>(q) y = Add(x, f)"
    model = model_of("(float[n] x) => (float[n] y)", body, two=tensor([2]))
    for x in torch.zeros(1), torch.zeros(5):
        assert_close(answers(rebuilt(model), x), answers(model, x))


TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "how",
    [
        {"nearest_mode": "floor"},
        {"nearest_mode": "round_prefer_ceil"},
        {"mode": "linear"},
        {"mode": "cubic", "exclude_outside": 1},
    ],
)
def test_resizing_at_inexact_scales(transform, how):
    x, how = randn(1, 1, 10, 30), {"coordinate_transformation_mode": transform, **how}
    for scales in [0.7, 0.9], [1.1, 1 / 3], [0.1, 2.3]:
        check_node("Resize", x, None, tensor([1, 1, *scales]), tolerance=1e-4, **how)
    check_node("Resize", x, None, None, tensor([1, 1, 14, 22]), tolerance=1e-4, **how)


def test_resizing_a_dynamic_axis_at_an_inexact_scale():
    body = 'y = Resize<nearest_mode="floor">(x, , scales)'
    model = model_of("(float[n] x) => (float[m] y)", body, scales=tensor([0.7]))
    traced = rebuilt(model)
    for x in map(randn, (3, 10, 20, 90, 101)):
        assert_close(answers(traced, x), answers(model, x))


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "how"),
    [
        ("Upsample", 9, lambda: [randn(1, 1, 3, 4), tensor([1, 1, 2, 1.5])], {"mode": "linear"}),
        ("Resize", 10, lambda: [randn(1, 1, 3, 4), tensor([1, 1, 2, 1.5])], {}),
        ("Resize", 10, lambda: [randn(1, 1, 5, 4), tensor([1, 1, 0.6, 0.5])], {"mode": "linear"}),
        ("Slice", 9, lambda: [randn(3, 4)], {"starts": [1], "ends": [-1], "axes": [1]}),
        ("Pad", 9, lambda: [randn(3, 4)], {"pads": [1, 0, 0, 2], "value": 3.0}),
        ("Clip", 9, lambda: [randn(3, 4)], {"min": -0.5}),
        ("TopK", 9, lambda: [randn(3, 4)], {"k": 2, "outputs": 2}),
        ("Softmax", 11, lambda: [randn(2, 3, 4)], {}),
        ("Hardmax", 11, lambda: [randn(2, 3, 4)], {}),
        ("Squeeze", 11, lambda: [randn(1, 3, 1)], {"axes": [-1]}),
        ("Split", 11, lambda: [randn(5, 3)], {"split": [2, 3], "outputs": 2}),
        ("ReduceMean", 13, lambda: [tensor([[-7, 2], [3, 4]]).int()], {"axes": [1]}),
        ("Scatter", 9, lambda: [randn(2, 3), tensor([[1], [2]]), randn(2, 1)], {"axis": 1}),
        ("Shrink", 9, lambda: [randn(9)], {"bias": 0.2}),
        ("Celu", 12, lambda: [randn(9)], {"alpha": 2.0}),
        ("MeanVarianceNormalization", 9, lambda: [randn(2, 3, 4, 2)], {}),
        ("GridSample", 16, lambda: [randn(1, 2, 3, 4), randn(1, 3, 3, 2)], {"mode": "bicubic"}),
        ("Pow", 15, lambda: [tensor([7, 2**20 + 1]), tensor([2.0, 2.0])], {}),
        ("LRN", 13, lambda: [randn(2, 5, 2, 2)], {"size": 3, "alpha": 0.5}),
    ],
)
def test_an_older_form(op, opset, inputs, how):
    check_node(op, *inputs(), opset=opset, **how)


@pytest.mark.parametrize(
    "how",
    [
        {"pads": [2, 0, 1, 1], "strides": [2, 3], "ceil_mode": 1},
        {"pads": [1, 1, 1, 1], "strides": [3, 2], "ceil_mode": 1, "dilations": [2, 1]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
    ],
)
def test_pooling_with_uneven_windows(how):
    x, how = randn(2, 2, 8, 7), {"kernel_shape": [3, 2], "opset": 22, **how}
    check_node("MaxPool", x, **how)
    check_node("MaxPool", x, outputs=2, storage_order=1, **how)
    check_node("LpPool", x, p=3, **how)
    check_node("AveragePool", x, **how)
    check_node("AveragePool", x, count_include_pad=1, **how)


@pytest.mark.parametrize(
    "how",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER", "dilations": [2]},
        {"output_shape": [10]},
        {"output_shape": [12]},
        {"pads": [2, 1], "output_padding": [1]},
    ],
)
def test_transposed_convolution_finds_its_padding(how):
    check_node("ConvTranspose", randn(2, 2, 5), randn(2, 3, 3), randn(3), strides=[2], **how)


@pytest.mark.parametrize(
    ("op", "gates", "how"),
    [
        ("RNN", 1, {"activations": ["LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.6]}),
        ("GRU", 3, {"clip": 0.8}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.8}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_a_recurrent_layer_stops_at_each_length(op, gates, how):
    weights = randn(2, 3 * gates, 4) / 2, randn(2, 3 * gates, 3) / 2, randn(2, 6 * gates)
    states = [randn(2, 3, 3), randn(2, 3, 3), randn(2, 9)] if op == "LSTM" else [randn(2, 3, 3)]
    how = {"direction": "bidirectional", "hidden_size": 3, "outputs": 2 + (op == "LSTM"), **how}
    check_node(op, randn(5, 3, 4), *weights, tensor([5, 2, 0]).int(), *states, **how)


def test_unsigned_integers_wrap_or_are_refused():
    def numbers(dtype, *values):
        return tensor(values, dtype=dtype)

    for dtype, most in (
        (torch.uint16, 2**16 - 1),
        (torch.uint32, 2**32 - 1),
        (torch.uint64, 2**64 - 1),
    ):
        a, b = numbers(dtype, most, 3), numbers(dtype, most, 5)
        assert torch_ort.load_onnx(node_model("Mul", [a, b]))(a, b).tolist() == [1, 15]
        assert torch_ort.load_onnx(node_model("Sub", [a, b]))(a, b).tolist() == [0, most - 1]
        assert torch_ort.load_onnx(node_model("Cast", [a], to=11))(a).tolist() == [float(most), 3]
    with pytest.raises(NotImplementedError, match="Less node 'y0': a UINT64 operand"):
        torch_ort.load_onnx(node_model("Less", [a, b]))(a, b)


def test_a_size_that_is_given_at_the_call_is_read_each_time():
    model = model_of("(float[6] x, int64[2] s) => (float[a, b] y)", "y = Reshape(x, s)")
    module, x = torch_ort.load_onnx(model), randn(6)
    for shape in [2, 3], [-1, 2]:
        assert_close(module(x, tensor(shape)), x.reshape(shape))
        assert_gives(x.reshape(shape), model, x, tensor(shape))


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomUniform<shape=[20000], low=2.0, high=5.0>()", 3.5, 0.75**0.5),
        ("RandomNormal<shape=[20000], mean=2.0, scale=0.5>()", 2, 0.5),
        ("RandomUniformLike(x)", 0.5, 12**-0.5),
        ("RandomNormalLike(x)", 0, 1),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial<sample_size=20000>(logits)", 0.8, 0.4),
    ],
)
def test_random_ops_draw_anew_from_their_distributions(node, mean, deviation):
    logits, x = tensor([[1.0, 4.0]]).log(), torch.full([20000], 0.2)
    module = torch_ort.load_onnx(
        model_of("(float[n] x) => (float[n] y)", f"y = {node}", logits=logits)
    )
    y = module(x).float()
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03)
    assert not torch.equal(y, module(x).float())


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_usual_recurrent_layer_is_one_op_that_trains(op, gates):
    weights = {"w": randn(2, 3 * gates, 4), "r": randn(2, 3 * gates, 3), "b": randn(2, 6 * gates)}
    how = 'hidden_size=3, direction="bidirectional"' + ", linear_before_reset=1" * (op == "GRU")
    signature = "(float[n, 2, 4] x) => (float[n, 2, 2, 3] y)"
    model = model_of(signature, f"y = {op}<{how}>(x, w, r, b)", **weights)
    unrolled = model_of(signature, f"y = {op}<{how}, clip=1000.0>(x, w, r, b)", **weights)
    module, reference = torch_ort.load_onnx(model).to(ORT), torch_ort.load_onnx(unrolled)
    recorded = []
    for x in randn(3, 2, 4), randn(30, 2, 4):
        torch_ort.reset_stats()
        module(x.to(ORT)).square().sum().backward()
        reference(x).square().sum().backward()
        recorded.append(count("ops_recorded"))
    assert recorded[1] < 1.5 * recorded[0] and count("fallbacks") == {}
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad, atol=1e-4, rtol=1e-4)


def test_the_phase_of_a_spectrum_is_pytorchs_at_exact_zeros():
    body = """
        s = STFT(x, step, , length) re = Gather<axis=3>(s, first) im = Gather<axis=3>(s, second)
        t = Div(im, re) a = Atan(t) up = Add(a, pi) down = Sub(a, pi)
        is_up = Greater(im, zero) is_left = Less(re, zero)
        turned = Where(is_up, up, down) y = Where(is_left, turned, a)"""
    numbers = {"step": 20, "length": 20, "first": 0, "second": 1, "pi": torch.pi, "zero": 0.0}
    given = {name: tensor(x) for name, x in numbers.items()}
    model = model_of("(float[1, 60, 1] x) => (float[1, 3, 11] y)", body, **given)
    x = torch.cat([torch.zeros(20), randn(40) - 2]).view(1, 60, 1)
    expected = torch.fft.rfft(x.view(1, 3, 20)).angle()
    assert expected[0, 0].eq(0).all() and expected[0, 1, 0] == torch.pi
    assert_gives(expected, model, x, atol=1e-4, rtol=0)


def test_any_other_quotient_of_zeros_is_nan():
    model = model_of("(float[2] x) => (float[2] y)", "t = Div(x, x) y = Atan(t)")
    assert_like_onnxruntime(model, tensor([0.0, 1.0]), equal_nan=True)


def ones(*shape):
    return torch.ones(shape, dtype=torch.uint8)


LONG_WINDOW = {"kernel_shape": [4], "strides": [5]}
MISSING_WINDOW = {"kernel_shape": [2], "pads": [1, 1]}
SPARSE_WINDOWS = {"strides": [5], "auto_pad": "SAME_UPPER"}


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "how"),
    [
        ("AveragePool", 11, lambda: [randn(1, 2, 3)], {"count_include_pad": 1, **LONG_WINDOW}),
        ("AveragePool", 19, lambda: [randn(1, 2, 3)], {"count_include_pad": 1, **LONG_WINDOW}),
        ("AveragePool", 19, lambda: [randn(1, 2, 1)], {"dilations": [2], **MISSING_WINDOW}),
        ("ArgMax", 21, lambda: [randn(0, 0)], {}),
        ("SpaceToDepth", 21, lambda: [randn(0, 4, 6, 2)], {"blocksize": 2}),
        ("GatherND", 21, lambda: [randn(0, 7, 0), tensor([0])], {}),
        ("Reshape", 21, lambda: [randn(3, 2, 0), tensor([0, 2, -1])], {"allowzero": 1}),
        ("Celu", 21, lambda: [randn(())], {}),
        ("Compress", 21, lambda: [randn(2), tensor([False, True, True])], {}),
        ("Conv", 21, lambda: [randn(1, 1, 5), randn(1, 1, 1)], SPARSE_WINDOWS),
        ("ConvInteger", 21, lambda: [ones(0, 2, 3), ones(2, 2, 2)], {}),
        ("CumSum", 21, lambda: [randn(0), tensor(0)], {"exclusive": 1}),
        ("DynamicQuantizeLinear", 21, lambda: [randn(0, 8)], {"outputs": 3}),
        ("Hardmax", 11, lambda: [randn(2, 0)], {}),
        ("LRN", 21, lambda: [randn(0, 4, 2, 2)], {"size": 3}),
        ("MaxPool", 21, lambda: [randn(1, 2, 3)], LONG_WINDOW),
        ("MaxPool", 21, lambda: [randn(1, 2, 3)], {"kernel_shape": [4]}),
        ("NonZero", 21, lambda: [tensor(1.0)], {}),
        ("OneHot", 9, lambda: [tensor([-1]), tensor(3), randn(2)], {}),
        ("Pad", 21, lambda: [randn(0, 2), tensor([0, -2, 0, 1])], {"mode": "edge"}),
        ("ReduceMean", 11, lambda: [randn(0, 2)], {"axes": [0]}),
        ("Resize", 10, lambda: [randn(1, 1, 5, 7), tensor([1, 1, 0.7, 0.4])], {}),
        ("Resize", 21, lambda: [randn(1, 1, 1, 9), None, tensor([1, 1, 1.5, 1.1])], {}),
        ("Slice", 10, lambda: [randn(5), *tensor([[-1], [2**63 - 1], [0], [-1]])], {}),
    ],
)
def test_an_edge_is_as_in_onnxruntime(op, opset, inputs, how):
    check_node(op, *inputs(), opset=opset, **how)
