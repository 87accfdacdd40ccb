"""Puts an ORTTrainer in the place of a workload's hand-written loop."""

from collections.abc import Callable
from typing import Any

import torch
import workloads

from torch_ort.training import ORTTrainer, optim


class Closed(torch.nn.Module):
    """A workload holds its own batch."""

    def __init__(self, weights: list[torch.nn.Parameter], loss_of: Callable[[], Any]) -> None:
        super().__init__()
        self.weights, self.loss_of = torch.nn.ParameterList(weights), loss_of

    def forward(self, _unused: torch.Tensor) -> Any:
        return self.loss_of()


def train_step(
    loss_of: Callable[[], Any], optimizer: torch.optim.AdamW, device: str, small: bool
) -> Callable[[], Any]:
    [group] = optimizer.param_groups
    trainer = ORTTrainer(
        Closed(group["params"], workloads._autocast(device, small)(loss_of)),
        {"inputs": [("unused", [])], "outputs": [("loss", [], True)]},
        optim.AdamConfig(lr=group["lr"], lambda_coef=group["weight_decay"]),
        options={"utils": {"grad_norm_clip": False}},  # as in the loop
    )
    return lambda: trainer.train_step(torch.zeros(()))
