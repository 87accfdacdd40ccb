"""Quantized ops, and the files that ONNX Runtime's quantizers write."""

import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from support.loading import (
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

MS = "com.microsoft."


def unsigned(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def signed(*shape):
    """Of 7 bits, since without VNNI ONNX Runtime's products of 8 saturate."""
    return torch.randint(-64, 64, shape, dtype=torch.int8)


def scales(*shape):
    return torch.rand(shape) / 100 + 0.005


@pytest.mark.parametrize("second", [unsigned, signed])
def test_products_of_integers_are_exact(second):
    a, b = unsigned(2, 3, 2000), second(2000, 5)
    check_node("MatMulInteger", a, b, unsigned(), second(5), tolerance=0)
    check_node("MatMulInteger", a, second(2, 2000, 5), tolerance=0)
    x, how = unsigned(2, 4, 6, 5), {"group": 2, "pads": [1, 0, 0, 2], "strides": [2, 1]}
    check_node("ConvInteger", x, second(6, 2, 3, 2), unsigned(), second(), tolerance=0, **how)


def test_fused_products_of_integers():
    b = signed(8, 24)
    rest = scales(24), signed(24), randn(24)
    check_node(MS + "DynamicQuantizeMatMul", randn(2, 3, 8), b, *rest)
    a = unsigned(2, 3, 8)
    check_node(MS + "MatMulIntegerToFloat", a, b, scales(), rest[0], unsigned(), *rest[1:])
    mask = tensor([3, 2], dtype=torch.int32)
    inputs = a, b, randn(24), scales(), scales(24), mask, unsigned(), signed(24)
    check_node(MS + "QAttention", *inputs, num_heads=2)
    check_node(MS + "QGemm", a[0], scales(), unsigned(), b, *rest[:2], signed(24).int(), alpha=2.0)


@pytest.mark.parametrize(
    ("op", "how"),
    [
        ("LeakyRelu", {"alpha": 0.3}),
        ("Softmax", {"opset": 13, "axis": 1}),
        ("Softmax", {"opset": 11, "axis": 2}),
        ("AveragePool", {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ("AveragePool", {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0], "channels_last": 1}),
        ("Where", {}),
    ],
)
def test_an_op_between_quantized_tensors(op, how):
    def operand():
        return unsigned(2, 4, 5, 4), 2 * scales(), unsigned()

    inputs = [randn(5, 4) > 0, *operand(), *operand()] if op == "Where" else list(operand())
    scale, zero = (1 / 256, 0) if op == "Softmax" else (0.03, 120)
    inputs += [tensor(scale), tensor(zero, dtype=torch.uint8)]
    model = node_model(f"{MS}QLinear{op}", inputs)
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*x) for x in how.items())
    assert len(answers(model, *inputs).unique()) > 10
    # A result that is within rounding of a tie may land one step away.
    assert_like_onnxruntime(model, *inputs, atol=1, rtol=0)


def test_a_tensor_of_zeros_is_quantized_with_a_scale_of_one():
    check_node("DynamicQuantizeLinear", torch.zeros(2, 3), outputs=3, tolerance=0)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["none", "packed"])
