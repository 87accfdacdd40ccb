"""Times a training front end against the path that it takes.

They differ by less than two processes do, so they run in one, and take turns.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import torch_ort
from benchmark import workloads
from benchmark.contenders import Machine
from benchmark.record import WARM_UP_STEPS
from torch_ort.training import ORTModule, ORTTrainer, optim

PAIRS = 24


class Closed(torch.nn.Module):
    """A workload holds its own batch."""

    def __init__(self, weights: list[torch.nn.Parameter], loss_of: Callable[[], Any]) -> None:
        super().__init__()
        self.weights, self.loss_of = torch.nn.ParameterList(weights), loss_of

    def forward(self, _unused: torch.Tensor) -> Any:
        return self.loss_of()


def trainer_step(
    loss_of: Callable[[], Any], optimizer: torch.optim.Adam, setup: workloads.Setup
) -> workloads.Step:
    [group] = optimizer.param_groups
    trainer = ORTTrainer(
        Closed(group["params"], setup.autocast()(loss_of)),
        {"inputs": [("unused", [])], "outputs": [("loss", [], True)]},
        optim.AdamConfig(lr=group["lr"], lambda_coef=group["weight_decay"]),
        options={"utils": {"grad_norm_clip": False}},  # as in the loop
    )
    return workloads.Step(lambda: trainer.train_step(torch.zeros(())))


def steps_of(front_end: str, workload: str) -> list[workloads.Step]:
    """The base's, and then the front end's."""
    machine = Machine.at_hand()

    def build(device: Any, wrap: Callable[[Any], Any]) -> workloads.Step:
        setup = workloads.Setup(device, machine.size, wrap, half=machine.size == "full")
        return workloads.WORKLOADS[workload].build(setup)

    if front_end == "ORTModule":
        wraps = functools.partial(torch.compile, backend="ort"), ORTModule
        return [build(machine.native, wrap) for wrap in wraps]
    loop = build(torch_ort.device(), lambda model: model)
    with mock.patch.object(workloads, "train_step", trainer_step):
        return [loop, build(torch_ort.device(), lambda model: model)]


def main() -> None:
    steps = steps_of(*sys.argv[1:])
    seconds: list[list[float]] = [[], []]
    losses = [0.0, 0.0]
    for pair in range(WARM_UP_STEPS + PAIRS):
        for side in (pair % 2, 1 - pair % 2):
            torch.manual_seed(pair)
            start = time.perf_counter()
            losses[side] = steps[side].run().item()
            seconds[side].append(time.perf_counter() - start)
        torch.testing.assert_close(*losses, atol=1e-3, rtol=0.03)
    ratios = [ours / base for base, ours in zip(*seconds, strict=True)][WARM_UP_STEPS:]
    low, median, high = statistics.quantiles(ratios)
    print(f"{median:.2f} ±{(high - low) / 2:.2f}")


if __name__ == "__main__":
    main()
