"""What is written: the form of the graph, older opsets, external data, and its verification."""

import resource

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from onnxruntime.quantization import quantize_dynamic
from support.exporting import assert_exported_like_eager, ops_in, run
from torch import nn
from torch.testing import assert_close

import torch_ort
from torch_ort._writing import model as written
from torch_ort.training import export_gradient_graph


@pytest.mark.parametrize(("opset", "whole", "nodes"), [(None, 0, 130), (23, 2, 123)])
def test_stock_tools_find_the_layers_and_weights_of_bert(path, opset, whole, nodes):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    example, axes = (torch.randint(50, (2, 6)), torch.ones(2, 6).long()), {0: "batch", 1: "length"}
    model = transformers.BertModel(config).eval()
    torch_ort.export(model, example, path, {0: axes, 1: axes}, opset_version=opset)
    ops = ops_in(path)
    counts = [ops.count(op) for op in ("Attention", "Gelu", "LayerNormalization", "Identity")]
    assert counts == [whole, whole, 5, 0] and len(ops) <= nodes
    quantize_dynamic(path, path.with_name("int8.onnx"))
    assert ops_in(path.with_name("int8.onnx")).count("MatMulInteger") == 13


def test_norms_are_folded_or_whole(path):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.RMSNorm(5), nn.Hardswish())
    for x in (*model[1].parameters(), model[1].running_mean, model[1].running_var, model[2].weight):
        x.data.uniform_(0.5, 2)
    assert_exported_like_eager(path, model.eval(), [(torch.randn(2, 2, 6, 7),)], opset=23)
    assert ops_in(path) == ["Conv", "RMSNormalization", "HardSwish"]


def test_a_tied_weight_and_a_broadcast_constant_do_not_grow_the_file(path):
    table = torch.randn(1000, 64)

    def function(x):
        return F.linear(F.embedding(x, table), table) + torch.ones(500, 1, 1, 1000)

    assert_exported_like_eager(path, function, [(torch.tensor([[1, 2]]),)], rtol=1e-4, atol=1e-4)
    assert path.stat().st_size < 1.1 * table.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sigmoid().log(),
        lambda x: (x.sigmoid() * x.sigmoid()).log(),
        lambda x: F.silu(x).abs().log(),
        lambda x: 1 / F.silu(x).view(-1, 2).mean(1),
        lambda x: (x.sigmoid() * x.abs()).rsqrt(),
        lambda x: (x.sigmoid() * x.abs()) ** 0.1,
        lambda x: torch.logit(x.sigmoid() * 0.5),
        lambda x: torch.xlogy(x, x.sigmoid() * 2),
        lambda x: F.silu(x) < 0,
    ],
)
def test_a_sigmoid_keeps_its_digits_where_they_count(path, function):
    assert_exported_like_eager(path, function, [(torch.linspace(-40, 9, 24),)])


def test_a_gate_is_a_sigmoid(path):
    layer = nn.Linear(4, 4)
    torch_ort.export(lambda x: F.rms_norm(layer(F.silu(x)), [4]) * x.sigmoid(), torch.ones(4), path)
    assert "Sigmoid" in ops_in(path) and "Exp" not in ops_in(path)


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_grid_far_outside_the_image(path, padding, align_corners):
    def sample(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=align_corners)

    far = torch.tensor([0.3, 1e20, -1e20, 5, torch.inf, -torch.inf, torch.nan])
    grid = torch.cartesian_prod(far, far).view(1, 7, 7, 2)
    assert_exported_like_eager(path, sample, [(torch.randn(1, 2, 3, 4), grid)])
    assert "GridSample" in ops_in(path)


@pytest.mark.parametrize("opset", range(17, 24))
def test_each_opset(path, opset):
    def function(x):
        y = F.scaled_dot_product_attention(F.gelu(x), F.gelu(x, approximate="tanh"), x)
        y = F.interpolate(F.rms_norm(y, [8], x[0, 0, 0]), scale_factor=2)
        return y.amax(1), y.mean(-1), y.prod(0), F.pad(y, (1, 2)), torch.fft.rfft(y).real

    examples = [(torch.randn(n, 2, 3, 8),) for n in (2, 3)]
    assert_exported_like_eager(path, function, examples, {0: {0: "n"}}, opset, rtol=1e-4, atol=1e-4)
    assert onnx.load(path).opset_import[0].version == opset


def test_an_op_that_an_opset_lacks_is_refused(path):
    with pytest.raises(NotImplementedError, match=r"bitwise_and.*BitwiseAnd of opset 18, not 17"):
        torch_ort.export(lambda x: x & (x + 1), torch.arange(3), path, opset_version=17)


def test_external_data_is_written_in_pieces_and_replaced_as_a_pair(path, monkeypatch):
    monkeypatch.setattr(written, "_PIECE", 1000)
    x, data = torch.randn(1, 2, 300), path.with_name("model.onnx.data")
    for model in (nn.Linear(300, 70), nn.Linear(300, 50)):
        torch_ort.export(model, x, path, external_data=True, verify=True)
    assert path.stat().st_size < 2000 and data.stat().st_size == model.weight.nbytes
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            torch_ort.export(nn.Linear(300, 50), x, path, external_data=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.parent.iterdir()) == [path, data]
    assert_close(run(path, x), [model(x).detach()])


def test_weights_past_the_limit_of_one_file_go_beside_it(path, monkeypatch):
    monkeypatch.setattr(written, "PROTOBUF_LIMIT", 50_000)
    model, x = nn.Linear(300, 70), torch.randn(2, 300)
    with pytest.raises(ValueError, match="2 GB"):
        torch_ort.export(model, x, path, external_data=False)
    torch_ort.export(model, x, path)
    assert_close(run(path, x), [model(x).detach()])

    del model.weight
    model.register_buffer("weight", torch.randn(70, 300))
    export_gradient_graph(model, F.mse_loss, x, torch.zeros(2, 70), path)
    assert path.stat().st_size < 10_000
    output = run(path, x, torch.zeros(2, 70), model.bias.detach())[0]
    assert_close(output, model(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize(("size", "where"), [(4, "rows=4"), (1, "rows=1"), (9, "rows=9")])
def test_verify_finds_a_difference_and_keeps_the_old_file(path, size, where, external_data):
    def two_faced(x):
        return x + 1 if not torch.compiler.is_exporting() and len(x) == size else x * 2

    path.write_bytes(b"old")
    with pytest.raises(RuntimeError, match=f"'output' differs from PyTorch's at {where}"):
        axes = {0: {0: "rows"}}
        torch_ort.export(
            two_faced, torch.randn(4), path, axes, external_data=external_data, verify=True
        )
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])


def test_verify_says_when_it_could_try_no_other_size(path):
    def picky(x):
        assert x.size(0) % 8 == 0
        return x + 1

    with pytest.warns(UserWarning, match="'rows' was verified only at 8"):
        torch_ort.export(picky, torch.ones(8), path, {0: {0: "rows"}}, verify=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_verify(path, dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU()).to(dtype)
    torch_ort.export(model, torch.randn(2, 3, 8, dtype=dtype), path, {0: {0: "n"}}, verify=True)
    onnx.checker.check_model(path, full_check=True)
