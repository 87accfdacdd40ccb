"""Resizing with the filters that newer releases of PyTorch have."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.aten, "_upsample_inter_area2d"), reason="PyTorch lacks these modes"
)


def requests():
    draw = random.Random(0)
    for _ in range(12):
        image = torch.randn(2, 3, draw.randint(4, 40), draw.randint(4, 40))
        yield image, {"size": (draw.randint(1, 30), draw.randint(1, 30))}
        yield image, {"scale_factor": (draw.uniform(0.25, 1.4), draw.uniform(0.25, 1.4))}
    for scales in (1.03, 1.01), (1.03, 0.5), (2, 1.01):
        yield torch.randn(1, 2, 22, 7), {"scale_factor": scales}
    for size in (12, 5), (6, 6), (36, 24), (1, 1), (12, 12):
        yield torch.randn(1, 4, 12, 12).to(memory_format=torch.channels_last), {"size": size}


def test_areas(any_device):
    for image, request in requests():
        assert_lowered_like_cpu(
            any_device, lambda x, how=request: F.interpolate(x, mode="inter-area", **how), image
        )


def test_lanczos_and_its_gradient(any_device):
    for image, request in list(requests())[18:]:

        def resize(x, how=request):
            y = F.interpolate(x, mode="lanczos", antialias=True, **how)
            return y, torch.autograd.grad(y, x, y.detach())

        assert_lowered_like_cpu(any_device, resize, image.double().requires_grad_())


def test_a_nan_spoils_only_the_areas_that_hold_it(device):
    image = torch.randn(1, 1, 12, 12)
    image[..., 4, 4] = torch.nan
    resized = F.interpolate(image.to(device), (3, 3), mode="inter-area")
    assert resized.isnan().nonzero().tolist() == [[0, 0, 1, 1]]
