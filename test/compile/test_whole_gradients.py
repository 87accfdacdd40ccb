"""A compiled gradient is eager PyTorch's, whatever the caller does before backward()."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import count
from torch import nn
from torch.testing import assert_close


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="ort", fullgraph=True, **settings)


def test_numpy_may_refill_an_argument():
    batch, weight = np.ones(3, "f"), torch.ones(3, requires_grad=True)
    y = compiled(lambda x, w: (x * 2 + 1) * w, dynamic=True)(torch.from_numpy(batch), weight)
    batch += 5
    y.sum().backward()
    assert weight.grad.tolist() == [3] * 3 and count("fallbacks") == {}


# Eager PyTorch saves no element of `x[1:]`, and no result.
UNSAVED = {
    "arithmetic": lambda x, w: [(x * 2 + 1) * w],
    "views": lambda x, w: [(x.t()[:, 1:] + 1).t().sin() * w[1:]],
    "partly saved": lambda x, w: [x[:1] * w + (x[1:2] + 1) * w],
    "broadcast": lambda x, w: [(x[1] + w).cos()],
    "mask": lambda x, w: [torch.where(x > 0.5, w, 0)],
    "results": lambda x, w: [h := x + w, (h + 1).sin()],
}


@pytest.mark.parametrize("name", UNSAVED)
def test_what_eager_pytorch_does_not_save_may_change(device, name):
    gradients, start = [], torch.rand(4, 4)
    for run, place in (compiled(UNSAVED[name]), device), (UNSAVED[name], "cpu"):
        x, weight = start.to(place, copy=True), torch.ones(4, 4).to(place).requires_grad_()
        results = run(x, weight)
        loss = results[-1].sum()
        for each in (x[1:], *results):
            each.data.add_(5)
        gradients.append(torch.autograd.grad(loss, weight)[0].cpu())
    assert_close(*gradients)
    assert count("fallbacks") == {}


def test_an_update_in_place_is_no_error_either():
    bias, x = nn.Parameter(torch.ones(3)), torch.zeros(2, 3)
    y = compiled(lambda x: (x + bias).sin())(x)
    with torch.no_grad():
        bias.add_(1), x.add_(1)
    assert_close(torch.autograd.grad(y.sum(), bias)[0], 2 * torch.ones(3).cos())


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*arguments)
    return saved


def test_what_eager_pytorch_saves_is_not_copied():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(2, 3, 4)
    addresses = {x.data_ptr() for x in saved_by(compiled(model), x)}
    assert {x.data_ptr(), model[2].weight.data_ptr()} <= addresses


def test_large_values_are_still_computed_again_from_small_ones():
    x, y = torch.rand(64, 1, requires_grad=True), torch.rand(64)
    saved = saved_by(compiled(lambda x, y: (x - y).sin().sum()), x, y)
    assert sum(each.numel() for each in saved) == 128


@pytest.mark.every_version
def test_a_second_derivative_is_refused_though_only_copies_are_saved():
    x = torch.ones(3, requires_grad=True)
    y = compiled(lambda x: (x + 1).sin())(x).sum()
    with pytest.raises(RuntimeError, match="double backward"):
        (y + torch.autograd.grad(y, x, create_graph=True)[0].norm()).backward()


# Each returns a tensor, and another that is computed from it.
INTERMEDIATES = {
    "plain": lambda x: (h := x * 2, h * h),
    "view of an argument": lambda x: (h := x[1:], h * h),
    "view of a product": lambda x: (h := F.linear(x[None], x), F.linear(h, x)),
    "two views": lambda x: (h := (x * 2)[1:], h.t()),
    "written argument": lambda x: (x.mul_(2), x * x),
}
REQUESTS = {
    "grad": lambda h, loss: torch.autograd.grad(loss + h.sum(), h),
    "unused": lambda h, loss: torch.autograd.grad(loss, h, materialize_grads=True),
    "edge": lambda h, loss: torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(h)),
    "inputs": lambda h, loss: loss.backward(inputs=[h]),
    "retain_grad": lambda h, loss: (h.retain_grad(), loss.backward()),
    "hook": lambda h, loss: (h.register_hook(lambda g: g * 2), loss.backward()),
}


@pytest.mark.parametrize("name", INTERMEDIATES)
def test_part_of_a_gradient_is_never_handed_out(name):
    run, leaf = compiled(INTERMEDIATES[name]), torch.ones(3, 3, requires_grad=True)
    for request in REQUESTS.values():
        hidden, y = run(leaf * 1)
        with pytest.raises(RuntimeError, match="stays inside the graph"):
            request(hidden, y.sum())
    gradients = []
    for function in run, INTERMEDIATES[name]:
        hidden, y = function(leaf * 1)
        gradients.append(torch.autograd.grad(hidden.square().sum(), hidden, retain_graph=True))
        gradients[-1] += torch.autograd.grad(y.square().sum() + hidden.sum(), [y, leaf])
    assert_close(*gradients)


def test_a_hook_that_outlives_its_tensor_is_refused(device):
    hidden, y = compiled(INTERMEDIATES["plain"])(torch.ones(3).to(device).requires_grad_())
    hidden.register_hook(torch.neg)
    del hidden
    with pytest.raises(RuntimeError, match="There is a hook"):
        y.sum().backward()


def test_a_view_that_autograd_sees_gives_its_base_the_whole_gradient():
    hidden, y = compiled(lambda x: (h := x * 2, h[1:]))(torch.ones(3, requires_grad=True))
    assert torch.autograd.grad(y.sum() + hidden.sum(), hidden)[0].tolist() == [1, 2, 2]


def test_a_request_from_compiled_code_is_refused_too():
    def step(x):
        hidden, y = INTERMEDIATES["plain"](x)
        return torch.autograd.grad(y.sum() + hidden.sum(), hidden)[0]

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="stays inside the graph"):
        torch.compile(step, backend="ort")(torch.ones(3, requires_grad=True))


def test_the_hooks_of_fsdp_are_let_through():
    def pre_backward(state, gradient):
        return gradient

    pre_backward.__module__ = "torch.distributed.fsdp"
    x = torch.ones(3, requires_grad=True)
    hidden, y = compiled(INTERMEDIATES["plain"])(x)
    hidden.register_hook(functools.partial(pre_backward, None))
    y.sum().backward()
    assert x.grad.tolist() == [8] * 3
