"""Results that eager PyTorch gives exactly, or keeps in range, are so here too."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, count
from torch import nn
from torch.testing import assert_close

CONSTANT = {
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-12),
    "group norm": lambda x: F.group_norm(x.view(len(x), 3, -1), 1, eps=1e-12),
    "instance norm": lambda x: F.instance_norm(x[None], eps=1e-12),
    "batch norm": lambda x: F.batch_norm(x.T, None, None, training=True, eps=1e-12),
    "rows": lambda x: x.std(1),
    "columns": lambda x: x.T.contiguous().var(0),
    "mean": lambda x: torch.var_mean(x, 1)[1] - x[:, 0],
}


@pytest.mark.parametrize("length", [3, 768, 30_003])
@pytest.mark.parametrize("name", CONSTANT)
def test_equal_elements_have_no_variance(any_device, name, length):
    x = torch.randn(20, 1).mul(100).repeat(1, length)
    assert CONSTANT[name](x.to(any_device)).abs().max().item() == 0
    assert count("fallbacks") == {}


@pytest.mark.parametrize("offset", [1e3, 1e5, 1e7])
def test_a_variance_beside_a_huge_offset(any_device, offset):
    x = torch.randn(8, 3000) + offset
    assert_close(x.to(any_device).var(1).cpu(), x.double().var(1).float(), rtol=1e-4, atol=0)


def convolve(x, weight, runs=6):
    """Often enough for the weight to be packed. A result that left the graph as it is would not be
    channels-last, and so never Winograd's."""
    x, weight = x.to("ort:1"), weight.to("ort:1")
    return [(F.conv2d(x, weight, padding=1) * 2).cpu() for _ in range(runs)]


@pytest.mark.parametrize(("channels", "size"), [(64, 32), (40, 32), (256, 8)])
def test_sums_of_non_negatives_are_not_negative(channels, size):
    x = (torch.rand(1, channels, size, size) > 0.999) * torch.rand(1, channels, size, size)
    weight = torch.randn(channels, channels, 3, 3)
    weight[-1] = torch.rand(channels, 3, 3) ** 30 + 1e-30
    assert all(y[:, -1].min() >= 0 for y in convolve(x, weight))


@pytest.mark.parametrize(("channels", "size"), [(64, 32), (40, 32), (256, 8)])
def test_a_masked_filter_does_not_see_what_it_masks(channels, size):
    x, weight = torch.randn(1, channels, size, size), torch.randn(channels, channels, 3, 3)
    weight[-1, :, 1, 2] = weight[-1, :, 2] = 0
    later = x.clone()
    later[..., 4, 5:] = later[..., 5:, :] = 1e6
    for y, z in zip(convolve(x, weight), convolve(later, weight), strict=True):
        assert_close(y[:, -1, 4, 4], z[:, -1, 4, 4], rtol=1e-4, atol=1e-4)


def test_deterministic_convolutions_are_plain_sums():
    x, weight = torch.randn(1, 64, 32, 32), torch.randn(64, 64, 3, 3)
    masked = weight.clone()
    masked[0, 0, 0, 0] = 0
    [plain], [transformed] = convolve(x, masked, 1), convolve(x, weight, 1)
    torch.use_deterministic_algorithms(True)
    try:
        [deterministic] = convolve(x, weight, 1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert deterministic[:, 1:].equal(plain[:, 1:]) and not transformed[:, 1:].equal(plain[:, 1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_frozen_batch_norm_keeps_the_range_of_a_half_type(device, dtype):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)).eval().requires_grad_(False)
    model[0].weight[0], model[1].running_var[0], model[1].weight[1] = 300, 0, 1e-3
    x = (torch.rand(2, 64, 8, 8) / 1000).to(device)
    with torch.autocast("ort", dtype):
        model.to(device)
        results = [model(x).cpu() for _ in range(6)]
    assert count("graphs_specialized") > 0 and results[0].isfinite().all()
    assert_close(results[-1], results[0])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic"])
@pytest.mark.parametrize(("size", "scale"), [(4, 1.1), (20, 2.02), (64, 1.01), (90, 1.01)])
def test_resampling_an_axis_that_keeps_or_doubles_its_size(any_device, mode, size, scale):
    ranks = {"linear": {3: "linear", 4: "bilinear"}, "bicubic": {4: "bicubic"}}
    for rank, name in ranks.get(mode, {3: mode, 4: mode}).items():

        def resample(x, name=name):
            y = F.interpolate(x, scale_factor=scale, mode=name)
            return y, torch.autograd.grad(y, x, y.detach())

        x = torch.randn(1, 3, *[size] * (rank - 2), requires_grad=True)
        assert_lowered_like_cpu(any_device, resample, x, rtol=1e-4, atol=1e-4)


def test_nearest_resampling_follows_the_cpu_in_channels_last(device):
    x = torch.randn(1, 8, 90, 90).to(memory_format=torch.channels_last)
    resample = nn.Upsample(scale_factor=1.01)
    assert resample(x.to(device)).cpu().equal(resample(x))
    assert count("fallbacks") == {"aten::upsample_nearest2d": 1}


@pytest.mark.parametrize("divisor", [(), (500,)])
def test_a_truncated_quotient_in_a_half_type(any_device, divisor):
    a, b = torch.randn(500).mul(9).bfloat16(), torch.full(divisor, 0.37).bfloat16()
    assert_lowered_like_cpu(any_device, lambda a, b: a.div(b, rounding_mode="trunc"), a, b)


@pytest.mark.parametrize(("rows", "correction"), [(0, 1), (1, 1), (3, 5)])
def test_a_variance_with_too_few_samples(device, rows, correction):
    x = torch.randn(rows, 4)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        expected = x.var(0, correction=correction)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        actual = x.to(device).var(0, correction=correction)
    assert_close(actual.cpu(), expected, equal_nan=True)
    assert count("fallbacks") == {}
