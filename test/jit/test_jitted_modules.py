"""What a replay sees of a module's changes."""

import copy
import pickle
import random
import weakref

import pytest
import torch
import transformers as hf
from support import count, to_cpu
from support.replaying import replaying
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torch_ort


class Settings:
    factor = 1.0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.head = nn.Linear(8, 3)
        self.settings, self.shifts, self.on_host = Settings(), [0.0], torch.tensor(1.0)

    def forward(self, x, mask=None):
        if mask is not None and not mask.all():
            x = x * mask
        return self.head(self.body(x)) * self.settings.factor * self.on_host + sum(self.shifts)


def like(x, model):
    return x.to(model.head.bias.device, model.head.bias.dtype)


def new_state(model):
    return {name: x.detach().clone() + 1 for name, x in model.state_dict().items()}


CHANGES = {
    "write": lambda m: m.head.bias.data.add_(1),
    "data": lambda m: setattr(m.head.bias, "data", m.head.bias.data * 2 + 1),
    "parameter": lambda m: setattr(m.head, "bias", nn.Parameter(m.head.bias.detach() + 1)),
    "load": lambda m: m.body[0].load_state_dict(new_state(m.body[0])),
    "assign": lambda m: m.head.load_state_dict(new_state(m.head), assign=True),
    "layer": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "more layers": lambda m: m.body.append(nn.Softsign()),
    "mode": lambda m: m.train(not m.training),
    "one layer's mode": lambda m: m.body[1].train(not m.body[1].training),
    "attribute": lambda m: setattr(m.body[1], "eps", m.body[1].eps + 0.25),
    "settings": lambda m: setattr(m.settings, "factor", -m.settings.factor),
    "list": lambda m: m.shifts.append(0.5),
    "item": lambda m: m.shifts.__setitem__(0, m.shifts[0] + 1),
    "cpu tensor": lambda m: m.on_host.neg_(),
    "hook": lambda m: m.body.register_forward_hook(lambda _m, _x, y: y / 2),
    "no hooks": lambda m: m.body._forward_hooks.clear(),
    "forward": lambda m: setattr(m.body[2], "forward", torch.sin),
    "dtype": lambda m: m.to(torch.float64 if m.head.bias.dtype == torch.float32 else torch.float32),
    "class": lambda m: setattr(m.body[2], "__class__", nn.Softsign),
    "freeze": lambda m: m.body.requires_grad_(not m.body[0].bias.requires_grad),
}
ONCE = {
    "weight norm": lambda m: parametrizations.weight_norm(m.head),
    "pruned for good": lambda m: prune.remove(
        prune.l1_unstructured(m.head, "weight", 0.5), "weight"
    ),
}


def twins(device):
    model = Net()
    return model, copy.deepcopy(model).to(device)


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("change", CHANGES | ONCE)
@torch.no_grad()
def test_a_change_is_seen(change, as_function, device):
    reference, model = twins(device)
    jitted = torch_ort.jit((lambda x: model(x)) if as_function else model)
    for _ in range(2):
        for step in range(3):
            x = torch.randn(5, 4)
            with replaying(1) if step == 2 else torch.no_grad():
                assert_close(jitted(like(x, model)).cpu(), reference(like(x, reference)))
        if count("calls_replayed") == 1:
            (CHANGES | ONCE)[change](reference), (CHANGES | ONCE)[change](model)
    assert_close(to_cpu(model.state_dict()), reference.state_dict())


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_between_calls(seed, device):
    chance, (reference, model) = random.Random(seed), twins(device)
    jitted, rows, mode = torch_ort.jit(model), 5, torch.enable_grad
    for _ in range(120):
        if (event := chance.random()) < 0.15:
            change = chance.choice(list(CHANGES.values()))
            change(reference), change(model)
        elif event < 0.25:
            rows = chance.choice([5, 6])
            mode = chance.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])
        x, mask = torch.randn(rows, 4), torch.rand(rows, 4) < chance.choice([0.7, 1, 1])
        observed = []
        for call, owner in (jitted, model), (reference, reference):
            owner.zero_grad()
            with mode():
                y = call(like(x, owner), mask=mask.to(owner.head.bias.device))
            if y.requires_grad:
                y.sin().sum().backward()
            observed.append(to_cpu([y, [*owner.buffers()], [p.grad for p in owner.parameters()]]))
        assert_close(*observed, rtol=1e-3, atol=1e-3)
    assert (count("calls_replayed") > 20, count("fallbacks")) == (True, {})


@torch.no_grad()
def test_each_mode_keeps_its_recording(device):
    model, x = Net().to(device), torch.randn(5, 4, device=device)
    jitted = torch_ort.jit(model)
    with replaying(8):
        for training, casts in [(False, False), (True, False), (False, True), (True, True)] * 4:
            with torch.autocast("ort", torch.bfloat16, enabled=casts):
                assert_close(jitted.train(training)(x).cpu(), model(x).cpu())


def test_a_jitted_module_shares_the_originals_state_and_names(device):
    model = Net()
    jitted = torch_ort.jit(model).to(device).eval()
    assert isinstance(jitted, Net) and repr(jitted) == repr(model) and not model.training
    assert [*jitted.state_dict()] == [*model.state_dict()] and jitted.head is model.head
    jitted.name = "shared"
    assert model.name == "shared" and torch_ort.jit(jitted) is jitted
    x = torch.randn(5, 4, device=device)
    for other in copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted)):
        other.head.bias.data.add_(1)
        with replaying(1):
            assert_close([other(x) for _ in range(3)][-1].cpu(), model(x).cpu() + 1)


