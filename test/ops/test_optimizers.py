import pytest
import torch
from support import assert_lowered_like_cpu, assert_raises_like_cpu, count
from torch import optim

import torch_ort

OPTIMIZERS = {
    "sgd": lambda p, **how: optim.SGD(
        p, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True, **how
    ),
    "sgd-dampened": lambda p, **how: optim.SGD(p, 0.1, 0.5, dampening=0.3, maximize=True, **how),
    "adam": lambda p, **how: optim.Adam(p, 0.1, weight_decay=0.01, amsgrad=True, **how),
    "adamw": lambda p, **how: optim.AdamW(p, 0.1, **how),
}
STYLES = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def train(make_optimizer, tensors, steps):
    parameters = [x.requires_grad_() for x in tensors]
    optimizer = make_optimizer(parameters)
    for _ in range(steps):
        sum((x * x).sum() for x in parameters).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 2.0)
        optimizer.step()
        optimizer.zero_grad()
    return [x.detach() for x in parameters]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_matches_cpu(device, name, style):
    def run(*tensors):
        return train(lambda p: OPTIMIZERS[name](p, **STYLES[style]), tensors, steps=3)

    assert_lowered_like_cpu(device, run, torch.randn(4, 6).t(), torch.randn(7), torch.randn(()))


@pytest.mark.parametrize("fused", [False, True])
def test_a_tensor_as_the_learning_rate(device, fused):
    def run(x, rate):
        return train(lambda p: optim.AdamW(p, rate, fused=fused, foreach=False), [x], steps=2)

    assert_lowered_like_cpu(device, run, torch.randn(8), torch.tensor(0.05))


def prepared(device, name, style, tensors):
    parameters = [
        torch.randn(8 * (1 + i % 9), 4).to(device).requires_grad_() for i in range(tensors)
    ]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = OPTIMIZERS[name](parameters, **STYLES[style])
    optimizer.step()
    torch_ort.reset_stats()
    return parameters, optimizer


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_hundreds_of_parameters_are_a_handful_of_launches(fused_device, name, style):
    _, optimizer = prepared(fused_device, name, style, 200)
    optimizer.step()
    assert (count("graphs_run"), count("library_calls"), count("fallbacks")) == (1, 0, {})
    assert count("kernel_launches") <= 8


def test_clipping_hundreds_of_gradients_is_a_handful_of_launches(fused_device):
    parameters, _ = prepared(fused_device, "sgd", "foreach", 200)
    norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    assert norm.item() == pytest.approx(sum(x.numel() for x in parameters) ** 0.5)
    assert count("kernel_launches") <= 8


@pytest.mark.parametrize("style", STYLES)
def test_parameters_are_updated_in_their_own_memory(device, style):
    parameters, optimizer = prepared(device, "adamw", style, 4)
    with torch_ort.explain() as report:
        optimizer.step()
    # A parameter and its two moments each, and for the fused form a step count too.
    assert report.graphs[0].outputs_in_place >= 3 * len(parameters)


def test_lerp_on_lists_refuses_an_end_of_another_dtype(device):
    def lerp(start, end):
        return torch._foreach_lerp([start], [end], 0.5)

    assert_raises_like_cpu(device, lerp, torch.ones(3), torch.ones((), dtype=torch.float64))
