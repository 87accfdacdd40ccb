"""A default export goes through ONNX Runtime's quantizers and optimizer, and runs in OpenVINO."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from export_zoo import architectures
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from support.exporting import assert_exported_like_eager, ops_in, run
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort._export.signature import Call, results_of
from torch_ort._onnx.ops.attention import SPELLED_OUT

# Without VNNI, ONNX Runtime's products of full bytes saturate.
SAFE = {"reduce_range": True}
# Relative to a result's norm. Weights of seven bits cost these models up to 0.11, and a quantized
# mask costs them 0.5 or more.
INT8_ERROR = 0.15


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """A shape inference that fails leaves files in the working directory."""
    monkeypatch.chdir(tmp_path)


@dataclass
class Exported:
    path: Path
    inputs: list[list[torch.Tensor]]  # of each call
    results: list[list[torch.Tensor]]

    def assert_right(self, path, error=1e-4):
        for inputs, results in zip(self.inputs, self.results, strict=True):
            for actual, expected in zip(run(path, *inputs), results, strict=True):
                assert actual.shape == expected.shape
                assert (actual - expected).norm() <= error * expected.norm()

    def quantize_static(self, source, target):
        names = [x.name for x in onnx.load(source).graph.input]
        feeds = ({k: x.numpy() for k, x in zip(names, each, strict=True)} for each in self.inputs)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        quantization.quantize_static(source, target, Reader(), **SAFE)


@torch.no_grad()
def export(path, model, calls, axes):
    torch_ort.export(model, calls[0][0], path, axes, kwargs=calls[0][1])
    calls = [Call(model, *each, None) for each in calls]
    inputs = [[x.contiguous() for x in call.examples] for call in calls]
    results = [[leaf.tensor for leaf in results_of(call(call.examples))] for call in calls]
    return Exported(path, inputs, results)


class ConvNet(nn.Module):
    """A stem and a residual block as in ResNet, and a skip connection as in U-Net."""

    def __init__(self):
        super().__init__()
        stem = nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.stem, self.head = nn.Sequential(*stem), nn.Conv2d(32, 4, 1)
        self.main, self.shortcut = nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 16, 1, 2)

    def forward(self, x):
        x = self.stem(x)
        y = F.interpolate(F.relu(self.main(x) + self.shortcut(x)), x.shape[2:], mode="bilinear")
        return self.head(torch.cat([x, y], 1))


@pytest.fixture(scope="module", params=["bert", "llama", "convolutional"])
def exported(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / "model.onnx"
    if request.param != "convolutional":
        [subject] = architectures.subjects_of(request.param)
        return export(path, subject.model, subject.calls, subject.dynamic_axes)
    torch.manual_seed(0)
    calls = [((torch.randn(b, 3, h, w),), {}) for b, h, w in [(2, 16, 20), (1, 23, 9)]]
    return export(path, ConvNet().eval(), calls, {0: {0: "batch", 2: "height", 3: "width"}})


def test_quantize_dynamic(exported, path):
    quantization.quantize_dynamic(exported.path, path, **SAFE)
    assert {"MatMulInteger", "ConvInteger"} & {*ops_in(path)}
    exported.assert_right(path, INT8_ERROR)


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_quantize_static(exported, path, is_preprocessed):
    source = shutil.copy(exported.path, path.with_name("source.onnx"))
    if is_preprocessed:
        quantization.quant_pre_process(exported.path, source)
        exported.assert_right(source)
    exported.quantize_static(source, path)
    assert "QuantizeLinear" in ops_in(path)
    exported.assert_right(path, INT8_ERROR)


def test_the_transformer_optimizer(exported, path):
    optimize_model(str(exported.path)).save_model_to_file(str(path))
    exported.assert_right(path)
    fused = {"BiasGelu", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
    assert bool(fused & {*ops_in(path)}) == ("MatMul" in ops_in(exported.path))


def test_a_session_fuses_norms_activations_and_scales(exported, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(exported.path, options, ["CPUExecutionProvider"])
    before, after = Counter(ops_in(exported.path)), Counter(ops_in(path))
    assert after.keys().isdisjoint({"Erf", "Pow", "Sigmoid"})
    assert ("FusedConv" in after) == ("Conv" in before)
    assert after["FusedMatMul"] >= before["LogSoftmax"]


@torch.no_grad()
def test_load_onnx_finds_the_layers_again(path):
    def function(x, mask):
        return F.gelu(F.scaled_dot_product_attention(x, x, x, mask))

    inputs = torch.randn(2, 2, 5, 8), torch.ones(5, 5, dtype=torch.bool).tril(-1)
    torch_ort.export(function, inputs, path)
    module = torch_ort.load_onnx(path)
    assert {SPELLED_OUT, "Gelu"} <= {x.op for x in module._program.interpreter.graph.nodes}
    assert_close(module(*inputs), function(*inputs))


def test_openvino(exported, monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")  # or the import reports itself
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = openvino.compile_model(exported.path, "CPU", settings)
    for inputs, results in zip(exported.inputs, exported.results, strict=True):
        actual = model([x.numpy() for x in inputs]).to_tuple()
        assert_close([torch.from_numpy(x) for x in actual], results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores, keep: scores.masked_fill(~keep, -torch.inf),
        lambda scores, keep: scores + (1 - keep.float()) * torch.finfo(torch.float32).min,
        lambda scores, keep: scores - (~keep) * 1e9,
        lambda scores, keep: scores + torch.full((6, 6), -torch.inf).triu(1),
    ],
)
def test_a_handwritten_mask_survives_the_static_quantizer(path, masked):
    layer, keep = nn.Linear(6, 6), torch.tensor([True, True, False, True, False, True])
    calls = [((torch.randn(6, 6) * 3, keep), {})]
    model = export(path, lambda x, keep: masked(layer(x), keep).softmax(-1), calls, {})
    model.assert_right(path)
    model.quantize_static(path, "int8.onnx")
    model.assert_right("int8.onnx", 0.05)


def test_computed_indices_survive_the_static_quantizer(path):
    table = torch.randn(700, 4)

    def look_up(positions):
        return F.embedding((positions * 0.7 + 0.5).long(), table)

    model = export(path, look_up, [((torch.arange(900),), {})], {0: [0]})
    model.quantize_static(path, "int8.onnx")
    model.assert_right("int8.onnx", 0.05)


TABLE, FILTERS = torch.randn(20, 4), torch.randn(4, 4, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + TABLE[: x.size(0)],
        lambda x, y: x[:2] + TABLE[:2],
        lambda x, y: x + y,
        lambda x, y: torch.cat([x, y])[x.size(0) :] * y,
        lambda x, y: F.conv_transpose1d(x.T[None], FILTERS, padding=1) + x.T,
        lambda x, y: F.conv1d(x.T[None], FILTERS, stride=2)[0].T * x[2::2],
        lambda x, y: (x - x.amax(0)) * y.prod(1, keepdim=True).sum(),
    ],
)
def test_shape_inference_follows_a_size_that_is_derived_in_two_ways(path, function):
    calls = [((torch.randn(n, 4), torch.randn(n, 4)), {}) for n in (7, 10)]
    model = export(path, function, calls, {0: {0: "n"}, 1: {0: "m"}})
    quantization.quant_pre_process(path, "ready.onnx")
    model.assert_right("ready.onnx")


def test_the_optimizer_takes_a_norm_with_no_bias(path):
    norm, layer = nn.LayerNorm(8, bias=False), nn.Linear(8, 8)
    model = export(path, lambda x: norm(x + layer(x)), [((torch.randn(2, 3, 8),), {})], {})
    optimize_model(str(path)).save_model_to_file("fused.onnx")
    assert "SkipLayerNormalization" in ops_in("fused.onnx")
    model.assert_right("fused.onnx")


@pytest.mark.parametrize(
    ("function", "opset"),
    [
        (lambda x: x + 1, 17),
        (lambda x: x & (x + 1), 18),
        (lambda x: x.to(torch.float8_e4m3fn).float(), 19),
    ],
)
def test_the_default_opset_is_the_first_that_has_the_ops(path, function, opset):
    assert_exported_like_eager(path, function, [(torch.arange(20),)])
    assert onnx.load(path).opset_import[0].version == opset
