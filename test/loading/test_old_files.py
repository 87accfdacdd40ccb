"""Forms from before opset 9. ONNX Runtime has no kernels for most of those before opset 7."""

from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from support.loading import assert_gives, assert_like_onnxruntime, model_of, node_model
from torch import randn, tensor

X = (2, 3, 4, 3)


@pytest.mark.parametrize(
    ("op", "opset", "shapes", "how", "reference"),
    [
        ("Add", 6, [X, [3]], {"broadcast": 1, "axis": 1}, lambda a, b: a + b[:, None, None]),
        ("Sub", 6, [X, [3]], {"broadcast": 1}, torch.sub),
        ("Mul", 1, [X, X], {"axis": 1, "consumed_inputs": [0, 0]}, torch.mul),
        ("Less", 1, [X, [2, 3]], {"broadcast": 1, "axis": 0}, lambda a, b: a < b.view(2, 3, 1, 1)),
        ("Relu", 5, [X], {"consumed_inputs": [0]}, torch.relu),
        ("PRelu", 6, [X, [3]], {}, F.prelu),
        ("Gemm", 6, [[2, 3], [4, 3], [4]], {"broadcast": 1, "transB": 1}, F.linear),
        ("Dropout", 6, [X], {"is_test": 1, "ratio": 0.5}, torch.clone),
        ("Cast", 1, [X], {"to": "INT32"}, torch.Tensor.int),
        ("Concat", 1, [X, X], {}, lambda *x: torch.cat(x, 1)),
        ("Reshape", 4, [X], {"shape": [0, -1]}, lambda x: x.flatten(1)),
        ("Pad", 1, [[3]], {"paddings": [1, 2]}, lambda x: F.pad(x, [1, 2])),
        ("AveragePool", 6, [X], {"kernel_shape": [2, 2]}, lambda x: F.avg_pool2d(x, 2, 1)),
        (
            *("Upsample", 6, [X], {"height_scale": 2.0, "width_scale": 3.0}),
            lambda x: F.interpolate(x, scale_factor=(2, 3)),
        ),
    ],
)
def test_a_form_from_before_opset_7(op, opset, shapes, how, reference):
    inputs = list(map(randn, shapes))
    assert_gives(reference(*inputs), node_model(op, inputs, opset=opset, **how), *inputs)


def test_a_batch_norm_from_before_opset_7():
    inputs = x, scale, bias, mean, variance = randn(X), *torch.rand(4, 3)
    model = node_model("BatchNormalization", inputs, opset=6, is_test=1)
    assert_gives(F.batch_norm(x, mean, variance, scale, bias), model, *inputs)


@pytest.mark.parametrize("lengths", ["", "lengths"])
@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_of_a_batch(lengths, direction):
    body = f"""last, y = Scan<num_scan_inputs=1, directions=[{direction}],
        body = b (float[2] h, float[2] e) => (float[2] next, float[2] out) {{
            next = Add(h, e) out = Neg(next) }}>(lengths, first, x)"""
    signature = "(float[2, 2] first, float[2, 3, 2] x) => (float[2, 2] last, float[2, 3, 2] y)"
    model = model_of(signature, body, 8, lengths=tensor([3, 2]))
    model.graph.node[0].input[0] = lengths
    assert_like_onnxruntime(model, randn(2, 2), randn(2, 3, 2))


@pytest.mark.parametrize("name", ["shufflenet", "squeezenet"])
def test_a_network_from_caffe2(name):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    assert_like_onnxruntime(path, randn(1, 3, 224, 224))
