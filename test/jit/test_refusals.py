"""What cannot be replayed runs as it would without jit, and says why."""

import itertools
import random

import numpy as np
import pytest
import torch
import transformers as hf
from support import count, run_python, to_cpu
from support.replaying import refusing, replaying
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ort


class Counting(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x * (self.steps > 4)


def stepping(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 0.1)
    return lambda x: optimizer.step() or x * weight.detach()


def differentiating(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    return lambda x: (x * weight).sum().backward() or weight.grad + 0


def descending(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    return lambda x: x - weight.grad


def drawing(generator, draw):
    def make(_device):
        own = generator(0)
        return lambda x: x * bool(draw(own) < 0.99)

    return make


class Balancing(nn.Module):
    loss = None

    def forward(self, x):
        Balancing.loss = x.square().mean()
        return x + 1


class Tabulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = np.ones(1 << 18)

    def forward(self, x):
        return x * float(self.table[5])


def labelling(x):
    y = x + 1
    y.label = "sum"
    return y


def hooking_a_weight(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    return lambda x: weight.register_hook(torch.neg) and x * weight


def collecting(device):
    features, model = [], nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    model[0].register_forward_hook(lambda _m, _x, y: features.append(y.detach()))
    return model


def carrying(device):
    total = torch.zeros(4, device=device)

    def add(x):
        nonlocal total
        total = total + x
        return total

    return add


def hooking(device):
    weight = torch.ones(4, device=device, requires_grad=True)

    def function(x):
        y = x * weight
        y.register_hook(torch.neg)
        return y

    return function


def loading(where):
    def make(device):
        batches = itertools.cycle([torch.full((4,), i, device=where or device) for i in range(2)])
        return lambda x: x + next(batches).to(device)

    return make


def counting(_device):
    numbers = itertools.count()
    return lambda x: x + next(numbers)


def reentrant(device):
    layer = nn.Linear(4, 4).to(device)
    return lambda x: checkpoint(layer, x * layer.bias, use_reentrant=True)


CASES = {
    r"a floating-point value was read, at .*test_refusals.py:\d+": lambda _: (
        lambda x: x * x[0].item()
    ),
    "needs its operands' values": lambda _: lambda x: x[x > 0],
    "read after an argument": lambda _: lambda x: x * bool((x.neg_() > 0).any()),
    r"two calls differ .*test_refusals.py:\d+": counting,
    "the data that they load": loading("cpu"),
    "data that they load": loading(None),
    "changed `Counting.steps`": lambda _: Counting(),
    "an optimizer took a step": stepping,
    "a backward pass ran": differentiating,
    "it stored a tensor in `features": collecting,
    "two calls differ in their ops": carrying,
    "a backward hook": hooking,
    "a generator's state was set": lambda _: lambda x: torch.manual_seed(3) and torch.rand_like(x),
    "drawn on the host": lambda _: lambda x: x * (random.random() < 0.99),
    "numbers were drawn": lambda _: lambda x: x * bool(torch.rand([]) < 0.99),
    "were drawn on": lambda _: lambda x: x * bool(np.random.rand() < 0.99),
    "a result is a ndarray": lambda _: lambda x: np.zeros(2),
    "the shape": lambda _: lambda x: x.unsqueeze_(0) + 1,
    "checkpoint": reentrant,
    "the `grad` of a tensor": descending,
    "random numbers": drawing(random.Random, random.Random.random),
    "random numbers were": drawing(np.random.default_rng, np.random.Generator.random),
    "on the host": drawing(
        lambda seed: torch.Generator().manual_seed(seed), lambda own: torch.rand([], generator=own)
    ),
    "it stored a tensor": lambda _: Balancing(),
    "`Tabulated.table` is large": lambda _: Tabulated(),
    "has attributes": lambda _: labelling,
    "hook was registered": hooking_a_weight,
}


@pytest.mark.parametrize("reason", CASES)
def test_it_runs_as_before_and_warns_once(reason, device):
    def results(wrap):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        function, inputs = wrap(CASES[reason](device)), torch.randn(6, 4)
        return to_cpu([function(x.to(device)) for x in inputs])

    with refusing(reason):
        actual = results(torch_ort.jit)
    assert_close(actual, results(lambda function: function))


@pytest.mark.parametrize("argument", [np.ones(2), torch.ones(100)])
def test_an_argument_that_cannot_be_compared(argument, device):
    jitted = torch_ort.jit(lambda x: torch.as_tensor(x).to(device).sum())
    with refusing("an argument is a"):
        for _ in range(4):
            argument += 1
            assert jitted(argument).item() == argument.sum()


@torch.no_grad()
def test_a_growing_cache(device):
    config = hf.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=20, eos_token_id=None)
    model, ids = hf.GPT2LMHeadModel(config).eval().to(device), torch.ones(1, 2).long().to(device)
    with refusing("changed a DynamicCache"):
        actual = torch_ort.jit(model).generate(ids, max_new_tokens=6)
    assert actual.tolist() == model.generate(ids, max_new_tokens=6).tolist()


def test_a_cached_parametrization_is_not_kept_past_its_block(device):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).to(device)
    jitted, x = torch_ort.jit(layer), torch.ones(4, device=device)
    with refusing("a temporary tensor"):
        for _ in range(2):
            with nn.utils.parametrize.cached():
                results = [jitted(x) for _ in range(5)]
            assert_close(results[-1].cpu(), layer(x).cpu())
            layer.parametrizations.weight.original0.data.mul_(2)


def test_reads_that_keep_changing_end_the_attempts(device):
    jitted = torch_ort.jit(lambda x: x * int(x.sum()))
    with refusing("keep changing"):
        for i in range(20):
            assert jitted(torch.tensor([i], device=device)).item() == i * i


def test_replays_come_back_when_the_cause_is_gone(device):
    model, x, kept = nn.Sequential(nn.Tanh()), torch.ones(2, device=device), []
    jitted = torch_ort.jit(model)
    with model[0].register_forward_hook(lambda _m, _x, y: kept.append(y + 1)), refusing("kept"):
        for _ in range(4):
            jitted(x)
    for _ in range(40):
        jitted(x)
    assert (len(kept), count("calls_replayed") > 0) == (4, True)


def test_modes_transforms_and_compilers_see_each_op(device):
    layer, x = nn.Linear(4, 4, device=device), torch.ones(2, 4, device=device)
    jitted = torch_ort.jit(layer)
    expected = [jitted(x) for _ in range(3)][-1].cpu()
    with replaying(0):
        with FlopCounterMode(display=False) as counter:
            jitted(x)
        assert counter.get_total_flops() == 64
        assert_close(torch.vmap(jitted)(x[None])[0].cpu(), expected)
        assert_close(torch.compile(jitted, backend="eager", fullgraph=True)(x).cpu(), expected)
        checkpoint(jitted, x, use_reentrant=False).sum().backward()
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)):
            torch_ort.jit(nn.Sequential(layer))(x)
        assert len(seen) == 2
    jitted(x), jitted(x)  # Dynamo has marked the module
    with replaying(1):
        jitted(x)


def test_strict_mode_raises():
    program = """
        import torch, torch_ort.eager
        function = torch_ort.jit(lambda x: x * x.item())
        try:
            for _ in range(2):
                function(torch.ones((), device="ort"))
        except RuntimeError as error:
            print(error)
    """
    printed = run_python(program, TORCH_ORT_STRICT="1")
    assert "a floating-point value was read" in printed and "TORCH_ORT_STRICT=1" in printed
