"""ONNX Runtime packs and folds the weights of a hot graph. No later change may go unseen."""

import copy
import math

import pytest
import torch
from conftest import INDICES
from support import count
from torch import nn
from torch.testing import assert_close

DEVICE = torch.device("ort", INDICES["standard"])


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.ort.empty_cache()
    with torch.no_grad():
        yield


class Twins:
    """One model on the CPU and on the device, with a width of its own so that its graph is new."""

    width = 40

    def __init__(self, device=DEVICE, wrap=lambda model: model):
        Twins.width += 8
        self.reference = nn.Sequential(
            nn.Conv2d(8, Twins.width, 3, padding=1),
            nn.BatchNorm2d(Twins.width),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(4 * Twins.width, 128),
        ).eval()
        self.reference[1].running_mean.normal_()
        self.device = device
        self.model = copy.deepcopy(self.reference).to(device)
        self.run = wrap(self.model)

    def compare(self, runs=1, batch=8, first=0.0):
        for _ in range(runs):
            x = torch.randn(batch, 8, 4, 4)
            x[0, 0, 0, 0] = first
            actual = self.run(x.to(self.device)).cpu()
            assert_close(actual, self.reference(x), rtol=1e-4, atol=1e-5, equal_nan=True)


def test_the_fourth_run_freezes_and_nan_still_spreads():
    twins = Twins()
    twins.compare(runs=3)
    assert count("graphs_specialized") == 0
    twins.compare(runs=3, first=math.nan)
    twins.compare(runs=4, batch=9)
    assert (count("graphs_specialized"), count("fallbacks")) == (2, {})


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[5].weight.data[3].zero_(),
    "statistics": lambda model: model[1].running_var.add_(3),
    "by a fallback": lambda model: model[5].weight.abs_().igamma_(torch.ones_like(model[5].weight)),
    "by an upload": lambda model: model[5].bias.copy_(torch.ones(128)),
    "a new tensor": lambda model: setattr(model[5].weight, "data", model[5].weight * 3),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["device", "compiled"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_thaws(change, compiled):
    twins = Twins(wrap=lambda model: torch.compile(model, backend="ort", disable=not compiled))
    twins.compare(runs=5)
    assert count("graphs_specialized") == 1
    for model in (twins.model, twins.reference):
        CHANGES[change](model)
    twins.compare(runs=15)
    assert count("graphs_specialized") == 2


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), 0.01, fused=True).step()


def track_statistics(model):
    model.train()(torch.linspace(-1, 9, 256).view(2, 8, 4, 4))
    model.eval()


def compiled_update(model):
    torch.compile(lambda weight: weight.mul_(2), backend="ort")(model[5].weight.data)


NATIVE_CHANGES = CHANGES | {
    "a fused optimizer": fused_step,
    "batch norm": track_statistics,
    "another compiled graph": compiled_update,
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("change", NATIVE_CHANGES)
def test_cpu_tensors_freeze_only_on_request(change, freeze):
    options = {"executor": "CPUExecutionProvider", "freeze": freeze}
    twins = Twins("cpu", lambda model: torch.compile(model, backend="ort", options=options))
    twins.compare(runs=5)
    assert count("graphs_specialized") == freeze
    for model in (twins.model, twins.reference):
        NATIVE_CHANGES[change](model)
    twins.compare(runs=15)
    assert count("graphs_specialized") == 2 * freeze


def test_deterministic_algorithms_keep_the_same_rounding():
    twins = Twins()
    x = torch.randn(8, 8, 4, 4).to(DEVICE)
    torch.use_deterministic_algorithms(True)
    try:
        results = [twins.run(x).tolist() for _ in range(6)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert (results, count("graphs_specialized")) == ([results[0]] * 6, 0)
