"""Each op that ONNX Runtime's quantizers handle, as they and its float16 converter write it."""

import collections
import copy
import pickle

import onnx
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType, registry
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.transformers.float16 import convert_float_to_float16
from support.loading import ORT, answers, assert_like_onnxruntime, model_of, ops_run
from torch import randn, tensor
from torch.testing import assert_close

import torch_ort

# Each reads h, of [2, 4, 6, 6], which a quantized op has made.
NODES = {
    "Add": "y = Add(h, row)",
    "ArgMax": "i = ArgMax<axis=1>(h) y = Cast<to=1>(i)",
    "AveragePool": "y = AveragePool<kernel_shape=[4, 4], strides=[3, 3], ceil_mode=1>(h)",
    "BatchNormalization": "y = BatchNormalization(h, gain, shift, shift, gain)",
    "Clip": "y = Clip(h, low, high)",
    "Concat": "y = Concat<axis=1>(h, x)",
    "Conv": "y = Conv<pads=[1, 0, 1, 2], group=2>(h, halved, shift)",
    "ConvTranspose": "y = ConvTranspose<strides=[2, 2]>(h, filters, shift)",
    "CumSum": "y = CumSum(h, one)",
    "Flatten": "y = Flatten(h)",
    "Gather": "g = Gather(matrix, ones) y = Add(h, g)",
    "GatherElements": "y = GatherElements<axis=3>(h, places)",
    "Gemm": "f = Flatten<axis=3>(h) y = Gemm<transB=1, alpha=0.5>(f, matrix, row)",
    "GlobalAveragePool": "y = GlobalAveragePool(h)",
    "InstanceNormalization": "y = InstanceNormalization(h, gain, shift)",
    "LayerNormalization": "y = LayerNormalization(h, row, row)",
    "LeakyRelu": "y = LeakyRelu<alpha=0.2>(h)",
    "MatMul": "y = MatMul(h, matrix)",
    "MaxPool": "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(h)",
    "Mul": "y = Mul(h, row)",
    "Pad": 'p = Pad(h, pads, high) q = Pad(p, pads) y = Pad<mode="reflect">(q, pads)',
    "Relu": "y = Relu(h)",
    "Reshape": "y = Reshape(h, flat)",
    "Resize": 'r = Resize(h, , scales) y = Resize<mode="linear">(r, , scales)',
    "Sigmoid": "y = Sigmoid(h)",
    "Slice": "y = Slice(h, ones, flat, flat)",
    "Softmax": "y = Softmax(h)",
    "Split": "a, y = Split<axis=1, num_outputs=2>(h)",
    "Squeeze": "u = Unsqueeze(h, ones) y = Squeeze(u, ones)",
    "TopK": "y, i = TopK(h, ones)",
    "Transpose": "y = Transpose(h)",
    "Unsqueeze": "y = Unsqueeze(h, ones)",
    "Where": "c = Greater(x, high) y = Where(c, h, row)",
}
FUSED = "Attention", "EmbedLayerNormalization", "LSTM"


def layer(op):
    weights = {
        **{"gain": torch.rand(4) + 0.5, "shift": randn(4), "row": randn(6), "first": randn(6)},
        **{"matrix": randn(6, 6), "filters": randn(4, 4, 3, 3), "halved": randn(4, 2, 3, 3)},
        **{"low": tensor(-0.5), "high": tensor(0.75), "scales": tensor([1, 1, 2, 1.5])},
        **{"one": tensor(1), "ones": tensor([1]), "flat": tensor([-1])},
        **{"pads": tensor([0, 0, 1, 2, 0, 0, 2, 0]), "places": torch.randint(6, [2, 4, 6, 2])},
    }
    body = f"h = Add(x, first) {NODES[op]}"
    model = model_of("(float[2, 4, 6, 6] x) => (float[] y)", body, 21)
    read = {name for node in model.graph.node for name in node.input}
    given = {name: x for name, x in weights.items() if name in read}
    return named(model_of("(float[2, 4, 6, 6] x) => (float[] y)", body, 21, **given))


def named(model):
    for i, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{i}"
    return model


def test_the_quantizers_handle_no_other_op():
    tables = registry.IntegerOpsRegistry, registry.QLinearOpsRegistry, registry.QDQRegistry
    assert set().union(*tables) <= {*NODES, *FUSED}


