"""After a bad index, a model and its optimizer are as eager PyTorch leaves them."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import count, to_cpu
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torch_ort import ORTModule

OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3),
    "foreach": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("updated", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(()))

    def forward(self, x):
        self.rebound.data = self.rebound + x.detach().sum()
        self.replaced = 0.9 * self.replaced + 0.1 * x.detach().mean()
        with torch.no_grad():
            self.updated.lerp_(x.mean(), 0.1)
        return x


def network(*norms):
    return nn.Sequential(nn.Embedding(5, 8), *norms, nn.Tanh(), nn.Linear(8, 4))


def batches(bad, position):
    """Six of them, with a token or a label out of range in one."""
    data = [{"token": torch.randint(5, (6,)), "label": torch.randint(4, (6,))} for _ in range(6)]
    data[position][bad][2] = 9
    return data


def train(model, data, device, optimizer="adam", *, accumulated=1, reads=True, wrap=None):
    model = copy.deepcopy(model).to(device)
    run = wrap(model) if wrap else model
    optimizer, raised = OPTIMIZERS[optimizer](model.parameters()), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for number, batch in enumerate(data):
        try:
            loss = F.cross_entropy(run(batch["token"].to(device)), batch["label"].to(device))
            loss.backward()
            if (number + 1) % accumulated == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if reads:
                loss.item()
        except IndexError:
            raised.append(number)
    return raised, to_cpu([model.state_dict(), tree_leaves(optimizer.state_dict()["state"])])


def assert_trains_like_eager(model, data, device, *arguments, wrap=None, **keywords):
    raised, state = train(model, data, device, *arguments, wrap=wrap, **keywords)
    expected_raised, expected = train(model, data, "cpu", *arguments, **keywords)
    assert raised == expected_raised != []
    assert_close(state, expected, rtol=1e-4, atol=1e-5)
    assert count("fallbacks") == {}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("position", [0, 3])
def test_a_bad_label_is_skipped(any_device, optimizer, position):
    model = network(nn.BatchNorm1d(8))
    assert_trains_like_eager(model, batches("label", position), any_device, optimizer)


@pytest.mark.parametrize("bad", ["token", "label"])
@pytest.mark.parametrize("reads", [False, True])
def test_buffers_are_updated_up_to_the_bad_op(device, bad, reads):
    for norm in (nn.BatchNorm1d(8), RunningMean()):
        assert_trains_like_eager(network(norm), batches(bad, 2), device, reads=reads)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_the_gradients_of_earlier_batches_are_kept(device, position):
    assert_trains_like_eager(network(), batches("label", position), device, accumulated=3)


@pytest.mark.parametrize("bad", ["token", "label"])
@pytest.mark.parametrize("wrap", [ORTModule, functools.partial(torch.compile, backend="ort")])
def test_compiled_models_too(device, wrap, bad):
    torch.compiler.reset()
    assert_trains_like_eager(network(nn.BatchNorm1d(8)), batches(bad, 2), device, wrap=wrap)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_checkpointing_does_not_update_buffers_again(device):
    assert_trains_like_eager(network(Checkpointed(nn.BatchNorm1d(8))), batches("label", 2), device)


def test_an_update_with_a_bad_index_changes_nothing(any_device):
    model = nn.Embedding(5, 4, max_norm=1.0).to(any_device)
    before, counts = model.weight.detach().cpu(), torch.ones(5).to(any_device)
    bad, good = torch.tensor([9, 1]).to(any_device), torch.tensor([2, 2]).to(any_device)
    with pytest.raises(IndexError, match="embedding_renorm"):
        model(bad)
    assert_close(model.weight.detach().cpu(), before)
    hidden = model(good)
    with pytest.raises(IndexError, match="index_add"):
        counts.index_add_(0, bad, torch.ones(2, device=any_device))
    counts.index_add_(0, good, torch.ones(2, device=any_device))
    assert counts.tolist() == [1, 1, 3, 1, 1]
    assert hidden.norm(dim=1).max().item() <= 1


def test_the_loss_raises_at_every_read(device):
    model = nn.Linear(4, 3).to(device)
    loss = F.cross_entropy(model(torch.ones(2, 4).to(device)), torch.tensor([0, 7]).to(device))
    for use in (loss.item, loss.backward, loss.item):
        with pytest.raises(IndexError, match="nll_loss"):
            use()
    assert model.weight.grad is None


def test_a_good_step_takes_no_more_graphs_for_its_checks_on_a_cpu():
    model, device = network().to("ort:1"), "ort:1"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    F.cross_entropy(model(torch.arange(4).to(device)), torch.arange(4).to(device)).backward()
    optimizer.step()
    assert count("graphs_run") == 2
