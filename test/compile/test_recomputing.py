"""What a compiled backward graph may compute again, and what it must not."""

import pytest
import torch
import torch.nn.functional as F
from support import count
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="ort", fullgraph=True)


DRAWS = {
    "randn_like": lambda x: x * torch.randn_like(x),
    "randint_like": lambda x: x * torch.randint_like(x, 1000),
    "uniform_": lambda x: x * torch.empty_like(x).uniform_(),
    "dropout": lambda x: F.dropout(x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_two_draws_differ(device, name):
    x = torch.rand(1, 2, 8, 8).to(device).requires_grad_()
    first, second = compiled(lambda x: (DRAWS[name](x), DRAWS[name](x)))(x)
    assert not torch.equal(first.cpu(), second.cpu())
    assert count("fallbacks") == {}


@pytest.mark.parametrize("name", ["dropout", "randn_like"])
def test_a_checkpointed_region_draws_once(device, name):
    def block(x):
        return DRAWS[name](x.exp()) * 2

    x = torch.rand(8, 8).to(device).requires_grad_()
    y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    [gradient] = torch.autograd.grad(y.sum(), x)
    assert_close(gradient.cpu(), y.cpu())
    assert count("fallbacks") == {}


def test_attention_in_a_checkpointed_region(device):
    def block(x):
        return F.scaled_dot_product_attention(x.sin(), x, x).exp()

    x = torch.rand(1, 2, 8, 8, requires_grad=True)
    moved = x.detach().to(device).requires_grad_()
    compiled(lambda x: checkpoint(block, x, use_reentrant=False))(moved).sum().backward()
    assert_close(moved.grad.cpu(), torch.autograd.grad(block(x).sum(), x)[0])
    assert count("fallbacks") == {}


def test_a_buffer_that_is_read_and_then_updated(device):
    def function(x, buffer):
        y = x * buffer.exp() + x * (buffer.t() * 2)
        buffer.add_(1)
        return y

    old = torch.rand(4, 4)
    x, buffer = torch.rand(4, 4).to(device).requires_grad_(), old.to(device)
    compiled(function)(x, buffer).sum().backward()
    assert_close((x.grad.cpu(), buffer.cpu()), (old.exp() + old.t() * 2, old + 1))
    assert count("fallbacks") == {}
