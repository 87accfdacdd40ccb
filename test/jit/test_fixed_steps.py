"""Steps that are replayed with no call of `jit`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support import count, to_cpu
from support.replaying import replaying
from torch import nn
from torch.testing import assert_close

from torch_ort.training import ORTTrainer, optim

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 50}
SIZES |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "eos_token_id": None, "pad_token_id": 0}
STATIC = {"cache_implementation": "static", "max_new_tokens": 10}
DECODERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, initializer_range=0.5)),
    "mistral": lambda: hf.MistralForCausalLM(
        hf.MistralConfig(**SIZES, sliding_window=12, initializer_range=0.5)
    ),
}


def generated(model, ids, **settings):
    moved = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in settings.items()}
    return model.generate(ids.to(model.device), **STATIC, **moved).tolist()


@pytest.mark.parametrize(("name", "replays"), [("llama", 7), ("mistral", 5)])
def test_generate_replays_its_step_with_a_static_cache(name, replays, device):
    reference, ids = DECODERS[name]().eval(), torch.randint(1, 50, (2, 5))
    model, mask = copy.deepcopy(reference).to(device), torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    expected = generated(reference, ids, attention_mask=mask)
    for count_of_replays in (replays, replays + 2):
        with replaying(count_of_replays):
            assert generated(model, ids, attention_mask=mask) == expected
    with replaying(0):
        assert generated(model, ids, attention_mask=mask, disable_compile=True) == expected
    assert generated(copy.deepcopy(model), ids, attention_mask=mask) == expected
    assert count("fallbacks") == {}


def test_sampling_draws_the_same_tokens(device):
    model, ids = DECODERS["llama"]().eval().to(device), torch.randint(1, 50, (2, 3))
    texts = []
    for disables in (False, True):
        torch.manual_seed(1)
        texts.append(generated(model, ids, do_sample=True, disable_compile=disables))
    assert (texts[0], count("calls_replayed")) == (texts[1], 7)


def test_an_encoder_decoder_replays_its_step(device):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "max_source_positions": 8}
    sizes |= {f"{x}_attention_heads": 2 for x in ("encoder", "decoder")}
    sizes |= {f"{x}_ffn_dim": 16 for x in ("encoder", "decoder")}
    reference = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, init_std=0.5)).eval()
    model = copy.deepcopy(reference).to(device)
    for features in torch.randn(2, 2, 80, 16):
        assert generated(model, features) == generated(reference, features)
    assert count("calls_replayed") >= 14


def test_a_users_hook_runs_for_every_token(device):
    model, ids, seen = DECODERS["llama"]().eval().to(device), torch.ones(1, 3).long(), set()
    generated(model, ids)
    model.model.norm.register_forward_hook(lambda *_: seen.add(len(seen)))
    with replaying(0):
        generated(model, ids)
    assert len(seen) == 10


DESCRIPTION = {"inputs": [("x", [4, 3]), ("y", [4, 1])], "outputs": [("loss", [], True)]}


@pytest.mark.parametrize("mixed", [False, True])
def test_the_trainer_replays_its_whole_step(mixed, device):
    reference, calls = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), 8
    options = {"device": {"id": str(device)}, "lr_scheduler": optim.LinearWarmupLRScheduler(20, 0)}
    if mixed:
        options["mixed_precision"] = {"enabled": True}
    model, config = copy.deepcopy(reference), optim.AdamConfig(lr=0.01, lambda_coef=0.1)
    trainer = ORTTrainer(model, DESCRIPTION, config, F.mse_loss, options)
    optimizer = torch.optim.AdamW(reference.parameters(), weight_decay=0.1)
    with replaying(3 * (calls - 2)):
        for step in range(calls):
            x, y = torch.randn(4, 3) / 4, torch.randn(4, 1) / 8
            trainer.train_step(x, y)
            F.mse_loss(reference(x), y).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 20)
            optimizer.step(), optimizer.zero_grad()
    tolerances = {"atol": 2e-3, "rtol": 0} if mixed else {}
    assert_close(to_cpu(model.state_dict()), reference.state_dict(), **tolerances)


def test_the_trainer_sees_a_python_variable_change(device):
    class Schedule:
        shift = 0

    factor, model = 1, nn.Linear(3, 1)
    trainer = ORTTrainer(
        model,
        DESCRIPTION,
        optim.SGDConfig(),
        lambda prediction, _: prediction.sum() * 0 + factor + Schedule.shift,
        {"device": {"id": str(device)}},
    )

    def losses():
        return {trainer.train_step(torch.ones(4, 3), torch.ones(4, 1)).item() for _ in range(4)}

    assert losses() == {1}
    factor = 2
    assert losses() == {2}
    Schedule.shift = 3
    assert losses() == {5}


needs_graphs = pytest.mark.skipif(
    not hasattr(torch.accelerator, "Graph"), reason="this PyTorch has no accelerator graphs"
)


@needs_graphs
def test_an_accelerator_graph_runs_only_when_it_is_replayed(device):
    x, graph = torch.zeros(8, device=device), torch.accelerator.Graph()
    with graph:
        x += 1
        y = x * 2 + torch.rand(8, device=device)
    assert x.tolist() == [0] * 8
    seen = set()
    for step in range(1, 4):
        graph.replay()
        assert (x.tolist(), y.floor().tolist()) == ([step] * 8, [2 * step] * 8)
        seen.add(y.frac()[0].item())
    assert len(seen) == 3
    graph.reset()
    with pytest.raises(RuntimeError, match="a value was read"), graph:
        x.sum().item()


@needs_graphs
def test_an_accelerator_graph_holds_a_training_step(device):
    reference = nn.Linear(3, 1)
    model, x = copy.deepcopy(reference).to(device), torch.ones(4, 3, device=device)
    ours = torch.optim.Adam(model.parameters(), 0.1, capturable=True)
    theirs, graph = torch.optim.Adam(reference.parameters(), 0.1), torch.accelerator.Graph()

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    step(model, ours, x), step(reference, theirs, x.cpu())
    with graph:
        loss = step(model, ours, x)
    for batch in torch.randn(3, 4, 3):
        x.copy_(batch)
        graph.replay()
        assert_close(loss.cpu(), step(reference, theirs, batch))
    assert_close(to_cpu(model.state_dict()), reference.state_dict())
