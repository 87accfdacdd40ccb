"""What PyTorch's op suite lacks of the normalizations: other layouts, and weight norm."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_lowered_like_cpu, count
from torch.testing import assert_close


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("groups", [1, 6, 24])
def test_group_norm_of_channels_that_lie_far_apart(any_device, groups, layout):
    def results(grad, *operands):
        x = [each.requires_grad_() for each in operands]
        y = F.group_norm(x[0], groups, *x[1:])
        return [each.cpu().double() for each in (y, *torch.autograd.grad(y, x, grad))]

    x = (torch.randn(2, 24, 20, 19) + 3 * torch.randn(24, 1, 1)).contiguous(memory_format=layout)
    operands = torch.randn_like(x) / 30, x, torch.randn(24), torch.randn(24)
    actual = results(*(each.to(any_device) for each in operands))
    assert_close(actual, results(*(each.double() for each in operands)), rtol=1e-5, atol=1e-5)
    assert count("fallbacks") == {}


@pytest.mark.parametrize("axis", [0, 2])
def test_weight_norm(any_device, axis):
    def compute(direction, length):
        weight = torch._weight_norm(direction, length, axis)
        return weight, torch.autograd.grad(weight.sin().sum(), (direction, length))

    direction = torch.randn(6, 5, 7)
    operands = direction, torch.norm_except_dim(direction, dim=axis) + 1
    assert_lowered_like_cpu(any_device, compute, *(x.requires_grad_() for x in operands))
