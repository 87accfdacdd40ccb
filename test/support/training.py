"""A small model and its data, for the trainer's tests."""

import torch
import torch.nn.functional as F
from torch import nn

from torch_ort.training import ORTTrainer, optim

DESCRIPTION = {
    "inputs": [("x", ["batch", 6]), ("label", ["batch"])],
    "outputs": [("loss", [], True), ("logits", ["batch", 3])],
}


def network(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 16), nn.Linear(16, 3)
    )


def batch(number, size=8):
    generator = torch.Generator().manual_seed(number)
    x = torch.randn(size, 6, generator=generator)
    return x, x[:, :3].argmax(1)


def trainer_of(model=None, config=None, on="ort:1", **options):
    config, options = config or optim.AdamConfig(lr=0.01), {"device": {"id": str(on)}, **options}
    return ORTTrainer(
        network() if model is None else model, DESCRIPTION, config, F.cross_entropy, options
    )


def train(trainer, steps):
    return [trainer.train_step(*batch(step))[0].item() for step in steps]


def weights(trainer):
    return trainer.state_dict(pytorch_format=True)


def assert_same_bits(a, b):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same_bits(a[key], b[key])
    else:
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b
