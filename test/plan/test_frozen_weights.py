"""The CUDA executor prepares the weights of a hot graph once. No later change may go unseen."""

import copy
import itertools
import json

import pytest
import torch
from support import count
from torch import nn
from torch.testing import assert_close

import torch_ort

# Each model has a number of layers that no other test's has, so that its graph is new.
DEPTHS = itertools.count(1)


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.ort.empty_cache()
    with torch.no_grad():
        yield


class Projections(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(128, width, bias) for width in (128, 64, 64))

    def forward(self, x):
        query, key, value = (part(x) for part in self.parts)
        return query.tanh() * torch.cat([key.sin(), value.cos()], -1)


def network():
    model = nn.Sequential(
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, groups=64, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Conv2d(64, 8, 1), nn.Flatten(), nn.Linear(128, 5)),
    )
    for norm in (model[1], model[4]):
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            tensor.uniform_(0.5, 1.5)
    return model


class Twins:
    def __init__(self, model, shape, device, wrap=lambda model: model):
        self.reference = nn.Sequential(model).eval()
        self.reference.extend([nn.Hardtanh(-99, 99)] * next(DEPTHS))
        self.model = copy.deepcopy(self.reference).to(device)
        self.run, self.shape, self.device = wrap(self.model), shape, device

    def compare(self, runs=1, batch=12, **tolerances):
        """Returns the counters of the last run."""
        for _ in range(runs):
            x = torch.randn(batch, *self.shape)
            torch_ort.reset_stats()
            assert_close(self.run(x.to(self.device)).cpu(), self.reference(x), **tolerances)
            assert count("fallbacks") == {}
        return torch_ort.stats()

    def change(self, action):
        for model in (self.reference, self.model):
            action(model[0])


def compiled(model):
    return torch.compile(model, backend="ort")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["device", "compiled"])
def test_the_fourth_run_merges_sibling_products(fused_device, wrap, bias):
    twins = Twins(Projections(bias), (128,), fused_device, wrap)
    assert twins.compare(runs=3)["library_calls"] == 3
    assert twins.compare()["graphs_specialized"] == 1
    assert twins.compare()["library_calls"] == 1


def test_frozen_weights_serve_new_sizes_without_being_prepared_again(fused_device):
    twins = Twins(Projections(), (128,), fused_device)
    for batch in range(20, 30):
        stats = twins.compare(batch=batch)
    assert (stats["library_calls"], stats["graphs_lowered"]) == (1, 0)
    assert stats["kernel_bytes"] < 256 * 128 * 4


def test_a_batch_norm_is_folded_into_its_convolution(fused_device):
    twins = Twins(network(), (32, 6, 6), fused_device)
    twins.compare(runs=4)
    with torch_ort.explain() as report:
        twins.compare()
    assert not any("sqrt" in kernel for kernel in report.graphs[0].kernels)


def test_convolutions_run_channels_last(tmp_path):
    twins = Twins(network(), (32, 6, 6), "ort:2")
    twins.compare(runs=4)
    with torch.profiler.profile(record_shapes=True) as profile:
        twins.compare()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text("utf-8"))["traceEvents"]
    calls = [x["args"]["Input Strides"] for x in events if x["name"] == "aten::convolution"]
    assert [288, 1, 96, 32] in [strides[1] for strides in calls]


def test_autocast_casts_each_weight_once(fused_device):
    model = nn.Sequential(nn.Linear(256, 256), nn.Sigmoid(), nn.Linear(256, 256))
    on_device = copy.deepcopy(model).to(fused_device)
    answers, moved = [], []
    x = torch.randn(12, 256)
    for _ in range(6):
        torch_ort.reset_stats()
        with torch.autocast("ort", torch.bfloat16):
            answers.append(on_device(x.to(fused_device)).cpu())
        moved.append(count("kernel_bytes"))
    assert moved[0] > 2 * 256 * 256 * 6 > 10 * moved[-1]
    assert_close(answers[-1], answers[0], rtol=0, atol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(answers[-1], model(x), rtol=2**-6, atol=2**-8)


def step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()


def learn_statistics(model):
    model.train()(torch.ones(2, 32, 6, 6).cumsum(2).to(model[0].weight.device))
    model.eval()


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(0.5),
    "through data": lambda model: model[1].running_mean.data[:3].zero_(),
    "by an upload": lambda model: model[4].bias.copy_(torch.ones(64)),
    "another tensor": lambda model: setattr(model[0].bias, "data", model[0].bias + 1),
    "a fused optimizer": step,
    "a batch norm": learn_statistics,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["device", "compiled"])
def test_a_change_thaws(fused_device, wrap, change):
    twins = Twins(network(), (32, 6, 6), fused_device, wrap)
    assert twins.compare(runs=4)["graphs_specialized"] == 1
    twins.change(CHANGES[change])
    twins.compare(runs=15)


def test_shared_memory_is_never_frozen(fused_device):
    twins = Twins(Projections(), (128,), fused_device)
    twins.compare(runs=5)
    native = torch_ort.to_native(twins.model[0].parts[1].weight)
    for _ in range(6):
        native.mul_(0.5)
        twins.reference[0].parts[1].weight.mul_(0.5)
        twins.compare()


def test_two_models_of_one_form_keep_their_own_weights(fused_device):
    twins = Twins(Projections(), (128,), fused_device)
    other = copy.copy(twins)
    other.reference = copy.deepcopy(twins.reference)
    other.reference[0] = Projections()
    other.run = copy.deepcopy(other.reference).to(fused_device)
    for each, runs in ((twins, 5), (other, 14), (twins, 2), (other, 1)):
        each.compare(runs)


def test_weights_are_prepared_again_after_empty_cache(fused_device):
    twins = Twins(Projections(), (128,), fused_device)
    steady = twins.compare(runs=5)["kernel_bytes"]
    torch.ort.empty_cache()
    assert twins.compare()["kernel_bytes"] > steady + 256 * 128 * 4
    assert twins.compare()["kernel_bytes"] == steady


def test_nothing_is_frozen_under_deterministic_algorithms(fused_device):
    twins = Twins(Projections(), (128,), fused_device)
    torch.use_deterministic_algorithms(True)
    try:
        assert twins.compare(runs=6)["library_calls"] == 3
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("freeze", "calls"), [(False, 3), (True, 1)])
def test_native_tensors_are_frozen_only_on_request(fused_device, freeze, calls):
    native = torch.ops.torch_ort.memory_device(fused_device.index)
    options = {"executor": torch_ort.executor(fused_device.index), "freeze": freeze}
    twins = Twins(
        Projections(), (128,), native, lambda x: torch.compile(x, backend="ort", options=options)
    )
    assert twins.compare(runs=5)["library_calls"] == calls
    twins.change(step)
    twins.compare(runs=2)