@torch.no_grad()
def test_a_jitted_module_follows_a_change_of_class(device):
    x = torch.ones(2, device=device)
    lazy = torch_ort.jit(nn.LazyLinear(3, device=device))
    normed = parametrizations.weight_norm(torch_ort.jit(nn.Linear(2, 3, device=device)))
    for jitted in lazy, normed:
        results = [jitted(x) for _ in range(4)]
        with replaying(1):
            results.append(jitted(x))
        assert_close(to_cpu(results), [(jitted.weight @ x + jitted.bias).cpu()] * 5)


def test_a_slice_of_a_jitted_sequential_runs_its_own_layers(device):
    jitted = torch_ort.jit(nn.Sequential(nn.ReLU(), nn.Threshold(5, 7)))
    assert jitted[:1](-torch.ones((), device=device)).item() == 0


def test_the_jitted_modules_own_hooks_still_run(device):
    jitted, seen = torch_ort.jit(nn.Linear(2, 2, device=device)), []
    jitted.register_forward_hook(lambda *_: seen.append(1))
    with replaying(2):
        for _ in range(4):
            jitted(torch.ones(2, device=device))
    assert len(seen) == 4


@torch.no_grad()
def test_a_variable_that_holds_a_module_or_a_tensor_is_followed(device):
    layer, shifts = nn.Identity(), {"shift": torch.zeros(2, device=device)}
    jitted, x = torch_ort.jit(lambda x: layer(x) + shifts["shift"]), -torch.ones(2, device=device)
    assert [jitted(x).tolist() for _ in range(3)] == [[-1, -1]] * 3
    layer = nn.ReLU()
    assert [jitted(x).tolist() for _ in range(3)] == [[0, 0]] * 3
    shifts["shift"] = torch.ones(2, device=device)
    assert [jitted(x).tolist() for _ in range(3)] == [[1, 1]] * 3
    assert count("calls_replayed") >= 3


@torch.no_grad()
def test_a_module_that_only_running_reveals_is_guarded(device):
    class Registry:
        layer = nn.LeakyReLU(0.5)

    jitted, x = torch_ort.jit(lambda x: Registry.layer(x)), -torch.ones(1, device=device)
    with replaying(1):
        assert [jitted(x).item() for _ in range(3)] == [-0.5] * 3
    Registry.layer.negative_slope = 0.25
    assert jitted(x).item() == -0.25


@torch.no_grad()
def test_a_replaced_weight_is_let_go(device):
    model, x = Net().to(device), torch.randn(5, 4, device=device)
    jitted, old = torch_ort.jit(model), weakref.ref(model.head.weight)
    jitted(x), jitted(x), jitted(x)
    model.head = nn.Linear(8, 1, device=device)
    assert jitted(x).shape == (5, 1)
    assert old() is None


def tiny(kind, config, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    return kind(config(**sizes, num_hidden_layers=2, **more)).eval()


@torch.no_grad()
def test_an_encoder_of_transformers_follows_its_mask(device):
    reference = tiny(hf.BertModel, hf.BertConfig)
    jitted = torch_ort.jit(copy.deepcopy(reference).to(device))
    with replaying(4):
        for padding in (0, 0, 0, 1, 2, 3, 0, 1):
            ids, mask = torch.randint(50, (2, 6)), torch.ones(2, 6, dtype=torch.long)
            mask[1, 6 - padding :] = 0
            actual = jitted(ids.to(device), attention_mask=mask.to(device))
            expected = reference(ids, attention_mask=mask)
            assert type(actual) is type(expected) and actual.hidden_states is None
            assert actual.pooler_output is actual["pooler_output"] is actual[1]
            assert_close(to_cpu(dict(actual)), dict(expected))


@torch.no_grad()
def test_a_decoder_returns_a_new_cache_each_time(device):
    reference = tiny(hf.LlamaForCausalLM, hf.LlamaConfig)
    model = copy.deepcopy(reference).to(device)
    jitted, prompts = torch_ort.jit(model), torch.randint(50, (4, 1, 5))
    with replaying(2):
        caches = [jitted(ids[:, :4].to(device))[1] for ids in prompts]
    for ids, cache in zip(prompts, caches, strict=True):
        logits = model(ids[:, 4:].to(device), None, None, cache).logits
        assert_close(logits.cpu(), reference(ids).logits[:, 4:])


def test_adapters_are_seen(device):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(hf.LlamaForCausalLM, hf.LlamaConfig), settings)
    model.add_adapter("other", settings)
    jitted, ids = torch_ort.jit(model.to(device).eval()), torch.randint(50, (1, 5), device=device)

    @torch.no_grad()
    def check():
        before, expected = count("calls_replayed"), model(ids).logits.cpu()
        assert_close([jitted(ids).logits.cpu() for _ in range(3)], [expected] * 3)
        assert count("calls_replayed") > before
        return tuple(expected.flatten().tolist())

    seen = {check()}
    with model.disable_adapter():
        seen.add(check())
    model.set_adapter("other")
    seen.add(check())
    assert len(seen) == 3
    model.merge_adapter()
    check()
