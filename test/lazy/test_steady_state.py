"""New scalars and new sizes do not compile again."""

import copy

import finetune_distilbert
import pytest
import torch
import transformers
from support import count
from torch.testing import assert_close

import torch_ort


def small_bert(device):
    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
    )
    return transformers.BertForMaskedLM(config).to(device)


def train_step(model, optimizer, length):
    ids = torch.randint(100, (2, length)).to(model.device)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def test_a_changing_learning_rate_lowers_nothing_and_memory_is_flat(device):
    model = small_bert(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    memory, losses = [], []
    for step in range(53):
        if step == 3:
            torch_ort.reset_stats()
        losses.append(train_step(model, optimizer, 8).item())
        schedule.step()
        memory.append(torch.ort.memory_allocated(device))
    assert (count("graphs_lowered"), count("graphs_compiled"), count("fallbacks")) == (0, 0, {})
    assert max(memory[3:]) == memory[3]
    assert losses[-1] < losses[0]


def test_ragged_batches(device):
    model = small_bert(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for length in (18, 19, 20):
        train_step(model, optimizer, length)
    torch_ort.reset_stats()
    for length in range(21, 71):
        loss = train_step(model, optimizer, length)
    assert loss.isfinite().item()
    assert (count("graphs_compiled") <= 5, count("fallbacks")) == (True, {}), torch_ort.stats()


def test_generating_with_a_growing_cache(device, executor):
    if executor == "cuda":
        reference = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).eval()
    elif executor == "cuda-host":  # which emulates a thread for each few weights
        sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 2500}
        config = transformers.GPT2Config(**sizes, eos_token_id=0, initializer_range=0.3)
        reference = transformers.GPT2LMHeadModel(config).eval()
    else:
        reference = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    prompt = torch.tensor([[464, 1266, 835, 284, 2193, 318]])  # "The best way to learn is"

    def generate(model):
        ids = prompt.to(model.device)
        settings = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()

    assert generate(copy.deepcopy(reference).to(device)) == generate(reference)
    assert (count("graphs_compiled") <= 10, count("fallbacks")) == (True, {}), torch_ort.stats()


@pytest.mark.parametrize("executor", ["cpu"])
def test_fine_tuning_lowers_the_loss_as_eager_does(device):
    losses, topics = finetune_distilbert.fine_tune(device, steps=12, dropout=0.0)
    expected, _ = finetune_distilbert.fine_tune("cpu", steps=12, dropout=0.0)
    assert_close(losses, expected, rtol=0, atol=1e-3)
    assert losses[-1] < losses[0] / 2
    assert (topics, count("fallbacks")) == (["cooking", "computing"], {})
