"""Fails each allocation of a training step in turn. test_out_of_memory.py runs it."""

import ctypes
import io
import itertools
import sys

import torch
import torch.nn.functional as F
from torch import nn

import torch_ort.eager  # noqa: F401
from torch_ort.training import ORTModule, ORTTrainer, optim

DESCRIPTION = {"inputs": [("x", ["n", 2]), ("y", ["n"])], "outputs": [("loss", [], True)]}
fail_allocations = ctypes.CDLL(None).fail_allocations


def network():
    torch.manual_seed(0)
    layers = nn.Embedding(4, 6), nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 4))


def plain_loop(wrap):
    model = network().to("ort")
    run, optimizer = wrap(model), torch.optim.Adam(model.parameters(), 0.03)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(run(x.to("ort")), y.to("ort"))
        loss.backward()
        optimizer.step()
        return loss.item()

    return (
        step,
        lambda: (model.state_dict(), optimizer.state_dict()["state"]),
        optimizer.state.clear,
    )


def with_trainer():
    trainer = ORTTrainer(network(), DESCRIPTION, optim.AdamConfig(lr=0.03), F.cross_entropy)
    return lambda x, y: trainer.train_step(x, y).item(), trainer.state_dict, lambda: None


FRONT_ENDS = {
    "device": lambda: plain_loop(lambda model: model),
    "compiled": lambda: plain_loop(lambda model: torch.compile(model, backend="ort")),
    "module": lambda: plain_loop(ORTModule),
    "trainer": with_trainer,
}


def assert_whole(state):
    file = io.BytesIO()
    torch.save(state, file)
    for x in torch.utils._pytree.tree_leaves(state):
        assert not isinstance(x, torch.Tensor) or x.cpu().isfinite().all()


def main(front_end):
    torch.backends.mkldnn.enabled = False  # oneDNN crashes if it cannot get its own few bytes
    step, state, forget_moments = FRONT_ENDS[front_end]()
    x = torch.arange(16).view(8, 2) % 4
    batch, raised = (x, x[:, 0].clone()), 0
    start = step(*batch)
    step(*batch)
    for failures, is_first_step in itertools.product((1, 2**30), (False, True)):
        for first in itertools.count():
            torch.ort.empty_cache()
            if is_first_step:
                forget_moments()
            fail_allocations(first, failures)
            try:
                step(*batch)
            except RuntimeError as error:
                assert "can't allocate memory" in str(error) or "out of memory" in str(error)
                raised += 1
            made = fail_allocations(0, 0)
            assert_whole(state())
            step(*batch)
            if made <= first:
                break
    print(raised, step(*batch) < start / 10)


if __name__ == "__main__":
    main(sys.argv[1])