@pytest.mark.parametrize("op", NODES)
@pytest.mark.parametrize(
    ("form", "kind"), [("QOperator", "QUInt8"), ("QDQ", "QInt8"), ("QDQ", "QUInt16")]
)
def test_an_op_after_the_static_quantizer(op, form, kind, tmp_path):
    model, x, path = layer(op), randn(2, 4, 6, 6), tmp_path / "model.onnx"
    feeds = iter([{"x": x.numpy()}])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    types = {"activation_type": QuantType[kind], "weight_type": QuantType.QInt8}
    is_8_bits = kind != "QUInt16"
    how = {"per_channel": op in ("Conv", "Gemm", "MatMul"), "reduce_range": is_8_bits, **types}
    how["extra_options"] = {"ForceQuantizeNoInputCheck": True}
    quantization.quantize_static(model, path, reader, QuantFormat[form], **how)
    graph = onnx.load(path).graph
    *_, last = (node for node in graph.node if node.op_type.endswith("uantizeLinear"))
    # A result that is within rounding of a tie may land one step away.
    [step] = [numpy_helper.to_array(x).item() for x in graph.initializer if x.name == last.input[1]]
    assert_like_onnxruntime(path, x, atol=1.01 * step, rtol=0)


@pytest.mark.parametrize("kind", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("segments", ["segments", ""])
def test_fused_ops_after_the_dynamic_quantizer(kind, segments, tmp_path):
    body = f"""
        e, lengths = com.microsoft.EmbedLayerNormalization(
            ids, {segments and "kinds"}, words, positions, {segments}, gain, shift, mask)
        y = com.microsoft.Attention<num_heads=2>(e, w, b, lengths)"""
    tables = {name: randn(9, 8) for name in ("words", "positions", segments) if name}
    weights = {"gain": randn(8), "shift": randn(8), "w": randn(8, 24) / 4, "b": randn(24)}
    signature = "(int32[2, 5] ids, int32[2, 5] kinds, int32[2, 5] mask) => (float[2, 5, 8] y)"
    model, path = named(model_of(signature, body, **tables, **weights)), tmp_path / "model.onnx"
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("e", 1, [2, 5, 8]))
    quantization.quantize_dynamic(model, path, weight_type=QuantType[kind], reduce_range=True)
    ops = {node.op_type for node in onnx.load(path).graph.node}
    assert "QAttention" in ops and ("QEmbedLayerNormalization" in ops or not segments)
    mask = torch.arange(5) < tensor([[5], [3]])
    assert_like_onnxruntime(path, *torch.randint(9, [2, 2, 5]).int(), mask.int())


def test_an_lstm_after_the_dynamic_quantizer(tmp_path):
    weights = {"w": randn(1, 16, 6) / 2, "r": randn(1, 16, 4) / 2, "b": randn(1, 32)}
    body, path = "y = LSTM<hidden_size=4>(x, w, r, b)", tmp_path / "model.onnx"
    model = model_of("(float[n, 2, 6] x) => (float[n, 1, 2, 4] y)", body, **weights)
    quantization.quantize_dynamic(model, path, reduce_range=True)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    assert_like_onnxruntime(path, randn(5, 2, 6), atol=5e-3, rtol=0)
    assert list(torch_ort.load_onnx(path).state_dict()) == ["b"]


@pytest.mark.parametrize(
    ("gathered", "blocked", "is_symmetric"), [(0, 0, True), (1, 0, False), (1, 1, True)]
)
def test_a_table_in_blocks_along_any_axis(gathered, blocked, is_symmetric):
    body = f"y = Gather<axis={gathered}>(table, ids)"
    model = model_of("(int64[2, 2] ids) => (float[] y)", body, 21, table=randn(32, 48))
    config = nbits.DefaultWeightOnlyQuantConfig(
        16, is_symmetric, op_types_to_quantize=("Gather",), quant_axes=(("Gather", blocked),)
    )
    quantizer = nbits.MatMulNBitsQuantizer(model, algo_config=config)
    quantizer.process()
    assert quantizer.model.model.graph.node[0].op_type == "GatherBlockQuantized"
    assert_like_onnxruntime(quantizer.model.model, tensor([[31, 0], [-2, 17]]))


