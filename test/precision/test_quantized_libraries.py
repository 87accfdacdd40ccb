"""Models that torchao or bitsandbytes has quantized."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from support import count
from torch import nn
from torch.testing import assert_close
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import torch_ort

CONFIGS = {
    "int8": lambda: ao.Int8WeightOnlyConfig(version=2),
    "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), version=2),
    "int8 tensor": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), version=2),
    "dynamic": lambda: ao.Int8DynamicActivationInt8WeightConfig(version=2),
    "intx": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "intx rows": lambda: ao.IntxWeightOnlyConfig(torch.int3),
    "dynamic intx": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4),
    "cpu int4": lambda: PrototypeInt4WeightOnlyConfig(group_size=64),
}


@pytest.fixture(autouse=True)
def same_precision():
    """torchao's configs change it."""
    before = torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_torchao(name, rows, device):
    dtype = torch.bfloat16 if name == "cpu int4" else torch.float32
    model, x = nn.Sequential(nn.Linear(128, 64, dtype=dtype)), torch.randn(rows, 128, dtype=dtype)
    ao.quantize_(model, CONFIGS[name]())
    expected, model, x = model(x), model.to(device), x.to(device)
    torch_ort.reset_stats()
    tolerance = 0.02 if dtype == torch.bfloat16 else 1e-4
    assert_close(model(x).cpu(), expected, rtol=tolerance, atol=tolerance)
    assert (count("graphs_run"), count("fallbacks")) == (1, {})
    if torch_ort.executor(device.index) == "cpu":
        assert count("library_calls") == 1


@pytest.mark.parametrize(("features", "rows"), [(128, 1), (128, 20), (70, 3)])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_four_bits_of_bitsandbytes_with_gradients(kind, is_nested, features, rows, device):
    settings = {"compress_statistics": is_nested, "quant_type": kind}
    layer = bnb.nn.Linear4bit(features, 200, compute_dtype=torch.float32, **settings).to("cpu")
    weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    x, gradient, bias = torch.randn(rows, features), torch.randn(rows, 200), layer.bias.data.clone()
    y = layer.to(device)(moved := x.to(device).requires_grad_())
    y.backward(gradient.to(device))
    expected = [x @ weight.T + bias, gradient @ weight]
    assert_close([y.cpu(), moved.grad.cpu()], expected, rtol=1e-4, atol=1e-4)
    assert count("fallbacks") == {}


@torch.no_grad()
def test_a_layer_that_has_run_on_the_cpu(device):
    """bitsandbytes may repack its weight there."""
    layer = bnb.nn.Linear4bit(128, 64, False, torch.bfloat16, quant_type="nf4").to("cpu").eval()
    x = torch.randn(2, 128).bfloat16()
    expected = layer(x)
    assert_close(layer.to(device)(x.to(device)).cpu(), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("threshold", [0.0, 3.0])
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@torch.no_grad()
def test_eight_bits_of_bitsandbytes(threshold, device):
    layer = bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False, threshold=threshold).eval()
    moved, x = copy.deepcopy(layer).to(device), torch.randn(20, 128)
    assert_close(moved(x.to(device)).cpu(), layer.to("cpu")(x), rtol=0.01, atol=0.01)
    assert threshold or count("fallbacks") == {}
