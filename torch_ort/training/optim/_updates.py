"""The updates that PyTorch has no optimizer for. Their state is named as Adam's is."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_ort.training.optim.config import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig

Group = dict[str, Any]


class _WithMoments(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Any]) -> None:
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alpha, beta = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(
                        step=torch.zeros((), device="cpu"),
                        exp_avg=torch.zeros_like(weight),
                        exp_avg_sq=torch.zeros_like(weight),
                    )
                step = state["step"].add_(1).item()
                m = state["exp_avg"].lerp_(weight.grad, 1 - alpha)
                v = (
                    state["exp_avg_sq"]
                    .mul_(beta)
                    .addcmul_(weight.grad, weight.grad, value=1 - beta)
                )
                a, b = (1 - alpha**step, 1 - beta**step) if group["do_bias_correction"] else (1, 1)
                self.update(weight, m, v, a, b, group)

    def update(
        self, weight: Tensor, m: Tensor, v: Tensor, a: float, b: float, group: Group
    ) -> None:
        raise NotImplementedError


class Adam(_WithMoments):
    def update(
        self, weight: Tensor, m: Tensor, v: Tensor, a: float, b: float, group: Group
    ) -> None:
        rate, kept = group["lr"], 1 - group["lr"] * group["weight_decay"]
        if group["weight_decay_mode"] == AdamConfig.DecayMode.BEFORE_WEIGHT_UPDATE:
            weight.mul_(kept).addcdiv_(m, v.sqrt() / math.sqrt(b) + group["eps"], value=-rate / a)
        else:
            weight.addcdiv_(m, v.sqrt() + group["eps"], value=-rate * math.sqrt(b) / a).mul_(kept)


class Lamb(_WithMoments):
    def update(
        self, weight: Tensor, m: Tensor, v: Tensor, a: float, b: float, group: Group
    ) -> None:
        direction = m / a / ((v / b).sqrt() + group["eps"]) + group["weight_decay"] * weight
        size, length = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(direction)
        ratio = (size / length).clamp(group["ratio_min"], group["ratio_max"])
        weight.addcmul_(
            torch.where((size == 0) | (length == 0), 1.0, ratio), direction, value=-group["lr"]
        )


def in_pytorch_terms(settings: dict[str, Any]) -> Group:
    group = dict(settings)
    if "alpha" in group:
        betas = float(group.pop("alpha")), float(group.pop("beta"))
        group.update(betas=betas, eps=group.pop("epsilon"), weight_decay=group.pop("lambda_coef"))
    return group


def class_for(config: _OptimizerConfig) -> type[torch.optim.Optimizer]:
    if isinstance(config, SGDConfig):
        return torch.optim.SGD
    if isinstance(config, LambConfig):
        return Lamb
    is_adamw = all(
        each["do_bias_correction"]
        and each["weight_decay_mode"] == AdamConfig.DecayMode.BEFORE_WEIGHT_UPDATE
        for each in map(config.settings_of, [{}, *config.params])
    )
    return torch.optim.AdamW if is_adamw else Adam
