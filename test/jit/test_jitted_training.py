"""Training through replays."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import count, to_cpu
from support.replaying import refusing, replaying
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ort


def gradients(model):
    return to_cpu([x.grad for x in model.parameters()])


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


MODELS = {
    "layers": lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.GELU(), nn.Linear(8, 4)),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3), nn.ReLU(True)
    ),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "checkpointed": lambda: Checkpointed(
        nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(3), nn.Tanh()
    ),
    "recurrent": lambda: Recurrent(4, 4),
}


@pytest.mark.every_version
@pytest.mark.parametrize("name", MODELS)
def test_training_goes_as_without_jit(name, device):
    start, batches = MODELS[name]().to(device), torch.randn(6, 2, 3, 4).to(device)

    def train(wrap):
        torch.manual_seed(1)
        model = wrap(copy.deepcopy(start))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:
            F.mse_loss(model(x), x).backward()
            optimizer.step()
            optimizer.zero_grad()
        return to_cpu(model.state_dict())

    with replaying(4):
        assert_close(train(torch_ort.jit), train(lambda model: model))
    assert count("fallbacks") == {}


def test_several_replays_are_alive_before_one_backward(device):
    reference = nn.GRUCell(3, 3)
    model, inputs = copy.deepcopy(reference).to(device), torch.randn(8, 2, 3)

    def run(cell, inputs):
        state = inputs[0].clone().requires_grad_()
        first = state
        for x in inputs:
            state = cell(x, state)
        state.sum().backward()
        return state.grad_fn.name(), first.grad.cpu()

    with replaying(6):
        name, gradient = run(torch_ort.jit(model), inputs.to(device))
    assert_close((gradient, gradients(model)), (run(reference, inputs)[1], gradients(reference)))
    assert name == "ReplayBackward"


def test_a_result_without_a_gradient_costs_nothing_and_gives_none(device):
    a, b = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))

    def function(x):
        hidden = (x @ a).tanh()
        return hidden, hidden @ b * torch.inf

    jitted, x = torch_ort.jit(function), torch.randn(4, 4, device=device)
    with replaying(1):
        hidden = [jitted(x)[0] for _ in range(3)][-1]
    actual = torch.autograd.grad(hidden.sum(), (a, b), allow_unused=True)
    assert actual[1] is None
    assert_close(actual[0].cpu(), torch.autograd.grad(function(x)[0].sum(), a)[0].cpu())


def test_independent_results_have_their_own_backward_passes(device):
    a, b = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
    jitted = torch_ort.jit(lambda x: ((a * x).exp(), (b * x).sin()))
    with replaying(2):
        for _ in range(4):
            for result in jitted(torch.ones(2, device=device)):
                result.sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [4, 4]


def test_a_write_to_a_result_that_views_an_argument_has_its_gradient(device):
    def run(function, where):
        x, weight = torch.ones(4, device=where), torch.ones(2, device=where, requires_grad=True)
        function(x).mul_(weight)
        return torch.autograd.grad(x.sum(), weight)[0].tolist()

    jitted = torch_ort.jit(lambda x: x[:2])
    with replaying(2):
        assert [run(jitted, device) for _ in range(4)] == [run(jitted.__wrapped__, "cpu")] * 4


def test_gradients_accumulate_apart_and_hooks_fire_once(device):
    a, b = (torch.zeros(3, device=device, requires_grad=True) for _ in range(2))
    fired = []
    a.register_hook(lambda gradient: fired.append(gradient.tolist()))
    jitted = torch_ort.jit(lambda x: (a + b) * x)
    for step in range(4):
        a.grad = b.grad = None
        for _ in range(2):
            jitted(torch.ones(3, device=device)).sum().backward()
        a.grad.mul_(3)
        assert (a.grad.tolist(), b.grad.tolist()) == ([6] * 3, [2] * 3)
        assert fired == [[1] * 3] * (2 * step + 2)
    assert count("calls_replayed") == 6


def test_results_that_share_memory_stay_views(device):
    def function(x):
        whole = x * 2
        return whole, whole[:2], *whole.chunk(2), x[1:]

    def run(function, where):
        x = torch.arange(4.0, device=where).requires_grad_()
        whole, start, *_, rest = function(x)
        start.mul_(3)
        (whole.square().sum() + rest.sum()).backward()
        return to_cpu([whole, x.grad])

    jitted = torch_ort.jit(function)
    with replaying(2):
        assert_close([run(jitted, device) for _ in range(4)], [run(function, "cpu")] * 4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_a_custom_function_keeps_its_derivative(device):
    def run(function):
        for _ in range(4):
            x = torch.ones(2, device=device, requires_grad=True)
            assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [-1, -1]

    with replaying(2):
        run(torch_ort.jit(lambda x: Reversed.apply(x) + 1))
    with refusing("a view with a derivative or a hook of its own"):
        run(torch_ort.jit(Reversed.apply))


def test_the_errors_of_autograd_stay(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    jitted = torch_ort.jit(lambda x: (x * weight).exp())
    x = torch.zeros(2, device=device)
    jitted(x), jitted(x)
    with replaying(3):
        loss = jitted(x).sum()
        loss.backward(retain_graph=True), loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        for spoil in (lambda y: x.zero_(), lambda y: y.add_(1)):
            spoil(y := jitted(x))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()


def test_a_bad_batch_changes_no_gradient_and_no_statistic(device):
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3)).to(device)
    jitted = torch_ort.jit(model)
    for _ in range(3):
        jitted(torch.tensor([0, 1, 2], device=device)).sin().sum().backward()
    before = gradients(model), to_cpu(model.state_dict())
    with pytest.raises(IndexError):
        jitted(torch.tensor([0, 1, 4], device=device)).sin().sum().backward()
    assert_close((gradients(model), to_cpu(model.state_dict())), before)
    assert count("calls_replayed") == 1


def test_a_gradient_penalty_is_left_to_autograd(device):
    jitted = torch_ort.jit(lambda x: x**3)
    with refusing("differentiated again"):
        for _ in range(5):
            x = torch.full((), 2.0, device=device, requires_grad=True)
            (slope,) = torch.autograd.grad(jitted(x), x, create_graph=True)
            assert torch.autograd.grad(slope, x)[0].item() == 12


def test_a_late_second_derivative_raises_once(device):
    jitted, x = torch_ort.jit(lambda x: x**3), torch.full((), 2.0, device=device).requires_grad_()
    y = [jitted(x) for _ in range(3)][-1]
    with pytest.raises(RuntimeError, match="create_graph=True cannot pass"):
        torch.autograd.grad(y, x, create_graph=True)
    (slope,) = torch.autograd.grad(jitted(x), x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0].item() == 12


@pytest.mark.parametrize("uses_logits", [False, True])
def test_a_large_head_keeps_its_logits_out_of_memory(uses_logits):
    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32768, use_cache=False)
    reference = hf.GPT2LMHeadModel(config).eval()
    model = copy.deepcopy(reference).to("ort:1")
    jitted = torch_ort.jit(model)
    for step in range(4):
        ids = torch.randint(32768, (2, 96))
        labels = ids.masked_fill(torch.arange(96) < 5 * step, -100)
        observed = []
        with torch_ort.explain() as report:
            for call, where in (jitted, "ort:1"), (reference, "cpu"):
                call.zero_grad()
                output = call(ids.to(where), labels=labels.to(where))
                loss = output.loss + output.logits.square().mean() if uses_logits else output.loss
                loss.backward()
                observed.append((loss.item(), gradients(call)))
        assert_close(*observed, rtol=1e-4, atol=1e-5)
    assert count("calls_replayed") == 2
    stored = [x.bytes for graph in report.graphs for x in graph.buffers if x.role == "output"]
    assert (max(stored) >= 2 * 96 * 32768 * 4) == uses_logits
