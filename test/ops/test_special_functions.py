"""Functions that rules approximate, over the whole range of float32, against float64."""

import math

import pytest
import torch
from support import assert_lowered_like_cpu, count
from torch import special
from torch.testing import assert_close

EDGES = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 2, -2, 0.5, -0.5, 8, -8])


def whole_range():
    magnitudes = torch.cat([torch.logspace(-37, 38, 600), torch.linspace(0.01, 12, 900)])
    near_one = 1 - torch.logspace(-7, -1, 50)
    return torch.cat([EDGES, magnitudes, -magnitudes, near_one, -near_one])


def assert_like_float64(device, function, *arguments, atol=1e-37, rtol=3e-7):
    exact = function(*(x.double() for x in arguments)).float()
    actual = function(*(x.to(device) for x in arguments)).cpu()
    assert_close(actual, exact, rtol=rtol, atol=atol, equal_nan=True)
    assert count("fallbacks") == {}


@pytest.mark.parametrize(
    "name",
    ["erfc", "erfcx", "erfinv", "ndtri", "log_ndtr", "i0e", "i1e", "scaled_modified_bessel_k1"],
)
def test_every_digit(device, name):
    assert_like_float64(device, getattr(special, name), whole_range())


@pytest.mark.parametrize("name", ["i0", "i1", "modified_bessel_k0", "modified_bessel_k1"])
def test_growing_and_decaying_bessel_functions(device, name):
    x = whole_range()
    assert_like_float64(device, getattr(special, name), x[~(x.abs() > 700)])


@pytest.mark.parametrize("name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"])
def test_oscillating_bessel_functions(device, name):
    """PyTorch's own float64 kernels are good to only about 1e-6."""
    x = whole_range()
    assert_like_float64(device, getattr(special, name), x[~(x.abs() > 1e6)], atol=2e-6)


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_gamma_functions(device, function):
    assert_like_float64(device, function, whole_range(), atol=1e-11)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_polygamma(device, n):
    x = torch.cat([torch.logspace(-4, 6, 300), torch.linspace(-9.97, -0.01, 100)])
    assert_like_float64(device, lambda x: torch.polygamma(n, x), x, rtol=1e-6)


def test_zeta(device):
    s = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 7.5, 40])
    q = torch.tensor([-3.3, -2, -0.25, 0, 0.01, 1, 2.5, 30, 1e4])
    assert_like_float64(device, special.zeta, s[:, None], q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_inverse_trigonometry(device, dtype):
    def angles(x, edges):
        quadrants = torch.atan2(edges[:, None], edges)
        return x.atan(), x.asin(), x.acos(), quadrants, 1 / quadrants

    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 0}
    assert_lowered_like_cpu(device, angles, whole_range().to(dtype), EDGES.to(dtype), **tolerance)


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_float64_sine_and_cosine_near_their_zeros(function, device):
    x = torch.cat([whole_range().double(), torch.arange(-99, 99).double() * (math.pi / 2)])
    assert_lowered_like_cpu(device, function, x, rtol=2e-15, atol=0)