@pytest.mark.parametrize("kind", ["INT8", "UINT8", "INT4", "UINT4"])
@pytest.mark.parametrize("scales", ["one", "per output", "blocks", "per input"])
@pytest.mark.parametrize("product", ["MatMul(x, w)", "Gemm<transB=1>(x, w, bias)"])
def test_a_weight_only_qdq_layer_multiplies_by_the_codes(kind, scales, product):
    is_by_rows, code = "transB" in product, onnx.TensorProto.DataType.Value(kind)
    shape = {"one": [], "per output": [6], "blocks": [6, 2], "per input": [32]}[scales]
    axis = int(is_by_rows == (scales != "per output"))
    settings = f"axis={axis}, block_size={16 if scales == 'blocks' else 0}"
    body = f"w = DequantizeLinear<{settings}>(codes, scale, zero) y = {product}"
    order = 1 if is_by_rows else -1
    weights = {"scale": torch.rand(shape[::order]) / 50, "bias": randn(6)}
    model = model_of("(float[n, 32] x) => (float[n, 6] y)", body, 21, **weights)
    for name, sizes in ("codes", [6, 32][::order]), ("zero", shape[::order]):
        count = 2 ** int(kind[-1])
        values = torch.randint(count, sizes) - (0 if kind[0] == "U" else count // 2)
        model.graph.initializer.append(
            onnx.helper.make_tensor(name, code, sizes, values.flatten().tolist())
        )
    x = randn(3, 32)
    assert_like_onnxruntime(model, x, atol=1e-4, rtol=1e-5)
    module = pickle.loads(pickle.dumps(torch_ort.load_onnx(model)))
    assert ops_run(module, x)["torch_ort::quantized_linear"] == (scales != "per input")
    assert torch.equal(answers(module.to_onnx(), x), answers(model, x))
    module(x.requires_grad_()).sum().backward()
    slopes = answers(model, torch.eye(32)) - answers(model, torch.zeros(1, 32))
    assert_close(x.grad[0], slopes.sum(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("op", [op for op in NODES if op != "ArgMax"])
def test_an_op_after_the_float16_converter(op):
    x = randn(2, 4, 6, 6)
    model = convert_float_to_float16(layer(op), keep_io_types=len(op) % 2 == 0)
    x = x if model.graph.input[0].type.tensor_type.elem_type == 1 else x.half()
    largest = answers(model, x).abs().max().item()
    assert_like_onnxruntime(model, x, atol=largest * 2**-8, rtol=0)


def half_network():
    body = "c = Conv(x, filters) m = MatMul(c, w) y = Add(m, b)"
    weights = {"filters": randn(2, 2, 3).half(), "w": randn(6, 16).half(), "b": randn(16).half()}
    return model_of("(float16[1, 2, 8] x) => (float16[1, 2, 16] y)", body, **weights)


def test_float16_runs_in_float32_on_the_cpu_and_converts_its_weights_once():
    module, x = torch_ort.load_onnx(half_network()), randn(1, 2, 8).half()
    module(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        y = module(x)
    types = collections.defaultdict(list)
    for event in profile.profiler.kineto_results.events():
        types[event.name()].append(event.dtypes()[:1])
    assert types["aten::convolution"] == types["aten::addmm"] == [["float"]]
    assert len(types["aten::_to_copy"]) == 2  # the input and the output
    assert {y.dtype, *(x.dtype for x in module.parameters())} == {torch.float16}


@pytest.mark.parametrize(
    "write",
    [
        lambda module: module.w.data.mul_(2),
        lambda module: module.w.detach().numpy().fill(1),
        lambda module: setattr(module.w, "data", module.w.data.flip(0)),
        lambda module: module.share_memory().w.data.mul_(2),
        lambda module: module.load_state_dict({k: -x for k, x in module.state_dict().items()}),
    ],
)
def test_float16_on_the_cpu_follows_its_weights(write):
    module, x = torch_ort.load_onnx(half_network()), randn(1, 2, 8).half()
    with torch.inference_mode():
        before = module(x)
    for _ in range(2):
        write(module)
        assert_close(module(x), answers(module.to_onnx(), x))
    write(module)
    assert not torch.equal(module(x), before)


def test_float16_on_the_cpu_trains():
    module, x = torch_ort.load_onnx(half_network()), randn(1, 2, 8).half()
    reference = copy.deepcopy(module).float().to(ORT)
    with torch.inference_mode():
        module(x)
    for _ in range(2):
        module(x).sum().backward()
        reference(x.float().to(ORT)).sum().backward()
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad.half().cpu())


def test_a_float16_clip_with_a_bound_that_only_float32_has():
    body = "y = Clip<min=0.0, max=3.4028234e38>(x)"
    assert_like_onnxruntime(model_of("(float16[n] x) => (float16[n] y)", body, 10), randn(9).half())


def test_float16_on_the_cpu_under_transforms_and_the_compiler():
    module, x = torch_ort.load_onnx(half_network()), randn(1, 2, 8).half().requires_grad_()
    slope = torch.func.grad(lambda x: module(x).sum())(x)
    assert_close(slope, *torch.autograd.grad(module(x).sum(), x))
    assert_close(torch.vmap(module)(x[None])[0], module(x))
    torch.compiler.reset()
    compiled = torch.compile(module, backend="ort", fullgraph=True)
    assert_close(compiled(x), module(x), atol=0.05, rtol=0.01)
