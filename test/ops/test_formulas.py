"""Ops whose one rule serves the device and compiled graphs: signs, shifts, filters and draws."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, count
from torch.testing import assert_close

SIGNED = [0.0, -0.0, 2.5, -2.5, math.inf, -math.inf]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int16])
def test_signs(any_device, dtype):
    def signs(x):
        copied = x[:, None].copysign(x)
        return x.signbit(), x.isinf(), copied, copied.signbit(), x.copysign(-0.0).signbit()

    x = torch.tensor(SIGNED if dtype.is_floating_point else [0, 3, -3]).to(dtype)
    assert_lowered_like_cpu(any_device, signs, x)


def test_the_planner_reads_the_sign_of_a_nan(fused_device):
    def signs(x):
        return x.signbit(), torch.ones_like(x).copysign_(x), x.copysign(x.flip(0)).signbit()

    nans = torch.tensor([math.nan, math.nan]).copysign(torch.tensor([1.0, -1.0]))
    assert_lowered_like_cpu(fused_device, signs, nans)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_shift_operators(any_device, dtype):
    def shifts(x, counts):
        y = x.clone()
        y >>= 3
        y <<= counts[1]
        return x << counts, x >> counts, (x >> 4) | (x << 4), y

    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.min + 1, limits.max, 0, 1, 77], dtype=dtype)[:, None]
    counts = torch.arange(-1, limits.bits + 2).to(dtype)
    assert_lowered_like_cpu(any_device, shifts, x, counts)


RESIZINGS = [
    {"size": (5, 31)},
    {"size": (17, 1), "align_corners": True},
    {"size": (6, 9), "align_corners": True},
    {"scale_factor": (1.03, 0.37)},
]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("how", RESIZINGS, ids=str)
def test_antialiased_resizing(any_device, mode, how):
    def resize(x, pixels):
        y = F.interpolate(x, mode=mode, antialias=True, **how)
        resized = F.interpolate(pixels, mode=mode, antialias=True, **how)
        return y, torch.autograd.grad(y, x, y.detach()), resized

    x = torch.randn(2, 3, 17, 23, dtype=torch.float64, requires_grad=True)
    assert_lowered_like_cpu(any_device, resize, x, torch.randint(256, x.shape, dtype=torch.uint8))


def test_gradient_of_an_embedding_by_frequency(any_device):
    def gradient(weight, rows):
        y = F.embedding(rows, weight, padding_idx=1, scale_grad_by_freq=True)
        return torch.autograd.grad(y, weight, y.detach())

    weight = torch.randn(6, 3, requires_grad=True)
    assert_lowered_like_cpu(any_device, gradient, weight, torch.tensor([[0, 1, 4], [4, 4, 2]]))


def test_rrelu(any_device):
    x = torch.randn(4000).to(any_device).requires_grad_()
    y = F.rrelu(x, 0.2, 0.4, training=True)
    [slopes] = torch.autograd.grad(y.sum(), x)
    assert_close(y, x * slopes)
    drawn = slopes.cpu()[x.cpu() <= 0]
    assert drawn.min() >= 0.2 and drawn.max() <= 0.4 and abs(drawn.mean() - 0.3) < 0.01
    assert slopes.cpu()[x.cpu() > 0].eq(1).all()
    assert_lowered_like_cpu(any_device, lambda x: (F.rrelu(x), F.rrelu_(x.clone())), torch.randn(9))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_formulas_are_one_graph(dynamic):
    def formulas(x, statistics):
        normalized = torch.ops.aten._batch_norm_with_update_functional(
            x, statistics, statistics, statistics, statistics, 0.1, 1e-5
        )
        results = (
            x.dist(x.flip(0), 3),
            x.ldexp(x.long()),
            x.copysign(-1) * x.isinf(),
            x.long() >> 1,
            x.unfold(2, 3, 2),
            x.diagonal(1, 3, 1),
            x.diagonal_scatter(x.diagonal(-1, 0, 2) * 2, -1, 0, 2),
            x.repeat(2, 1, 1, 3, 1),
            F.interpolate(x, (4, 6), mode="bicubic", antialias=True),
            *normalized,
        )
        return [result * 1 for result in results]

    compiled = torch.compile(formulas, backend="ort", dynamic=dynamic, fullgraph=True)
    for width in (9, 6) if dynamic else (9,):
        arguments = torch.randn(2, 3, 7, width) * 3, torch.rand(3)
        assert_close(compiled(*arguments), formulas(*arguments))
    assert count("fallbacks") == {}


def test_compiled_draws_are_lowered():
    def draws(x):
        whole = torch.randint(3, 7, x.shape), torch.randint_like(x, 5)
        return *whole, torch.normal(2.0, 0.5, x.shape), F.rrelu(x, 0.25, 0.5, training=True)

    wide, like, normal, slopes = torch.compile(draws, backend="ort")(-torch.ones(4000))
    assert (wide.unique().tolist(), like.unique().tolist()) == ([3, 4, 5, 6], [0, 1, 2, 3, 4])
    assert abs(normal.mean() - 2) < 0.05 and abs(normal.std() - 0.5) < 0.05
    assert slopes.min() >= -0.5 and slopes.max() <= -0.25 and slopes.std() > 0.05
    assert count("fallbacks") == {}
