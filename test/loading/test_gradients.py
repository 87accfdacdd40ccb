"""A file trains what the exported module trained, with the same gradients."""

import copy
import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from support import count, to_cpu
from support.loading import answers, by_torchscript, model_of
from torch import nn, randn, tensor
from torch.testing import assert_close

import torch_ort


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(randn(4))

    def forward(self, x, mask):
        x = x * self.gain
        return F.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.parametrize(
    ("opset", "is_additive"), [(None, False), (17, False), (17, True), (23, False), (23, True)]
)
def test_left_padding_leaves_gradients_finite(opset, is_additive, device, path):
    """No opset means torch.onnx, whose file for an additive mask answers NaN in any runtime."""
    plain, mask = Attention(), torch.ones(3, 3).tril().bool() & (torch.arange(3) > 0)
    inputs = randn(1, 1, 3, 4), mask.float().log() if is_additive else mask
    if opset:
        torch_ort.export(plain, inputs, path, opset_version=opset)
    loaded = torch_ort.load_onnx(path if opset else by_torchscript(plain, *inputs))
    expected = plain(*inputs)
    [gradient] = torch.autograd.grad(expected.sum(), plain.gain)
    for where in "cpu", device:
        for _ in range(3):  # the third is a replay
            y = loaded.to(where)(*(x.to(where) for x in inputs))
            actual = y, *torch.autograd.grad(y.sum(), loaded.gain)
            assert_close(to_cpu(actual), (expected, gradient))
    assert count("graphs_run") > 0 and count("fallbacks") == {}


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_softmax_of_nothing_is_nan_and_has_no_gradient(op, compiles):
    body = f"w = {op}(x) c = Cast<to=1>(w) n = IsNaN(c) y = Where(n, zero, c)"
    model = model_of("(float[2, 2] x) => (y, w)", body, zero=tensor(0.0))
    x, module = tensor([[-math.inf] * 2, [0, 1]], requires_grad=True), torch_ort.load_onnx(model)
    y, weights = (torch.compile(module, backend="ort") if compiles else module)(x)
    y[:, 0].sum().backward()
    assert weights[0].isnan().all() and x.grad[0].tolist() == [0, 0]
    function = F.softmax if op == "Softmax" else F.log_softmax
    assert_close(x.grad, torch.autograd.grad(function(x[1], 0)[0], x)[0])


class Tables(nn.Module):
    """Buffers that their names tell, or their uses, among parameters that look like them."""

    def __init__(self):
        super().__init__()
        angles = torch.arange(5.0)[:, None] * tensor([1, 0.01])
        buffers = {
            "pixel_std": torch.rand(4) + 1,
            "centre": randn(4),
            "spread": torch.rand(4) + 1,
            "table": torch.cat([angles.sin(), angles.cos()], 1),
            "rates": tensor([1, 0.1, 0.01, 0.001]),
            "keep": tensor([1.0, 0, 1, 1]),
            "factor": tensor(3.0),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)
        self.log_std, self.logit_scale = nn.Parameter(randn(4)), nn.Parameter(tensor(0.5))
        self.mask_token, self.positions = nn.Parameter(randn(4)), nn.Parameter(randn(5, 4))
        self.norms = nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4), nn.LayerNorm(4))
        self.head = nn.Linear(4, 2)
        self.head.bias.data[0] = 2e4

    def forward(self, x):
        x = ((x - self.centre) / self.spread + self.table) * self.pixel_std + self.positions
        angles = x.cumsum(0) * self.rates
        x = (angles.sin() + angles.cos() + self.mask_token) * self.keep
        x = self.norms(x * self.log_std).tanh() * self.logit_scale
        return self.head(x.sin() * self.factor)