def test_products_with_weights_in_blocks(bits, zeros):
    points = {"none": None, "packed": unsigned(5, -(-3 * bits // 8))}[zeros]
    inputs = randn(2, 3, 40), unsigned(5, 3, 2 * bits), scales(5, 3), points, None, randn(5)
    check_node(MS + "MatMulNBits", *inputs, K=40, N=5, bits=bits, block_size=16)


def test_weights_in_blocks_with_floating_zero_points():
    inputs = randn(3, 32), unsigned(5, 2, 8), scales(10), 8 + randn(10)
    check_node(MS + "MatMulNBits", *inputs, K=32, N=5, bits=4, block_size=16)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_table_in_blocks(bits, has_zeros):
    zeros = [unsigned(6, bits // 4)] if has_zeros else []
    inputs = unsigned(6, 4 * bits), tensor([[5, 0], [-2, 2]]), scales(6, 2), *zeros
    check_node(MS + "GatherBlockQuantized", *inputs, bits=bits, block_size=16)


def network():
    body = """
        a = Conv<pads=[1, 1, 1, 1]>(x, w, b) c = Sigmoid(a) d = Mul(a, c) e = Add(d, a)
        f = Concat<axis=1>(e, c) g = GlobalAveragePool(f) h = Flatten(g) i = Gemm(h, u, t)
        y = MatMul(i, v)"""
    weights = {"w": randn(8, 3, 3, 3) / 3, "b": randn(8), "u": randn(16, 32) / 4, "t": randn(32)}
    return model_of("(float[n, 3, 6, 6] x) => (float[n, 4] y)", body, 21, v=randn(32, 4), **weights)


class Samples:
    def __init__(self, x):
        self.batches = [{"x": x.numpy()}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize(
    ("form", "weights", "activations", "op"),
    [
        ("QDQ", "QInt8", "QInt8", "DequantizeLinear"),
        ("QDQ", "QInt4", "QUInt16", "DequantizeLinear"),
        ("QOperator", "QUInt8", "QUInt8", "QLinearConv"),
    ],
)
def test_a_statically_quantized_file(form, weights, activations, op, tmp_path):
    x, path = randn(5, 3, 6, 6), tmp_path / "model.onnx"
    quantization.quantize_static(
        network(),
        path,
        Samples(x),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=form == "QOperator",  # for the same reason as in `signed`
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
    )
    model = onnx.load(path)
    assert op in {node.op_type for node in model.graph.node}
    # A sum that is within rounding of a tie may land one step away.
    [step] = [x for x in model.graph.initializer if x.name == "y_scale"]
    step = float(onnx.numpy_helper.to_array(step))
    assert_like_onnxruntime(path, x, atol=1.01 * step, rtol=0)
    module = torch_ort.load_onnx(path)
    assert list(module.parameters()) == []
    assert torch.equal(answers(module.to_onnx(), x), answers(path, x))


def test_a_dynamically_quantized_file(tmp_path):
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(network(), path, weight_type=quantization.QuantType.QUInt8)
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in onnx.load(path).graph.node}
    assert_like_onnxruntime(path, randn(5, 3, 6, 6))


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_gradients_pass_through_weights_of_4_bits(form):
    body = "e = Gather(table, ids) h = Add(e, b) y = MatMul(h, w)"
    weights = {"table": randn(9, 64), "b": randn(64), "w": randn(64, 4)}
    model = model_of("(int64[n] ids) => (float[n, 4] y)", body, 21, **weights)
    ops = ("MatMul", "Gather") if form == "QOperator" else ("MatMul",)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, quant_format=quantization.QuantFormat[form], op_types_to_quantize=ops
    )
    quantizer.process()
    model, ids = quantizer.model.model, tensor([8, 1])
    assert "w" not in {x.name for x in model.graph.initializer}
    assert_like_onnxruntime(model, ids)
    module = torch_ort.load_onnx(model)
    module(ids).sum().backward()
    assert_close(module.get_parameter("b").grad, 2 * weights["w"].sum(1), atol=2, rtol=0)


@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_the_layers_of_a_qdq_file_are_summed_in_integers(activations, tmp_path):
    x, path = randn(5, 3, 6, 6), tmp_path / "model.onnx"
    kind = quantization.QuantType[activations]
    quantization.quantize_static(
        network(), path, Samples(x), per_channel=True, activation_type=kind
    )
    module = torch_ort.load_onnx(path)
    with torch.profiler.profile() as profile:
        module(x)
    calls = [event.name for event in profile.events()]
    assert calls.count("torch_ort::integer_convolution") == 3
    assert not {"aten::convolution", "aten::mm", "aten::addmm"} & set(calls)


@pytest.mark.parametrize("inputs", [1, 50])
def test_convolutions_of_integers_in_groups(inputs):
    operands = unsigned(2, 4 * inputs, 5, 5), unsigned(4, inputs, 3, 3), unsigned(), unsigned()
    check_node("ConvInteger", *operands, group=4, pads=[1, 1, 1, 1], tolerance=0)


@pytest.mark.parametrize("features", [32, 24])
@pytest.mark.parametrize("quant_type", [0, 1])
def test_products_with_a_code_book(quant_type, features):
    inputs = randn(7, features), unsigned(3 * features), scales(6 * features // 16)
    check_node(MS + "MatMulBnb4", *inputs, K=features, N=6, block_size=16, quant_type=quant_type)


def test_weights_whose_columns_name_their_blocks():
    groups = torch.randperm(32).int() // 16
    inputs, packed = [randn(3, 32), unsigned(5, 2, 8), scales(5, 2)], unsigned(5, 1)
    real = torch.cat([packed % 16, packed // 16], 1).float()
    how = {"K": 32, "N": 5, "bits": 4, "block_size": 16}
    models = [node_model(MS + "MatMulNBits", [*inputs, x, groups], **how) for x in (real, packed)]
    # ONNX Runtime's kernel for the CPU ignores packed zero points here, so both follow the first.
    expected = answers(models[0], *inputs, real, groups)
    for model, zeros in zip(models, (real, packed), strict=True):
        assert_gives(expected, model, *inputs, zeros, groups)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_lstm_differs_only_by_the_rounding_of_its_state(direction, per_channel):
    count = 1 + (direction == "bidirectional")
    shape = (count, 16) if per_channel else (count,)
    factors = [scales(*shape), torch.zeros(shape, dtype=torch.int8)] * 2
    weights = signed(count, 6, 16), signed(count, 4, 16), randn(count, 32), *[None] * 4
    how = {"direction": direction, "hidden_size": 4, "outputs": 3}
    # A first step starts from zeros, which need no rounding.
    for steps, tolerance in (1, 1e-5), (7, 5e-3):
        x = randn(steps, 2, 6)
        check_node(MS + "DynamicQuantizeLSTM", x, *weights, *factors, tolerance=tolerance, **how)
