"""A replay that the user did not ask for sees every variable that the model's code can reach."""

import itertools
import sys

import numpy as np
import pytest
import torch
from support import count
from support.replaying import replaying
from torch import nn

from torch_ort._jit.replayer import Replayer

FACTOR = 1.0
this_file = sys.modules[__name__]


class Schedule:
    factor = 1.0


class Slotted:
    __slots__ = ("factor",)

    def __init__(self):
        self.factor = 1.0


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x * FACTOR


def scaled(x):
    return x * FACTOR


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.slotted, self.array = Slotted(), np.ones(1000)

    @property
    def factor(self):
        return FACTOR

    @staticmethod
    def scale(x):
        return x * FACTOR


GLOBAL = lambda _: (this_file, "FACTOR")  # noqa: E731
READS = {
    "property": (lambda m, x: x * m.factor, GLOBAL),
    "static method": (lambda m, x: m.scale(x), GLOBAL),
    "helper": (lambda _, x: scaled(x), GLOBAL),
    "custom function": (lambda _, x: Scaling.apply(x), GLOBAL),
    "variable of a module": (lambda _, x: x * this_file.FACTOR, GLOBAL),
    "class attribute": (lambda _, x: x * Schedule.factor, lambda _: (Schedule, "factor")),
    "slot": (lambda m, x: x * m.slotted.factor, lambda m: (m.slotted, "factor")),
}


def unasked(forward):
    model = type("Net", (Model,), {"forward": forward})()
    return model, Replayer(model, "Net", is_unasked=True)


@pytest.mark.parametrize("name", READS)
def test_a_changed_number_is_seen(name, device, monkeypatch):
    forward, variable = READS[name]
    (model, call), x = unasked(forward), torch.ones((), device=device)
    with replaying(2):
        assert [call(x).item() for _ in range(3)] == [1] * 3
        monkeypatch.setattr(*variable(model), 2.0)
        assert [call(x).item() for _ in range(3)] == [2] * 3


def test_one_changed_element_of_an_array_is_seen(device):
    model, call = unasked(lambda m, x: x * float(m.array[501]))
    x = torch.ones((), device=device)
    with replaying(1):
        assert [call(x).item() for _ in range(3)] == [1] * 3
        model.array[501] = 2
        assert call(x).item() == 2


def test_a_model_that_counts_with_an_iterator_runs_each_time(device):
    steps = itertools.count()
    _, call = unasked(lambda _, x: x * (next(steps) > 4))
    assert [call(torch.ones((), device=device)).item() for _ in range(7)] == [0] * 5 + [1] * 2
    assert count("calls_replayed") == 0