def assert_trains_alike(model, plain, x):
    loaded = torch_ort.load_onnx(model)
    assert loaded.to_onnx() == model
    assert dict(loaded.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    for module in loaded, plain:
        optimizer = torch.optim.AdamW(module.parameters(), 0.01, eps=0.01)
        (module(x) * torch.arange(10.0).view(5, 2)).sum().backward()
        optimizer.step()
    state = plain.state_dict()
    assert_close(loaded.state_dict(), {name: state[name] for name in loaded.state_dict()})
    onnx.checker.check_model(saved := loaded.to_onnx(), full_check=True)
    assert_close(answers(saved, x), plain(x))


@pytest.mark.parametrize("as_inputs", [False, True])
def test_the_torchscript_exporters_file_trains_the_parameters_alone(as_inputs):
    plain, x = Tables().eval(), randn(5, 4)
    assert_trains_alike(by_torchscript(plain, x, keep_initializers_as_inputs=as_inputs), plain, x)


class Shared(nn.Module):
    """A tied head, a layer that runs twice, and two that are tied or only start out equal."""

    def __init__(self, is_cloned):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.twice, self.a = nn.Linear(4, 4), nn.Linear(4, 4)
        self.b = copy.deepcopy(self.a) if is_cloned else nn.Linear(4, 4)
        self.head.weight = self.table.weight
        if not is_cloned:
            self.b.weight = self.a.weight

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.twice, self.a, self.twice, self.b, self.b:
            x = layer(x).sin()
        return self.head(x)


@pytest.mark.parametrize("is_cloned", [False, True])
@pytest.mark.parametrize("shape", [(5,), (2, 5)], ids=["as Gemm", "folded"])
def test_weights_are_tied_as_they_were_in_pytorch(is_cloned, shape, device):
    plain, ids = Shared(is_cloned), torch.randint(7, shape)
    model = by_torchscript(plain, ids)
    loaded = torch_ort.load_onnx(model).to(device)
    assert loaded.to_onnx() == model
    assert len(list(loaded.parameters())) == len(list(plain.parameters()))
    for module, where in (loaded, device), (plain, "cpu"):
        module(ids.to(where)).sin().mean().backward()
        torch.optim.SGD(module.parameters(), 0.5).step()
    for y in to_cpu(loaded(ids.to(device))), answers(loaded.to_onnx(), ids):
        assert_close(y, plain(ids))
    assert count("fallbacks") == {}


class Untelling(Tables):
    def __init__(self):
        super().__init__()
        self.mean, self.scale = nn.Parameter(randn(4)), nn.Parameter(tensor(2.0))
        self.register_buffer("bias", randn(4))
        self.register_buffer("longer", randn(9, 4))

    def forward(self, x):
        return super().forward((x * self.scale + self.mean).sin() * self.bias + self.longer[:5])


@pytest.mark.filterwarnings("ignore")
def test_the_dynamo_exporters_file_says_what_was_learned():
    plain, x = Untelling().eval(), randn(5, 4)
    model = torch.onnx.export(plain, (x,), dynamo=True, verbose=False).model_proto
    loaded = torch_ort.load_onnx(model)
    [folded] = loaded.state_dict().keys() - plain.state_dict().keys()
    plain.register_buffer(folded, plain.longer[:5].clone())
    assert_trains_alike(model, plain, x)


@pytest.mark.parametrize(
    "quantized",
    [
        "q = QuantizeLinear(h, step) r = DequantizeLinear(q, step)",
        "q, s, z = DynamicQuantizeLinear(h) r = DequantizeLinear(q, s, z)",
        "r = com.microsoft.DynamicQuantizeMatMul(h, table, step)",
    ],
)
def test_nothing_gets_a_gradient_that_a_quantizer_cuts(quantized):
    weights = {"early": randn(2), "late": randn(2), "step": tensor(0.1)}
    body = f"h = Mul(x, early) {quantized} t = Add(r, h) y = Mul(t, late)"
    table = torch.ones(2, 2, dtype=torch.int8)
    module = torch_ort.load_onnx(model_of("(float[1, 2] x) => (y)", body, table=table, **weights))
    module(randn(1, 2)).sum().backward()
    assert not module.early.requires_grad and module.late.grad is not None
    with pytest.raises(NotImplementedError, match=r"'x' requires a gradient, .*Quantize"):
        module(randn(1, 2, requires_grad=True))
    with pytest.raises(NotImplementedError, match="'early' requires a gradient"):
        module.requires_grad_()(randn(1, 2))
    with torch.no_grad():
        module(randn(1, 2))
