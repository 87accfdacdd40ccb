"""Where a plain lowering would lose digits that PyTorch keeps."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import count
from torch.testing import assert_close

import torch_ort

ROWS = 1_000_000
LONG_SUMS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "var": lambda x: x.var(0),
    "norm": lambda x: x.norm(dim=0),
    "all_axes": lambda x: x.sum(),
    "last_axis": lambda x: x.T.contiguous().sum(1),
    "cumsum": lambda x: x.cumsum(0)[-1],
    "logsumexp": lambda x: x.logsumexp(0),
    "softmax": lambda x: x.softmax(0)[0],
    "layer_norm": lambda x: F.layer_norm(x.view(1, -1), (x.numel(),))[0, :4],
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True)[:2],
    "pooling": lambda x: F.adaptive_avg_pool1d(x.T, 1),
}


def nearly_equal_rows():
    return torch.tensor([[0.1, 0.3], [0.2, 0.7]]).repeat(ROWS // 2, 1)


@pytest.mark.parametrize("op", LONG_SUMS)
def test_a_million_terms(any_device, op):
    x = nearly_equal_rows()
    actual = LONG_SUMS[op](x.to(any_device)).cpu()
    assert_close(actual, LONG_SUMS[op](x.double()).float(), rtol=1e-4, atol=0)
    assert count("fallbacks") == {}


def test_a_bias_gradient_over_a_million_rows(any_device):
    bias = torch.zeros(2, device=any_device, requires_grad=True)
    (nearly_equal_rows().to(any_device) + bias).mean().backward()
    assert_close(bias.grad.cpu(), torch.full((2,), 0.5), rtol=1e-5, atol=0)


@pytest.mark.parametrize("op", ["mean", "var", "cumsum"])
def test_an_exported_model_meets_a_million_rows(tmp_path, op):
    x, path = nearly_equal_rows(), tmp_path / "model.onnx"
    torch_ort.export(LONG_SUMS[op], (x[:6],), path, {0: {0: "rows"}})
    [actual] = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(actual), LONG_SUMS[op](x.double()).float(), rtol=1e-4, atol=0)


SCALED_PRODUCTS = {
    "baddbmm": lambda q: torch.baddbmm(q[..., :1], q, q.mT, beta=0, alpha=1 / 128),
    "addbmm": lambda q: torch.addbmm(q[0, :, :1], q, q.mT, alpha=1 / 128),
    "addmm": lambda q: torch.addmm(q[0, :, :1], q[0], q[0].T, alpha=1 / 128),
    "addmv": lambda q: torch.addmv(q[0, :, 0], q[0], q[0, 0], alpha=1 / 128),
    "cancelled": lambda q: torch.baddbmm(q[..., :1] * -2500, q, q.mT),
}


@pytest.mark.parametrize("op", SCALED_PRODUCTS)
@pytest.mark.parametrize("rows", [2, 32])
def test_a_half_product_is_scaled_before_it_is_rounded(any_device, op, rows):
    q = torch.full((2, rows, 128), 24.0, dtype=torch.half)
    actual = SCALED_PRODUCTS[op](q.to(any_device)).cpu()
    assert_close(actual, SCALED_PRODUCTS[op](q.float()).half())
    assert count("fallbacks") == {}


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x == torch.ones_like(x),
        lambda x: x ^ x.flip(0),
        lambda x: x & x.flip(0),
        lambda x: ~x,
        lambda x: x.sum(),
        lambda x: x.float(),
        lambda x: x.cumsum(0),
        lambda x: x.nonzero(),
    ],
)
def test_any_byte_but_zero_is_true(any_device, use):
    flags = torch.tensor([0, 1, 2, 255, 4, 0], dtype=torch.uint8)
    actual = use(flags.to(any_device).view(torch.bool))
    assert actual.tolist() == use(flags != 0).tolist()


def test_a_histogram_of_integers(device):
    chosen = torch.tensor([0, 2, 2, 3], dtype=torch.int32).to(device)
    assert torch.histc(chosen, bins=4, min=0, max=3).tolist() == [1, 0, 2, 1]
    assert count("fallbacks") == {}
